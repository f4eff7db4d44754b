"""The CUDA runtime: memory, streams, events and graphs, by the rules of its manual.

Work is done as late as the rules allow, so a result that is read without waiting is wrong. Every other graph launch
does the communication streams' work as early as they allow instead. Streams run side by side: work that needs another
rank is a generator, which yields while it waits, and if that takes long the other streams go on.
"""

import ctypes
import itertools
import mmap
import os
import threading
import time
from collections import Counter, deque
from types import GeneratorType

import numpy as np

_OUT_OF_MEMORY, _NOT_WHILE_CAPTURING, _NOT_JOINED, _ILLEGAL_ADDRESS = 2, 900, 904, 700
_POISONED = 1 << 26
_PATIENCE = 0.02  # seconds


class Runtime:
    def __init__(self, real, uuids, capability):
        self.real, self.uuids, self.capability, self.name = real, uuids, capability, b"Emulated GPU"
        self.current, self.capacity, self.calls = None, 80 << 30, Counter()
        self.device_memory, self._pinned = {}, {}
        self._handles = itertools.count(0x1000)
        self._queues, self._done, self._urgent, self._hurry = {}, {}, set(), False
        self._lock = threading.RLock()  # a rank's server thread reads shards too, which CUDA allows
        self._events, self._stamps, self._graphs = {}, {}, {}
        self._captured, self._capturing, self.has_crashed = None, {}, False

    def driverGetVersion(self):
        return 13000

    def getDeviceCount(self):
        return len(self.uuids)

    def getDeviceProperties(self, device):
        """An H100's, with the keys and types that CuPy 14 gives."""
        sizes = {"multiProcessorCount": 132, "totalGlobalMem": self.capacity, "memoryBusWidth": 5120}
        version = dict(zip(("major", "minor"), divmod(self.capability, 10), strict=True))
        clocks = {"clockRate": 1_980_000, "memoryClockRate": 2_619_000}
        return {"name": self.name, "uuid": self.uuids[device], **sizes, **version, **clocks}

    def deviceGetPCIBusId(self, device):
        return "0000:01:00.0"

    def deviceGetAttribute(self, attrib, device):
        assert attrib == self.real.cudaDevAttrMaxSharedMemoryPerBlockOptin
        return (227 if self.capability >= 80 else 64) << 10

    def setDevice(self, device):
        assert 0 <= device < len(self.uuids)
        self.current = device

    def memGetInfo(self):
        return self.capacity - sum(map(len, self.device_memory.values())), self.capacity

    @staticmethod
    def _allocate(size, owner):
        memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        memory[:_POISONED] = 0xFF
        owner[memory.ctypes.data] = memory
        return memory.ctypes.data

    def malloc(self, size):
        if size > self.memGetInfo()[0]:
            raise self.real.CUDARuntimeError(_OUT_OF_MEMORY)
        return self._allocate(size, self.device_memory)

    def hostAlloc(self, size, flags):
        return self._allocate(size, self._pinned)

    def free(self, ptr):
        del self.device_memory[ptr]

    def freeHost(self, ptr):
        del self._pinned[ptr]

    @staticmethod
    def _find(address, size, owner):
        found = (
            x[address - start :][:size] for start, x in list(owner.items()) if 0 <= address - start <= len(x) - size
        )
        return next(found, None)

    def on_device(self, address, size):
        found = self._find(address, size, self.device_memory)
        assert found is not None, "not within an allocation on the device"
        return found

    def memsetAsync(self, ptr, value, size, stream):
        memory = self.on_device(ptr, size)
        self.enqueue(stream, lambda: memory[:_POISONED].fill(value))  # the rest is zeros, and stays unmapped

    def memcpyAsync(self, dst, src, size, kind, stream):
        if kind == self.real.memcpyDeviceToDevice:
            return self.enqueue(stream, lambda: np.copyto(self.on_device(dst, size), self.on_device(src, size)))
        device, host = {self.real.memcpyHostToDevice: (dst, src), self.real.memcpyDeviceToHost: (src, dst)}[kind]
        self.on_device(device, size)
        assert self._find(host, size, self.device_memory) is None
        self.enqueue(stream, lambda: ctypes.memmove(dst, src, size))
        if self._find(host, size, self._pinned) is None:  # a copy of pageable memory may wait for the stream
            self.streamSynchronize(stream)

    def streamCreateWithFlags(self, flags):
        stream = next(self._handles)
        self._queues[stream], self._done[stream] = deque(), 0
        return stream

    def streamCreateWithPriority(self, flags, priority):
        stream = self.streamCreateWithFlags(flags)
        self._urgent.add(stream)
        return stream

    def enqueue(self, stream, work):
        if stream in self._capturing:
            self._capturing[stream] += 1
            self._captured.append(lambda: self.enqueue(stream, work))
            return
        assert self._captured is None, "work on a stream that has not joined the capture would be lost"
        self._queues[stream].append(work)
        if self._hurry and stream in self._urgent:
            self._run(stream, self._length(stream), patience=_PATIENCE)

    def _length(self, stream):
        with self._lock:
            return self._done[stream] + len(self._queues[stream])

    def _advance(self, stream, until):
        """Go on until so much of the stream's work is done, or it must wait for another rank. Says which it was."""
        queue = self._queues[stream]
        with self._lock:
            while self._done[stream] < until:
                if not isinstance(queue[0], GeneratorType):
                    queue[0] = queue[0]()
                if isinstance(queue[0], GeneratorType) and next(queue[0], "finished") != "finished":
                    return False
                queue.popleft()
                self._done[stream] += 1
        return True

    def _run(self, stream, until, patience=float("inf")):
        start = time.monotonic()
        while not self._advance(stream, until) and (waited := time.monotonic() - start) < patience:
            os.sched_yield()
            for other in self._queues if waited > _PATIENCE else ():
                self._advance(other, self._length(other))

    def _wait(self, stream, until):
        while not self._advance(stream, until):
            yield

    def streamSynchronize(self, stream):
        if stream in self._capturing:
            raise self.real.CUDARuntimeError(_NOT_WHILE_CAPTURING)
        if self.has_crashed:
            raise self.real.CUDARuntimeError(_ILLEGAL_ADDRESS)
        self.calls["streamSynchronize"] += 1
        self._run(stream, self._length(stream))

    def eventCreateWithFlags(self, flags):
        return next(self._handles)

    def eventCreate(self):
        self._stamps[event := next(self._handles)] = None
        return event

    def eventElapsedTime(self, start, end):
        """In milliseconds. Their streams must have reached both."""
        return 1e3 * (self._stamps[end] - self._stamps[start])

    def eventDestroy(self, event):
        self._events.pop(event, None)
        self._stamps.pop(event, None)

    def eventRecord(self, event, stream):
        if stream in self._capturing:
            self._events[event] = (stream, self._capturing[stream])
            self._captured.append(lambda: self.eventRecord(event, stream))
        else:
            if event in self._stamps:
                self._stamps[event] = None
                self.enqueue(stream, lambda: self._stamps.update({event: time.perf_counter()}))
            self._events[event] = (stream, self._length(stream))

    def streamWaitEvent(self, stream, event):
        source, length = self._events[event]
        if self._captured is None:
            self.enqueue(stream, lambda: self._wait(source, length))
        else:
            self._capturing.setdefault(stream, 0)
            self._joined[source] = length
            self._captured.append(lambda: self.streamWaitEvent(stream, event))

    def streamBeginCapture(self, stream, mode):
        self._captured, self._capturing, self._joined = [], {stream: 0}, {}

    def streamEndCapture(self, stream):
        captured, lengths, self._captured, self._capturing = self._captured, self._capturing, None, {}
        if any(self._joined.get(other) != length for other, length in lengths.items() if other != stream):
            raise self.real.CUDARuntimeError(_NOT_JOINED)
        self._graphs[graph := next(self._handles)] = captured
        return graph

    def graphInstantiate(self, graph):
        self._graphs[ready := next(self._handles)] = self._graphs[graph]
        return ready

    def graphDestroy(self, graph):
        del self._graphs[graph]

    def graphExecDestroy(self, graphExec):
        del self._graphs[graphExec]

    def graphLaunch(self, graphExec, stream):
        self.calls["graphLaunch"] += 1
        self._hurry = self.calls["graphLaunch"] % 2 == 1
        for replay in self._graphs[graphExec]:
            replay()
        self._hurry = False

"""An all-to-all whose sizes depend on the data. The host must learn them, so it waits for the stream each time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwright.program.instructions import Access, KernelCall
from shardwright.program.ops import Routing
from shardwright.runtime.comm.routing import Rounds, spans_of
from shardwright.runtime.cuda import swaps
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.transports import Address, Spans, Transport
from shardwright.strategies.layout import Position


class Routed(NamedTuple):
    call: KernelCall


class Repeat(NamedTuple):
    """The next so many commands run once for each round after the first."""

    counts: Access
    routing: Routing
    commands: int


def counts_reader(device: Device, counts: Access, address: int, stream: int) -> Callable[[], np.ndarray]:
    runtime, host = device.runtime, np.empty(counts.shape, counts.buffer.dtype)

    def read() -> np.ndarray:
        runtime.memcpyAsync(host.ctypes.data, address, host.nbytes, runtime.memcpyDeviceToHost, stream)
        runtime.streamSynchronize(stream)
        return host

    return read


class Router:
    def __init__(
        self,
        call: KernelCall,
        position: Position,
        device: Device,
        transport: Transport,
        address: Address,
        stream: int,
        rounds: Rounds | None,
    ) -> None:
        (x, counts, *_), (out,) = call.inputs, call.outputs
        self._routing: Routing = call.attributes["routing"]
        self._position, self._runtime, self._transport, self._stream = position, device.runtime, transport, stream
        self._read, self._rounds = counts_reader(device, counts, address(counts), stream), rounds
        self._starts, self._rows = (address(x), address(out)), out.shape[0]
        self._row_bytes = math.prod(x.shape[1:]) * x.buffer.dtype.itemsize
        self._own = swaps.members(position, self._routing.axes).index(position.rank)

    def __call__(self) -> None:
        runtime, stream, own, row = self._runtime, self._stream, self._own, self._row_bytes
        spans = spans_of(self._read(), own, self._routing, self._rounds.turn if self._rounds else 0)
        outgoing, incoming = (
            {member: (start + x.start * row, (x.stop - x.start) * row) for member, x in enumerate(side)}
            for start, side in zip(self._starts, spans[:2], strict=True)
        )
        if unfilled := (self._rows - spans.unfilled) * row:
            runtime.memsetAsync(self._starts[1] + spans.unfilled * row, 0, unfilled, stream)
        (source, nbytes), (target, _) = outgoing.pop(own), incoming.pop(own)
        if nbytes:
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDeviceToDevice, stream)
        most = max(swaps.SWAP_BYTES // len(outgoing), 1) if self._transport.is_staged else spans.longest * row or 1

        def part(side: Spans, done: int) -> Spans:
            return {member: (at + done, min(n - done, most)) for member, (at, n) in side.items() if n > done}

        for done in range(0, spans.longest * row, most):
            self._transport.swap(
                self._position, self._routing.axes, part(outgoing, done), part(incoming, done), stream
            )()

"""NCCL over MPI, by the rules of its user guide. A send outside a group blocks until it is received."""

import itertools
import os
import pickle
from collections import Counter
from functools import reduce

import numpy as np

from shardwright.graph.floats import as_dtype
from support.emulator.signatures import Checked

_INTERNAL_ERROR, _INVALID_USAGE, _REMOTE_ERROR = 3, 5, 6


def _world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def _swapping(outgoing, sources, tag):
    """Send (rank, object) pairs, and receive an object from each source. It yields while it waits."""
    requests, received = [_world().issend(item, rank, tag) for rank, item in outgoing], []
    for source in sources:
        while not _world().iprobe(source, tag):
            yield
        received.append(_world().recv(source=source, tag=tag))
    for request in requests:
        while not request.Test():
            yield
    return received


def _swap(outgoing, sources, tag):
    swapping = _swapping(outgoing, sources, tag)
    try:
        while True:
            next(swapping)
            os.sched_yield()
    except StopIteration as end:
        return end.value


class Nccl:
    def __init__(self, real, runtime):
        self.real, self.runtime, self.group, self.calls, self.refuses = real, runtime, None, Counter(), False
        self.has_no_network, self._serials = False, itertools.count()
        self.version, self.adds_wrongly, self.link_is_down = 23000, False, False

    def get_version(self):
        return self.version

    def get_unique_id(self):
        if self.has_no_network:
            raise self.real.NcclError(_INTERNAL_ERROR)
        return pickle.dumps((_world().rank, next(self._serials) * _world().size + _world().rank))

    def NcclCommunicator(self, ndev, commId, rank):
        from mpi4py import MPI

        gpu = (os.environ.get("NCCL_HOSTID"), self.runtime.uuids[self.runtime.current])
        (root, tag), own = pickle.loads(commId), (rank, _world().rank, gpu)
        assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"
        if _world().rank == root:
            members = sorted([own, *_swap([], [MPI.ANY_SOURCE] * (ndev - 1), tag)])
            _swap([(member[1], members) for member in members if member != own], [], tag)
        else:
            _swap([(root, own)], [], tag)
            (members,) = _swap([], [root], tag)
        numbers, ranks, gpus = zip(*members, strict=True)
        assert numbers == tuple(range(ndev))
        if self.refuses or len(set(gpus)) < ndev:
            raise self.real.NcclError(_INVALID_USAGE)
        return Checked(self.real.NcclCommunicator, Communicator(self, ranks, tag))

    def groupStart(self):
        self.group = []

    def groupEnd(self):
        group, self.group = self.group, None
        for communicator, stream in {call[:2] for call in group}:
            communicator.run_group([call[2:] for call in group], stream)


class Communicator:
    def __init__(self, nccl, ranks, tag):
        self._nccl, self._ranks, self._tag, self._own = nccl, ranks, tag, ranks.index(_world().rank)
        names = ("uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
        self._types = {getattr(nccl.real, f"NCCL_{name.upper()}"): name for name in names}
        self._folds = {nccl.real.NCCL_SUM: np.add, nccl.real.NCCL_MAX: np.maximum, nccl.real.NCCL_MIN: np.minimum}

    def check_async_error(self):
        if self._nccl.link_is_down:
            raise self._nccl.real.NcclError(_REMOTE_ERROR)

    def _array(self, address, count, datatype):
        dtype = as_dtype(self._types[datatype])
        return self._nccl.runtime.on_device(address, count * dtype.itemsize).view(dtype)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._nccl.group.append((self, stream, True, self._array(sendbuf, count, datatype), self._ranks[peer]))

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._nccl.group.append((self, stream, False, self._array(recvbuf, count, datatype), self._ranks[peer]))

    def run_group(self, calls, stream):
        def run():
            wanted = [(array, peer) for sends, array, peer in calls if not sends]
            sent = [(peer, array) for sends, array, peer in calls if sends]
            received = yield from _swapping(sent, [peer for _, peer in wanted], self._tag)
            for (array, _), found in zip(wanted, received, strict=True):
                assert array.shape == found.shape
                array[...] = found

        self._nccl.calls["group"] += 1
        self._nccl.runtime.enqueue(stream, run)

    def _collective(self, name, x, out, in_place_at, result, stream):
        assert not np.shares_memory(x, out) or in_place_at, "the buffers overlap, but not as an in-place call's must"

        def run():
            while self._nccl.link_is_down:
                yield
            found = yield from _swapping([(rank, (name, x)) for rank in self._ranks], self._ranks, self._tag)
            assert {(called, array.shape) for called, array in found} == {(name, x.shape)}
            arrays = [array for _, array in found]
            out[...] = result(arrays[1:] if self._nccl.adds_wrongly and name == "allReduce" else arrays)

        self._nccl.calls[name] += 1
        self._nccl.runtime.enqueue(stream, run)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        x, out = (self._array(address, count, datatype) for address in (sendbuf, recvbuf))
        self._collective("allReduce", x, out, sendbuf == recvbuf, lambda xs: reduce(self._folds[op], xs), stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        x, out = self._array(sendbuf, count, datatype), self._array(recvbuf, count * len(self._ranks), datatype)
        self._collective("allGather", x, out, sendbuf == recvbuf + self._own * x.nbytes, np.concatenate, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        x, out = self._array(sendbuf, recvcount * len(self._ranks), datatype), self._array(recvbuf, recvcount, datatype)

        def own_share(xs):
            return reduce(self._folds[op], xs).reshape(len(self._ranks), -1)[self._own]

        self._collective("reduceScatter", x, out, recvbuf == sendbuf + self._own * out.nbytes, own_share, stream)

"""The prices of a program's functions, instruction by instruction. The simulator plays them in the program's order."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.communication import route, spans_hosts
from shardwright.costmodel.prices import instruction_seconds, usual_ones
from shardwright.graph.ir import Origin
from shardwright.program import ops
from shardwright.program.buffers import lifetimes
from shardwright.program.calls import Call, Function
from shardwright.program.drafts import Code, Role
from shardwright.program.hazards import are_apart
from shardwright.program.instructions import Access, Buffer, KernelCall, accesses_of
from shardwright.program.library import Library
from shardwright.program.staging import Part
from shardwright.program.target import Target
from shardwright.program.update import Training
from shardwright.strategies.layout import Axes, Mesh, Stages
from shardwright.strategies.shardable import ShardableGraph

_CONTENTION = 0.2  # of a GPU, while it drives its fastest links
_NETWORK_COPIES = 8  # a CPU reads or writes a byte so many times, to send one and receive one
_PASSED = (Role.VALUE, Role.GRADIENT)


class Event(NamedTuple):
    seconds: float
    stream: Hashable
    """That of a collective which runs beside compute, or else None."""
    kind: str
    """Its phase, or "traffic"."""
    contention: float
    """The seconds that a collective takes from the compute beside it."""
    awaited: tuple[int, ...]
    """The numbers of the collectives' results that it touches. A collective's own comes first."""


class Piece(NamedTuple):
    """One function."""

    events: list[Event]
    net: int
    """How many more bytes are in use after it than before."""
    rise: int
    """How many more at most, while it runs."""


class Sample(NamedTuple):
    """Functions that were lowered together."""

    pieces: dict[Hashable, Piece]
    constant_bytes: int
    shared: Mapping[Buffer, bool]
    """The shared values that they read, each with whether the backward pass does."""


class Samples:
    """For all plans of one model on one cluster."""

    def __init__(self, cluster: Cluster, graph: ShardableGraph, training: Training | None) -> None:
        self.library, self._cluster = Library(graph, training, cluster.target, exact=False), cluster
        self._known: dict[Code, Sample] = {}

    def of(self, code: Code, mesh: Mesh) -> Sample:
        return self._known.get(code) or self._known.setdefault(code, self._priced(code, mesh))

    def shared(self, samples: Iterable[Sample], mesh: Mesh) -> tuple[list[Sample], int, int]:
        """Those that make the shared values for these; the values' bytes; and the part that the backward pass reads."""
        found: dict[Buffer, bool] = {}
        pending = [pair for sample in samples for pair in sample.shared.items()]
        while pending:
            buffer, lasts = pending.pop()
            if buffer not in found:
                pending += self.of(self.library.globals.makers[buffer], mesh).shared.items()
            found[buffer] = found.get(buffer, False) or lasts
        makers = [self.of(self.library.globals.makers[x], mesh) for x in found]
        return makers, sum(x.nbytes for x in found), sum(x.nbytes for x, lasts in found.items() if lasts)

    def _priced(self, code: Code, mesh: Mesh) -> Sample:
        """What passes between blocks counts for its taker from the start of the part that takes it."""
        lives: dict[Buffer, list[int]] = {}
        ended = [Function("", [*x.instructions, _END]) for x in code.parts.values()]
        lifetimes(map(Call, ended), self._cluster.target.can.overlaps, lives)
        bounds = np.cumsum([0, *(len(x.instructions) for x in ended)]).tolist()
        counted, makers = set(code.temporaries), self.library.globals.makers
        for part, start, stop in zip(code.parts, bounds, bounds[1:], strict=False):
            for buffer in (x.buffer for x in code.takes.get(part, ()) if x.role in _PASSED):
                lives.setdefault(buffer, [start, start])[0] = start
                counted.add(buffer)
            for role, _, buffer in code.gives.get(part, ()):
                life = lives.setdefault(buffer, [start, start])
                life[1] = max(life[1], stop - 1) if role in _PASSED else bounds[-1]
        born, freed = np.zeros((2, bounds[-1] + 1), np.int64)
        for buffer in counted:
            born[lives[buffer][0]] += buffer.nbytes
            freed[lives[buffer][1]] += buffer.nbytes
        sent: dict[Buffer, dict[Access, int]] = {}
        for number, x in enumerate(x for own in ended for x in own.instructions if ops.is_collective(x)):
            sent.setdefault((result := accesses_of(x)[-1]).buffer, {}).setdefault(result, number)
        pieces = {}
        for (part, function), start, stop in zip(code.parts.items(), bounds, bounds[1:], strict=False):
            events, live = self._events(function, mesh, sent), np.cumsum(born[start:stop] - freed[start:stop])
            passed = (x.buffer for x in code.gives.get(part, ()) if x.role in _PASSED)
            if given := tuple(number for x in passed for number in sent.get(x, {}).values()):
                events.append(Event(0.0, None, "forward", 0.0, given))
            pieces[part] = Piece(events, int(live[-1]), int((live + freed[start:stop]).max()))
        shared = {
            x: part not in (None, Part.FORWARD)
            for part, function in code.parts.items()
            for x in function.buffers
            if makers.get(x, code) is not code
        }
        return Sample(pieces, sum(buffer.nbytes for buffer in lives if buffer.data is not None), shared)

    def _events(self, function: Function, mesh: Mesh, sent: Mapping[Buffer, Mapping[Access, int]]) -> list[Event]:
        seconds: Sequence[float] = instruction_seconds(self._cluster, mesh, function.instructions).tolist()
        events = []
        for x, taken in compress(zip(function.instructions, seconds, strict=True), usual_ones(function.instructions)):
            accesses = [own for own in accesses_of(x) if own.buffer in sent]
            awaited = tuple(n for y in accesses for result, n in sent[y.buffer].items() if not are_apart(y, result))
            if isinstance(x, KernelCall) and ops.is_collective(x):
                stream, contention = self._stream(mesh, ops.axes_of_call(x.op, x.attributes))
                own = sent[x.outputs[0].buffer][x.outputs[0]]
                events.append(Event(taken, stream, "traffic", taken * contention, (own, *awaited)))
            else:
                events.append(Event(taken, None, x.origin.phase, 0.0, awaited))
        return events

    def _stream(self, mesh: Mesh, axes: Axes) -> tuple[Hashable, float]:
        """With the share of its time that it takes from compute, which is in proportion to its rate."""
        cluster, per_byte = self._cluster, route(self._cluster, mesh, axes).per_byte
        if cluster.target is Target.CUDA:
            return axes, per_byte and _CONTENTION * min(1 / per_byte / cluster.levels[0].bandwidth, 1)
        if not (cluster.target.can.overlaps and per_byte and spans_hosts(cluster, mesh, axes)):
            return None, 0.0
        return isinstance(axes, Stages), min(_NETWORK_COPIES / per_byte / cluster.bandwidth, 1)


_END = KernelCall(ops.boundary, (), {}, (), (), Origin())

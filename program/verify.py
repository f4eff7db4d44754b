"""Check that the ranks' collectives fit together before any of them runs: a mismatch would otherwise be a hang.

The ranks of a stage must start the same kinds of collective in one order, and the members of each group must agree on
all its sizes. Each rank sums that up in one number, and those of all ranks add up to 0 if it holds. Then only the
messages between stages can deadlock, so one rank of each stage lists its own, and they are played.
"""

import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from shardwright.program import ops
from shardwright.program.calls import Function
from shardwright.program.instructions import KernelCall
from shardwright.program.program import Program
from shardwright.strategies.layout import Axes, Position, Stages

Entry = tuple[tuple[int, ...], Hashable]
"""The stages in a collective, and all that they must agree on."""

MODULUS = 1 << 64


class Collective(NamedTuple):
    axes: Axes
    kind: Hashable
    """The same on all ranks of a stage."""
    sizes: Hashable
    """The same on all members of its group."""


class Communication(NamedTuple):
    """What a rank says of its collectives."""

    order: int
    """A hash of their kinds."""
    groups: dict[Axes, int]
    """A hash of those of each group."""
    between_stages: list[Entry]


def _collectives(function: Function, stage: int) -> list[Collective]:
    """Each has its shapes checked against those that its layouts give."""
    found = []
    for call in function.instructions:
        if isinstance(call, KernelCall) and ops.is_collective(call):
            x, (out,), axes = (*call.inputs, *call.outputs)[0], call.outputs, ops.axes_of_call(call.op, call.attributes)
            kind: Hashable
            agreed: tuple[int, ...]
            if call.op is ops.exchange:
                step, sizes, position = call.attributes["transfer"]
                shapes = (position.shape(sizes, step.source), position.shape(sizes, step.target))
                kind, agreed = (step.move.value, step[2:]), sizes
            elif call.op is ops.all_to_all:
                routing = call.attributes["routing"]
                shapes, kind = (x.shape, out.shape), "rows from experts" if routing.returns else "rows for experts"
                agreed = (routing.capacity, x.shape[1])
            elif call.op is ops.all_reduce:
                shapes, kind, agreed = (x.shape, x.shape), f"an all-reduce by {call.attributes['combine']}", x.shape
            else:
                source = stage if call.op is ops.send else sum(call.attributes["axes"].numbers) - stage
                shapes, kind, agreed = (x.shape, out.shape), f"a message from stage {source}", x.shape
            assert (x.shape, out.shape) == shapes and x.buffer.dtype == out.buffer.dtype, (call.origin, kind)
            found.append(Collective(axes, (kind, x.buffer.dtype.name), tuple(map(int, agreed))))
    return found


def _hash(thing: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(thing).encode(), digest_size=8).digest())


class _Sequence(NamedTuple):
    """A polynomial hash, so that a sequence's follows from those of its parts, however it is cut."""

    total: int = 0
    power: int = 1

    def then(self, other: "_Sequence") -> "_Sequence":
        return _Sequence((self.total * other.power + other.total) % _PRIME, self.power * other.power % _PRIME)


_PRIME, _BASE = (1 << 61) - 1, 0x9E3779B97F4A7C1
_Hashes = tuple[dict[Axes | None, _Sequence], list[Entry]]


def _joined(parts: Sequence[_Hashes]) -> _Hashes:
    hashes: dict[Axes | None, _Sequence] = defaultdict(_Sequence)
    for own, _ in parts:
        for axes, sequence in own.items():
            hashes[axes] = hashes[axes].then(sequence)
    return hashes, [entry for _, entries in parts for entry in entries]


def communication_of(program: Program) -> Communication:
    def of_one(x: Collective) -> _Hashes:
        hashes = {None: _Sequence(_hash(x[:2]), _BASE), x.axes: _Sequence(_hash(x[1:]), _BASE)}
        return hashes, [(x.axes.numbers, x.kind)] if isinstance(x.axes, Stages) else []

    stage, runs = program.position.stage, list(program.runs())
    functions = {x: _joined(list(map(of_one, _collectives(x, stage)))) for x in program.functions()}
    tasks = {
        key: _joined([functions[x.function] for x in calls]) for key, calls in {id(x): x for x, *_ in runs}.items()
    }
    hashes, entries = _joined([tasks[id(run.calls)] for run in runs])
    return Communication(hashes[None].total, {axes: x.total for axes, x in hashes.items() if axes is not None}, entries)


def vote(thing: object, members: int, is_first: bool) -> int:
    """Those of a group's members add up to 0 if all have the same thing: the first takes off its own for each."""
    return _hash(thing) * (1 - members * is_first) % MODULUS


def balance(communication: Communication, position: Position) -> int:
    total, space = 0, tuple(range(1, len(position.mesh)))
    for label, axes, own in [
        ("order", space, communication.order),
        *(("sizes", *x) for x in communication.groups.items()),
    ]:
        first = next(position.group(axes))
        members = len(axes.numbers) if isinstance(axes, Stages) else math.prod(position.mesh[axis] for axis in axes)
        total += vote((label, axes, first.rank, own), members, first.rank == position.rank)
    return total % MODULUS


def unlike(found_on: Sequence[Communication], position: Position) -> str:
    """Two ranks that disagree, given those of all ranks."""
    for rank, own in enumerate(found_on):
        here = Position.of_rank(position.mesh, rank)
        if found_on[first := here.stage * math.prod(here.mesh[1:])].order != own.order:
            return f"ranks {first} and {rank} start different collectives"
        for axes, found in own.groups.items():
            for other in (x.rank for x in here.group(axes) if found_on[x.rank].groups.get(axes) != found):
                return f"ranks {rank} and {other} disagree on the collectives between them"
    raise AssertionError("the ranks agree")


def unlike_stages(by_stage: Sequence[Communication]) -> str | None:
    """Two stages that disagree, given the ranks at one position."""
    for stage, own in enumerate(by_stage):
        for axes in (axes for axes in own.groups if isinstance(axes, Stages)):
            for other in (x for x in axes.numbers if by_stage[x].groups.get(axes) != own.groups[axes]):
                return f"stages {stage} and {other} disagree on the messages between them"
    return None


def first_mismatch(by_stage: Sequence[Sequence[Entry]]) -> str | None:
    """Each collective is taken to hold all its members until the last has come, as the strictest transport does."""
    queues, awake = list(map(deque, by_stage)), deque(range(len(by_stage)))
    arrived: dict[tuple[int, ...], list[int]] = {}
    while awake:
        stage = awake.popleft()
        if queues[stage]:
            members, what = queues[stage][0]
            waiting = arrived.setdefault(members, [])
            if waiting and (theirs := queues[waiting[0]][0][1]) != what:
                return f"stage {waiting[0]} starts {theirs} where stage {stage} starts {what}"
            waiting.append(stage)
            if len(waiting) == len(members):
                awake += arrived.pop(members)
                for member in members:
                    queues[member].popleft()
    for members, waiting in arrived.items():
        missing = next(stage for stage in members if stage not in waiting)
        return f"stage {waiting[0]} would wait for ever for stage {missing}, in {queues[waiting[0]][0][1]}"
    return None

"""Check a program's collectives before any of them runs: a mismatch between ranks would otherwise be a hang."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from shardwright.program import ops
from shardwright.program.instructions import Call, Program
from shardwright.strategies.layout import Position

Entry = tuple[tuple[int, ...], Hashable]
"""A collective's mesh axes, and all that the members of its group must agree on."""


def collectives_of(program: Program) -> list[Entry]:
    """Each has its shapes checked against those that its layouts give."""
    entries: list[Entry] = []
    for call in program.instructions:
        if isinstance(call, Call) and ops.is_collective(call):
            (x,), (out,) = call.inputs, call.outputs
            if call.op is ops.exchange:
                step, sizes, position = call.attributes["transfer"]
                shapes = (position.shape(sizes, step.source), position.shape(sizes, step.target))
                entries.append((step.axes, (step.move.value, step[2:], tuple(map(int, sizes)), x.buffer.dtype.name)))
            else:
                shapes = (x.shape, x.shape)
                entries.append((call.attributes["axes"], (call.attributes["combine"], x.shape, x.buffer.dtype.name)))
            assert (x.shape, out.shape) == shapes and x.buffer.dtype == out.buffer.dtype, (call.origin, entries[-1])
    return entries


def first_mismatch(mesh: tuple[int, ...], by_rank: Sequence[Sequence[Entry]]) -> str | None:
    if len({len(entries) for entries in by_rank}) > 1:
        return f"the ranks have {[len(entries) for entries in by_rank]} collectives"
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, entries in enumerate(zip(*by_rank, strict=True)):
        axes = entries[0][0]
        if axes not in groups:
            groups[axes] = [next(Position.of_rank(mesh, rank).group(axes)).rank for rank in range(len(by_rank))]
        for rank, (entry, first) in enumerate(zip(entries, groups[axes], strict=True)):
            if entry[0] != axes or entry != entries[first]:
                return f"collective {number} is {entries[first]} on rank {first}, but {entry} on rank {rank}"
    return None

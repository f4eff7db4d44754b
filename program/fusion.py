"""Fuse pointwise ops and reductions into loops.

A group of ops shares one row-major count over its elements, whatever their shapes, so reshapes do not
break it. An op joins the open group that makes its operand if it reads that operand element for
element, or row for row. Any other read closes the group, which then takes its place in the program.
Values that no later instruction reads are never stored.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from shardwright.graph.ir import Op, Origin
from shardwright.graph.place import merge_runs
from shardwright.program.instructions import Access, Action, Buffer, Instruction, KernelCall, Life, Loop, Statement
from shardwright.program.target import Target
from shardwright.program.views import Runs, View, regroup

_MOST_LINES = 96  # beyond this, compile time and register pressure outweigh the saved communication
_SHORT_SUM = 128
WIDEST_SUMMED_ROW = 4096
"""On a GPU, a loop that reduces its rows can also sum over them, if a block's registers hold a whole row."""

Address = tuple[Buffer, int, Runs]
"""A buffer, an offset, and the runs that the group's count takes through it."""


@dataclass(eq=False, slots=True)
class _Line:
    action: Action
    dtype: np.dtype
    per_row: bool
    op: Op | None = None
    arguments: tuple["_Line", ...] = ()
    address: Address | None = None


@dataclass(eq=False)
class _Fusion:
    count: int
    origin: Origin
    row: int | None = None
    cuts: frozenset[int] = frozenset()
    """The numbers of trailing elements at which some operand's runs break. Each divides the next."""
    folds: frozenset[Runs] = frozenset()
    """The runs that the group's count takes through what it accumulates into."""
    lines: list[_Line] = field(default_factory=list)
    loads: dict[tuple[Address, bool], _Line] = field(default_factory=dict)
    values: dict[Buffer, _Line] = field(default_factory=dict)
    stored_as: dict[Buffer, Runs] = field(default_factory=dict)
    """How the values that are made for each element lie in their buffers."""
    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)

    def add(self, line: _Line) -> _Line:
        self.lines.append(line)
        return line

    def widened(self, runs: Runs, per_row: bool) -> Runs:
        return merge_runs([*runs, (self.row or 1, 0)]) if per_row else runs

    def forwards(self, view: View, runs: Runs, count: int) -> bool:
        """Whether an op over `count` elements can take this operand from a register."""
        line = self.values.get(view.buffer)
        if line is None or view.offset:
            return False
        if not line.per_row:
            return count == self.count and runs == self.stored_as[view.buffer]
        rows = self.count // (self.row or 1)
        if count == self.count:
            return runs == merge_runs([(rows, 1), (self.row or 1, 0)])
        return count == rows and runs == _dense(rows)


@lru_cache(maxsize=1 << 10)
def _dense(count: int) -> Runs:
    return merge_runs([(count, 1)])


@lru_cache(maxsize=1 << 12)
def _cuts(runs: Runs) -> frozenset[int]:
    return frozenset(itertools.accumulate((size for size, _ in reversed(runs)), lambda a, b: a * b))


@lru_cache(maxsize=1 << 12)
def _nested(cuts: frozenset[int]) -> bool:
    return not any(high % low for low, high in itertools.pairwise(sorted(cuts)))


def _is_cut_short(own: frozenset[int], cuts: frozenset[int]) -> bool:
    """Whether a sum's innermost loop would get so short that folding its lanes costs more than another pass."""
    before, after = (min(x - {1}, default=1) for x in (own, cuts))
    return after < min(before, _SHORT_SUM) and after % 32 != 0


def can_share_a_loop(views: Sequence[View], shape: tuple[int, ...]) -> bool:
    return _nested(frozenset().union(*(_cuts(view.runs(shape)) for view in views)))


class Fuser:
    """Takes ops in running order, and gives instructions."""

    def __init__(self, target: Target) -> None:
        self.origin, self._target = Origin(), target
        self._placed: list[_Fusion | KernelCall] = []
        self._open: list[_Fusion] = []

    def pointwise(self, op: Op | None, operands: Sequence[View], out: View, *, fresh: bool) -> None:
        """Write op(operands) to `out`; with no op, copy. `fresh` says that `out` is a new buffer."""
        shape = out.shape
        reads, written = [(view, view.runs(shape)) for view in operands], out.runs(shape)
        group, per_row = self._host(reads, written, math.prod(shape), None)
        if not fresh:
            self._close(other for other in self._open if other is not group and out.buffer in other.reads)
        arguments = tuple(self._read(group, view, runs, per_row) for view, runs in reads)
        dtype = out.buffer.dtype
        line = group.add(_Line(Action.APPLY, dtype, per_row, op, arguments)) if op else arguments[0]
        if fresh and line.per_row == per_row:
            group.values[out.buffer], group.stored_as[out.buffer] = line, written
        self._write(group, _Line(Action.STORE, dtype, per_row, None, (line,)), out, written)

    def reduce(self, op: Op, x: View, axes: Collection[int], out: View) -> None:
        """Fold x over some axes, into a fresh `out` that has size 1 along them."""
        long = [axis in axes for axis, size in enumerate(x.shape) if size > 1]
        row = math.prod(x.shape[axis] for axis in axes) if long == sorted(long) else None
        runs, written, dtype = x.runs(x.shape), out.runs(x.shape), out.buffer.dtype
        folds = frozenset([written] if row is None else [])
        group, _ = self._host([(x, runs)], written, math.prod(x.shape), row, folds, by_rows=False)
        argument = self._read(group, x, runs, False)
        if row is None:
            self._write(group, _Line(Action.ACCUMULATE, dtype, False, op, (argument,)), out, written)
        else:
            line = group.values[out.buffer] = group.add(_Line(Action.REDUCE, dtype, True, op, (argument,)))
            self._write(group, _Line(Action.STORE, dtype, True, None, (line,)), out, out.runs(out.shape))

    def call(self, call: KernelCall) -> None:
        # A generator reads no tensor, so the loop around it can stay open.
        if any(x.shape or any(x.buffer in group.writes for group in self._open) for x in call.inputs):
            self.barrier()
        self._placed.append(call)

    def barrier(self) -> None:
        self._close(self._open)

    def _close(self, groups: Iterable[_Fusion]) -> None:
        for group in list(groups):
            self._open.remove(group)
            self._placed.append(group)

    def _host(
        self,
        reads: Sequence[tuple[View, Runs]],
        written: Runs,
        count: int,
        row: int | None,
        folds: frozenset[Runs] = frozenset(),
        by_rows: bool = True,
    ) -> tuple[_Fusion, bool]:
        """The group for an op over `count` elements, and whether it runs there once per row."""
        makers: list[_Fusion] = []
        blocked: list[_Fusion] = []
        for group in self._open:
            made = [(view, runs) for view, runs in reads if view.buffer in group.writes]
            if made:
                usable = all(group.forwards(view, runs, count) for view, runs in made)
                (makers if usable and (by_rows or group.count == count) else blocked).append(group)
        self._close(blocked)
        if not makers:  # ops that read the same tensor can share its trip from memory
            large = {view.buffer for view, _ in reads if view.buffer.count >= count > 1}
            makers = [g for g in self._open if g.count == count and not large.isdisjoint(g.reads)][-1:]
        all_runs = [written, *(runs for _, runs in reads)]
        host: _Fusion | None = None
        for group in sorted(makers, key=lambda group: -group.count):
            if host is None and self._admit(group, all_runs, group.count != count, row, folds):
                host = group
            elif host is None or not self._merge(host, group):
                self._close([group])
        if host is None:
            host = _Fusion(count, self.origin)
            self._admit(host, all_runs, False, row, folds)
            self._open.append(host)
        return host, host.count != count

    def _can_fold(self, count: int, row: int | None, folds: frozenset[Runs]) -> bool:
        """On a GPU each thread adds into registers of its own, so all sums across rows must keep the same elements."""
        if self._target.can.folds_freely or not folds:
            return True
        if row is None:
            return len(folds) == 1
        return row <= WIDEST_SUMMED_ROW and folds == {merge_runs([(count // row, 0), (row, 1)])}

    def _admit(
        self, group: _Fusion, all_runs: Sequence[Runs], per_row: bool, row: int | None, folds: frozenset[Runs]
    ) -> bool:
        own = frozenset([row or 1]).union(*[_cuts(group.widened(runs, per_row)) for runs in all_runs])
        cuts, sums = group.cuts | own, [x for x, y in ((own, folds), (group.cuts, group.folds)) if y]
        if self._target.can.folds_freely and group.lines and any(_is_cut_short(x, cuts) for x in sums):
            return False
        if len(group.lines) > _MOST_LINES or (row and group.row and row != group.row) or not _nested(cuts):
            return False
        if not self._can_fold(group.count, group.row or row, group.folds | folds):
            return False
        group.cuts, group.row, group.folds = cuts, group.row or row, group.folds | folds
        return True

    def _merge(self, host: _Fusion, other: _Fusion) -> bool:
        cuts = host.cuts | other.cuts
        rows_differ = host.row and other.row and host.row != other.row
        if host.count != other.count or rows_differ or not _nested(cuts):
            return False
        row, folds = host.row or other.row, host.folds | other.folds
        if len(host.lines) + len(other.lines) > _MOST_LINES or not self._can_fold(host.count, row, folds):
            return False
        host.cuts, host.row, host.folds = cuts, row, folds
        host.lines += other.lines
        host.loads |= other.loads
        host.values |= other.values
        host.stored_as |= other.stored_as
        host.reads |= other.reads
        host.writes |= other.writes
        self._open.remove(other)
        return True

    @staticmethod
    def _read(group: _Fusion, view: View, runs: Runs, per_row: bool) -> _Line:
        buffer = view.buffer
        if buffer in group.values:
            return group.values[buffer]
        key = ((buffer, view.offset, group.widened(runs, per_row)), per_row)
        if key not in group.loads:
            action = Action.INDEX if buffer.life is Life.INDEX else Action.LOAD
            group.loads[key] = group.add(_Line(action, buffer.dtype, per_row, address=key[0]))
            group.reads.add(buffer)
        return group.loads[key]

    @staticmethod
    def _write(group: _Fusion, line: _Line, out: View, runs: Runs) -> None:
        line.address = (out.buffer, out.offset, group.widened(runs, line.per_row))
        group.add(line)
        group.writes.add(out.buffer)

    def finish(self, wanted: Iterable[Buffer] = ()) -> list[Instruction]:
        """The instructions, less the stores that nothing reads and that are not `wanted`."""
        self.barrier()
        needed = set(wanted)
        instructions: list[Instruction] = []
        for item in reversed(self._placed):
            if isinstance(item, KernelCall):
                needed.update(access.buffer for access in item.inputs)
                instructions.append(item)
            elif loop := _as_loop(item, needed):
                instructions.append(loop)
        return instructions[::-1]


def _as_loop(group: _Fusion, needed: set[Buffer]) -> Loop | None:
    """Number a group's live lines, and add what it reads to `needed`."""
    live: set[_Line] = set()
    for line in reversed(group.lines):
        if line.action in (Action.STORE, Action.ACCUMULATE):
            assert line.address is not None
            if line.address[0].life is Life.LASTING or line.address[0] in needed:
                live.add(line)
        if line in live:
            live.update(line.arguments)
    if not live:
        return None
    cuts = sorted(group.cuts | {1, group.count}, reverse=True)
    sizes = tuple(high // low for high, low in itertools.pairwise(cuts)) or (1,)
    outer = sum(cut > group.row for cut in cuts) if group.row else len(sizes) - 1
    numbers: dict[_Line, int] = {}
    accesses: dict[Address, int] = {}
    body: list[Statement] = []
    for line in group.lines:
        if line in live:
            access = -1 if line.address is None else accesses.setdefault(line.address, len(accesses))
            arguments = tuple([numbers[argument] for argument in line.arguments])
            numbers[line] = len(body)
            body.append(Statement(line.action, line.dtype, line.per_row, line.op, arguments, access))
    needed.update(buffer for buffer, _, _ in accesses if buffer in group.reads)
    arrays = tuple(Access(buffer, offset, sizes, _strides(runs, sizes)) for buffer, offset, runs in accesses)
    return Loop(sizes, outer, arrays, tuple(body), group.origin)


@lru_cache(maxsize=1 << 12)
def _strides(runs: Runs, sizes: tuple[int, ...]) -> tuple[int, ...]:
    dims = regroup(runs, sizes)
    assert dims is not None
    return tuple(dim[0][1] if dim else 0 for dim in dims)

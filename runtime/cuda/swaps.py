"""A collective on GPUs, as kernels and swaps of dense pieces. `regular.py` has those that NCCL runs whole.

Boxes that are not dense are packed in the workspace. Sums are made by our kernels, in float32 for half-precision types
and in the order of the ranks, so MPI never has to reduce device memory.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.graph.floats import full_type
from shardwright.graph.ir import OPS, Origin
from shardwright.graph.place import box_slices
from shardwright.program import ops
from shardwright.program.instructions import Access, Action, KernelCall, Loop, Statement
from shardwright.runtime.cpu.numpy_backend import pieces
from shardwright.runtime.cuda.launches import CudaLaunch, Workspace, is_dense
from shardwright.runtime.cuda.printer import loop_launches
from shardwright.strategies.layout import Axes, Position, cut
from shardwright.strategies.redistribute import Move

SWAP_BYTES = 32 << 20
"""The most that a rank sends in one swap, and the most that it receives."""


class GpuSwap(NamedTuple):
    """Dense arrays for and from members of the group along some axes, by their number in it."""

    axes: Axes
    outgoing: dict[int, Access]
    incoming: dict[int, Access]


def axes_of(call: KernelCall) -> Axes:
    return ops.axes_of_call(call.op, call.attributes)


def members(position: Position, axes: Axes) -> tuple[int, ...]:
    """The group's ranks in the world."""
    return tuple(peer.rank for peer in position.group(axes))


def part_of(x: Access, index: Sequence) -> Access:
    """What slices of the leading dimensions, and then an ellipsis, select."""
    slices = [*index[:-1], *[slice(None)] * len(x.shape)]
    ranges = [range(size)[own] for size, own in zip(x.shape, slices, strict=False)]
    start = sum(own.start * stride for own, stride in zip(ranges, x.strides, strict=True))
    return x._replace(offset=x.offset + start, shape=tuple(map(len, ranges)))


def boxes_of(call: KernelCall) -> tuple[list[Access], list[Access]]:
    boxes = call.attributes["transfer"].boxes()
    outgoing = [part_of(call.inputs[0], box_slices(sent)) for sent, _ in boxes]
    return outgoing, [part_of(call.outputs[0], box_slices(received)) for _, received in boxes]


def folding_launches(
    terms: Sequence[Access], out: Access, workspace: Workspace, general: bool, combine: str = "add"
) -> list[CudaLaunch]:
    """Of one term, this is a copy."""
    dtype, shape = out.buffer.dtype, out.shape or (1,)
    body = [Statement(Action.LOAD, x.buffer.dtype, False, access=i) for i, x in enumerate(terms)]
    total = 0
    for i in range(1, len(terms)):
        body.append(Statement(Action.APPLY, full_type(dtype), False, OPS[combine], (total, i)))
        total = len(body) - 1
    body.append(Statement(Action.STORE, dtype, False, None, (total,), len(terms)))
    accesses = tuple(x._replace(shape=shape, strides=x.strides or (1,)) for x in (*terms, out))
    return loop_launches(Loop(shape, 0, accesses, tuple(body), Origin()), workspace, general)


class Swapper:
    """Plans one collective as swaps."""

    def __init__(self, call: KernelCall, position: Position, workspace: Workspace, general: bool) -> None:
        ranks = members(position, axes_of(call))
        self._axes, self._own, self._count = axes_of(call), ranks.index(position.rank), len(ranks)
        self._workspace, self._general = workspace, general
        self.actions: list[CudaLaunch | GpuSwap] = []
        if call.op is ops.all_reduce:
            self._all_reduce(call.inputs[0], call.outputs[0], call.attributes["combine"])
        elif call.op is not ops.exchange:
            (x, *_), nothing = (*call.inputs, *call.outputs), call.outputs[0]._replace(shape=(0,), strides=(1,))
            sides = ([x, x], [nothing] * 2) if call.op is ops.send else ([nothing] * 2, [x, x])
            self._exchange(*sides, in_place=True)
        elif call.attributes["transfer"].step.move is Move.REDUCE_SCATTER:
            self._reduce_scatter(boxes_of(call)[0], call.outputs[0], "add")
        else:
            self._exchange(*boxes_of(call), in_place=len(call.slots) > 1)

    def _pieces(self, x: Access) -> list[Access]:
        most = max(1, SWAP_BYTES // (self._count - 1) // x.buffer.dtype.itemsize)
        return [part_of(x, piece) for piece in pieces(x.shape, most)]

    def _rounds(self, arrays: Sequence[Access]) -> list[dict[int, Access]]:
        """For each round, the piece of each other member's array that is left by then."""
        others = {member: self._pieces(x) for member, x in enumerate(arrays) if member != self._own}
        rounds = range(max(map(len, others.values())))
        return [{member: own[i] for member, own in others.items() if i < len(own)} for i in rounds]

    def _fold(self, terms: Sequence[Access], out: Access, combine: str = "add") -> None:
        self.actions += folding_launches(terms, out, self._workspace, self._general, combine)

    def _room_for(self, x: Access) -> Access:
        return self._workspace.take(x.shape, x.buffer.dtype)

    def _swap(self, outgoing: dict[int, Access], incoming: dict[int, Access]) -> None:
        packed = {x: self._room_for(x) for x in dict.fromkeys(outgoing.values()) if not is_dense(x)}
        for x, room in packed.items():
            self._fold([x], room)
        self.actions.append(GpuSwap(self._axes, {member: packed.get(x, x) for member, x in outgoing.items()}, incoming))

    def _exchange(self, outgoing: Sequence[Access], incoming: Sequence[Access], in_place: bool) -> None:
        if not in_place and 0 not in incoming[self._own].shape:
            self._fold([outgoing[self._own]], incoming[self._own])
        nothing: dict[int, Access] = {}
        for sent, wanted in itertools.zip_longest(self._rounds(outgoing), self._rounds(incoming), fillvalue=nothing):
            self._workspace.clear()
            rooms = {member: self._room_for(x) for member, x in wanted.items() if not is_dense(x)}
            self._swap(sent, wanted | rooms)
            for member, room in rooms.items():
                self._fold([room], wanted[member])

    def _reduce_scatter(self, outgoing: Sequence[Access], out: Access, combine: str) -> None:
        sums = list(zip(self._pieces(outgoing[self._own]), self._pieces(out), strict=True))
        for sent, pair in itertools.zip_longest(self._rounds(outgoing), sums):
            self._workspace.clear()
            rooms = {m: self._room_for(pair[1]) for m in range(self._count) if pair and m != self._own}
            self._swap(sent or {}, rooms)
            if pair:
                self._fold([rooms.get(member, pair[0]) for member in range(self._count)], pair[1], combine)

    def _all_reduce(self, x: Access, out: Access, combine: str) -> None:
        size = math.prod(x.shape)
        x, out = (y._replace(shape=(size,), strides=(1,)) for y in (x, out))
        if self._count == 2:
            self._reduce_scatter([x, x], out, combine)
            return
        shares = [(slice(*cut(size, self._count, member)), ...) for member in range(self._count)]
        own = part_of(out, shares[self._own])
        self._reduce_scatter([part_of(x, share) for share in shares], own, combine)
        self._exchange([own] * self._count, [part_of(out, share) for share in shares], in_place=True)

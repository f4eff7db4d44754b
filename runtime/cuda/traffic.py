"""A collective on GPUs, as kernels and swaps of dense pieces; or, where it is regular, as one call of NCCL's.

Boxes that are not dense are packed in the workspace. Sums are made by our kernels, in float32 for narrow types and in
the order of the ranks, so MPI never has to reduce device memory.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.graph.floats import wide
from shardwright.graph.ir import OPS, Origin
from shardwright.graph.place import box_slices
from shardwright.program import ops
from shardwright.program.instructions import Access, Action, Call, Loop, Statement
from shardwright.runtime.cuda.launches import Launch, Workspace, is_dense
from shardwright.runtime.cuda.printer import loop_launches
from shardwright.runtime.numpy_backend import pieces
from shardwright.strategies.layout import Position, cut
from shardwright.strategies.redistribute import Move

SWAP_BYTES = 32 << 20
"""The most that a rank sends in one swap, and the most that it receives."""

NCCL_TYPES = {
    "uint8": "NCCL_UINT8",
    "int8": "NCCL_INT8",
    "int32": "NCCL_INT32",
    "int64": "NCCL_INT64",
    "float16": "NCCL_FLOAT16",
    "bfloat16": "NCCL_BFLOAT16",
    "float32": "NCCL_FLOAT32",
    "float64": "NCCL_FLOAT64",
}


class Swap(NamedTuple):
    """Dense arrays for and from members of the group along some axes, by their number in it."""

    axes: tuple[int, ...]
    outgoing: dict[int, Access]
    incoming: dict[int, Access]


class Regular(NamedTuple):
    """An all-reduce, or a reduce-scatter or all-gather of equal, consecutive shares of so many elements."""

    axes: tuple[int, ...]
    move: Move
    combine: str
    x: Access
    out: Access
    elements: int


def axes_of(call: Call) -> tuple[int, ...]:
    return call.attributes["transfer"].step.axes if call.op is ops.exchange else call.attributes["axes"]


def _part(x: Access, index: Sequence) -> Access:
    """What slices of the leading dimensions, and then an ellipsis, select."""
    slices = [*index[:-1], *[slice(None)] * len(x.shape)]
    ranges = [range(size)[own] for size, own in zip(x.shape, slices, strict=False)]
    start = sum(own.start * stride for own, stride in zip(ranges, x.strides, strict=True))
    return x._replace(offset=x.offset + start, shape=tuple(map(len, ranges)))


def _boxes(call: Call) -> tuple[list[Access], list[Access]]:
    boxes = call.attributes["transfer"].boxes()
    outgoing = [_part(call.inputs[0], box_slices(sent)) for sent, _ in boxes]
    return outgoing, [_part(call.outputs[0], box_slices(received)) for _, received in boxes]


def as_regular(call: Call) -> Regular | None:
    """From this rank's side only: the others must find the same."""
    (x,), (out,) = call.inputs, call.outputs
    if x.buffer.dtype.name not in NCCL_TYPES or 0 in x.shape + out.shape or not (is_dense(x) and is_dense(out)):
        return None
    if call.op is ops.all_reduce:
        return Regular(axes_of(call), Move.ALL_REDUCE, call.attributes["combine"], x, out, math.prod(x.shape))
    move, (outgoing, incoming) = call.attributes["transfer"].step.move, _boxes(call)
    whole, shares, own, copies = (
        (x, outgoing, out, incoming) if move is Move.REDUCE_SCATTER else (out, incoming, x, outgoing)
    )
    count = math.prod(own.shape)
    consecutive = all(
        is_dense(share) and share.shape == own.shape and share.offset == whole.offset + i * count
        for i, share in enumerate(shares)
    )
    if move is Move.ALL_TO_ALL or not consecutive or set(copies) != {own}:
        return None
    return Regular(axes_of(call), move, "add", x, out, count)


class Swapper:
    """Plans one collective as swaps."""

    def __init__(self, call: Call, position: Position, workspace: Workspace, general: bool) -> None:
        members = list(position.group(axes_of(call)))
        self._axes, self._own, self._count = axes_of(call), members.index(position), len(members)
        self._workspace, self._general = workspace, general
        self.actions: list[Launch | Swap] = []
        if call.op is ops.all_reduce:
            self._all_reduce(call.inputs[0], call.outputs[0], call.attributes["combine"])
        elif call.attributes["transfer"].step.move is Move.REDUCE_SCATTER:
            self._reduce_scatter(_boxes(call)[0], call.outputs[0], "add")
        else:
            self._exchange(*_boxes(call), in_place=len(call.slots) > 1)

    def _pieces(self, x: Access) -> list[Access]:
        most = max(1, SWAP_BYTES // (self._count - 1) // x.buffer.dtype.itemsize)
        return [_part(x, piece) for piece in pieces(x.shape, most)]

    def _rounds(self, arrays: Sequence[Access]) -> list[dict[int, Access]]:
        """For each round, the piece of each other member's array that is left by then."""
        others = {member: self._pieces(x) for member, x in enumerate(arrays) if member != self._own}
        rounds = range(max(map(len, others.values())))
        return [{member: own[i] for member, own in others.items() if i < len(own)} for i in rounds]

    def _fold(self, terms: Sequence[Access], out: Access, combine: str = "add") -> None:
        """Of one term, this is a copy."""
        dtype, shape = out.buffer.dtype, out.shape or (1,)
        body = [Statement(Action.LOAD, dtype, False, access=i) for i in range(len(terms))]
        total = 0
        for i in range(1, len(terms)):
            body.append(Statement(Action.APPLY, wide(dtype), False, OPS[combine], (total, i)))
            total = len(body) - 1
        body.append(Statement(Action.STORE, dtype, False, None, (total,), len(terms)))
        accesses = tuple(x._replace(shape=shape, strides=x.strides or (1,)) for x in (*terms, out))
        self.actions += loop_launches(Loop(shape, 0, accesses, tuple(body), Origin()), self._workspace, self._general)

    def _room_for(self, x: Access) -> Access:
        return self._workspace.take(x.shape, x.buffer.dtype)

    def _swap(self, outgoing: dict[int, Access], incoming: dict[int, Access]) -> None:
        packed = {x: self._room_for(x) for x in dict.fromkeys(outgoing.values()) if not is_dense(x)}
        for x, room in packed.items():
            self._fold([x], room)
        self.actions.append(Swap(self._axes, {member: packed.get(x, x) for member, x in outgoing.items()}, incoming))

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
        own = _part(out, shares[self._own])
        self._reduce_scatter([_part(x, share) for share in shares], own, combine)
        self._exchange([own] * self._count, [_part(out, share) for share in shares], in_place=True)

"""Ring attention: queries and keys are both cut along the sequence, and the keys pass all queries block by block.

The ranks first deal their queries out token by token, so that rank r has those at r, r + n, r + 2n and so on. Each then
has an equal part of the work under any mask, be it causal or of packed documents. The keys are dealt out too, so that
every rank has a part of each block, and the next block is gathered while this one is used::

    as they come                      as they are dealt
    rank 0   queries 0 1 2 3          queries 0 2 4 6     keys 0 1 | 4 5
    rank 1   queries 4 5 6 7          queries 1 3 5 7     keys 2 3 | 6 7

The blocks' results are merged by their log-sum-exps. In the backward pass each block is an attention of its own, whose
result's gradient is scaled by the block's share of the softmax.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright.graph.ir import Node, Value
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.ops.pointwise import convert, exp, log, maximum
from shardwright.graph.ops.shapes import concat, full, transpose
from shardwright.graph.place import cut, merge_runs
from shardwright.program.joints import JointCut
from shardwright.program.ops import redistribute
from shardwright.strategies.layout import PARTIAL, REPLICATED, Layout, Sizes

_MOST_BLOCKS = 16  # so that a program does not grow with the ring


def can_deal(length: int, members: Any) -> Any:
    """Otherwise the queries stay where they are, and all keys are one block."""
    return length % members**2 == 0


class _KeyBlock(NamedTuple):
    sizes: Sizes
    """Of its keys, as two factors and what is left. The ranks hold parts of the second."""
    held: slice
    """Of the keys that a rank holds."""
    keys: slice
    first_query: int
    """Those before it see none of these keys."""


class RingAttention:
    def __init__(self, node: Node, joint_cut: JointCut) -> None:
        self._cut, self._options, factors = joint_cut, node.attributes, joint_cut.factors
        self._count, (_, first, second, _) = joint_cut.members, joint_cut.joint
        *operands, self._mask, self._step = attention.spread(node.inputs, node.slots)
        major, rest = factors.sizes[second], _rest_of(joint_cut)
        self._keys = major * rest
        own = [f for f in factors.seen_by(joint_cut.assignment) if f >= 0 and factors.labels[f] == "q"]
        self._deals = (
            own == [factors.labels.index("q")] * len(joint_cut.axes)
            and factors.sizes[first] % self._count == major % self._count == 0
            and all(can_deal(x, self._count) for x in (self._options["queries"], self._keys))
        )
        self._blocks = list(self._even_blocks()) if self._deals else [self._one_block(major, rest)]
        self._operands = [self._dealt(x, number) for number, x in enumerate(operands)]
        self._log_totals: list[Value] = []
        self._out, self._log_total = self._forward()
        self.result = self._returned(self._out, 0)

    def _even_blocks(self) -> Iterator[_KeyBlock]:
        count, blocks = self._count, min(self._count, _MOST_BLOCKS)
        each, queries = self._keys // count**2, self._options["queries"] // count
        for start, stop in (cut(count, blocks, number) for number in range(blocks)):
            first_query = start * each if self._options["causal"] else 0
            if first_query < queries:
                held, keys = (slice(start * x, stop * x) for x in (each, each * count))
                yield _KeyBlock((stop - start, count, each), held, keys, first_query)

    def _one_block(self, major: int, rest: int) -> _KeyBlock:
        return _KeyBlock((1, major, rest), slice(None), slice(0, self._keys), 0)

    def _layout(self, entry: int) -> Layout:
        return tuple(entry if axis in self._cut.axes else REPLICATED for axis in range(len(self._cut.position.mesh)))

    def _moved(self, x: Value, sizes: Sizes, source: int, target: int) -> Value:
        """`sizes` are the factors of the whole sequence. It goes first in memory, so that long runs travel."""
        order = (x.ndim - 2, *range(x.ndim - 2), x.ndim - 1)
        x, position = transpose(x, order), self._cut.position
        moved = redistribute(x, (*sizes, *x.shape[1:]), self._layout(source), self._layout(target), position)
        length = position.elements(sizes, self._layout(target))
        return transpose(moved.reshape(length, *x.shape[1:]), (*range(1, x.ndim - 1), 0, x.ndim - 1))

    def _dealing(self, x: Value, number: int) -> tuple[Sizes, int]:
        """The sequence's factors for the operand of this number, and the one that is cut once it is dealt."""
        count, each = self._count, x.shape[-2] // self._count
        return ((count, count, each), 1) if number else ((count, each, count), 2)

    def _dealt(self, x: Value, number: int) -> Value:
        sizes, factor = self._dealing(x, number)
        return self._moved(x, sizes, 0, factor) if self._deals else x

    def _returned(self, x: Value, number: int) -> Value:
        sizes, factor = self._dealing(x, number)
        return self._moved(x, sizes, factor, 0) if self._deals else x

    def _arguments(self, operands: Sequence[Value]) -> Iterator[tuple[list[Any], dict[str, Any]]]:
        """Attention's for each block. The next block's keys are always on their way."""
        mask, (q, k, v) = self._mask, operands
        if mask is not None:
            mask = mask.reshape(*[1] * (2 - mask.ndim), *mask.shape) if mask.ndim < 2 else mask
            mask = self._dealt(mask, 0) if mask.shape[-2] > 1 else mask
        fetches = ([self._moved(x[..., b.held, :], b.sizes, 1, REPLICATED) for x in (k, v)] for b in self._blocks)
        pairs = itertools.pairwise(itertools.chain(fetches, [[]]))
        for block, (fetched, _) in zip(self._blocks, pairs, strict=True):
            rows, shown = slice(block.first_query, None), mask
            if shown is not None:
                shown = shown[..., rows, :] if shown.shape[-2] > 1 else shown
                shown = shown[..., block.keys] if shown.shape[-1] > 1 else shown
            yield [q[..., rows, :], *fetched, shown, self._step], self._options_for(block)

    def _options_for(self, block: _KeyBlock) -> dict[str, Any]:
        place, count = self._options["place"], self._count
        if self._deals:
            number, (*outer, (length, _)) = self._cut.position.stretch(0, self._cut.axes).number, place.runs
            offset = place.offset - number * length + number + block.first_query * count
            place = place._replace(offset=offset, runs=merge_runs([*outer, (length - block.first_query, count)]))
        return {**self._options, "place": place, "key_range": (block.keys.start, self._keys)}

    def _forward(self) -> tuple[Value, Value]:
        """Rows are finished as soon as no later block has keys for them."""
        done: list[list[Value]] = []
        merged: list[Value] = []
        for operands, options in self._arguments(self._operands):
            slots = tuple(slot for slot, x in enumerate(operands) if x is not None)
            out, log_total = attention.node(tuple(operands[x] for x in slots), slots, options).outputs
            self._log_totals.append(log_total)
            new = [out, log_total[..., None]]
            if merged:
                finished = merged[0].shape[-2] - out.shape[-2]
                done.append([convert(x[..., :finished, :], y.dtype) for x, y in zip(merged, new, strict=True)])
                new = _merged([x[..., finished:, :] for x in merged], new)
            merged = new
        done.append([convert(merged[0], out.dtype), merged[1]])
        out, log_total = (concat(parts, -2) for parts in zip(*done, strict=True))
        return out, log_total

    def gradients(
        self, grad: Value, fresh: Mapping[int, Value], wanted: Collection[int], puts_off_weights: bool
    ) -> dict[int, Value]:
        dealt = [
            self._dealt(fresh[number], number) if number in fresh else x for number, x in enumerate(self._operands)
        ]
        grad, full_type = self._dealt(convert(grad, self._out.dtype), 0), self._log_total.dtype
        by_q: list[Value] = []
        shared: list[list[Value]] = []
        for block, log_total, (operands, options) in zip(
            self._blocks, self._log_totals, self._arguments(dealt), strict=True
        ):
            out, own, total = (x[..., block.first_query :, :] for x in (self._out, grad, self._log_total))
            own = convert(convert(own, full_type) * exp(log_total[..., None] - total), own.dtype)
            part, *by_block = attention_grad(*operands, out, log_total, own, tuple(options.items()))
            shared.append([self._moved(x, block.sizes, PARTIAL, 1) for x in by_block])
            if by_q:
                finished, so_far = by_q[-1].shape[-2] - part.shape[-2], by_q.pop()
                by_q.append(convert(so_far[..., :finished, :], grad.dtype))
                part = convert(so_far[..., finished:, :], full_type) + convert(part, full_type)
            by_q.append(part)
        found = [concat([convert(x, grad.dtype) for x in by_q], -2)]
        for x, parts in zip(dealt[1:], zip(*shared, strict=True), strict=True):
            unseen = x.shape[-2] - sum(part.shape[-2] for part in parts)
            found.append(concat([*parts, full((*x.shape[:-2], unseen, x.shape[-1]), 0, x.dtype)], -2))
        return {number: self._returned(found[number], number) for number in wanted}


def _rest_of(joint_cut: JointCut) -> int:
    """How many keys there are for each element of their major factor."""
    factors, second = joint_cut.factors, joint_cut.joint.second
    return math.prod(size for f, size in enumerate(factors.sizes) if factors.labels[f] == "k" and f != second)


def _merged(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    """Each is a result and its log-sum-exp, over keys that the other lacks."""
    largest = maximum(first[1], second[1])
    shares = [exp(x[1] - largest) for x in (first, second)]
    total = shares[0] + shares[1]
    outs = [convert(x[0], total.dtype) * (share / total) for x, share in zip((first, second), shares, strict=True)]
    return [outs[0] + outs[1], largest + log(total)]

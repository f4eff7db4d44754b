"""Experts by all-to-all: each token goes to the ranks that have its experts, and their results come back.

A rank sorts its tokens by their destinations, with a row for each token and chosen expert, and all ranks learn how many
each has for each. Only those rows travel. They arrive in a buffer with a fixed capacity, a little above what even
routing needs. If more are on their way to some rank, the whole group takes further rounds, so no token is ever dropped.
Only the first round keeps anything for the backward pass, and so memory does not depend on the routing.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from shardwright.graph.autodiff import input_gradients
from shardwright.graph.ir import Constant, Node, Value, nodes_since, serial_now
from shardwright.graph.ops.experts import experts
from shardwright.graph.ops.lookup import embedding
from shardwright.graph.ops.matmuls import as_rows
from shardwright.graph.ops.pointwise import INT, cast, convert
from shardwright.graph.ops.shapes import iota, stack
from shardwright.graph.ops.sorting import argsort
from shardwright.graph.place import Place
from shardwright.program.joints import JointCut
from shardwright.program.ops import Routing, added_by_experts, after, all_to_all, begin_rounds, end_rounds, redistribute
from shardwright.strategies.layout import REPLICATED

CAPACITY_FACTOR = 1.25
_X, _INDICES, _WEIGHTS, _UP, _DOWN = range(5)


class Dispatch:
    def __init__(self, node: Node, joint_cut: JointCut) -> None:
        self._inputs, self._attributes, indices = node.inputs, node.attributes, node.inputs[_INDICES]
        labels, (_, _, second, _) = joint_cut.factors.labels, joint_cut.joint
        place: Place = node.attributes["place"]
        unit = place.whole // joint_cut.factors.sizes[second]
        held = [range(*(unit * x for x in box[second])) for box in joint_cut.boxes(_UP)]
        counted = {label for dim in node.signature.inputs[_INDICES] for label in dim}
        rows = sum(
            math.prod(stop - start for label, (start, stop) in zip(labels, box, strict=True) if label in counted)
            for box in joint_cut.boxes()
        )
        even = rows * max(map(len, held)) / place.whole
        capacity = max(min(math.ceil(CAPACITY_FACTOR * even), rows), 1)
        self._routing, self._occupancy = Routing(joint_cut.axes, capacity, indices.size), even / capacity

        # Rows for experts that the group lacks come last, and stay here.
        members, table = len(held), np.zeros((place.whole, 1), INT)
        for number, own in enumerate(held):
            table[own.start : own.stop] = members - number
        destinations = members - embedding(Constant(table), indices.reshape(indices.size))
        self._order = argsort(destinations.reshape(indices.size))
        self._inverse = argsort(self._order)
        by_member = tuple(0 if axis in joint_cut.axes else REPLICATED for axis in range(len(joint_cut.assignment)))
        counts, whole = cast(destinations == iota((members,)), INT).sum(0), (REPLICATED,) * len(by_member)
        self._counts = redistribute(counts, (members, members), by_member, whole, joint_cut.position)

        self._first = self._round(node.inputs)
        out = self._returned(self._first.outputs[0])
        (out,) = self._further(lambda: [self._returned(self._round(node.inputs).outputs[0], out)], [out])
        self.result = convert(self._by_token(out), out.dtype).reshape(*indices.shape[:-1], out.shape[-1])

    def _sent(self, rows: Value, per_token: bool = True) -> Value:
        chosen = max(self._inputs[_INDICES].shape[-1], 1) if per_token else 1
        return all_to_all(embedding(as_rows(rows), self._order // chosen), self._counts, self._routing)

    def _returned(self, rows: Value, into: Value | None = None) -> Value:
        return all_to_all(rows, self._counts, self._routing._replace(returns=True), into)

    def _by_token(self, returned: Value) -> Value:
        """The sum of each token's rows, unrounded."""
        *tokens, chosen = self._inputs[_INDICES].shape
        rows = embedding(returned, self._inverse).reshape(math.prod(tokens), chosen, returned.shape[-1])
        return convert(rows, self._inputs[_WEIGHTS].dtype).sum(1)

    def _round(self, inputs: Sequence[Value]) -> Node:
        """The rank's own experts, on what arrives. A row that is not filled is zeros, which names no expert."""
        x, indices, weights, up, down = inputs
        routes = self._sent(stack([cast(indices + 1, weights.dtype), weights], -1), per_token=False)
        local = cast(routes[:, :1], INT) - (1 + self._attributes["place"].offset)
        routing = {"place": Place.of_whole(up.shape[0]), "occupancy": self._occupancy}
        return experts.node(
            (self._sent(x), local, routes[:, 1:], up, down), (*range(5),), {**self._attributes, **routing}
        )

    def _further(self, round_: Callable[[], Sequence[Value]], results: Sequence[Value]) -> list[Value]:
        """The results, once each further round has written its part into them."""
        start, since = begin_rounds(self._counts, self._routing), serial_now()
        nodes = nodes_since(writes := round_(), since)
        read = (x for node in sorted(nodes, key=lambda x: x.serial) for x in node.inputs if x.node not in nodes)
        end = end_rounds([start, *(x for x in dict.fromkeys(read) if not isinstance(x, Constant)), *writes])
        return [after(x, end) for x in results]

    def _round_gradients(self, node: Node, inputs: Sequence[Value], grad: Value) -> dict[int, Value]:
        arrived = [*node.inputs[:_UP], *inputs[_UP:]]
        found = input_gradients(node, [self._sent(convert(grad, node.outputs[0].dtype)), None], arrived)
        return {number: x for number, x in enumerate(found) if x is not None}

    def gradients(
        self, grad: Value, fresh: Mapping[int, Value], wanted: Collection[int], puts_off_weights: bool
    ) -> dict[int, Value]:
        """The experts' own gradients are made while the tokens' travel back. If they are put off, so are their
        further rounds."""
        inputs, since = [fresh.get(number, x) for number, x in enumerate(self._inputs)], serial_now()
        first = self._round_gradients(self._first, inputs, grad)
        of_tokens = {number: self._returned(first[number]) for number in wanted if number < _UP}
        of_experts = {number: first[number] for number in wanted if number >= _UP}
        late = nodes_since(of_experts.values(), since) - nodes_since(of_tokens.values(), since)
        for node in sorted(late, key=lambda x: x.serial):
            node.put_off()

        def completed(totals: Mapping[int, Value]) -> dict[int, Value]:
            def round_() -> list[Value]:
                parts = self._round_gradients(self._round(inputs), inputs, grad)
                return [
                    self._returned(parts[number], x) if number < _UP else _added(x, parts[number])
                    for number, x in totals.items()
                ]

            return dict(zip(totals, self._further(round_, list(totals.values())), strict=True))

        found = completed(of_tokens) | completed(of_experts) if puts_off_weights else completed(of_tokens | of_experts)
        if _X in found:
            found[_X] = self._by_token(found[_X])
        if _WEIGHTS in found:
            found[_WEIGHTS] = embedding(found[_WEIGHTS], self._inverse)
        return {number: x.reshape(inputs[number].shape) for number, x in found.items()}


def _added(total: Value, gradient: Value) -> Value:
    is_added = added_by_experts(total, gradient)
    assert is_added
    return gradient

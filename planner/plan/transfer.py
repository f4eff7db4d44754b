"""Carry a sharding over to the same model on other inputs, with no search.

Ops are matched by name and their factors by label. Any assignment is right for any op, so one that has no match, as
in a branch that the example did not take, costs only speed: it cuts the batch.
"""

import bisect
import itertools
from collections.abc import Sequence

from shardwright.common.errors import ShardwrightError
from shardwright.graph.ir import Node, Value
from shardwright.planner.plan.record import entry_names, root_name, tensor_factor_names
from shardwright.program.sharding import Block, Sharding
from shardwright.program.staging import Staging
from shardwright.strategies.layout import PARTIAL, REPLICATED, TIME, Layout
from shardwright.strategies.shardable import ShardableGraph

Words = tuple[str | int, ...]
"""A layout over space, with names in place of factors' numbers."""


class OtherStages(ShardwrightError):
    """The model now reads a weight in a stage that does not hold it."""


def _words(layout: Layout, names: Sequence[str]) -> Words:
    return tuple(names[entry] if entry >= 0 else entry for entry in layout[1:])


def _labels(word: str) -> list[str]:
    return [name.split(".")[0] for name in word.split("+")]


def _layout(words: Words, names: Sequence[str], allowed: Sequence[int]) -> Layout:
    """A dimension may have more or fewer factors than it had, so "n.1" falls back on the first of "n"."""

    def entry(word: str | int) -> int:
        if isinstance(word, int):
            return word if word in allowed else REPLICATED
        alike = [f for f in allowed if f >= 0 and _labels(names[f]) == _labels(word)]
        return next((f for f in alike if names[f] == word), next(iter(alike), REPLICATED))

    return tuple(map(entry, words))


class Choices:
    """A sharding by names. It does not refer to the graph."""

    def __init__(self, graph: ShardableGraph, sharding: Sharding) -> None:
        self._mesh, self._rest = sharding.mesh, (sharding.pipeline, sharding.matmul_pieces, sharding.offloads)
        self._ops = {shardable.name: _words(x, entry_names(shardable)) for shardable, x in sharding.assignments.items()}
        self._shared_layouts = {
            root_name(graph, x): _words(shared_layout, tensor_factor_names(graph, x))
            for x, shared_layout in sharding.shared_layouts.items()
        }
        self._pipeline, staging = sharding.pipeline, Staging(graph, sharding)
        self._blocks = staging.blocks
        self._block_of = {
            x.name: number for number, own in enumerate(self._blocks) for x in graph.ops[own.start : own.stop]
        }
        self._holders = {weight.name: staging.holders(value) for value, weight in graph.weights.items()}
        self._storage = {graph.weights[value].name: storage for value, storage in sharding.storage.items()}

    def _micro_batches(self, graph: ShardableGraph) -> int:
        if self._mesh[TIME] == 1 or graph.batch is None or not graph.can_micro_batch:
            return 1
        return min(self._mesh[TIME], graph.batch.size)

    def applied_to(self, graph: ShardableGraph) -> Sharding:
        """The weights must have the factors that they had, so that their shards stay where they are."""
        mesh = (self._micro_batches(graph), *self._mesh[1:])
        time = graph.timing(mesh).batch

        def by_batch(owner: Node | Value) -> Words:
            return tuple(graph.factor_number(owner, graph.batch) if length > 1 else REPLICATED for length in mesh[1:])

        assignments, shared_layouts = {}, {}
        for shardable in graph.ops:
            words = self._ops.get(shardable.name, by_batch(shardable.node))
            space = _layout(words, entry_names(shardable), shardable.entries)
            assignments[shardable] = (graph.factor_number(shardable.node, time), *space)
        for root in filter(graph.has_shared_layout, graph.readers):
            names = tensor_factor_names(graph, root)
            words = self._shared_layouts.get(root_name(graph, root), by_batch(root))
            allowed = [*range(len(names)), *[PARTIAL] * (root in graph.trained)]
            shared_layouts[root] = (graph.factor_number(root, time), *_layout(words, names, allowed))
        storage = {x: self._storage[weight.name] for x, weight in graph.weights.items()}
        sharding = Sharding(mesh, assignments, shared_layouts, storage, self._blocks_of(graph), *self._rest)
        self._check_stages(graph, sharding)
        return sharding

    def _blocks_of(self, graph: ShardableGraph) -> tuple[Block, ...]:
        """An op goes to its namesake's block, if that keeps the order and every weight's readers in its stages."""
        wishes, anchors = [0], []
        for shardable in graph.ops:
            holders = [self._holders[graph.weights[x.root].name] for x in shardable.operands if x.root in graph.weights]
            wanted = self._block_of.get(shardable.name, wishes[-1])
            allowed = (
                number
                for number, block in enumerate(self._blocks)
                if all(self._pipeline.stage_of(block.chunk) in own for own in holders)
            )
            wishes.append(min(allowed, key=lambda x: abs(x - wanted), default=wanted) if holders else wanted)
            anchors.append(wishes[-1] if holders else len(self._blocks))
        latest = list(itertools.accumulate(reversed(anchors), min))[::-1]
        ordered = list(itertools.accumulate(map(min, wishes[1:], latest), max))
        bounds = [bisect.bisect_left(ordered, number) for number in range(len(self._blocks) + 1)]
        return tuple(x._replace(start=bounds[i], stop=bounds[i + 1]) for i, x in enumerate(self._blocks))

    def _check_stages(self, graph: ShardableGraph, sharding: Sharding) -> None:
        staging = Staging(graph, sharding)
        moved = [
            x.name
            for value, x in graph.weights.items()
            if value in graph.readers and staging.holders(value) != self._holders[x.name]
        ]
        if moved:
            raise OtherStages(
                f"its ops do not fall into the plan's stages: {moved[0]} is read in others. "
                'Pass plan={"pipeline": 1}.'
            )

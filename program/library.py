"""Lower each kind of block, message and update once. Programs call these functions, and the simulator prices them."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwright.graph.ir import Constant, Origin, Placeholder, Value, originating
from shardwright.graph.ops.collective import all_reduce
from shardwright.graph.ops.shapes import full, identity
from shardwright.graph.tables import Cache
from shardwright.program.calls import Function
from shardwright.program.drafts import Code, Draft, Role
from shardwright.program.gradients import Delivery, Gradients, is_made_as_summed
from shardwright.program.independent import Globals
from shardwright.program.inputs import LocalInputs
from shardwright.program.local import Localiser
from shardwright.program.ops import overwrite, receive, redistribute, send
from shardwright.program.outlines import Outline, Outlines
from shardwright.program.overlapping import in_pieces, is_even
from shardwright.program.partition import Partition
from shardwright.program.pipeline import Phase
from shardwright.program.recompute import redone
from shardwright.program.rows import Rows
from shardwright.program.sharding import Block, Recompute
from shardwright.program.staging import Flow, Part, Staging, shares_of
from shardwright.program.target import Target
from shardwright.program.update import GRADIENT, RankShard, Scalar, Training, Updater
from shardwright.strategies.layout import REPLICATED, TIME, Position, Stages
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph


class BlockUse(NamedTuple):
    """A block under one sharding."""

    block: Block
    outline: Outline
    flows: Mapping[Value, Flow]
    key: Hashable
    """All that its functions depend on, but for the micro-batch."""

    @property
    def delivered(self) -> list[Value]:
        return [weight for weight, flow in self.flows.items() if flow.delivers]

    @property
    def passed(self) -> list[Value]:
        """The weights to whose gradients other blocks of the chunk add too."""
        return [weight for weight, flow in self.flows.items() if flow.arrives or flow.leaves]


class Library:
    """It may serve many shardings of a model. Unless it is `exact`, its functions are only good for pricing."""

    def __init__(
        self,
        graph: ShardableGraph,
        training: Training | None,
        target: Target,
        exact: bool = True,
        local: LocalInputs | None = None,
    ) -> None:
        self.graph, self.training, self.target, self._exact = graph, training, target, exact
        self.globals, self.trains = Globals(graph, target, local), graph.model.loss in graph.trained
        self.scalars: dict[Scalar, Placeholder] = {}
        self.loss_scale = (
            Placeholder("loss_scale", (), np.float32) if training and graph.precision.scales_loss else None
        )
        self.go: Value = Placeholder("go", (), np.bool_)
        """Whether the step is to change anything."""
        scales = training and (training.clip_norm is not None or self.loss_scale is not None)
        self.scale: Value | None = Placeholder("scale", (), np.float64) if scales else None
        """By which the update multiplies the gradients."""
        self.factor = Placeholder("factor", (), np.float64)
        """The same, from the host, for an update that runs alone."""
        for value in (x for x in (self.loss_scale, self.go, self.scale, self.factor) if x is not None):
            self.globals.declare(value)
        self._outlines: dict[Hashable, Outlines] = {}
        self._keys: dict[Hashable, int] = {}
        self._codes: dict[Hashable, Code] = {}
        precision = graph.precision
        forms = {x: (graph.dims(x), x.dtype, precision.stored(x), precision.has_master(x)) for x in graph.weights}
        self._weight_kinds = {x: self._keys.setdefault(form, len(self._keys)) for x, form in forms.items()}

    def outlines(self, staging: Staging) -> Outlines:
        if staging.bounds not in self._outlines:
            self._outlines[staging.bounds] = Outlines(self.graph, staging.bounds, self._exact)
        return self._outlines[staging.bounds]

    def draft(self, name: str, values: Sequence[Value]) -> Draft:
        return Draft(name, values, self.globals.views, self.target)

    def _code(self, key: Hashable, lower: Callable[[], Code]) -> Code:
        return self._codes.get(key) or self._codes.setdefault(key, lower())

    def use_of(self, staging: Staging, block: Block) -> BlockUse:
        graph, sharding, outlines = self.graph, staging.sharding, self.outlines(staging)
        outline, own, timing = outlines.of(*block[:2]), graph.ops[block.start : block.stop], graph.timing(sharding.mesh)
        flows = {x: staging.flow(x, block) for x in outline.weights}
        again = redone(graph, block) if block.recompute is not Recompute.FULL else ()
        key = (
            (id(outlines), outline.kind, sharding.mesh, staging.pipeline.zero_bubble, block.recompute),
            *((sharding.assignments[x], x in again) for x in own),
            *((staging.layout(x), x in graph.readers and staging.gradient_layout(x)) for x in outline.taken),
            *(x in graph.readers and staging.gradient_layout(x) for x in outline.made),
            *((sharding.storage[x], flows[x], staging.gradient_layout(x), len(staging.holders(x)) > 1) for x in flows),
            *((number, i) for x, i in timing.counted_once if 0 <= (number := graph.order[x] - block.start) < len(own)),
            graph.model.loss in timing.summed,
            *(_timed(staging, x, block.stop) for x in (own if timing.totals else ())),
            staging.is_first_pass,
        )
        return BlockUse(block, outline, flows, self._keys.setdefault(key, len(self._keys)))

    def block(
        self, staging: Staging, use: BlockUse, position: Position, deliveries: Mapping[Value, Delivery], is_last: bool
    ) -> Code:
        """`is_last` says that the micro-batch is, whose updates of the model's own state are the ones that count."""
        if staging.is_first_pass:
            return self._code((use.key, position.coordinates), lambda: self._first_pass(staging, use, position))
        storage, updates = (
            staging.sharding.storage,
            is_last and not self.graph.model.updates.keys().isdisjoint(use.flows),
        )
        own = {x: deliveries[x] for x in use.delivered}
        early = frozenset(x for x in use.passed if deliveries[x].is_first and is_made_as_summed(staging, x))
        if self.target.can.overlaps:  # the last then differs only if it has a reduction to start
            own = {x: Delivery(first, last and (first or storage[x].deferred)) for x, (first, last) in own.items()}
        key = (use.key, position.coordinates, *own.values(), *(x in early for x in use.passed), updates)
        code, count = (
            self._code(key, lambda: self._block(staging, use, position, own, early, updates)),
            staging.sharding.matmul_pieces,
        )
        if count == 1 or not self.target.can.overlaps:
            return code
        return self._code(
            (key, count), lambda: _in_pieces(code, count) if self._is_even(staging, use, position) else code
        )

    def _is_even(self, staging: Staging, use: BlockUse, position: Position) -> bool:
        """If so, all ranks of the stage have instructions of the same shapes."""
        assignments, sizes = staging.sharding.assignments, self.graph.factoring.sizes
        cuts = [(x.factors.sizes, x.factors.seen_by(assignments[x])) for x in staging.ops_of(use.block)]
        cuts += [(sizes(x), staging.layout(x)) for x in (*use.outline.taken, *use.outline.made)]
        return all(is_even(position, *x) for x in cuts)

    def _partition(self, staging: Staging, use: BlockUse, position: Position) -> tuple[Draft, Partition]:
        """With its weights gathered."""
        draft, localiser = self.draft(f"block {use.outline.kind}", use.outline.values), Localiser(self.graph, position)
        weights = {x: self._weight(staging, draft, x, position) for x in use.outline.weights}
        one = Partition(staging, use.block, self.globals.maker(localiser, self.outlines(staging)), weights, self.target)
        one.gather()
        draft.end(Part.GATHER)
        return draft, one

    def _lowered(self, draft: Draft, one: Partition, outline: Outline) -> Code:
        code = draft.lowered(paths_of(self.graph, outline))
        code.draws, code.is_pinned = one.localiser.drawn(outline.nodes), bool(one.localiser.pinned)
        return code

    def _first_pass(self, staging: Staging, use: BlockUse, position: Position) -> Code:
        (draft, one), own = self._partition(staging, use, position), staging.ops_of(use.block)
        read, totals = {x.root for op in own for x in op.operands}, staging.timing.total_roots
        for root in filter(read.__contains__, use.outline.taken):
            layout, dtype = staging.form(root, False)
            one.set_value(root, draft.take(Role.VALUE, root, self.graph.local_shape(root, layout, position), dtype))
        one.forward()
        for root in (x for op in own for x in op.node.outputs):
            if staging.last_reader(root) >= use.block.stop:
                draft.give(Role.VALUE, root, one.value(root))
            if root in totals:
                total, term = draft.take(Role.WHOLE, root, root.shape, root.dtype), one.whole_value(root)
                draft.effects.append(overwrite(total, term if position.is_first([TIME]) else total + term, True))
        draft.end(Part.FORWARD)
        return self._lowered(draft, one, use.outline)

    def shared_totals(self, staging: Staging, roots: Sequence[Value], position: Position) -> Code:
        """Give all stages what the first pass has added up in each."""
        draft, stages = self.draft("totals", roots), Stages(tuple(range(staging.pipeline.stages)))
        for root in roots:
            total = draft.take(Role.WHOLE, root, root.shape, root.dtype)
            is_here = staging.stage_of(self.graph.makers[root][0]) == position.stage
            found = all_reduce(total if is_here else full(root.shape, 0, root.dtype), stages)
            draft.effects.append(overwrite(total, found, True))
        draft.end(Part.FORWARD)
        return draft.lowered()

    def _block(
        self,
        staging: Staging,
        use: BlockUse,
        position: Position,
        deliveries: Mapping[Value, Delivery],
        early: Collection[Value],
        updates: bool,
    ) -> Code:
        """The `early` weights' gradients pass from block to block in the memory of their totals."""
        graph, (block, outline, flows, _) = self.graph, use
        draft, one = self._partition(staging, use, position)

        def take(role: Role, root: Value) -> Value:
            layout, dtype = staging.form(root, role is Role.GRADIENT)
            return draft.take(role, root, graph.local_shape(root, layout, position), dtype, own=root in flows)

        for shardable, index in (x for x in staging.timing.totals if block.start <= graph.order[x[0]] < block.stop):
            root = shardable.operands[index].root
            one.totals[root] = draft.take(Role.WHOLE, root, root.shape, root.dtype)
        for root in outline.taken:
            one.set_value(root, take(Role.VALUE, root))
        one.forward()
        for root in outline.made:
            if graph.is_read_from(root, block.stop):
                draft.give(Role.VALUE, root, one.value(root))
            elif graph.makers[root][0].is_result:
                draft.keep(Role.RESULT, root, identity(one.value(root)))
            if root in graph.retained:
                draft.keep(Role.RETAINED, root, identity(one.value(root)))
        for weight, new in graph.model.updates.items() if updates else ():
            if block.start <= graph.order[graph.makers[new][0]] < block.stop:
                draft.give(Role.VALUE, weight, one.updated(weight))
        draft.end(Part.FORWARD)
        with originating(Origin("", "backward")):
            if self.trains:
                gradients, puts_off = (
                    Gradients(staging, position, self.target, draft, deliveries),
                    staging.pipeline.zero_bubble,
                )
                one.gather()
                draft.end(Part.REGATHER)
                for root in (x for x in (*outline.taken, *outline.made) if graph.gets_gradient_from(x, block.stop)):
                    one.set_gradient(root, take(Role.GRADIENT, root))
                for part in (Part.BACKWARD, Part.WEIGHTS)[: 1 + puts_off]:
                    makes_weights = part is Part.WEIGHTS or not puts_off
                    for weight in (x for x in flows if flows[x].arrives and makes_weights):
                        arrived = gradients.so_far(weight) if weight in early else take(Role.GRADIENT, weight)
                        one.set_gradient(weight, arrived)
                    if part is Part.BACKWARD:
                        one.backward(flows, gradients.deliver, self.loss_scale)
                        for root in (x for x in outline.taken if graph.gets_gradient_from(x, block.start)):
                            draft.give(Role.GRADIENT, root, one.take_gradient(root))
                        for root, grad in one.watched.items():
                            draft.keep(Role.WATCHED, root, identity(grad))
                    else:
                        one.weight_gradients()
                    for weight in (x for x in flows if flows[x].leaves and makes_weights):
                        if weight in early:
                            gradients.begin(weight, one.take_gradient(weight))
                        else:
                            draft.give(Role.GRADIENT, weight, one.take_gradient(weight), own=True)
                    draft.end(part)
                gradients.accumulate()
                draft.effects += one.replayed
                draft.end(Part.ACCUMULATE)
        return self._lowered(draft, one, outline)

    def _weight(self, staging: Staging, draft: Draft, weight: Value, position: Position) -> Value:
        shape = position.shape(self.graph.factoring.sizes(weight), staging.sharding.storage[weight].weight)
        return draft.state("weight", weight, shape, self.graph.precision.stored(weight))

    def message(self, staging: Staging, phase: Phase, source: int, position: Position, sends: bool) -> Code:
        """Ranks that have the same shard each send a part of it, and the receivers gather those."""
        (roots, stages), role = staging.carried(phase, source), (Role.VALUE, Role.GRADIENT)[phase]
        draft, whole = self.draft("message", roots), (REPLICATED,) * len(position.mesh)

        def lower() -> Code:
            for root in roots:
                layout, dtype = staging.form(root, role is Role.GRADIENT)
                shape, shares = self.graph.local_shape(root, layout, position), shares_of(layout, position.mesh)
                sizes = (math.prod(shape),)
                if sends:
                    x = draft.take(role, root, shape, dtype)
                    x = redistribute(x, sizes, whole, shares, position) if 0 in shares else x
                    draft.effects.append(send(x, stages))
                else:
                    x = receive(position.shape(sizes, shares) if 0 in shares else shape, dtype, stages)
                    x = redistribute(x, sizes, shares, whole, position).reshape(shape) if 0 in shares else x
                    draft.give(role, root, x)
            draft.end("send" if sends else "receive")
            return draft.lowered()

        with originating(Origin("", ("forward", "backward")[phase])):
            return self._code((staging, phase, source, position, sends), lower)

    def _for_weight(
        self, staging: Staging, weight: Value, position: Position, key: Hashable, write: Callable[[Draft], object]
    ) -> Code:
        def lower() -> Code:
            draft = self.draft("weight", [weight])
            with originating(Origin("", "update")):
                write(draft)
                return draft.lowered()

        return self._code((key, self._weight_kinds[weight], staging.sharding.storage[weight], position[:2]), lower)

    def finish(self, staging: Staging, weight: Value, position: Position, count: int | None) -> Code:
        """Complete a weight's total. `count` is as for `Gradients.finish`."""

        def write(draft: Draft) -> None:
            Gradients(staging, position, self.target, draft).finish(weight, count)

        holders, is_sparse = staging.holders(weight), weight in self.graph.row_sparse
        where = holders[1:] and holders, position.stage == holders[0]
        key = ("finish", count, is_sparse, where, is_sparse or staging.gradient_layout(weight))
        return self._for_weight(staging, weight, position, key, write)

    def _total(
        self, staging: Staging, draft: Draft, weight: Value, position: Position, rows: int | None
    ) -> Value | Rows:
        shard = RankShard(self.graph.dims(weight), staging.sharding.storage[weight].state, position)
        if rows is None:
            return draft.take(Role.TOTAL, weight, shard.local_shape, weight.dtype)
        indices = draft.take(Role.INDICES, weight, (rows,), np.dtype(np.int64))
        return Rows(indices, draft.take(Role.TOTAL, weight, (rows, shard.matrix[1]), weight.dtype))

    def update(
        self, staging: Staging, weight: Value, position: Position, rows: int | None, alone: bool = False
    ) -> Code:
        """`rows` counts those of a row-sparse total. An update `alone` is of gradients that are checked."""
        graph, training, name = self.graph, self.training, self.graph.weights[weight].name
        assert training is not None
        on_host = staging.sharding.offloads and can_offload(graph, weight, self.target)

        def write(draft: Draft) -> None:
            storage, updater = staging.sharding.storage[weight], Updater(training, name, self.scalars)
            shard = RankShard(graph.dims(weight), storage.state, position)
            kinds = ["master"] * graph.precision.has_master(weight) + [*training.slots(name)]
            state = {kind: draft.state(kind, weight, shard.local_shape, weight.dtype, on_host) for kind in kinds}
            own, total = (
                self._weight(staging, draft, weight, position),
                self._total(staging, draft, weight, position, rows),
            )
            scale, go = (self.factor, Constant(True)) if alone else (self.scale, self.go)
            draft.effects += updater.update(own, state, total, shard, storage, scale, go)
            draft.end(Part.UPDATE)
            for scalar in self.scalars.values():
                self.globals.declare(scalar)

        key = ("update", training.groups[name], training.cohort(name), rows, alone, on_host)
        return self._for_weight(staging, weight, position, key, write)

    def keep_gradient(self, staging: Staging, weight: Value, position: Position, rows: int | None) -> Code:
        """In state of its own: dense and unscaled, and whether or not it is finite."""
        accumulates = self.training is not None and self.training.accumulates

        def write(draft: Draft) -> None:
            shard = RankShard(self.graph.dims(weight), staging.sharding.storage[weight].state, position)
            total = self._total(staging, draft, weight, position, rows)
            total = total.dense(shard.local_shape, shard.matrix[0]) if isinstance(total, Rows) else total
            kept = draft.state(GRADIENT, weight, shard.local_shape, weight.dtype)
            total = total if self.loss_scale is None else total / self.loss_scale
            draft.effects.append(kept := overwrite(kept, kept + total if accumulates else total, True))
            if accumulates:
                Gradients(staging, position, self.target, draft).square(weight, kept)
            draft.end(Part.UPDATE)

        return self._for_weight(
            staging, weight, position, ("keep", rows, position.stage == staging.holders(weight)[0]), write
        )

    def assign(self, staging: Staging, weight: Value, position: Position) -> Code:
        """Give a parameter the value that the model itself has made for it."""

        def write(draft: Draft) -> None:
            own, layout = self._weight(staging, draft, weight, position), staging.sharding.storage[weight].weight
            new = draft.take(Role.VALUE, weight, self.graph.local_shape(weight, layout, position), weight.dtype)
            draft.effects.append(overwrite(own, new.reshape(own.shape), self.go))
            draft.end(Part.UPDATE)

        return self._for_weight(staging, weight, position, "assign", write)


def can_offload(graph: ShardableGraph, weight: Value, target: Target) -> bool:
    """The state of a table that is updated by rows stays with it."""
    return target.can.offloads and weight not in graph.row_sparse and not isinstance(weight, Cache)


def _timed(staging: Staging, shardable: ShardableOp, stop: int) -> Hashable:
    """An op's part in the first pass, and the totals that it reads."""
    timing = staging.timing
    made = ((x in timing.total_roots, staging.last_reader(x) >= stop) for x in shardable.node.outputs)
    return (
        shardable in timing.first_pass,
        *made,
        *((shardable, i) in timing.totals for i in range(len(shardable.operands))),
    )


def _in_pieces(code: Code, count: int) -> Code:
    return replace(
        code, parts={part: Function(x.name, in_pieces(x.instructions, count)) for part, x in code.parts.items()}
    )


def paths_of(graph: ShardableGraph, outline: Outline) -> list[str]:
    """The labels that a block's instructions may have."""
    return [*(node.origin.path for node in outline.nodes), *(graph.weights[x].name for x in outline.weights)]

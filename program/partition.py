"""One rank's graph for one block and micro-batch: forward and backward on shards, with the communication between
ops."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from dataclasses import replace
from functools import partial

from shardwright.graph.autodiff import accumulate
from shardwright.graph.ir import Constant, Node, Origin, Value, nodes_since, originating, serial_now
from shardwright.graph.ops.pointwise import convert
from shardwright.graph.ops.shapes import full
from shardwright.graph.ops.sparse import without_padding
from shardwright.program.chunked_loss import ChunkedLoss
from shardwright.program.independent import Maker
from shardwright.program.local import LocalOp
from shardwright.program.recompute import is_random, only_gathers, reads_of, redone, remakes_masks
from shardwright.program.rows import Rows
from shardwright.program.sharding import Block, Recompute
from shardwright.program.staging import Flow, Staging
from shardwright.program.target import Target
from shardwright.program.update import RankShard
from shardwright.strategies.layout import REPLICATED, TIME, Layout, settled
from shardwright.strategies.op_graph import ShardableOp

Slice = tuple[Value, Layout]
Deliver = Callable[[Value, Value | Rows], None]
"""Takes a parameter and its gradient, as its readers leave it. A row-sparse table's comes once for each look-up."""


class Partition:
    """`weights` holds this rank's shard of each parameter that the block reads."""

    def __init__(
        self, staging: Staging, block: Block, maker: Maker, weights: Mapping[Value, Value], target: Target
    ) -> None:
        self.staging, self.graph, self.sharding, self.block = staging, staging.graph, staging.sharding, block
        self.maker, self.localiser, self.position = maker, maker.localiser, maker.localiser.position
        self.timing = self.graph.timing(self.position.mesh)
        self.whole: Layout = (REPLICATED,) * len(self.position.mesh)
        self.replayed: list[Value] = []
        """What a block that is recomputed in full makes, whether or not it is read."""
        self.watched: dict[Value, Value] = {}
        """The gradients of the watched values that it makes."""
        self.totals: dict[Value, Value] = {}
        """The sums over the whole batch that it reads."""
        self._ops, self._weights = staging.ops_of(block), weights
        self._target, self._overlaps = target, target.can.overlaps
        self._convert = self.localiser.convert
        self._held: dict[Value, Slice] = {}
        self._unsettled: dict[Value, Slice] = {}
        """The roots that were only gathered on their way to their shared layouts, as they were before."""
        self._local: dict[ShardableOp, LocalOp] = {}
        self._chunked: dict[ShardableOp, ChunkedLoss | None] = {}
        self._gathered: dict[tuple[ShardableOp, int], Value] = {}
        self._grads: dict[Value, Slice] = {}
        self._put_off: list[Callable[[], None]] = []

    def gather(self) -> None:
        """Where communication overlaps, fetch the weights ahead of their use. Those that go unused are dead code."""
        for shardable in self._ops if self._overlaps else ():
            phase = "backward" if shardable in self._local else "forward"
            for index in (i for i, x in enumerate(shardable.operands) if x.root in self.graph.weights):
                with originating(Origin(shardable.node.origin.path, phase)):
                    self._gathered.pop((shardable, index), None)
                    self._gathered[shardable, index] = self._fetch(shardable, index)

    def forward(self) -> None:
        for shardable in self._ops:
            with originating(Origin(shardable.node.origin.path)):
                roots = [self._fetch(shardable, index) for index in range(len(shardable.operands))]
                self._run(shardable, roots, self._held)

    def _run(self, shardable: ShardableOp, roots: list[Value], held: MutableMapping[Value, Slice]) -> None:
        assignment = self.sharding.assignments[shardable]
        local = self._local[shardable] = self.localiser.shardable(shardable, assignment, roots)
        if (head := self.graph.heads.get(shardable)) and head.makers[0] in self._local:
            makers = [self._local[x] for x in head.makers]
            chunked = self._chunked[shardable] = ChunkedLoss.of(makers, local, head.is_summed, self._target)
            local = local if chunked is None else replace(local, outputs=[chunked.losses, *local.outputs[1:]])
        for output, (value, result) in enumerate(zip(shardable.node.outputs, local.outputs, strict=True)):
            made, layout = shardable.factors.output_layout(output, assignment), self.staging.layout(value)
            held[value] = self._convert(value, result, made, layout), layout
            if only_gathers(made, layout):
                self._unsettled[value] = result, made

    def never_made(self) -> set[Value]:
        """What a loss that runs in chunks has no use for as a whole."""
        losses = (x for x, chunked in self._chunked.items() if chunked is not None)
        return {value for x in losses for value in (*self.graph.heads[x].logits, *x.node.outputs[1:])}

    def value(self, root: Value) -> Value:
        """An activation as it waits for its readers, or a result, whole but for the micro-batches."""
        return self._held[root][0]

    def whole_value(self, root: Value) -> Value:
        return convert(self._convert(root, *self._held[root], self.whole), root.dtype)

    def set_value(self, root: Value, local: Value) -> None:
        self._held[root] = local, self.staging.layout(root)

    def take_gradient(self, root: Value) -> Value:
        layout, dtype = self.staging.gradient_layout(root), self.graph.precision.gradient(root)
        if root not in self._grads:
            return full(self.graph.local_shape(root, layout, self.position), 0, dtype)
        return convert(self._grads.pop(root)[0], dtype)

    def set_gradient(self, root: Value, local: Value) -> None:
        self._grads[root] = local, self.staging.gradient_layout(root)

    def updated(self, parameter: Value) -> Value:
        """This rank's shard of what the model itself makes of a parameter."""
        value = self.graph.model.updates[parameter]
        return self._convert(value, *self._held[value], self.sharding.storage[parameter].weight)

    def backward(self, flows: Mapping[Value, Flow], deliver: Deliver, loss_scale: Value | None) -> None:
        """Each parameter's gradient is delivered as soon as it is made, unless the schedule puts that off."""
        loss = self.graph.model.loss
        if loss in self._held:
            counts = loss in self.timing.summed or self.position.is_first([TIME])
            seed = loss_scale if counts and loss_scale is not None else Constant(counts, loss.dtype)
            self._grads[loss] = seed, self.whole
        first_readers = {x.root: shardable for shardable in reversed(self._ops) for x in shardable.operands}
        replay = _Replay(self, self.block)
        for shardable in reversed(self._ops):
            with originating(Origin(shardable.node.origin.path, "backward")):
                if (made := shardable.node.outputs[0]) in self.graph.watched:
                    self.watched[made] = self.take_gradient(made)
                elif not self._grads.keys().isdisjoint(shardable.node.outputs):
                    if self.graph.gives_rows(shardable):
                        self._for_weights(partial(deliver, shardable.operands[0].root, self._rows(shardable)))
                    else:
                        self._op_backward(shardable, replay.again(shardable))
                for root in dict.fromkeys(operand.root for operand in shardable.operands):
                    if root in flows and flows[root].delivers and first_readers[root] is shardable:
                        self._for_weights(partial(self._deliver, shardable, root, deliver))
        self._catch_up()

    def _for_weights(self, work: Callable[[], None]) -> None:
        if self.sharding.pipeline.zero_bubble or self._overlaps:
            self._put_off.append(work)
        else:
            work()

    def _catch_up(self) -> None:
        """Where communication overlaps, an op's weight gradient is made while its input's gradient is being reduced."""
        if not self.sharding.pipeline.zero_bubble:
            self.weight_gradients()

    def weight_gradients(self) -> None:
        """What `backward` put off."""
        waiting, self._put_off = self._put_off, []
        for work in waiting:
            work()

    def _deliver(self, shardable: ShardableOp, weight: Value, deliver: Deliver) -> None:
        with originating(Origin(shardable.node.origin.path, "backward")):
            deliver(weight, self.take_gradient(weight))

    def _incoming(self, shardable: ShardableOp) -> list[Value | None]:
        """The gradients of an op's outputs, cut as it makes them."""
        assignment = self.sharding.assignments[shardable]
        incoming: list[Value | None] = [None] * len(shardable.node.outputs)
        for output, value in enumerate(shardable.node.outputs):
            if value in self._grads:
                (grad, layout), wanted = (
                    self._grads.pop(value),
                    settled(shardable.factors.output_layout(output, assignment)),
                )
                incoming[output] = self._convert(
                    value, convert(grad, self.graph.precision.gradient(value)), layout, wanted
                )
        return incoming

    def _rows(self, shardable: ShardableOp) -> Rows:
        (table, indices), (result,), (grad,) = shardable.node.inputs, shardable.node.outputs, self._incoming(shardable)
        assert grad is not None
        assignment, state = self.sharding.assignments[shardable], self.sharding.storage[table].state
        made = settled(shardable.factors.output_layout(0, assignment))
        grad = self._convert(result, grad, made, self.graph.rows_layout(shardable, state, self.position.mesh))
        own = self.maker.make(indices, (shardable.input_layout(1, assignment)[TIME], *self.whole[1:]))
        own = without_padding(own.reshape(own.size), shardable.node.attributes["padding_idx"], table.shape[0])
        _, width = RankShard(self.graph.dims(table), state, self.position).matrix
        return Rows(own, convert(grad, table.dtype).reshape(own.size, width))

    def _op_backward(self, shardable: ShardableOp, again: Mapping[int, Value]) -> None:
        incoming = self._incoming(shardable)
        self._catch_up()
        since = serial_now()
        if (chunked := self._chunked.get(shardable)) is not None and incoming[0] is not None:
            local, shardable = chunked.projection, chunked.projection.shardable
            for index, grad in local.at_roots(chunked.gradients(incoming[0]), local.node.inputs, local.roots).items():
                collect = partial(self._collect, shardable, index, grad)
                self._for_weights(collect) if shardable.operands[index].root in self.graph.weights else collect()
            return
        found = self._local[shardable].backward(incoming, again, self.sharding.pipeline.zero_bubble)
        of_weights = [i for i in found if shardable.operands[i].root in self.graph.weights]
        late: Collection[Node] = ()
        if self.sharding.pipeline.zero_bubble or self._overlaps:
            products = {i for i in of_weights if shardable.node.slots[i] in shardable.node.op.half_operands}
            late = nodes_since((found[i] for i in products), since)
            late -= nodes_since((grad for i, grad in found.items() if i not in products), since)
        for node in sorted(late, key=lambda node: node.serial):
            self._for_weights(node.put_off)
        for index, grad in found.items():
            if index in of_weights:
                self._for_weights(partial(self._collect, shardable, index, grad))
            else:
                self._collect(shardable, index, grad)

    def _collect(self, shardable: ShardableOp, index: int, grad: Value) -> None:
        root, layout = (
            shardable.operands[index].root,
            shardable.gradient_layout(index, self.sharding.assignments[shardable]),
        )
        if self.graph.has_shared_layout(root):
            shared_layout, total = (
                self.sharding.shared_layouts[root],
                self._grads[root][0] if root in self._grads else None,
            )
            with originating(Origin(shardable.node.origin.path, "backward")):
                grad, layout = accumulate(total, self._convert(root, grad, layout, shared_layout)), shared_layout
        self._grads[root] = grad, layout

    def _fetch(self, shardable: ShardableOp, index: int) -> Value:
        root, layout = (
            shardable.operands[index].root,
            shardable.input_layout(index, self.sharding.assignments[shardable]),
        )
        if (shardable, index) in self._gathered:
            return self._gathered.pop((shardable, index))
        if (shardable, index) in self.timing.totals:
            return self._convert(
                root, convert(self.totals[root], self.graph.precision.stored(root)), self.whole, layout
            )
        if root in self._weights:
            return self._convert(root, self._weights[root], self.sharding.storage[root].weight, layout)
        return (
            self.maker.make(root, layout)
            if self.graph.is_parameter_independent(root)
            else self._convert(root, *self._held[root], layout)
        )


class _Replay:
    """Makes again, as late as it can, what a block's backward pass reads and its forward pass did not keep."""

    def __init__(self, one: Partition, block: Block) -> None:
        self._pass, self._block, self._graph = one, block, one.graph
        self._redone, self._done = redone(one.graph, block), set[ShardableOp]()
        self._held: dict[Value, Slice] = {}

    def again(self, shardable: ShardableOp) -> dict[int, Value]:
        """New copies of the roots that an op's gradient reads. Weights are gathered again, unless they are kept."""
        if self._block.recompute is Recompute.FULL and not self._done:
            self._redo(self._redone)
            never_made = self._pass.never_made()
            self._pass.replayed += [value for root, (value, _) in self._held.items() if root not in never_made]
        if shardable in self._redone:
            self._redo([shardable])
            return {}
        read = sorted(reads_of(self._graph, shardable).operands)
        if self._block.recompute is Recompute.NONE:
            read = [index for index in read if shardable.operands[index].root in self._graph.weights]
        self._redo(self._makers(shardable, read))
        return {index: self._fetch(shardable, index) for index in read}

    def _makers(self, shardable: ShardableOp, indices: Collection[int]) -> list[ShardableOp]:
        found = (self._graph.makers.get(shardable.operands[index].root) for index in indices)
        return [maker[0] for maker in found if maker and maker[0] in self._redone]

    def _redo(self, wanted: Collection[ShardableOp]) -> None:
        stack, needed = list(wanted), []
        while stack:
            if (shardable := stack.pop()) not in self._done:
                self._done.add(shardable)
                needed.append(shardable)
                stack += self._makers(shardable, range(len(shardable.operands)))
        for shardable in sorted(needed, key=self._graph.order.__getitem__):
            with originating(Origin(shardable.node.origin.path, "backward")):
                self._pass._run(
                    shardable, [self._fetch(shardable, index) for index in range(len(shardable.operands))], self._held
                )

    def _fetch(self, shardable: ShardableOp, index: int) -> Value:
        one, graph, root = self._pass, self._graph, shardable.operands[index].root
        layout = shardable.input_layout(index, one.sharding.assignments[shardable])
        if root in graph.weights and one.sharding.storage[root].kept:
            return one._local[shardable].roots[index]
        if root not in graph.makers or (shardable, index) in one.timing.totals:
            is_redone = shardable in self._redone
            is_remade = remakes_masks(self._block.recompute, is_redone) if is_random(root) else is_redone
            if is_remade and graph.is_parameter_independent(root):
                one.maker.forget(root, layout)
            return one._fetch(shardable, index)
        if root not in self._held:
            kept, source = one._held[root]
            if not graph.has_shared_layout(root) and not only_gathers(source, layout):
                return one._local[shardable].roots[index]
            if root in one._unsettled:
                kept = one._convert(root, *one._unsettled[root], source)
            self._held[root] = kept, source
        return one._convert(root, *self._held[root], layout)

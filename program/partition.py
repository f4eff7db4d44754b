"""One rank's graph for one micro-batch: forward and backward on slices, with the traffic between ops."""

from collections.abc import Callable, Mapping

from shardwright.graph.autodiff import accumulate
from shardwright.graph.ir import STEP, Constant, Origin, Value, originating
from shardwright.graph.ops.pointwise import convert
from shardwright.graph.ops.shapes import reshape
from shardwright.graph.ops.sparse import without_padding
from shardwright.graph.place import box_slices
from shardwright.program.local import Localiser, LocalSite
from shardwright.program.ops import redistribute
from shardwright.program.rows import Rows
from shardwright.program.sharding import Sharding
from shardwright.program.update import RankShare
from shardwright.strategies.factors import layout_under
from shardwright.strategies.layout import REPLICATED, TIME, Layout, Position, settled
from shardwright.strategies.sites import Site, Sites


class Pass:
    """`weights` holds this rank's slice of each parameter; the model's inputs are whole on every rank."""

    def __init__(
        self, sites: Sites, sharding: Sharding, position: Position, weights: Mapping[Value, Value], seed: int
    ) -> None:
        self.sites, self.sharding, self.position = sites, sharding, position
        self.localiser = Localiser(sites, position, seed)
        self.timing = sites.timing(position.mesh)
        self.whole: Layout = (REPLICATED,) * len(position.mesh)
        self._held = {value: (slice_, sharding.storage[value].weight) for value, slice_ in weights.items()}
        self._made: dict[tuple[Value, Layout], Value] = {}
        self._local: dict[Site, LocalSite] = {}

    def forward(self) -> dict[Value, Value]:
        """The model's results, each whole but for the micro-batches."""
        for site in self.sites.sites:
            assignment = self.sharding.assignments[site]
            with originating(Origin(site.node.origin.path)):
                roots = [self._fetch(site, index) for index in range(len(site.operands))]
                local = self._local[site] = self.localiser.site(site, assignment, roots)
                for output, (value, result) in enumerate(zip(site.node.outputs, local.outputs, strict=True)):
                    made = site.factors.output_layout(output, assignment)
                    layout = settled(self.sharding.hubs[value]) if self.sites.has_hub(value) else made
                    self._held[value] = self._convert(value, result, made, layout), layout
        return {
            value: self._make(value, self.whole) if self.sites.is_free(value) else self._held[value][0]
            for value in self.sites.model.results
        }

    def updated(self, parameter: Value) -> Value:
        """This rank's slice of what the model itself makes of a parameter."""
        value = self.sites.model.updates[parameter]
        return self._convert(value, *self._held[value], self.sharding.storage[parameter].weight)

    def backward(self, deliver: Callable[[Value, Value | Rows], None], loss_scale: Value | None) -> None:
        """Call `deliver` with each parameter and its gradient, in the state's layout, as soon as that is made.

        A row-sparse table is delivered once for each look-up.
        """
        loss = self.sites.model.loss
        if loss is None or loss not in self.sites.trained:
            return
        counts = loss in self.timing.summed or self.position.is_first([TIME])
        seed = loss_scale if counts and loss_scale is not None else Constant(counts, loss.dtype)
        grads: dict[Value, tuple[Value, Layout]] = {loss: (seed, self.whole)}
        for site in reversed(self.sites.sites):
            with originating(Origin(site.node.origin.path, "backward")):
                if not grads.keys().isdisjoint(site.node.outputs):
                    if self.sites.gives_rows(site):
                        deliver(site.operands[0].root, self._rows(site, grads))
                    else:
                        self._site_backward(site, grads)
                for root in dict.fromkeys(operand.root for operand in site.operands):
                    if root in grads and root in self.sites.weights and self.sites.readers[root][0][0] is site:
                        grad, layout = grads.pop(root)
                        sizes, state = self.sites.factoring.sizes(root), self.sharding.storage[root].state
                        deliver(root, redistribute(grad, sizes, layout, state, self.position))

    def _incoming(self, site: Site, grads: dict[Value, tuple[Value, Layout]]) -> list[Value | None]:
        """The gradients of a site's outputs, cut as it makes them."""
        assignment = self.sharding.assignments[site]
        incoming: list[Value | None] = [None] * len(site.node.outputs)
        for output, value in enumerate(site.node.outputs):
            if value in grads:
                (grad, layout), wanted = grads.pop(value), settled(site.factors.output_layout(output, assignment))
                incoming[output] = self._convert(
                    value, convert(grad, self.sites.precision.gradient(value)), layout, wanted
                )
        return incoming

    def _rows(self, site: Site, grads: dict[Value, tuple[Value, Layout]]) -> Rows:
        (table, indices), (result,), (grad,) = site.node.inputs, site.node.outputs, self._incoming(site, grads)
        assert grad is not None
        assignment, state = self.sharding.assignments[site], self.sharding.storage[table].state
        made = settled(site.factors.output_layout(0, assignment))
        grad = self._convert(result, grad, made, self.sites.rows_layout(site, state, self.position.mesh))
        own = self._make(indices, (site.input_layout(1, assignment)[TIME], *self.whole[1:]))
        own = without_padding(own.reshape(own.size), site.node.attributes["padding_idx"], table.shape[0])
        _, width = RankShare(self.sites.dims(table), state, self.position).matrix
        return Rows(own, convert(grad, table.dtype).reshape(own.size, width))

    def _site_backward(self, site: Site, grads: dict[Value, tuple[Value, Layout]]) -> None:
        assignment, incoming = self.sharding.assignments[site], self._incoming(site, grads)
        # Weights that had to be gathered are gathered again, not kept; unused copies are dead code.
        again = {i: self._fetch(site, i) for i, x in enumerate(site.operands) if x.root in self.sites.weights}
        for index, grad in self._local[site].backward(incoming, again).items():
            root, layout = site.operands[index].root, site.gradient_layout(index, assignment)
            if self.sites.has_hub(root):
                hub = self.sharding.hubs[root]
                total = grads[root][0] if root in grads else None
                grad, layout = accumulate(total, self._convert(root, grad, layout, hub)), hub
            grads[root] = grad, layout

    def _fetch(self, site: Site, index: int) -> Value:
        root, layout = site.operands[index].root, site.input_layout(index, self.sharding.assignments[site])
        return self._make(root, layout) if self.sites.is_free(root) else self._convert(root, *self._held[root], layout)

    def _convert(self, value: Value, local: Value, source: Layout, target: Layout) -> Value:
        if source != target:
            local = redistribute(local, self.sites.factoring.sizes(value), source, target, self.position)
        return reshape(local, self.sites.local_shape(value, target, self.position))

    def _make(self, wanted: Value, wanted_layout: Layout) -> Value:
        """A slice of a free value, computed from slices of its inputs with no traffic."""
        stack = [(wanted, wanted_layout)]
        while stack:
            value, layout = key = stack[-1]
            node = value.node
            if key in self._made:
                stack.pop()
            elif node is None:
                self._made[key] = self._slice_of_leaf(value, layout)
            else:
                factors = self.sites.factoring.op(node)
                output = next(i for i, found in enumerate(node.outputs) if found is value)
                assignment = factors.assignment_for(output, layout)
                needs = [(x, layout_under(f, assignment)) for x, f in zip(node.inputs, factors.inputs, strict=True)]
                missing = [need for need in needs if need not in self._made]
                stack.extend(missing)
                if not missing:
                    with originating(node.origin):
                        local = self.localiser.node(node, assignment, [self._made[need] for need in needs])
                        made = factors.output_layout(output, assignment)
                        self._made[key] = self._convert(value, local.outputs[output], made, layout)
        return self._made[wanted, wanted_layout]

    def _slice_of_leaf(self, value: Value, layout: Layout) -> Value:
        if value is STEP or layout == self.whole:
            return value
        if isinstance(value, Constant):
            sizes = self.sites.factoring.sizes(value)
            data = value.data.reshape(sizes)[box_slices(self.position.box(sizes, layout))]
            return Constant(data.reshape(self.sites.local_shape(value, layout, self.position)))
        return self._convert(value, value, self.whole, layout)

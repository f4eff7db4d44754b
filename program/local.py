"""One rank's part of one op, forward and backward. Programs and the search's prices both come from here."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from shardwright.graph.autodiff import gradients, in_type, input_gradients
from shardwright.graph.floats import is_half
from shardwright.graph.ir import Node, Origin, Placeholder, Value, originating
from shardwright.graph.ops.attention import RING
from shardwright.graph.ops.experts import ALL_TO_ALL
from shardwright.graph.ops.pointwise import convert, where
from shardwright.graph.ops.shapes import full, reshape
from shardwright.graph.place import Place, row_major_strides
from shardwright.program.dispatch import Dispatch
from shardwright.program.joints import JointCut, JointRun
from shardwright.program.ops import keep_one, redistribute
from shardwright.program.ring import RingAttention
from shardwright.strategies.factors import SUMMING, Assignment, Factor, OpFactors, layout_under
from shardwright.strategies.layout import TIME, Layout, Position
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph

FIRST_DRAW = 0xD4A3_0000
"""The first seed of a function's first random op. The others follow."""
METHODS: dict[str, Callable[[Node, JointCut], JointRun]] = {RING: RingAttention, ALL_TO_ALL: Dispatch}


@dataclass(frozen=True)
class Localiser:
    graph: ShardableGraph
    position: Position
    draws: dict[Node, tuple[int, int]] = field(default_factory=dict)
    """The random ops so far, each with the indices in a row of the batch and in all. A call fills their seeds in."""
    pinned: list[object] = field(default_factory=list)
    """The ops whose instructions depend on where the micro-batch starts, in a way that no call can change."""

    def drawn(self, nodes: Sequence[Node]) -> list[tuple[int, int, int]]:
        return [(nodes.index(node), *rest) for node, rest in self.draws.items()]

    def convert(self, value: Value, local: Value, source: Layout, target: Layout) -> Value:
        """A value's shard in another layout."""
        if source != target:
            local = redistribute(local, self.graph.factoring.sizes(value), source, target, self.position)
        return reshape(local, self.graph.local_shape(value, target, self.position))

    def node(self, node: Node, assignment: Assignment, inputs: Sequence[Value], once: Collection[Factor] = ()) -> Node:
        """The same op on shards. The factors in `once` are not repeated."""
        attributes = self._attributes(node, self.graph.factoring.op(node), assignment, once)
        return node.op.node(tuple(inputs), node.slots, attributes)

    def joint(self, node: Node, joint_cut: JointCut, inputs: Sequence[Value]) -> tuple[Node, JointRun]:
        """Its shards' shapes do not fit together, so the node only holds them, and never runs."""
        factors, joint = joint_cut.factors, joint_cut.joint
        is_placed = factors.labels[joint.second] in node.signature.placed
        assignment = factors.seen_by(joint_cut.assignment, joint.inputs[0] if is_placed else None)
        attributes, dtypes = self._attributes(node, factors, assignment), [x.dtype for x in node.outputs]
        local = Node(node.op, tuple(inputs), node.slots, attributes, node.signature, dtypes)
        return local, METHODS[joint.method](local, joint_cut)

    def _attributes(
        self, node: Node, factors: OpFactors, assignment: Assignment, once: Collection[Factor] = ()
    ) -> dict[str, object]:
        """An op's shape becomes the shard's, at the shard's place in the whole."""
        attributes = dict(node.attributes)
        if "shape" in attributes:
            layout = factors.output_layout(0, assignment)
            attributes["shape"] = self.graph.local_shape(node.outputs[0], layout, self.position, once)
        if "place" in attributes:
            placed = [f for f, label in enumerate(factors.labels) if label in node.signature.placed]
            box = self.position.box(factors.sizes, assignment)
            axes = tuple(axis for axis, f in enumerate(assignment) if f in placed and axis != TIME)
            sizes = [factors.sizes[f] for f in placed]
            attributes["place"] = Place.of_box(sizes, tuple(box[f] for f in placed), axes)
            moves = assignment[TIME] in placed and self.position.mesh[TIME] > 1
            per_row = row_major_strides(sizes)[placed.index(assignment[TIME])] if moves else 0
            if "seed0" in attributes:
                self.draws[node] = per_row, math.prod(sizes)
                attributes |= {"seed0": FIRST_DRAW + list(self.draws).index(node), "seed1": 0}
            if moves and ("seed0" not in attributes or per_row % (attributes.get("queries") or 1)):
                self.pinned.append(node)
        if "stretches" in attributes:
            cut_by = [factors.labels[f] if f >= 0 else None for f in assignment]
            attributes["stretches"] = tuple(
                self.position.stretch(length, tuple(axis for axis, found in enumerate(cut_by) if found == label))
                for label, length in node.signature.windowed.items()
            )
        return attributes

    def operand(self, shardable: ShardableOp, assignment: Assignment, index: int, root: Value) -> Value:
        """From a root's shard, in the layout that the op needs, through the views to the op."""
        operand = shardable.operands[index]
        layout = shardable.direct_layout(index, assignment)
        cuts = []
        for view in reversed(operand.views):
            factors = self.graph.factoring.op(view)
            cuts.append(factors.assignment_for(0, layout))
            layout = layout_under(factors.inputs[0], cuts[-1])
        dtype = self.graph.precision.operand(shardable, index)
        value = convert(root, dtype) if is_half(dtype) else root  # the views apply to the narrower form
        repeated = shardable.repeated if index in shardable.node.op.grouped else ()
        once = [self.graph.factoring.classes(shardable.node)[f] for f in repeated]
        for view, cut in zip(operand.views, reversed(cuts), strict=True):
            value = self.node(view, cut, [value], once).outputs[0]
        value = convert(value, dtype)
        if operand.added_once:
            axes = [
                a for a, f in enumerate(assignment) if a != TIME and f >= 0 and shardable.factors.kinds[f] in SUMMING
            ]
            value = keep_one(value, self.position.is_first(axes)) if axes else value
        if (shardable, index) in self.graph.timing(self.position.mesh).counted_once:
            value = where(self.position.is_first([TIME]), value, 0)
        return value

    def shardable(self, shardable: ShardableOp, assignment: Assignment, roots: Sequence[Value]) -> "LocalOp":
        inputs = [self.operand(shardable, assignment, index, root) for index, root in enumerate(roots)]
        stored, run = self.graph.precision.stored, None
        if (joint_cut := JointCut.of(shardable.factors, assignment, self.position)) is None:
            node = self.node(shardable.node, assignment, inputs)
            made = list(node.outputs)
        else:  # it keeps what its gradient needs by itself, in place of the further outputs
            node, run = self.joint(shardable.node, joint_cut, inputs)
            made = [run.result]
            for number, x in list(enumerate(shardable.node.outputs))[1:]:
                layout = shardable.factors.output_layout(number, assignment)
                made.append(full(self.graph.local_shape(x, layout, self.position), 0, stored(x)))
        outputs = [convert(x, stored(value)) for x, value in zip(made, shardable.node.outputs, strict=True)]
        return LocalOp(self, shardable, assignment, list(roots), node, outputs, run)

    def alone(self, shardable: ShardableOp, assignment: Assignment) -> tuple["LocalOp", list[Value]]:
        """An op on placeholders, and its operands' gradients."""
        graph = self.graph
        roots = [
            Placeholder("", graph.local_shape(x.root, shardable.input_layout(i, assignment), self.position), dtype)
            for i, x in enumerate(shardable.operands)
            for dtype in [graph.precision.stored(x.root)]
        ]
        local = self.shardable(shardable, assignment, roots)
        grads = [
            Placeholder("", made.shape, made.dtype)
            if value in graph.trained and not graph.gives_rows(shardable)
            else None
            for value, made in zip(shardable.node.outputs, local.outputs, strict=True)
        ]
        with originating(Origin("", "backward")):
            return local, list(local.backward(grads, {}).values()) if any(g is not None for g in grads) else []


@dataclass(frozen=True)
class LocalOp:
    localiser: Localiser = field(repr=False)
    shardable: ShardableOp
    assignment: Assignment
    roots: list[Value]
    node: Node
    outputs: list[Value]
    """The node's, in the types in which they are stored."""
    joint: JointRun | None = None

    def backward(
        self, grads: Sequence[Value | None], again: Mapping[int, Value], puts_off_weights: bool = False
    ) -> dict[int, Value]:
        """The gradients of the operands' roots. `again` holds roots fetched anew, so the first copies can go."""
        roots, inputs = list(self.roots), list(self.node.inputs)
        # What is stored in half precision is converted to full precision again, so that only the half-precision form is
        # saved.
        widened = {i: root for i, root in enumerate(roots) if is_half(root.dtype) and not is_half(inputs[i].dtype)}
        for index, root in {**widened, **again}.items():
            roots[index], inputs[index] = root, self.localiser.operand(self.shardable, self.assignment, index, root)
        if self.joint is not None and grads[0] is not None:
            fresh = {index: inputs[index] for index, root in again.items() if root is not self.roots[index]}
            wanted = [index for index, x in enumerate(self.shardable.operands) if x.needs_gradient]
            found = self.joint.gradients(grads[0], fresh, wanted, puts_off_weights)
            return self.at_roots(list(map(found.get, range(len(inputs)))), inputs, roots)
        outputs = [convert(x, own.dtype) for x, own in zip(self.outputs, self.node.outputs, strict=True)]
        if not self.node.op.only_moves:
            grads = [None if g is None else convert(g, own.dtype) for g, own in zip(grads, outputs, strict=True)]
        return self.at_roots(input_gradients(self.node, grads, inputs, outputs), inputs, roots)

    def at_roots(
        self, grads: Sequence[Value | None], inputs: Sequence[Value], roots: Sequence[Value]
    ) -> dict[int, Value]:
        """The gradients of the op's own inputs, taken back through the views."""
        found = {}
        for index, grad in enumerate(grads):
            operand = self.shardable.operands[index]
            if grad is not None and operand.needs_gradient:
                (by_root,) = gradients([inputs[index]], [grad], [roots[index]])
                assert by_root is not None
                dtype = self.localiser.graph.precision.gradient(operand.root)
                found[index] = (
                    in_type(by_root, dtype) if operand.root in self.localiser.graph.weights else convert(by_root, dtype)
                )
        return found

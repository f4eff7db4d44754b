"""Refine every dimension into the factors that reshapes anywhere in the graph cut it into.

GPT-2 reshapes its fused projection's 2304 columns to (3, 12, 64). That refinement spreads through the
matmul to the weight, whose columns can then be cut by heads, and no reshape ever moves data.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright.graph.ir import Node, Value
from shardwright.graph.parameter import Parameter
from shardwright.graph.place import RaggedSize
from shardwright.graph.signature import Kind, Term
from shardwright.strategies.layout import PARTIAL, REPLICATED, Layout, Sizes

Assignment = Layout
"""For each mesh axis, the factor of an op that is cut along it, or REPLICATED. The numbers after those of the
op's factors stand for its joint cuts."""

FactorMap = tuple[int | None, ...]
"""For each factor of a tensor, the op's factor that it is, or None where the op needs all of it."""

SUMMING = (Kind.SUMMED, Kind.LOOKED_UP)


class Factor:
    """A set of dimensions that are cut alike. Once it is refined or merged, `parts` stand for it."""

    __slots__ = ("frozen", "parts", "size")

    def __init__(self, size: int, frozen: bool = False) -> None:
        self.size, self.frozen = size, frozen
        self.parts: list[Factor] | None = [] if size == 1 else None

    def leaves(self) -> list["Factor"]:
        """Every factor on the way then points straight at its leaves, so that a long chain is walked only once."""
        if self.parts is None:
            return [self]
        stack = [self]
        while stack:
            parts = stack[-1].parts or []
            if deep := [x for x in parts if x.parts and any(y.parts is not None for y in x.parts)]:
                stack += deep
            else:
                stack.pop().parts = [leaf for x in parts for leaf in ([x] if x.parts is None else x.parts)]
        return self.parts


def _leaves(factors: Iterable[Factor]) -> list[Factor]:
    return [leaf for factor in factors for leaf in factor.leaves()]


def _unify(left: Sequence[Factor], right: Sequence[Factor]) -> bool:
    """Make two products the same list of factors. False if their cuts do not nest."""
    while (left := _leaves(left)) and (right := _leaves(right)):
        small, large = sorted((left[0], right[0]), key=lambda factor: factor.size)
        if small.size == large.size:
            if small is not large:
                large.parts, small.frozen = [small], small.frozen or large.frozen
            left, right = left[1:], right[1:]
        elif small.size and not large.frozen and large.size % small.size == 0:
            large.parts = [Factor(small.size), Factor(large.size // small.size)]
        else:
            return False
    return True


class Joint(NamedTuple):
    """Two of an op's factors that are cut along one axis: `second` in some `inputs`, and `first` in its other tensors.
    The shards exchange what they need by the `method`, so no tensor is gathered and none is partial."""

    method: str
    first: int
    second: int
    inputs: tuple[int, ...]


class OpFactors(NamedTuple):
    """An op's signature, refined. Ops that are alike in this and in their attributes cost the same."""

    labels: tuple[str, ...]
    sizes: Sizes
    kinds: tuple[Kind, ...]
    inputs: tuple[FactorMap, ...]
    outputs: tuple[FactorMap, ...]
    joints: tuple[Joint, ...] = ()

    def joint(self, entry: int) -> Joint | None:
        return self.joints[entry - len(self.sizes)] if entry >= len(self.sizes) else None

    def seen_by(self, assignment: Assignment, number: int | None = None) -> Assignment:
        """With each joint cut as the factor that it is for the input of this number, or else for the outputs."""
        if not self.joints:
            return assignment
        joints = map(self.joint, assignment)
        return tuple(
            f if x is None else x.second if number in x.inputs else x.first
            for f, x in zip(assignment, joints, strict=True)
        )

    def output_layout(self, output: int, assignment: Assignment) -> Layout:
        """What the op makes. Along time nothing is partial: see `timing.py` for micro-batches."""
        assignment = self.seen_by(assignment)
        summed = [axis > 0 and f >= 0 and self.kinds[f] in SUMMING for axis, f in enumerate(assignment)]
        return layout_under(self.outputs[output], assignment, summed)

    def assignment_for(self, output: int, layout: Layout) -> Assignment:
        """The cuts that make as much of an output's layout as can be made without communication."""
        found = (self.outputs[output][entry] if entry >= 0 else None for entry in layout)
        return tuple(f if f is not None and self.kinds[f] is Kind.PLAIN else REPLICATED for f in found)


def layout_under(factors: FactorMap, assignment: Assignment, partial: Sequence[bool] = ()) -> Layout:
    """A tensor's layout when its op is cut so. `partial` marks axes where, lacking the factor, it is a sum."""
    return tuple(
        factors.index(f) if f in factors else PARTIAL if partial and partial[axis] else REPLICATED
        for axis, f in enumerate(assignment)
    )


class Factoring:
    """The factors of every tensor and op of a graph."""

    def __init__(
        self, nodes: Sequence[Node], leaves: Iterable[Value] = (), fixed: Mapping[Value, Sequence[Sizes]] | None = None
    ) -> None:
        """`fixed` gives the factors of each dimension of some tensors, which are then not refined."""
        values = [*leaves, *(value for node in nodes for value in (*node.inputs, *node.outputs))]
        dims = {value: [Factor(size) for size in value.shape] for value in dict.fromkeys(values)}
        for value, sizes in (fixed or {}).items():
            for dim, own in zip(dims[value], sizes, strict=True):
                dim.parts = [Factor(size, frozen=True) for size in own]
        labels = {node: {k: Factor(size) for k, size in node.signature.sizes.items()} for node in nodes}
        links = [
            (node, position, axis, dims[value][axis], [labels[node][label] for label in dim])
            for node in nodes
            for position, (value, term) in enumerate(_terms(node))
            for axis, dim in enumerate(term)
            if not _is_windowed(node, position, dim)
        ]
        # One-to-one links cannot fail while nothing is refined, so they go first: only reshapes conflict.
        links.sort(key=lambda link: len(link[4]) > 1)
        broken = {(node, position, axis) for node, position, axis, dim, parts in links if not _unify([dim], parts)}
        self._dims = {value: [dim.leaves() for dim in factors] for value, factors in dims.items()}
        self._mark_ragged()
        self._ops: dict[Node, OpFactors] = {}
        self._classes: dict[Node, list[Factor]] = {}
        for node in nodes:
            self._refine(node, {label: factor.leaves() for label, factor in labels[node].items()}, broken)
        self._sizes = {value: tuple(f.size for dim in dims for f in dim) for value, dims in self._dims.items()}

    def _mark_ragged(self) -> None:
        """Cut the rows of ragged tensors only where all that share them end a sequence. Weights' cuts never move."""
        boundaries: dict[Factor, set[int]] = {}
        for value, dims in self._dims.items():
            if value.levels and len(dims[0]) == 1:
                boundaries.setdefault(dims[0][0], set(value.levels[-1])).intersection_update(value.levels[-1])
        weights = [value for value in self._dims if boundaries and isinstance(value, Parameter)]
        for factor in boundaries.keys() - {factor for value in weights for factor in self.classes(value)}:
            factor.size = RaggedSize(boundaries[factor])

    def _refine(self, node: Node, leaves: dict[str, list[Factor]], broken: set[tuple[Node, int, int]]) -> None:
        labels = tuple(label for label, factors in leaves.items() for _ in factors)
        numbers = {label: [i for i, own in enumerate(labels) if own == label] for label in leaves}
        kinds = [node.signature.kind(label) for label in labels]
        for i, label in enumerate(labels):
            if kinds[i] is Kind.SEQUENCES:
                kinds[i] = Kind.PLAIN if type(leaves[label][0].size) is RaggedSize else Kind.WHOLE
        for found in numbers.values():  # a table's shard must be one range of rows
            for minor in found[1:]:
                kinds[minor] = Kind.WHOLE if kinds[minor] is Kind.LOOKED_UP else kinds[minor]
        maps = []
        for position, (value, term) in enumerate(_terms(node)):
            factors: list[int | None] = []
            for axis, dim in enumerate(term):
                own = [number for label in dim for number in numbers[label]]
                # A rank's windows must be one range, of which it holds about the same range of the input.
                odd = _is_windowed(node, position, dim) and not len(own) == len(self._dims[value][axis]) == 1
                if odd or (node, position, axis) in broken:
                    factors += [None] * len(self._dims[value][axis])
                    for number in own:
                        kinds[number] = Kind.WHOLE
                else:
                    factors += own
            maps.append(tuple(factors))
        self._classes[node] = [factor for factors in leaves.values() for factor in factors]
        sizes, count = tuple(factor.size for factor in self._classes[node]), len(node.inputs)
        plain = OpFactors(labels, sizes, tuple(kinds), tuple(maps[:count]), tuple(maps[count:]))
        self._ops[node] = plain._replace(joints=_joints(node, plain)) if node.op.joint else plain

    def op(self, node: Node) -> OpFactors:
        return self._ops[node]

    def sizes(self, value: Value) -> Sizes:
        return self._sizes[value]

    def dims(self, value: Value) -> list[list[Factor]]:
        """The factors of each dimension of a tensor."""
        return self._dims[value]

    def dim_of(self, value: Value) -> list[int]:
        """The dimension that each of a tensor's factors belongs to."""
        return [axis for axis, factors in enumerate(self._dims[value]) for _ in factors]

    def classes(self, owner: Node | Value) -> list[Factor]:
        """The factors of an op or a tensor, as objects that all the dimensions cut alike share."""
        if isinstance(owner, Node):
            return self._classes[owner]
        return [factor for dim in self._dims[owner] for factor in dim]


def _joints(node: Node, factors: OpFactors) -> tuple[Joint, ...]:
    """The second label's major factor is the one that is cut, so that a shard of it is one range."""
    rule = node.op.joint and node.op.joint(node)
    if not rule or rule.second not in factors.labels:
        return ()
    second = factors.labels.index(rule.second)
    if not all(second in factors.inputs[number] for number in rule.inputs):
        return ()
    return tuple(
        Joint(rule.method, first, second, rule.inputs)
        for first, label in enumerate(factors.labels)
        if label in rule.firsts and factors.kinds[first] is Kind.PLAIN and type(factors.sizes[first]) is int
    )


def _is_windowed(node: Node, position: int, dim: tuple[str, ...]) -> bool:
    """Whether an input's dimension has its own size, apart from its label's."""
    return position < len(node.inputs) and len(dim) == 1 and dim[0] in node.signature.windowed


def _terms(node: Node) -> Iterable[tuple[Value, Term]]:
    signature = node.signature
    return zip((*node.inputs, *node.outputs), (*signature.inputs, *signature.outputs), strict=True)

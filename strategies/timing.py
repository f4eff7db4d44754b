"""Whether a model can run in micro-batches, and what each then computes."""

from typing import NamedTuple

from shardwright.common.errors import ShardwrightError
from shardwright.graph.ir import Value
from shardwright.graph.model import ASSUMPTION
from shardwright.graph.ops.hooks import hooked
from shardwright.graph.signature import Kind
from shardwright.strategies.factors import Factor
from shardwright.strategies.layout import REPLICATED
from shardwright.strategies.op_graph import OpGraph, ShardableOp


class Timing(NamedTuple):
    """How a model is cut into micro-batches."""

    batch: Factor | None = None
    summed: frozenset[Value] = frozenset()
    """Values of which each micro-batch computes one term."""
    counted_once: frozenset[tuple[ShardableOp, int]] = frozenset()
    """Operands that are added to such values, and so enter in the first micro-batch only."""
    totals: frozenset[tuple[ShardableOp, int]] = frozenset()
    """Operands that must be sums over the whole batch, and not one term. A balancing loss so reads how many tokens each
    expert got. They have no gradient, so a *first pass* of all micro-batches, forward only, can add them up."""
    total_roots: frozenset[Value] = frozenset()
    first_pass: frozenset[ShardableOp] = frozenset()
    """The ops that lead to those."""


def micro_batched(graph: OpGraph) -> Timing:
    """Check that the rows meet only in sums, and that the results are linear in those that have gradients."""
    summed: set[Value] = set()
    counted_once: set[tuple[ShardableOp, int]] = set()
    totals: set[tuple[ShardableOp, int]] = set()
    after_totals: set[Value] = set()

    def refuse(what: object) -> ShardwrightError:
        return ShardwrightError(
            f"{what} couples the rows of the batch, so micro-batches would change the answer. Use micro_batches=1."
        )

    if graph.batch is None:
        raise ShardwrightError("the first input has one row, so it has no micro-batches. Use micro_batches=1.")
    for value, weight in graph.weights.items():
        if graph.batch in graph.factoring.classes(value):
            raise refuse(f"the parameter {weight.name}")
    for shardable in graph.ops:
        node, number = shardable.node, graph.factor_number(shardable.node, graph.batch)
        if node.op is hooked:
            raise refuse(f"a gradient hook in {node.origin.path or 'the model'}, which sees the whole gradient,")
        terms = {node.slots[i] for i, operand in enumerate(shardable.operands) if operand.root in summed}
        tensors = [(x.root, x.factors) for x in shardable.operands if not graph.is_parameter_independent(x.root)]
        tensors += zip(node.outputs, shardable.factors.outputs, strict=True)
        cut = [
            mapped[graph.factor_number(value, graph.batch)]
            for value, mapped in tensors
            if graph.batch in graph.factoring.classes(value)
        ]
        if number == REPLICATED and not cut:
            if terms and not _linear_group(shardable, terms):
                own = [i for i, x in enumerate(shardable.operands) if x.root in summed and _can_total(graph, x.root)]
                totals.update((shardable, i) for i in own if shardable.operands[i].root not in after_totals)
                terms -= {node.slots[i] for i in own if (shardable, i) in totals}
                after_totals.update(node.outputs)
            if terms and not _linear_group(shardable, terms):
                raise refuse(node)
            once = set(_linear_group(shardable, terms)) - terms if terms else set()
            is_sum = bool(terms)
        else:
            kind = shardable.factors.kinds[number] if number >= 0 else Kind.WHOLE
            twice = graph.factoring.classes(node).count(graph.batch) > 1
            if terms or twice or kind not in (Kind.PLAIN, Kind.SUMMED) or set(cut) - {number}:
                raise refuse(node)
            is_sum = kind is Kind.SUMMED
            once = set(node.op.added_once) if is_sum else set()
        if is_sum:
            summed.update(node.outputs)
        if any(x.root in after_totals for x in shardable.operands):
            after_totals.update(node.outputs)
        counted_once.update((shardable, i) for i, slot in enumerate(node.slots) if slot in once)
    if any(check.worst in summed and check.op != ASSUMPTION for check in graph.model.checks):
        raise refuse("an index")
    roots = frozenset(shardable.operands[index].root for shardable, index in totals)
    return Timing(
        graph.batch, frozenset(summed), frozenset(counted_once), frozenset(totals), roots, _leading_to(graph, roots)
    )


def _linear_group(shardable: ShardableOp, slots: set[int]) -> tuple[int, ...]:
    """Operands in which the op is linear together, and which include these."""
    groups = shardable.node.op.linear_in if shardable.node.outputs[0].dtype.kind == "f" else ()
    return next((group for group in groups if slots <= set(group)), ())


def _can_total(graph: OpGraph, root: Value) -> bool:
    return root not in graph.trained and root.dtype.kind in "fi"


def _leading_to(graph: OpGraph, roots: frozenset[Value]) -> frozenset[ShardableOp]:
    needed, found = set(roots), []
    for shardable in reversed(graph.ops) if roots else ():
        if not needed.isdisjoint(shardable.node.outputs):
            found.append(shardable)
            needed.update(x.root for x in shardable.operands)
    return frozenset(found)

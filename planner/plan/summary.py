"""A sharding in the terms that users know: degrees of parallelism, rates, and each module's strategy."""

import math
from collections import Counter
from typing import Any

from shardwright.costmodel.choices import Prices
from shardwright.graph.ops.attention import RING
from shardwright.graph.ops.experts import ALL_TO_ALL
from shardwright.planner.plan.schema import MixedAxis, ModuleEntry, Parallelism, WorkloadEntry
from shardwright.planner.problem.fixing import DEGREES
from shardwright.planner.problem.roles import expert_factors, weight_factors
from shardwright.program.joints import JointCut
from shardwright.program.sharding import Sharding
from shardwright.strategies.layout import REPLICATED, Position
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph, cuts_per_dimension

_NOTABLE = 0.1  # of the work, for an axis's other use to be named


def rates(prices: Prices, step_time: float) -> dict[str, Any]:
    """Utilisation counts the matmuls that one device would do, with nothing recomputed, against the devices' peak."""
    cluster, graph = prices.cluster, prices.graph
    peak = (
        cluster.matrix_flops / cluster.matrix_efficiency * (1 if graph.precision.half is None else cluster.half_speedup)
    )
    devices = cluster.devices + sum(x.devices * (x.speed - 1) for x in cluster.hosts)
    first = next((x for x in graph.model.inputs.values() if x.ndim), None)
    has_tokens = first is not None and first.ndim == 2 and first.dtype.kind in "iu"
    return {
        "mfu": prices.model_flops / (peak * devices * step_time) if step_time else 0.0,
        "samples_per_second": first.shape[0] / step_time if first is not None and step_time else None,
        "tokens_per_second": first.size / step_time if first is not None and has_tokens and step_time else None,
    }


def workload(name: str, prices: Prices) -> WorkloadEntry:
    """What the predictions are for."""
    graph, training = prices.graph, prices.training
    is_double = any(x.dtype == "float64" for x in graph.weights)
    dtype = str(graph.precision.half or ("float64" if is_double else "float32"))
    lowered: list[Any] = [name for name, is_on in graph.precision.lowered._asdict().items() if is_on]
    return WorkloadEntry(name, dtype, training.optimizer.name if training else None, lowered)


def layout(prices: Prices, sharding: Sharding) -> Parallelism:
    """Each axis goes by its use in most of the work, and ZeRO by its stage for most of the weights."""
    graph, uses = prices.graph, [Counter[str]() for _ in sharding.mesh[1:]]
    zero = Counter[int]()
    for shardable, assignment in sharding.assignments.items():
        if not (own := weight_factors(graph, shardable)):
            continue
        work = (
            prices.shardable(shardable).lowered((1,) * len(shardable.factors.sizes)).flops
            if shardable.node.op.multiplies
            else 0
        )
        for use, f in zip(uses, assignment[1:], strict=True):
            if (joint := shardable.factors.joint(f)) is None:
                use[_use(graph, shardable, f, own)] += max(round(work), 1)
            elif _use(graph, shardable, joint.first, own) == "data":  # along rows, the other ops name the axis
                use["expert"] += max(round(work), 1)
        for index, root in ((i, x.root) for i, x in enumerate(shardable.operands) if x.root in graph.weights):
            weight, state, deferred, kept = sharding.storage[root]
            is_gathered = any(
                x != REPLICATED == y for x, y in zip(weight, shardable.input_layout(index, assignment), strict=True)
            )
            zero[3 if is_gathered else 0 if weight == state else 2 - (deferred or kept)] += root.size
    degrees: dict[str, int] = dict.fromkeys((*DEGREES, "replicated"), 1)
    mixed = []
    for use, length in zip(uses, sharding.mesh[1:], strict=True):
        if use["expert"]:  # such an axis cuts the batch in the other ops
            use["expert"] += use.pop("data", 0)
        name = max((x for x in use if x != "replicated"), key=use.__getitem__, default="replicated")
        degrees[name] *= length
        shares = ((x, work / use.total()) for x, work in use.most_common() if x != name and length > 1)
        mixed += [MixedAxis(name, length, x, y) for x, y in shares if y >= _NOTABLE]
    recompute = Counter(block.recompute.value for block in sharding.blocks)
    return Parallelism(
        **degrees | {"pipeline": sharding.pipeline.stages},
        ring=_largest_group(sharding, RING),
        all_to_all=_largest_group(sharding, ALL_TO_ALL),
        zero=max(zero, key=zero.__getitem__, default=0),
        recompute=dict(recompute),
        idle=_idle_ranks(graph, sharding) or None,
        mixed=mixed or None,
    )


def _largest_group(sharding: Sharding, method: str) -> int | None:
    position = Position.fullest(sharding.mesh)
    cuts = (JointCut.of(x.factors, own, position) for x, own in sharding.assignments.items() if x.factors.joints)
    return max((x.members for x in cuts if x and x.joint.method == method), default=None)


def _use(graph: ShardableGraph, shardable: ShardableOp, factor: int, of_weights: set[int]) -> str:
    if factor == REPLICATED:
        return "replicated"
    if factor in expert_factors(shardable):
        return "expert"
    is_batch = graph.factoring.classes(shardable.node)[factor] is graph.batch
    return "data" if is_batch else "tensor" if factor in of_weights else "context"


def _idle_ranks(graph: ShardableGraph, sharding: Sharding) -> list[int]:
    """Of each stage: those whose shard of every matmul is empty, as with more ranks than rows."""
    mesh = sharding.mesh
    matmuls = {
        (shardable.factors.sizes, shardable.factors.seen_by(x))
        for shardable, x in sharding.assignments.items()
        if shardable.node.op.multiplies
    }
    if not matmuls or any(Position.of_rank(mesh, 0).elements(*x) for x in matmuls):  # its shards are the smallest
        return []
    return [
        rank
        for rank in range(math.prod(mesh[1:]))
        if not any(Position.of_rank(mesh, rank, turn).elements(*x) for turn in range(mesh[0]) for x in matmuls)
    ]


def module_rows(graph: ShardableGraph, sharding: Sharding) -> list[ModuleEntry]:
    """For each op that reads parameters: its strategy, and how its largest parameter is stored."""
    rows = []
    for shardable in graph.ops:
        parameters = [operand.root for operand in shardable.operands if operand.root in graph.weights]
        if parameters and not shardable.is_result:
            assignment, largest = sharding.assignments[shardable], max(parameters, key=lambda value: value.size)
            node = shardable.node
            strategy = [
                list(cuts_per_dimension(graph, x.root, shardable.input_layout(i, assignment), sharding.mesh))
                if x.root in graph.weights
                else list(cuts_per_dimension(graph, value, shardable.direct_layout(i, assignment), sharding.mesh))
                for i, (value, x) in enumerate(zip(node.inputs, shardable.operands, strict=True))
                if value.ndim
            ]
            weight, state = (
                cuts_per_dimension(graph, largest, x, sharding.mesh) for x in sharding.storage[largest][:2]
            )
            state_shards = math.prod(state) if largest in graph.trained else 0
            rows.append(ModuleEntry(node.origin.path, node.op.name, strategy, math.prod(weight), state_shards))
    return rows

"""The plan's section "tensors": what an export needs to know of the model. `docs/exports.md` describes the form."""

from collections import defaultdict
from typing import Any

from msgspec.structs import asdict

from shardwright.graph.ir import Value
from shardwright.planner.plan.schema import ActivationEntry, InputEntry, ParameterKind, ReadEntry, TensorsSection
from shardwright.planner.problem.roles import expert_factors, weight_factors
from shardwright.program.sharding import Block, Sharding
from shardwright.strategies.layout import REPLICATED, Layout, settled
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph


def describe_tensors(graph: ShardableGraph, sharding: Sharding) -> TensorsSection:
    """Parameters that are alike in all but their names share an entry."""
    kinds: dict[str, ParameterKind] = {}
    for value, weight in graph.weights.items():
        readers = (x for x in graph.readers.get(value, ()) if not x[0].is_result)
        reads = [_read(graph, sharding, shardable, index, weight.name) for shardable, index in readers]
        kind = ParameterKind(_factors(graph, value), value in graph.trained, reads, [])
        kinds.setdefault(repr(kind), kind).names.append(list(weight.names))
    return TensorsSection(
        dtype=None if graph.precision.half is None else graph.precision.half.name,
        inputs=_inputs(graph, sharding),
        attention=[_attention_in(graph, block) for block in sharding.blocks],
        parameters=list(kinds.values()),
    )


def _factors(graph: ShardableGraph, value: Value) -> list[list[int]]:
    return [[int(size) for size in dim] for dim in graph.dims(value)]


def _activation(graph: ShardableGraph, value: Value, layout: Layout) -> ActivationEntry:
    return ActivationEntry(_factors(graph, value), graph.factor_number(value, graph.batch), list(settled(layout)[1:]))


def _read(graph: ShardableGraph, sharding: Sharding, shardable: ShardableOp, index: int, name: str) -> ReadEntry:
    node, assignment = shardable.node, sharding.assignments[shardable]
    others = [i for i, x in enumerate(shardable.operands) if x.root not in graph.weights and node.inputs[i].ndim]
    own, result = weight_factors(graph, shardable), node.outputs[0]
    if result in sharding.shared_layouts:
        wanted = sharding.shared_layouts[result]
    elif readers := graph.readers.get(result):
        wanted = readers[0][0].input_layout(readers[0][1], sharding.assignments[readers[0][0]])
    else:
        wanted = shardable.factors.output_layout(0, assignment)
    return ReadEntry(
        module=None if node.origin.path == name.rpartition(".")[0] else node.origin.path,
        op=node.op.name,
        is_matmul=bool(own and node.op.multiplies),
        uses=[
            _use(graph, shardable, factor, own or shardable.operands[index].factors)
            for factor in shardable.factors.seen_by(assignment, index)[1:]
        ],
        layout=list(shardable.input_layout(index, assignment)[1:]),
        operand=[_activation(graph, node.inputs[i], shardable.direct_layout(i, assignment)) for i in others[:1]],
        result=_activation(graph, result, wanted),
    )


def _use(graph: ShardableGraph, shardable: ShardableOp, factor: int, of_weights: Any) -> str:
    if factor == REPLICATED:
        return "none"
    if factor in expert_factors(shardable):
        return "expert"
    if graph.factoring.classes(shardable.node)[factor] is graph.batch:
        return "data"
    return "tensor" if factor in of_weights else "context"


def _inputs(graph: ShardableGraph, sharding: Sharding) -> list[InputEntry]:
    """Each rank makes its own shards of what has no parameter behind it, so an input has no layout of its own. It is
    given that of the first op which reads it, or something made from it."""
    sources: dict[Value, set[Value]] = defaultdict(set, {x: {x} for x in graph.model.inputs.values()})
    for node in (x for x in graph.model.nodes if x.outputs and graph.is_parameter_independent(x.outputs[0])):
        sources.update(dict.fromkeys(node.outputs, set().union(*(sources[x] for x in node.inputs))))
    layouts: dict[Value, Layout] = {}
    for shardable in (x for x in graph.ops if not x.is_result):
        for value in (x for operand in shardable.operands for x in sources.get(operand.root, ()) if x not in layouts):
            classes = graph.factoring.classes(shardable.node)
            layouts[value] = tuple(
                REPLICATED if f == REPLICATED else graph.factor_number(value, classes[f])
                for f in shardable.factors.seen_by(sharding.assignments[shardable])
            )
    whole = (REPLICATED,) * len(sharding.mesh)
    return [
        InputEntry(name=name, **asdict(_activation(graph, x, layouts.get(x, whole))))
        for name, x in graph.model.inputs.items()
    ]


def _attention_in(graph: ShardableGraph, block: Block) -> int:
    """Attention is a matmul without weights, or two if its scores are stored."""
    count = sum(
        bool(shardable.node.op.multiplies) and not any(x.root in graph.weights for x in shardable.operands)
        for shardable in graph.ops[block.start : block.stop]
    )
    return count // 2 if graph.model.stores_scores else count

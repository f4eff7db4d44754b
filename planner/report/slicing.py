"""What an op's assignment means for its tensors, in the terms of `sw.strategy_info`."""

import math
from typing import Any

from shardwright.graph.ir import Value
from shardwright.graph.signature import Term
from shardwright.planner.plan.explanation import ParameterShards, ShardedTensor
from shardwright.program.sharding import Sharding
from shardwright.strategies.factors import Assignment
from shardwright.strategies.layout import Layout, Mesh, Position
from shardwright.strategies.op_graph import ShardableOp
from shardwright.strategies.shardable import ShardableGraph, cuts_per_dimension


def operand_name(shardable: ShardableOp, index: int) -> str:
    op = shardable.node.op
    return f"input {index}" if op.variadic else op.operands[shardable.node.slots[index]]


def output_name(shardable: ShardableOp, index: int) -> str:
    return f"output {index}" if len(shardable.node.outputs) > 1 else "output"


def _listed(shardable: ShardableOp) -> list[int]:
    """The inputs that have an entry in a strategy."""
    return [
        i
        for i, x in enumerate(shardable.node.inputs)
        if x.ndim and operand_name(shardable, i) not in shardable.node.op.unlisted
    ]


def strategy(graph: ShardableGraph, shardable: ShardableOp, assignment: Assignment, mesh: Mesh) -> list[list[int]]:
    return [
        list(cuts_per_dimension(graph, shardable.node.inputs[i], shardable.direct_layout(i, assignment), mesh))
        for i in _listed(shardable)
    ]


def slicing(graph: ShardableGraph, shardable: ShardableOp, sharding: Sharding) -> dict[str, Any]:
    """Fields of an `OpKind`. Shapes are the whole batch's, and shards are the fullest rank's in one micro-batch."""
    node, mesh, assignment, listed = shardable.node, sharding.mesh, sharding.assignments[shardable], _listed(shardable)
    cuts = {dim[0]: 1 for i in listed for dim in node.signature.inputs[i] if dim}
    for factor, length in zip(shardable.factors.seen_by(assignment)[1:], mesh[1:], strict=True):
        if factor >= 0:
            cuts[shardable.factors.labels[factor]] = cuts.get(shardable.factors.labels[factor], 1) * length
    labels, repeats = [x for x in node.signature.sizes if x in cuts], math.prod(mesh[1:]) // math.prod(cuts.values())
    matrix = [cuts[x] for x in labels] + [repeats] * (repeats > 1)

    def tensor(name: str, value: Value, term: Term, layout: Layout) -> ShardedTensor:
        dim_of = graph.factoring.dim_of(value)
        along = [max((x for x in dim if x in cuts), key=lambda x: cuts[x] > 1, default=None) for dim in term]
        return ShardedTensor(
            name=name,
            shape=list(map(int, value.shape)),
            shard=list(map(int, graph.local_shape(value, layout, Position.fullest(mesh)))),
            tensor_map=[-1 if x is None else len(matrix) - 1 - labels.index(x) for x in along],
            axes=[dim_of[x] if x >= 0 else x for x in layout[1:]],
            strided=any(x > 0 and dim_of[x - 1] == dim_of[x] for x in layout[1:]),
        )

    return {
        "device_matrix": matrix,
        "repeats": repeats,
        "inputs": [
            tensor(
                operand_name(shardable, i),
                node.inputs[i],
                node.signature.inputs[i],
                shardable.direct_layout(i, assignment),
            )
            for i in listed
        ],
        "outputs": [
            tensor(
                output_name(shardable, i), x, node.signature.outputs[i], shardable.factors.output_layout(i, assignment)
            )
            for i, x in enumerate(node.outputs)
        ],
        "parameters": [
            _stored(operand_name(shardable, i), graph, x.root, sharding)
            for i, x in enumerate(shardable.operands)
            if x.root in graph.weights
        ],
    }


def _stored(name: str, graph: ShardableGraph, parameter: Value, sharding: Sharding) -> ParameterShards:
    weight, state = (
        math.prod(cuts_per_dimension(graph, parameter, x, sharding.mesh)) for x in sharding.storage[parameter][:2]
    )
    return ParameterShards(name, weight, state * (parameter in graph.trained))

"""The seconds that one instruction takes.

A loop is bound by the slower of its arithmetic and its memory. A CPU's matmul packs its operands and multiplies in
turn. A GPU's is made of whole tiles, each with some fixed work, and ends with half the multiprocessors idle for one.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.communication import route, transfer_seconds
from shardwright.graph.ir import Value, Work
from shardwright.graph.ops.experts import routed_linear, routed_outer
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.small_filters import SMALL_FILTERS
from shardwright.program import ops
from shardwright.program.instructions import Instruction, KernelCall, Loop
from shardwright.program.lower import Lowering
from shardwright.program.target import Target
from shardwright.strategies.layout import Mesh

_TILE = 128
_TILE_OVERHEAD = 256  # filling a tile's pipeline and writing it out take as long as this much of the summed dimension
_MATMULS = {
    Target.CPU: (matmul, ops.add_matmul, ops.folded_matmul, routed_linear, routed_outer, *SMALL_FILTERS),
    Target.CUDA: (matmul, ops.add_matmul),
}
"""The ops whose kernels multiply at the full rate."""


class Load(enum.IntEnum):
    """What an instruction's time follows from."""

    MATRIX = 0  # these three are seconds
    VECTOR = 1
    MEMORY = 2
    PACE = 3  # a GPU's seconds for one multiply-add of a matmul
    BATCH = 4
    ROWS = 5
    COLUMNS = 6
    DEPTH = 7


def _work_of(call: KernelCall) -> tuple[Work, int]:
    """With the size of the elements, which for a matmul are its operands'."""
    if call.op.work is not None:
        return call.op.work([x.shape for x in call.inputs], call.attributes), call.inputs[0].buffer.dtype.itemsize
    elements = max(math.prod(access.shape) for access in call.inputs + call.outputs)
    return Work(vector_flops=call.op.flops_per_element * elements), call.outputs[0].buffer.dtype.itemsize


def matrix_flops(instruction: Instruction) -> float:
    return (
        0 if isinstance(instruction, Loop) or ops.is_collective(instruction) else _work_of(instruction)[0].matrix_flops
    )


def loads_of(cluster: Cluster, instruction: Instruction) -> Iterator[tuple[Load, float]]:
    """Terms to be added up, for what is not a collective. Most are products of the operands' sizes."""
    if isinstance(instruction, Loop):
        body, sizes = instruction.body, instruction.sizes
        itemsize = max([4, *(x.dtype.itemsize for x in body if x.op and not x.per_row and x.dtype.kind == "f")])
        lines = [(x.per_row and not x.op.reducer, x.op.flops_per_element) for x in body if x.op]
        for by_row, count in ((False, math.prod(sizes)), (True, math.prod(sizes[: instruction.outer]))):
            flops = sum(each for per_row, each in lines if per_row == by_row)
            yield Load.VECTOR, flops * count * itemsize / 4 / cluster.vector_flops
        yield from ((Load.MEMORY, x.distinct_bytes / cluster.bandwidth) for x in instruction.accesses)
        return
    work, itemsize = _work_of(instruction)
    wide = max(itemsize / 4, 1)
    rate = cluster.matrix_flops * (cluster.half_speedup if itemsize == 2 else 1) / wide
    if instruction.op in (matmul, ops.add_matmul) and cluster.target is Target.CUDA:
        *batch, rows, columns = instruction.outputs[0].shape
        extents = (2 / rate, math.prod(batch), rows, columns, instruction.inputs[0].shape[-1])
        yield from zip((Load.PACE, Load.BATCH, Load.ROWS, Load.COLUMNS, Load.DEPTH), extents, strict=True)
    else:
        is_matmul = instruction.op in _MATMULS[cluster.target]
        yield Load.MATRIX, work.matrix_flops / rate / (1 if is_matmul else cluster.attention_efficiency)
    yield Load.VECTOR, work.vector_flops * wide / cluster.vector_flops
    moved = [x * itemsize for x in work.elements_moved]
    for nbytes in moved or [access.distinct_bytes for access in instruction.inputs + instruction.outputs]:
        yield Load.MEMORY, nbytes / cluster.bandwidth


def compute_seconds(cluster: Cluster, loads: np.ndarray) -> np.ndarray:
    """From an array whose last dimension is `Load`."""
    if cluster.target is Target.CPU:
        return cluster.call_seconds + loads[..., Load.MATRIX] + loads[..., Load.VECTOR : Load.PACE].max(-1)
    across = np.ceil(loads[..., Load.ROWS : Load.DEPTH] / _TILE - 1e-9)
    tiles = loads[..., Load.BATCH] * across[..., 0] * across[..., 1]
    # Few tiles are split along the summed dimension, so the idle tail is never longer than the work.
    busy = tiles + np.minimum(tiles, cluster.processors / 2)
    product = loads[..., Load.PACE] * _TILE**2 * busy * (loads[..., Load.DEPTH] + _TILE_OVERHEAD)
    return cluster.call_seconds + reduce(np.maximum, (loads[..., load] for load in range(Load.PACE)), product)


def collective_seconds(cluster: Cluster, mesh: Mesh, call: KernelCall) -> float:
    x = (*call.inputs, *call.outputs)[0]
    if call.op is ops.exchange:
        transfer = call.attributes["transfer"]
        return transfer_seconds(cluster, transfer, x.buffer.dtype.itemsize, in_place=len(call.slots) > 1)
    way, nbytes = route(cluster, mesh, call.attributes["axes"]), math.prod(x.shape) * x.buffer.dtype.itemsize
    return way.all_reduce(nbytes) if call.op is ops.all_reduce else way.direct(nbytes)


def instruction_seconds(cluster: Cluster, mesh: Mesh, instructions: Sequence[Instruction]) -> np.ndarray:
    loads, traffic = np.zeros((len(instructions), len(Load))), {}
    for number, instruction in enumerate(instructions):
        if isinstance(instruction, KernelCall) and ops.is_collective(instruction):
            traffic[number] = collective_seconds(cluster, mesh, instruction)
        else:
            for load, amount in loads_of(cluster, instruction):
                loads[number, load] += amount
    seconds = compute_seconds(cluster, loads)
    seconds[list(traffic)] = list(traffic.values())
    return seconds


def graph_seconds(cluster: Cluster, mesh: Mesh, results: Sequence[Value]) -> float:
    """To compute some values of a rank's graph, with nothing else around them and no overlap."""
    return float(instruction_seconds(cluster, mesh, Lowering([], results, cluster.target).instructions).sum())

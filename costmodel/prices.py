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
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.ops.experts import routed_linear, routed_outer
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.small_filters import SMALL_FILTERS
from shardwright.program import ops
from shardwright.program.instructions import Instruction, KernelCall, Loop
from shardwright.program.lower import Lowering
from shardwright.program.target import Target
from shardwright.strategies.layout import Mesh
from shardwright.strategies.redistribute import Move

_TILE = 128
_FLOAT8_BYTES = 3  # for each element of an operand: it is read in half precision, and written in eight bits
_MATMULS = {
    Target.CPU: (matmul, ops.add_matmul, ops.folded_matmul, routed_linear, routed_outer, *SMALL_FILTERS),
    Target.CUDA: (matmul, ops.add_matmul, routed_linear, routed_outer),
}
"""The ops whose kernels multiply at the full rate."""


class Load(enum.IntEnum):
    """What an instruction's time follows from."""

    MATRIX = 0  # these four are seconds
    VECTOR = 1
    MEMORY = 2
    HOST = 3
    PACE = 4  # a GPU's seconds for one multiply-add of a matmul
    BATCH = 5
    ROWS = 6
    COLUMNS = 7
    DEPTH = 8
    BEFORE = 9  # seconds before the rest can start


def _work_of(call: KernelCall) -> tuple[Work, int]:
    """With the size of the elements, which for a matmul are its operands'."""
    if call.op.work is not None:
        return call.op.work([x.shape for x in call.inputs], call.attributes), call.inputs[0].buffer.dtype.itemsize
    elements = max(math.prod(access.shape) for access in call.inputs + call.outputs)
    return Work(vector_flops=call.op.flops_per_element * elements), call.outputs[0].buffer.dtype.itemsize


def matrix_flops(instruction: Instruction) -> float:
    return 0 if isinstance(instruction, Loop) or instruction.op.work is None else _work_of(instruction)[0].matrix_flops


def loads_of(cluster: Cluster, instruction: Instruction) -> Iterator[tuple[Load, float]]:
    """Terms to be added up, for what is not a collective. Most are products of the operands' sizes."""
    if isinstance(instruction, Loop):
        body, sizes = instruction.body, instruction.sizes
        itemsize = max([4, *(x.dtype.itemsize for x in body if x.op and not x.per_row and x.dtype.kind == "f")])
        lines = [(x.per_row and not x.op.reducer, x.op.flops_per_element) for x in body if x.op]
        for by_row, count in ((False, math.prod(sizes)), (True, math.prod(sizes[: instruction.outer]))):
            flops = sum(each for per_row, each in lines if per_row == by_row)
            yield Load.VECTOR, flops * count * itemsize / 4 / cluster.vector_flops
        for x in instruction.accesses:  # the link to the host reads and writes at once
            load, rate = (Load.HOST, cluster.host_bandwidth) if x.buffer.on_host else (Load.MEMORY, cluster.bandwidth)
            yield load, x.distinct_bytes / rate
        return
    if instruction.op in ops.MARKS:
        yield Load.BEFORE, cluster.host_wait * (instruction.op is ops.begin_rounds)
        return
    work, itemsize = _work_of(instruction)
    wide = max(itemsize / 4, 1)
    rate = cluster.matrix_flops * (cluster.half_speedup if itemsize == 2 else 1) / wide
    is_matmul = instruction.op in _MATMULS[cluster.target.device]
    if is_matmul and cluster.target is Target.CUDA:
        yield from _tile_loads(cluster, instruction, rate)
    else:
        yield Load.MATRIX, work.matrix_flops / rate / (1 if is_matmul else cluster.attention_efficiency)
    if cluster.attention_overhead and instruction.op in (attention, attention_grad):
        q, _, v = (x.shape for x in instruction.inputs[:3])
        flops = (2 if instruction.op is attention else 5) * math.prod(q[:-1]) * (q[-1] + v[-1])
        yield Load.MATRIX, cluster.attention_overhead * flops / rate / cluster.attention_efficiency
    yield Load.VECTOR, work.vector_flops * wide / cluster.vector_flops
    moved = [x * itemsize for x in work.elements_moved]
    for nbytes in moved or [access.distinct_bytes for access in instruction.inputs + instruction.outputs]:
        yield Load.MEMORY, nbytes / cluster.bandwidth


def _tile_loads(cluster: Cluster, call: KernelCall, rate: float) -> Iterator[tuple[Load, float]]:
    """Each expert is a matmul of its even share of the tokens."""
    (a, b, *_), (out,) = call.inputs, call.outputs
    extents: tuple[float, ...] = (math.prod(out.shape[:-2]), *out.shape[-2:], a.shape[-1])
    if is_routed := call.op in (routed_linear, routed_outer):
        (stack, rows), rate = (b, out) if call.op is routed_linear else (out, a), rate * cluster.expert_efficiency
        each = math.prod(rows.shape[:-1]) * call.attributes["occupancy"] / max(call.attributes["place"].whole, 1)
        count, outputs, inputs = stack.shape
        extents = (count, each, outputs, inputs) if call.op is routed_linear else (count, outputs, inputs, each)
        yield Load.DEPTH, cluster.expert_overhead
    if cluster.in_float8 and a.buffer.dtype.itemsize == 2 and (is_routed or not any(b.strides[:-2])):
        rate *= cluster.float8_speedup / cluster.half_speedup
        # A step's three matmuls share their operands two by two, and each is converted once.
        yield from ((Load.BEFORE, x.distinct_bytes / 4 * _FLOAT8_BYTES / cluster.bandwidth) for x in (a, b))
    yield from zip((Load.PACE, Load.BATCH, Load.ROWS, Load.COLUMNS, Load.DEPTH), (2 / rate, *extents), strict=True)


def compute_seconds(cluster: Cluster, loads: np.ndarray) -> np.ndarray:
    """From an array whose last dimension is `Load`."""
    if cluster.target.device is Target.CPU:
        return cluster.call_seconds + loads[..., Load.MATRIX] + loads[..., Load.VECTOR : Load.PACE].max(-1)
    across = np.ceil(loads[..., Load.ROWS : Load.DEPTH] / _TILE - 1e-9)
    tiles = loads[..., Load.BATCH] * across[..., 0] * across[..., 1]
    # Few tiles are split along the summed dimension, so the idle tail is never longer than the work.
    busy = tiles + np.minimum(tiles, cluster.processors / 2)
    product = loads[..., Load.PACE] * _TILE**2 * busy * (loads[..., Load.DEPTH] + cluster.tile_overhead)
    longest = reduce(np.maximum, (loads[..., load] for load in range(Load.PACE)), product)
    return cluster.call_seconds + loads[..., Load.BEFORE] + longest


def bytes_received(mesh: Mesh, call: KernelCall) -> tuple[Move, float, bool]:
    """A collective's kind; its bytes, as `Route.seconds` takes them, if routing is even; and whether it waits
    for the host."""
    x = (*call.inputs, *call.outputs)[0]
    if call.op is ops.exchange:
        transfer = call.attributes["transfer"]
        return transfer.step.move, transfer.volume()[0] * x.buffer.dtype.itemsize, False
    if call.op is ops.all_to_all:
        routing = call.attributes["routing"]
        others = 1 - 1 / math.prod(mesh[axis] for axis in routing.axes)
        return Move.ALL_TO_ALL, routing.rows * others * x.shape[1] * x.buffer.dtype.itemsize, True
    move = Move.ALL_REDUCE if call.op is ops.all_reduce else Move.ALL_TO_ALL
    return move, math.prod(x.shape) * x.buffer.dtype.itemsize, False


def usual_ones(instructions: Sequence[Instruction]) -> np.ndarray:
    """Which of them run if routing is even."""
    found = np.array([isinstance(x, Loop) or x.op is not ops.equivalent for x in instructions], bool)
    for loop in ops.further_rounds(instructions):
        found[loop.start : loop.stop + 1] = False
    return found


def collective_seconds(cluster: Cluster, mesh: Mesh, call: KernelCall) -> float:
    x = (*call.inputs, *call.outputs)[0]
    if call.op is ops.exchange:
        transfer = call.attributes["transfer"]
        return transfer_seconds(cluster, transfer, x.buffer.dtype.itemsize, in_place=len(call.slots) > 1)
    move, nbytes, waits = bytes_received(mesh, call)
    way = route(cluster, mesh, ops.axes_of_call(call.op, call.attributes))
    return way.seconds(move, nbytes) + waits * cluster.host_wait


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
    return seconds * usual_ones(instructions)


def graph_seconds(cluster: Cluster, mesh: Mesh, results: Sequence[Value]) -> float:
    """To compute some values of a rank's graph, with nothing else around them and no overlap."""
    return float(instruction_seconds(cluster, mesh, Lowering([], results, cluster.target).instructions).sum())

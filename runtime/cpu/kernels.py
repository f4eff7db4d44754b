"""Bind instructions to compiled kernels. Ops with none here run their NumPy function."""

import math
from collections.abc import Callable, Sequence

from shardwright.graph.ir import Op
from shardwright.graph.ops.attention import attention, attention_grad, attention_score_grad
from shardwright.graph.ops.depthwise import DEPTHWISE
from shardwright.graph.ops.dropout import dropout_gen_mask
from shardwright.graph.ops.experts import routed_linear, routed_outer
from shardwright.graph.ops.lookup import add_rows, embedding
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.small_filters import SMALL_FILTERS
from shardwright.graph.ops.sparse import put_rows
from shardwright.graph.place import Place
from shardwright.program.instructions import Instruction, KernelCall, Loop
from shardwright.program.ops import add_matmul, folded_matmul
from shardwright.runtime.cpu import depthwise, experts, matmuls, one_token, winograd
from shardwright.runtime.cpu.arena import Arena
from shardwright.runtime.cpu.attention import bind_attention, dropout_numbers, scratch_bytes
from shardwright.runtime.cpu.compiler import Compiler
from shardwright.runtime.cpu.launches import Launch, Workshop, offsets, shares
from shardwright.runtime.cpu.loops import bind_loop, in_best_order
from shardwright.runtime.cpu.numpy_backend import Task, bind_call
from shardwright.runtime.cpu.printer import c_type, loop_source

_LEAST_DRAWS = 1 << 14  # for a thread
_ATTENTION = (attention, attention_grad, attention_score_grad)


class Kernels:
    def __init__(self, compiler: Compiler, arena: Arena, instructions: Sequence[Instruction], threads: int = 1) -> None:
        self._arena = arena
        self._loops = {id(loop): in_best_order(loop) for loop in instructions if isinstance(loop, Loop)}
        self._kernels = compiler.loops(map(loop_source, self._loops.values()))
        needs = (_SCRATCH[x.op](x) for x in instructions if isinstance(x, KernelCall) and x.op in _SCRATCH)
        self._shop = Workshop(compiler, arena, threads, max([matmuls.SCRATCH_BYTES, *needs]))

    def bind(self, instruction: Instruction) -> Task:
        if isinstance(instruction, Loop):
            loop = self._loops[id(instruction)]
            return bind_loop(self._shop, self._kernels[loop_source(loop)], loop)
        if instruction.op is matmul and one_token.is_thin_matmul(instruction):
            return one_token.bind_thin_matmul(self._shop, instruction)
        if instruction.op is attention and one_token.has_one_query(instruction):
            return one_token.bind_one_query(self._shop, instruction)
        if instruction.op is attention and instruction.inputs[0].buffer.dtype != instruction.inputs[1].buffer.dtype:
            return bind_call(instruction, self._arena)
        if instruction.op in (matmul, add_matmul, folded_matmul) and matmuls.has_kernel(instruction):
            return matmuls.bind_matmul(self._shop, instruction)
        if instruction.op in (routed_linear, routed_outer) and experts.has_kernel(instruction):
            return experts.bind_experts(self._shop, instruction)
        binder = _BINDERS.get(instruction.op)
        return binder(self._shop, instruction) if binder else bind_call(instruction, self._arena)


def _bind_mask(shop: Workshop, call: KernelCall) -> Task:
    place: Place = call.attributes["place"]
    runs = place.runs if place.runs and place.runs[-1][1] == 1 else (*place.runs, (1, 1))
    starts, length = place._replace(runs=runs[:-1]).indices(), runs[-1][0]
    mask, step, kernel = shop.address(call.outputs[0]), shop.address(call.inputs[0]), shop.compiler.kernel("mask.c")
    count = shop.parts(len(starts) * length, _LEAST_DRAWS, shop.threads)
    if len(starts) == 1:
        parts = [(x.start, starts + x.start, x.stop - x.start) for x in shares(length, count, 64)]
    else:
        parts = [(x.start * length, starts[x], length) for x in shares(len(starts), count)]
    numbers = dropout_numbers(call.attributes)
    return shop.together([Launch(kernel, [mask + at, own, step], (len(own), n, *numbers)) for at, own, n in parts])


def _bind_rows(shop: Workshop, call: KernelCall) -> Task:
    table, indices, rows = (*call.inputs, *call.outputs)[:3]
    macros = {"ADDING": int(call.op is add_rows), "PUTTING": int(call.op is put_rows)}
    kernel = shop.compiler.kernel("rows.c", REAL=c_type(table.buffer.dtype), **macros)
    first = call.attributes["place"].offset if "place" in call.attributes else 0
    places = [offsets(indices.shape, access.strides) for access in (indices, rows)]
    numbers = (math.prod(indices.shape), table.shape[1], first, table.shape[0])
    arrays = [*map(shop.address, (table, indices, rows)), *places]
    return Launch(kernel, arrays, (*numbers, *table.strides, rows.strides[-1]))


_BINDERS: dict[Op, Callable[[Workshop, KernelCall], Task]] = {
    dropout_gen_mask: _bind_mask,
    embedding: _bind_rows,
    add_rows: _bind_rows,
    put_rows: _bind_rows,
    **dict.fromkeys(_ATTENTION, bind_attention),
    **dict.fromkeys(DEPTHWISE, depthwise.bind_depthwise),
    **dict.fromkeys(SMALL_FILTERS, winograd.bind_winograd),
}
_SCRATCH: dict[Op, Callable[[KernelCall], int]] = {
    **dict.fromkeys(_ATTENTION, scratch_bytes),
    **dict.fromkeys((routed_linear, routed_outer), experts.scratch_bytes),
    **dict.fromkeys(DEPTHWISE, depthwise.scratch_bytes),
    **dict.fromkeys(SMALL_FILTERS, winograd.scratch_bytes),
}

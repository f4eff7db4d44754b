"""Bind instructions to compiled kernels. Ops with none here run their NumPy function."""

from collections.abc import Callable, Sequence
from functools import partial

from shardwright.graph.ir import Op
from shardwright.graph.ops.attention import attention, attention_grad, attention_score_grad
from shardwright.graph.ops.depthwise import DEPTHWISE
from shardwright.graph.ops.dropout import dropout_gen_mask
from shardwright.graph.ops.experts import routed_linear, routed_outer
from shardwright.graph.ops.lookup import add_rows, embedding
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.random import random_words
from shardwright.graph.ops.reductions import cumsum
from shardwright.graph.ops.small_filters import SMALL_FILTERS
from shardwright.graph.ops.sorting import argsort
from shardwright.graph.ops.sparse import put_rows
from shardwright.graph.place import Place
from shardwright.program.instructions import Instruction, KernelCall, Loop
from shardwright.runtime.cpu import depthwise, experts, lines, matmuls, one_token, winograd
from shardwright.runtime.cpu.arena import Arena
from shardwright.runtime.cpu.attention import bind_attention, dropout_numbers, scratch_bytes
from shardwright.runtime.cpu.compiler import Compiler
from shardwright.runtime.cpu.launches import HalfMethod, Launch, Workshop, shares
from shardwright.runtime.cpu.lookups import bind_rows
from shardwright.runtime.cpu.loop_order import walk_of
from shardwright.runtime.cpu.loops import bind_loop
from shardwright.runtime.cpu.narrow_matmuls import as_loop
from shardwright.runtime.cpu.numpy_backend import Task, bind_call
from shardwright.runtime.cpu.printer import loop_source
from shardwright.runtime.job.cores import side_by_side

_LEAST_DRAWS = 1 << 14  # for a thread
_ATTENTION = (attention, attention_grad, attention_score_grad)


class Kernels:
    def __init__(
        self,
        compiler: Compiler,
        arena: Arena,
        instructions: Sequence[Instruction],
        threads: int = 1,
        method: HalfMethod = HalfMethod.WIDENED,
    ) -> None:
        self._arena = arena
        self._walks = {id(x): walk_of(loop) for x in instructions if (loop := as_loop(x))}
        self._sources = {key: loop_source(walk.printed, walk.across) for key, walk in self._walks.items()}
        needs = (_SCRATCH[x.op](x) for x in instructions if isinstance(x, KernelCall) and x.op in _SCRATCH)
        self._shop = Workshop(compiler, arena, threads, max([matmuls.SCRATCH_BYTES, *needs]), method)
        calls = (x for x in instructions if isinstance(x, KernelCall) and id(x) not in self._walks)
        one_of_each = {(x.op, *(own.buffer.dtype for own in x.inputs)): x for x in calls}
        compile_loops = partial(compiler.loops, self._sources.values())
        jobs: list[Callable[[], object]] = [compile_loops]
        jobs += (partial(self.bind, x) for x in one_of_each.values())  # to have their kernels
        side_by_side(jobs)
        self._kernels = compile_loops()

    def bind(self, instruction: Instruction) -> Task:
        if isinstance(instruction, Loop) or id(instruction) in self._walks:
            return bind_loop(self._shop, self._kernels[self._sources[id(instruction)]], self._walks[id(instruction)])
        if instruction.op is matmul and one_token.is_thin_matmul(instruction):
            return one_token.bind_thin_matmul(self._shop, instruction)
        if instruction.op is attention and one_token.has_one_query(instruction):
            return one_token.bind_one_query(self._shop, instruction)
        if instruction.op is attention and instruction.inputs[0].buffer.dtype != instruction.inputs[1].buffer.dtype:
            return bind_call(instruction, self._arena)
        if instruction.op in matmuls.MATMULS and matmuls.has_kernel(instruction):
            return matmuls.bind_matmul(self._shop, instruction)
        if instruction.op in (routed_linear, routed_outer) and experts.has_kernel(instruction):
            return experts.bind_experts(self._shop, instruction)
        if instruction.op in (argsort, cumsum) and lines.has_kernel(instruction):
            return lines.bind_lines(self._shop, instruction)
        binder = _BINDERS.get(instruction.op)
        return binder(self._shop, instruction) if binder else bind_call(instruction, self._arena)


def _bind_mask(shop: Workshop, call: KernelCall) -> Task:
    place: Place = call.attributes["place"]
    runs = place.runs if place.runs and place.runs[-1][1] == 1 else (*place.runs, (1, 1))
    starts, length = place._replace(runs=runs[:-1]).indices(), runs[-1][0]
    out, step, itemsize = (
        shop.address(call.outputs[0]),
        shop.address(call.inputs[0]),
        call.outputs[0].buffer.dtype.itemsize,
    )
    kernel = shop.compiler.kernel("mask.c", AS_WORDS=int(call.op is random_words))
    count = shop.parts(len(starts) * length, _LEAST_DRAWS, shop.threads)
    if len(starts) == 1:
        parts = [(x.start, starts + x.start, x.stop - x.start) for x in shares(length, count, 64)]
    else:
        parts = [(x.start * length, starts[x], length) for x in shares(len(starts), count)]
    numbers = dropout_numbers({"keep_prob": 1.0, **call.attributes})
    return shop.together(
        [Launch(kernel, [out + at * itemsize, own, step], (len(own), n, *numbers)) for at, own, n in parts]
    )


_BINDERS: dict[Op, Callable[[Workshop, KernelCall], Task]] = {
    dropout_gen_mask: _bind_mask,
    random_words: _bind_mask,
    **dict.fromkeys((embedding, add_rows, put_rows), bind_rows),
    **dict.fromkeys(_ATTENTION, bind_attention),
    **dict.fromkeys(DEPTHWISE, depthwise.bind_depthwise),
    **dict.fromkeys(SMALL_FILTERS, winograd.bind_winograd),
}
_SCRATCH: dict[Op, Callable[[KernelCall], int]] = {
    argsort: lines.scratch_bytes,
    **dict.fromkeys(_ATTENTION, scratch_bytes),
    **dict.fromkeys((routed_linear, routed_outer), experts.scratch_bytes),
    **dict.fromkeys(DEPTHWISE, depthwise.scratch_bytes),
    **dict.fromkeys(SMALL_FILTERS, winograd.scratch_bytes),
}

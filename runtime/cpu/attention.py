"""Bind attention and its gradient to `c/attention.c`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from shardwright.graph import philox
from shardwright.graph.ir import Op
from shardwright.graph.ops.attention import attention, attention_grad, attention_score_grad, key_range, repeats_of
from shardwright.graph.signature import Shape
from shardwright.program.instructions import Access, KernelCall
from shardwright.runtime.cpu.compiler import Compiler, Kernel
from shardwright.runtime.cpu.launches import Launch, Workshop, broadcast_strides, offsets, shares
from shardwright.runtime.cpu.numpy_backend import Task, in_turn
from shardwright.runtime.cpu.printer import c_type

_BLOCK, _PAD = 64, 32
_LEAST_SCORES = 1 << 12  # for a thread


def dropout_numbers(attributes: Mapping[str, Any]) -> tuple[int, int, int]:
    """The `Dropout` of `c/philox.h`."""
    return attributes["seed0"], attributes["seed1"], philox.keep_threshold(attributes["keep_prob"])


def _repeats(call: KernelCall) -> int:
    """How many heads add their gradients up."""
    return repeats_of(call.inputs[0].shape, call.inputs[1].shape) if call.op is attention_grad else 1


def scratch_bytes(call: KernelCall) -> int:
    """Enough for the matrices that the kernel carves out, in either direction. A thread that has only some of the heads
    that share their keys needs as much again as it has for their gradients."""
    q, k, v = call.inputs[:3]
    size, value_size, block, panel = (n + 2 * _PAD for n in (q.shape[-1], v.shape[-1], _BLOCK, _PAD))
    elements = 2 * k.shape[-2] * (size + value_size + block) + (size + value_size) * (2 * panel + _BLOCK)
    elements += k.shape[-2] * (size + value_size) * (_repeats(call) > 1)
    return elements * q.buffer.dtype.itemsize


def attention_kernel(compiler: Compiler, op: Op, dtype: np.dtype) -> Kernel:
    kinds = {"BACKWARD": int(op is not attention), "OF_SCORES": int(op is attention_score_grad)}
    return compiler.kernel("attention.c", REAL=c_type(dtype), BLOCK=_BLOCK, PAD=_PAD, **kinds)


def bind_attention(shop: Workshop, call: KernelCall) -> Task:
    backward = call.op is not attention
    options = dict(call.attributes["options"]) if backward else call.attributes
    q, k, v, mask, step, out, log_total, *grads = chain(call.op.spread(call.inputs, call.slots), call.outputs)
    tensors: list[Access] = [q, k, v, q if mask is None else mask, out, log_total, *grads, *[q] * (4 - len(grads))]
    strides = [broadcast_strides(access, len(q.shape)) for access in tensors]
    strides[5] = (*log_total.strides, 0)
    heads, (queries, size), keys = math.prod(q.shape[:-2]), q.shape[-2:], k.shape[-2]
    mask_kind = 0 if mask is None else 1 if mask.buffer.dtype.kind == "b" else 2
    numbers = [queries, keys, size, v.shape[-1], mask_kind, options["causal"], options["queries"]]
    numbers += [*key_range(options, keys), options["keep_prob"] < 1, *dropout_numbers(options)]
    starts = np.array([offsets(q.shape[:-2], own) for own in strides])
    rows, scales = options["place"].indices(), np.array([options["scale"], 1 / options["keep_prob"]], np.float64)
    kernel, addresses = attention_kernel(shop.compiler, call.op, q.buffer.dtype), list(map(shop.address, tensors))

    def launch(part: slice, scratch: np.ndarray, sums: Sequence[np.ndarray] = ()) -> Launch:
        """`sums` take the place of the keys' and the values' gradients."""
        kept, own = len(tensors) - len(sums), starts[:, part].copy()
        own[kept:] = 0
        layouts = [*(x[-2:] for x in strides[:kept]), *((x.shape[1], 1) for x in sums)]
        arrays = [*addresses[:kept], *sums, own, rows[part.start * queries :], shop.address(step), scales, scratch]
        return Launch(kernel, arrays, [part.stop - part.start, *numbers, *chain(*layouts)])

    count, repeats = shop.parts(heads * queries * keys, _LEAST_SCORES, heads), _repeats(call)
    if repeats == 1 or count < 2 * (groups := heads // repeats):
        return shop.together(list(map(launch, shares(heads, count, repeats), shop.scratch)))

    within, launches, adding = shares(repeats, count // groups), list[Launch](), list[Task]()
    for group, index in enumerate(np.ndindex(k.shape[:-2])):
        spaces = shop.scratch[len(launches) :][: len(within)]
        sums = [_last_matrices(space, q.buffer.dtype, k.shape[-2:], v.shape[-2:]) for space in spaces]
        parts = (slice(group * repeats + x.start, group * repeats + x.stop) for x in within)
        launches += map(launch, parts, spaces, sums)
        adding += [partial(_add_up, shop.array(x)[index], own) for x, *own in zip(grads[2:], *sums, strict=True)]
    return in_turn([shop.together(launches), *adding])


def _last_matrices(space: np.ndarray, dtype: np.dtype, first: Shape, second: Shape) -> list[np.ndarray]:
    elements, count = space[: len(space) // dtype.itemsize * dtype.itemsize].view(dtype), math.prod(second)
    return [elements[-count - math.prod(first) : -count].reshape(first), elements[-count:].reshape(second)]


def _add_up(out: np.ndarray, terms: Sequence[np.ndarray]) -> None:
    np.copyto(out, terms[0])
    for term in terms[1:]:
        out += term

"""Bind attention and its gradient to `c/attention.c`."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from shardwright.graph import philox
from shardwright.graph.ir import Op
from shardwright.graph.ops.attention import attention, attention_score_grad
from shardwright.program.instructions import Access, KernelCall
from shardwright.runtime.cpu.compiler import Compiler, Kernel
from shardwright.runtime.cpu.launches import Launch, Workshop, broadcast_strides, offsets, shares
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cpu.printer import c_type

_BLOCK, _PAD = 64, 32
_LEAST_SCORES = 1 << 12  # for a thread


def dropout_numbers(attributes: Mapping[str, Any]) -> tuple[int, int, int]:
    """The `Dropout` of `c/philox.h`."""
    return attributes["seed0"], attributes["seed1"], philox.keep_threshold(attributes["keep_prob"])


def scratch_bytes(call: KernelCall) -> int:
    """Enough for the matrices that the kernel carves out, in either direction."""
    q, k, v = call.inputs[:3]
    size, value_size, block, panel = (n + 2 * _PAD for n in (q.shape[-1], v.shape[-1], _BLOCK, _PAD))
    elements = 2 * k.shape[-2] * (size + value_size + block) + (size + value_size) * (2 * panel + _BLOCK)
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
    numbers += [options["keep_prob"] < 1, *dropout_numbers(options), *(n for own in strides for n in own[-2:])]
    starts = np.array([offsets(q.shape[:-2], own) for own in strides])
    rows, scales = options["place"].indices(), np.array([options["scale"], 1 / options["keep_prob"]], np.float64)
    kernel, addresses = attention_kernel(shop.compiler, call.op, q.buffer.dtype), list(map(shop.address, tensors))
    parts = shares(heads, shop.parts(heads * queries * keys, _LEAST_SCORES, heads))
    return shop.together(
        [
            Launch(
                kernel,
                [*addresses, starts[:, part].copy(), rows[part.start * queries :], shop.address(step), scales, scratch],
                [part.stop - part.start, *numbers],
            )
            for part, scratch in zip(parts, shop.scratch, strict=False)
        ]
    )

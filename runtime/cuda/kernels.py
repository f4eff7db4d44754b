"""The launches of the ops that have CUDA kernels of their own. Each instantiates a template from `runtime/cuda/cu/`."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph import philox
from shardwright.graph.floats import full_type
from shardwright.graph.ir import Op
from shardwright.graph.ops.attention import attention, attention_grad, key_range, repeats_of
from shardwright.graph.ops.dropout import dropout_gen_mask
from shardwright.graph.ops.experts import routed_linear, routed_outer
from shardwright.graph.ops.lookup import add_rows, embedding
from shardwright.graph.ops.random import random_words
from shardwright.graph.ops.reductions import cumsum
from shardwright.graph.ops.scatter import fold_rows
from shardwright.graph.ops.sorting import argsort
from shardwright.graph.ops.sparse import put_rows
from shardwright.graph.place import Place
from shardwright.program.instructions import Access, KernelCall, accesses_of
from shardwright.runtime.cuda.experts import linear_launches, outer_launches
from shardwright.runtime.cuda.indexing import argsort_launches, copy_launches, fold_launches
from shardwright.runtime.cuda.launches import (
    THREADS,
    VECTOR_BYTES,
    Argument,
    CudaLaunch,
    has_vectors,
    parts,
    round_up,
)
from shardwright.runtime.cuda.templates import Description, KernelContext, runs_of

_BUSY_THREADS, _MOST_SEGMENTS, _LEAST_STEPS = 1 << 17, 1024, 64  # a scan of few long lines is cut up
_TILINGS = ((4, 64), (4, 32), (4, 16), (2, 16), (1, 16))  # warps in a block, and rows in a tile
_DROPOUT = "Dropout{*step, seed0, seed1, threshold}"


def _dropout(step: Access, options: Mapping[str, Any]) -> dict[str, Argument]:
    keys = {name: int(options[name]) for name in ("seed0", "seed1")}
    return {"step": step, **keys, "threshold": philox.keep_threshold(options["keep_prob"])}


def _mask(call: KernelCall, context: KernelContext) -> list[CudaLaunch]:
    place: Place = call.attributes["place"]
    *starts, (length, _) = place.runs if place.runs and place.runs[-1][1] == 1 else (*place.runs, (1, 1))
    runs, c = math.prod(size for size, _ in starts), Description(accesses_of(call), context.general)
    c.counts(RUNS=runs, LENGTH=length)
    c.divisors(PER_RUN=parts(length, 4))
    c.walks(start=starts)
    arguments = {"mask": call.outputs[0], "offset": int(place.offset), **_dropout(call.inputs[0], call.attributes)}
    return c.launch(f"make_mask(c, mask, offset, {_DROPOUT})", arguments, parts(runs * parts(length, 4), THREADS))


def _words(call: KernelCall, context: KernelContext) -> list[CudaLaunch]:
    (step,), (out,), place = call.inputs, call.outputs, call.attributes["place"]
    count, c = math.prod(out.shape), Description([out], context.general)
    c.counts(COUNT=count)
    c.walks(in_whole=place.runs)
    arguments = {"out": out, "offset": int(place.offset), **_dropout(step, {**call.attributes, "keep_prob": 1})}
    return c.launch(f"make_words(c, out, offset, {_DROPOUT})", arguments, parts(count, THREADS))


def _scan(call: KernelCall, context: KernelContext) -> list[CudaLaunch]:
    (x,), (out,), axis = call.inputs, call.outputs, call.attributes["axis"]
    length, lanes, c = x.shape[axis], 32 if out.strides[axis] == 1 else 1, Description([x, out], context.general)
    lines = math.prod(x.shape) // length
    most = max(1, min(_MOST_SEGMENTS, _BUSY_THREADS // (lines * lanes)))
    segment = round_up(max(parts(length, most), _LEAST_STEPS * lanes), lanes)
    pieces = lines * parts(length, segment)
    c.fixed(LANES=lanes, REVERSE=call.attributes["reverse"])
    c.counts(PIECES=pieces, SEGMENT=segment, LENGTH=length)
    c.counts(SOURCE_STRIDE=x.strides[axis], TARGET_STRIDE=out.strides[axis])
    c.divisors(LINES=lines)
    c.walks(source=runs_of(x, axis), target=runs_of(out, axis))
    arrays = {
        "x": x,
        "out": out,
        "totals": context.workspace.take([pieces * (pieces > lines)], full_type(x.buffer.dtype)),
    }
    statement, blocks = "scan(c, x, out, totals, only_totals)", parts(pieces * lanes, THREADS)
    rounds = (1, 0) if pieces > lines else (0,)
    return [launch for first in rounds for launch in c.launch(statement, {**arrays, "only_totals": first}, blocks)]


def _describe_matrices(c: Description, name: str, access: Access, heads: Sequence[int]) -> None:
    """A function that gives the layout of each head's matrix, once broadcast."""
    own = (stride if size > 1 else 0 for size, stride in runs_of(access))
    *by_head, row, column = (*[0] * (len(heads) + 2 - len(access.shape)), *own)
    aligned = name not in ("mask", "log_total") and has_vectors(access, VECTOR_BYTES // access.buffer.dtype.itemsize)
    strides = (c.sizes.count(f"{name}_row", row), "1" if aligned else c.sizes.count(f"{name}_column", column))
    start = c.offset(name, zip(heads, by_head, strict=True))
    c.method(name, f"Layout<Index, {int(aligned)}>", f"{{{start}, {', '.join(strides)}}}")


def _tiling(q: Access, v: Access, backward: bool, most_bytes: int) -> tuple[int, int, int]:
    """The warps, the tile's rows and the shared bytes: the largest that fit, in registers too."""
    itemsize = q.buffer.dtype.itemsize
    keys, values = (round_up(max(x.shape[-1], 1), 16) * itemsize + VECTOR_BYTES for x in (q, v))
    most_rows = 64 if itemsize == 2 and max(q.shape[-1], v.shape[-1]) <= (64 if backward else 128) else 32
    for warps, rows in _TILINGS:
        nbytes = 16 * warps * (keys + values * backward + 8) + rows * (keys + values + 40)
        if rows <= most_rows and nbytes <= most_bytes:
            return warps, rows, nbytes
    raise ShardwrightError(
        f"attention with heads of {q.shape[-1]} in {q.buffer.dtype} needs {nbytes} bytes of shared memory, and this "
        f'GPU has {most_bytes}. Pass a narrower dtype, or device="cpu".'
    )


def _attention(call: KernelCall, context: KernelContext) -> list[CudaLaunch]:
    backward = call.op is attention_grad
    options = dict(call.attributes["options"]) if backward else call.attributes
    q, k, v, mask, step, out, log_total, *grads = chain(call.op.spread(call.inputs, call.slots), call.outputs)
    heads, queries, keys, sums = q.shape[:-2], q.shape[-2], k.shape[-2], full_type(q.buffer.dtype)
    warps, rows, shared_bytes = _tiling(q, v, backward, context.shared_bytes)
    common, c = (
        {"q": q, "k": k, "v": v, "mask": step if mask is None else mask},
        Description(accesses_of(call), context.general),
    )
    c.types(T=q.buffer.dtype, Sum=sums, MaskType=common["mask"].buffer.dtype)
    c.fixed(SIZE=q.shape[-1], VALUE_SIZE=v.shape[-1], TILE=rows)
    c.fixed(CAUSAL=options["causal"], DROPS=options["keep_prob"] < 1, MASKED=mask is not None)
    c.keeps_to_registers = mask is not None
    groups = math.prod(heads) // (repeats := repeats_of(q.shape, k.shape))
    c.counts(QUERIES=queries, KEYS=keys, REPEATS=repeats)
    c.divisors(QUERY_BLOCKS=parts(queries, 16 * warps), KEY_BLOCKS=parts(max(keys, 1), 16 * warps))
    c.divisors(ALL_QUERIES=options["queries"])
    c.walks(whole_row=options["place"].runs)
    as_column = log_total._replace(shape=(*log_total.shape, 1), strides=(*log_total.strides, 1))
    further = dict(zip(("grad", "by_q", "by_k", "by_v"), grads, strict=False))
    for name, x in {**common, "out": out, "log_total": as_column, **further}.items():
        _describe_matrices(c, name, x, heads)
    numbers = {
        "offset": int(options["place"].offset),
        **dict(zip(("first_key", "all_keys"), map(int, key_range(options, keys)), strict=True)),
        "scale": float(options["scale"]),
        "boost": 1 / options["keep_prob"],
    }

    def launch(method: str, count: int, owned: int, **own: Access) -> list[CudaLaunch]:
        made = (
            f"Attention<C>{{c, q, k, v, mask, {_DROPOUT}, offset, first_key, all_keys, (C::Sum)scale, (C::Sum)boost}}"
        )
        arguments = {**common, **_dropout(step, options), **numbers, **own}
        blocks = count * parts(owned, 16 * warps)
        return c.launch(f"{made}.{method}({', '.join(own)})", arguments, blocks, 32 * warps, shared_bytes)

    if not backward:
        return launch("forward", groups * repeats, queries, out=out, log_total=log_total)
    (grad, by_q, by_k, by_v), summaries = grads, context.workspace.take((*q.shape[:-1], 3), np.dtype(sums))
    return [
        *launch(
            "by_queries",
            groups * repeats,
            queries,
            out=out,
            log_total=log_total,
            grad=grad,
            summaries=summaries,
            by_q=by_q,
        ),
        *launch("by_keys", groups, keys, grad=grad, summaries=summaries, by_k=by_k, by_v=by_v),
    ]


KERNELS: dict[Op, Callable[[KernelCall, KernelContext], list[CudaLaunch]]] = {
    dropout_gen_mask: _mask,
    random_words: _words,
    embedding: copy_launches,
    put_rows: copy_launches,
    add_rows: fold_launches,
    fold_rows: fold_launches,
    argsort: argsort_launches,
    cumsum: _scan,
    attention: _attention,
    attention_grad: _attention,
    routed_linear: linear_launches,
    routed_outer: outer_launches,
}

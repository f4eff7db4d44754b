"""The launches of the ops that have CUDA kernels of their own. Each instantiates a template from `runtime/cu/`."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from shardwright.graph import philox
from shardwright.graph.floats import wide
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.ops.dropout import dropout_gen_mask
from shardwright.graph.ops.lookup import add_rows, embedding
from shardwright.graph.ops.reductions import cumsum
from shardwright.graph.place import Place
from shardwright.graph.registry import Op
from shardwright.program.instructions import Access, Call
from shardwright.runtime.cuda.launches import (
    THREADS,
    VECTOR_BYTES,
    Argument,
    Launch,
    cuda_type,
    has_vectors,
    parts,
    round_up,
)
from shardwright.runtime.cuda.templates import Context, Description, runs_of

_BUCKETS = 256
_TILINGS = ((4, 64), (4, 32), (4, 16), (2, 16), (1, 16))  # warps in a block, and rows in a tile
_DROPOUT = "Dropout{*step, seed0, seed1, threshold}"
_ADD = "[](auto a, auto b) { return a + b; }"


def _dropout(step: Access, options: Mapping[str, Any]) -> dict[str, Argument]:
    keys = {name: int(options[name]) for name in ("seed0", "seed1")}
    return {"step": step, **keys, "threshold": philox.keep_threshold(options["keep_prob"])}


def _mask(call: Call, context: Context) -> list[Launch]:
    place: Place = call.attributes["place"]
    *starts, (length, _) = place.runs if place.runs and place.runs[-1][1] == 1 else (*place.runs, (1, 1))
    runs, c = math.prod(size for size, _ in starts), Description(call, context)
    c.counts(RUNS=runs, LENGTH=length)
    c.divisors(PER_RUN=parts(length, 4))
    c.walks(start=starts)
    arguments = {"mask": call.outputs[0], "offset": int(place.offset), **_dropout(call.inputs[0], call.attributes)}
    return c.launch(f"make_mask(c, mask, offset, {_DROPOUT})", arguments, parts(runs * parts(length, 4), THREADS))


def _rows(call: Call, context: Context) -> list[Launch]:
    table, indices, rows = (*call.inputs, *call.outputs)[:3]
    (held, width), count, vector = table.shape, math.prod(indices.shape), VECTOR_BYTES // table.buffer.dtype.itemsize
    vector = vector if has_vectors(table, vector) and has_vectors(rows, vector) else 1
    buckets, c = min(held, _BUCKETS), Description(call, context)
    c.fixed(VECTOR=vector)
    c.counts(COUNT=count, HELD=held, WIDTH=width)
    c.counts(TABLE_ROW=table.strides[0], TABLE_COLUMN=table.strides[1], COLUMN=rows.strides[-1])
    c.divisors(BUCKETS=buckets, PER_ROW=width // vector)
    c.walks(index=runs_of(indices), row=runs_of(rows)[:-1])
    arguments: dict[str, Argument] = {"table": table, "indices": indices, "rows": rows}
    arguments["first"] = int(call.attributes["place"].offset)
    if call.op is embedding:
        return c.launch("look_up(c, table, indices, rows, first)", arguments, parts(count * width // vector, THREADS))
    threads = buckets * round_up(width // vector, 32) if count else 0
    return c.launch(f"combine_rows(c, table, indices, rows, first, {_ADD})", arguments, parts(threads, THREADS))


def _scan(call: Call, context: Context) -> list[Launch]:
    (x,), (out,), axis, c = call.inputs, call.outputs, call.attributes["axis"], Description(call, context)
    lines, lanes = math.prod(x.shape) // x.shape[axis], 32 if out.strides[axis] == 1 else 1
    c.fixed(LANES=lanes, REVERSE=call.attributes["reverse"])
    c.counts(LINES=lines, LENGTH=x.shape[axis], FROM_STRIDE=x.strides[axis], TO_STRIDE=out.strides[axis])
    c.walks(**{"from": runs_of(x, axis), "to": runs_of(out, axis)})
    statement = f"scan(c, x, out, ({cuda_type(wide(x.buffer.dtype))})0, {_ADD})"
    return c.launch(statement, {"x": x, "out": out}, parts(lines * lanes, THREADS))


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
            break
    return warps, rows, nbytes


def _attention(call: Call, context: Context) -> list[Launch]:
    backward = call.op is attention_grad
    options = dict(call.attributes["options"]) if backward else call.attributes
    q, k, v, mask, step, out, log_total, *grads = chain(call.op.spread(call.inputs, call.slots), call.outputs)
    heads, queries, keys, sums = q.shape[:-2], q.shape[-2], k.shape[-2], wide(q.buffer.dtype)
    warps, rows, shared_bytes = _tiling(q, v, backward, context.shared_bytes)
    common, c = {"q": q, "k": k, "v": v, "mask": step if mask is None else mask}, Description(call, context)
    c.types(T=q.buffer.dtype, Sum=sums, MaskType=common["mask"].buffer.dtype)
    c.fixed(SIZE=q.shape[-1], VALUE_SIZE=v.shape[-1], TILE=rows)
    c.fixed(CAUSAL=options["causal"], DROPS=options["keep_prob"] < 1, MASKED=mask is not None)
    c.counts(QUERIES=queries, KEYS=keys)
    c.divisors(HEADS=math.prod(heads), ALL_QUERIES=options["queries"])
    c.walks(whole_row=options["place"].runs)
    as_column = log_total._replace(shape=(*log_total.shape, 1), strides=(*log_total.strides, 1))
    further = dict(zip(("grad", "by_q", "by_k", "by_v"), grads, strict=False))
    for name, x in {**common, "out": out, "log_total": as_column, **further}.items():
        _describe_matrices(c, name, x, heads)
    numbers = {
        "offset": int(options["place"].offset),
        "scale": float(options["scale"]),
        "boost": 1 / options["keep_prob"],
    }

    def launch(method: str, owned: int, **own: Access) -> list[Launch]:
        made = f"Attention<C>{{c, q, k, v, mask, {_DROPOUT}, offset, (C::Sum)scale, (C::Sum)boost}}"
        arguments = {**common, **_dropout(step, options), **numbers, **own}
        blocks = math.prod(heads) * parts(owned, 16 * warps)
        return c.launch(f"{made}.{method}({', '.join(own)})", arguments, blocks, 32 * warps, shared_bytes)

    if not backward:
        return launch("forward", queries, out=out, log_total=log_total)
    (grad, by_q, by_k, by_v), summaries = grads, context.workspace.take((*q.shape[:-1], 3), np.dtype(sums))
    return [
        *launch("by_queries", queries, out=out, log_total=log_total, grad=grad, summaries=summaries, by_q=by_q),
        *launch("by_keys", keys, grad=grad, summaries=summaries, by_k=by_k, by_v=by_v),
    ]


KERNELS: dict[Op, Callable[[Call, Context], list[Launch]]] = {
    dropout_gen_mask: _mask,
    embedding: _rows,
    add_rows: _rows,
    cumsum: _scan,
    attention: _attention,
    attention_grad: _attention,
}

"""The launches of the ops that have CUDA kernels of their own. Each instantiates a template from `runtime/cu/`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardwright.graph import philox
from shardwright.graph.floats import wide
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.ops.dropout import dropout_gen_mask
from shardwright.graph.ops.lookup import add_rows, embedding
from shardwright.graph.ops.reductions import cumsum
from shardwright.graph.place import Place, Run
from shardwright.graph.registry import Op
from shardwright.program.instructions import Access, Call, accesses_of
from shardwright.runtime.cuda.launches import (
    THREADS,
    VECTOR_BYTES,
    Argument,
    Launch,
    Workspace,
    cuda_type,
    has_vectors,
    index_type,
    offset_of,
    parts,
    round_up,
)

_BUCKETS = 256
_TILINGS = ((4, 64), (4, 32), (4, 16), (2, 16), (1, 16))  # warps in a block, and rows in a tile
_DROPOUT = "Dropout{*step, seed0, seed1, threshold}"


class Context(NamedTuple):
    workspace: Workspace
    shared_bytes: int
    """The most that a block may have."""


def _launch(
    call: Call,
    statement: str,
    arguments: Mapping[str, Argument],
    constants: Mapping[str, int],
    members: Iterable[str],
    blocks: int,
    threads: int = THREADS,
) -> list[Launch]:
    """A kernel that runs one statement, in which C is a struct of the constants and further members."""
    if not blocks:
        return []
    parameters = ", ".join(f"{_parameter_type(argument)} {name}" for name, argument in arguments.items())
    lines = [
        "struct KERNEL_constants {",
        f"typedef {index_type(accesses_of(call))} Index;",
        *(f"static constexpr Index {name} = {int(x)};" for name, x in {**constants, "THREADS": threads}.items()),
        *members,
        "};",
        f'extern "C" __global__ void __launch_bounds__({threads}) KERNEL({parameters}) {{',
        f"typedef KERNEL_constants C;\n{statement};\n}}\n",
    ]
    return [Launch("\n".join(lines), blocks, threads, tuple(arguments.values()), constants.get("SHARED_BYTES", 0))]


def _parameter_type(argument: Argument) -> str:
    if isinstance(argument, Access):
        return f"{cuda_type(argument.buffer.dtype)} *"
    return "long long" if isinstance(argument, int) else "double"


def _walk(name: str, runs: Iterable[Run], members: str = "") -> str:
    """A struct whose function `at` gives the offset of the i-th element along some runs."""
    return f"struct {name} {{ SW_INLINE long long at(Index i) {{ return {offset_of('i', runs, 'LL')}; }} {members}}};"


def _runs(access: Access) -> list[Run]:
    return list(zip(access.shape, access.strides, strict=True))


def _dropout(step: Access, options: Mapping[str, Any]) -> dict[str, Argument]:
    keys = {name: int(options[name]) for name in ("seed0", "seed1")}
    return {"step": step, **keys, "threshold": philox.keep_threshold(options["keep_prob"])}


def _mask(call: Call, _context: Context) -> list[Launch]:
    place: Place = call.attributes["place"]
    *starts, (length, _) = place.runs if place.runs and place.runs[-1][1] == 1 else (*place.runs, (1, 1))
    runs = math.prod(size for size, _ in starts)
    arguments = {"mask": call.outputs[0], "offset": int(place.offset), **_dropout(call.inputs[0], call.attributes)}
    statement, constants = f"make_mask<C>(mask, offset, {_DROPOUT})", {"RUNS": runs, "LENGTH": length}
    return _launch(
        call, statement, arguments, constants, [_walk("Starts", starts)], parts(runs * parts(length, 4), THREADS)
    )


def _rows(call: Call, _context: Context) -> list[Launch]:
    table, indices, rows = (*call.inputs, *call.outputs)[:3]
    (held, width), count, vector = table.shape, math.prod(indices.shape), VECTOR_BYTES // table.buffer.dtype.itemsize
    vector = vector if has_vectors(table, vector) and has_vectors(rows, vector) else 1
    buckets = min(held, _BUCKETS)
    constants = {"COUNT": count, "HELD": held, "WIDTH": width, "VECTOR": vector, "BUCKETS": buckets}
    constants |= {"TABLE_ROW": table.strides[0], "TABLE_COLUMN": table.strides[1], "COLUMN": rows.strides[-1]}
    members = [_walk("Indices", _runs(indices)), _walk("Rows", _runs(rows)[:-1])]
    arguments: dict[str, Argument] = {"table": table, "indices": indices, "rows": rows}
    arguments["first"] = int(call.attributes["place"].offset)
    name, threads = "look_up", count * width // vector
    if call.op is add_rows:
        name, threads = "add_rows", buckets * round_up(width // vector, 32) if count else 0
    return _launch(
        call, f"{name}<C>(table, indices, rows, first)", arguments, constants, members, parts(threads, THREADS)
    )


def _scan(call: Call, _context: Context) -> list[Launch]:
    (x,), (out,), axis = call.inputs, call.outputs, call.attributes["axis"]
    lines, lanes = math.prod(x.shape) // x.shape[axis], 32 if out.strides[axis] == 1 else 1
    constants = {"LINES": lines, "LANES": lanes, "LENGTH": x.shape[axis], "REVERSE": call.attributes["reverse"]}
    constants |= {"FROM_STRIDE": x.strides[axis], "TO_STRIDE": out.strides[axis]}
    members = [_walk(name, _runs(y)[:axis] + _runs(y)[axis + 1 :]) for name, y in (("From", x), ("To", out))]
    return _launch(call, "scan<C>(x, out)", {"x": x, "out": out}, constants, members, parts(lines * lanes, THREADS))


def _matrices(name: str, access: Access, heads: Sequence[int]) -> str:
    """Where each head's matrix starts and how it lies, once broadcast."""
    own = (stride if size > 1 else 0 for size, stride in _runs(access))
    *by_head, row, column = (*[0] * (len(heads) + 2 - len(access.shape)), *own)
    aligned = bool(access.shape) and has_vectors(access, VECTOR_BYTES // access.buffer.dtype.itemsize)
    members = f"static constexpr Index ROW = {row}, COLUMN = {column}, ALIGNED = {int(aligned)}; "
    return _walk(name, zip(heads, by_head, strict=True), members)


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
    constants = {"HEADS": math.prod(heads), "QUERIES": queries, "KEYS": keys, "ALL_QUERIES": max(options["queries"], 1)}
    constants |= {"SIZE": q.shape[-1], "VALUE_SIZE": v.shape[-1], "TILE": rows, "SHARED_BYTES": shared_bytes}
    constants |= {"CAUSAL": options["causal"], "DROPS": options["keep_prob"] < 1, "MASKED": mask is not None}
    common = {"q": q, "k": k, "v": v, "mask": step if mask is None else mask}
    as_column = log_total._replace(shape=(*log_total.shape, 1), strides=(*log_total.strides, 1))
    tensors = zip(
        ("Q", "K", "V", "Mask", "Out", "LogTotal", "Grad", "ByQ", "ByK", "ByV"),
        (*common.values(), out, as_column, *grads),
        strict=False,
    )
    types = {"T": q.buffer.dtype, "Sum": sums, "MaskType": common["mask"].buffer.dtype}
    members = [f"typedef {cuda_type(dtype)} {name};" for name, dtype in types.items()]
    members += [_walk("Rows", options["place"].runs), *(_matrices(name, x, heads) for name, x in tensors)]
    numbers = {
        "offset": int(options["place"].offset),
        "scale": float(options["scale"]),
        "boost": 1 / options["keep_prob"],
    }

    def launch(method: str, owned: int, **own: Access) -> list[Launch]:
        made = f"Attention<C>{{q, k, v, mask, {_DROPOUT}, offset, (C::Sum)scale, (C::Sum)boost}}"
        arguments = {**common, **_dropout(step, options), **numbers, **own}
        blocks = math.prod(heads) * parts(owned, 16 * warps)
        return _launch(call, f"{made}.{method}({', '.join(own)})", arguments, constants, members, blocks, 32 * warps)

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

"""The launches of the experts' matmuls: one that sorts the tokens by expert, and one that multiplies."""

import math
from collections.abc import Sequence

import numpy as np

from shardwright.graph.floats import full_type
from shardwright.graph.place import Place, Run, merge_runs
from shardwright.program.instructions import Access, KernelCall, accesses_of
from shardwright.runtime.cuda.launches import VECTOR_BYTES, Argument, CudaLaunch, has_vectors, parts, round_up
from shardwright.runtime.cuda.templates import Description, KernelContext, runs_of

_THREADS, _BAND = 128, 8
_SMALL_EDGE, _LARGE_EDGE = 64, 128
_MADE = "Experts<C>{c, starts, left, right}"


def _by_token(runs: Sequence[Run], leading: Sequence[int]) -> list[Run]:
    """Some leading dimensions, broadcast to the tokens'."""
    strides = [*[0] * (len(leading) - len(runs)), *(stride if size > 1 else 0 for size, stride in runs)]
    return list(zip(leading, strides, strict=True))


def _route(
    call: KernelCall, context: KernelContext, experts: int, leading: Sequence[int], left: Access, right: Access
) -> tuple[list[CudaLaunch], dict[str, Access]]:
    """The sort, and its results, which say where the tokens' rows are in two arrays."""
    indices, tokens, c = call.inputs[2], math.prod(leading), Description(accesses_of(call), context.general)
    place: Place = call.attributes["place"]
    c.counts(TOKENS=tokens, EXPERTS=experts)
    c.walks(index=_by_token(runs_of(indices), leading), expert=merge_runs(place.runs))
    c.walks(left=_by_token(runs_of(left)[:-1], leading), right=_by_token(runs_of(right)[:-1], leading))
    sizes = {"starts": experts + 2, "left": tokens, "right": tokens}
    routes = {name: context.workspace.take([size], np.dtype(np.int64)) for name, size in sizes.items()}
    span = 1 + sum((size - 1) * stride for size, stride in place.runs) if experts else 0
    arguments: dict[str, Argument] = {"indices": indices, "first": int(place.offset), "span": int(span), **routes}
    statement = "Router<C>{c, indices, first, span}.sort(starts, left, right)"
    return c.launch(statement, arguments, experts + 1), routes


def _tiling(itemsize: int, narrowest: int, most_bytes: int) -> tuple[int, int, int]:
    """A square's edge, a step's depth, and the shared bytes. Neither changes the order of a sum."""
    edge = _LARGE_EDGE if itemsize < 8 and narrowest > _SMALL_EDGE else _SMALL_EDGE
    depth = min(edge // 2, 128 // itemsize)
    while (nbytes := edge * (4 * (depth * itemsize + VECTOR_BYTES) + 16)) > most_bytes:
        depth //= 2
    return edge, depth, nbytes


def _describe(
    call: KernelCall, context: KernelContext, right: Access, stack: Access, rows: int
) -> tuple[Description, int, int]:
    """For a result of so many rows; and the squares' edge and the shared bytes."""
    left, (out,), dtype = call.inputs[0], call.outputs, right.buffer.dtype
    edge, depth, nbytes = _tiling(dtype.itemsize, min(rows, out.shape[-1]), context.shared_bytes)
    c, vector = Description(accesses_of(call), context.general), VECTOR_BYTES // dtype.itemsize
    c.types(T=dtype, Sum=full_type(dtype))
    c.fixed(EDGE=edge, DEPTH=depth, BAND=_BAND, OUT_ALIGNED=has_vectors(out, 2))
    c.fixed(LEFT_ALIGNED=has_vectors(left, vector), RIGHT_ALIGNED=has_vectors(right, vector))
    c.counts(LEFT_COLUMN=left.strides[-1], RIGHT_COLUMN=right.strides[-1], OUT_COLUMN=out.strides[-1])
    c.counts(EXPERTS=stack.shape[0], STACK_MATRIX=stack.strides[0], STACK_ROW=stack.strides[1])
    c.divisors(SQUARES_ALONG=parts(out.shape[-1], edge))
    return c, edge, nbytes


def linear_launches(call: KernelCall, context: KernelContext) -> list[CudaLaunch]:
    """The weights are read along whichever dimension is dense: the gradient passes them transposed."""
    (x, weight, _), (out,) = call.inputs, call.outputs
    (experts, outputs, inputs), (matrix, row, column) = weight.shape, weight.strides
    tokens, transposed = math.prod(out.shape[:-1]), row == 1 != column
    if transposed:
        weight = weight._replace(shape=(experts, inputs, outputs), strides=(matrix, column, row))
    sort, routes = _route(call, context, experts, out.shape[:-1], x, out)
    c, edge, nbytes = _describe(call, context, weight, weight, tokens)
    c.fixed(TRANSPOSED=transposed, ADDS=False)
    c.counts(OUTPUTS=outputs, INPUTS=inputs)
    blocks = round_up(tokens // edge + experts + 1, _BAND) * parts(outputs, edge)
    arguments = {**routes, "x": x, "weight": weight, "out": out}
    return sort + c.launch(f"{_MADE}.linear(x, weight, out)", arguments, blocks, _THREADS, nbytes)


def outer_launches(call: KernelCall, context: KernelContext) -> list[CudaLaunch]:
    (grad, x, _, *total), (out,) = call.inputs, call.outputs
    experts, outputs, inputs = out.shape
    sort, routes = _route(call, context, experts, grad.shape[:-1], grad, x)
    c, edge, nbytes = _describe(call, context, x, out, outputs)
    c.counts(OUTPUTS=outputs, INPUTS=inputs)
    c.fixed(ADDS=bool(total))
    c.divisors(SQUARES_DOWN=parts(outputs, edge))
    blocks = round_up(experts * parts(outputs, edge), _BAND) * parts(inputs, edge)
    arguments = {**routes, "grad": grad, "x": x, "out": out}
    return sort + c.launch(f"{_MADE}.outer(grad, x, out)", arguments, blocks, _THREADS, nbytes)

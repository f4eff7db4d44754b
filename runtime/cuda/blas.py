"""Matmuls, by cuBLAS. Half-precision operands are accumulated in float32, and float32 ones are not rounded to TF32."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_int, c_int64, c_longlong, c_size_t, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwright.graph.floats import full_type
from shardwright.graph.ir import OPS, Origin
from shardwright.program.instructions import Access, Action, KernelCall, Loop, Statement
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cuda import library

WORKSPACE_BYTES = 32 << 20  # what the manual advises for Hopper; a captured graph must not allocate its own

CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_GEMM_DEFAULT": -1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": 16,
    "CUDA_R_32F": 0,
    "CUDA_R_64F": 1,
    "CUDA_R_16F": 2,
    "CUDA_R_16BF": 14,
}
_SUFFIXES = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}


def _gemm_parameters(size: type, batched: bool) -> list[type]:
    matrix = [c_void_p, c_int, size, *[c_longlong] * batched]
    start = [c_void_p, c_int, c_int, size, size, size]
    return [*start, c_void_p, *matrix, *matrix, c_void_p, *matrix, *[size] * batched, c_int, c_int]


PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasGetVersion_v2": [c_void_p, POINTER(c_int)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasGemmEx": _gemm_parameters(c_int, False),
    "cublasGemmEx_64": _gemm_parameters(c_int64, False),
    "cublasGemmStridedBatchedEx": _gemm_parameters(c_int, True),
    "cublasGemmStridedBatchedEx_64": _gemm_parameters(c_int64, True),
}


class Gemm(NamedTuple):
    """out = a b, each with three dimensions. The columns of `out` are dense, as cuBLAS wants them."""

    a: Access
    b: Access
    out: Access
    adds: bool = False
    """To what `out` holds."""


def type_of(dtype: np.dtype) -> int:
    return CONSTANTS[f"CUDA_R_{_SUFFIXES[dtype.name]}"]


def as_loop(product: Gemm) -> Loop:
    """The same product without the library, and far slower."""
    (a, b, out), sums = product[:3], full_type(product.a.buffer.dtype)
    sizes, (batch, row, term), (other_batch, other_term, column) = (*out.shape, a.shape[2]), a.strides, b.strides
    strides = ((batch, row, 0, term), (other_batch, 0, column, other_term), (*out.strides, 0))
    body = [
        *(Statement(Action.LOAD, a.buffer.dtype, False, access=i) for i in range(2)),
        Statement(Action.APPLY, sums, False, OPS["mul"], (0, 1)),
        Statement(Action.REDUCE, sums, True, OPS["reduce_sum"], (2,)),
    ]
    if product.adds:
        body.append(Statement(Action.LOAD, out.buffer.dtype, True, access=2))
        body.append(Statement(Action.APPLY, sums, True, OPS["add"], (3, 4)))
    body.append(Statement(Action.STORE, out.buffer.dtype, True, None, (len(body) - 1,), 2))
    accesses = tuple(x._replace(shape=sizes, strides=own) for x, own in zip((a, b, out), strides, strict=True))
    return Loop(sizes, 3, accesses, tuple(body), Origin())


def is_by_columns(x: Access) -> bool:
    return x.shape[-2] == 1 or x.strides[-2] == 1


def transposed(x: Access) -> Access:
    return x._replace(shape=(*x.shape[:-2], *x.shape[:-3:-1]), strides=(*x.strides[:-2], *x.strides[:-3:-1]))


def gemms(call: KernelCall) -> Iterator[Gemm]:
    """A call takes one batch stride. So batch dimensions are merged, and any but the largest are gone through here."""
    a, b, out = *call.inputs[:2], *call.outputs
    matrices = (a, b, out) if is_by_columns(out) else (transposed(b), transposed(a), transposed(out))
    dims: list[tuple[int, np.ndarray]] = [(1, np.zeros(3, np.int64))]
    for axis in range(-len(out.shape), -2):
        size = out.shape[axis]
        if size > 1:
            strides = np.array([_batch_stride(x, axis) for x in matrices])
            merges = (dims[-1][1] == size * strides).all()
            dims.append((size * dims.pop()[0] if merges else size, strides))
    *others, (count, strides) = sorted(dims, key=lambda dim: dim[0])
    for index in np.ndindex(*(size for size, _ in others)):
        starts = sum((i * steps for i, (_, steps) in zip(index, others, strict=True)), np.zeros(3, np.int64))
        a, b, out = (
            Access(x.buffer, x.offset + int(start), (count, *x.shape[-2:]), (int(stride), *x.strides[-2:]))
            for x, start, stride in zip(matrices, starts, strides, strict=True)
        )
        yield Gemm(a, b, out, adds=len(call.inputs) > 2)


def _batch_stride(x: Access, axis: int) -> int:
    return x.strides[axis] if -axis <= len(x.shape) and x.shape[axis] > 1 else 0


def leading(x: Access) -> int:
    _, rows, columns = x.shape
    if not is_by_columns(x):
        return x.strides[1]
    return x.strides[2] if columns > 1 else rows


class Blas:
    """A handle on one stream."""

    def __init__(self, stream: int, allocate: Callable[[int], int]) -> None:
        self._library, self._handle, version = library.cublas(), c_void_p(), c_int()
        for name, parameters in PROTOTYPES.items():
            getattr(self._library, name).argtypes = parameters
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._call("cublasGetVersion_v2", self._handle, ctypes.byref(version))
        self._call("cublasSetStream_v2", self._handle, stream)  # this resets the workspace, so it comes first
        self._call("cublasSetWorkspace_v2", self._handle, allocate(WORKSPACE_BYTES), WORKSPACE_BYTES)
        self._call("cublasSetMathMode", self._handle, CONSTANTS["CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"])
        self.version = version.value
        self._zero_and_one = {np.dtype(dtype): np.array([0, 1], dtype) for dtype in (np.float32, np.float64)}

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    def bind(self, product: Gemm, address: Callable[[Access], int]) -> Task:
        (count, m, k), n, sums = product.a.shape, product.b.shape[2], full_type(product.a.buffer.dtype)
        batched, numbers = count > 1, self._zero_and_one[sums]
        a, b, out = ((address(x), type_of(x.buffer.dtype), leading(x), *x.strides[:batched]) for x in product[:3])
        turns = (CONSTANTS["CUBLAS_OP_N" if is_by_columns(x) else "CUBLAS_OP_T"] for x in product[:2])
        how = (CONSTANTS[f"CUBLAS_COMPUTE_{_SUFFIXES[sums.name]}"], CONSTANTS["CUBLAS_GEMM_DEFAULT"])
        is_huge = max(count, m, n, k, *map(leading, product[:3])) >= 1 << 31
        name = f"cublasGemm{'StridedBatched' * batched}Ex{'_64' * is_huge}"
        beta, one = numbers[int(product.adds) :].ctypes.data, numbers[1:].ctypes.data
        return partial(
            self._call, name, self._handle, *turns, m, n, k, one, *a, *b, beta, *out, *[count] * batched, *how
        )

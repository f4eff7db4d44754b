"""cuBLAS, as C functions with the prototypes of its header and the meaning that its manual gives them."""

import ctypes
import traceback

import ml_dtypes
import numpy as np

from shardwright.graph.floats import as_dtype
from support.emulator.signatures import cublas_prototype, header_constant

_INVALID_VALUE = 7
_TYPES = {"CUDA_R_16F": np.float16, "CUDA_R_16BF": "bfloat16", "CUDA_R_32F": np.float32, "CUDA_R_64F": np.float64}
_TYPES["CUDA_R_8F_E4M3"] = ml_dtypes.float8_e4m3fn
# The manual's table for cublasGemmEx: the compute type, that of A and B, and that of C.
_SUPPORTED = [("32F", narrow, result) for narrow in ("16F", "16BF") for result in (narrow, "32F")]
_SUPPORTED += [("32F", "32F", "32F"), ("64F", "64F", "64F")]


class CLibrary:
    """Its methods `_Name` are called as the C functions `cublasName`."""

    def __init__(self, runtime):
        self._runtime, self._stream, self._has_workspace = runtime, None, False
        self.error, self.products = 0, 0
        """A planted fault, which is added to each product's last element; and how many products there were."""

    def __getattr__(self, name):
        prototype = cublas_prototype(name)
        method = getattr(type(self), "_gemm" if "Gemm" in name else f"_{name.removeprefix('cublas')}")

        def function(*arguments):
            try:
                return method(self, **dict(zip(prototype, arguments, strict=True))) or 0
            except Exception:
                traceback.print_exc()
                return _INVALID_VALUE

        setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *prototype.values())(function))
        return getattr(self, name)

    def _matrices(self, address, kind, leading, stride, count, rows, columns, operation=0):
        dtype = as_dtype(next(dtype for name, dtype in _TYPES.items() if header_constant(name) == kind))
        transposed = {header_constant("CUBLAS_OP_N"): False, header_constant("CUBLAS_OP_T"): True}[operation]
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert leading >= max(1, rows) and address % dtype.itemsize == 0
        memory = self._runtime.on_device(
            address, ((count - 1) * stride + (columns - 1) * leading + rows) * dtype.itemsize
        )
        stored = np.ndarray((count, rows, columns), dtype, memory, 0, np.array([stride, 1, leading]) * dtype.itemsize)
        return stored.mT if transposed else stored


class EmulatedCublas(CLibrary):
    def _Create_v2(self, handle):
        ctypes.c_void_p.from_address(handle).value = id(self)

    def _GetVersion_v2(self, handle, version):
        ctypes.c_int.from_address(version).value = 130000

    def _SetStream_v2(self, handle, streamId):
        self._stream, self._has_workspace = streamId, False

    def _SetWorkspace_v2(self, handle, workspace, workspaceSizeInBytes):
        self._has_workspace = self._runtime.on_device(workspace, workspaceSizeInBytes).size and workspace % 256 == 0

    def _SetMathMode(self, handle, mode):
        assert mode == header_constant("CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION")

    def _gemm(self, handle, m, n, k, alpha, beta, computeType, algo, batchCount=1, **x):
        assert handle == id(self) and self._has_workspace and algo == header_constant("CUBLAS_GEMM_DEFAULT")
        assert x["Atype"] == x["Btype"] and (computeType, x["Atype"], x["Ctype"]) in [
            (header_constant(f"CUBLAS_COMPUTE_{sums}"), header_constant(f"CUDA_R_{a}"), header_constant(f"CUDA_R_{c}"))
            for sums, a, c in _SUPPORTED
        ]
        a, b, c = (
            self._matrices(
                x[name], x[f"{name}type"], x[f"ld{name.lower()}"], x.get(f"stride{name}", 0), batchCount, *rest
            )
            for name, *rest in (("A", m, k, x["transa"]), ("B", k, n, x["transb"]), ("C", m, n))
        )
        scalar = ctypes.c_double if computeType == header_constant("CUBLAS_COMPUTE_64F") else ctypes.c_float
        adds = scalar.from_address(beta).value
        assert scalar.from_address(alpha).value == 1 and adds in (0, 1)

        def multiply():
            with np.errstate(all="ignore"):
                c[...] = a.astype(scalar) @ b.astype(scalar) + (c if adds else 0)
                c[-1, -1, -1] += self.error

        self.products += 1
        self._runtime.enqueue(self._stream, multiply)

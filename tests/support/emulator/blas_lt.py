"""cuBLASLt, with the prototypes, constants and attribute sizes of its header."""

import ctypes

import numpy as np

from support.emulator.blas import CLibrary
from support.emulator.signatures import header_constant

_NOT_SUPPORTED = 15
_WORKSPACES = (0, 4096)  # of its two algorithms
_SIZES = {"POINTER": 8, "AUX_LD": 8, "OFFSET": 8, "WORKSPACE_BYTES": 8, "FAST_ACCUM": 1}  # others have 4 bytes
_DESC = ("TRANSA", "TRANSB", "EPILOGUE", "BIAS_POINTER", "EPILOGUE_AUX_POINTER", "EPILOGUE_AUX_LD", "FAST_ACCUM")
_NAMES = {
    "MATRIX_LAYOUT": ("BATCH_COUNT", "STRIDED_BATCH_OFFSET"),
    "MATMUL_DESC": (*_DESC, *(f"{side}_SCALE_{what}" for side in "AB" for what in ("POINTER", "MODE"))),
    "MATMUL_PREF": ("MAX_WORKSPACE_BYTES", "REDUCTION_SCHEME_MASK", *(f"MIN_ALIGNMENT_{x}_BYTES" for x in "ABCD")),
}


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


class EmulatedCublasLt(CLibrary):
    def __init__(self, runtime):
        super().__init__(runtime)
        self._things, self._preferences, self.scales_rows, self.seen = [None], {}, True, set()

    def _new(self, address, **attributes):
        ctypes.c_void_p.from_address(address).value = len(self._things)
        self._things.append(attributes)

    def _set(self, prefix, thing, attribute, address, size):
        name = next(x for x in _NAMES[prefix] if header_constant(f"CUBLASLT_{prefix}_{x}") == attribute)
        assert size == next((n for ending, n in _SIZES.items() if name.endswith(ending)), 4), name
        self._things[thing][name] = int.from_bytes(ctypes.string_at(address, size), "little")

    def _LtCreate(self, lightHandle):
        self._new(lightHandle)

    def _LtMatrixLayoutCreate(self, matLayout, **layout):
        self._new(matLayout, **layout)

    def _LtMatmulDescCreate(self, matmulDesc, computeType, scaleType):
        assert (computeType, scaleType) == tuple(map(header_constant, ("CUBLAS_COMPUTE_32F", "CUDA_R_32F")))
        self._new(matmulDesc)

    def _LtMatmulPreferenceCreate(self, pref):
        self._new(pref)

    def _LtMatrixLayoutSetAttribute(self, **given):
        self._set("MATRIX_LAYOUT", *given.values())

    def _LtMatmulDescSetAttribute(self, **given):
        self._set("MATMUL_DESC", *given.values())

    def _LtMatmulPreferenceSetAttribute(self, **given):
        self._set("MATMUL_PREF", *given.values())

    def _LtMatmulAlgoGetHeuristic(self, operationDesc, Adesc, preference, heuristicResultsArray, returnAlgoCount, **_):
        operation, a = self._things[operationDesc], self._things[Adesc]
        if a["type"] == header_constant("CUDA_R_8F_E4M3"):
            is_turned = (operation["TRANSA"], operation["TRANSB"]) == (1, 0)
            if not is_turned or a["ld"] % 16 or (operation.get("A_SCALE_MODE") and not self.scales_rows):
                return _NOT_SUPPORTED
        self._preferences[operationDesc] = self._things[preference]
        for number, nbytes in enumerate(_WORKSPACES):
            (ctypes.c_uint64 * 12).from_address(heuristicResultsArray + 96 * number)[:] = [number] * 8 + [
                nbytes,
                0,
                0,
                0,
            ]
        ctypes.c_int.from_address(returnAlgoCount).value = len(_WORKSPACES)
        return 0

    def _LtMatmul(self, computeDesc, alpha, beta, algo, workspace, workspaceSizeInBytes, stream, **given):
        operation, things = dict(self._things[computeDesc]), self._things
        assert workspaceSizeInBytes >= _WORKSPACES[ctypes.c_uint64.from_address(algo).value] and workspace % 256 == 0
        self._runtime.on_device(workspace, workspaceSizeInBytes)

        def matrices(name, turned=0):
            own, address = things[given[f"{name}desc"]], given[name]
            assert address % self._preferences[computeDesc][f"MIN_ALIGNMENT_{name}_BYTES"] == 0
            batch = (own["STRIDED_BATCH_OFFSET"], own["BATCH_COUNT"])
            found = self._matrices(address, own["type"], own["ld"], *batch, own["rows"], own["cols"])
            return found.mT if turned else found

        def vector(name, kind, length):
            return self._matrices(operation[name], kind, length, 0, 1, length, 1) if name in operation else np.ones(())

        a, b, c, d = matrices("A", operation["TRANSA"]), matrices("B", operation["TRANSB"]), *map(matrices, "CD")
        (_, rows, columns), kind, epilogue = d.shape, things[given["Ddesc"]]["type"], operation.get("EPILOGUE", 1)
        by_rows = operation.get("A_SCALE_MODE") == header_constant("CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F")
        of_a, of_b = (
            vector(f"{side}_SCALE_POINTER", header_constant("CUDA_R_32F"), length if by_rows else 1)
            for side, length in zip("AB", (rows, columns), strict=True)
        )
        has = {
            x: epilogue & (y := header_constant(f"CUBLASLT_EPILOGUE_{x}")) == y for x in ("BIAS", "GELU", "GELU_AUX")
        }
        bias, adds = vector("BIAS_POINTER", kind, rows), ctypes.c_float.from_address(beta).value
        if has["GELU_AUX"]:
            assert operation["EPILOGUE_AUX_LD"] % 8 == 0
            saved = self._matrices(operation["EPILOGUE_AUX_POINTER"], kind, operation["EPILOGUE_AUX_LD"], 0, *d.shape)
        assert ctypes.c_float.from_address(alpha).value == 1 and adds in (0, 1)
        self.seen |= {name for name in has if has[name]} | ({f"float8 {by_rows}"} if a.itemsize == 1 else set())

        def multiply():
            with np.errstate(all="ignore"):
                sums = (a.astype("f") * of_a) @ (b.astype("f") * of_b.ravel()) + (c if adds else 0)
                sums = sums + bias.astype("f") * has["BIAS"]
                if has["GELU_AUX"]:
                    saved[...] = sums
                d[...] = _gelu(sums) if has["GELU"] else sums
                d[-1, -1, -1] += self.error

        self.products += 1
        self._runtime.enqueue(stream, multiply)

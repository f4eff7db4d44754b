"""Choose the instructions that multiply bfloat16 on this processor, by trying them.

Its flags are not enough: on Sapphire Rapids, AVX512-BF16 has half the rate of float32.
"""

import ctypes
import hashlib
import timeit
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import msgspec
import numpy as np

from shardwright.common.errors import warn
from shardwright.graph.floats import as_dtype
from shardwright.graph.ops.experts import routed_linear, routed_outer
from shardwright.program.instructions import Instruction, KernelCall
from shardwright.runtime.cache import CachedFiles, cache_lock, processor
from shardwright.runtime.cpu.arena import aligned_zeros
from shardwright.runtime.cpu.compiler import Compiler, CompilerError, c_source
from shardwright.runtime.cpu.launches import HalfMethod, Launch
from shardwright.runtime.cpu.matmuls import MATMULS, SCRATCH_BYTES, Matrices, matmul_launches

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux lets a process use AMX only after it has asked
_LEAST_GAIN = 1.1  # so that noise does not decide, and a later measurement chooses the same
_PRODUCTS = (*MATMULS, routed_linear, routed_outer)
_VERDICTS = CachedFiles("bfloat16", 16)


def offered() -> list[HalfMethod]:
    flags = processor().split()
    has_amx = "amx_bf16" in flags and ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0
    return [HalfMethod.DOTS] * ("avx512_bf16" in flags) + [HalfMethod.AMX] * has_amx


def _product(compiler: Compiler, method: HalfMethod, a: np.ndarray, b: np.ndarray) -> tuple[Launch, np.ndarray]:
    out, scratch = np.zeros((len(a), b.shape[1]), np.float32), [aligned_zeros(SCRATCH_BYTES)]
    return matmul_launches(compiler, Matrices(a), Matrices(b), out, False, scratch, method)[0], out


def _small_numbers(*shape: int) -> np.ndarray:
    """Sums of their products are exact."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(as_dtype("bfloat16"))


def _is_right(compiler: Compiler, method: HalfMethod) -> bool:
    a, b = _small_numbers(37, 801), _small_numbers(801, 75)
    launch, out = _product(compiler, method, a, b)
    launch()
    return np.array_equal(out, a.astype(np.float32) @ b.astype(np.float32))


def _seconds(compiler: Compiler, method: HalfMethod) -> float:
    launch, _ = _product(compiler, method, _small_numbers(512, 768), _small_numbers(768, 768))
    return min(timeit.repeat(launch, number=1, repeat=8))


def _measure(compiler: Compiler, methods: Sequence[HalfMethod]) -> tuple[HalfMethod, float]:
    gains = {}
    for method in methods:
        with suppress(CompilerError):  # an old assembler lacks the instructions
            if _is_right(compiler, method):
                gains[method] = _seconds(compiler, HalfMethod.WIDENED) / _seconds(compiler, method)
            else:
                warn(f"a trial of bfloat16 matmuls by {method.name} gave wrong results, so steps do without it.")
    faster = [(method, gain) for method, gain in gains.items() if gain >= _LEAST_GAIN]
    return max(faster, key=lambda x: x[1], default=(HalfMethod.WIDENED, 1.0))


@cache
def fastest(compiler: Compiler) -> tuple[HalfMethod, float]:
    """With how many times as fast it is as multiplying in float32."""
    if not (methods := offered()):
        return HalfMethod.WIDENED, 1.0
    key = hashlib.sha256(compiler.identity + bytes(methods) + c_source("matmul.c").encode()).hexdigest()[:16]
    with cache_lock("bfloat16"):
        if (kept := _VERDICTS.read(key)) is None:
            _VERDICTS.write(key, kept := msgspec.json.encode(_measure(compiler, methods)))
    return msgspec.json.decode(kept, type=tuple[HalfMethod, float])


def method_for(compiler: Compiler, instructions: Sequence[Instruction]) -> HalfMethod | None:
    """None if they multiply no bfloat16."""
    operands = (x.inputs[0] for x in instructions if isinstance(x, KernelCall) and x.op in _PRODUCTS)
    return fastest(compiler)[0] if any(x.buffer.dtype.name == "bfloat16" for x in operands) else None

"""The safetensors layout. The library wants all of a file's tensors in memory at once, so we write them ourselves."""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class Spec(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def lay_out(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """A file's header, and its tensors' offsets in order. Wide types come first, so that all are aligned."""
    entries, starts, end = {}, {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):
        spec = specs[name]
        starts[name], end = end, end + spec.nbytes
        entries[name] = {"dtype": CODES[spec.dtype.name], "shape": spec.shape, "data_offsets": (starts[name], end)}
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}


def bytes_of(array: np.ndarray) -> memoryview:
    """A view, if the array is dense."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

"""The floating-point types.

A model's graph is in float32 or float64. The two *narrow* types appear only in partitioned graphs, as the form in
which tensors are stored and enter products. Arithmetic on them is done in float32, and then rounded.
"""

import ml_dtypes
import numpy as np

FLOAT32, FLOAT16, BFLOAT16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
NARROW = frozenset((BFLOAT16, FLOAT16))


def kind_of(dtype: np.dtype) -> str:
    """NumPy's letter for the kind, which NumPy itself does not know for bfloat16."""
    return "f" if dtype in NARROW else dtype.kind


def wide(dtype: np.dtype) -> np.dtype:
    """The type in which arithmetic on this one is done."""
    return FLOAT32 if dtype in NARROW else dtype


def widen(array: np.ndarray) -> np.ndarray:
    return array.astype(FLOAT32) if array.dtype in NARROW else array

"""Parameters, and initial values that can be made slice by slice."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwright.graph import philox
from shardwright.graph.errors import ShardwrightError
from shardwright.graph.floats import as_dtype, is_narrow, wide
from shardwright.graph.ir import Array, Value, checked_dtype
from shardwright.graph.place import Box, Place, box_shape, box_slices

Initialiser = Callable[[Array, philox.Key], Array]
"""From elements' row-major indices and a key to their initial values."""

_PIECE = 1 << 18  # elements initialised at once


def _unit_interval(indices: Array, key: philox.Key) -> Array:
    return (philox.random_words(indices, key, 0) + 0.5) / 2**32


def normal(std: float = 1.0, mean: float = 0.0) -> Initialiser:
    """Normally distributed values."""

    def initialise(indices: Array, key: philox.Key) -> Array:
        from scipy.special import ndtri

        return mean + std * ndtri(_unit_interval(indices, key))

    return initialise


def uniform(low: float, high: float) -> Initialiser:
    """Values spread evenly between two bounds."""
    return lambda indices, key: low + (high - low) * _unit_interval(indices, key)


def constant(value: float) -> Initialiser:
    """One value throughout."""
    return lambda indices, _key: np.full(indices.shape, value)


class Parameter(Value):
    """A weight: `Parameter(array)`, or `Parameter(shape, init=sw.nn.normal(0.02))`.

    With `init`, no memory is taken until a job starts, and then each rank makes its own slice. The
    values depend on the job's seed and the parameter's name, never on the layout.
    """

    __slots__ = ("__weakref__", "data", "given_dtype", "grad", "init", "name", "requires_grad")
    is_eager = True

    def __init__(
        self, data: Any, init: Initialiser | None = None, *, requires_grad: bool = True, dtype: Any = None
    ) -> None:
        self.init, self.requires_grad, self.name = init, requires_grad, ""
        self.data: Array | None = None
        self.grad: Any = None
        """The sum of what `Tensor.backward` has found."""
        try:
            dtype = as_dtype(dtype or getattr(data, "dtype", np.float32))
        except TypeError:
            dtype = checked_dtype(dtype)
        if init is None:
            self.data = np.asarray(data, dtype)
            shape = self.data.shape
        else:
            shape = (data,) if isinstance(data, int) else tuple(data)
            if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
                raise ShardwrightError(f"{data!r} is not a shape. With init=, pass whole numbers from 0 up.")
        self.given_dtype = dtype if is_narrow(dtype) else checked_dtype(dtype)
        """A narrow parameter is float32 in the graph, and makes its type the default one to compute in."""
        super().__init__(tuple(map(int, shape)), wide(self.given_dtype))

    def numpy(self) -> Array:
        return self.whole()

    def __deepcopy__(self, _memo: Any) -> "Parameter":
        twin = copy.copy(self)
        twin.data = None if self.data is None else self.data.copy()
        return twin

    def without_values(self) -> "Parameter":
        twin = copy.copy(self)
        twin.data, twin.grad, twin.init = None, None, constant(0)
        return twin

    def read(self, sizes: Sequence[int], box: Box, out: Array, key: philox.Key) -> None:
        """Write into `out` a box of the parameter, seen as having the shape `sizes`."""
        if self.data is not None:
            out[...] = self.data.reshape(sizes)[box_slices(box)]
        elif out.size > _PIECE:
            axis = next(axis for axis, size in enumerate(out.shape) if size > 1)
            (start, stop), half = box[axis], out.shape[axis] // 2
            bounds = ((start, start + half), (start + half, stop))
            for bound, part in zip(bounds, np.split(out, [half], axis), strict=True):
                self.read(sizes, (*box[:axis], bound, *box[axis + 1 :]), part, key)
        elif out.size:
            assert self.init is not None
            out[...] = self.init(Place.of_box(sizes, box).indices(), key).reshape(box_shape(box))

    def whole(self, seed: int = 0) -> Array:
        """All of the values, as a job with this seed would start from."""
        out = np.empty(self.shape, self.dtype)
        self.read(self.shape, tuple((0, size) for size in self.shape), out, initial_key(seed, self.name))
        return out


def initial_key(seed: int, name: str) -> philox.Key:
    return philox.make_key(seed, name, -1)

"""Users' arrays and batches, as NumPy."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwright.graph.errors import ShardwrightError
from shardwright.graph.floats import as_dtype, is_narrow, widen
from shardwright.graph.ir import DTYPES


def is_torch(thing: Any, kind: str) -> bool:
    """Whether something is an instance of a torch class, such as "nn.Module", without importing torch."""
    found: Any = sys.modules.get("torch")
    for name in kind.split("."):
        found = getattr(found, name, None)
    return found is not None and isinstance(thing, found)


def as_array(thing: Any, what: str, keep_narrow: bool = False) -> np.ndarray:
    """A NumPy, CuPy or torch array on the host, copied only if need be. Half precision is widened, unless kept."""
    if is_torch(thing, "Tensor"):
        if thing.is_meta:
            raise ShardwrightError(f"{what} is on the meta device and has no values. Pass a real tensor.")
        thing = thing.detach().cpu()
        if str(thing.dtype) == "torch.bfloat16":
            thing = thing.view(sys.modules["torch"].int16).numpy().view(as_dtype("bfloat16"))
        else:
            thing = (thing.float() if thing.is_floating_point() and thing.element_size() < 2 else thing).numpy()
    elif hasattr(thing, "__cuda_array_interface__"):
        thing = thing.get()
    elif not isinstance(thing, np.ndarray | np.generic):
        raise ShardwrightError(
            f"{what} is of type {type(thing).__name__}, not an array. Pass a NumPy, CuPy or torch array."
        )
    if keep_narrow and is_narrow(thing.dtype):
        return np.asarray(thing)
    array = widen(np.asarray(thing))
    if array.dtype.kind == "u" and array.dtype.itemsize > 1:
        array = array.astype(np.int64)
    if array.dtype not in DTYPES:
        raise ShardwrightError(f"{what} holds {array.dtype}. Convert it to booleans, integers or floats.")
    return array


class Examples(NamedTuple):
    """The example inputs. Positional ones are named by their number until a front end knows better."""

    arrays: dict[str, np.ndarray]
    by_name: bool

    @classmethod
    def of(cls, inputs: Any) -> "Examples":
        if isinstance(inputs, Mapping):
            return cls({str(name): as_array(x, f"the example input {name!r}") for name, x in inputs.items()}, True)
        items = inputs if isinstance(inputs, tuple | list) else (inputs,)
        return cls({str(i): as_array(x, f"example input {i}") for i, x in enumerate(items)}, False)

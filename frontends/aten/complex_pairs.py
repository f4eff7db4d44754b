"""Complex tensors as pairs of real ones: enough for rotary positions that are written with complex numbers."""

from collections.abc import Callable, Mapping
from typing import Any

from shardwright.frontends.aten.rules import RULES, Out, Unsupported
from shardwright.graph.ir import Value
from shardwright.graph.ops import pointwise as p
from shardwright.graph.ops import shapes

_PART_BY_PART = """alias clone contiguous detach to _to_copy view reshape flatten squeeze unsqueeze expand permute
transpose slice select index index_select repeat neg sum mean"""


class Pair:
    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag


def _product(x: Any, other: Any) -> Pair:
    if not isinstance(other, Pair | complex):
        return Pair(x.real * other, x.imag * other)
    if not isinstance(x, Pair):
        return Pair(x * other.real, x * other.imag)
    return Pair(x.real * other.real - x.imag * other.imag, x.real * other.imag + x.imag * other.real)


_RULES: dict[str, Callable[..., Value | Pair]] = {
    "polar": lambda abs, angle: Pair(abs * p.cos(angle), abs * p.sin(angle)),
    "complex": Pair,
    "view_as_complex": lambda x: Pair(*shapes.unstack(x, -1)),
    "view_as_real": lambda x: shapes.stack([x.real, x.imag], -1),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "mul": _product,
}


def on_pairs(name: str, out: Out, is_complex: bool, given: Mapping[str, Any]) -> Value | Pair:
    """An op that takes or gives complex numbers. `out` describes its result, or each part of one that `is_complex`."""
    if name in _RULES and "out" not in given:
        found = _RULES[name](**given)
    elif name in _PART_BY_PART.split() and is_complex and isinstance(x := given["x"], Pair):
        found = Pair(*(RULES[name](out, **{**given, "x": part}) for part in (x.real, x.imag)))
    else:
        raise Unsupported("on complex numbers")
    if isinstance(found, Value):
        return found
    return Pair(*(shapes.broadcast_to(part.astype(out.dtype), out.shape) for part in (found.real, found.imag)))

"""The collective that expansions use when a normalised dimension is split over ranks."""

from __future__ import annotations

from shardwright.graph.ir import Array, Value
from shardwright.graph.ops.pointwise import pointwise_signature
from shardwright.graph.registry import Arguments, primitive


def _prepare(arguments: Arguments) -> Value | None:
    return None if arguments["axes"] else arguments["x"]


@primitive(pointwise_signature, prepare=_prepare, public=False)
def all_reduce(x: Array, axes: tuple[int, ...], combine: str = "add") -> Array:
    """Combine x, with NumPy's function of that name, over the ranks along some mesh axes."""
    raise AssertionError("only the runtime can run a collective")

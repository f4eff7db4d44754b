"""The built-in ops, by family."""

from shardwright.graph.ops import (  # noqa: F401
    activations,
    attention,
    collective,
    dropout,
    lookup,
    losses,
    norms,
    pointwise,
    products,
    reductions,
    shapes,
)

"""The IR, the op registry, gradients, modules and optimizers."""

from shardwright.graph import ops  # noqa: F401  (importing the ops registers them)

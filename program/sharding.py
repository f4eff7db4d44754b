"""The choices that fix how a model is partitioned."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.graph.ir import Value
from shardwright.program.pipeline import Pipeline
from shardwright.strategies.factors import Assignment
from shardwright.strategies.layout import Layout, Mesh
from shardwright.strategies.op_graph import ShardableOp


class Storage(NamedTuple):
    """Where a parameter lives. `state` is for its gradient and optimizer state, and cuts at least as finely.

    Replicated weights with cut state are ZeRO 2, or ZeRO 1 if `deferred`. Weights that are cut more finely than their
    readers want are ZeRO 3.
    """

    weight: Layout
    state: Layout
    deferred: bool = False
    """The micro-batches' gradients are added up as they are made, and only their sum is reduced."""
    kept: bool = False
    """A weight that is gathered for the forward pass stays for the backward pass."""


class Recompute(enum.Enum):
    """What a block makes again for its backward pass, instead of keeping it. Each includes those before it."""

    NONE = "none"
    GATHERS = "gathers"  # an activation that was gathered is kept in shards
    SELECTIVE = "selective"  # stored attention's scores, softmax and dropout
    POINTWISE = "pointwise"  # all but matmuls and look-ups
    NEEDED = "needed"  # every op whose result the backward pass reads
    FULL = "full"  # the whole forward pass


class Block(NamedTuple):
    """Consecutive ops. Stages and recomputation begin and end only between blocks."""

    start: int
    stop: int
    chunk: int = 0
    recompute: Recompute = Recompute.NONE


@dataclass(frozen=True, eq=False)
class Sharding:
    mesh: Mesh
    """Of each stage. A rank's number is its stage's, then its position there."""
    assignments: Mapping[ShardableOp, Assignment]
    shared_layouts: Mapping[Value, Layout]
    """For each root with several readers, the layout in which their gradients are added. Settled, it is
    also the layout that the readers of an activation start from."""
    storage: Mapping[Value, Storage]
    blocks: tuple[Block, ...] = ()
    """None stands for one block."""
    pipeline: Pipeline = field(default_factory=Pipeline)
    matmul_pieces: int = 1
    """Into how many a matmul and the collective next to it are cut, where the two can overlap."""
    offloads: bool = False
    """Whether GPUs keep the optimizer's state in their hosts' memory."""

"""The choices that fix how a model is partitioned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.graph.ir import Value
from shardwright.strategies.factors import Assignment
from shardwright.strategies.layout import Layout, Mesh
from shardwright.strategies.sites import Site


class Storage(NamedTuple):
    """Where a parameter lives. `state` is for its gradient and optimizer state, and cuts at least as finely.

    Replicated weights with cut state are ZeRO; weights cut more finely than their readers want are FSDP.
    """

    weight: Layout
    state: Layout


@dataclass(frozen=True, eq=False)
class Sharding:
    mesh: Mesh
    assignments: Mapping[Site, Assignment]
    hubs: Mapping[Value, Layout]
    """For each root with several readers, the layout in which their gradients are added. Settled, it is
    also the layout that the readers of an activation start from."""
    storage: Mapping[Value, Storage]

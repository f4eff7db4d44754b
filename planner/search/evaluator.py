"""Simulate shardings, and say whether they fit."""

import gc
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from shardwright.costmodel.choices import Prices
from shardwright.costmodel.samples import Samples
from shardwright.costmodel.simulator import Estimate, TaskRun, simulate, trace
from shardwright.program.build import build
from shardwright.program.sharding import Sharding
from shardwright.program.target import Target

_LARGEST_BUILT = {Target.CPU: 1000, Target.CUDA: 200}
"""Ops times micro-batches, up to which whole programs are built for their buffers."""
_DOUBT, _SMALL = 1.1, 1 << 16


class Candidate(NamedTuple):
    sharding: Sharding
    cost: float
    estimate: Estimate

    @property
    def peaks(self) -> np.ndarray:
        """Of each stage."""
        return np.array([sum(memory) for memory in self.estimate.stages])


class Evaluator:
    def __init__(self, prices: Prices, memory_limit: int | None) -> None:
        self.prices, self.cluster, self.memory_limit = prices, prices.cluster, memory_limit
        self.is_wary = False
        """Whether every small program is built."""
        self.reserve = self.simulations = 0
        """`reserve` is kept free of every limit, in bytes."""
        self._estimates: dict[Hashable, Estimate] = {}
        self.samples = Samples(self.cluster, prices.graph, prices.training)
        self._built: set[Hashable] = set()
        self.seen: dict[Hashable, Candidate] = {}
        """Every plan that was simulated, for the report."""

    def stages(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each one's speed and its limit on memory. The user's limit cannot give a smaller host more than it has."""
        ranks, limit = self.cluster.devices // count, self.memory_limit
        speeds, memories = np.array([self.cluster.weakest(x * ranks, (x + 1) * ranks) for x in range(count)]).T
        if limit is not None:
            memories = np.where(memories < self.cluster.memory, np.minimum(memories, limit), limit)
        return speeds, memories - self.reserve

    def limits(self, sharding: Sharding) -> np.ndarray:
        return self.stages(sharding.pipeline.stages)[1]

    def fits(self, candidate: Candidate) -> bool:
        has_host = candidate.estimate.host_memory <= self.cluster.host_memory
        return has_host and bool((candidate.peaks <= self.limits(candidate.sharding)).all())

    def simulated(self, sharding: Sharding, cost: float, exact: bool = False) -> Candidate:
        """A small program's memory is that of its real buffers, if asked for, or if that could decide its fit."""
        choices = (sharding.assignments, sharding.shared_layouts, sharding.storage)
        key = (
            sharding.mesh,
            sharding.pipeline,
            sharding.blocks,
            sharding.matmul_pieces,
            *(tuple(x.values()) for x in choices),
        )
        if key not in self._estimates:
            self.simulations += 1
            self._estimates[key] = simulate(self.prices, sharding, self.samples)
        found, limits = Candidate(sharding, cost, self._estimates[key]), self.limits(sharding)
        in_doubt = (found.peaks * _DOUBT + _SMALL > limits).any() and (found.peaks < limits * _DOUBT + _SMALL).all()
        if (
            (exact or in_doubt or self.is_wary)
            and key not in self._built
            and len(sharding.assignments) * sharding.mesh[0] <= _LARGEST_BUILT[self.cluster.target.device]
        ):
            self._built.add(key)
            graph, training, ranks = self.prices.graph, self.prices.training, math.prod(sharding.mesh[1:])
            stages = tuple(
                memory.with_total(
                    build(graph, sharding, training, (number + 1) * ranks - 1, target=self.cluster.target).memory
                )
                for number, memory in enumerate(found.estimate.stages)
            )
            self._estimates[key] = found.estimate._replace(stages=stages)
        gc.collect(0)  # the collector is paused, and the programs' graphs are cyclic garbage by now
        self.seen[key] = found._replace(estimate=self._estimates[key])
        return self.seen[key]

    def traced(self, sharding: Sharding) -> list[list[TaskRun]]:
        return trace(self.prices, sharding, self.samples)

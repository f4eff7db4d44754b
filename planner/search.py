"""The search: every mesh, under the memory limit, with finalists chosen by the simulator."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardwright.costmodel.choices import Prices
from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.prices import Estimate, simulate
from shardwright.graph.errors import ShardwrightError
from shardwright.planner.frontier import Frontier, Solution
from shardwright.planner.problem import Problem, formulate
from shardwright.planner.restrictions import BASELINES, Pins, baseline
from shardwright.planner.units import bytes_text
from shardwright.program.build import build
from shardwright.program.sharding import Sharding
from shardwright.program.update import Training
from shardwright.strategies.layout import Mesh
from shardwright.strategies.sites import Sites

SEARCHED_MICRO_BATCHES = (2, 4, 8, 16)
_TIGHTENINGS = 4


class Candidate(NamedTuple):
    sharding: Sharding
    cost: float
    estimate: Estimate


class Outcome(NamedTuple):
    """The best of a family of shardings, or its leanest if none fits; and a bound on the cost of any that fits."""

    candidate: Candidate
    fits: bool
    bound: float


def space_meshes(ranks: int) -> list[Mesh]:
    return [(ranks,), *((first, ranks // first) for first in range(2, ranks) if ranks % first == 0)]


class Search:
    def __init__(
        self,
        sites: Sites,
        cluster: Cluster,
        training: Training | None,
        memory_limit: int,
        shard: Mapping[str, Any] | None = None,
        micro_batches: int | None = None,
    ) -> None:
        self.sites, self.cluster, self.training = sites, cluster, training
        self.limit, self.micro_batches = memory_limit, micro_batches
        self.pins = Pins(sites, shard, cluster.devices)
        self.prices = Prices(sites, cluster, training)
        self._problems: dict[Mesh, Problem] = {}
        self._candidates: dict[tuple, Candidate] = {}
        if micro_batches is not None and micro_batches > 1:
            batch = sites.timing((micro_batches,)).batch
            if batch is not None and micro_batches > batch.size:
                raise ShardwrightError(
                    f"micro_batches is {micro_batches}, but the batch has {batch.size} rows. Use {batch.size} or fewer."
                )

    def problem(self, mesh: Mesh) -> Problem:
        if mesh not in self._problems:
            self._problems[mesh] = formulate(self.prices, mesh)
        return self._problems[mesh]

    def run(self, family: str | None) -> tuple[Candidate, float, dict[str, Outcome]]:
        """The plan (of one baseline's family, if given), the bound for its gap, and the baselines."""
        overall, baselines = self.best(None), self.baselines()
        finalists = [self.best(family) if family else overall]
        if family is None and not self.pins:
            finalists += baselines.values()
        fitting = [outcome.candidate for outcome in finalists if outcome.fits]
        if not fitting:
            raise self._nothing_fits(family, min(outcome.candidate.estimate.peak_memory for outcome in finalists))
        return min(fitting, key=lambda x: (x.estimate.step_time, x.cost)), overall.bound, baselines

    def baselines(self) -> dict[str, Outcome]:
        return {name: self.best(name, pinned=False) for name in BASELINES}

    def _nothing_fits(self, family: str | None, least: int) -> ShardwrightError:
        enough = bytes_text(least, round_up=True)
        return ShardwrightError(
            f"{f'the plan {family!r} does not fit' if family else 'no plan fits'} in {bytes_text(self.limit)} per "
            f'rank on {self.cluster.devices} ranks. A memory_limit of "{enough}" ({least} bytes) would do; '
            f"or use more ranks, a smaller batch{', or the searched plan' if family else ''}."
        )

    def best(self, family: str | None, pinned: bool = True) -> Outcome:
        best: Candidate | None = None
        bound, tried = math.inf, []
        for count in self._counts():
            frontiers = sorted(self._frontiers(count, family, pinned), key=lambda frontier: frontier.fastest.cost)
            if best and frontiers[0].fastest.cost >= best.cost:
                break  # more micro-batches only ever cost more
            for frontier in frontiers:
                if best and frontier.fastest.cost >= best.cost * (1 - 1e-9):
                    bound = min(bound, frontier.fastest.cost)
                    continue
                found, floor = self._fit(frontier, best.cost if best else math.inf)
                bound = min(bound, floor)
                tried.append(frontier)
                if found and (best is None or found.cost < best.cost):
                    best = found
            if best and best.cost <= frontiers[0].fastest.cost * (1 + 1e-9):
                break
        if best:
            return Outcome(best, True, bound)
        # Of the micro-batch counts, only the fewest and the most are worth simulating.
        ends = [x for x in tried if x.problem.mesh[0] in (tried[0].problem.mesh[0], tried[-1].problem.mesh[0])]
        lean = [self._candidate(x.problem, solution) for x in ends for solution in (x.leanest, x.last_resort)]
        return Outcome(min(lean, key=lambda candidate: candidate.estimate.peak_memory), False, bound)

    def _counts(self) -> Iterator[int]:
        yield self.micro_batches or 1
        if self.micro_batches is None:
            try:
                batch = self.sites.timing((2,)).batch
            except ShardwrightError:
                return  # the model couples its rows
            yield from (count for count in SEARCHED_MICRO_BATCHES if batch and count <= batch.size)

    def _frontiers(self, count: int, family: str | None, pinned: bool) -> list[Frontier]:
        ranks = self.cluster.devices
        frontiers, refused = [], None
        for space in space_meshes(ranks)[: 1 if family in ("data", "fsdp") else None]:
            problem: Any = self.problem((count, *space))
            if family and ranks > 1:
                problem = problem.restricted(baseline(self.sites, family))
            if pinned and self.pins:
                problem = problem.restricted(self.pins.allowed(problem.mesh))
            if isinstance(problem, Problem):
                frontiers.append(Frontier(problem))
            else:
                refused = problem.owner
        if refused and not frontiers:
            raise self.pins.refusal(refused, family)
        return frontiers

    def _fit(self, frontier: Frontier, to_beat: float) -> tuple[Candidate | None, float]:
        """The best solution found whose real buffers fit, and a cost that none that fits can beat."""
        solution, bound = frontier.under(self.limit)
        if solution.memory > self.limit:
            return None, bound
        for _ in range(_TIGHTENINGS):
            if solution.cost >= to_beat:
                return None, bound
            candidate = self._candidate(frontier.problem, solution)
            excess = candidate.estimate.peak_memory - self.limit
            if excess <= 0:
                return candidate, bound
            solution, _ = frontier.under(solution.memory - excess)
        for solution in (frontier.leanest, frontier.last_resort):
            candidate = self._candidate(frontier.problem, solution)
            if candidate.estimate.peak_memory <= self.limit:
                return candidate, bound
        return None, bound

    def _candidate(self, problem: Problem, solution: Solution) -> Candidate:
        key = (
            problem.mesh,
            *(x.options[choice] for x, choice in zip(problem.variables, solution.choices, strict=True)),
        )
        if key not in self._candidates:
            self._candidates[key] = self.simulated(problem.sharding(solution.choices), solution.cost)
        return self._candidates[key]

    def simulated(self, sharding: Sharding, cost: float) -> Candidate:
        program = build(self.sites, sharding, self.training, rank=self.cluster.devices - 1)
        return Candidate(sharding, cost, simulate(self.cluster, program))

"""The search: every mesh, under the memory limit, with finalists chosen by the simulator."""

import gc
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


def _peak(candidate: Candidate) -> int:
    return candidate.estimate.peak_memory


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
            raise self._nothing_fits(family, min(_peak(outcome.candidate) for outcome in finalists))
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
        # Simulating is slow, so try only the likeliest: with the fewest micro-batches, and with any number.
        tried.sort(key=lambda frontier: frontier.cautious.leanest.memory)
        fewest = min(tried, key=lambda frontier: frontier.problem.mesh[0])
        lean = [(x.problem, x.cautious.leanest) for x in (tried[0], fewest)] + [(fewest.problem, fewest.fastest)]
        return Outcome(min((self._candidate(*x) for x in lean), key=_peak), False, bound)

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
        if solution.memory > self.limit or solution.cost >= to_beat:
            return None, bound
        problem, over = frontier.problem, self._candidate(frontier.problem, solution)
        if _peak(over) <= self.limit:
            return over, bound
        # The tables leave out what is held in passing. Close in on the limit from both sides, by real peaks.
        cautious = frontier.cautious
        best = within = self._candidate(problem, cautious.leanest)
        if _peak(within) > self.limit:
            return None, bound
        low, high = cautious.leanest.memory, cautious.problem.memory(solution.choices)
        for _ in range(_TIGHTENINGS):
            share = (self.limit - _peak(within)) / (_peak(over) - _peak(within))
            solution, _ = cautious.under(low + share * (high - low))
            if not low < solution.memory < high:
                break
            found = self._candidate(problem, solution)
            if _peak(found) <= self.limit:
                within, low, best = found, solution.memory, min(best, found, key=lambda x: x.cost)
            else:
                over, high = found, solution.memory
        return best, bound

    def _candidate(self, problem: Problem, solution: Solution) -> Candidate:
        key = (
            problem.mesh,
            *(x.options[choice] for x, choice in zip(problem.variables, solution.choices, strict=True)),
        )
        if key not in self._candidates:
            self._candidates[key] = self.simulated(problem.sharding(solution.choices), solution.cost)
        return self._candidates[key]

    def simulated(self, sharding: Sharding, cost: float) -> Candidate:
        program = build(self.sites, sharding, self.training, self.cluster.devices - 1, target=self.cluster.target)
        gc.collect(0)  # the collector is paused, and the program's graph is cyclic garbage by now
        return Candidate(sharding, cost, simulate(self.cluster, program))

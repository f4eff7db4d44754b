"""Branch and bound over the configurations of one part of the search space.

A configuration is bounded in ever dearer ways: with its work shared out perfectly; by the same mesh with fewer
micro-batches; op by op (`lower_bounds.py`); family by family, then with memory (`bounds.py`); and last as a whole
(`fitting.py`). The configuration with the least bound always goes next, so most never get far. When that bound reaches
the best plan's cost the search is over, and until then it gives the gap.

The bounds leave out what an op holds only while it runs. Where that is much, as with gathered experts, hundreds of
configurations look better than any plan that fits. So a search that struggles first searches the conventional layouts
alone, which are far fewer, and goes on from their best. From then on it takes meshes with like bounds for one plan.
"""

import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwright.planner.problem.fixing import Fix
from shardwright.planner.problem.priced import Priced
from shardwright.planner.problem.tables import Tables
from shardwright.planner.search.bounds import FAR, Advice, Bounds, TooWide
from shardwright.planner.search.configurations import MOST_MICRO_BATCHES, Configuration, Configurations, Wanted
from shardwright.planner.search.evaluator import Candidate
from shardwright.planner.search.fitting import Fitting, Solution
from shardwright.planner.search.lower_bounds import LowerBound
from shardwright.planner.search.proving import attempt
from shardwright.planner.search.schedules import Schedules
from shardwright.program.pipeline import Pipeline
from shardwright.program.sharding import Sharding
from shardwright.strategies.op_graph import ShardableOp

_FRUITLESS = 24  # configurations that are tried in vain before the leanest plans are
_STRUGGLE, _MISS_EFFORT = 1e9, 4e8  # an attempt that finds no plan that fits counts as so much more effort
_MOST_MISSES, _MOST_MISSES_FAR, _FAR_OFF = 6, 2, 0.8
"""After which it stops; and the same while some bound is under that share of the best plan's cost."""
_ALIKE = 2e-3  # meshes whose bounds differ by less are taken for the same plan
_RIVAL = 1.1  # a plan with ZeRO 1 is simulated if its cost is within this factor of the best
_LEAN_MESHES = 6
_HOPELESS = 100  # a configuration whose bound memory has raised so many times is no way to a first plan
_BOUND_EFFORT, _SIMULATION_EFFORT = 30_000, 10_000_000
_BOUND_SHARES = (0.4, 0.6, 0.85, 0.95, 1.0)
"""Of the model's time, in the ops after which a configuration's lower bound is compared again."""
_NEAR_ENOUGH = 0.993
_NEAR_COUNT = 1.15  # a count of micro-batches is near its mesh's best if its bound is within this factor
_AT_ONCE = 0.98  # in a hurry, a configuration that may beat the best plan by more than this does not wait its turn


class Budget(NamedTuple):
    """When to stop. Effort counts the entries of tables, and unlike time gives the same plan in every run."""

    deadline: float = math.inf
    effort: float = math.inf


class BoundLevel(NamedTuple):
    """How far a configuration's bound has got: op by op; with the communication between ops; and with memory."""

    lower_bound: float
    unpriced: float = 0.0
    priced: float = 0.0


Work = Iterator[float]
"""It gives a better bound after each stretch, and ends when it has nothing more to find."""


def _sharding_of(found: Solution | Candidate) -> Sharding:
    return found.sharding() if isinstance(found, Solution) else found.sharding


class Branching:
    def __init__(
        self, configurations: Configurations, wanted: Wanted, budget: Budget, ceiling: float = math.inf
    ) -> None:
        """Only plans that cost less than `ceiling` are sought."""
        self._ceiling = ceiling
        self.configurations, self.wanted, self.budget, self._evaluator = (
            configurations,
            wanted,
            budget,
            configurations.evaluator,
        )
        self.found: list[Solution | Candidate] = []
        """Plans that fit, each better than the one before."""
        self.bound = math.inf
        self.refused: ShardableOp | None = None
        """An op whose pins ruled out a mesh."""
        self.effort = self.configurations_listed = self.configurations_bounded = self.configurations_solved = 0
        self.reached: dict[Configuration, BoundLevel] = {}
        """For the report only."""
        self.is_cut_short = False
        self.conventional: list[Solution | Candidate] = []
        """The best plans with one use for each axis, if the search has struggled."""
        self._misses, self._has_struggled = 0, False
        self._attempted: dict[tuple[int, Pipeline], list[float]] = defaultdict(list)
        """The bounds at which plans were sought, by the number of micro-batches and the pipeline."""
        self._may_struggle = wanted.role == "any" and not (wanted.fix.has_roles or configurations.micro_batches)
        self._order = itertools.count()
        self._ideals: dict[tuple[int, int], float] = {}
        self._queue: list[tuple[float, int, Work]] = []

    @property
    def _to_beat(self) -> float:
        return self.found[-1].cost * (1 - 1e-9) if self.found else self._ceiling

    def _schedules(self, configuration: Configuration) -> Schedules:
        return self.configurations.schedules(self.wanted.fix, configuration.stages, configuration.micro_batches)

    def _ideal(self, configuration: Configuration) -> LowerBound:
        return self.configurations.lower_bounds.ideal(
            math.prod(configuration.axes.lengths), configuration.micro_batches
        )

    def _stages(self, configuration: Configuration, lower_bound: LowerBound) -> np.ndarray:
        schedules = self._schedules(configuration)
        return schedules.stage_costs(configuration.micro_batches, *lower_bound) + schedules.overfull

    def _least(self, configuration: Configuration, lower_bound: LowerBound) -> float:
        return float(self._stages(configuration, lower_bound).max(1).min())

    def _meshes(self) -> list[list[Configuration]]:
        """Each one's configurations."""
        meshes = (
            (x, axes)
            for x in self.configurations.stage_counts(self.wanted)
            for axes in self.configurations.axes(self.wanted, x)
        )
        found = (
            [Configuration(*mesh, count) for count in self.configurations.counts(self.wanted, mesh[1])]
            for mesh in meshes
        )
        return sorted(filter(None, found), key=lambda configurations: len(configurations[0].axes.lengths))

    def _ideal_bound(self, configuration: Configuration) -> float:
        if (key := (configuration.stages, configuration.micro_batches)) not in self._ideals:
            self._ideals[key] = self._least(configuration, self._ideal(configuration))
        return self._ideals[key]

    def ideal_bound(self) -> float:
        return min(map(self._ideal_bound, itertools.chain(*self._meshes())), default=math.inf)

    def _wait(self, bound: float, work: Work) -> None:
        if bound < self._to_beat:
            heapq.heappush(self._queue, (bound, next(self._order), work))

    def _is_over(self) -> bool:
        is_spent = self.effort > self.budget.effort or time.monotonic() > self.budget.deadline
        if self._has_struggled and self._queue and self.budget.deadline == math.inf:
            is_far = self._queue[0][0] < _FAR_OFF * self._to_beat
            is_spent |= self._misses >= (_MOST_MISSES_FAR if is_far else _MOST_MISSES)
        self.is_cut_short |= is_spent and bool(self.found)
        return self.is_cut_short

    def _is_near(self, bound: float) -> bool:
        """Once some configuration has left a gap that nothing can close, as when memory binds, a small one is good
        enough."""
        return self.bound < self._to_beat * (1 - 1e-3) and self._to_beat * _NEAR_ENOUGH <= bound

    @property
    def _hurries(self) -> bool:
        """Whether the search may be cut short, so that good plans matter more than the order of the proof."""
        return self.budget.deadline < math.inf or self.effort > self.budget.effort / 2

    @property
    def _struggles(self) -> bool:
        """A small problem, whose tables are small, is searched to its end however often it misses. One that has
        never missed gets twice as long."""
        missed = min(self._misses * _MISS_EFFORT, 2 * self.effort)
        return self.effort + missed > _STRUGGLE * (1 if missed else 2)

    def _search_conventional(self) -> None:
        """With one row in a micro-batch, and then twice as many for as long as that gains.

        The search cost hides the weights' communication and not the activations', and so favours ZeRO 3. If a single
        stage wins, the simulator therefore gets the best plan with ZeRO 1 too.
        """
        self._may_struggle, self._has_struggled, rows, cost = False, True, 1, math.inf
        if not 1 < self.configurations.rows <= MOST_MICRO_BATCHES:
            return
        while self._gains(replace(self.wanted.fix, micro_batch=rows), cost):
            rows, cost = 2 * rows, self.conventional[-1].cost
        if self.conventional and _sharding_of(self.conventional[-1]).pipeline.stages == 1:
            self._gains(replace(self.wanted.fix, micro_batch=rows // 2, zero=1), _RIVAL * self._to_beat)

    def _gains(self, fix: Fix, ceiling: float) -> bool:
        other = Branching(self.configurations, Wanted(fix), self.budget, ceiling)
        other.run()
        self.conventional += other.found[-1:]
        self.found += [x for x in other.found[-1:] if x.cost < self._to_beat]
        return bool(other.found)

    def _is_repeat(self, bounds: Bounds, number: int) -> bool:
        """Most plans can be laid out on many meshes, such as on all that refine one."""
        schedules, cost = bounds.schedules, float(bounds.costs[number])
        earlier = self._attempted[schedules.micro_batches, schedules.schedules[number].pipeline]
        if self._has_struggled and any(math.isclose(cost, x, rel_tol=_ALIKE) for x in earlier):
            return True
        earlier.append(cost)
        return False

    def run(self) -> None:
        meshes, queue, has_tried_lean = self._meshes(), self._queue, False
        self.configurations_listed = sum(map(len, meshes))
        for configurations in meshes:
            self._wait(min(map(self._ideal_bound, configurations)), self._mesh(configurations))
        while not self._is_over():
            is_done = not queue or queue[0][0] >= self._to_beat or self._is_near(min(self.bound, queue[0][0]))
            has_nothing = self._to_beat == math.inf
            if self._may_struggle and not is_done and self._struggles:
                self._search_conventional()
            elif has_nothing and not has_tried_lean and (is_done or self.configurations_solved >= _FRUITLESS):
                self.found += [x for x in self.leanest() if self._evaluator.fits(x)][:1]
                has_tried_lean = True
            elif is_done or (has_tried_lean and not self.found):
                break
            else:
                bound, _, work = heapq.heappop(queue)
                self._wait(max(bound, next(work, math.inf)), work)
        self.bound = min([self.bound, *(x[0] for x in queue[:1]), *(x.cost for x in self.found)])
        queue.clear()

    def _mesh(self, configurations: list[Configuration]) -> Work:
        """More micro-batches never take less time for the same work, so a count inherits its divisors' lower bounds.

        So the fewest go first, among the counts that are near the best. Those with long bubbles may never get a turn.
        """
        known: dict[int, LowerBound] = {}
        waiting, waited = {x: self._ideal_bound(x) for x in configurations}, -math.inf

        def is_current(x: Configuration) -> bool:
            """Whether its bound has stayed as it was. The lower bounds go on rising while it waits."""
            before = waiting[x]
            if any(x.micro_batches % fewer == 0 for fewer in known):
                waiting[x] = max(before, self._least(x, self._ideal(x).at_least(known, x.micro_batches)))
            return waiting[x] == before

        while waiting:
            while not is_current(best := min(waiting, key=waiting.__getitem__)):
                pass
            if waiting[best] > waited:
                yield (waited := waiting[best])
                continue
            near = min(waited * _NEAR_COUNT, self._to_beat)
            chosen = next((x for x in waiting if waiting[x] < near and (is_current(x) or waiting[x] < near)), best)
            work = self._configuration(chosen, known)
            self._wait(max(waiting.pop(chosen), next(work, math.inf)), work)

    def _lower_bound(
        self, configuration: Configuration, priced: Priced, known: dict[int, LowerBound]
    ) -> Generator[float, None, dict[int, np.ndarray] | None]:
        """Op by op, the dearest first. It ends with each op's options' excess over its best."""
        lower_bounds, excess, shares = self.configurations.lower_bounds, {}, list(_BOUND_SHARES)
        lower_bound = known[configuration.micro_batches] = self._ideal(configuration)
        for (family, variable), share in zip(lower_bounds.by_weight, lower_bounds.shares, strict=True):
            offered = self.configurations.offered(priced, configuration, variable)
            if not offered.any():
                self.refused = self.configurations.folding.variables[variable].owner
                return None
            excess[variable] = lower_bounds.raise_by(lower_bound, priced, family, variable, offered)
            self.effort += _BOUND_EFFORT
            if share >= shares[0]:
                shares = [x for x in shares if x > share] or [math.inf]
                self.reached[configuration] = BoundLevel(self._least(configuration, lower_bound))
                yield self.reached[configuration].lower_bound
        return excess

    def tables(self, configuration: Configuration, priced: Priced, kept: dict[int, np.ndarray]) -> Tables:
        variables = range(len(self.configurations.folding.variables))
        return Tables(
            priced,
            [
                np.flatnonzero(kept[x] if x in kept else self.configurations.offered(priced, configuration, x))
                for x in variables
            ],
        )

    def _configuration(self, configuration: Configuration, known: dict[int, LowerBound]) -> Work:
        priced, schedules = self.configurations.priced(self.wanted.fix, configuration), self._schedules(configuration)
        self.configurations_bounded += 1
        if (excess := (yield from self._lower_bound(configuration, priced, known))) is None:
            return
        lower_bound, to_beat = known[configuration.micro_batches], self._to_beat
        stages = self._stages(configuration, lower_bound)
        if not (alive := stages.max(1) < to_beat).any():
            return
        with np.errstate(divide="ignore"):  # an option that takes more than this from a family's blocks cannot win
            room = (((to_beat - stages[alive]) * schedules.speeds)[..., None] / schedules.counts[alive]).min(1).max(0)
        kept = {
            x: (excess[x] <= room[family]) & np.isfinite(excess[x])
            for family, x in self.configurations.lower_bounds.by_weight
        }
        bounds, counted = Bounds(self.tables(configuration, priced, kept), schedules, lower_bound.each, stages), 0
        self.configurations_solved += 1
        try:
            for bound in self._solve(bounds, lower_bound):
                self.effort, counted = self.effort + bounds.tables.effort - counted, bounds.tables.effort
                reach = (min(x, to_beat) for x in (bounds.unpriced, float(bounds.costs.min())))  # `kept` assumed that
                self.reached[configuration] = BoundLevel(float(stages.max(1).min()), *reach)
                if self._to_beat < math.inf or bound >= _HOPELESS * bounds.unpriced:
                    yield bound
        except TooWide:
            self.bound = min(self.bound, float(bounds.costs.min()))

    def _solve(self, bounds: Bounds, lower_bound: LowerBound) -> Work:
        """A schedule that has been tried may still fall short of its bound, which then stays in the gap."""
        untried, rounds, advised = np.zeros(len(bounds.costs)), dict[int, Iterator[Advice]](), dict[int, Advice]()
        yield from bounds.start(lower_bound.total, self._to_beat)
        while (bounds.costs + untried).min() < self._to_beat:
            number = int((bounds.costs + untried).argmin())
            if number not in rounds:
                rounds[number] = bounds.rounds(number, bounds.schedules.limits)
            if (advice := next(rounds[number], None)) is not None:
                advised[number] = advice
                if not self._hurries or bounds.costs[number] > self._to_beat * _AT_ONCE:
                    yield float((bounds.costs + untried).min())
            elif self._is_repeat(bounds, number):
                self._misses += bounds.costs[number] < self._to_beat * _AT_ONCE
                self.bound, untried[number] = min(self.bound, float(bounds.costs[number])), np.inf
            else:
                before = self._evaluator.simulations
                found, bound = attempt(self.configurations, bounds, number, advised[number], self._to_beat)
                self.found += filter(None, [found])
                self._misses += found is None and bounds.costs[number] < self._to_beat * _AT_ONCE
                self.effort += _SIMULATION_EFFORT * (self._evaluator.simulations - before)
                self.bound, untried[number] = min(self.bound, max(bound, float(bounds.costs[number]))), np.inf
                yield float((bounds.costs + untried).min())
        yield math.inf

    def leanest(self) -> list[Candidate]:
        """The likeliest plans to need the least memory, least first. They do not depend on the limit."""
        meshes, solutions = self._meshes(), list[Solution]()
        counts = [configurations[0].stages for configurations in meshes]
        for stages in sorted({min(counts), max(counts)} if counts else ()):
            own = [configurations for configurations in meshes if configurations[0].stages == stages]
            ends = (
                [self._lean(x) for x in dict.fromkeys((configurations[0], configurations[-1]))]
                for configurations in own
            )
            solutions += filter(None, itertools.chain(*itertools.islice(filter(any, ends), _LEAN_MESHES)))
        solutions.sort(key=lambda x: (x.memory + 2 * x.passing).max())
        fewest = sorted(solutions, key=lambda x: x.schedules.micro_batches)
        found = [self._evaluator.simulated(x.sharding(), x.cost) for x in dict.fromkeys(solutions[:1] + fewest[:1])]
        return sorted(found, key=lambda x: (x.peaks / self._evaluator.limits(x.sharding)).max())

    def _lean(self, configuration: Configuration) -> Solution | None:
        tables, schedules = (
            self.tables(configuration, self.configurations.priced(self.wanted.fix, configuration), {}),
            self._schedules(configuration),
        )
        if 0 in tables.sizes:
            self.refused = self.configurations.folding.variables[tables.sizes.index(0)].owner
            return None
        lower_bounds, first = self.configurations.lower_bounds, schedules.schedules[0].pipeline
        by_memory = len(schedules.schedules) > 1 and schedules.schedules[1].pipeline == first
        prices = np.full(
            configuration.stages, FAR * max(lower_bounds.compute.sum(), 1e-9) / max(lower_bounds.state.sum(), 1)
        )
        try:
            return Fitting(tables, schedules, int(by_memory)).solve(
                np.ones(configuration.stages), prices, cautious=True
            )
        except TooWide:
            return None

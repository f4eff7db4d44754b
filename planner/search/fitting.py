"""From a mesh's tables to a plan for one schedule that meets a budget of memory.

Strategies and shared layouts are solved for the whole model at once, with the stages weighed together. Given those,
each stage makes its blocks' other choices (`menus.py`).
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardwright.planner.problem.tables import Tables
from shardwright.planner.search.bounds import TooWide
from shardwright.planner.search.pareto import InFlight, ParetoFronts, choose
from shardwright.planner.search.schedules import Schedules
from shardwright.program.sharding import Block, Sharding

_REWEIGHINGS = 4


@dataclass(frozen=True, eq=False)
class Solution:
    tables: Tables
    schedules: Schedules
    number: int
    choices: Sequence[int]
    own: Mapping[int, Mapping[int, int]]
    """The choices of those blocks that depart from their family's."""
    costs: np.ndarray
    memory: np.ndarray
    """These two are by stage."""

    @property
    def cost(self) -> float:
        return float(self.costs.max())

    @cached_property
    def passing(self) -> np.ndarray:
        """For each stage, the most bytes that one of its ops holds while it runs."""
        priced, kept = self.tables.priced, self.tables.kept
        most = [
            max((priced.passing(x)[kept[x][self.choices[x]]] for x in family.ops), default=0)
            for family in priced.folding.families
        ]
        return ((self.schedules.counts[self.number] > 0) * most).max(1)

    def sharding(self) -> Sharding:
        tables, folding, schedule = self.tables, self.tables.folding, self.schedules.schedules[self.number]
        mesh, made = tables.priced.grid.mesh, {}

        def choice(variable: Any, block: int = -1) -> Any:
            option = self.own.get(block, {}).get(variable, self.choices[variable])
            if (variable, option) not in made:
                made[variable, option] = tables.space.choice(variable, tables.kept[variable][option], mesh)
            return made[variable, option]

        readers, chunks = folding.graph.readers, schedule.arrangement.chunk_of.tolist()
        levels = (folding.families[folding.units[unit].family].recompute for unit in folding.unit_of_block)
        return Sharding(
            mesh,
            {shardable: choice(x) for shardable, x in folding.of_op.items()},
            {root: choice(x) for root, x in folding.of_shared_layout.items()},
            {
                w: choice(x, -1 if w in folding.spread else folding.block_of(readers[w][0][0]))
                for w, x in folding.of_storage.items()
            },
            tuple(
                Block(folding.spans[i].start, folding.spans[i].stop, chunks[i], choice(x, i))
                for i, x in enumerate(levels)
            ),
            schedule.pipeline,
            offloads=folding.prices.offloads,
        )


class Fitting:
    def __init__(self, tables: Tables, schedules: Schedules, number: int) -> None:
        self.tables, self.schedules, self.number, self.folding = tables, schedules, number, tables.folding
        self._weighing = schedules.weighing(number)
        self._groups = tables.every_group(self._weighing.cost.sum(0))
        self.bound = 0.0
        """No solution within the stages' limits costs less."""

    def solution(self, choices: Sequence[int]) -> Solution:
        values = self.tables.values(self._groups, choices, self._weighing.cost.shape[1])
        return Solution(
            self.tables, self.schedules, self.number, choices, {}, *((x * values).sum((1, 2)) for x in self._weighing)
        )

    def problem(self, shares: np.ndarray, prices: np.ndarray) -> dict[tuple[int, ...], np.ndarray]:
        """With each stage's share of the weight, and its price for a byte."""
        weights = np.tensordot(shares, self._weighing.cost, 1) + np.tensordot(shares * prices, self._weighing.memory, 1)
        return self.tables.problem(self._groups, weights)

    def solve(self, shares: np.ndarray, prices: np.ndarray, cautious: bool = False) -> Solution:
        """A `cautious` solution also pays for what ops hold while they run. Only the largest such holding adds to a
        peak, so the charge grows with its square. It steers the search, and gives no bound."""
        problem = self.problem(shares, prices)
        if cautious:
            passing = [self.tables.priced.passing(x)[kept] for x, kept in enumerate(self.tables.kept)]
            price = float(shares @ prices) / (max(x.min() for x in passing) or 1)
            problem |= {(x,): problem.get((x,), 0) + price * own**2 for x, own in enumerate(passing) if own.any()}
        solver = self.tables.solver(problem)
        if solver.is_too_wide and self.tables.space.axes > 2:
            raise TooWide
        choices, least = solver.minimise(problem)
        # With a price on memory, blocks of different stages would want different choices.
        if not cautious and (len(shares) == 1 or not prices.any()):
            self.bound = max(self.bound, least - float(shares * prices @ self.schedules.limits))
        return self.solution(choices)

    def balanced(
        self, prices: np.ndarray, budgets: np.ndarray, estimates: np.ndarray, cautious: bool = False
    ) -> Solution | None:
        """The best solution found within the budgets. Weight moves to the stages that turn out to be the slowest."""
        shares = np.where(prices > 0, 1, 1e-9) * (len(prices) ** -2.0) + (estimates == estimates.max())
        best: Solution | None = None
        for turn in range(_REWEIGHINGS if len(prices) > 1 else 1):
            shares /= shares.sum()
            solved = self.solve(shares, prices / self.schedules.speeds, cautious)
            found = self.within(solved, budgets) if prices.any() or (solved.memory > budgets).any() else solved
            if found is None:
                break
            best = found if best is None or found.cost < best.cost else best
            if shares @ found.costs >= found.cost * (1 - 1e-3):
                break
            slowest = np.arange(len(shares)) == found.costs.argmax()
            shares, prices = shares + slowest / (turn + 1), np.where(slowest, 1.5 * prices, prices)
        return best

    def within(self, solution: Solution, budgets: np.ndarray) -> Solution | None:
        """The same strategies, with each block's other choices made anew."""
        arrangement, flying = self.schedules.schedules[self.number].arrangement, self.schedules.in_flight(self.number)
        fronts = ParetoFronts(self.tables, solution.choices, self.schedules.turns[self.number])
        costs, memory, own = solution.costs.copy(), solution.memory.copy(), dict[int, Mapping[int, int]]()
        stages: list[dict[tuple[int, InFlight], list[int]]] = [defaultdict(list) for _ in budgets]
        for block, chunk in enumerate(arrangement.chunk_of.tolist()):
            stages[chunk % len(budgets)][self.folding.unit_of_block[block], tuple(flying[chunk])].append(block)
        for stage, alike in enumerate(stages):
            before = np.sum([np.multiply(fronts.present(*key), len(blocks)) for key, blocks in alike.items()], 0)
            points = choose(
                [(fronts.front(*key), blocks) for key, blocks in alike.items()],
                budgets[stage] - memory[stage] + before[1],
            )
            if points is None:
                return None
            costs[stage] += (sum(x.seconds for x in points.values()) - before[0]) / self.schedules.speeds[stage]
            memory[stage] += sum(x.nbytes for x in points.values()) - before[1]
            own |= {block: point.choices for block, point in points.items()}
        return Solution(self.tables, self.schedules, self.number, solution.choices, own, costs, memory)

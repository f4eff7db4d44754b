"""Trade time for memory on one problem, by putting a price on a byte."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from shardwright.planner.problem import Problem

_FAR = 1e6  # at this many times the fastest plan's seconds per byte, only memory counts
_PRECISION = 1e-9


class Solution(NamedTuple):
    choices: tuple[int, ...]
    cost: float
    memory: float


class Frontier:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.fastest = self._solve([0.0] * len(problem.variables))

    def _solve(self, byte_prices: Sequence[float]) -> Solution:
        problem = self.problem
        costs = [
            variable.seconds + price * variable.memory if price else variable.seconds
            for variable, price in zip(problem.variables, byte_prices, strict=True)
        ]
        choices = problem.solver.minimise(costs)
        return Solution(tuple(choices), problem.cost(choices), problem.memory(choices))

    def _at(self, byte_price: float) -> Solution:
        return self._solve([byte_price] * len(self.problem.variables))

    @cached_property
    def _dearest(self) -> float:
        return _FAR * max(self.fastest.cost, _PRECISION) / max(self.fastest.memory, 1)

    @cached_property
    def leanest(self) -> Solution:
        """The least memory by the tables."""
        return self._at(self._dearest)

    @cached_property
    def cautious(self) -> "Frontier":
        """The same problem, with a charge for what ops hold while they run.

        Only the largest such holding adds to a peak, so the charge grows with its square. It steers the
        search; it is no bound.
        """
        variables = self.problem.variables
        scale = max((variable.passing.min() for variable in variables), default=0) or 1
        charged = [x._replace(memory=x.memory + x.passing**2 / scale) for x in variables]
        return Frontier(replace(self.problem, variables=charged))

    def under(self, budget: float) -> tuple[Solution, float]:
        """A good solution within a budget, or else the leanest; and a cost that none within it can beat."""
        if self.fastest.memory <= budget:
            return self.fastest, self.fastest.cost
        over, within, cheap, dear = self.fastest, self.leanest, 0.0, self._dearest
        if within.memory > budget:
            return within, within.cost + dear * (within.memory - budget)
        while True:  # walk the lower hull, until the two solutions are neighbours on it
            price = max(within.cost - over.cost, 0) / (over.memory - within.memory)
            found = self._at(price)
            value = found.cost + price * found.memory
            if value >= (over.cost + price * over.memory) * (1 - _PRECISION):
                break
            if found.memory <= budget:
                within, dear = found, price
            else:
                over, cheap = found, price
        # Repeated blocks all flip at this price. Flip only as many as the budget needs.
        nudge = 1e-4 * max(price, _PRECISION * self._dearest / _FAR)
        above, below = min(price + nudge, dear), max(price - nudge, cheap)
        low, high = 0, len(self.problem.variables)
        while high - low > 1:
            middle = (low + high) // 2
            mixed = self._solve([above] * middle + [below] * (len(self.problem.variables) - middle))
            if mixed.memory <= budget:
                high, within = middle, min(within, mixed, key=lambda solution: solution.cost)
            else:
                low = middle
        return within, value - price * budget

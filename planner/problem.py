"""The search on one mesh, as variables and tables.

There is a variable for each site (its assignment), each root with several readers (its hub layout) and
each parameter (its storage). The search cost is the sum of the tables.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from shardwright.costmodel.choices import Prices
from shardwright.graph.ir import Value
from shardwright.planner.solver import Solver
from shardwright.program.sharding import Sharding, Storage
from shardwright.program.update import RankShare
from shardwright.strategies.layout import PARTIAL, REPLICATED, Layout, Mesh, Position, settled
from shardwright.strategies.redistribute import Move, steps
from shardwright.strategies.sites import Site, layouts_over


class Variable(NamedTuple):
    role: Literal["site", "hub", "storage"]
    owner: Any
    """The site, the root or the parameter."""
    options: Sequence[Any]
    seconds: np.ndarray
    memory: np.ndarray
    """Bytes that are certainly held at the end of the forward pass: weights, state, gradients and saved
    activations. Their sum is never above a program's real peak."""
    passing: np.ndarray
    """Bytes that an op holds only while it runs."""


Allowed = Callable[[Variable], Sequence[bool] | None]
"""Which of a variable's options may be taken. None allows all."""


@dataclass(frozen=True, eq=False)
class Problem:
    mesh: Mesh
    variables: Sequence[Variable]
    pairs: dict[tuple[int, int], np.ndarray]

    @cached_property
    def solver(self) -> Solver:
        return Solver([len(variable.options) for variable in self.variables], self.pairs)

    def cost(self, choices: Sequence[int]) -> float:
        own = sum(variable.seconds[choice] for variable, choice in zip(self.variables, choices, strict=True))
        return float(own + sum(table[choices[a], choices[b]] for (a, b), table in self.pairs.items()))

    def memory(self, choices: Sequence[int]) -> float:
        return float(sum(variable.memory[choice] for variable, choice in zip(self.variables, choices, strict=True)))

    def sharding(self, choices: Sequence[int]) -> Sharding:
        chosen: dict[str, dict] = {"site": {}, "hub": {}, "storage": {}}
        for variable, choice in zip(self.variables, choices, strict=True):
            chosen[variable.role][variable.owner] = variable.options[choice]
        return Sharding(self.mesh, chosen["site"], chosen["hub"], chosen["storage"])

    def restricted(self, allowed: Allowed) -> "Problem | Variable":
        """The problem with fewer options, or the first variable that is left with none."""
        variables, kept = list(self.variables), {}
        for number, variable in enumerate(variables):
            mask = allowed(variable)
            if mask is not None and not all(mask):
                if not any(mask):
                    return variable
                keep = kept[number] = np.flatnonzero(mask)
                options = [variable.options[i] for i in keep.tolist()]
                variables[number] = Variable(*variable[:2], options, *(array[keep] for array in variable[3:]))
        everything = slice(None)
        pairs = {(a, b): t[kept.get(a, everything)][:, kept.get(b, everything)] for (a, b), t in self.pairs.items()}
        return replace(self, variables=variables, pairs=pairs)


def formulate(prices: Prices, mesh: Mesh) -> Problem:
    builder = _Builder(prices, mesh)
    return Problem(mesh, builder.variables, builder.pairs)


class _End(NamedTuple):
    """One end of an edge: for each option of a variable, a tensor's layout and its gradient's."""

    variable: int
    values: tuple[Layout, ...]
    grads: tuple[Layout, ...]


class _Builder:
    def __init__(self, prices: Prices, mesh: Mesh) -> None:
        self.prices, self.sites, self.mesh = prices, prices.sites, mesh
        self.position, self.batch = Position.fullest(mesh), prices.sites.timing(mesh).batch
        self.variables: list[Variable] = []
        self.pairs: dict[tuple[int, int], np.ndarray] = {}
        self._memo: dict[Hashable, Any] = {}
        self._numbers = {site: self._add_site(site) for site in self.sites.sites}
        self._saved: dict[Value, set[Value]] = {}
        for site in self.sites.sites:
            self._count_saved(site)
        for parameter in self.sites.weights:
            self._connect_parameter(parameter)
        for root in self.sites.makers:
            self._connect_activation(root)

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Repeated blocks share their options and tables."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def _add(
        self, role: Any, owner: Any, options: Sequence[Any], seconds: Any = 0, memory: Any = 0, passing: Any = 0
    ) -> int:
        arrays = (np.zeros(len(options)) + array for array in (seconds, memory, passing))
        self.variables.append(Variable(role, owner, options, *arrays))
        return len(self.variables) - 1

    def _elements(self, value: Value, layouts: Sequence[Layout]) -> np.ndarray:
        sizes = self.sites.factoring.sizes(value)
        return self._once((sizes, layouts), lambda: np.array([self.position.elements(sizes, x) for x in layouts]))

    def _bytes(self, value: Value, layouts: Sequence[Layout]) -> np.ndarray:
        return self._elements(value, layouts) * self.sites.precision.stored(value).itemsize

    def _add_site(self, site: Site) -> int:
        def priced() -> tuple[Any, ...]:
            time = self.sites.factor_number(site.node, self.batch)
            options = layouts_over(self.mesh, time, [REPLICATED, *site.splittable])
            seconds = np.array([self.prices.site(site, option, self.mesh).seconds for option in options])
            passing = sum(
                self._bytes(x.root, tuple(site.input_layout(i, option) for option in options))
                for i, x in enumerate(site.operands)
            ) + sum(
                self._bytes(value, tuple(site.factors.output_layout(i, option) for option in options))
                for i, value in enumerate(site.node.outputs)
            )
            return options, seconds * self.mesh[0], 0, passing

        return self._add("site", site, *self._once(("site", self.prices.kind[site]), priced))

    def _reader(self, site: Site, index: int) -> _End:
        options = self.variables[self._numbers[site]].options

        def layouts() -> tuple[tuple[Layout, ...], ...]:
            return tuple(tuple(f(index, x) for x in options) for f in (site.input_layout, site.gradient_layout))

        return _End(self._numbers[site], *self._once(("reader", self.prices.kind[site], index), layouts))

    def _maker(self, site: Site, output: int) -> _End:
        def layouts() -> tuple[tuple[Layout, ...], ...]:
            made = tuple(site.factors.output_layout(output, x) for x in self.variables[self._numbers[site]].options)
            return made, tuple(map(settled, made))

        return _End(self._numbers[site], *self._once(("maker", self.prices.kind[site], output), layouts))

    def _saves(self, site: Site) -> tuple[frozenset[int], frozenset[int]]:
        _, operands, outputs = self.prices.site(site, self.variables[self._numbers[site]].options[0], self.mesh)
        return operands, outputs

    def _count_saved(self, site: Site) -> None:
        """Charge each saved activation to the first op that needs it, unless its memory is charged already."""
        operands, outputs = self._saves(site)
        precision = self.sites.precision
        saved = [(site.operands[i].root, self._reader(site, i), precision.operand(site, i)) for i in sorted(operands)]
        saved += [(site.node.outputs[i], self._maker(site, i), site.node.outputs[i].dtype) for i in sorted(outputs)]
        for value, end, dtype in saved:
            *parts, base = self._holders(value)
            is_part = len(parts) == 1 and parts[0].node is not None and parts[0].node.op.many
            taken = self._saved.setdefault(base, set())
            if base in self.sites.makers and not (taken & {value, base} if is_part else taken):
                taken.add(value if is_part else base)
                itemsize = min(dtype.itemsize, precision.stored(value).itemsize)
                self.variables[end.variable].memory[:] += self._elements(value, end.values) * itemsize

    def _holders(self, value: Value) -> Iterator[Value]:
        """A value, then the roots whose memory it may share. An op's several parts of one root do not overlap."""
        yield value
        while value in self.sites.makers and (site := self.sites.makers[value][0]).node.op.aliases:
            value = site.operands[0].root
            yield value

    def _link(self, value: Value, source: _End, target: _End, forward: int, backward: bool) -> None:
        """Charge for moving a value so many times, and its gradient the other way."""
        stored, gradient = self.sites.precision.stored(value).itemsize, self.sites.precision.gradient(value).itemsize

        def table() -> np.ndarray:
            seconds = np.zeros((len(source.values), len(target.values)))
            if forward:
                seconds += forward * self.prices.moves(value, stored, self.mesh, source.values, target.values)
            if backward:
                seconds += self.prices.moves(value, gradient, self.mesh, target.grads, source.grads).T
            return seconds * self.mesh[0]

        key = (self.sites.factoring.sizes(value), stored, gradient, source[1:], target[1:], forward, backward)
        seconds = self._once(key, table)
        scope = (source.variable, target.variable)
        if scope[0] > scope[1]:
            scope, seconds = (scope[1], scope[0]), seconds.T
        self.pairs[scope] = self.pairs[scope] + seconds if scope in self.pairs else seconds

    def _hub(self, root: Value) -> _End:
        trained = root in self.sites.trained
        entries = [REPLICATED, *[PARTIAL] * trained]
        if trained or root not in self.sites.weights:
            entries += range(len(self.sites.factoring.sizes(root)))
        options = tuple(layouts_over(self.mesh, self.sites.factor_number(root, self.batch), entries))
        number = self._add("hub", root, options, passing=self._bytes(root, options))
        return _End(number, tuple(map(settled, options)), options)

    def _connect_activation(self, root: Value) -> None:
        source = self._maker(*self.sites.makers[root])
        if self.sites.has_hub(root):
            source, maker = self._hub(root), source
            self._link(root, maker, source, 1, root in self.sites.trained)
        for site, index in self.sites.readers.get(root, ()):
            self._link(root, source, self._reader(site, index), 1, site.operands[index].needs_gradient)

    def _connect_parameter(self, parameter: Value) -> None:
        trained, sizes = parameter in self.sites.trained, self.sites.factoring.sizes(parameter)
        # A row-sparse table is stored as its state is: fetching the other ranks' shares would move all of it.
        sparse = parameter in self.sites.row_sparse
        apart = trained and not sparse
        options = self._once(("storage", len(sizes), apart), lambda: _storages(self.mesh, len(sizes), apart))
        weights, states = zip(*options, strict=True)
        memory, seconds = self._bytes(parameter, weights), np.zeros(len(options))
        if trained:
            assert self.prices.training is not None
            name = self.sites.weights[parameter].name
            copies = len(self.prices.training.slots(name)) + self.sites.precision.has_master(parameter)
            elements, dims = self._elements(parameter, states), self.sites.dims(parameter)
            looked_up = self.prices.looked_up(parameter, self.mesh) if sparse else None
            if looked_up is not None:
                gradient = sum(looked_up) * np.array([RankShare(dims, x, self.position).matrix[1] for x in states])
            memory = memory + (copies * elements + (gradient if sparse else elements)) * parameter.dtype.itemsize
            seconds = self._once(
                ("update", dims, looked_up, self.sites.precision.stored(parameter), self.prices.training.groups[name]),
                lambda: np.array([self.prices.update(parameter, option, self.mesh) for option in options]),
            )
        stored = _End(self._add("storage", parameter, options, seconds, memory), weights, states)
        hub = self._hub(parameter) if self.sites.has_hub(parameter) else None
        if hub and trained:
            self._link(parameter, stored, hub, 0, True)
        for site, index in self.sites.readers.get(parameter, ()):
            reader, gives_gradient = self._reader(site, index), site.operands[index].needs_gradient
            fetches = 1 + (index in self._saves(site)[0])
            self._link(parameter, stored, reader, fetches, gives_gradient and not hub and not sparse)
            if sparse and gives_gradient:
                rows = stored._replace(grads=tuple(self.sites.rows_layout(site, x, self.mesh) for x in states))
                self._link(site.node.outputs[0], rows, self._maker(site, 0), 0, True)
            if hub and gives_gradient:
                self._link(parameter, hub, reader, 0, True)


def _storages(mesh: Mesh, factors: int, state_apart: bool) -> list[Storage]:
    layouts = layouts_over(mesh, REPLICATED, range(REPLICATED, factors))
    return [
        Storage(weight, state)
        for weight in layouts
        for state in (layouts if state_apart else [weight])
        if all(step.move is Move.SLICE for step in steps(weight, state))
    ]

"""The terms' numbers on one mesh, and the problem that any weighing of them gives.

The bytes in the tables are those that are certainly held when a stage's warm-up ends: weights, state, gradients and
saved activations. Their sum is never above a program's real peak.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwright.costmodel.communication import copy_seconds, exposed, route
from shardwright.planner.problem.priced import Priced
from shardwright.planner.problem.terms import (
    ALWAYS,
    Compute,
    End,
    Field,
    Flags,
    InPlace,
    Keep,
    ParameterTerm,
    Redistribution,
    Reduce,
    SavedTwice,
    Send,
    TensorSize,
    Term,
    Tie,
)
from shardwright.planner.search.solver import Scope, Solver

_RULED_OUT = 1e6
"""Seconds that no plan takes. It is finite, since the tables are multiplied by weights that may be zero."""


class _TableEntry(NamedTuple):
    field: Field
    variables: tuple[int, ...]
    array: np.ndarray
    flags: Flags = ALWAYS


class TermGroup(NamedTuple):
    """One family's entries over the same variables."""

    scope: Scope
    shape: tuple[int, ...]
    recompute: int | None
    slots: np.ndarray
    """Each entry's place in a flat array of terms by fields."""
    flags: np.ndarray
    """By level of recomputation and entry."""
    values: np.ndarray
    """By entry and choices."""


class Tables:
    """`kept` has the numbers of each variable's options that are still in question. Choices count among those."""

    def __init__(self, priced: Priced, kept: Sequence[np.ndarray]) -> None:
        self.priced, self.space, self.folding, self.kept = priced, priced.space, priced.folding, kept
        self.effort = 0
        """Counts the entries that were made and compared, as a measure of time that is the same in every run."""
        self._groups: dict[int | None, list[TermGroup]] = {}
        self._moves: dict[Hashable, np.ndarray] = {}
        self._solvers: dict[Hashable, Solver] = {}

    @cached_property
    def sizes(self) -> list[int]:
        return list(map(len, self.kept))

    def _move(self, tensor: TensorSize, source: End, target: End) -> np.ndarray:
        moves, kept = (
            self.space.moves(source, target, len(tensor.sizes)),
            (self.kept[source.variable], self.kept[target.variable]),
        )
        if (key := (tensor, moves, *(x.tobytes() for x in kept))) not in self._moves:
            self._moves[key] = moves.seconds(
                self.priced.grid, tensor.sizes, self.priced.timed(tensor.batch), tensor.itemsize, *kept
            )
        return self._moves[key]

    def _gathers(self, tensor: TensorSize, source: End, target: End) -> np.ndarray:
        moves = self.space.moves(source, target, len(tensor.sizes))
        return moves.only_gathers(self.kept[source.variable], self.kept[target.variable])

    def _bytes(self, tensor: TensorSize, end: End) -> np.ndarray:
        return self.priced.nbytes(tensor, end)[self.kept[end.variable]]

    def entries(self, term: Term) -> Iterator[_TableEntry]:
        priced, grid = self.priced, self.priced.grid
        match term:
            case Compute(shardable, again):
                both, forward = priced.compute(shardable)[self.kept[shardable]].T
                yield from (
                    _TableEntry(Field.EACH, (shardable,), both),
                    _TableEntry(Field.EACH, (shardable,), forward, again),
                )
                if (within := priced.kept_within(shardable)[self.kept[shardable]]).any():
                    yield _TableEntry(Field.SAVED, (shardable,), within, tuple(1 - x for x in again))
            case Redistribution(tensor, source, target, times, if_gathered, cover):
                pair, seconds = (source.variable, target.variable), self._move(tensor, source, target)
                if cover:
                    seconds = exposed(seconds, cover * priced.spare(target.variable)[self.kept[target.variable], 0])
                yield _TableEntry(Field.EACH, pair, seconds, times)
                if source.side == "weight" and (keeps := priced.kept(pair[0])[self.kept[pair[0]], None]).any():
                    again, copy = tuple(x - 1 for x in times), self._bytes(tensor, target) * (seconds > 0)
                    yield _TableEntry(Field.EACH, pair, -seconds * keeps, again)
                    yield _TableEntry(Field.STATE, pair, copy * keeps, again)
                if any(if_gathered):
                    yield _TableEntry(Field.EACH, pair, seconds * self._gathers(tensor, source, target), if_gathered)
            case InPlace(stored, read):
                rows, columns = (self.space.layouts(x)[self.kept[x.variable]] for x in (stored, read))
                differ = (rows[:, None] != columns).any(-1)
                yield _TableEntry(Field.EACH, (stored.variable, read.variable), differ * _RULED_OUT)
            case Keep(tensor, end, None, when, field):
                yield _TableEntry(field, (end.variable,), self._bytes(tensor, end), when)
            case Keep(tensor, end, End() as source, when):
                held = np.where(
                    self._gathers(tensor, source, end), self._bytes(tensor, source)[:, None], self._bytes(tensor, end)
                )
                yield _TableEntry(Field.SAVED, (source.variable, end.variable), held, when)
            case SavedTwice(tensor, source, target, when):
                is_new = (self._move(tensor, source, target) > 0) & ~self._gathers(tensor, source, target)
                yield _TableEntry(
                    Field.SAVED, (source.variable, target.variable), is_new * self._bytes(tensor, target), when
                )
            case ParameterTerm(storage):
                found = priced.store(storage)[:, self.kept[storage]]
                yield from (
                    _TableEntry(field, (storage,), found[field]) for field in (Field.EACH, Field.ONCE, Field.STATE)
                )
            case Reduce(storage, source, cover):
                parameter, pair = self.folding.variables[storage].owner, (source.variable, storage)
                tensor, sent = (
                    self.folding.tensor(parameter, x)
                    for x in (parameter.dtype, priced.graph.precision.reduced(parameter))
                )
                deferred = priced.deferred(storage)[self.kept[storage]]
                seconds, nbytes = self._move(sent, source, End(storage, "state")), self._bytes(tensor, source)
                if cover:
                    seconds = exposed(
                        seconds, cover * priced.spare(source.variable)[self.kept[source.variable], 1, None]
                    )
                adding = self.folding.prices.deferral(parameter, nbytes / tensor.itemsize)
                yield _TableEntry(Field.EACH, pair, np.where(deferred, adding[:, None], seconds))
                if deferred.any():
                    yield from (
                        _TableEntry(Field.ONCE, pair, seconds * deferred),
                        _TableEntry(Field.STATE, pair, nbytes[:, None] * deferred),
                    )
            case Send(tensor, end, stages, receives):
                nbytes, sharing = (
                    self._bytes(tensor, end),
                    grid.route(self.space.masks(end)[1][self.kept[end.variable]]),
                )
                share = np.ceil(nbytes / tensor.itemsize / sharing.members) * tensor.itemsize
                gathering = (sharing.collective(nbytes - share) + copy_seconds(grid.cluster, share)) * (
                    sharing.members > 1
                )
                yield _TableEntry(
                    Field.EACH,
                    (end.variable,),
                    route(grid.cluster, grid.mesh, stages).direct(share) + receives * gathering,
                )
            case Tie(storage, stages):
                parameter = self.folding.variables[storage].owner
                nbytes = self._bytes(self.folding.tensor(parameter, parameter.dtype), End(storage, "state"))
                yield _TableEntry(Field.ONCE, (storage,), route(grid.cluster, grid.mesh, stages).all_reduce(nbytes))

    def groups(self, family: int | None, terms: Sequence[int] = ()) -> list[TermGroup]:
        """A family's; or with None, those of some terms that have none."""
        if family is not None and family in self._groups:
            return self._groups[family]
        numbers = terms if family is None else [i for i, (own, _) in enumerate(self.folding.terms) if own == family]
        by_scope: dict[Scope, list[tuple[int, Flags, np.ndarray]]] = defaultdict(list)
        for number in numbers:
            for field, variables, array, flags in self.entries(self.folding.terms[number][1]):
                if len(variables) == 2 and variables[0] >= variables[1]:
                    array = array.T if variables[0] > variables[1] else array.diagonal()
                by_scope[tuple(sorted(set(variables)))].append((number * len(Field) + field, flags, array))
        recompute = None if family is None else self.folding.families[family].recompute
        levels = [0] if recompute is None else self.space.options[recompute][self.kept[recompute], 0]
        found = self._groups[family] = []
        for scope, entries in by_scope.items():
            slots, flags_, arrays = map(np.array, zip(*entries, strict=True))
            found.append(
                TermGroup(
                    scope,
                    arrays.shape[1:],
                    recompute,
                    slots,
                    flags_.T[levels].astype(float),
                    arrays.reshape(len(slots), -1),
                )
            )
            self.effort += 4 * arrays.size + 20000
        return found

    def every_group(self, weights: np.ndarray) -> list[TermGroup]:
        apart = [
            i for i, (family, _) in enumerate(self.folding.terms[: len(weights)]) if family is None and weights[i].any()
        ]
        return [
            *(x for family in range(len(self.folding.families)) for x in self.groups(family)),
            *self.groups(None, apart),
        ]

    def problem(self, groups: Sequence[TermGroup], weights: np.ndarray) -> dict[Scope, np.ndarray]:
        """`weights` is by term and field. If memory has no weight, nothing is recomputed that need not be."""
        flat, tables = weights.ravel(), dict[Scope, np.ndarray]()
        levels = None if weights[:, Field.SAVED].any() else 1
        for scope, shape, recompute, slots, flags, values in groups:
            factors = flags[:levels] * flat[slots]
            if recompute is not None and len(factors) > 1 and (factors != factors[0]).any():
                # Those variables are made last, so the scope stays in order.
                scope, table = (*scope, recompute), (values.T @ factors.T).reshape(*shape, -1)
            elif factors[0].any():
                table = (factors[0] @ values).reshape(shape)
            else:
                continue
            tables[scope] = tables[scope] + table if scope in tables else table
        return tables

    def solver(self, tables: dict[Scope, np.ndarray]) -> Solver:
        if (key := tuple(tables)) not in self._solvers:
            self._solvers[key] = Solver(self.sizes, key)
        self.effort += self._solvers[key].entries + 10000 * len(tables)
        return self._solvers[key]

    def values(self, groups: Sequence[TermGroup], choices: Sequence[int], terms: int) -> np.ndarray:
        """What some choices give, by term and field."""
        found = np.zeros(terms * len(Field))
        for scope, shape, recompute, slots, flags, values in groups:
            at = choices[scope[0]] * shape[1] + choices[scope[1]] if len(scope) > 1 else choices[scope[0]]
            np.add.at(found, slots, values[:, at] * flags[0 if recompute is None else choices[recompute]])
        return found.reshape(terms, len(Field))

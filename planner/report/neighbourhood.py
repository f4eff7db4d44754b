"""One op's part of the search cost: the collectives that it causes, and its other strategies' prices.

Everything around the op is held fixed: its neighbours' strategies, the shared layouts, and how its parameters are
stored.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from shardwright.costmodel.communication import redistribution_seconds
from shardwright.costmodel.grid import op_patterns
from shardwright.planner.plan.explanation import CollectiveEntry, StrategyPrice
from shardwright.planner.plan.record import op_entry
from shardwright.planner.problem.priced import Priced
from shardwright.planner.problem.space import Space
from shardwright.planner.problem.tables import Tables
from shardwright.planner.problem.terms import Compute, End, Field, Redistribution, Reduce, TensorSize, Term
from shardwright.planner.report.slicing import operand_name, output_name, strategy
from shardwright.strategies import redistribute
from shardwright.strategies.layout import REPLICATED, Position
from shardwright.strategies.op_graph import ShardableOp

_ALTERNATIVES = 3
_MOST_OPTIONS = 256  # beyond so many, only those that differ along one or two axes are priced
_LOCAL = (redistribute.Move.SLICE, redistribute.Move.KEEP_ONE)


class _Counted(NamedTuple):
    term: Term
    times: int
    level: int
    """Of its block's recomputation."""


def _ends(term: Term) -> list[End]:
    return [x for x in term if isinstance(x, End)]


def _filed_under(term: Term) -> set[int]:
    if isinstance(term, Compute | Reduce):
        return {term.shardable if isinstance(term, Compute) else term.storage}
    return {x.variable for x in _ends(term)}


def _is_handover(term: Term, variable: int) -> bool:
    """Whether it is about an op's output on its way straight to a reader, and so belongs to the reader's block."""
    ends = _ends(term)
    return any(x[:2] == (variable, "output") for x in ends) and any(x.side == "input" for x in ends)


class Neighbourhoods:
    """`priced` has one option for each variable, the plan's."""

    def __init__(self, priced: Priced) -> None:
        self._priced, self._folding, self._graph, self._mesh = priced, priced.folding, priced.graph, priced.grid.mesh
        self._touching: list[dict[int, list[_Counted]]] = []
        """By unit and variable."""
        for family, terms in self._folding.units:
            recompute = self._folding.families[family].recompute
            level = 0 if recompute is None else int(priced.space.options[recompute][0, 0])
            own: dict[int, list[_Counted]] = defaultdict(list)
            for number, times in terms.items():
                term = self._folding.terms[number][1]
                for variable in _filed_under(term):
                    own[variable].append(_Counted(term, times, level))
            self._touching.append(own)
        self._tables: dict[int, Tables] = {}
        self._options: dict[Hashable, np.ndarray] = {}

    def _unit(self, shardable: ShardableOp) -> int:
        return self._folding.unit_of_block[self._folding.block_of(shardable)]

    def _reading_units(self, shardable: ShardableOp) -> tuple[int, ...]:
        readers = (self._graph.readers.get(x, ()) for x in shardable.node.outputs)
        return tuple(dict.fromkeys(self._unit(x[0][0]) for x in readers if len(x) == 1))

    def _owned(self, shardable: ShardableOp) -> tuple[int, ...]:
        """Its operands that are parameters which it is the first to read."""
        weights, readers = self._graph.weights, self._graph.readers
        return tuple(
            i for i, x in enumerate(shardable.operands) if x.root in weights and readers[x.root][0] == (shardable, i)
        )

    def key(self, shardable: ShardableOp) -> Hashable:
        """Ops with the same key have the same figures."""
        return (
            self._folding.of_op[shardable],
            self._unit(shardable),
            self._reading_units(shardable),
            self._owned(shardable),
        )

    def _reductions(self, shardable: ShardableOp) -> Iterator[tuple[int, Reduce]]:
        for index in self._owned(shardable):
            root = shardable.operands[index].root
            own = self._touching[self._folding.unit_of_parameter.get(root, self._unit(shardable))]
            yield from ((index, x.term) for x in own[self._folding.of_storage[root]] if isinstance(x.term, Reduce))

    def _terms(self, shardable: ShardableOp) -> list[_Counted]:
        variable = self._folding.of_op[shardable]
        return [
            *(x for x in self._touching[self._unit(shardable)][variable] if not _is_handover(x.term, variable)),
            *(
                x
                for unit in self._reading_units(shardable)
                for x in self._touching[unit][variable]
                if _is_handover(x.term, variable)
            ),
            *(_Counted(term, 1, 0) for _, term in self._reductions(shardable)),
        ]

    def is_recomputed(self, shardable: ShardableOp) -> bool:
        return any(isinstance(x.term, Compute) and x.term.again[x.level] for x in self._terms(shardable))

    def collectives(self, shardable: ShardableOp) -> list[CollectiveEntry]:
        """A move between two ops counts for the one that receives. Seconds are for one call, overlapped or not."""
        variable, count, found = self._folding.of_op[shardable], self._mesh[0], list[CollectiveEntry]()
        for term, times, level in self._touching[self._unit(shardable)][variable]:
            if isinstance(term, Redistribution) and (subject := self._subject(shardable, term)):
                steps = self._steps(term.tensor, term.source, term.target)
                only_gathers = [step.move for step in steps] == [redistribute.Move.ALL_GATHER]
                turns = term.times[level] + term.if_gathered[level] * only_gathers
                turns = 1 if term.source.side == "weight" and self._priced.kept(term.source.variable)[0] else turns
                phase = "forward and backward" if turns > 1 else subject[1]
                found += self._described(term.tensor, steps, subject[0], phase, times * turns * count)
        for index, (storage, source, _) in self._reductions(shardable):
            root, name, state = shardable.operands[index].root, operand_name(shardable, index), End(storage, "state")
            precision = self._graph.precision
            gradient, weight = (
                self._folding.tensor(root, x) for x in (precision.reduced(root), precision.stored(root))
            )
            times = 1 if self._priced.deferred(storage)[0] else count
            steps = self._steps(gradient, source, state)
            found += self._described(gradient, steps, f"gradient of {name}", "backward", times)
            found += self._described(weight, self._steps(weight, state, End(storage, "weight")), name, "update", 1)
        return sorted(found, key=lambda x: "fbu".index(x.phase[0]))

    def _subject(self, shardable: ShardableOp, move: Redistribution) -> tuple[str, str] | None:
        """What it moves and when, if it counts for this op."""
        variable, source, target = self._folding.of_op[shardable], move.source, move.target
        if target[:2] == (variable, "input"):
            return operand_name(shardable, target.number), "forward"
        if source[:2] == (variable, "output") and target.side == "shared":
            return output_name(shardable, source.number), "forward"
        if target[:2] == (variable, "output gradient"):
            return f"gradient of {output_name(shardable, target.number)}", "backward"
        if source[:2] == (variable, "input gradient") and target.side == "shared gradient":
            return f"gradient of {operand_name(shardable, source.number)}", "backward"
        return ("gradient of the rows", "backward") if source.variable == variable and target.side == "rows" else None

    def _steps(self, tensor: TensorSize, *ends: End) -> tuple[redistribute.LayoutStep, ...]:
        timed, space = self._priced.timed(tensor.batch), self._priced.space
        return redistribute.steps(*((timed, *space.layouts(end)[0].tolist()) for end in ends))

    def _described(
        self, tensor: TensorSize, steps: tuple[redistribute.LayoutStep, ...], subject: str, phase: str, times: int
    ) -> Iterator[CollectiveEntry]:
        position, cluster, (sizes, _, itemsize) = Position.fullest(self._mesh), self._priced.grid.cluster, tensor
        for move, axes, source, target in steps:
            if move not in _LOCAL and times and (ranks := math.prod(self._mesh[axis] for axis in axes)) > 1:
                yield CollectiveEntry(
                    kind=move.value.replace("_", "-"),
                    of=subject,
                    phase=phase,
                    ranks=ranks,
                    bytes=int(max(position.elements(sizes, x) for x in (source, target)) * itemsize),
                    times=int(times),
                    seconds=_short(redistribution_seconds(cluster, position, sizes, itemsize, source, target)),
                )

    def _options_of(self, shardable: ShardableOp) -> np.ndarray:
        """The plan's first; then the others, less those with a cut that makes no shard smaller."""
        variable, priced = self._folding.of_op[shardable], self._priced
        chosen = priced.space.options[variable]
        if (key := (self._graph.kinds[shardable], chosen.tobytes())) not in self._options:
            entries = tuple(dict.fromkeys([*shardable.splittable, *(x for x in chosen[0].tolist() if x >= 0)]))
            per_axis = ([REPLICATED, *entries * (length > 1)] for length in self._mesh[1:])
            every = np.array(list(itertools.product(*per_axis)), np.int64)
            changes = (every != chosen).sum(1)
            others = every[(changes > 0) & ((changes <= 2) | (len(every) <= _MOST_OPTIONS))]
            timed = priced.timed(self._graph.factor_number(shardable.node, self._graph.batch))
            useful = priced.grid.shrinks(shardable.factors.sizes, timed, op_patterns(shardable.factors, others))
            self._options[key] = np.vstack([chosen, others[useful]])
        return self._options[key]

    def _figures(self, shardable: ShardableOp) -> np.ndarray:
        """By option: a step's seconds of compute and of communication, and the bytes saved for a micro-batch."""
        variable, space, options = self._folding.of_op[shardable], self._priced.space, self._options_of(shardable)
        if variable not in self._tables:
            every, kept = list(space.options), [np.zeros(1, int)] * len(space.options)
            every[variable], kept[variable] = options, np.arange(len(options))
            self._tables[variable] = Tables(Priced(Space(self._folding, space.axes, every), self._priced.grid), kept)
        found, weights = np.zeros((3, len(options))), {Field.EACH: self._mesh[0], Field.ONCE: 1, Field.SAVED: 1}
        for term, times, level in self._terms(shardable):
            for field, variables, array, flags in self._tables[variable].entries(term):
                row = 2 if field is Field.SAVED else 0 if isinstance(term, Compute) else 1
                values = array.diagonal() if variables == (variable, variable) else array.ravel()
                found[row] += values * (times * flags[level] * weights.get(field, 0))
        return found

    def prices(self, shardable: ShardableOp) -> tuple[StrategyPrice, list[StrategyPrice], int]:
        """The op's strategy, the fastest others, and how many were priced."""
        options, (compute, communication, saved) = self._options_of(shardable), self._figures(shardable)
        timed = self._graph.factor_number(shardable.node, self._graph.timing(self._mesh).batch)

        def entry(number: int) -> StrategyPrice:
            assignment = (timed, *options[number].tolist())
            return StrategyPrice(
                axes=op_entry(shardable, assignment),
                strategy=strategy(self._graph, shardable, assignment, self._mesh),
                compute=_short(compute[number]),
                communication=_short(communication[number]),
                saved_bytes=int(saved[number]),
            )

        fastest = np.argsort((compute + communication)[1:], kind="stable")[:_ALTERNATIVES] + 1
        return entry(0), list(map(entry, fastest.tolist())), len(options)


def _short(seconds: float) -> float:
    return float(f"{seconds:.6g}")

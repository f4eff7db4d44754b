"""The loads of an op's instructions as products of its factors' sizes, so that one lowering prices many strategies."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import numpy as np

from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.communication import exposed
from shardwright.costmodel.grid import LayoutGrid
from shardwright.costmodel.prices import Load, bytes_received, compute_seconds, loads_of, matrix_flops, usual_ones
from shardwright.program import ops
from shardwright.program.instructions import Instruction, KernelCall
from shardwright.strategies.layout import Mesh
from shardwright.strategies.redistribute import Move

_EXPONENTS = np.array([0.0, 1, 2, 3, -1])  # the rows that each expert gets fall with the number of experts


class Sent(NamedTuple):
    move: Move
    factors: tuple[int, ...]
    """Those whose axes its group spans."""
    waits: bool
    """Whether it waits for the host."""


class Lowered(NamedTuple):
    extents: np.ndarray
    slots: tuple[int, ...]
    """For each term, its place among all instructions' loads. A collective's bytes take its first load's place."""
    terms: np.ndarray
    collectives: tuple[Sent | None, ...]
    forward: tuple[bool, ...]
    flops: float

    @classmethod
    def of(cls, cluster: Cluster, mesh: Mesh, extents: Sequence[int], instructions: Sequence[Instruction]) -> Self:
        """Axis 1 + f of the mesh stands for the axes that cut factor f."""
        terms: list[tuple[int, float]] = []
        collectives: list[Sent | None] = []
        instructions = [x for x, is_usual in zip(instructions, usual_ones(instructions), strict=True) if is_usual]
        for number, x in enumerate(instructions):
            if isinstance(x, KernelCall) and ops.is_collective(x):
                move, nbytes, waits = bytes_received(mesh, x)
                collectives.append(Sent(move, tuple(axis - 1 for axis in ops.axes_of_call(x.op, x.attributes)), waits))  # type: ignore[operator]
                terms.append((number * len(Load), nbytes))
            else:
                collectives.append(None)
                terms += [(number * len(Load) + load, amount) for load, amount in loads_of(cluster, x)]
        return cls(
            np.array(extents, float),
            tuple(slot for slot, _ in terms),
            np.array([amount for _, amount in terms], float),
            tuple(collectives),
            tuple(x.origin.phase == "forward" for x in instructions),
            sum(map(matrix_flops, instructions)),
        )

    @property
    def form(self) -> Hashable:
        return self.slots, self.collectives, self.forward


class Template:
    def __init__(self, base: Lowered) -> None:
        self.base, self.known = base, np.zeros(len(base.extents), bool)
        self.exponents = np.zeros((len(base.extents), len(base.terms)))
        self.spread = np.zeros((len(base.terms), len(base.collectives) * len(Load)))
        self.spread[np.arange(len(base.terms)), list(base.slots)] = base.terms
        self.passes = np.array([[1, forward] for forward in base.forward], float).reshape(-1, 2)
        moves = (x and x.move for x in base.collectives)
        self._beside = np.array([x in (Move.ALL_GATHER, Move.REDUCE_SCATTER) for x in moves], bool)
        """Within an op, these are of one block while another is computed."""
        self._merged: tuple[np.ndarray, np.ndarray] | None = None

    def unknown(self, extents: np.ndarray) -> list[int]:
        """The factors whose exponents it needs for these, and lacks."""
        return [] if self.known.all() else np.flatnonzero(~self.known & (extents != self.base.extents).any(0)).tolist()

    def learn(self, factor: int, probe: Lowered) -> bool:
        """Says whether every term is exactly a power of the factor. The nearest powers are noted in any case."""
        self._merged = None
        ratio = probe.extents[factor] / self.base.extents[factor]
        if probe.form != self.base.form or ratio in (0, 1):
            return False
        powers = self.base.terms * ratio ** _EXPONENTS[:, None]
        self.exponents[factor] = _EXPONENTS[abs(powers - probe.terms).argmin(0)]
        self.known[factor] = np.isclose(powers, probe.terms, 1e-11, 0).any(0).all()
        return bool(self.known[factor])

    def ratios(self, extents: np.ndarray) -> np.ndarray:
        """Their logarithms."""
        return np.log(np.maximum(extents, 1e-30) / np.maximum(self.base.extents, 1e-30))

    def _loads(self, extents: np.ndarray) -> np.ndarray:
        """Terms with the same exponents are added up beforehand, which leaves about a tenth of them."""
        if self._merged is None:
            exponents, kinds = np.unique(self.exponents, axis=1, return_inverse=True)
            self._merged = exponents, np.eye(exponents.shape[1])[kinds.ravel()].T @ self.spread
        exponents, spread = self._merged
        return (np.exp(self.ratios(extents) @ exponents) @ spread).reshape(len(extents), -1, len(Load))

    def seconds(self, grid: LayoutGrid, extents: np.ndarray, patterns: np.ndarray) -> np.ndarray:
        """Forward and backward together, and forward alone."""
        loads, cluster = self._loads(extents), grid.cluster
        seconds = compute_seconds(cluster, loads)
        for number, sent in enumerate(self.base.collectives):
            if sent is not None:
                way = grid.route(np.bitwise_or.reduce(patterns[:, sent.factors], 1))
                seconds[:, number] = way.seconds(sent.move, loads[:, number, 0]) + sent.waits * cluster.host_wait
        if not (cluster.target.can.overlaps and self._beside.any()):
            return seconds @ self.passes
        computing = seconds * np.array([x is None for x in self.base.collectives]) @ self.passes
        return seconds * ~self._beside @ self.passes + exposed(seconds * self._beside @ self.passes, computing)

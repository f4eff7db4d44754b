"""What the search enumerates outside the solver: stage counts, meshes, micro-batch counts and schedules."""

import bisect
import itertools
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.costmodel.grid import LayoutGrid
from shardwright.graph.ops.attention import RING, attention
from shardwright.graph.place import cut
from shardwright.planner.problem.fixing import Axes, Fix, Role, divisors, space_meshes
from shardwright.planner.problem.folding import Folding
from shardwright.planner.problem.pins import Pins
from shardwright.planner.problem.priced import Priced
from shardwright.planner.problem.roles import Roles
from shardwright.planner.problem.terms import End
from shardwright.planner.search.cuts import Arrangement, allowed_cuts, balanced
from shardwright.planner.search.evaluator import Evaluator
from shardwright.planner.search.lower_bounds import LowerBounds
from shardwright.planner.search.schedules import PipelineSchedule, Schedules
from shardwright.program.pipeline import Pipeline
from shardwright.program.ring import can_deal
from shardwright.strategies.blocks import alike, find_blocks
from shardwright.strategies.layout import REPLICATED

MOST_INTERLEAVE, MOST_MICRO_BATCHES = 8, 1 << 16
BASELINES = ("data", "fsdp", "tensor", "pipeline")


def check_micro_batches(count: int) -> None:
    """Simulating a step, and building it, take time and memory for each."""
    if count > MOST_MICRO_BATCHES:
        raise ShardwrightError(
            f"{count:,} micro-batches are more than the limit of {MOST_MICRO_BATCHES:,}. Use fewer, or a smaller batch."
        )


class Wanted(NamedTuple):
    """A part of the search space."""

    fix: Fix = Fix()
    role: Role = "any"
    """Of every axis, unless `fix` gives them roles."""
    most_axes: int = 3

    @classmethod
    def baseline(cls, name: str, ranks: int) -> "Wanted":
        if name == "tensor":
            return cls(Fix(pipeline=1), "model", 2)
        return cls(
            Fix(pipeline=ranks) if name == "pipeline" else Fix(data=ranks, pipeline=1, zero=3 * (name == "fsdp"))
        )


class Configuration(NamedTuple):
    stages: int
    axes: Axes
    micro_batches: int


class Configurations:
    def __init__(self, evaluator: Evaluator, pins: Pins, micro_batches: int | None) -> None:
        self.evaluator, self.pins, self.micro_batches = evaluator, pins, micro_batches
        self.graph, self.cluster = evaluator.prices.graph, evaluator.cluster
        spans = find_blocks(self.graph)
        self.folding = Folding(
            evaluator.prices, alike(self.graph, [x[:2] for x in spans], pins.marks()) if pins else spans
        )
        self.roles, self.lower_bounds, self._cuts = (
            Roles(self.folding),
            LowerBounds(self.folding),
            allowed_cuts(self.folding),
        )
        self.ports = sum(x.size * x.dtype.itemsize for x in self.graph.model.inputs.values())
        """Bytes that every rank holds, beside what the tables count."""
        self._arrangements: dict[Hashable, list[Arrangement]] = {}
        self._schedules: dict[Hashable, Schedules] = {}

    @property
    def most_chunks(self) -> int:
        return max(len(self._cuts) - 1, 1)

    def stage_counts(self, wanted: Wanted) -> list[int]:
        fix = wanted.fix
        least = 2 if (fix.interleave or 1) > 1 or fix.schedule == "zero-bubble" else 1
        counts = [x for x in divisors(self.cluster.devices) if least <= x <= self.most_chunks // (fix.interleave or 1)]
        return [x for x in counts if fix.pipeline in (None, x)]

    def axes(self, wanted: Wanted, stages: int) -> Iterator[Axes]:
        """Fewest first. The outermost of three axes cuts the batch, unless each has one use, as each of four must."""
        ranks = self.cluster.devices // stages
        if wanted.fix.has_roles:
            yield from wanted.fix.axes(ranks, self.roles.usable)
        elif ranks == 1:
            yield Axes((1,), ("none",))
        else:
            for count in range(1, wanted.most_axes + 1):
                roles: tuple[Role, ...] = ("data", wanted.role, wanted.role) if count == 3 else (wanted.role,) * count
                yield from (Axes(lengths, roles) for lengths in space_meshes(ranks, count))
            if wanted.role == "any":
                yield from (
                    x for x in wanted.fix.axes(ranks, self.roles.usable) if len(x.roles) > 2 + (x.roles[0] == "data")
                )

    @cached_property
    def rows(self) -> int:
        """How many micro-batches there can be."""
        return max(int(self.graph.batch.size), 1) if self.graph.batch and self.graph.can_micro_batch else 1

    def counts(self, wanted: Wanted, axes: Axes) -> list[int]:
        """Of micro-batches, rising."""
        if wanted.fix.micro_batch:
            batch = self.graph.batch.size if self.graph.batch else 1
            count, rest = divmod(batch, wanted.fix.micro_batch * axes.length_of("data", "expert"))
            check_micro_batches(count)
            return [count] if not rest and count <= self.rows and self.micro_batches in (None, count) else []
        if self.micro_batches:
            return [self.micro_batches]
        most = min(max(self.rows // axes.length_of("data", "expert"), 1), MOST_MICRO_BATCHES)
        return [x for x in sorted({*divisors(self.rows), 2, 4, 8, 16}) if x <= most]

    def _by_layers(self, stages: int, interleave: int) -> Arrangement:
        """A layer is a block with attention, or else any that repeats. If they do not divide among the chunks, the
        embedding and the head count as one each."""
        spans, chunks = self.folding.spans, stages * interleave
        repeated = {x.like for x in spans if x.like != x.start}
        layers = [any(op.node.op is attention for op in self.graph.ops[x.start : x.stop]) for x in spans]
        layers = layers if any(layers) else [x.like in repeated for x in spans]
        if sum(layers) % chunks:
            layers[0] = layers[-1] = True
        firsts = np.flatnonzero(layers).tolist()
        wanted = [firsts[cut(len(firsts), chunks, x)[0]] for x in range(1, chunks)]
        starts = [0, *(self._cuts[bisect.bisect_left(self._cuts, x)] for x in wanted), len(spans)]
        if starts != sorted(set(starts)):
            raise ShardwrightError(
                f"the plan fixes layers=even, and the model's {len(firsts)} layers do not fill {chunks} chunks. Use "
                "fewer stages, or leave layers out."
            )
        return Arrangement(self.folding, stages, starts)

    def _arranged(self, stages: int, interleave: int) -> list[Arrangement]:
        if (stages, interleave) not in self._arrangements:
            folding, lower_bounds, ways = self.folding, self.lower_bounds, [(0, len(self._cuts) - 1)]
            if stages > 1:
                families = [folding.units[unit].family for unit in folding.unit_of_block]
                seconds, nbytes = (
                    (lower_bounds.compute + lower_bounds.update)[families] + 1e-12,
                    lower_bounds.state[families],
                )
                for parameter, blocks in folding.spread.items():
                    nbytes[blocks[:1] + blocks[1:][-1:]] += lower_bounds.state[
                        folding.units[folding.unit_of_parameter[parameter]].family
                    ]
                totals = (np.append(0, x.cumsum())[self._cuts].tolist() for x in (seconds, nbytes))
                speeds, limits = self.evaluator.stages(stages)
                ways = balanced(*totals, speeds.tolist(), (limits / limits.max()).tolist(), interleave)  # type: ignore[call-arg,assignment]
            self._arrangements[stages, interleave] = [
                Arrangement(folding, stages, [self._cuts[x] for x in way]) for way in ways
            ]
        return self._arrangements[stages, interleave]

    def schedules(self, fix: Fix, stages: int, count: int) -> Schedules:
        if (key := (stages, count, fix.schedule, fix.interleave, fix.layers)) not in self._schedules:
            is_even = fix.layers == "even" and stages > 1
            overlapping = stages > 1 and count > 1
            interleaves = range(
                1, min(self.most_chunks // stages, MOST_INTERLEAVE if overlapping and not is_even else 1) + 1
            )
            splits = [False, True] if overlapping and self.evaluator.prices.training else [False]
            splits = (
                [fix.schedule == "zero-bubble" and self.evaluator.prices.training is not None]
                if fix.schedule
                else splits
            )
            found = [
                PipelineSchedule(arrangement, pipeline, pipeline.turns(count, self.lower_bounds.weights_share))
                for interleave, splits_backward in itertools.product(
                    [fix.interleave] if fix.interleave else interleaves, splits
                )
                for pipeline in [Pipeline(stages, interleave, splits_backward)]
                for arrangement in (
                    [self._by_layers(stages, interleave)] if is_even else self._arranged(stages, interleave)
                )
            ]
            speeds, limits = self.evaluator.stages(stages)
            self._schedules[key] = Schedules(found, count, speeds, limits - self.ports)
            self._schedules[key].mark_overfull(self.lower_bounds.state * stages / self.cluster.devices)
        return self._schedules[key]

    def priced(self, fix: Fix, configuration: Configuration) -> Priced:
        return Priced(
            self.roles.space(configuration.axes.roles, fix),
            LayoutGrid(self.cluster, (configuration.micro_batches, *configuration.axes.lengths)),
        )

    def offered(self, priced: Priced, configuration: Configuration, variable: int) -> np.ndarray:
        """Which of a variable's options are in the space: those that meet the pins, less those with a cut that makes no
        shard smaller, and with a gathered weight kept only where its gather can run beside compute."""
        (role, owner), space, graph = self.folding.variables[variable], priced.space, self.graph
        options = space.options[variable]
        allowed = (
            self.pins.allowed(owner, options, configuration.axes.lengths)
            if role == "op"
            else np.ones(len(options), bool)
        )
        useful = allowed
        if role == "storage" and configuration.micro_batches == 1:
            can_keep = self.cluster.target.can.overlaps & (options[:, : space.axes] >= 0).any(1)
            allowed = useful = allowed if options[:, -1].all() else (options[:, -1] == 0) | can_keep
        if role == "op":
            sizes, timed = owner.factors.sizes, priced.timed(graph.factor_number(owner.node, graph.batch))
            useful = useful & priced.shrinks(sizes, timed, variable)
            if owner.factors.joints and (joint := owner.factors.joints[0]).method == RING:
                members = priced.grid.parts[space.joined(variable)]
                useful = useful & can_deal(sizes[joint.first], members) & can_deal(sizes[joint.second], members)
        elif role != "recompute" and configuration.axes.roles[-1] in ("any", "model") and not self.pins:
            timed = priced.timed(graph.factor_number(owner, graph.batch)) if role == "shared" else REPLICATED
            useful = useful & priced.shrinks(
                graph.factoring.sizes(owner), timed, End(variable, "shared" if role == "shared" else "state")
            )
        return useful if useful.any() else allowed

"""The search: the best plan of the space or of a part of it, beside the baselines, with the simulator's last word."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from shardwright.common.errors import DoesNotFit, ShardwrightError
from shardwright.common.units import bytes_text
from shardwright.costmodel.choices import Prices
from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.cluster_schema import MOST_DEVICES
from shardwright.planner.problem.costing import costed
from shardwright.planner.problem.fixing import DEGREES, Fix
from shardwright.planner.problem.pins import Pins
from shardwright.planner.problem.roles import weight_factors
from shardwright.planner.search.branching import Branching, Budget
from shardwright.planner.search.configurations import BASELINES, Configurations, Wanted, check_micro_batches
from shardwright.planner.search.evaluator import Candidate, Evaluator
from shardwright.planner.search.fitting import Solution
from shardwright.planner.search.propagation import propagate
from shardwright.program.sharding import Sharding
from shardwright.program.update import Training
from shardwright.strategies.shardable import ShardableGraph

_EFFORT, _BASELINE_EFFORT = 3e9, 3e7
"""The first is about a minute's."""
_FINALISTS, _NEAR = 3, 1.005
"""The simulator chooses among the last so many plans found, of those so near to the bound."""
_PIECES, _NOTABLE = (2, 4), 0.01
"""Into which matmuls may be cut, if communication takes such a share of a step."""
_ROOM = 1.25  # a layout that does not fit is priced within this many times the least memory found


class Outcome(NamedTuple):
    """The best of a part of the space, or its leanest if none fits; and a bound on the cost of any that fits."""

    candidate: Candidate
    fits: bool
    bound: float
    is_cut_short: bool = False


def _cuts_weights(graph: ShardableGraph, sharding: Sharding) -> bool:
    matmuls = ((x, assignment) for x, assignment in sharding.assignments.items() if x.node.op.multiplies)
    return any(not weight_factors(graph, x).isdisjoint(assignment) for x, assignment in matmuls)


def _order(candidate: Candidate) -> tuple[float, float]:
    return candidate.estimate.step_time, candidate.cost


class Search:
    def __init__(
        self,
        graph: ShardableGraph,
        cluster: Cluster,
        training: Training | None,
        memory_limit: int | None = None,
        shard: Mapping[str, Any] | None = None,
        micro_batches: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
        name: str = "",
        offload: bool | None = None,
    ) -> None:
        """`offload` says whether the optimizer's state is in the hosts' memory. None allows it as a last resort."""
        if cluster.devices > MOST_DEVICES:
            raise ShardwrightError(f"the cluster {cluster.name} has more than {MOST_DEVICES:,} devices. Name fewer.")
        self.name, self.seed, self.began = name, seed, time.monotonic()
        """The model's name, and the other two, are for the report."""
        self.graph, self.cluster, self.training, self.micro_batches = graph, cluster, training, micro_batches
        self.limit = cluster.memory if memory_limit is None else memory_limit
        can_offload = cluster.target.can.offloads and training is not None
        self.offload = offload if can_offload and (offload or cluster.host_memory) else False
        if self.offload and not cluster.host_memory:
            raise ShardwrightError(
                f"offloading needs the hosts' memory, and the cluster {cluster.name} does not give it. Add host_memory "
                "to the [device] table of its file."
            )
        self.pins = Pins(graph, shard, cluster.devices)
        self.evaluator = Evaluator(Prices(graph, cluster, training, bool(self.offload)), memory_limit)
        self._budget = Budget(effort=_EFFORT) if seconds is None else Budget(time.monotonic() + seconds)
        self.is_timed = seconds is not None
        self._baselines: dict[str, Outcome] = {}
        self._costed: dict[Sharding, Solution] = {}
        self.latest: Branching | None = None
        """The last search that was not a baseline's, for the report."""
        if micro_batches is not None and micro_batches > 1:
            check_micro_batches(micro_batches)
            batch = graph.timing((micro_batches,)).batch
            if batch is not None and micro_batches > batch.size:
                raise ShardwrightError(
                    f"micro_batches is {micro_batches}, but the batch has {batch.size} rows. Use {batch.size} or fewer."
                )

    def offloading(self) -> "Search":
        """The same search, with the optimizer's state in the hosts' memory."""
        other = Search(
            self.graph,
            self.cluster,
            self.training,
            self.evaluator.memory_limit,
            None,
            self.micro_batches,
            None,
            self.seed,
            self.name,
            True,
        )
        other.pins, other._budget, other.is_timed, other.began = self.pins, self._budget, self.is_timed, self.began
        other.evaluator.reserve = self.evaluator.reserve
        return other

    @cached_property
    def configurations(self) -> Configurations:
        return Configurations(self.evaluator, self.pins, self.micro_batches)

    @cached_property
    def _unpinned(self) -> Configurations:
        return (
            Configurations(self.evaluator, Pins(self.graph, None, 1), self.micro_batches)
            if self.pins
            else self.configurations
        )

    def finished(self, sharding: Sharding) -> Candidate:
        return self.evaluator.simulated(sharding, self.costed(sharding).cost, True)

    def costed(self, sharding: Sharding) -> Solution:
        if sharding not in self._costed:
            self._costed[sharding] = costed(self.evaluator, sharding, self.configurations.lower_bounds.weights_share)
        return self._costed[sharding]

    def best(self, plan: str | Fix | None = None) -> Outcome:
        """Of the whole space, of a baseline's part, or of what some fixed choices leave."""
        if isinstance(plan, str) and not self.pins:
            return self._baseline(plan)
        wanted = Wanted.baseline(plan, self.cluster.devices) if isinstance(plan, str) else Wanted(plan or Fix())
        self.latest = Branching(self.configurations, wanted, self._budget)
        outcome = self._best(self.latest, plan)
        if self.cluster.devices == 1 and plan is None:  # on one device, all baselines are this plan
            self._baselines = dict.fromkeys(BASELINES, outcome)
        return outcome

    def _baseline(self, name: str) -> Outcome:
        if name not in self._baselines:
            wanted, budget = Wanted.baseline(name, self.cluster.devices), Budget(effort=_BASELINE_EFFORT)
            self._baselines[name] = self._best(Branching(self._unpinned, wanted, budget), name, finalists=1)
        return self._baselines[name]

    def baselines(self) -> dict[str, Outcome]:
        """A stage per rank needs as many blocks."""
        has_stages = 1 < self.cluster.devices <= self._unpinned.most_chunks
        return {name: self._baseline(name) for name in BASELINES if name != "pipeline" or has_stages}

    def _best(self, branching: Branching, plan: str | Fix | None, finalists: int = _FINALISTS) -> Outcome:
        self._check(branching.configurations, branching.wanted, plan)
        branching.run()
        fitting: list[Candidate] = []
        for found in reversed(branching.found):
            if len(fitting) == finalists or (fitting and found.cost > branching.bound * _NEAR):
                break
            fitting += self._if_it_fits(found)
        if fitting:
            if branching.conventional:  # the gap is wide, so the search cost says little about the order
                fitting += [x for found in branching.found for x in self._if_it_fits(found)]
            conventional = (x for found in branching.conventional[-2:] for x in self._if_it_fits(found))
            rivals = [min(fitting, key=_order), *conventional]
            best = min((self._overlapped(x, branching.wanted.fix) for x in rivals), key=_order)
            return Outcome(best, True, branching.bound, branching.is_cut_short)
        lean = branching.leanest()
        if not lean:
            assert branching.refused is not None
            raise self.pins.refusal(branching.refused, str(plan) if plan else None)
        return Outcome(lean[0], self.evaluator.fits(lean[0]), branching.bound)

    def _if_it_fits(self, found: Solution | Candidate | None) -> list[Candidate]:
        candidate = self.evaluator.simulated(found.sharding(), found.cost) if isinstance(found, Solution) else found
        return [candidate] if candidate is not None and self.evaluator.fits(candidate) else []

    def _overlapped(self, whole: Candidate, fix: Fix) -> Candidate:
        """With its matmuls in as many pieces as is fastest."""
        if fix.overlap == "off" or not self.cluster.target.can.overlaps:
            return whole
        is_notable = whole.estimate.traffic > _NOTABLE * whole.estimate.step_time
        if fix.overlap is None and not (is_notable and _cuts_weights(self.graph, whole.sharding)):
            return whole
        found = [whole] * (fix.overlap is None)
        for count in _PIECES:
            found.append(self.evaluator.simulated(replace(whole.sharding, matmul_pieces=count), whole.cost))
            if any(x.estimate.step_time <= found[-1].estimate.step_time for x in found[:-1]):
                break
        return min(filter(self.evaluator.fits, found), key=lambda x: x.estimate.step_time, default=whole)

    def become_wary(self) -> None:
        """For searching again, after an estimate of memory has turned out too low."""
        self.evaluator.is_wary = True
        self._baselines.clear()

    def regardless(self, fix: Fix, lean: Candidate) -> Outcome:
        """The best of a fixed layout that does not fit, among its plans that need nearly the least memory."""
        evaluator = Evaluator(self.evaluator.prices, int(lean.estimate.peak_memory * _ROOM))
        other = Search(self.graph, self.cluster, self.training, micro_batches=self.micro_batches)
        other.evaluator, other.pins, other._budget = evaluator, self.pins, self._budget
        return other.best(fix)._replace(fits=False)

    def propagated(self) -> Outcome:
        branching = Branching(self.configurations, Wanted(), self._budget)
        solution = propagate(branching)
        if solution is None:
            assert branching.refused is not None
            raise self.pins.refusal(branching.refused, None)
        candidate = self.evaluator.simulated(solution.sharding(), solution.cost)
        return Outcome(candidate, self.evaluator.fits(candidate), branching.ideal_bound())

    @property
    def least_state(self) -> int:
        """The bytes of a rank's weights, gradients and optimizer state, if they are shared out perfectly."""
        total = 0
        for value in self.graph.weights:
            total += value.size * self.graph.precision.stored(value).itemsize * (value in self.graph.readers)
            if self.training and value in self.graph.trained and value not in self.graph.row_sparse:
                total += value.size * value.dtype.itemsize * (1 + self.evaluator.prices.copies_on_device(value))
        return total // self.cluster.devices

    def fitting_memory(self) -> int | None:
        """That of the leanest plan, if it fits. It is found without a search for a fast one."""
        if self.least_state > self.limit:
            return None
        lean = Branching(self.configurations, Wanted(), self._budget).leanest()
        return lean[0].estimate.peak_memory if lean and self.evaluator.fits(lean[0]) else None

    def nothing_fits(self, plan: str | Fix | None, lean: Candidate) -> DoesNotFit:
        found = max(lean.estimate, self.finished(lean.sharding).estimate, key=lambda x: x.peak_memory)
        least, kinds = found.peak_memory, max(found.stages, key=sum)._asdict()
        parts = ", ".join(f"{kind} {bytes_text(x)}" for kind, x in kinds.items() if x)
        has_rows = self.graph.batch is not None and self.graph.batch.size > 1 and self.least_state < self.limit
        if found.host_memory > self.cluster.host_memory:
            return DoesNotFit(
                f"the optimizer's state takes {bytes_text(found.host_memory)} of a host's memory for each rank, and "
                f"there is {bytes_text(self.cluster.host_memory)}. Use more hosts, or an optimizer with less state."
            )
        error = DoesNotFit(
            f"{f'the plan {str(plan)!r} does not fit' if plan else 'no plan fits'} in {bytes_text(self.limit)} per "
            f'rank on {self.cluster.devices} ranks. A memory_limit of "{bytes_text(least, round_up=True)}" ({least} '
            f"bytes) would do; or use {'the searched plan, ' if plan else ''}more ranks, or a smaller "
            f"{'batch or ' * has_rows}model. In the leanest plan, the fullest rank has {parts}."
        )
        error.cluster = self.cluster
        return error

    def _check(self, configurations: Configurations, wanted: Wanted, plan: str | Fix | None) -> None:
        """Say why, if a part of the space has no configuration."""
        fix, devices = wanted.fix, self.cluster.devices
        meshes = [
            axes for stages in configurations.stage_counts(wanted) for axes in configurations.axes(wanted, stages)
        ]
        chunks = (fix.pipeline or 2) * (fix.interleave or 1)
        unusable = [
            x for x in (*DEGREES, "ring") if (getattr(fix, x) or 1) > 1 and x not in configurations.roles.usable
        ]
        if unusable:
            lacks = {
                "context": "dimension to cut beside the batch and the weights'",
                "expert": "experts",
                "ring": "fused attention whose mask, if it has one, is boolean",
            }[unusable[0]]
            reason = f"the model has no {lacks}. Leave {unusable[0]} out"
        elif any(configurations.counts(wanted, axes) for axes in meshes):
            return
        elif meshes:
            if configurations.rows == 1 and self.graph.batch and self.graph.batch.size > 1:
                self.graph.timing((2,))  # it names the op that couples the rows
            rows, asked = self.graph.batch.size if self.graph.batch else 1, self.micro_batches
            must = f"times {asked} micro-batches must be" if asked else "must divide"
            reason = f"micro_batch times the data ranks {must} the batch of {rows}. Change one of them"
        elif fix.context and fix.context % (fix.ring or 1):
            reason = "the ring is a part of the context ranks. Use a ring that divides context"
        elif fix.pipeline == 1 and not configurations.stage_counts(wanted):
            reason = "one stage has nothing to interleave and no bubble. Leave out interleave and schedule"
        elif (
            not configurations.stage_counts(wanted)
            and devices % (fix.pipeline or 1) == 0
            and chunks > configurations.most_chunks
        ):
            reason = (
                f"it needs {chunks} chunks, and the model has {configurations.most_chunks} blocks. Use fewer stages"
            )
        else:
            degrees = [x for name in (*DEGREES, "pipeline") if (x := getattr(fix, name))]
            reason = (
                f"its degrees multiply to {math.prod(degrees)}, and with those left open they must make the "
                f"{devices} devices. Change a degree, or leave one out"
            )
        raise ShardwrightError(f"the plan {str(plan)!r} is impossible on {devices} ranks: {reason}.")

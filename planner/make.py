"""From what the user asked for to a plan."""

import gc
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from shardwright.common.errors import DoesNotFit, ShardwrightError, warn
from shardwright.common.units import bytes_text
from shardwright.costmodel.simulator import KINDS
from shardwright.planner.plan import record, summary
from shardwright.planner.plan.figures import MemoryByKind, SecondsByKind
from shardwright.planner.plan.plan import Plan
from shardwright.planner.plan.schema import BaselineEntry, PlanRecord
from shardwright.planner.plan.tensors import describe_tensors
from shardwright.planner.problem.fixing import DEGREES, Fix
from shardwright.planner.report.gather import explanation
from shardwright.planner.search.configurations import BASELINES
from shardwright.planner.search.evaluator import Candidate
from shardwright.planner.search.search import Outcome, Search

PlanArgument = Plan | str | os.PathLike[str] | Mapping[str, Any] | None
Constraints = Plan | str | Fix | None
"""The same, checked. Text is a baseline's name, or "propagate"."""

PROPAGATE = "propagate"
_FINALISTS, _DOUBT = 4, 1.15


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes many small objects, and each full collection would walk all of torch's as well."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def constraints_of(wanted: object) -> Constraints:
    words = (*BASELINES, PROPAGATE)
    if wanted is None or isinstance(wanted, Plan | Fix) or (isinstance(wanted, str) and wanted in words):
        return wanted
    if isinstance(wanted, Mapping):
        return fix if (fix := Fix.of(wanted)) != Fix() else None
    if isinstance(wanted, os.PathLike) or (isinstance(wanted, str) and (Path(wanted).suffix or Path(wanted).exists())):
        return Plan.load(wanted)
    raise ShardwrightError(
        f"plan is {wanted!r}. Pass a Plan, a plan file, one of {', '.join(map(repr, words))}, degrees such as "
        '{"tensor": 8}, or None to search.'
    )


def stores_scores(constraints: Constraints) -> bool:
    """Whether attention is to be written out as matmuls and a softmax, before the model is analysed."""
    choices = constraints.record if isinstance(constraints, Plan) else constraints
    return getattr(choices, "attention", None) == "stored"


@collector_paused()
def make_plan(search: Search, wanted: PlanArgument | Fix, *, must_fit: bool = False) -> Plan:
    """Search, among all plans or some; or check a given plan, and price it for this job.

    A fixed layout that does not fit is priced all the same, with a warning, unless it `must_fit`.
    """
    constraints = constraints_of(wanted)
    if isinstance(constraints, Plan) and (layout := _layout_for_other_names(search, constraints.record)):
        warn(f"the plan has other names for the weights, so its layout is kept and the rest is searched: {layout}.")
        constraints, must_fit = layout, True
    if isinstance(constraints, Plan):
        search = search.offloading() if search.offload is None and constraints.record.offload else search
        outcome = Outcome(_adopt(search, constraints), True, search.best().bound)
    else:
        outcome = search.propagated() if constraints == PROPAGATE else search.best(constraints)
    may_offload = search.offload is None and (must_fit or not isinstance(constraints, Fix))
    if not outcome.fits and may_offload and (other := search.offloading()).fitting_memory() is not None:
        with suppress(DoesNotFit):
            return make_plan(other, constraints, must_fit=must_fit)
    is_hopeless = not outcome.fits and not isinstance(constraints, Fix) and search.least_state > search.limit
    baselines = {} if constraints == PROPAGATE or is_hopeless else search.baselines()
    if constraints is None and not search.pins:
        finalists = [x for x in (outcome, *baselines.values()) if x.fits] or [outcome]
        best = min(finalists, key=lambda x: (x.candidate.estimate.step_time, x.candidate.cost))
        outcome = outcome._replace(candidate=best.candidate, fits=best.fits)
    if not outcome.fits:
        assert not isinstance(constraints, Plan)
        refusal = search.nothing_fits(constraints, outcome.candidate)
        if must_fit or not isinstance(constraints, Fix):
            raise refusal
        warn(str(refusal))
        outcome = search.regardless(constraints, outcome.candidate)
    elif constraints in BASELINES:
        outcome = outcome._replace(bound=search.best().bound)
    candidate = search.finished(outcome.candidate.sharding)
    if outcome.fits and not search.evaluator.fits(candidate) and not search.evaluator.is_wary:
        search.become_wary()
        return make_plan(search, constraints, must_fit=must_fit)
    gap = max(1 - outcome.bound / candidate.cost, 0) if candidate.cost else 0.0
    if outcome.is_cut_short and gap > 0.01 and not search.is_timed:
        warn(f"the search stopped early, with a gap of {gap:.1%}. A longer search_time (--search-time) narrows it.")
    return _plan(search, candidate, gap if gap > 1e-8 else 0.0, baselines)


@collector_paused()
def leanest_plan(search: Search, wanted: PlanArgument | Fix) -> Plan:
    """For the report on a job that does not fit."""
    constraints = constraints_of(wanted)
    outcome = search.best(None if isinstance(constraints, Plan) or constraints == PROPAGATE else constraints)
    return _plan(search, search.finished(outcome.candidate.sharding), 0.0, search.baselines())


@collector_paused()
def finalists(search: Search) -> list[Plan]:
    """The best plan, and then those that the search has simulated whose times it may have put in the wrong order."""
    best = make_plan(search, None, must_fit=True)
    bound, plans = best.record.search_cost * (1 - best.gap), [best]
    seen = sorted(search.evaluator.seen.values(), key=lambda x: x.estimate.step_time)
    for near in (x for x in seen if x.estimate.step_time <= _DOUBT * best.step_time and search.evaluator.fits(x)):
        choices = asdict(record.encode(search.graph, near.sharding)).items()
        if len(plans) < _FINALISTS and not any(choices <= asdict(x.record).items() for x in plans):
            candidate = search.finished(near.sharding)
            if search.evaluator.fits(candidate):
                plans.append(_plan(search, candidate, max(1 - bound / candidate.cost, 0.0), search.baselines()))
    return plans


def _plan(search: Search, candidate: Candidate, gap: float, baselines: Mapping[str, Outcome]) -> Plan:
    graph, estimate = search.graph, candidate.estimate
    made = PlanRecord(
        **asdict(record.encode(graph, candidate.sharding)),
        model=record.describe_model(graph),
        workload=summary.workload(search.name, search.evaluator.prices),
        cluster=search.cluster.name,
        memory_limit=search.limit,
        step_time=estimate.step_time,
        peak_memory=estimate.peak_memory,
        fits=search.evaluator.fits(candidate),
        gap=gap,
        search_cost=candidate.cost,
        **summary.rates(search.evaluator.prices, estimate.step_time),
        seconds=SecondsByKind(*(getattr(estimate, kind) for kind in KINDS)),
        memory=MemoryByKind(*max(estimate.stages, key=sum)),
        host_memory=estimate.host_memory or None,
        kernels=search.cluster.kernels or None,
        step_time_range=[x * estimate.step_time for x in search.cluster.errors] or None,
        layout=summary.layout(search.evaluator.prices, candidate.sharding),
        baselines=[
            BaselineEntry(name, x.candidate.estimate.step_time, x.candidate.estimate.peak_memory, x.fits)
            for name, x in baselines.items()
        ],
        modules=summary.module_rows(graph, candidate.sharding),
        tensors=describe_tensors(graph, candidate.sharding),
        search_seconds=round(time.monotonic() - search.began, 3),
        explanation=explanation(search, candidate, baselines),
    )
    return Plan(made)


def _layout_for_other_names(search: Search, saved: PlanRecord) -> Fix | None:
    """A config.json is planned as our own decoder where torch is missing, and as transformers' where it is not."""
    own, layout = record.describe_model(search.graph), saved.layout
    is_alike = (own.parameters, own.inputs[:1]) == (saved.model.parameters, saved.model.inputs[:1])
    is_renamed = saved.parameters.keys().isdisjoint(x.name for x in search.graph.weights.values())
    if layout is None or (layout.replicated or 1) > 1 or saved.ranks != search.cluster.devices:
        return None
    if not (is_alike and is_renamed):
        return None
    rows, left = divmod(own.inputs[0][0], saved.micro_batches * layout.data * layout.expert)
    degrees = {name: getattr(layout, name) for name in (*DEGREES, "pipeline", "zero")}
    timing = {"schedule": saved.schedule, "interleave": saved.interleave} if layout.pipeline > 1 else {}
    return Fix.of(degrees | timing | {"micro_batch": None if left else rows})


def _adopt(search: Search, plan: Plan) -> Candidate:
    saved = plan.record
    record.check_fits(search.graph, saved, search.cluster.devices)
    if search.pins or search.micro_batches not in (None, saved.micro_batches):
        raise ShardwrightError(
            "a finished plan fixes every sharding and the micro-batches. Leave out either plan, "
            "or shard and micro_batches."
        )
    candidate = search.finished(replace(record.decode(search.graph, saved), offloads=bool(search.offload)))
    if candidate.estimate.host_memory > search.cluster.host_memory:
        raise search.nothing_fits(None, candidate)
    if not search.evaluator.fits(candidate):
        limits = search.evaluator.limits(candidate.sharding)
        stage = int((candidate.peaks / limits).argmax())
        raise ShardwrightError(
            f"the plan needs {bytes_text(int(candidate.peaks[stage]), round_up=True)} per rank, and the limit is "
            f"{bytes_text(int(limits[stage]))}. Raise memory_limit, or leave out plan= to search."
        )
    return candidate

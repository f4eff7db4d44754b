"""From what the user asked for to a plan."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.graph.errors import ShardwrightError
from shardwright.planner import record
from shardwright.planner.plan import Plan
from shardwright.planner.restrictions import BASELINES
from shardwright.planner.search import Candidate, Search
from shardwright.planner.units import bytes_text

PlanArgument = Plan | str | os.PathLike[str] | None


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


@collector_paused()
def make_plan(search: Search, wanted: PlanArgument) -> Plan:
    """Search, among all plans or a baseline's; or check a given plan, and price it for this job."""
    if wanted is None or (isinstance(wanted, str) and wanted in BASELINES):
        candidate, bound, baselines = search.run(wanted)
    else:
        candidate = _adopt(search, _as_plan(wanted))
        bound, baselines = search.best(None).bound, search.baselines()
    sites, estimate = search.sites, candidate.estimate
    gap = 1 - bound / candidate.cost if candidate.cost else 0.0
    return Plan(
        {
            "model": record.describe_model(sites),
            "cluster": search.cluster.name,
            "memory_limit": search.limit,
            "step_time": estimate.step_time,
            "peak_memory": estimate.peak_memory,
            "gap": gap if gap > 1e-9 else 0.0,
            "search_cost": candidate.cost,
            "seconds": {kind: x for kind, x in estimate._asdict().items() if kind != "peak_memory"},
            "baselines": [
                {
                    "name": name,
                    "step_time": outcome.candidate.estimate.step_time,
                    "peak_memory": outcome.candidate.estimate.peak_memory,
                    "fits": outcome.fits,
                }
                for name, outcome in baselines.items()
            ],
            "modules": record.module_rows(sites, candidate.sharding),
            **record.encode(sites, candidate.sharding),
        }
    )


def _as_plan(wanted: object) -> Plan:
    if isinstance(wanted, Plan):
        return wanted
    if isinstance(wanted, os.PathLike) or (isinstance(wanted, str) and (Path(wanted).suffix or Path(wanted).exists())):
        return Plan.load(wanted)
    raise ShardwrightError(
        f"plan is {wanted!r}. Pass a Plan, a plan file, one of {', '.join(map(repr, BASELINES))}, or None to search."
    )


def _adopt(search: Search, plan: Plan) -> Candidate:
    saved = plan._record
    record.check_fits(search.sites, saved, search.cluster.devices)
    if search.pins or search.micro_batches not in (None, saved["micro_batches"]):
        raise ShardwrightError(
            "a finished plan fixes every sharding and the micro-batches. Leave out either plan, "
            "or shard and micro_batches."
        )
    problem = search.problem((saved["micro_batches"], *saved["mesh"]))
    choices = record.decode(search.sites, problem, saved)
    candidate = search.simulated(problem.sharding(choices), problem.cost(choices))
    if candidate.estimate.peak_memory > search.limit:
        raise ShardwrightError(
            f"the plan needs {bytes_text(candidate.estimate.peak_memory, round_up=True)} per rank, and the limit is "
            f"{bytes_text(search.limit)}. Raise memory_limit, or leave out plan= to search."
        )
    return candidate

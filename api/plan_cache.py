"""Keep the plans of slow searches in the cache folder, so that a job's next start does not search again."""

import hashlib
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from msgspec import structs

from shardwright.api.request import Request
from shardwright.common.errors import ShardwrightError
from shardwright.graph.ir import Value
from shardwright.planner.make import make_plan
from shardwright.planner.plan.plan import Plan
from shardwright.planner.plan.table import own_entry
from shardwright.planner.search.search import Search
from shardwright.runtime.cache import cache_folder

_LEAST_SECONDS = 0.25
_MOST_PLANS = 64
_LEAST_LIMIT = 0.9
_DECIDING_PACKAGES = ("graph", "strategies", "program", "costmodel", "planner")


def cached_or_made(search: Search, request: Request) -> Plan:
    """Like any plan, a kept one is checked when it is decoded, so it can at worst be slow."""
    if isinstance(request.constraints, Plan) or search.is_timed or search.evaluator.reserve:
        return make_plan(search, request.constraints, must_fit=True)
    file = cache_folder() / f"plan-{_key(search, request)}.json"
    with suppress(ShardwrightError, OSError):
        if (plan := _under_limit(Plan.load(file), search.limit)) is not None:
            file.touch()
            return plan
    plan = make_plan(search, request.constraints, must_fit=True)
    if time.monotonic() - search.began > _LEAST_SECONDS:
        with suppress(ShardwrightError, OSError):
            plan.save(file)
            for old in sorted(file.parent.glob("plan-*.json"), key=lambda x: x.stat().st_mtime)[:-_MOST_PLANS]:
                old.unlink()
    return plan


def _under_limit(plan: Plan, limit: int) -> Plan | None:
    """The default limit follows the free memory. A plan stays the best under a lower one if it still fits; and a
    slightly higher one is not taken up, so the plan's gap holds for the limit that it states."""
    record = plan.record
    if record.memory_limit <= limit:
        return plan if record.memory_limit >= _LEAST_LIMIT * limit else None
    needs = [x.peak_memory for x in (own_entry(record), *record.baselines) if x.fits]
    return Plan(structs.replace(record, memory_limit=limit)) if max(needs) <= limit else None


def _key(search: Search, request: Request) -> str:
    graph, training, cluster = search.graph, search.training, search.cluster
    numbers: dict[Value, int] = {}

    def described(x: Value) -> object:
        return numbers.setdefault(x, len(numbers)), x.shape, x.dtype

    weights = [(x.names, described(x.value), graph.precision.stored(x.value)) for x in graph.model.weights]
    nodes = [
        (x.op.name, x.attributes, x.slots, *map(described, (*x.inputs, *x.outputs)))
        for x in sorted(graph.model.nodes, key=lambda x: x.serial)
    ]
    update = training and (
        type(training.optimizer).__qualname__,
        training.clip_norm,
        [(name, x, training.slots(name), training.skips_rows(name)) for name, x in training.groups.items()],
        [training.built_in(group) for group in training.groups.values()],
    )
    follows_free_memory = request.cluster is None or str(request.cluster).startswith("local:")
    settings = (
        request.constraints,
        request.shard,
        request.micro_batches,
        request.memory_limit,
        request.seed,
        request.dtype,
        graph.precision.lowered,
        request.offload,
    )
    model = ([(x.name, x.factors) for x in graph.ops], weights, nodes, [*graph.model.outputs, *graph.model.retained])
    whole = (
        search.name,
        model,
        update,
        settings,
        replace(cluster, memory=0, host_memory=0) if follows_free_memory else cluster,
        _code(),
    )
    return hashlib.sha256(repr(whole).encode()).hexdigest()[:32]


@cache
def _code() -> list[tuple[int, int]]:
    root = Path(__file__).parents[1]
    files = (file.stat() for package in _DECIDING_PACKAGES for file in sorted((root / package).rglob("*.py")))
    return [(x.st_size, x.st_mtime_ns) for x in files]

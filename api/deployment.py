"""A plan put into effect: the ranks' memory for one set of weights, and the programs that run on it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright.api import clusters, devices, weights
from shardwright.api.compiling import StepCompiler
from shardwright.api.placement import Placement
from shardwright.api.plan_cache import cached_or_made
from shardwright.api.request import Analysed, Request
from shardwright.api.shards import Shards
from shardwright.api.stored import connect, kept_by
from shardwright.api.tuning import tuned
from shardwright.api.variants import ProgramSetting, Variants
from shardwright.common.errors import ShardwrightError, warn
from shardwright.costmodel.cluster import Cluster
from shardwright.graph.ops.sparse import sparse_rows
from shardwright.graph.tables import Cache
from shardwright.planner.make import collector_paused, finalists
from shardwright.planner.plan import record
from shardwright.planner.plan.plan import Plan
from shardwright.program.program import Program
from shardwright.program.sharding import Sharding
from shardwright.runtime.job.world import World
from shardwright.strategies.shardable import ShardableGraph


class WeightForm(NamedTuple):
    """What a weight's shards are made for."""

    names: tuple[str, ...]
    shape: Any
    dtype: Any


class Deployment:
    """Its shards start as zeros. Every rank must make it."""

    def __init__(
        self, analysed: Analysed, forms: Sequence[WeightForm], request: Request, gpus: devices.Gpus | None, job: World
    ) -> None:
        graph, training = analysed.graph, analysed.training
        if graph.precision.lowered.float8 and not gpus:
            raise ShardwrightError("float8 matmuls run only on GPUs. Leave matmul_dtype out.")
        if gpus:
            devices.announce_stored_scores(graph)
        _announce_dense_gradients(graph)
        local = list(graph.model.inputs)[: len(analysed.examples.arrays)] if request.inputs == "local" else ()
        compiler = StepCompiler(job, gpus, request.device != "numpy", int(request.seed), local)
        with collector_paused():
            weights.share_constants(graph, job)
            machines, self.plan, self.sharding, program = _planned(analysed, request, compiler)
        self.forms, self.graph, self.training, self.dtype = list(forms), graph, training, request.dtype
        self.slots: Mapping[str, tuple[str, ...]] = {x: training.slots(x) for x in training.groups} if training else {}
        """For each weight that it has room to train, those of the optimizer's state."""
        executor = compiler.bind(program)
        self.on_host = weights.host_shards(graph, self.sharding, training, job)
        self.kept = kept = list(kept_by(graph, self.sharding, training, job, self.on_host))
        self.shards = Shards(kept, self.on_host, job)
        setting = ProgramSetting(compiler, machines, self.plan.record.memory_limit)
        self.variants = Variants(analysed, self.sharding, executor, setting, lambda new: connect(kept, new))
        for share in self.on_host.values():
            share.connect(executor)
        self._skips = {name: training.skips_rows(name) for name in self.on_host if training and name in training.groups}

    def can_train(self, groups: Mapping[str, int], structures: Mapping[int, Any]) -> bool:
        """`structures` begin with each group's slots, and whether it skips rows."""
        kinds: set[tuple[Hashable, int]] = {(self.slots.get(name), group) for name, group in groups.items()}
        has_room = all(isinstance(own, tuple) and set(structures[group][0]) <= set(own) for own, group in kinds)
        return has_room and all(structures[groups[x]][1] == skips for x, skips in self._skips.items() if x in groups)


def _planned(analysed: Analysed, request: Request, compiler: StepCompiler) -> tuple[Cluster, Plan, Sharding, Program]:
    """Rank 0 plans, and each rank builds its program. A large plan's memory is an estimate, so if a program turns out
    to need more than its limit, the search runs again with that much less."""
    job, gpus = compiler.world, compiler.gpus
    placement, reserve = Placement.of(job, "parallelize"), 0

    tunes = request.tune and not any(isinstance(x, Cache) for x in analysed.graph.weights)
    if request.tune and not tunes:
        warn("tune is left out, because a table with cache_rows takes a time that depends on the batches before.")

    cluster = job.from_first(
        "parallelize", lambda: clusters.of_job(request.cluster, gpus, placement, compiler.has_kernels)
    )

    def plan_here() -> tuple[Cluster, list[Plan], list[int]]:
        search = analysed.search(request, cluster)
        limits, search.evaluator.reserve = search.evaluator.stages(job.size)[1].tolist(), reserve
        return search.cluster, finalists(search) if tunes else [cached_or_made(search, request)], limits

    if job.rank and job.rank_on_host == job.ranks_on_host - 1:
        compiler.compile_ahead(analysed.graph, analysed.training is not None)
    while True:
        machines, plans, limits = job.from_first("parallelize", plan_here)
        made = tuned(plans, limits, analysed, compiler)
        sharding = record.decode(analysed.graph, made.record)
        program = compiler.build(analysed.graph, sharding, analysed.training, "parallelize")
        if not (excess := max(job.agree("parallelize", max(program.memory - int(limits[job.rank]), 0)))):
            return machines, made, sharding, program
        reserve = 2 * (reserve + excess)


def _announce_dense_gradients(graph: ShardableGraph) -> None:
    for value, weight in graph.weights.items():
        looked_up = any(shardable.node.op is sparse_rows for shardable, _ in graph.readers.get(value, ()))
        if looked_up and value in graph.trained and value not in graph.row_sparse:
            warn(
                f"{weight.name} gets a dense gradient, which takes more memory: it has a reader that is not a sparse "
                "look-up, or ids that depend on a parameter."
            )

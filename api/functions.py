"""`parallelize`, `plan` and the other functions of the library."""

import gc
import itertools
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright.api import clusters
from shardwright.api.measuring.machine import local_cluster
from shardwright.api.passes import first_ranks_generators
from shardwright.api.request import Analysed, Request, analyse, digest_of
from shardwright.api.step import Step
from shardwright.common.errors import ShardwrightError
from shardwright.costmodel import single_op
from shardwright.graph.ir import Op
from shardwright.graph.tables import Cache
from shardwright.planner.make import PlanArgument, make_plan
from shardwright.planner.plan.plan import Plan
from shardwright.runtime import waiting
from shardwright.runtime.checkpoints import saving
from shardwright.runtime.job import launcher
from shardwright.runtime.job.world import world
from shardwright.strategies import info

_MANY_PARAMETERS = 1 << 20
_steps = itertools.count()


def parallelize(
    model: Any,
    example_inputs: Any,
    *,
    optimizer: Any = None,
    loss_fn: Callable[..., Any] | None = None,
    outputs: Sequence[str | int] | None = None,
    weights: str | os.PathLike[str] | None = None,
    inputs: str = "whole",
    plan: PlanArgument = None,
    shard: Mapping[str, Sequence[int]] | None = None,
    cluster: clusters.Spec | None = None,
    memory_limit: int | str | None = None,
    micro_batches: int | None = None,
    clip_norm: float | None = None,
    seed: int = 0,
    on_nonfinite: str = "raise",
    dtype: Any = None,
    residual_dtype: Any = None,
    reduce_dtype: Any = None,
    matmul_dtype: Any = None,
    offload: str | None = None,
    device: str = "auto",
    search_time: float | None = None,
    tune: bool = False,
) -> Step:
    """Split a model over the job's ranks, and return its step. Every rank must call this.

    Args:
        model: A `torch.nn.Module`, a `sw.nn.Module`, an ONNX file or `ModelProto`, a Hugging Face name, folder or
            config.json, or "file.py:factory".
        example_inputs: A tuple or a mapping of arrays, which may be nested, at their largest shape.
        optimizer: One of `sw.optim`, or a `torch.optim` instance. With None the step is inference.
        loss_fn: `loss_fn(output, target)`, the target being the last input. By default the loss is the
            model's scalar output, or that output's `loss`.
        outputs: The names (or positions) of further outputs to return.
        weights: A safetensors file or folder, a checkpoint or a run's folder to start from. Each rank reads its own
            shards, so the module may be on the meta device.
        inputs: "whole": every rank passes the same batch. "local": each passes share `step.data_rank` of
            `step.data_ranks`, and the example is still a whole batch.
        plan: None to search; a `Plan` or a plan file; a baseline: "data", "fsdp", "tensor" or "pipeline";
            "propagate", which spreads the pins with no search; or choices to fix, such as {"tensor": 8, "pipeline": 4}.
        shard: Pins: globs of parameter or input names, each with its number of shards per dimension.
        cluster: A TOML file; a preset and a count, such as "h100:64"; or "local:N" for N ranks on this machine.
            By default, the running job.
        memory_limit: Per rank: bytes, or text such as "40GiB". By default, a share of what is free.
        micro_batches: The parts in which to run a batch. By default, searched.
        clip_norm: The largest global norm of the gradient.
        seed: For dropout, and for the initial weights of `sw.nn` modules and of modules on the meta device.
        on_nonfinite: "raise" or "skip", for a step whose loss or gradient is not finite.
        dtype: The type computed in; by default the model's. "bfloat16" and "float16" are mixed precision: trained
            weights, gradient sums, norms, softmax and the loss stay float32.
        residual_dtype: The same half-precision type, to store the residual stream in it too.
        reduce_dtype: The same half-precision type, to send the weights' gradients in it.
        matmul_dtype: "float8" lets a GPU multiply by weights in 8 bits, wherever that is measured to be faster.
        offload: "optimizer" keeps a GPU's optimizer state in host memory, and "none" never does. By default it goes
            there only if no other plan fits.
        device: "cuda"; "cpu"; "auto", which takes GPUs if every rank has a usable one; or "numpy", which is the
            CPU with no compiled kernels.
        search_time: Seconds after which the search returns its best plan so far, with its gap.
        tune: Time a few steps of the best few plans, and take the fastest.
    """
    options = {name: value for name, value in locals().items() if name not in ("model", "example_inputs")}
    return make_step(model, example_inputs, options)


@waiting.at_length()
def make_step(model: Any, example_inputs: Any, options: Mapping[str, Any]) -> Step:
    job = world()
    saving.finish("parallelize")  # `weights` may name what is being saved

    def analyse_here() -> tuple[Request, Analysed]:
        request = Request(**options)
        if job.rank == 0:  # only it reads a cluster file
            clusters.check_ranks(request.cluster, job.size)
        return request, analyse(model, example_inputs, request, with_weights=True)

    (request, analysed), digests = job.together("parallelize", analyse_here, lambda made: _digest(*made))
    if len(set(digests)) > 1:  # the model may branch on a random number, of which the ranks have drawn different ones
        with first_ranks_generators(job, analysed.model.bookmark(), "parallelize"):
            (request, analysed), digests = job.together("parallelize", analyse_here, lambda made: _digest(*made))
    if len(set(digests)) > 1:
        odd = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        raise ShardwrightError(
            f"ranks 0 and {odd} passed different models, input shapes or settings to parallelize. "
            "Pass the same on every rank."
        )
    if next(_steps) and sum(x.size for x in analysed.graph.weights) > _MANY_PARAMETERS:
        gc.collect()  # graphs have cycles, and that of a dropped step may hold its memory
    step = Step(analysed, request, job)
    gc.collect(1)  # the programs' graphs, which were made with the collector paused
    return step


def _digest(request: Request, analysed: Analysed) -> int:
    model, training = analysed.graph.model, analysed.training
    settings = (
        request.seed,
        request.inputs,
        request.tune,
        request.clip_norm,
        request.on_nonfinite,
        request.device,
        analysed.graph.precision.half,
        analysed.graph.precision.lowered,
        training and (training.groups, [training.built_in(group) for group in training.groups.values()]),
        [x.value.table.shape for x in model.weights if isinstance(x.value, Cache)],
    )
    return zlib.crc32(repr((digest_of(analysed.traced), list(model.outputs), settings)).encode())


def plan(model: Any, example_inputs: Any, **options: Any) -> Plan:
    """Find a plan without running it. It takes the arguments of `parallelize`, and needs no MPI and no weights.

    Without a cluster file or a preset it plans for CPUs, unless `device="cuda"` asks for GPUs like this machine's.
    """
    for name in options.keys() - vars(Request()).keys():
        raise TypeError(f"plan() got an unexpected keyword argument {name!r}")
    request = Request(**options)
    if request.tune:
        raise ShardwrightError("tune times steps, and plan runs none. Pass it to parallelize, and save step.plan.")
    spec = f"local:{launcher.announced_size()}" if request.cluster is None else request.cluster
    machines = clusters.resolve(spec, request.device)
    analysed = analyse(model, example_inputs, request, with_weights=False)
    return make_plan(analysed.search(request, machines), request.constraints)


class PricedStrategyInfo(info.StrategyInfo):
    __doc__ = info.StrategyInfo.__doc__

    def price(self) -> single_op.OpPrice:
        """Seconds of compute and of communication, and bytes, if the devices were ranks on this machine."""
        return single_op.price(self, local_cluster(self.devices, self.devices))


def strategy_info(
    op: str | Op,
    shapes: Sequence[Sequence[int]],
    strategy: Sequence[Sequence[int]],
    devices: int,
    **attributes: Any,
) -> PricedStrategyInfo:
    """Check a strategy for an op, and derive its device matrix, tensor maps and shard shapes."""
    return PricedStrategyInfo(**vars(info.derive(info.Rules.of(op, shapes, attributes), strategy, devices)))


def rank() -> int:
    """This process's number in the job, from 0."""
    return world().rank


def world_size() -> int:
    """The number of ranks in the job."""
    return world().size


def barrier() -> None:
    """Wait until every rank has called this."""
    world().agree("barrier")

"""The arguments of `plan` and `parallelize`, checked and turned into what the planner needs."""

import math
import os
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from shardwright.api.measuring.machine import in_precision
from shardwright.api.optimizing import Optimizing
from shardwright.api.room import fitting_model
from shardwright.common.errors import ShardwrightError, warn
from shardwright.common.units import parse_bytes
from shardwright.costmodel.cluster import Cluster
from shardwright.frontends import sources
from shardwright.frontends.arrays import Examples, is_torch
from shardwright.frontends.checkpoint import Start
from shardwright.frontends.hf.files import model_files
from shardwright.frontends.live.graph_models import FileModel, GraphModel, NativeModel
from shardwright.frontends.live.model import LiveModel
from shardwright.frontends.live.recordings import Mode, ModelRun
from shardwright.frontends.saved_weights import SavedWeights
from shardwright.graph import nn
from shardwright.graph.complex import Complex
from shardwright.graph.floats import as_dtype
from shardwright.graph.ir import nodes_of
from shardwright.graph.model import Model, Traced
from shardwright.graph.optim.base import Optimizer
from shardwright.graph.tables import Cache
from shardwright.graph.trees import subtrees
from shardwright.planner.make import Constraints, PlanArgument, collector_paused, constraints_of, stores_scores
from shardwright.planner.search.search import Search
from shardwright.program.update import Training
from shardwright.runtime.cache import CachedFiles
from shardwright.runtime.checkpoints.folders import checkpoint_at
from shardwright.runtime.checkpoints.reading import Checkpoint
from shardwright.strategies.precision import LoweredTypes
from shardwright.strategies.shardable import ShardableGraph

_MOST_TRACES = 32
_TYPES = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class Request:
    optimizer: Any = None
    loss_fn: Callable[..., Any] | None = None
    outputs: Sequence[str | int] | None = None
    weights: str | os.PathLike[str] | None = None
    inputs: str = "whole"
    plan: PlanArgument = None
    shard: Mapping[str, Sequence[int]] | None = None
    cluster: str | os.PathLike[str] | None = None
    memory_limit: int | str | None = None
    micro_batches: int | None = None
    clip_norm: float | None = None
    seed: int = 0
    on_nonfinite: str = "raise"
    dtype: Any = None
    residual_dtype: Any = None
    reduce_dtype: Any = None
    matmul_dtype: Any = None
    offload: str | None = None
    device: str = "auto"
    search_time: float | None = None
    tune: bool = False
    in_bfloat16: Collection[str] = ()
    """The names of frozen weights that are to be stored so. The commands set it, for the base under LoRA."""

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, remedy: str) -> None:
            if not holds:
                raise ShardwrightError(f"{name} is {getattr(self, name)!r}. {remedy}")

        def is_whole(number: Any, least: int) -> bool:
            return isinstance(number, Integral) and int(number) >= least

        known = isinstance(self.optimizer, Optimizer | None) or is_torch(self.optimizer, "optim.Optimizer")
        require("optimizer", known, "Pass an instance, such as sw.optim.AdamW(lr=3e-4), or None for inference.")
        require("weights", isinstance(self.weights, str | os.PathLike | None), "Name a safetensors file or folder.")
        require("inputs", self.inputs in ("whole", "local"), 'Use "whole" or "local".')
        require("micro_batches", self.micro_batches is None or is_whole(self.micro_batches, 1), "Use 1 or more.")
        clips = self.clip_norm is None or (isinstance(self.clip_norm, Real) and 0 < float(self.clip_norm) <= math.inf)
        require("clip_norm", clips, "Use a number above 0, or None.")
        require("seed", is_whole(self.seed, 0), "Use a whole number from 0 up.")
        require("on_nonfinite", self.on_nonfinite in ("raise", "skip"), 'Use "raise" or "skip".')
        require("dtype", self.dtype is None or type_name(self.dtype) in _TYPES, f"Use one of {', '.join(_TYPES)}.")
        for name in ("residual_dtype", "reduce_dtype"):
            is_known = getattr(self, name) is None or type_name(getattr(self, name)) in _TYPES[:3]
            require(name, is_known, "Use bfloat16, float16 or float32.")
        is_float8 = self.matmul_dtype is None or type_name(self.matmul_dtype).startswith(("float8", "fp8"))
        require("matmul_dtype", is_float8, "Use float8, or leave it out to multiply in dtype.")
        require("offload", self.offload in (None, "optimizer", "none"), 'Use "optimizer" or "none", or leave it out.')
        require("device", self.device in ("auto", "cpu", "cuda", "numpy"), 'Use "auto", "cpu", "cuda" or "numpy".')
        is_timed = isinstance(self.search_time, Real) and float(self.search_time) >= 0
        require("search_time", self.search_time is None or is_timed, "Use a number of seconds from 0 up.")
        require("tune", isinstance(self.tune, bool), "Use True or False.")
        is_free = not self.tune or (self.plan is None and not self.shard)
        require("tune", is_free, "It chooses among all plans, so leave out plan and shard, or tune.")
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit, "memory_limit")

    @cached_property
    def constraints(self) -> Constraints:
        return constraints_of(self.plan)


class Analysed(NamedTuple):
    """A graph, ready to be planned; and the live model that it is of."""

    model: LiveModel
    found: ModelRun
    graph: ShardableGraph
    training: Training | None
    examples: Examples
    optimizing: Optimizing | None = None
    files: Callable[[], Mapping[str, bytes]] = dict
    """It gives a Hugging Face model's config and tokenizer, which checkpoints keep for an export."""
    name: str = ""

    @property
    def traced(self) -> Traced:
        return self.found.recording.traced

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The example's, and those that the model's Python supplies."""
        given = self.found.recording.given(self.examples, self.found.supplied)
        return {name: given.get(x, np.zeros((), x.dtype)) for name, x in self.traced.inputs.items()}

    def search(self, request: Request, cluster: Cluster) -> Search:
        limit = None if request.memory_limit is None else parse_bytes(request.memory_limit, "memory_limit")
        micro_batches = None if request.micro_batches is None else int(request.micro_batches)
        if cluster.name.startswith("local:") and request.device != "numpy":
            cluster = in_precision(cluster, self.graph.precision.half)
        if self.graph.precision.lowered.float8:
            if not cluster.float8_speedup:
                raise ShardwrightError(
                    f"matmul_dtype is float8, but the cluster {cluster.name} has no rate for it. Use GPUs that have "
                    "one, such as h100, or leave matmul_dtype out."
                )
            cluster = replace(cluster, in_float8=True)
        return Search(
            self.graph,
            cluster,
            self.training,
            limit,
            request.shard,
            micro_batches,
            request.search_time,
            int(request.seed),
            self.name,
            None if request.offload is None else request.offload == "optimizer",
        )


@fitting_model
@collector_paused()
def analyse(module: Any, example_inputs: Any, request: Request, *, with_weights: bool) -> Analysed:
    trains = request.optimizer is not None
    if isinstance(module, str | os.PathLike):
        module = sources.load(os.fspath(module), seed=request.seed, training=trains, with_weights=with_weights).module
    if not sources.is_module(module):
        raise ShardwrightError(
            f"the model is of type {type(module).__name__}. "
            "Pass a torch.nn.Module, a sw.nn.Module, or a model's name or file."
        )
    examples = Examples.of(example_inputs)
    start = Start(opened_weights(request.weights), int(request.seed), request.optimizer) if with_weights else None
    model = _live(module, examples, request.loss_fn, start)
    found = model.example(examples, Mode.TRAINING if trains else Mode.INFERENCE)
    traced, members = found.recording.traced, model.look().members
    if trains and not traced.in_training_mode:
        warn("the model is in eval mode, so it trains without dropout. Call model.train() first to have it.")
    for weight, member in zip(traced.weights, members, strict=True) if with_weights else ():
        getattr(weight.value, "table", weight.value).link = model.link_of(member)
    optimizing, training = None, None
    if trains:
        optimizing = _optimizing(request.optimizer, model)
        optimizing.check_reads(found.recording.trainable_outside)
        trainable = {weight.name for weight in traced.weights if weight.trainable}
        groups = {name: group for name, group in optimizing.groups(members).items() if name in trainable}
        training = training_of(model, traced, optimizing, groups, request)
    graph = graph_of(traced, training, request)
    if trains and not graph.trained:
        raise nothing_to_train()
    return Analysed(model, found, graph, training, examples, optimizing, model_files(module), sources.name_of(module))


def nothing_to_train() -> ShardwrightError:
    return ShardwrightError(
        "the loss depends on no trainable parameter. Unfreeze some, or pass optimizer=None for inference."
    )


def training_of(
    model: LiveModel, traced: Traced, optimizing: Optimizing, groups: Mapping[str, int], request: Request
) -> Training:
    """A weight that the forward pass edits is updated after that, by a program of its own."""
    edited = [x.name for x in traced.weights if x.name in groups and x.value in traced.updates]
    if edited and isinstance(model, GraphModel):
        raise ShardwrightError(
            f"the parameter {edited[0]} is changed by both the model and the optimizer. Give it requires_grad=False."
        )
    clip_norm = None if request.clip_norm is None else float(request.clip_norm)
    training = Training(optimizing.optimizer, groups, clip_norm, keeps_gradients=bool(edited))
    _check_caches(traced, training)
    return training


def graph_of(traced: Traced, training: Training | None, request: Request) -> ShardableGraph:
    traced = replace(traced, stores_scores=stores_scores(request.constraints))
    model = Model(traced, trained=training.groups if training else None, outputs=request.outputs)
    half = _half_type(traced, request.dtype)
    return ShardableGraph(model, half, None, set(request.in_bfloat16), _lowered(request, half))


def _lowered(request: Request, half: np.dtype | None) -> LoweredTypes:
    given = {name: getattr(request, name) for name in ("residual_dtype", "reduce_dtype", "matmul_dtype")}
    wanted = {name: type_name(x) for name, x in given.items() if x is not None and type_name(x) != "float32"}
    for name, own in wanted.items():
        if half is None or (name != "matmul_dtype" and own != half.name):
            needed = "bfloat16" if name == "matmul_dtype" else own
            raise ShardwrightError(
                f'{name} is {own}, which needs mixed precision. Pass dtype="{needed}" too, or leave {name} out.'
            )
    return LoweredTypes(*(name in wanted for name in given))


def digest_of(traced: Traced) -> int:
    """Of a graph's form, which must be the same on every rank."""
    results = [*traced.outputs.values(), *traced.kept.values(), *traced.updates.values()]
    nodes = nodes_of([*results, *([] if traced.loss is None else [traced.loss])])
    ops = [(node.op.name, node.attributes, [x.shape for x in node.outputs]) for node in nodes]
    weights = [(x.names, x.value.shape, x.trainable) for x in traced.weights]
    inputs = [(x.shape, x.dtype) for x in traced.inputs.values()]
    return zlib.crc32(repr((ops, weights, inputs, list(traced.outputs), list(traced.kept))).encode())


def opened_weights(weights: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
    """Front ends open safetensors themselves, but not our checkpoints."""
    if weights is None or checkpoint_at(weights) is None:
        return weights
    checkpoint = Checkpoint(weights)
    checkpoint.check_sizes()
    return SavedWeights(checkpoint.folder, checkpoint.state_dict())


def _check_caches(traced: Traced, training: Training) -> None:
    for weight in traced.weights:
        if (
            isinstance(weight.value, Cache)
            and weight.name in training.groups
            and not training.goes_by_rows(weight.name)
        ):
            kind = type(training.optimizer).__name__
            group = 'give its group {"orthogonalize": False}, ' * ("orthogonalize" in training.options(weight.name))
            raise ShardwrightError(
                f"{kind} needs all of {weight.name} at each step, but it has cache_rows. "
                f"Use sparse=True instead, {group}or use another optimizer."
            )


def _live(module: Any, examples: Examples, loss_fn: Callable[..., Any] | None, start: Start | None) -> LiveModel:
    if isinstance(module, nn.Module):
        return NativeModel(module, loss_fn, examples.by_name, start)
    if examples.lods or any(isinstance(tree, Complex) for _, tree in subtrees(examples.trees)):
        raise ShardwrightError("only a sw.nn.Module takes ragged or complex inputs. Pass plain, real arrays.")
    if not is_torch(module, "nn.Module"):
        if start and start.weights is not None:
            raise ShardwrightError("an ONNX model holds its own weights. Leave weights out.")
        return FileModel(module, loss_fn, examples)
    from shardwright.frontends.torch.live.model import TorchModel

    return TorchModel(module, loss_fn, examples.by_name, start, CachedFiles("trace", _MOST_TRACES) if start else None)


def _optimizing(optimizer: Any, model: LiveModel) -> Optimizing:
    if isinstance(optimizer, Optimizer):
        return Optimizing(optimizer, model)
    from shardwright.api.torch_optimizing import TorchOptimizing

    return TorchOptimizing(optimizer, model)


def type_name(dtype: Any) -> str:
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def _half_type(traced: Traced, wanted: Any) -> np.dtype | None:
    """The type of mixed precision, if that is wanted; by default, if most of the weights have it."""
    elements: Counter[str] = Counter()
    for weight in traced.weights:
        elements[weight.value.given_dtype.name] += weight.value.size
    reals = [name for name, _ in elements.most_common() if name in _TYPES]
    own = "float64" if "float64" in reals else next(iter(reals), "float32")
    name = own if wanted is None else type_name(wanted)
    if (name == "float64") != (own == "float64"):
        raise ShardwrightError(
            f"dtype is {name}, but the model's weights are {own}. Convert the model, or leave dtype out."
        )
    return as_dtype(name) if name in _TYPES[:2] else None

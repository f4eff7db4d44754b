"""What a plan holds. These types are also the format of its file, which `docs/plans.md` describes."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from shardwright.planner.plan.explanation import Explanation
from shardwright.planner.plan.figures import Amount, Count, Figure, Length, MemoryByKind, SecondsByKind, Whole
from shardwright.program.sharding import Recompute


class ModelIdentity(Struct):
    """What a model must have in common with the one that was planned."""

    inputs: list[list[Whole]]
    parameters: Whole
    digest: str


class BlockEntry(Struct):
    first: str
    chunk: Whole
    recompute: Recompute


class StorageEntry(Struct, omit_defaults=True):
    weight: list[str]
    state: list[str] = []
    """Only a parameter that is trained needs it."""
    deferred: bool = False
    kept: bool = False


class ShardingRecord(Struct, kw_only=True):
    """The choices, by the names of ops, tensors and factors. A layout has a word for each axis of the mesh."""

    mesh: Annotated[list[Length], Meta(min_length=1)]
    micro_batches: Length
    stages: Length
    interleave: Length
    schedule: Literal["1f1b", "zero-bubble"]
    attention: Literal["fused", "stored"]
    blocks: list[BlockEntry]
    ops: dict[str, list[str]]
    shared_layouts: dict[str, list[str]] = field(name="hubs")
    parameters: dict[str, StorageEntry]
    matmul_pieces: Annotated[int, Meta(ge=2, le=64)] | None = None
    offload: Literal["optimizer"] | None = None

    @property
    def ranks(self) -> int:
        return self.stages * math.prod(self.mesh)


class WorkloadEntry(Struct):
    model: str
    dtype: str
    optimizer: str | None = None
    lowered: list[Literal["residual", "reduction", "float8"]] = []


class MixedAxis(Struct):
    """An axis of the mesh that has another use in a share of the work."""

    axis: str
    length: Whole
    use: str
    share: Figure


class Parallelism(Struct, kw_only=True, omit_defaults=True):
    data: Whole
    expert: Whole
    context: Whole
    tensor: Whole
    replicated: Whole | None = None
    ring: Whole | None = None
    all_to_all: Whole | None = None
    """The ranks among which tokens go to their experts."""
    pipeline: Whole
    zero: Whole
    recompute: dict[str, Whole]
    idle: list[Whole] | None = None
    mixed: list[MixedAxis] | None = None


class BaselineEntry(Struct):
    name: str
    step_time: Figure
    peak_memory: Whole
    fits: bool


class ModuleEntry(Struct):
    module: str
    op: str
    strategy: list[list[Whole]]
    weight_shards: Whole = field(name="weight_slices")
    state_shards: Whole = field(name="state_slices")


class ActivationEntry(Struct):
    factors: list[list[Whole]]
    batch: Whole
    layout: list[Whole]


class InputEntry(ActivationEntry):
    name: str


class ReadEntry(Struct, kw_only=True):
    module: str | None = None
    op: str
    is_matmul: bool = field(name="product")
    uses: list[str]
    layout: list[Whole]
    operand: list[ActivationEntry]
    result: ActivationEntry


class ParameterKind(Struct):
    factors: list[list[Whole]]
    trained: bool
    reads: list[ReadEntry]
    names: list[list[str]]


class TensorsSection(Struct):
    """What exports need without the model. `docs/exports.md` describes it."""

    dtype: Annotated[str, Meta(pattern=r"^b?float16\Z")] | None
    inputs: list[InputEntry]
    attention: list[Whole]
    parameters: list[ParameterKind]


class MeasuredModule(Struct):
    module: str
    predicted_seconds: Figure
    measured_seconds: Figure
    predicted_bytes: Whole
    measured_bytes: Whole


class MeasuredStep(Struct):
    step_time: Figure
    peak_memory: Whole
    ops: list[MeasuredModule]


class PlanRecord(ShardingRecord, kw_only=True):
    """The choices, with what was predicted for them."""

    model: ModelIdentity
    workload: WorkloadEntry | None = None
    cluster: str
    memory_limit: Count
    step_time: Amount
    peak_memory: Count
    fits: bool
    gap: Annotated[float, Meta(ge=0, le=1)]
    search_cost: Amount
    mfu: Figure | None = None
    samples_per_second: Figure | None = None
    tokens_per_second: Figure | None = None
    seconds: SecondsByKind
    memory: MemoryByKind | None = None
    host_memory: Count | None = None
    kernels: str | None = None
    step_time_range: Annotated[list[Amount], Meta(min_length=2, max_length=2)] | None = None
    layout: Parallelism | None = None
    baselines: list[BaselineEntry]
    modules: list[ModuleEntry]
    tensors: TensorsSection | None = None
    search_seconds: Figure | None = None
    explanation: Explanation | None = None
    measured: MeasuredStep | None = None
    remedies: list[str] | None = None
    """For one that does not fit: the changes with which the job does."""

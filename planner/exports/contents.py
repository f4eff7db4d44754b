"""What exports read of a plan's record, checked. Layouts here leave out time, and count factors as the planner does."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardwright.common.errors import ShardwrightError
from shardwright.planner.exports.text import literal
from shardwright.planner.plan.record import factor_names
from shardwright.planner.plan.schema import (
    ActivationEntry,
    ParameterKind,
    PlanRecord,
    ReadEntry,
    StorageEntry,
    TensorsSection,
)
from shardwright.planner.problem.fixing import DEGREES
from shardwright.strategies.layout import REPLICATED, Layout

_MOST_FACTORS, _LONGEST = 256, 1 << 40


class ExportedTensor(NamedTuple):
    factors: tuple[tuple[int, ...], ...]
    """The sizes of each dimension's."""
    layout: Layout
    batch: int = REPLICATED
    """Which factor is the batch."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.factors))

    @property
    def sizes(self) -> list[int]:
        return [size for dim in self.factors for size in dim]


class Read(NamedTuple):
    """An op that reads a parameter."""

    module: str
    op: str
    is_matmul: bool
    uses: tuple[str, ...]
    """Of each axis: a kind of parallelism, or "none"."""
    weight: ExportedTensor
    operand: ExportedTensor | None
    """The first that is not a parameter."""
    result: ExportedTensor
    """As its readers want it."""


class ExportedParameter(NamedTuple):
    names: tuple[str, ...]
    weight: ExportedTensor
    state: ExportedTensor
    is_deferred: bool
    reads: tuple[Read, ...]

    @property
    def name(self) -> str:
        return self.names[0]


class ExportedBlock(NamedTuple):
    chunk: int
    recompute: str
    attention: int
    """How many attention ops it has."""


@dataclass(frozen=True)
class Contents:
    mesh: tuple[int, ...]
    stages: int
    interleave: int
    micro_batches: int
    schedule: str
    stores_scores: bool
    dtype: str | None
    blocks: Sequence[ExportedBlock]
    inputs: Mapping[str, ExportedTensor]
    parameters: Sequence[ExportedParameter]

    @property
    def ranks(self) -> int:
        return self.stages * math.prod(self.mesh)

    @cached_property
    def uses(self) -> list[str]:
        """Each axis goes by its use in most of the matmuls."""
        reads = [read for x in self.parameters for read in x.reads]
        counts = [Counter[str]() for _ in self.mesh]
        for read in [x for x in reads if x.is_matmul] or reads:
            for count, use in zip(counts, read.uses, strict=True):
                count[use] += math.prod(read.weight.shape) * (use != "none")
        return [max(+count, key=count.__getitem__, default="none") for count in counts]

    def zero_stage(self, parameter: ExportedParameter) -> int:
        stored = parameter.weight.layout
        if any(
            x != REPLICATED == y for read in parameter.reads for x, y in zip(stored, read.weight.layout, strict=True)
        ):
            return 3
        return 0 if stored == parameter.state.layout else 2 - parameter.is_deferred

    def commonest_zero_stage(self) -> int:
        sizes = Counter[int]()
        for parameter in self.parameters:
            sizes[self.zero_stage(parameter)] += math.prod(parameter.weight.shape)
        return max(sizes, key=sizes.__getitem__, default=0)


def contents_of(record: PlanRecord) -> Contents:
    section, axes = record.tensors, len(record.mesh)
    if section is None:
        raise ShardwrightError(
            'the plan lacks the section "tensors", which exports read. Make it again with `shardwright plan MODEL -o '
            "NEW.json` and the same options; add `--plan OLD.json` to keep its choices."
        )
    _require(len(section.attention) == len(record.blocks), "the blocks' attention")
    _require(all(0 <= x.chunk < record.stages * record.interleave for x in record.blocks), "the blocks")
    return Contents(
        tuple(record.mesh),
        record.stages,
        record.interleave,
        record.micro_batches,
        record.schedule,
        record.attention == "stored",
        section.dtype,
        [ExportedBlock(x.chunk, x.recompute.value, n) for x, n in zip(record.blocks, section.attention, strict=True)],
        {x.name: _tensor(x, axes, x.name) for x in section.inputs},
        _parameters(record, section, axes),
    )


def _parameters(record: PlanRecord, section: TensorsSection, axes: int) -> list[ExportedParameter]:
    """In the model's order."""
    kinds = {tuple(names): kind for kind in section.parameters for names in kind.names}
    by_name = {names[0]: names for names in kinds if names}
    _require(by_name.keys() == record.parameters.keys(), "the parameters' names")
    return [_parameter(by_name[name], kinds[by_name[name]], x, axes) for name, x in record.parameters.items()]


def _parameter(names: tuple[str, ...], kind: ParameterKind, storage: StorageEntry, axes: int) -> ExportedParameter:
    name, dims = names[0], [f"d{dim}" for dim, sizes in enumerate(kind.factors) for _ in sizes]
    labels = factor_names(dims[:_MOST_FACTORS])
    numbers = {"replicated": REPLICATED} | {label: number for number, label in enumerate(labels)}

    def laid_out(layout: list[int]) -> ExportedTensor:
        return _tensor(ActivationEntry(kind.factors, REPLICATED, layout), axes, name)

    def stored(words: Sequence[str]) -> ExportedTensor:
        _require(all(x in numbers for x in words), f"the entry for {literal(name)}")
        return laid_out([numbers[x] for x in words])

    def read(entry: ReadEntry) -> Read:
        uses = tuple(entry.uses)
        _require(len(uses) == axes and set(uses) <= {*DEGREES, "none"}, f"the entry for {literal(name)}")
        module = name.rpartition(".")[0] if entry.module is None else entry.module
        operand = next((_tensor(x, axes, name) for x in entry.operand), None)
        result = _tensor(entry.result, axes, name)
        return Read(module, entry.op, entry.is_matmul, uses, laid_out(entry.layout), operand, result)

    weight, state = stored(storage.weight), stored(storage.state if kind.trained else storage.weight)
    return ExportedParameter(names, weight, state, storage.deferred or storage.kept, tuple(map(read, kind.reads)))


def _tensor(entry: ActivationEntry, axes: int, name: str) -> ExportedTensor:
    tensor = ExportedTensor(tuple(map(tuple, entry.factors)), tuple(entry.layout), entry.batch)
    sizes = tensor.sizes
    in_range = all(REPLICATED <= x < len(sizes) for x in (*tensor.layout, tensor.batch))
    is_real = len(sizes) <= _MOST_FACTORS and min(sizes, default=0) >= 0 and max(tensor.shape, default=0) <= _LONGEST
    _require(len(tensor.layout) == axes and in_range and is_real, f"the entry for {literal(name)}")
    return tensor


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ShardwrightError(f"the plan is damaged, in {what}. Make it again.")

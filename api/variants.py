"""A step's programs: one for each graph of the model that it has met lately, and each use of that graph."""

import enum
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwright.api import weights
from shardwright.api.compiling import StepCompiler
from shardwright.api.host_tables import LookUp
from shardwright.api.request import Analysed
from shardwright.common.errors import ShardwrightError
from shardwright.common.units import bytes_text
from shardwright.costmodel.cluster import Cluster
from shardwright.frontends.live.recordings import Recording
from shardwright.graph.complex import joined
from shardwright.graph.ir import Lod
from shardwright.graph.model import ASSUMPTION, SIZE_SUFFIX, Model
from shardwright.graph.tensor import Tensor
from shardwright.graph.trees import rebuild
from shardwright.planner.make import collector_paused
from shardwright.planner.plan.transfer import Choices
from shardwright.program.program import Program
from shardwright.program.sharding import Sharding
from shardwright.program.update import Training
from shardwright.runtime import waiting
from shardwright.runtime.executor import Executor
from shardwright.strategies.shardable import ShardableGraph

_KEPT = 32


class Use(enum.Enum):
    STEP = "step"  # with the optimizer's update, if the step has one
    FORWARD = "forward"  # with no update but the model's own, as of batch norm's statistics
    EVALUATION = "evaluation"  # with no update at all
    PROBE = "probe"  # only as far as the values that the model asks for


class Variant:
    """A bound program, with what is needed to give it its numbers and to read its results."""

    def __init__(self, executor: Executor, training: Training | None, graph: ShardableGraph | None = None) -> None:
        """Without `graph`, it is an update alone."""
        self.executor, self.program, self.training = executor, executor.program, training
        self.trained = list(training.groups) if training else []
        self.updated: list[str] = []
        """The weights that the model itself changes."""
        self.draws, self.look_ups = False, {}
        self.rest: Variant | None = None
        """If it pauses after its forward pass, what comes then."""
        if graph is not None:
            model = graph.model
            self.trained = [x.name for value, x in graph.weights.items() if value in graph.trained]
            self.updated = [graph.weights[value].name for value in model.updates]
            self.draws = bool(model.ordinals)
            self.look_ups = {name: LookUp(graph.weights[x.cache].name, x.ids) for name, x in graph.shifts.items()}
            self.input_shapes = [list(x.shape) for x in model.inputs.values()]
            self._checks = [(check.op, check.bound) for check in model.checks]
            self._extents, self._tree = model.extents, model.structure
        self.cohorts: dict[int, list[str]] = {}
        for name in self.trained:
            assert training is not None
            self.cohorts.setdefault(training.cohort(name), []).append(name)

    def suits(self, counts: Mapping[str, int]) -> bool:
        return all(len(set(map(counts.__getitem__, names))) == 1 for names in self.cohorts.values())

    def has_assumed_wrongly(self) -> bool:
        checks = zip(self._checks, self.program.checks, strict=True)
        return any(op == ASSUMPTION and self.executor.io_array(access).item() != 0 for (op, _), access in checks)

    def check_indices(self) -> None:
        for (op, bound), access in zip(self._checks, self.program.checks, strict=True):
            index = self.executor.io_array(access).item()
            if not 0 <= index < bound:
                raise ShardwrightError(
                    f"{op}: index {index} is out of range: it must be from 0 to {bound - 1}. No weight was changed. "
                    "Check the batch's ids and labels against the model's sizes."
                )

    def results(self, dtypes: Mapping[str, np.dtype]) -> dict[str, Any]:
        """By name: each a NumPy array, or a `Tensor` if it is ragged."""
        arrays = {name: self.executor.io_array(access) for name, access in self.program.outputs.items()}
        arrays |= {name: arrays[name].astype(dtype) for name, dtype in dtypes.items() if name in arrays}
        return {name: _output(arrays, name, *extent) for name, extent in self._extents.items()}

    def nested(self, results: Mapping[str, Any]) -> Any:
        """The outputs among them, as the model nests them."""
        return rebuild(self._tree, results, joined)


def _output(arrays: Mapping[str, np.ndarray], name: str, bounded_axis: int | None, lod: Lod) -> Any:
    array = arrays[name]
    if bounded_axis is not None:
        array = array[(slice(None),) * bounded_axis + (slice(int(arrays[name + SIZE_SUFFIX])),)]
    return Tensor.of(array.copy(), lod) if lod else array.copy()


class ProgramSetting(NamedTuple):
    """What all of a step's programs are made for."""

    compiler: StepCompiler
    cluster: Cluster
    memory_limit: int


class Variants:
    def __init__(
        self,
        analysed: Analysed,
        sharding: Sharding,
        executor: Executor,
        setting: ProgramSetting,
        on_new_program: Callable[[Executor], None],
    ) -> None:
        self._graph, self._sharding, self._on_new_program = analysed.graph, sharding, on_new_program
        self.choices, self.setting, self._forms = Choices(analysed.graph, sharding), setting, analysed.graph.forms()
        self.latest: Variant | None = Variant(executor, analysed.training, analysed.graph)
        self._variants = {_key(analysed.found.recording, Use.STEP, analysed.training): self.latest}
        """The one that was used last comes last."""
        on_new_program(executor)

    @property
    def memory(self) -> int:
        return max((variant.program.memory for variant in self._variants.values()), default=0)

    def clear(self) -> None:
        self._variants.clear()
        self.latest = None

    def reseed(self, seed: int) -> bool:
        """Says whether some program must be built again."""
        stale = [key for key, x in self._variants.items() if x.draws and seed != self.setting.compiler.seed]
        self.setting.compiler.seed = seed
        for key in stale:
            del self._variants[key]
        return bool(stale)

    def find(self, recording: Recording | None, use: Use, training: Training | None) -> Variant | None:
        key = _key(recording, use, training)
        if (found := self._variants.pop(key, None)) is not None:
            self._variants[key] = self.latest = found
        return found

    @waiting.at_length()
    def make(
        self, recording: Recording | None, use: Use, training: Training | None, outputs: Any, trains: bool, call: str
    ) -> Variant:
        """With no recording it is the update alone. `trains` says that the step has a loss. All ranks call this."""
        (compiler, _, limit), world = self.setting, self.setting.compiler.world
        key = _key(recording, use, training)
        self._variants.pop(key, None)
        graph: ShardableGraph | None = None

        def check_memory() -> None:
            if program.memory > limit:
                raise ShardwrightError(
                    f"it needs {bytes_text(program.memory, round_up=True)} per rank, where memory_limit is "
                    f"{bytes_text(limit)}. Pass the largest batch as the example, or raise memory_limit."
                )

        with collector_paused():
            if recording is None:
                assert training is not None
                program = compiler.build_update(self._graph, self._sharding, training)
            else:
                graph, sharding = world.together(
                    call, partial(self._analysed, recording, use, training, outputs, trains)
                )[0]
                assert graph is not None
                weights.share_constants(graph, world)
                program = compiler.build(graph, sharding, training, call)
            world.together(call, check_memory)
            made = self._bound(program, training, graph)
        self._on_new_program(made.executor)
        self._variants[key] = self.latest = made
        for old in list(self._variants)[:-_KEPT]:
            del self._variants[old]
        return made

    def _bound(self, program: Program, training: Training | None, graph: ShardableGraph | None) -> Variant:
        bind = partial(self.setting.compiler.bind, make_room=self.clear)
        if training is None or not training.pauses:
            return Variant(bind(program), training, graph)
        (first, second), constants = program.halves(), {x: x.data for x in program.buffers}
        rest = Variant(bind(second), training, graph)
        for buffer, data in constants.items():  # binding lets go of them
            buffer.data = data
        made = Variant(bind(first), training, graph)
        made.rest, rest.updated = rest, []
        return made

    def _analysed(
        self, recording: Recording, use: Use, training: Training | None, outputs: Any, trains: bool
    ) -> tuple[ShardableGraph, Sharding]:
        traced = replace(recording.traced, stores_scores=self._graph.model.stores_scores)
        if use in (Use.EVALUATION, Use.PROBE):
            traced = replace(traced, updates={})
        if use is Use.PROBE:
            asked = {str(number): x.value for number, x in enumerate(recording.questions) if not x.is_static}
            model = Model(replace(traced, kept=asked, doubt=None, retained={}), trained=None, outputs=())
        else:
            model = Model(traced, trained=training.groups if training else () if trains else None, outputs=outputs)
        graph = ShardableGraph(model, self._graph.precision.half, self._forms, (), self._graph.precision.lowered)
        for value in (x for x in model.updates if graph.precision.has_master(x)):
            raise ShardwrightError(
                f"the forward pass has begun to edit {graph.weights[value].name}, which is kept in a narrow type."
            )
        return graph, self.choices.applied_to(graph)


def _key(recording: Recording | None, use: Use, training: Training | None) -> Hashable:
    return recording, use, training and training.form

"""The step that `parallelize` returns."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.graph.errors import ShardwrightError
from shardwright.launch.batches import SETTINGS, Batches, checksum, difference
from shardwright.launch.loss_scale import LossScale
from shardwright.launch.request import Analysed
from shardwright.launch.weights import Held
from shardwright.planner.plan import Plan
from shardwright.runtime.executor import Executor
from shardwright.runtime.world import World

_numbers = itertools.count()  # tells a job's steps apart when ranks compare their calls


@dataclass(frozen=True)
class Result:
    """What a training step gives: the same on every rank, and safe to read on one."""

    loss: float
    grad_norm: float
    """Over all trained weights, before clipping."""
    skipped: bool
    """Whether the weights were left alone, because the loss or the gradient was not finite."""
    outputs: Mapping[str, np.ndarray]

    def __float__(self) -> float:
        return self.loss

    def __format__(self, spec: str) -> str:
        return format(self.loss, spec) if spec else str(self)


class Step:
    """Call it with a batch, on every rank. It owns the weights and the optimizer's state."""

    plan: Plan
    count: int
    """The number of steps taken, skipped ones included."""

    def __init__(
        self,
        analysed: Analysed,
        plan: Plan,
        executor: Executor,
        world: World,
        held: Sequence[Held],
        skips: bool,
    ) -> None:
        # Nothing kept here may lead to the graph: it holds the user's module's weights.
        traced, model, training = analysed.traced, analysed.sites.model, analysed.training
        self.plan, self.count = plan, 0
        self._executor, self._world, self._held, self._skips = executor, world, held, skips
        self._program, self._array = executor.program, executor.port
        self._batches = Batches({name: x.shape for name, x in model.inputs.items()}, analysed.example_dtypes)
        self._optimizer = training.optimizer if training else None
        self._slots = {group: training.slots(name) for name, group in training.groups.items()} if training else {}
        self._checks = [(check.op, check.bound) for check in model.checks]
        self._structure, self._updates = model.structure, 0
        self._buffers, self._keys, self._write_back = traced.buffers, traced.state_keys, traced.write_back
        self._number, self._loss_scale = next(_numbers), LossScale()

    def __call__(self, /, *batch: Any, **named: Any) -> Any:
        """Train on a batch and return a `Result`; or with no optimizer, return the model's outputs."""
        arrays, digests = self._world.together(
            self._call_name("step"),
            lambda: self._prepare(batch, named),
            lambda arrays: checksum(arrays.values()),
        )
        if len(set(digests)) > 1:
            raise difference(self._world.gather({name: checksum([array]) for name, array in arrays.items()}))
        program = self._program
        for name, access in program.inputs.items():
            self._array(access)[...] = arrays[name]
        self._array(program.step)[...] = self.count
        if program.loss_scale is not None:
            self._array(program.loss_scale)[...] = self._loss_scale.factor
        self._executor.run()
        self._check_indices()
        outputs = {name: self._array(access).copy() for name, access in program.outputs.items()}
        if program.loss is None or program.grad_norm is None or program.applied is None:
            self.count += 1
            return {"dict": outputs, "tuple": tuple(outputs.values())}.get(
                self._structure, next(iter(outputs.values()))
            )
        loss, norm, applied = (self._array(x).item() for x in (program.loss, program.grad_norm, program.applied))
        if applied:
            self._loss_scale.succeeded()
        elif not self._overflowed(arrays) and not self._skips:
            wider = "" if program.loss_scale is None else 'use dtype="bfloat16", '
            raise ShardwrightError(
                f"step {self.count} is not finite (loss {loss:g}, gradient norm {norm:g}), so the weights were left as "
                f"they were. Check the batch, lower the learning rate, {wider}"
                'or pass on_nonfinite="skip".'
            )
        self.count, self._updates = self.count + 1, self._updates + applied
        return Result(loss, norm, not applied, outputs)

    def _overflowed(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Whether a step that is not finite can be put down to float16's range. If so, the loss scale is lowered."""
        scaled = self._program.loss_scale is not None
        return scaled and all(np.isfinite(array).all() for array in arrays.values()) and self._loss_scale.lower()

    def _call_name(self, method: str) -> str:
        return method if not self._number else f"{method} (on model {self._number + 1})"

    def _prepare(self, batch: Sequence[Any], named: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Set the optimizer's numbers, and return all that must be the same on every rank."""
        arrays = self._batches.checked(batch, named)
        if (optimizer := self._optimizer) is not None:
            scalars = {}
            for group, slots in self._slots.items():
                options = optimizer._options(group, self.count)
                optimizer._check(options)
                if not set(optimizer._slots(options)) <= set(slots):
                    raise ShardwrightError("momentum was 0 when the step was made. Set it before calling parallelize.")
                scalars[group] = optimizer._scalars(options, self._updates)
            for key, access in self._program.scalars.items():
                self._array(access)[...] = scalars[key.group][key.name]
            arrays[SETTINGS] = np.array([number for own in scalars.values() for number in own.values()], float)
        return arrays

    def _check_indices(self) -> None:
        for (op, bound), access in zip(self._checks, self._program.checks, strict=True):
            index = self._array(access).item()
            if not 0 <= index < bound:
                raise ShardwrightError(
                    f"{op}: index {index} is out of range: it must be from 0 to {bound - 1}. No weight was changed. "
                    "Check the batch's ids and labels against the model's sizes."
                )

    def state_dict(self) -> dict[str, np.ndarray]:
        """The whole weights and buffers, under the module's own keys. Every rank must call this."""
        self._world.agree(self._call_name("state_dict"))
        state = {name: buffer.copy() for name, buffer in self._buffers.items()}
        for held in self._held:
            state |= dict.fromkeys(held.names, held.whole(self._world, self._executor))
        return {key: state[key] for key in self._keys if key in state}

    def write_back(self) -> None:
        """Copy the weights into the module that was passed to `parallelize`. Every rank must call this."""
        self._world.agree(self._call_name("write_back"))
        for held in self._held:
            if not held.is_rounded:
                self._write_back(held.names[0], held.whole(self._world, self._executor))

"""A rank's whole step: every micro-batch, the gradient norm, and the update."""

from collections import defaultdict
from functools import reduce

import numpy as np

from shardwright.graph.ir import STEP, Constant, Origin, Placeholder, State, Value, originating
from shardwright.graph.ops.collective import all_reduce
from shardwright.graph.ops.pointwise import add, cast, is_finite, minimum, sqrt, square, where
from shardwright.graph.ops.shapes import concat, identity
from shardwright.program.buffers import assign_offsets
from shardwright.program.instructions import Program
from shardwright.program.lower import Lowering
from shardwright.program.ops import overwrite
from shardwright.program.partition import Pass
from shardwright.program.rows import Rows, coalesced
from shardwright.program.sharding import Sharding
from shardwright.program.target import Target
from shardwright.program.update import RankShare, Training, Updater
from shardwright.strategies.layout import REPLICATED, TIME, Position, axes_of
from shardwright.strategies.sites import Sites


def build(
    sites: Sites, sharding: Sharding, training: Training | None, rank: int, seed: int = 0, target: Target = Target.CPU
) -> Program:
    model, position = sites.model, Position.of_rank(sharding.mesh, rank)
    weights, masters = {}, {}
    for value, weight in sites.weights.items():
        sizes, storage = sites.factoring.sizes(value), sharding.storage[value]
        weights[value] = State(
            f"weight:{weight.name}", position.shape(sizes, storage.weight), sites.precision.stored(value)
        )
        if sites.precision.has_master(value):
            masters[weight.name] = State(f"master:{weight.name}", position.shape(sizes, storage.state), value.dtype)
    gradients = _Gradients(sharding, position, eager=target is Target.CPU)
    loss_scale = Placeholder("loss_scale", (), np.float32) if training and sites.precision.scales_loss else None
    passes = []
    for gradients.micro_batch in range(sharding.mesh[TIME]):
        one = Pass(sites, sharding, Position.of_rank(sharding.mesh, rank, gradients.micro_batch), weights, seed)
        passes.append(one.forward())
        one.backward(gradients.deliver, loss_scale)

    summary: list[Value] = []
    effects: list[Value] = []
    scalars = {}
    with originating(Origin("", "update" if training else "forward")):
        results = {value: _joined(sites, sharding, value, [one[value] for one in passes]) for value in model.results}
        go: Value = Constant(True)
        for check in model.checks if training or model.updates else ():
            go &= (results[check.worst] >= 0) & (results[check.worst] < check.bound)
        changed = {value: one.updated(value) for value in model.updates}
        if training is not None and model.loss is not None:
            gradients.coalesce(sites)
            norm = gradients.norm()
            norm = norm if loss_scale is None else norm / loss_scale
            go &= is_finite(results[model.loss]) & is_finite(norm)
            scale = None if training.clip_norm is None else minimum(training.clip_norm / (norm + 1e-6), 1)
            if loss_scale is not None:
                scale = (1 if scale is None else scale) / loss_scale
            updater = Updater(training, position)
            for value, grad in gradients.totals.items():
                name, dims, storage = sites.weights[value].name, sites.dims(value), sharding.storage[value]
                own = Rows(gradients.indices[value], grad) if value in gradients.indices else grad
                effects += updater.update(name, weights[value], masters.get(name), own, dims, storage, scale, go)
            summary, scalars = [results[model.loss], norm, go], updater.scalars
    with originating(Origin("", "update")):  # a phase of its own, so that no loop reads what it overwrites elsewhere
        effects += [overwrite(weights[value], new.reshape(weights[value].shape), go) for value, new in changed.items()]

    # Over several micro-batches, dense gradients are summed in placeholders, which last already.
    lasting = [x for value, x in gradients.totals.items() if sharding.mesh[TIME] == 1 or value in gradients.indices]
    lowering = Lowering([*results.values(), *summary, *lasting], effects, target)
    program = Program(
        position,
        lowering.instructions,
        {name: lowering.access(value) for name, value in (*model.inputs.items(), *sites.shifts.items())},
        lowering.access(STEP),
        {sites.weights[value].name: lowering.access(slice_) for value, slice_ in weights.items()},
        {key: lowering.access(value) for key, value in scalars.items()},
        {name: lowering.access(results[value]) for name, value in model.outputs.items()},
        [lowering.access(results[check.worst]) for check in model.checks],
        masters={name: lowering.access(master) for name, master in masters.items()},
        loss_scale=None if loss_scale is None else lowering.access(loss_scale),
    )
    if summary:
        program.loss, program.grad_norm, program.applied = map(lowering.access, summary)
    assign_offsets(program, target)
    return program


class _Gradients:
    """Sums the parameters' gradients over micro-batches, and their squares over parameters.

    With `eager`, each is squared while it is in cache; otherwise at the end, so that nothing waits for its traffic.
    """

    def __init__(self, sharding: Sharding, position: Position, eager: bool) -> None:
        self.sharding, self.position, self.eager, self.micro_batch = sharding, position, eager, 0
        self.totals: dict[Value, Value] = {}
        self.indices: dict[Value, Value] = {}
        """For each row-sparse table, where the rows of its total belong in the rank's share."""
        self._parts: dict[Value, list[Rows]] = defaultdict(list)
        self._squares: Value = Constant(0, np.float64)

    def deliver(self, parameter: Value, grad: Value | Rows) -> None:
        if isinstance(grad, Rows):
            self._parts[parameter].append(grad)
            return
        if self.micro_batch:
            total = self.totals[parameter]
            grad = overwrite(total, total + grad, True)
        elif self.sharding.mesh[TIME] > 1:
            grad = overwrite(Placeholder("gradient", grad.shape, grad.dtype), grad, True)
        self.totals[parameter] = identity(grad)  # two parameters may have been given one value
        if self.eager and self.micro_batch == self.sharding.mesh[TIME] - 1:
            self._square(parameter)

    def coalesce(self, sites: Sites) -> None:
        for table, parts in self._parts.items():
            share = RankShare(sites.dims(table), self.sharding.storage[table].state, self.position)
            self.indices[table], self.totals[table] = coalesced(parts, share.rows)
            if self.eager:
                self._square(table)

    def _square(self, parameter: Value) -> None:
        # Of the ranks that hold the same share, only the first counts it.
        copies = axes_of(self.sharding.storage[parameter].state, REPLICATED)
        squares = cast(square(self.totals[parameter]).sum(), np.float64)
        self._squares += where(self.position.is_first(copies), squares, 0)

    def norm(self) -> Value:
        for parameter in () if self.eager else self.totals:
            self._square(parameter)
        axes = tuple(axis for axis, size in enumerate(self.sharding.mesh) if axis != TIME and size > 1)
        return sqrt(all_reduce(self._squares, axes))


def _joined(sites: Sites, sharding: Sharding, value: Value, parts: list[Value]) -> Value:
    """A result for the whole batch, from those of the micro-batches."""
    timing = sites.timing(sharding.mesh)
    if value in timing.summed:
        return reduce(add, parts)
    factor = REPLICATED if sites.is_free(value) else sites.factor_number(value, timing.batch)
    if factor == REPLICATED:
        return parts[0]
    sizes = sites.factoring.sizes(value)
    return concat([x.reshape((*sizes[:factor], -1, *sizes[factor + 1 :])) for x in parts], factor).reshape(value.shape)

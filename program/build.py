"""A rank's whole step: its stage's tasks for every micro-batch, the gradient's norm, and the update."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwright.graph.ir import STEP, Value
from shardwright.graph.place import RaggedSize, cut
from shardwright.program.buffers import assign_offsets
from shardwright.program.calls import Call, Frame, Function, Run
from shardwright.program.drafts import Role
from shardwright.program.gradients import REDUCE, SQUARE, Delivery, squares_at_once
from shardwright.program.inputs import LocalInputs
from shardwright.program.instructions import Access, Buffer, Instruction, Life
from shardwright.program.library import Library, can_offload, paths_of
from shardwright.program.link import Instance, Linker, Scope
from shardwright.program.pieces import Pieces
from shardwright.program.pipeline import Message, Phase, Task, timetable
from shardwright.program.program import FORWARD, GRADIENTS, UPDATE, Program
from shardwright.program.sharding import Sharding
from shardwright.program.staging import Part, Staging, parts_of
from shardwright.program.summary import Summary
from shardwright.program.target import Target
from shardwright.program.update import GRADIENT, Training
from shardwright.program.views import View
from shardwright.strategies.layout import PARTIAL, TIME, Position
from shardwright.strategies.redistribute import Move, steps
from shardwright.strategies.rows import data_axes
from shardwright.strategies.shardable import ShardableGraph

_RECEIVE, _TASK, _SEND, _CATCH_UP = "receive", "task", "send", "catch up"


class _Entry(NamedTuple):
    """One thing that a stage does."""

    chunk: int
    micro_batch: int
    kind: str
    phase: Phase


class _Trip(NamedTuple):
    """The calls of a micro-batch's way through a chunk. All micro-batches of a kind share them."""

    calls: dict[tuple[str, Phase], list[Call]]
    scope: Scope
    is_pinned: bool


class _Builder:
    def __init__(self, library: Library, sharding: Sharding, rank: int, seed: int) -> None:
        self.library, self.graph, self.linker = library, library.graph, Linker(library, seed)
        self.staging, self.position = Staging(library.graph, sharding), Position.of_rank(sharding.mesh, rank)
        self.held = [x for x in self.graph.weights if self.position.stage in self.staging.holders(x)]
        self.last = Scope(self.linker)
        """That of the calls after the last micro-batch."""
        self._count, self._overlaps = sharding.mesh[TIME], library.target.can.overlaps
        self._trips: dict[Hashable, _Trip] = {}
        self.square_of: dict[str, int] = {}
        training = library.training
        self._keeps, self._accumulates = (training.keeps_gradients, training.accumulates) if training else (False,) * 2

    def _entries(self, trains: bool) -> Iterator[_Entry]:
        """Where communication overlaps, a task leaves the sums of its last block's gradients until after the next."""
        pipeline, stage = self.staging.pipeline, self.position.stage
        left: list[_Entry] = []
        for item in timetable(pipeline, self._count, trains, self._overlaps):
            if isinstance(item, Message):
                for task, kind in ((item.source, _SEND), (item.source.follower, _RECEIVE)):
                    if pipeline.stage_of(task.chunk) == stage:
                        yield _Entry(task.chunk, task.micro_batch, kind, task.phase)
            elif pipeline.stage_of(item.chunk) == stage:
                yield (entry := _Entry(item.chunk, item.micro_batch, _TASK, item.phase))
                if self._overlaps and item.phase is pipeline.delivering:
                    yield from left
                    left = [entry._replace(kind=_CATCH_UP)]
        yield from left

    def _deliveries(self, entries: Sequence[_Entry]) -> dict[tuple[int, int], dict[Value, Delivery]]:
        """For each chunk, in the first micro-batch, in those in between (as 1), and in the last."""
        times, phase, last = {x: n for n, x in enumerate(entries)}, self.staging.pipeline.delivering, self._count - 1
        whens: dict[Value, dict[tuple[int, int], int]] = defaultdict(dict)
        for block, use in self._uses.items():
            for weight in use.delivered:
                is_left = self._overlaps and not self.staging.sharding.storage[weight].deferred
                kind = _CATCH_UP if is_left and block is self.staging.chunks[block.chunk][0] else _TASK
                whens[weight] |= {
                    (block.chunk, n): times[_Entry(block.chunk, n, kind, phase)] for n in {0, min(1, last), last}
                }
        found: dict[tuple[int, int], dict[Value, Delivery]] = defaultdict(dict)
        for weight, own in whens.items():
            is_begun = self._sums_in_state(weight)
            if is_begun:
                self.linker.lasting[Role.TOTAL, weight] = self.state(GRADIENT, weight).buffer
            first = -1 if is_begun and self._accumulates else min(own.values())
            for key, time in own.items():
                found[key][weight] = Delivery(time == first, time == max(own.values()))
        return found

    def _sums_in_state(self, weight: Value) -> bool:
        """Whether a gradient that is to be kept can be added up where it stays."""
        staging, storage = self.staging, self.staging.sharding.storage[weight]
        moves = {x.move for x in steps(staging.gradient_layout(weight), storage.state) if storage.deferred}
        is_rounded = moves and self.graph.precision.reduced(weight) != weight.dtype
        if not self._keeps or self.library.loss_scale is not None or is_rounded:
            return False
        return not moves and not staging.holders(weight)[1:] if self._accumulates else moves <= {Move.ALL_REDUCE}

    def _first_row(self, micro_batch: int) -> int:
        batch = self.graph.timing(self.position.mesh).batch
        return cut(batch.size, self._count, micro_batch)[0] if batch else 0

    def _like(self) -> list[int]:
        """For each micro-batch, the first whose shards have the same shapes. The very first stands only for itself."""
        batch, firsts = self.graph.timing(self.position.mesh).batch, dict[int, int]()
        if batch is None or isinstance(batch.size, RaggedSize):
            return list(range(self._count))
        return [n and firsts.setdefault(n * batch.size % self._count, n) for n in range(self._count)]

    def tasks(self) -> list[Run]:
        *first, main = self.staging.passes()
        runs = self._tasks(first[0]) if first else []
        if first and main.pipeline.stages > 1:
            roots = [x for x in self.graph.makers if x in main.timing.total_roots]
            code = self.library.shared_totals(main, roots, self.position)
            runs.append(Run(Instance(Scope(self.linker), code, roots).calls(), Frame()))
        return runs + self._tasks(main)

    def _tasks(self, staging: Staging) -> list[Run]:
        trains = self.library.trains and not staging.is_first_pass
        entries, like = list(self._entries(trains)), self._like()
        own = (block for block in staging.blocks if staging.pipeline.stage_of(block.chunk) == self.position.stage)
        self._uses = {block: self.library.use_of(staging, block) for block in own}
        deliveries = self._deliveries(entries) if trains else {}
        frames: dict[tuple[int, int], tuple[_Trip, Frame]] = {}
        for chunk, number in sorted({entry[:2] for entry in entries}):
            is_last, lowered_as = number == self._count - 1, like[number]
            found = deliveries.get((chunk, number if is_last else min(number, 1)), {})
            if (trip := self._trip(staging, chunk, lowered_as, found, is_last)).is_pinned:
                trip = self._trip(staging, chunk, lowered_as := number, found, is_last)
            frame, local = self.frame(trip.scope), self.library.globals.local
            frame.rows = self._first_row(number) - self._first_row(lowered_as)
            frame.own_rows = local.first_row(number) - local.first_row(lowered_as) if local else 0
            frames[chunk, number] = trip, frame
            if is_last and not staging.is_first_pass:
                handed = trip.scope.held.items()
                self.last.held |= {
                    key: x for key, x in handed if key[1] in self.graph.weights and key[0] is not Role.GRADIENT
                }
        return [Run(frames[x[:2]][0].calls[x[2:]], frames[x[:2]][1], x.kind == _TASK) for x in entries]

    def frame(self, scope: Scope) -> Frame:
        """It takes the next slots of each kind."""
        frame = Frame()
        for role, value, buffer in scope.slots:
            key = (role, None if role is Role.SQUARES else value)
            whole = self.linker.lasting.setdefault(key, Buffer(0, buffer.dtype, Life.LASTING))
            if role is Role.SQUARES and value is not None:
                self.square_of[self.graph.weights[value].name] = whole.count
            frame.slots[buffer], whole.count = (whole, whole.count), whole.count + buffer.count
        return frame

    def _trip(
        self, staging: Staging, chunk: int, micro_batch: int, deliveries: Mapping[Value, Delivery], is_last: bool
    ) -> _Trip:
        if (key := (staging, chunk, micro_batch, is_last)) in self._trips:
            return self._trips[key]
        library, scope, blocks = self.library, Scope(self.linker), staging.chunks[chunk]
        position = self.position._replace(coordinates=(micro_batch, *self.position.coordinates[1:]))
        codes = {x: library.block(staging, self._uses[x], position, deliveries, is_last) for x in blocks}
        outlines = {x: self._uses[x].outline for x in blocks}
        own = {x: Instance(scope, codes[x], y.values, y.nodes, paths_of(self.graph, y)) for x, y in outlines.items()}
        calls: dict[tuple[str, Phase], list[Call]] = defaultdict(list)

        def message(phase: Phase, source: int, kind: str) -> None:
            if phase is not Phase.WEIGHTS and all(
                0 <= x < len(staging.chunks) for x in (source, Task(phase, source, 0).follower.chunk)
            ):
                code = library.message(staging, phase, source, position, kind == _SEND)
                calls[kind, phase] = Instance(scope, code, staging.carried(phase, source)[0]).calls()

        for phase in list(Phase)[
            : staging.pipeline.delivering + 1 if library.trains and not staging.is_first_pass else 1
        ]:
            message(phase, chunk - (1 if phase is Phase.FORWARD else -1), _RECEIVE)
            for part, block in parts_of(blocks, phase, staging.pipeline.zero_bubble):
                kind, part = (_CATCH_UP, Part.ACCUMULATE) if part is Part.LEAVE else (_TASK, part)
                calls[kind, phase] += own[block].call(part)
            message(phase, chunk, _SEND)
        return self._trips.setdefault(key, _Trip(calls, scope, any(x.is_pinned for x in codes.values())))

    def _rows(self, weight: Value) -> int | None:
        looked_up = self.linker.lasting.get((Role.LOOKED_UP, weight))
        return None if weight not in self.graph.row_sparse else looked_up.count if looked_up else 0

    def finish(self) -> list[Call]:
        """All stages take the weights in one order."""
        own = []
        for weight in self.trained():
            if not squares_at_once(self.staging, weight, self._overlaps):
                count = self._rows(weight) or (0 if (Role.TOTAL, weight) in self.linker.lasting else None)
                own.append(
                    Instance(self.last, self.library.finish(self.staging, weight, self.position, count), [weight])
                )
        calls = [call for part in (REDUCE, SQUARE) for instance in own for call in instance.call(part)]
        for weight in self.trained() if self._keeps else ():
            total = self.last.held.get((Role.TOTAL, weight)) or self.linker.lasting[Role.TOTAL, weight]
            if not total.name:
                code = self.library.keep_gradient(self.staging, weight, self.position, self._rows(weight))
                calls += Instance(self.last, code, [weight]).calls()
        return calls

    def pieces(self) -> Iterator[tuple[str, Pieces]]:
        graph, staging, mesh = self.graph, self.staging, self.position.mesh
        wanted = [(name, Role.RETAINED, x) for name, x in graph.model.retained.items()]
        wanted += [(name, Role.WATCHED, x) for name, x in graph.model.watched.items() if x in graph.watched]
        for name, role, value in wanted:
            root, buffer = graph.root_of(value), self.linker.lasting.get((role, graph.root_of(value)))
            time, *space = staging.form(root, role is Role.WATCHED)[0]
            is_sum = time < 0 and (role is Role.WATCHED or root in graph.timing(mesh).summed)
            first = Position(mesh, (0,) * len(mesh), staging.stage_of(graph.makers[root][0]))
            own = Access(buffer, 0, (buffer.count,), (1,)) if buffer and buffer.count else None
            layout = (PARTIAL if is_sum else time, *space)
            yield name, Pieces(value, root, graph.factoring.sizes(root), layout, first, own)

    def trained(self) -> list[Value]:
        return [x for x in self.held if x in self.graph.trained] if self.library.training else []

    def update(self) -> list[Call]:
        library, calls = self.library, []
        for weight in () if self._keeps else self.trained():
            code = library.update(self.staging, weight, self.position, self._rows(weight))
            calls += Instance(self.last, code, [weight]).calls()
        for weight in (x for x in self.graph.model.updates if (Role.VALUE, x) in self.last.held):
            calls += Instance(self.last, library.assign(self.staging, weight, self.position), [weight]).calls()
        return calls

    def state(self, kind: str, weight: Value) -> Access:
        storage, precision = self.staging.sharding.storage[weight], self.graph.precision
        layout, dtype = (
            (storage.weight, precision.stored(weight)) if kind == "weight" else (storage.state, weight.dtype)
        )
        like = Value(self.position.shape(self.graph.factoring.sizes(weight), layout), dtype)
        on_host = (
            kind == "master" and self.staging.sharding.offloads and can_offload(self.graph, weight, self.library.target)
        )
        return View.dense(
            self.linker.named(kind, weight, Buffer(like.size, dtype, on_host=on_host)), like.shape
        ).access()

    def program(self, entry_points: dict[str, list[Run]]) -> Program:
        declare = self.library.globals.declare
        scalars = {key: declare(value) for key, value in self.library.scalars.items()}
        return Program(self.position, entry_points, declare(STEP), scalars=scalars, moving=self.library.globals.moving)


def build(
    graph: ShardableGraph,
    sharding: Sharding,
    training: Training | None,
    rank: int,
    seed: int = 0,
    target: Target = Target.CPU,
    local_inputs: Sequence[str] = (),
) -> Program:
    """With `local_inputs`, the names of the batch's, it reads only its own rows, or raises `NeedsWholeBatch`."""
    position, axes = (
        Position.of_rank(sharding.mesh, rank),
        data_axes(graph, sharding.assignments) if local_inputs else (),
    )
    local = LocalInputs(graph, local_inputs, position, axes) if axes else None
    library, model = Library(graph, training, target, local=local), graph.model
    builder = _Builder(library, sharding, rank, seed)
    runs = builder.tasks()
    pauses, held = training is not None and training.pauses, builder.last.held.items()
    handed_on = {x: None for (role, _), x in held if x.life is Life.TEMPORARY and not (pauses and role is Role.VALUE)}
    calls = builder.finish()
    frame = builder.frame(builder.last)
    summary = Summary(builder.last, builder.staging, builder.position)
    if pauses:
        assert sharding.mesh[TIME] == sharding.pipeline.chunks == 1
        forward = [runs[0], Run([*summary.calls, *builder.update()], runs[0].frame)]
        program = builder.program({FORWARD: forward, GRADIENTS: [*runs[1:], Run(calls, frame)]})
    else:
        runs.append(Run([*calls, *summary.calls], frame))
        program = builder.program({GRADIENTS if training else FORWARD: runs, UPDATE: [Run(builder.update(), frame)]})
    inputs: dict[str, Value] = {**model.inputs, **graph.shifts}
    if local is not None:
        inputs = {name: x for name, x in inputs.items() if x not in local.totals.spread and x in graph.read}
        inputs |= {local.names[value]: stand_in for value, stand_in in local.stand_ins.items()}
    program.inputs, program.local_inputs = {name: library.globals.declare(x) for name, x in inputs.items()}, local
    program.weights = {graph.weights[x].name: builder.state("weight", x) for x in builder.held}
    program.masters = {
        graph.weights[x].name: builder.state("master", x) for x in builder.held if graph.precision.has_master(x)
    }
    program.outputs = {name: summary.results[value] for name, value in model.outputs.items()}
    program.checks = [summary.results[check.worst] for check in model.checks]
    program.loss = None if model.loss is None else summary.results[model.loss]
    program.loss_scale = None if library.loss_scale is None else library.globals.declare(library.loss_scale)
    if summary.norm is not None:
        program.grad_norm, program.applied = summary.norm, library.globals.declare(library.go)
    for weight in (x for x in builder.trained() if training and training.keeps_gradients):
        program.gradients[graph.weights[weight].name] = builder.state(GRADIENT, weight)
    if program.gradients and (squares := builder.linker.lasting.get((Role.SQUARES, None))):
        program.squares, program.square_of = Access(squares, 0, (squares.count,), (1,)), builder.square_of
    program.pieces, program.in_float8 = dict(builder.pieces()), graph.precision.lowered.float8
    assign_offsets(program, target, handed_on)
    return program


def build_update(graph: ShardableGraph, sharding: Sharding, training: Training, rank: int, target: Target) -> Program:
    """The update alone, of the weights that `training` names, from the gradients that a step has kept."""
    builder, calls = _Builder(Library(graph, training, target), sharding, rank, 0), []
    gradients = {x: builder.state(GRADIENT, x) for x in builder.held if graph.weights[x].name in training.groups}
    for weight, gradient in gradients.items():
        builder.last.held[Role.TOTAL, weight] = gradient.buffer
        code = builder.library.update(builder.staging, weight, builder.position, None, alone=True)
        calls += Instance(builder.last, code, [weight]).calls()
    program = builder.program({UPDATE: [Run(calls, Frame())]})
    program.gradients = {graph.weights[weight].name: gradient for weight, gradient in gradients.items()}
    program.gradient_factor = builder.library.globals.declare(builder.library.factor)
    assign_offsets(program, target)
    return program


def single_function(
    instructions: list[Instruction], position: Position, step: Access, target: Target, **arrays: dict[str, Access]
) -> Program:
    """A program that is not a model's. `arrays` are its `inputs`, `outputs` or `weights`."""
    program = Program(position, {FORWARD: [Run([Call(Function("main", instructions))], Frame())]}, step, **arrays)  # type: ignore[arg-type]
    assign_offsets(program, target)
    return program

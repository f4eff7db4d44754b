"""A program as actions on streams, with the waits between them. Making this needs no GPU."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from shardwright.graph.ops.matmuls import matmul
from shardwright.program import ops
from shardwright.program.hazards import COMPUTE, InFlight, Touched
from shardwright.program.instructions import Action, Buffer, Instruction, KernelCall, Loop
from shardwright.program.program import Program
from shardwright.runtime.cuda.batches import Batch, batches
from shardwright.runtime.cuda.blas import Gemm, as_loop, gemms
from shardwright.runtime.cuda.compiler import PLAIN
from shardwright.runtime.cuda.forms import BATCHED, Form, FormChooser, kinds_of
from shardwright.runtime.cuda.kernels import KERNELS
from shardwright.runtime.cuda.launches import CudaLaunch, Workspace
from shardwright.runtime.cuda.printer import loop_launches
from shardwright.runtime.cuda.regular import NcclForm, Regular, regular_commands
from shardwright.runtime.cuda.routing import Repeat, Routed
from shardwright.runtime.cuda.swaps import GpuSwap, Swapper, axes_of, members
from shardwright.runtime.cuda.templates import KernelContext
from shardwright.strategies.layout import Position

_MOST_CALL_VARIANTS, _MOST_LOOP_VARIANTS = 8, 32


class Zero(NamedTuple):
    buffer: Buffer


class OnHost(NamedTuple):
    """An op that has neither a sound kernel nor an expansion runs its NumPy function."""

    call: KernelCall


class Mark(NamedTuple):
    """Notes how far the stream has got."""

    number: int


class Await(NamedTuple):
    """Holds the stream back until another has passed a mark."""

    number: int


Command = CudaLaunch | Gemm | Zero | OnHost | GpuSwap | Regular | Routed | Repeat | Mark | Await


class CommandRange(NamedTuple):
    """The commands that carry out some instructions, without the waits before them."""

    instructions: Sequence[Instruction]
    stream: int
    commands: range


def stream_key(call: KernelCall, position: Position) -> Hashable:
    """Over NCCL, collectives with the same key share a stream.

    Those of one group must, since they share a communicator, on which NCCL runs one call at a time.
    """
    return members(position, axes_of(call))


class StreamSchedule:
    """With NCCL, `forms` has an entry for each collective. Without, it is None, and all are swaps on one stream.

    `general` asks for kernels that serve other shapes too (see `sizes.py`). All ranks must pass the same, since it can
    change the order of a sum. The `chooser` may give a kernel a simpler form still.
    """

    def __init__(
        self,
        program: Program,
        shared_bytes: int,
        forms: Sequence[NcclForm] | None,
        general: bool = False,
        chooser: FormChooser | None = None,
        one_stream: bool = False,
    ) -> None:
        self.chooser, self._one_stream = chooser or FormChooser(), one_stream or forms is None
        self.commands: list[tuple[Command, int]] = []
        """Each with the number of its stream."""
        self.stretches: list[CommandRange] = []
        self.marks = 0
        self._in_flight: InFlight[int] = InFlight()
        context, planned = (
            KernelContext(Workspace(program.memory), shared_bytes, general),
            batches(program.instructions),
        )
        local = [x for x in planned if not ops.is_collective(x.instructions[0])]
        self.computed = dict(zip(local, _compute_all(local, context, self.chooser), strict=True))
        """The commands of all but the collectives."""
        self.memory = context.workspace.stop
        """The bytes of the arena and the workspaces."""
        traffic = iter(self._plan_collectives(program, forms, general))
        firsts, done = [batch.instructions[0] for batch in planned], 0
        for loop in (*ops.further_rounds(firsts), range(len(planned), len(planned))):
            for batch in planned[done : loop.start]:
                self._run(batch, traffic)
            if loop and isinstance(begin := firsts[loop.start - 1], KernelCall):
                self._repeat(begin, planned[loop.start : loop.stop], traffic)
            done = loop.stop
        self.commands += [(Await(mark), COMPUTE) for mark in self._in_flight.latest()]

    def _plan_collectives(
        self, program: Program, forms: Sequence[NcclForm] | None, general: bool
    ) -> list[tuple[Sequence[Command], int]]:
        """Each collective's commands and stream. Every stream stages its pieces in a workspace of its own."""
        calls, by_key = collectives(program), defaultdict(list)
        for i, call in enumerate(calls):
            by_key[None if self._one_stream else stream_key(call, program.position)].append(i)
        found: dict[int, tuple[Sequence[Command], int]] = {}
        for stream, own in enumerate(by_key.values(), COMPUTE + 1):
            staging = Workspace(self.memory)
            for i in own:
                form = self.chooser.form_for(kinds_of(calls[i]), general)
                commands: Sequence[Command]
                if calls[i].op is ops.all_to_all:
                    commands = [Routed(calls[i])]
                elif forms is None or forms[i] is NcclForm.SWAPS:
                    commands = Swapper(calls[i], program.position, staging, bool(form)).actions
                else:
                    commands = regular_commands(calls[i], forms[i], staging, bool(form))
                found[i] = _marked(commands, form), stream
            self.memory = staging.stop
        return [found[i] for i in range(len(calls))]

    def _add(self, batch: Batch, commands: Sequence[Command], stream: int) -> None:
        first = len(self.commands)
        self.commands += [(command, stream) for command in commands]
        self.stretches.append(CommandRange(batch.instructions, stream, range(first, len(self.commands))))

    def _run(self, batch: Batch, traffic: Iterator[tuple[Sequence[Command], int]]) -> None:
        use = Touched.of(batch.instructions)
        commands, stream = (self.computed[batch], COMPUTE) if batch in self.computed else next(traffic)
        if stream != COMPUTE:
            ready, done, self.marks = self.marks, self.marks + 1, self.marks + 2
            self.commands += [(Mark(ready), COMPUTE), (Await(ready), stream)]
        self.commands += [(Await(mark), stream) for mark in self._in_flight.in_the_way(use, stream)]
        self._add(batch, commands, stream)
        if stream != COMPUTE:
            self.commands.append((Mark(done), stream))
            self._in_flight.start(done, use, stream)

    def _repeat(
        self, begin: KernelCall, body: Sequence[Batch], traffic: Iterator[tuple[Sequence[Command], int]]
    ) -> None:
        """Further rounds are rare. They wait for all collectives, and then run on the compute stream alone."""
        start = len(self.commands)
        self.commands.append((Repeat(begin.inputs[0], begin.attributes["routing"], 0), COMPUTE))
        self.commands += [(Await(mark), COMPUTE) for mark in self._in_flight.latest()]
        for batch in body:
            self._add(batch, self.computed[batch] if batch in self.computed else next(traffic)[0], COMPUTE)
        self.commands[start] = (
            Repeat(begin.inputs[0], begin.attributes["routing"], len(self.commands) - start - 1),
            COMPUTE,
        )


def collectives(program: Program) -> list[KernelCall]:
    return [x for x in program.instructions if isinstance(x, KernelCall) and ops.is_collective(x)]


def _compute_all(local: Sequence[Batch], context: KernelContext, chooser: FormChooser) -> list[Sequence[Command]]:
    """Where one op or loop comes in many shapes, as over packed sequences, they share its general form."""
    commands = [_compute(batch, context, chooser) for batch in local]
    families: dict[tuple[Hashable, int], list[int]] = defaultdict(list)
    for i, x in enumerate(() if context.general else (batch.instructions[0] for batch in local)):
        if isinstance(x, KernelCall):
            families[x.op, _MOST_CALL_VARIANTS].append(i)
        # Other ranks may decide otherwise, so a loop with a sum, whose bits depend on its form, is left alone.
        elif not any(line.action in (Action.REDUCE, Action.ACCUMULATE) for line in x.body):
            families[x.body, _MOST_LOOP_VARIANTS].append(i)
    for (_, most), family in families.items():
        if len({tuple(x.source for x in commands[i] if isinstance(x, CudaLaunch)) for i in family}) > most:
            for i in family:
                commands[i] = _compute(local[i], context._replace(general=True), chooser)
    return commands


def _marked(commands: Sequence[Command], form: Form) -> Sequence[Command]:
    if form is not Form.PLAIN:
        return commands
    return [x._replace(source=PLAIN + x.source) if isinstance(x, CudaLaunch) else x for x in commands]


def _compute(batch: Batch, context: KernelContext, chooser: FormChooser) -> Sequence[Command]:
    launch, kinds = batch.launch(), dict.fromkeys(kind for x in batch.instructions for kind in kinds_of(x))
    form = chooser.form_for([*kinds, BATCHED], True) if launch else chooser.form_for(kinds, context.general)
    if launch and form is not Form.PLAIN:
        return [launch]
    context = context._replace(general=bool(form))
    return _marked([command for x in batch.instructions for command in _commands(x, context, form)], form)


def _commands(instruction: Instruction, context: KernelContext, form: Form) -> Sequence[Command]:
    context.workspace.clear()
    if isinstance(instruction, Loop):
        return loop_launches(instruction, context.workspace, context.general)
    if instruction.op in ops.MARKS:
        return []
    if instruction.op in (matmul, ops.add_matmul):
        if not instruction.inputs[0].shape[-1]:
            return [Zero(instruction.outputs[0].buffer)] * (instruction.op is matmul)
        if form is Form.PLAIN:
            return [y for x in gemms(instruction) for y in loop_launches(as_loop(x), context.workspace, True)]
        return list(gemms(instruction))
    kernel = KERNELS.get(instruction.op)
    return kernel(instruction, context) if kernel and form is not Form.HOST else [OnHost(instruction)]

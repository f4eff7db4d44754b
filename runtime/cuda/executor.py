"""A program, bound to a GPU."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from shardwright.common.errors import warn
from shardwright.program.instructions import Access, Buffer
from shardwright.program.program import Program
from shardwright.runtime import waiting
from shardwright.runtime.comm.routing import Rounds
from shardwright.runtime.cpu.arena import release_free_memory, view
from shardwright.runtime.cpu.numpy_backend import Task, in_turn
from shardwright.runtime.cuda.binding import LibraryCall, LocalCommand, bind_local, compiled
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.forms import GRAPH, Form, Trial
from shardwright.runtime.cuda.kernels import KERNELS
from shardwright.runtime.cuda.launches import round_up
from shardwright.runtime.cuda.library import first_line
from shardwright.runtime.cuda.memory import DeviceArena, DeviceBlock, DeviceRows, new_store, pinned_array, release_with
from shardwright.runtime.cuda.regular import Regular
from shardwright.runtime.cuda.routing import Repeat, Routed, Router, counts_reader
from shardwright.runtime.cuda.schedule import Await, Command, Mark, OnHost, StreamSchedule, collectives
from shardwright.runtime.cuda.selftest.verdicts import self_test
from shardwright.runtime.cuda.swaps import GpuSwap
from shardwright.runtime.cuda.timing import device_footprint, timed
from shardwright.runtime.cuda.transports import Nccl, Transport
from shardwright.runtime.cuda.vendor.choices import choices
from shardwright.runtime.executor import name_in_a_stall
from shardwright.runtime.job.world import World
from shardwright.runtime.measures import Footprint, TimeSpan
from shardwright.runtime.store import Store


class CudaExecutor:
    """A step copies its arguments in, runs its commands, copies its results out, and only then does the host wait.

    The first step is issued command by command, which lets cuBLAS and NCCL set themselves up. Later ones replay a CUDA
    graph, unless an op or the communication needs the host.
    """

    @waiting.at_length()
    def __init__(
        self,
        program: Program,
        world: World,
        device: Device,
        transport: Transport | None,
        store: Store[DeviceBlock] | None = None,
        make_room: Callable[[], object] = object,
    ) -> None:
        """Without a store it has one of its own. A store's first program gets kernels that are made for its shapes."""
        is_later = store is not None and store.is_used
        self.program, self._device, self._transport, self._world = program, device, transport, world
        device.select()
        forms = transport.connect(program.position, collectives(program)) if transport else None
        test, self._is_later = self_test(device, world), is_later
        one_stream = isinstance(transport, Nccl) and not transport.orders_launches
        self.schedule = test.with_sound_forms(
            lambda chooser: StreamSchedule(program, device.shared_bytes, forms, is_later, chooser, one_stream)
        )
        on_host = dict.fromkeys(x.call.op for x, _ in self.schedule.commands if isinstance(x, OnHost))
        for op in (x for x in on_host if x not in KERNELS):
            warn(f"{op.name} has no CUDA kernel, so it runs in NumPy on the host, which is slow.")
        routes = any(isinstance(command, Routed) for command, _ in self.schedule.commands)
        test.prove([graphs := Trial(GRAPH, Form.GENERAL)])
        self._can_capture = self._on_all(test.trusts(graphs) and not (on_host or routes)) and (
            isinstance(transport, Nccl) or not self.schedule.marks
        )
        self._choices = choices(device, world)
        self._choose()  # timing needs memory, so it comes before the step takes its own
        world.together("parallelize", lambda: self._prepare(store or new_store(device), make_room))

    def _choose(self) -> None:
        self._revision, self._has_run, self.graph = self._choices.revision, False, 0
        self.replacements = self._choices.replacements(self.schedule, self.program.in_float8, self._is_later)

    def _on_all(self, can_capture: bool) -> bool:
        """A call of NCCL's must be captured by all of its ranks or by none."""
        return all(self._world.agree("a step", can_capture)) if isinstance(self._transport, Nccl) else can_capture

    def _prepare(self, store: Store[DeviceBlock], make_room: Callable[[], object]) -> None:
        device, runtime, program = self._device, self._device.runtime, self.program
        with device.needing(self.schedule.memory):
            self._functions = compiled(device, (command for command, _ in self.schedule.commands))
            self._arena = DeviceArena(device, program, self.schedule.memory, store, make_room)
            self._events = [
                runtime.eventCreateWithFlags(runtime.eventDisableTiming) for _ in range(self.schedule.marks)
            ]
        for event in self._events:
            release_with(self, device, runtime.eventDestroy, event)
        arguments, results = (
            dict.fromkeys(x.buffer for x in side) for side in (program.arguments(), program.results())
        )
        self._mirrors = _mirrors(device, list(arguments | results))
        self._first_command = len(arguments)
        self.tasks: list[Task] = [
            *(partial(self._arena.start_copy, buffer, self._mirrors[buffer], True) for buffer in arguments),
            *[tuple] * len(self.schedule.commands),
            *(partial(self._arena.start_copy, buffer, self._mirrors[buffer], False) for buffer in results),
        ]
        self._bind_commands()
        self._names = [""] * len(self.tasks)
        for instructions, _, commands in self.schedule.stretches:
            for number in commands:
                self._names[self._first_command + number] = name_in_a_stall(instructions[0])
        first = next(filter(None, self._names), "")
        self._nccl_name = f"NCCL's collectives from {first} on" if first and isinstance(self._transport, Nccl) else ""

    def _bind_commands(self) -> None:
        replaced, nbytes = self.replacements
        with self._device.needing(self.schedule.memory + nbytes):
            self._functions |= compiled(self._device, itertools.chain(*replaced.values()))
            self._arena.reserve_for_libraries(nbytes)
        self.tasks[self._first_command : self._first_command + len(self.schedule.commands)] = self._bound_commands()

    def _bound_commands(self) -> Iterator[Task]:
        """One for each command. That of a `Repeat` runs the commands after it, whose own do nothing."""
        device, commands = self._device, enumerate(self.schedule.commands)

        def bound(number: int, command: Command, stream: int, rounds: Rounds | None = None) -> Task:
            own = self.replacements.commands.get(number)
            return self.bind(command, stream, rounds) if own is None else in_turn([self.bind(x, stream) for x in own])

        for number, (command, stream) in commands:
            if isinstance(command, Repeat):
                rounds, body = Rounds(command.routing), itertools.islice(commands, command.commands)
                counts = counts_reader(device, command.counts, self._arena.address(command.counts), device.compute)
                yield partial(rounds.run, counts, [bound(i, x, device.compute, rounds) for i, (x, _) in body])
                yield from [tuple] * command.commands
            else:
                yield bound(number, command, device.stream(stream))

    def bind(self, command: Command | LibraryCall, stream: int, rounds: Rounds | None = None) -> Task:
        runtime, position, address = self._device.runtime, self.program.position, self._arena.address
        if isinstance(command, LocalCommand):
            return bind_local(command, self._device, self._functions, self._arena, stream)
        match command:
            case Mark(number):
                return partial(runtime.eventRecord, self._events[number], stream)
            case Await(number):
                return partial(runtime.streamWaitEvent, stream, self._events[number])
            case GpuSwap():
                assert self._transport is not None
                return self._transport.bind(command, position, address, stream)
            case Regular():
                assert isinstance(self._transport, Nccl)
                return self._transport.bind_regular(command, position, address, stream)
            case _:
                assert isinstance(command, Routed) and self._transport is not None
                return Router(command.call, position, self._device, self._transport, address, stream, rounds)

    def io_array(self, access: Access) -> np.ndarray:
        return view(access, self._mirrors[access.buffer])

    def filling(self, access: Access) -> AbstractContextManager[np.ndarray]:
        return self._arena.filling(access)

    def reader(self, access: Access) -> Callable[[], np.ndarray]:
        return partial(self._arena.only(access.buffer).read, access)

    def rows(self, access: Access) -> DeviceRows:
        return DeviceRows(self._device, self._arena.only(access.buffer), access)

    def run(self) -> None:
        device = self._device
        device.select()
        if self._revision != self._choices.revision:  # a checkpoint has brought the choices of its own run
            with waiting.at_length():
                self._choose()
                self._bind_commands()
        with device.needing(self.schedule.memory), self._in_nccl():
            if self._has_run and self._can_capture and not self.graph:
                self._capture()
            if self.graph:
                device.runtime.graphLaunch(self.graph, device.compute)
            else:
                self._issue()
            device.runtime.streamSynchronize(device.compute)
        if not self._has_run:
            release_free_memory()
            self._has_run = True

    def run_timed(self) -> list[TimeSpan]:
        """Command by command, since a graph cannot be timed from inside."""
        self._device.select()
        with self._in_nccl():
            return timed(self._device, self.tasks, self._first_command, self.schedule.stretches)

    def _in_nccl(self) -> AbstractContextManager[None]:
        """The host cannot see which of NCCL's calls the GPU has reached, so the whole step counts as a wait."""
        return waiting.blocked(self._nccl_name) if self._nccl_name else nullcontext()

    def footprint(self) -> Footprint:
        return device_footprint(self._device, self.schedule)

    def _issue(self) -> None:
        waiting.in_turn(self.tasks, self._names)

    def _capture(self) -> None:
        device, runtime = self._device, self._device.runtime
        try:
            self.graph = device.captured(self._issue)
        except RuntimeError as error:
            warn(f"the step cannot be captured as a CUDA graph ({first_line(error)}), so its kernels start one by one.")
        else:
            release_with(self, device, runtime.graphExecDestroy, self.graph)
        if not self._on_all(bool(self.graph)):
            self._can_capture, self.graph = False, 0


def _mirrors(device: Device, buffers: list[Buffer]) -> dict[Buffer, np.ndarray]:
    ends = np.cumsum([round_up(buffer.nbytes, 64) for buffer in buffers])
    return dict(zip(buffers, np.split(pinned_array(device, int(ends[-1])), ends), strict=False))

"""A program, bound to a GPU."""

import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

import numpy as np

from shardwright.common.errors import warn
from shardwright.program.instructions import Access, Buffer, KernelCall
from shardwright.program.program import Program
from shardwright.runtime import waiting
from shardwright.runtime.comm.routing import Rounds
from shardwright.runtime.cpu.arena import release_free_memory, view
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cuda.blas import Gemm
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.launches import CudaLaunch, round_up
from shardwright.runtime.cuda.library import first_line
from shardwright.runtime.cuda.memory import DeviceArena, DeviceBlock, DeviceRows, new_store, pinned_array, release_with
from shardwright.runtime.cuda.regular import Regular
from shardwright.runtime.cuda.routing import Repeat, Routed, Router, counts_reader
from shardwright.runtime.cuda.schedule import Await, Command, Mark, OnHost, StreamSchedule, Zero, collectives
from shardwright.runtime.cuda.swaps import GpuSwap
from shardwright.runtime.cuda.timing import device_footprint, timed
from shardwright.runtime.cuda.transports import Nccl, Transport
from shardwright.runtime.executor import name_in_a_stall
from shardwright.runtime.job.world import World
from shardwright.runtime.measures import Footprint, TimeSpan
from shardwright.runtime.store import Store

_USUAL_SHARED_BYTES = 48 << 10  # a kernel must ask for more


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
        self.schedule = StreamSchedule(program, device.shared_bytes, forms, general=is_later)
        on_host = dict.fromkeys(
            command.call.op.name for command, _ in self.schedule.commands if isinstance(command, OnHost)
        )
        for name in on_host:
            warn(f"{name} has no CUDA kernel, so it runs in NumPy on the host, which is slow.")
        routes = any(isinstance(command, Routed) for command, _ in self.schedule.commands)
        self._can_capture = self._on_all(not (on_host or routes)) and (
            isinstance(transport, Nccl) or not self.schedule.marks
        )
        self._has_run, self.graph = False, 0
        world.together("parallelize", lambda: self._prepare(store or new_store(device), make_room))

    def _on_all(self, can_capture: bool) -> bool:
        """A call of NCCL's must be captured by all of its ranks or by none."""
        return all(self._world.agree("a step", can_capture)) if isinstance(self._transport, Nccl) else can_capture

    def _prepare(self, store: Store[DeviceBlock], make_room: Callable[[], object]) -> None:
        device, runtime, program = self._device, self._device.runtime, self.program
        with device.needing(self.schedule.memory):
            sources = (command.source for command, _ in self.schedule.commands if isinstance(command, CudaLaunch))
            self._functions = device.compiler.functions(sources)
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
            *self._bound_commands(),
            *(partial(self._arena.start_copy, buffer, self._mirrors[buffer], False) for buffer in results),
        ]
        self._names = [""] * len(self.tasks)
        for instructions, _, commands in self.schedule.stretches:
            for number in commands:
                self._names[self._first_command + number] = name_in_a_stall(instructions[0])
        first = next(filter(None, self._names), "")
        self._nccl_name = f"NCCL's collectives from {first} on" if first and isinstance(self._transport, Nccl) else ""

    def _bound_commands(self) -> Iterator[Task]:
        """One for each command. That of a `Repeat` runs the commands after it, whose own do nothing."""
        device, commands = self._device, iter(self.schedule.commands)
        for command, number in commands:
            if isinstance(command, Repeat):
                rounds, own = Rounds(command.routing), itertools.islice(commands, command.commands)
                counts = counts_reader(device, command.counts, self._arena.address(command.counts), device.compute)
                yield partial(rounds.run, counts, [self.bind(x, device.compute, rounds) for x, _ in own])
                yield from [tuple] * command.commands
            else:
                yield self.bind(command, device.stream(number))

    def bind(self, command: Command, stream: int, rounds: Rounds | None = None) -> Task:
        runtime, position, address = self._device.runtime, self.program.position, self._arena.address
        match command:
            case CudaLaunch():
                return _Launcher(self._device, self._functions[command.source], command, self._arena, stream)
            case Gemm():
                return self._device.blas.bind(command, address)
            case Zero(buffer):
                return partial(runtime.memsetAsync, self._arena.start_of(buffer), 0, buffer.nbytes, stream)
            case OnHost(call):
                return partial(_run_on_host, call, self._arena)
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
        # In the relaxed mode, CUDA calls of other threads and of finalizers do not spoil the capture.
        runtime.streamBeginCapture(device.compute, runtime.streamCaptureModeRelaxed)
        try:
            try:
                self._issue()
            except BaseException:
                with suppress(*device.errors):
                    runtime.graphDestroy(runtime.streamEndCapture(device.compute))
                raise
            captured = runtime.streamEndCapture(device.compute)
            try:
                self.graph = runtime.graphInstantiate(captured)
            finally:
                runtime.graphDestroy(captured)
        except RuntimeError as error:
            warn(f"the step cannot be captured as a CUDA graph ({first_line(error)}), so its kernels start one by one.")
        else:
            release_with(self, device, runtime.graphExecDestroy, self.graph)
        if not self._on_all(bool(self.graph)):
            self._can_capture, self.graph = False, 0


def _mirrors(device: Device, buffers: list[Buffer]) -> dict[Buffer, np.ndarray]:
    ends = np.cumsum([round_up(buffer.nbytes, 64) for buffer in buffers])
    return dict(zip(buffers, np.split(pinned_array(device, int(ends[-1])), ends), strict=False))


def _run_on_host(call: KernelCall, arena: DeviceArena) -> None:
    with np.errstate(all="ignore"):
        results = call.op.run([arena.read(access) for access in call.inputs], call.slots, call.attributes)
    for access, result in zip(call.outputs, results, strict=True):
        with arena.filling(access) as array:
            array[...] = result


class _Launcher:
    """A kernel with its arguments, each of eight bytes, and the table of their addresses that the driver takes."""

    __slots__ = ("_kept", "_launch", "_settings")

    def __init__(self, device: Device, function: int, launch: CudaLaunch, arena: DeviceArena, stream: int) -> None:
        numbers = [arena.address(x) if isinstance(x, Access) else x for x in launch.arguments]
        values = np.frombuffer(
            struct.pack("".join("d" if isinstance(x, float) else "q" for x in numbers), *numbers), np.int64
        )
        table = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uintp)
        driver = device.driver
        if launch.shared_bytes > _USUAL_SHARED_BYTES:
            driver.funcSetAttribute(
                function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes
            )
        self._launch, self._kept = driver.launchKernel, (values, table)
        grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
        self._settings = (function, *grid, *block, launch.shared_bytes, stream, table.ctypes.data, 0)

    def __call__(self) -> None:
        self._launch(*self._settings)

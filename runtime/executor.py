"""A program, bound to memory, kernels and ranks."""

import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple, Protocol

import numpy as np

from shardwright.common.errors import warn
from shardwright.program import ops
from shardwright.program.instructions import Access, Instruction, KernelCall
from shardwright.program.program import Program
from shardwright.runtime import waiting
from shardwright.runtime.cpu import bfloat16
from shardwright.runtime.cpu.arena import Arena, new_store, release_free_memory
from shardwright.runtime.cpu.collectives import BoundTasks, is_local
from shardwright.runtime.cpu.compiler import CompilerError, shared_compiler
from shardwright.runtime.cpu.kernels import Kernels
from shardwright.runtime.cpu.launches import HalfMethod
from shardwright.runtime.cpu.numpy_backend import Task, bind_in_numpy
from shardwright.runtime.job.world import World
from shardwright.runtime.measures import Footprint, TimeSpan, buffers_of, resident_bytes
from shardwright.runtime.store import Store


def name_in_a_stall(instruction: Instruction) -> str:
    """A collective's kind and op. Other instructions do not wait."""
    if not ops.is_collective(instruction):
        return ""
    assert isinstance(instruction, KernelCall)
    kind = instruction.attributes["transfer"].step.move.value if instruction.op is ops.exchange else instruction.op.name
    return f"the {kind} of {instruction.origin.path or 'the model'} ({instruction.origin.phase})"


class RowAccess(Protocol):
    """The host's way to some rows of a matrix in a program's state, between steps. The rows are distinct, in order."""

    def read(self, rows: np.ndarray) -> np.ndarray: ...

    def write(self, rows: np.ndarray, values: np.ndarray) -> None: ...

    def filling(self) -> AbstractContextManager[np.ndarray]:
        """An array, all of which is to be written, that becomes the matrix."""


class _HostRows(NamedTuple):
    matrix: np.ndarray

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.matrix[rows]

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        self.matrix[rows] = values

    def filling(self) -> AbstractContextManager[np.ndarray]:
        return nullcontext(self.matrix)


class Executor(Protocol):
    program: Program

    def io_array(self, access: Access) -> np.ndarray:
        """The host's array for one of the program's arguments or results."""

    def filling(self, access: Access) -> AbstractContextManager[np.ndarray]:
        """An array, all of which is to be written, that becomes a weight."""

    def reader(self, access: Access) -> Callable[[], np.ndarray]:
        """It gives a weight's present elements, which the next step may change. It does not keep the executor alive."""

    def rows(self, access: Access) -> RowAccess:
        """For a dense matrix that covers its buffer. It does not keep the executor alive."""

    def run(self) -> None:
        """Take a step, and return when the results are there."""

    def run_timed(self) -> list[TimeSpan]:
        """The same, noting when each instruction runs."""

    def footprint(self) -> Footprint:
        """The memory that a step holds. It may take a step to find out."""


class CpuExecutor:
    """Everything is bound once, so running a step is calling a list of tasks."""

    @waiting.at_length()
    def __init__(
        self,
        program: Program,
        world: World,
        compiled: bool,
        store: Store[np.ndarray] | None = None,
        make_room: Callable[[], object] = object,
    ) -> None:
        """Without a store it has one of its own."""
        self.program, self._has_run = program, store is not None and store.is_used
        self.arena = world.together("parallelize", lambda: Arena(program, store or new_store(), make_room))[0]
        local = list(filter(is_local, program.instructions))
        bound = BoundTasks(
            program, self.arena, world, (compiled and self._compiled(local, world)) or self._in_numpy(local)
        )
        self.tasks, self._overlapped = bound.one_at_a_time(), bound.overlapped()
        self._names = list(map(name_in_a_stall, program.instructions))

    def _compiled(self, instructions: Sequence[Instruction], world: World) -> list[Task] | None:
        """If one rank cannot compile, none does, and all use as many threads and the same instructions for bfloat16.
        Otherwise copies of a weight would round differently and drift apart."""
        tasks, fault, own = None, None, None
        with suppress(CompilerError):
            own = bfloat16.method_for(shared_compiler(), instructions)
        counts, methods = zip(*world.gather((world.threads, own)), strict=True)
        method = own if own is not None and set(methods) <= {own, None} else HalfMethod.WIDENED
        try:
            world.accelerate(shared_compiler())
            kernels = Kernels(shared_compiler(), self.arena, instructions, min(counts), method)
            tasks = [kernels.bind(instruction) for instruction in instructions]
        except CompilerError as error:
            fault = str(error)
        world.agree("parallelize")
        for reason in filter(None, world.gather(fault)):
            warn(f"{reason}, so steps run on NumPy, which is slower. Install gcc or clang, or set CC.")
            return None
        return tasks

    def _in_numpy(self, instructions: Sequence[Instruction]) -> list[Task]:
        return [bind_in_numpy(self.arena, x) for x in instructions]

    def io_array(self, access: Access) -> np.ndarray:
        return self.arena.array(access)

    def reader(self, access: Access) -> Callable[[], np.ndarray]:
        return self.arena.array(access).view

    def rows(self, access: Access) -> RowAccess:
        return _HostRows(self.arena.array(access))

    @contextmanager
    def filling(self, access: Access) -> Iterator[np.ndarray]:
        yield self.arena.array(access)

    def run(self) -> None:
        if not self._has_run:  # the first step touches the rest of the arena
            release_free_memory()
            self._has_run = True
        with np.errstate(all="ignore"):  # the step reports a result that is not finite
            waiting.in_turn(self._overlapped, self._names)

    def run_timed(self) -> list[TimeSpan]:
        times = [time.perf_counter()]
        with np.errstate(all="ignore"):
            for task in self.tasks:
                task()
                times.append(time.perf_counter())
        return [TimeSpan([x], 0, times[i], times[i + 1]) for i, x in enumerate(self.program.instructions)]

    def footprint(self) -> Footprint:
        """The buffers' resident bytes, and what Python and NumPy allocate while an instruction runs."""
        was_tracing, allocated = tracemalloc.is_tracing(), []
        tracemalloc.start()
        try:
            with np.errstate(all="ignore"):
                for task in self.tasks:
                    tracemalloc.reset_peak()
                    before = tracemalloc.get_traced_memory()[0]
                    task()
                    allocated.append(tracemalloc.get_traced_memory()[1] - before)
        finally:
            if not was_tracing:
                tracemalloc.stop()
        used = buffers_of(self.program.instructions)
        resident = {x: resident_bytes(self.io_array(Access(x, 0, (x.count,), (1,)))) for x in used}
        held = [sum(resident[buffer] for buffer in buffers_of([x])) for x in self.program.instructions]
        return Footprint(
            sum(map(resident_bytes, self.arena.blocks())) + max(allocated, default=0),
            [sum(pair) for pair in zip(held, allocated, strict=True)],
        )

"""Watch a step on a GPU: events around each instruction, on its own stream."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

from shardwright.program.instructions import Access, Life
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.launches import CudaLaunch
from shardwright.runtime.cuda.schedule import CommandRange, StreamSchedule
from shardwright.runtime.measures import Footprint, TimeSpan, buffers_of

_REPEATS = 5


def timed(
    device: Device, tasks: Sequence[Task], first_command: int, stretches: Sequence[CommandRange]
) -> list[TimeSpan]:
    """Run the tasks, of which number `first_command` is the schedule's first order.

    An event on the idle compute stream ties the GPU's clock to the host's.
    """
    runtime = device.runtime
    with ExitStack() as stack:

        def new_event() -> int:
            event = runtime.eventCreate()
            stack.callback(runtime.eventDestroy, event)
            return event

        origin, pairs = new_event(), [(new_event(), new_event()) for _ in stretches]
        before: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for (_, stream, commands), pair in zip(stretches, pairs, strict=True):
            for place, event in zip((commands.start, commands.stop), pair, strict=True):
                before[first_command + place].append((event, device.stream(stream)))
        runtime.eventRecord(origin, device.compute)
        runtime.streamSynchronize(device.compute)
        zero = time.perf_counter()
        for number, task in enumerate([*tasks, lambda: None]):
            for event, stream in before.get(number, ()):
                runtime.eventRecord(event, stream)
            task()
        runtime.streamSynchronize(device.compute)  # which has waited for all the others
        return [
            TimeSpan(instructions, stream, *(zero + runtime.eventElapsedTime(origin, event) / 1e3 for event in pair))
            for (instructions, stream, _), pair in zip(stretches, pairs, strict=True)
        ]


def seconds_of(device: Device, task: Task) -> float:
    """Of work on the compute stream. A first run warms it up, and keeps the GPU busy while the rest is issued."""
    runtime = device.runtime
    events = [runtime.eventCreate() for _ in range(_REPEATS + 1)]
    for event in events:
        task()
        runtime.eventRecord(event, device.compute)
    runtime.streamSynchronize(device.compute)
    times = [runtime.eventElapsedTime(*pair) / 1e3 for pair in itertools.pairwise(events)]
    for event in events:
        runtime.eventDestroy(event)
    return statistics.median(times)


def device_footprint(device: Device, schedule: StreamSchedule) -> Footprint:
    """The driver says how much of the card is in use. Nothing is allocated during a step, so an instruction holds its
    buffers and the workspaces that its kernels are given."""

    def held(stretch: CommandRange) -> int:
        commands = (schedule.commands[number][0] for number in stretch.commands)
        arguments = (x for command in commands if isinstance(command, CudaLaunch) for x in command.arguments)
        given = {x.buffer for x in arguments if isinstance(x, Access) and x.buffer.life is not Life.INDEX}
        total = end = 0
        for buffer in sorted(given | buffers_of(stretch.instructions), key=lambda buffer: buffer.offset):
            total += max(buffer.offset + buffer.nbytes - max(buffer.offset, end), 0)  # workspaces are used again
            end = max(end, buffer.offset + buffer.nbytes)
        return total

    free, total = device.runtime.memGetInfo()
    return Footprint(total - free, list(map(held, schedule.stretches)))

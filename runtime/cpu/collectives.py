"""Bind a program's collectives on CPUs, and run those between hosts beside compute."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from shardwright.graph.place import box_slices
from shardwright.program import ops
from shardwright.program.hazards import COMPUTE, InFlight, Touched
from shardwright.program.instructions import Instruction, KernelCall
from shardwright.program.program import Program
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.comm.progress import ProgressThread
from shardwright.runtime.comm.routing import Rounds, spans_of
from shardwright.runtime.cpu.arena import Arena
from shardwright.runtime.cpu.numpy_backend import Task, in_turn
from shardwright.runtime.job.world import World
from shardwright.strategies.redistribute import Move, Transfer


def bind_transfer(group: Group, transfer: Transfer, x: np.ndarray, out: np.ndarray, in_place: bool = False) -> Task:
    boxes = transfer.boxes()
    outgoing = [x[box_slices(sent)] for sent, _ in boxes]
    if transfer.step.move is Move.REDUCE_SCATTER:
        return group.reduce_scatter(outgoing, out)
    incoming = [out[box_slices(received)] for _, received in boxes]
    if transfer.step.move is Move.ALL_GATHER:
        return group.all_gather(x, incoming, in_place)
    return group.exchange(outgoing, incoming, in_place)


def _route(group: Group, routing: ops.Routing, rounds: Rounds | None, *arrays: np.ndarray) -> None:
    x, counts, out = arrays
    outgoing, incoming, unfilled, _ = spans_of(counts, group.index, routing, rounds.turn if rounds else 0)
    out[unfilled:] = 0
    group.exchange([x[rows] for rows in outgoing], [out[rows] for rows in incoming])()


class BoundTasks:
    """A task for each of a program's instructions, given those of the ones that are not the runtime's own."""

    def __init__(self, program: Program, arena: Arena, world: World, local: Sequence[Task]) -> None:
        self._program, self._arena, self._world = program, arena, world
        self._threads: dict[int, ProgressThread] = {}
        instructions, given = program.instructions, iter(local)
        self._loops = {
            x: Rounds(self._call(x.start - 1).attributes["routing"]) for x in ops.further_rounds(instructions)
        }
        rounds = {number: own for loop, own in self._loops.items() for number in loop}
        self._tasks = [
            self._collective(number, rounds.get(number))
            if ops.is_collective(x)
            else next(given)
            if is_local(x)
            else tuple
            for number, x in enumerate(instructions)
        ]

    def _call(self, number: int) -> KernelCall:
        call = self._program.instructions[number]
        assert isinstance(call, KernelCall)
        return call

    def _collective(self, number: int, rounds: Rounds | None) -> Task:
        call, position = self._call(number), self._program.position
        axes = ops.axes_of_call(call.op, call.attributes)
        x, out = (self._arena.array(access) for access in ((*call.inputs, *call.outputs)[0], call.outputs[0]))
        if thread := self._program.overlaps and self._world.thread_for(position, axes):
            self._threads[number] = thread
        group = self._world.group(position, axes, self._threads.get(number))
        if call.op is ops.exchange:
            return bind_transfer(group, call.attributes["transfer"], x, out, in_place=len(call.slots) > 1)
        if call.op is ops.all_to_all:
            return partial(_route, group, call.attributes["routing"], rounds, x, self._arena.array(call.inputs[1]), out)
        if call.op is ops.all_reduce:
            return group.all_reduce(x, out, getattr(np, call.attributes["combine"]))
        nothing = [np.empty(0, x.dtype)] * 2
        outgoing, incoming = ([x, x], nothing) if call.op is ops.send else (nothing, [x, x])
        return group.exchange(outgoing, incoming, in_place=True)

    def _repeating(self, loop: range, first: Sequence[Task] = ()) -> Task:
        counts = self._arena.array(self._call(loop.start - 1).inputs[0])
        return partial(self._loops[loop].run, counts.view, [*first, *self._tasks[loop.start : loop.stop]])

    def one_at_a_time(self) -> list[Task]:
        """The task that begins some rounds runs them all."""
        tasks = list(self._tasks)
        for loop in self._loops:
            tasks[loop.start - 1 : loop.stop] = [self._repeating(loop), *[tuple] * len(loop)]
        return tasks

    def overlapped(self) -> list[Task]:
        """A collective that has a thread is only started. Further rounds are rare, and wait for all such."""
        tasks, flying, loops = self.one_at_a_time(), InFlight[Task](), {x.start - 1: x for x in self._loops}
        repeated = {number for loop in self._loops for number in loop}
        for number, instruction in enumerate(self._program.instructions if self._threads else ()):
            if number not in repeated:
                use, thread = Touched.of([instruction]), self._threads.get(number)
                waits, task = flying.in_the_way(use, thread or COMPUTE), tasks[number]
                if number in loops:
                    task = self._repeating(loops[number], flying.latest())
                elif thread:
                    task = partial(thread.start, task, done := threading.Event())
                    flying.start(partial(thread.wait, done), use, thread)
                tasks[number] = in_turn([*waits, task])
        return [*tasks[:-1], in_turn([*tasks[-1:], *flying.latest()])] if tasks else []


def is_local(instruction: Instruction) -> bool:
    """Whether a kernel runs it."""
    return not ops.is_collective(instruction) and getattr(instruction, "op", None) not in ops.MARKS

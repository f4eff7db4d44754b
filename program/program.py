"""What a rank runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from shardwright.program.calls import Function, Moving, Run, unrolled
from shardwright.program.inputs import LocalInputs
from shardwright.program.instructions import Access, Buffer, Instruction
from shardwright.program.pieces import Pieces
from shardwright.program.update import Scalar
from shardwright.strategies.layout import Position

FORWARD, GRADIENTS, UPDATE = "forward", "gradients", "update"
"""The entry points. A step runs those that its program has, in this order."""


@dataclass(eq=False)
class Program:
    position: Position
    entry_points: dict[str, list[Run]]
    step: Access
    inputs: dict[str, Access] = field(default_factory=dict)
    local_inputs: LocalInputs | None = None
    """If so, `inputs` are the rank's own rows of the batch, and totals over all rows."""
    weights: dict[str, Access] = field(default_factory=dict)
    """This rank's shards, with one dimension per factor."""
    masters: dict[str, Access] = field(default_factory=dict)
    """The float32 copies of half-precision weights, sharded as the optimizer's state is."""
    gradients: dict[str, Access] = field(default_factory=dict)
    """The dense ones, sharded in the same way, as the update finds them."""
    squares: Access | None = None
    square_of: dict[str, int] = field(default_factory=dict)
    """Where among those this rank's part of the sum of each kept gradient's squares is."""
    gradient_factor: Access | None = None
    """By which an update alone multiplies the gradients."""
    pieces: dict[str, Pieces] = field(default_factory=dict)
    """Of the retained results, and of the watched values' gradients."""
    scalars: dict[Scalar, Access] = field(default_factory=dict)
    loss_scale: Access | None = None
    outputs: dict[str, Access] = field(default_factory=dict)
    checks: list[Access] = field(default_factory=list)
    loss: Access | None = None
    grad_norm: Access | None = None
    applied: Access | None = None
    """Whether the weights were updated."""
    moving: Moving = field(default_factory=dict)
    buffers: list[Buffer] = field(default_factory=list)
    """Those that last for the whole step."""
    memory: int = 0
    """The size of the arena, in bytes."""
    host_memory: int = 0
    """The bytes of the optimizer's state that a GPU keeps in its host's memory."""
    overlaps: bool = False
    """Whether it is made for collectives that run beside compute."""
    in_float8: bool = False
    """Whether matmuls with weights may round their operands to 8 bits."""
    work_start: int = 0
    """State and constants lie before this offset. What lies after it need not last from one step to the next."""

    def runs(self) -> Iterator[Run]:
        return (run for runs in self.entry_points.values() for run in runs)

    def halves(self) -> tuple["Program", "Program"]:
        """Of one that pauses after its forward pass. They lie in the same memory."""
        first = replace(self, entry_points={FORWARD: self.entry_points[FORWARD]}, squares=None)
        return first, replace(self, entry_points={GRADIENTS: self.entry_points[GRADIENTS]}, outputs={}, checks=[])

    def functions(self) -> list[Function]:
        tasks = {id(run.calls): run.calls for run in self.runs()}
        return list(dict.fromkeys(call.function for calls in tasks.values() for call in calls))

    @cached_property
    def instructions(self) -> list[Instruction]:
        """Those of a whole step, with their addresses. Executors bind these, so a step has no indirection."""
        return list(unrolled(list(self.runs()), self.moving))

    def arguments(self) -> list[Access]:
        """The arrays that the host writes before each step."""
        numbers = (*self.scalars.values(), self.step, self.loss_scale, self.gradient_factor)
        return [x for x in (*self.inputs.values(), *numbers) if x is not None]

    def results(self) -> list[Access]:
        """The arrays that the host reads after each step."""
        summary = (self.loss, self.grad_norm, self.applied, self.squares)
        return [x for x in (*self.outputs.values(), *self.checks, *summary) if x is not None]

    def io_buffers(self) -> list[Access]:
        """All that the host reads or writes."""
        return [*self.arguments(), *self.results(), *self.weights.values(), *self.masters.values()]

"""What functions are made of: fused loops and calls of kernels, on strided buffers."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardwright.graph.ir import Op, Origin


class Life(enum.Enum):
    TEMPORARY = "temporary"  # from the instruction that writes it to the last that reads it
    LASTING = "lasting"  # weights, state, gradients, inputs, results and constants
    INDEX = "index"  # no memory: the element at address i is i


@dataclass(eq=False, slots=True)
class Buffer:
    count: int
    dtype: np.dtype
    life: Life = Life.TEMPORARY
    data: np.ndarray | None = None
    """A constant's elements."""
    offset: int = -1
    """Bytes from the start of the arena."""
    name: str = ""
    """Of a weight or of optimizer state, which all of a step's programs share."""
    on_host: bool = False

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


class Access(NamedTuple):
    """An array inside a buffer. The offset and strides count elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def distinct_bytes(self) -> int:
        touched = math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)
        return 0 if self.buffer.life is Life.INDEX else touched * self.buffer.dtype.itemsize


class Action(enum.Enum):
    LOAD = "load"  # the element of `access`
    INDEX = "index"  # the address of that element
    APPLY = "apply"  # a pointwise op on `arguments`
    REDUCE = "reduce"  # an argument folded over the row
    STORE = "store"  # an argument written to `access`
    ACCUMULATE = "accumulate"  # an argument folded into `access`, which starts as the op's identity


class Statement(NamedTuple):
    """One line of a loop. Arguments are the numbers of earlier lines."""

    action: Action
    dtype: np.dtype
    per_row: bool
    op: Op | None = None
    arguments: tuple[int, ...] = ()
    access: int = -1


def passes(body: Sequence[Statement]) -> list[int]:
    """For each statement, the first pass over the row in which it is known."""
    found: list[int] = []
    for line in body:
        found.append(max((found[argument] for argument in line.arguments), default=0) + (line.action is Action.REDUCE))
    return found


class Loop(NamedTuple):
    """Fused pointwise ops and reductions.

    The first `outer` dimensions count rows and the rest run within a row. A statement is computed for
    each element, or once `per_row`. Every load reads what was there before the loop began.
    """

    sizes: tuple[int, ...]
    outer: int
    accesses: tuple[Access, ...]
    body: tuple[Statement, ...]
    origin: Origin


class KernelCall(NamedTuple):
    """A primitive with a kernel of its own, or a collective."""

    op: Op
    slots: tuple[int, ...]
    attributes: Mapping[str, Any]
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    origin: Origin


Instruction = Loop | KernelCall


def accesses_of(instruction: Instruction) -> Sequence[Access]:
    return instruction.accesses if isinstance(instruction, Loop) else instruction.inputs + instruction.outputs


def written(instruction: Instruction) -> Sequence[Access]:
    if isinstance(instruction, KernelCall):
        return instruction.outputs
    return [instruction.accesses[x.access] for x in instruction.body if x.action in (Action.STORE, Action.ACCUMULATE)]

"""Launch many small, independent loops at once, such as the updates of all biases and norms' weights."""

import math
from collections.abc import Sequence
from itertools import chain

from shardwright.program.instructions import Access, Instruction, KernelCall, Life, accesses_of, written
from shardwright.runtime.cuda.geometry import stages
from shardwright.runtime.cuda.launches import MOST_ARGUMENTS, CudaLaunch, Workspace, start_of
from shardwright.runtime.cuda.printer import batch_launch

_SMALL = 8192  # elements, which take less time than their launch does
_FURTHEST = 256  # instructions that a loop may be moved across

Span = tuple[int, int]
"""The first byte and the one after the last."""


def _spans(accesses: Sequence[Access]) -> list[Span]:
    def span(x: Access) -> Span:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
        return start_of(x), start_of(x) + (last + 1) * x.buffer.dtype.itemsize

    return [span(x) for x in accesses if x.buffer.life is not Life.INDEX and 0 not in x.shape]


def _meet(ours: Sequence[Span], theirs: Sequence[Span]) -> bool:
    return any(start < other_stop and other_start < stop for start, stop in ours for other_start, other_stop in theirs)


class Batch:
    """Instructions that run at one place in the schedule. Only small loops have company."""

    def __init__(self, first: Instruction, launch: CudaLaunch | None) -> None:
        self.instructions, self._launches = [first], [launch] if launch else []
        self._touched, self._written = _spans(accesses_of(first)), _spans(written(first))

    def must_precede(self, other: "Batch") -> bool:
        return _meet(self._written, other._touched) or _meet(self._touched, other._written)

    def take(self, other: "Batch") -> bool:
        """Add another's one loop, if it has the same kernel and there is room for its arguments."""
        if not self._launches or not other._launches:
            return False
        first, (new,) = self._launches[0], other._launches
        if (first.source, first.threads) != (new.source, new.threads) or len(self._launches) == _room(first):
            return False
        self.instructions += other.instructions
        self._launches.append(new)
        self._touched += other._touched
        self._written += other._written
        return True

    def launch(self) -> CudaLaunch | None:
        """Each loop gets as many blocks as the largest needs, and its set of arguments starts with its own count."""
        if not self._launches:
            return None
        first, count, blocks = self._launches[0], len(self._launches), max(x.blocks for x in self._launches)
        sets = chain.from_iterable((x.blocks, *x.arguments) for x in self._launches)
        unused = [0] * (_room(first) - count) * (1 + len(first.arguments))
        return first._replace(blocks=count * blocks, arguments=(blocks, *sets, *unused))


def _room(launch: CudaLaunch) -> int:
    return (MOST_ARGUMENTS - 1) // (1 + len(launch.arguments))


def _as_part(instruction: Instruction) -> CudaLaunch | None:
    """Whether a loop can be part of a batch depends on that loop alone, so ranks that repeat a sum agree."""
    if (
        isinstance(instruction, KernelCall)
        or instruction.origin.phase != "update"
        or math.prod(instruction.sizes) > _SMALL
    ):
        return None
    stage, *further = stages(instruction, Workspace(0), general=True)
    launch = None if further else batch_launch(stage)
    return launch if launch and _room(launch) else None


def batches(instructions: Sequence[Instruction]) -> list[Batch]:
    """A small loop of the update joins an earlier batch, if it shares no written byte with that or anything between."""
    found: list[Batch] = []
    for instruction in instructions:
        part = _as_part(instruction)
        new = Batch(instruction, part)
        if not (part and _joins(new, found[: -_FURTHEST - 1 : -1])):
            found.append(new)
    return found


def _joins(new: Batch, earlier: Sequence[Batch]) -> bool:
    for batch in earlier:
        if isinstance(batch.instructions[0], KernelCall) or batch.must_precede(new):
            return False
        if batch.take(new):
            return True
    return False

"""The memory that a step's programs share. A step has a program for each shape of input, and runs one at a time."""

from collections.abc import Callable
from typing import Generic, TypeVar

from shardwright.program.instructions import Buffer
from shardwright.program.program import Program

Block = TypeVar("Block")


class Store(Generic[Block]):
    """Weights and optimizer state are found by name. Each program has its own constants, and all share the rest."""

    def __init__(
        self, allocate: Callable[[int], Block], allocate_on_host: Callable[[int], Block] | None = None
    ) -> None:
        self._allocate_on_host = allocate_on_host or allocate
        self._allocate, self._work_bytes, self.growths = allocate, -1, 0
        self._state: dict[str, tuple[Block, int]] = {}
        self._work: list[Block] = []

    def beside(self) -> "Store[Block]":
        """One with the same state, and working memory of its own."""
        other = Store(self._allocate, self._allocate_on_host)
        other._state, other.growths = self._state, 1
        return other

    @property
    def is_used(self) -> bool:
        return self.growths > 0

    def place(self, program: Program, nbytes: int, make_room: Callable[[], object]) -> dict[Buffer, tuple[Block, int]]:
        """Each buffer's block, which starts as zeros, and its offset there. `nbytes` may go beyond the program's.

        If the shared part must grow, `make_room` is called to drop the programs that use it.
        """
        if nbytes - program.work_start > self._work_bytes:
            make_room()
            self._work_bytes, self.growths = -1, self.growths + 1
            self._work.clear()
            self._work.append(self._allocate(nbytes - program.work_start))
            self._work_bytes = nbytes - program.work_start
        new = [x for x in program.buffers if x.name and x.name not in self._state]
        for own in ([x for x in new if not x.on_host], [x for x in new if x.on_host]):
            self._state |= {buffer.name: place for buffer, place in self._packed(own).items()}
        places = self._packed([x for x in program.buffers if not x.name and x.offset < program.work_start])
        return places | {x: self._state[x.name] for x in program.buffers if x.name}

    def _packed(self, buffers: list[Buffer]) -> dict[Buffer, tuple[Block, int]]:
        """In a new block, as far apart as the program has them."""
        if not buffers:
            return {}
        start = min(x.offset for x in buffers) // 256 * 256
        allocate = self._allocate_on_host if buffers[0].on_host else self._allocate
        block = allocate(max(x.offset + x.nbytes for x in buffers) - start)
        return {x: (block, x.offset - start) for x in buffers}

    @property
    def work(self) -> Block:
        """It holds everything from the program's `work_start` on."""
        return self._work[0]

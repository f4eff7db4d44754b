"""The kinds of device that a program can be made for."""

import enum
from typing import NamedTuple

from shardwright.strategies.heads import LEAST_CHUNK


class Capabilities(NamedTuple):
    overlaps: bool
    """Communication runs beside compute. So weights and messages are fetched early, and gradients are not read, nor
    their buffers reused, as soon as they are sent."""
    adds_in_matmuls: bool
    """A matmul can add its result to a gradient's total at no cost."""
    gathers_anywhere: bool
    """A matmul or a look-up reads any view, and not only matrices with a dense dimension."""
    aligns_half_rows: bool
    """Matmuls and attention read half precision directly, from rows that are padded to be aligned."""
    folds_freely: bool
    """A loop may hold any sums, and not only such as one grid of threads can share out."""
    runs_numpy: bool
    """An op with no kernel runs its NumPy function at no further cost. Otherwise `substitutes.py` replaces it."""
    offloads: bool
    """The device has memory of its own, and its kernels can also work in the host's."""
    has_libraries: bool
    """A library's call may take the place of several instructions (see `equivalents.py`)."""
    least_chunk: int
    """The rows from which a matmul is bound by arithmetic, even if it adds to a total as large as its weight."""


class Target(enum.Enum):
    CPU = "cpu"
    CUDA = "cuda"
    CPU_HOSTS = "cpu hosts"  # on several hosts, between which a thread communicates beside compute

    @property
    def device(self) -> "Target":
        """CPU or CUDA."""
        return Target.CPU if self is Target.CPU_HOSTS else self

    @property
    def can(self) -> Capabilities:
        return _CAPABILITIES[self]


_CAPABILITIES = {
    Target.CPU: Capabilities(
        overlaps=False,
        adds_in_matmuls=False,
        gathers_anywhere=True,
        aligns_half_rows=False,
        folds_freely=True,
        runs_numpy=True,
        offloads=False,
        has_libraries=False,
        least_chunk=LEAST_CHUNK,
    ),
    Target.CUDA: Capabilities(
        overlaps=True,
        adds_in_matmuls=True,
        gathers_anywhere=False,
        aligns_half_rows=True,
        folds_freely=False,
        runs_numpy=False,
        offloads=True,
        has_libraries=True,
        least_chunk=4 * LEAST_CHUNK,
    ),
}
_CAPABILITIES[Target.CPU_HOSTS] = _CAPABILITIES[Target.CPU]._replace(overlaps=True)

"""Check each batch against the examples, and against the other ranks' batches."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwright.frontends.arrays import as_array
from shardwright.graph.errors import ShardwrightError

SETTINGS = "optimizer settings"
"""Compared between ranks along with the inputs."""


def checksum(arrays: Iterable[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return total


class Batches:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtypes: Sequence[np.dtype]) -> None:
        self._expected = {name: (shape, dtype) for (name, shape), dtype in zip(shapes.items(), dtypes, strict=True)}

    def checked(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, np.ndarray]:
        names = list(self._expected)
        given = dict(zip(names, positional, strict=False))
        if len(positional) > len(names) or sorted([*given, *named]) != sorted(names):
            got = ", ".join([*(type(x).__name__ for x in positional), *(f"{name}=" for name in named)])
            raise ShardwrightError(
                f"the step takes ({', '.join(names)}), and got ({got}). "
                "Call it as step(*batch) or step(**batch), with the arrays of example_inputs."
            )
        given |= named
        return {name: self._checked(name, as_array(given[name], f"the input {name}")) for name in names}

    def _checked(self, name: str, array: np.ndarray) -> np.ndarray:
        shape, dtype = self._expected[name]
        if array.dtype != dtype:
            raise ShardwrightError(f"the input {name} is {array.dtype}, but the example was {dtype}. Convert it.")
        if array.ndim != len(shape):
            raise ShardwrightError(
                f"the input {name} has {array.ndim} dimensions (shape {array.shape}), but the example had "
                f"{len(shape)} (shape {shape}). Reshape it."
            )
        if array.shape != shape:
            raise ShardwrightError(
                f"the input {name} has shape {array.shape}, but the example had {shape}. "
                "Pad the batch to that shape, or drop a last, short batch."
            )
        return array


def difference(checksums: Sequence[Mapping[str, int]]) -> ShardwrightError:
    """The error for ranks whose inputs have these checksums."""
    rank, name = next((r, name) for r, own in enumerate(checksums) for name in own if own[name] != checksums[0][name])
    if name == SETTINGS:
        return ShardwrightError(
            f"the optimizer's settings on rank {rank} are not rank 0's. Step the scheduler on every rank."
        )
    return ShardwrightError(
        f"the batches differ between ranks: the input {name} on rank {rank} is not rank 0's. Every rank must pass "
        "the same, whole batch: remove any DistributedSampler, and seed the data's shuffling alike on all ranks."
    )

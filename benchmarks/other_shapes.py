"""Time a step on a batch of a new shape against one whose program is kept, on one rank.

python benchmarks/other_shapes.py
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from workloads import gpt_plain

import shardwright as sw
from shardwright import nn, ops

WIDTH, HEADS, LAYERS, SEQUENCES = 384, 6, 6, 16


class PackedBlock(nn.Module):
    def __init__(self) -> None:
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Any) -> Any:
        q, k, v = (part.reshape(-1, HEADS, WIDTH // HEADS) for part in ops.split(self.qkv(self.norm1(x)), 3, 1))
        x = x + self.out(ops.packed_attention(q, k, v, causal=True).reshape(-1, WIDTH))
        return x + self.down(ops.gelu(self.up(self.norm2(x))))


class PackedGpt(nn.Module):
    """`gpt_plain` on a ragged batch."""

    def __init__(self) -> None:
        self.tokens, self.places = (nn.Embedding(256, WIDTH, init=nn.normal(0.02)) for _ in range(2))
        self.blocks, self.norm = nn.Sequential(*(PackedBlock() for _ in range(LAYERS))), nn.LayerNorm(WIDTH)

    def forward(self, ids: Any, targets: Any) -> Any:
        x = self.blocks(self.tokens(ids) + self.places(ops.sequence_positions(ids)))
        return ops.cross_entropy(ops.linear(self.norm(x), self.tokens.weight), targets)


def ragged_batch(seed: int) -> tuple[Any, ...]:
    """About 2048 tokens, as `gpt_plain` has."""
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.integers(16, 240, SEQUENCES)])
    ids, targets = rng.integers(0, 256, (2, offsets[-1]))
    return sw.Tensor(ids, lod=[offsets]), targets


def seconds(step: Callable[..., Any], batch: Sequence[Any]) -> float:
    start = time.perf_counter()
    step(*batch)
    return time.perf_counter() - start


def report(name: str, model: Any, batches: Sequence[Sequence[Any]]) -> None:
    step = sw.parallelize(model, batches[0], optimizer=sw.optim.AdamW(3e-4), device="cpu")
    new, kept = zip(*((seconds(step, batch), seconds(step, batch)) for batch in batches[1:]), strict=True)
    print(f"{name}: {statistics.median(new):.2f} s for a new shape, and {statistics.median(kept):.2f} s for a kept one")


if __name__ == "__main__":
    module, whole = gpt_plain()
    report(
        "PyTorch, shorter rows", module, [[x[:, :length].contiguous() for x in whole] for length in range(256, 250, -1)]
    )
    report("sw.nn, ragged", PackedGpt(), [ragged_batch(seed) for seed in range(6)])

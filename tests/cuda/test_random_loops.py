"""Random fused loops on random views. Their elements are small whole numbers, so every order of a sum is exact."""

import math

import numpy as np
import pytest
from support.models import Function

import shardwright as sw

ops = sw.ops
SIZES = (1, 2, 3, 4, 5, 8, 12, 16, 31, 33, 48, 64, 100, 129, 257, 264, 1027, 2048, 4095, 4096, 8200, 9001)
MOST_ELEMENTS = 30_000


class RandomLoop:
    """A function of `arrays`, which is the same whenever it is traced."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.shape = (MOST_ELEMENTS + 1,)
        while math.prod(self.shape) > MOST_ELEMENTS:
            self.shape = tuple(int(x) for x in rng.choice(SIZES, rng.integers(1, 5)))
        self.dtype = str(rng.choice(["float32", "float32", "float32", "float64", "int32", "int64"]))
        self.arrays, self._views = zip(*(self._operand(rng, i) for i in range(rng.integers(1, 4))), strict=True)
        self._seed = rng.integers(1 << 30)

    def _operand(self, rng, number):
        """Stored in any order, with gaps and steps, and after the first perhaps broadcast."""
        shape = [1 if number and rng.random() < 0.3 else size for size in self.shape]
        order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
        slices, stored = [], []
        for size in (shape[axis] for axis in order):
            start, step, gap = [(0, 1, 0), (0, 1, 0), (0, 1, -size % 8), (1, 1, 2), (0, 2, 0)][rng.integers(5)]
            slices.append(slice(start, start + size * step, step))
            stored.append(start + size * step + gap)
        array = rng.integers(-2, 3, stored).astype(rng.choice([self.dtype, self.dtype, "int8"]))
        return array, lambda x: ops.cast(ops.transpose(x[tuple(slices)], np.argsort(order).tolist()), self.dtype)

    def __call__(self, *arrays):
        rng = np.random.default_rng(self._seed)
        pool, results = [view(x) for view, x in zip(self._views, arrays, strict=True)], []

        def folded(x, keep_dims):
            rank = len(self.shape)
            cut = int(rng.integers(rank))
            axes = [range(cut, rank), range(cut, rank), range(cut + 1), np.flatnonzero(rng.random(rank) < 0.5)]
            fold = [ops.reduce_sum, ops.reduce_sum, ops.reduce_max, ops.reduce_min][rng.integers(4)]
            return ops.cast(fold(x, tuple(map(int, axes[rng.integers(4)])) or (0,), keep_dims), self.dtype)

        moves = [
            lambda x, y: x + y,
            lambda x, y: ops.where(x > y, x, -y),
            lambda x, y: x - folded(y, True) % 3,
            lambda x, y: x - folded(x, True) % 3,
            lambda x, y: x + ops.cast(ops.iota(self.shape) % 3, self.dtype),
            lambda x, y: ops.cast(ops.cast(x, "int8") - 1, self.dtype),
        ]
        x = pool[0]
        for _ in range(rng.integers(1, 5)):
            x = moves[rng.integers(len(moves))](x, pool[rng.integers(len(pool))])
            pool.append(x)
            results += [[], [x > 0], [folded(x, False)], [folded(x, False)]][rng.integers(4)]
        return [*results, x if rng.random() < 0.5 else folded(x, False)]


@pytest.mark.parametrize(
    "seeds", [range(12), *(pytest.param(range(i, i + 40), marks=pytest.mark.slow) for i in range(12, 172, 40))], ids=str
)
def test_random_loops_equal_numpys(cuda, form, seeds):
    loops = {seed: RandomLoop(seed) for seed in seeds}

    def all_loops(*arrays):
        given = iter(arrays)
        results = {seed: loop(*(next(given) for _ in loop.arrays)) for seed, loop in loops.items()}
        return {f"seed {seed}, result {i}": x for seed, own in results.items() for i, x in enumerate(own)}

    arrays = [x for loop in loops.values() for x in loop.arrays]
    found, expected = (sw.parallelize(Function(all_loops), arrays, device=x)(*arrays) for x in ("cuda", "numpy"))
    for name, wanted in expected.items():
        np.testing.assert_array_equal(found[name], wanted, err_msg=name, strict=True)

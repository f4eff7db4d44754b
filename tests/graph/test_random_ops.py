"""Random numbers have the right distribution, and follow from the seeds, the step and the index."""

import numpy as np
import pytest
from scipy import stats
from support.models import Function

import shardwright as sw
from shardwright.graph import philox

ops = sw.ops


def _draws(make, steps=2, **options):
    step = sw.parallelize(Function(make), (), **{"device": "numpy", **options})
    return [np.array(step()) for _ in range(steps)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("op", "distribution"), [("standard_normal", "norm"), ("uniform_real", "uniform")])
def test_the_distribution_is_right_and_draws_are_independent(op, distribution, dtype):
    draws = _draws(lambda: [ops.get(op)((200, 100), dtype=dtype) for _ in range(2)])
    samples = np.reshape(draws, (4, -1))
    assert samples.dtype == dtype
    assert stats.kstest(samples.ravel(), distribution).pvalue > 0.001
    others = np.corrcoef([*samples, np.roll(samples[0], 1)]) - np.eye(5)
    assert np.abs(others).max() < 0.03, "steps, ops and neighbours are unrelated"


def test_uniform_numbers_are_the_leading_bits_of_philox():
    for step, draw in enumerate(_draws(lambda: ops.uniform_real((5, 7), 3, 4), device="cpu")):
        words = philox.random_words(np.arange(35), (3, 4), step)
        np.testing.assert_array_equal(draw.ravel(), (words >> 8) / 2**24)


def test_the_seed_of_the_job_counts_unless_the_op_has_its_own():
    first, again, other = (
        _draws(lambda: (ops.standard_normal(9), ops.standard_normal(9, 1, 2)), 1, seed=seed)[0] for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert (first[0] != other[0]).all() and (first[1] == other[1]).all()

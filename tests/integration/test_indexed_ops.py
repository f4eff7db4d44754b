"""Batch norm, scatters, segments and random numbers give one device's answer under any plan."""

import pytest
from support.jobs import on_ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "rounds", "device"),
    [
        pytest.param(2, 2, "numpy", marks=pytest.mark.slow),
        (3, 2, "numpy"),
        pytest.param(3, 4, "cpu", marks=pytest.mark.slow),
        pytest.param(4, 4, "numpy", marks=pytest.mark.slow),
    ],
)
def test_under_random_plans(ranks, rounds, device):
    on_ranks(ranks, "indexed_ops", rounds, device)

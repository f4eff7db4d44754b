"""Batch norm, scatters, segments and random numbers give one device's answer under any plan."""

import pytest
from support.jobs import on_ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "rounds", "device"),
    [
        (2, 2, "numpy"),
        (3, 2, "numpy"),
        (3, 4, "cpu"),
        (4, 4, "numpy"),
    ],
)
def test_under_random_plans(ranks, rounds, device):
    on_ranks(ranks, "indexed_ops", rounds, device)

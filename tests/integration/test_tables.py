"""Optimizers and tables on real ranks."""

import re

import pytest
from support.jobs import ROOT, on_ranks, shardwright


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "first", "count", "device"),
    [
        (3, 0, 3, "numpy"),
        (3, 3, 16, "numpy"),
        (2, 19, 19, "cpu"),
        (4, 38, 19, "numpy"),
    ],
)
def test_every_optimizer_and_table_under_random_plans(ranks, first, count, device):
    on_ranks(ranks, "tables", first, count, device, timeout=500)


@pytest.mark.slow
def test_the_recommender_trains_a_table_that_is_larger_than_the_memory_limit():
    said = shardwright("run", "-n", 2, ROOT / "examples" / "recommender.py").stdout
    table, peak, limit = map(int, re.findall(r"(\d+) bytes", said))
    first, last = map(float, re.findall(r"\d+\.\d+", said))
    assert peak <= limit < table / 2 and last < first / 2

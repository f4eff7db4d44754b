"""The script's own objects, on real ranks."""

import pytest
from support.jobs import on_ranks
from support.scripts import SCRIPTS


@pytest.mark.slow
def test_random_edits_and_hooks_on_three_ranks():
    on_ranks(3, "scripts", "numpy", 0, 100, "hooks_on_weights", "hooks_on_activations", 101)


@pytest.mark.slow
@pytest.mark.parametrize("first_plan", range(5))
def test_every_script_under_every_kind_of_plan(first_plan):
    on_ranks(3, "scripts", "cpu" if first_plan == 1 else "numpy", first_plan, *SCRIPTS, timeout=550)


@pytest.mark.slow
@pytest.mark.parametrize("first", [200, 215])
def test_more_random_edits(first):
    on_ranks(3, "scripts", "numpy", 0, *range(first, first + 15), timeout=550)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_one_rank_reads_saves_and_edits_alone(ranks, tmp_path):
    on_ranks(ranks, "one_rank_alone", tmp_path)

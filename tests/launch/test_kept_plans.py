from dataclasses import replace

import pytest
from support.models import tiny_gpt

import shardwright as sw
from shardwright.api import clusters, plan_cache
from shardwright.api.request import Request, analyse


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """It gives the plan, and whether there was a search."""
    monkeypatch.setattr(plan_cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(plan_cache, "_LEAST_SECONDS", 0)

    def plan(free=1 << 30, rows=None, speed=1, **options):
        model, batch = tiny_gpt()
        request = Request(**{"optimizer": sw.optim.AdamW(), **options})
        cluster = clusters.resolve("local:2")
        cluster = replace(cluster, memory=free, matrix_flops=speed * cluster.matrix_flops)
        search = analyse(model, tuple(x[:rows] for x in batch), request, with_weights=False).search(request, cluster)
        return plan_cache.cached_or_made(search, request), search.evaluator.simulations > 0

    return plan


def test_a_second_start_takes_the_same_plan_without_a_search(planned):
    first, searched = planned()
    assert searched and planned() == (first, False)
    assert planned(optimizer=sw.optim.AdamW(lr=0.5)) == (first, False)


@pytest.mark.slow
def test_whatever_could_change_the_best_plan_brings_a_search(planned):
    planned(plan="data")
    for other in (
        {"plan": "fsdp"},
        {"rows": 2},
        {"speed": 2},
        {"optimizer": sw.optim.SGD()},
        {"optimizer": None},
        {"dtype": "bfloat16"},
        {"micro_batches": 2},
        {"memory_limit": "1GiB"},
    ):
        assert planned(**{"plan": "data"} | other)[1], other


def test_free_memory_may_drift_but_the_stated_limit_is_never_above_it(planned):
    first, _ = planned(1000 << 20)
    assert planned(1050 << 20) == (first, False)
    lower, searched = planned(500 << 20)
    assert not searched and lower.record.memory_limit == 500 << 20
    assert planned(2000 << 20)[1]
    tight, searched = planned(first.peak_memory - 1)
    assert searched and tight.peak_memory < first.peak_memory


def test_a_damaged_file_is_replaced_and_old_ones_go(planned, tmp_path, monkeypatch):
    first, _ = planned(plan="data")
    (file,) = tmp_path.iterdir()
    file.write_text(file.read_text()[:200])
    assert planned(plan="data") == (first, True) and planned(plan="data") == (first, False)
    monkeypatch.setattr(plan_cache, "_MOST_PLANS", 1)
    planned(plan="fsdp")
    assert len(list(tmp_path.iterdir())) == 1 and not file.exists()

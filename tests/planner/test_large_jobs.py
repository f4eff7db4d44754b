"""What the search makes of the options and the kinds of plan that large jobs use."""

from dataclasses import replace

import numpy as np
import pytest
from support.models import search_for, tiny_gpt

import shardwright as sw
from shardwright.api.clusters import resolve
from shardwright.frontends.decoders import Decoder
from shardwright.frontends.presets import PRESETS
from shardwright.planner.problem.fixing import Fix
from shardwright.planner.search import branching
from shardwright.planner.search.search import Search
from shardwright.program.build import build
from shardwright.program.instructions import accesses_of


def job(name, rows, **changes):
    shape = replace(PRESETS[name], **changes)
    return Decoder(shape), (np.broadcast_to(np.int64(0), (rows, shape.length)),) * 2


def search_of(model_and_batch, cluster, **options) -> Search:
    return search_for(*model_and_batch, 0, resolve(cluster), optimizer=sw.optim.AdamW(), dtype="bfloat16", **options)


@pytest.mark.parametrize(
    ("name", "billions"), [("deepseek-v3", 671.0), ("qwen3-235b-a22b", 235.1), ("qwen3-30b-a3b", 30.5)]
)
def test_the_expert_presets_have_their_published_sizes(name, billions):
    assert sum(x.size for x in Decoder(PRESETS[name]).parameters()) / 1e9 == pytest.approx(billions, abs=0.06)


def test_tokens_go_to_many_experts_by_all_to_all():
    search = search_of(job("qwen3-30b-a3b", 32, layers=2), "h100:32")
    free, gathered = (search.best(Fix(data=32, expert=32, dispatch=x)).candidate for x in (None, "gather"))
    assert any(x.factors.joint(own[1]) for x, own in free.sharding.assignments.items())
    assert (
        free.estimate.step_time < gathered.estimate.step_time
        and free.estimate.peak_memory < gathered.estimate.peak_memory
    )


@pytest.mark.parametrize("experts_ranks", [4, 8])
def test_the_search_prices_all_to_all_experts_as_the_simulator_does(experts_ranks):
    """With 8 ranks, each has one expert."""
    search = search_of(job("mixtral-8x7b", 8, layers=2), "h100:8")
    found = search.best(Fix(data=8, expert=experts_ranks, dispatch="all-to-all", zero=1)).candidate
    assert found.cost == pytest.approx(found.estimate.step_time, rel=0.1)


def test_a_search_that_struggles_starts_from_the_conventional_layouts(monkeypatch):
    monkeypatch.setattr(branching, "_STRUGGLE", -1)
    search = search_of(job("mixtral-8x7b", 16, layers=2), "h100:8")
    conventional = search.best(Fix(micro_batch=1)).candidate
    found = search.best().candidate
    assert search.latest.conventional[0].cost == conventional.cost
    assert found.estimate.step_time <= conventional.estimate.step_time


def test_a_struggling_search_also_tries_larger_micro_batches(monkeypatch):
    monkeypatch.setattr(branching, "_STRUGGLE", -1)
    search = search_of(job("llama3-8b", 64, layers=2, vocabulary=1000, length=64), "h100:8")
    best = min(search.best(Fix(micro_batch=rows)).candidate.cost for rows in (1, 2, 4, 8, 16, 32, 64))
    search.best()
    costs = [x.cost for x in search.latest.conventional]
    assert min(costs) == pytest.approx(best) and best < costs[0] / 2


def test_a_ring_is_taken_where_the_heads_run_out():
    search = search_of(job("llama3-8b", 1, layers=1, heads=8, key_value_heads=2, length=65536), "h100:32")
    free, without = (search.best(Fix(context=32, ring=x)).candidate for x in (None, 1))
    assert any(x.factors.joint(own[1]) for x, own in free.sharding.assignments.items())
    assert free.estimate.step_time < 0.8 * without.estimate.step_time


def test_state_goes_to_the_host_only_when_asked_or_when_nothing_else_fits(tmp_path):
    model, batch = job("llama3-8b", 1, layers=2, length=512)
    options = {"optimizer": sw.optim.AdamW(), "cluster": "h100:1", "dtype": "bfloat16"}
    roomy, asked = sw.plan(model, batch, **options), sw.plan(model, batch, offload="optimizer", **options)
    assert roomy.record.offload is None and roomy.step_time < asked.step_time
    assert asked.record.host_memory == roomy.record.memory.optimizer and not asked.record.memory.optimizer
    tight = sw.plan(model, batch, memory_limit=roomy.peak_memory * 2 // 3, **options)
    assert tight.record.offload == "optimizer" and "optimizer state in host memory" in str(tight)
    with pytest.raises(sw.ShardwrightError, match="no plan fits"):
        sw.plan(model, batch, memory_limit=roomy.peak_memory * 2 // 3, offload="none", **options)
    tight.save(tmp_path / "plan.json")
    assert sw.plan(model, batch, plan=tmp_path / "plan.json", **options).peak_memory == tight.peak_memory


def test_the_hosts_memory_is_a_limit_too():
    search = search_for(
        *tiny_gpt(1), 0, replace(resolve("h100:1"), host_memory=1000), optimizer=sw.optim.AdamW(), offload="optimizer"
    )
    outcome = search.best()
    assert not outcome.fits and "of a host's memory" in str(search.nothing_fits(None, outcome.candidate))


def test_each_lower_precision_saves_only_on_request():
    def estimate(**options):
        search = search_of(job("llama3-8b", 16, layers=2, vocabulary=1000, length=2048), "h100:16", **options)
        return search.best(Fix(data=16, zero=0, recompute="none")).candidate.estimate

    plain = estimate()
    saved = plain.stages[0].activations - estimate(residual_dtype="bfloat16").stages[0].activations
    assert saved == pytest.approx(5 * 2048 * 4096 * 2, rel=0.01)  # the inputs of five norms
    assert estimate(reduce_dtype="bfloat16").traffic < 0.6 * plain.traffic
    assert estimate(matmul_dtype="float8").forward < 0.8 * plain.forward


@pytest.mark.parametrize(("options", "itemsize"), [({}, 4), ({"reduce_dtype": "bfloat16"}, 2)])
def test_a_matmul_makes_a_gradient_in_the_type_in_which_it_travels(options, itemsize):
    search = search_of(job("llama3-8b", 16, layers=1, vocabulary=1000, length=128), "h100:16", **options)
    sharding = search.best(Fix(data=16, zero=3, recompute="none")).candidate.sharding
    program = build(search.graph, sharding, search.training, 0, target=search.cluster.target)
    instructions = (x for function in program.functions() for x in function.instructions)
    assert max(own.buffer.nbytes for x in instructions for own in accesses_of(x)) == 4096 * 14336 * itemsize


def test_float8_is_priced_and_marked_but_does_not_run_on_cpus():
    options = {"optimizer": sw.optim.SGD(), "dtype": "bfloat16", "matmul_dtype": "float8"}
    text = str(sw.plan(*tiny_gpt(1), cluster="h100:1", **options))
    assert "float8 matmuls" in text and "assumes NVIDIA's libraries" in text and "a real step takes" in text
    with pytest.raises(sw.ShardwrightError, match="has no rate for it"):
        sw.plan(*tiny_gpt(1), cluster="a100:1", **options)
    with pytest.raises(sw.ShardwrightError, match="float8 matmuls run only on GPUs"):
        sw.parallelize(*tiny_gpt(1), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"residual_dtype": "bfloat16"}, "needs mixed precision"),
        ({"reduce_dtype": "float16", "dtype": "bfloat16"}, 'Pass dtype="float16"'),
        ({"offload": "weights"}, 'Use "optimizer"'),
        ({"plan": {"context": 4, "ring": 3}}, "a ring that divides context"),
        ({"plan": {"tensor": 4, "expert_tensor": 2}}, "Use 1, or fix tensor"),
        ({"plan": {"pipeline": 4, "layers": "even"}}, "Use fewer stages"),
    ],
    ids=str,
)
def test_refusals(options, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.plan(*tiny_gpt(1), optimizer=sw.optim.SGD(), cluster="h100:4", **options)

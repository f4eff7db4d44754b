"""Plans for clusters: fixed layouts, the modes of search, unlike hosts, and models that are no transformers."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.jobs import command, shardwright
from support.models import Mlp, cluster, mlp_batch, search_for, tiny_gpt, two_hosts
from support.networks import Recommender, UNet

import shardwright as sw
from shardwright.api.clusters import resolve
from shardwright.costmodel.cluster import Hosts
from shardwright.costmodel.communication import route
from shardwright.planner.make import make_plan
from shardwright.planner.problem.fixing import Fix, parse_fix, space_meshes
from shardwright.strategies.blocks import find_blocks

ADAMW = sw.optim.AdamW()
GPT = {"layers": 8, "width": 1024, "heads": 16, "rows": 32, "length": 1024, "vocabulary": 4096}


def _gpt_on(machines, **options):
    return search_for(*tiny_gpt(**GPT), 0, resolve(machines), optimizer=ADAMW, dtype="bfloat16", **options)


def test_meshes_come_in_every_order():
    assert [space_meshes(12, axes) for axes in (1, 2, 3)] == [
        [(12,)],
        [(2, 6), (3, 4), (4, 3), (6, 2)],
        [(2, 2, 3), (2, 3, 2), (3, 2, 2)],
    ]


def test_a_group_is_priced_by_the_links_that_it_spans():
    machines = resolve("h100:128")
    node, network = (1 / level.bandwidth for level in machines.levels)
    inner, outer, both = (route(machines, (1, 16, 8), axes) for axes in ((2,), (1,), (1, 2)))
    assert (inner.per_byte, outer.per_byte) == pytest.approx((node, network))
    assert both.per_byte * 127 / 128 == pytest.approx(max(node * 7 / 8, network * 15 / 128))
    assert both.direct_per_byte == pytest.approx(network * 120 / 127)
    assert route(resolve("h100:24"), (1, 4, 6), (2,)).per_byte > node  # groups of six straddle nodes of eight


def test_layers_are_found_from_the_graph_and_folded():
    shallow, deep = (search_for(*tiny_gpt(layers=layers), 2, optimizer=ADAMW) for layers in (3, 30))
    spans = find_blocks(deep.graph)
    assert [deep.graph.ops[x.start].name for x in spans[1:-1]] == [f"blocks.{i}.norm1:layer_norm" for i in range(30)]
    assert len({x.like for x in spans}) == 3
    assert len(deep.configurations.folding.terms) == len(shallow.configurations.folding.terms)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, "1GiB"])
def test_no_fixed_layout_beats_the_plan_by_more_than_its_gap_nor_any_baseline_at_all(limit):
    search = _gpt_on("a100:16", memory_limit=limit)
    plan = make_plan(search, None)
    assert plan.gap < 0.05 and all(plan.step_time <= x.step_time for x in plan.record.baselines if x.fits)
    layouts = [
        "tensor=8,zero=1",
        "data=4,tensor=2,pipeline=2,interleave=2",
        "context=2,pipeline=4,recompute=full",
        "data=16,zero=2",
    ]
    for outcome in filter(lambda x: x.fits, (search.best(Fix.of(parse_fix(x))) for x in layouts)):
        assert outcome.candidate.cost >= plan.record.search_cost * (1 - plan.gap) * (1 - 1e-9)


def test_a_fixed_layout_is_kept_and_the_rest_searched_and_saved(tmp_path):
    plan = make_plan(_gpt_on("h100:32"), {"tensor": 4, "pipeline": 2, "micro_batch": 2, "schedule": "zero-bubble"})
    record = plan.record
    assert [record.layout.tensor, record.layout.pipeline] == [4, 2] and record.schedule == "zero-bubble"
    assert record.layout.data * record.micro_batches * 2 == GPT["rows"]
    assert record.tokens_per_second == pytest.approx(32 * 1024 / plan.step_time)
    products = 6 * (8 * 12 * 1024**2 + 4096 * 1024) + 8 * 7 * 1024 * 1025  # the second term is causal attention's
    assert record.mfu == pytest.approx(products * record.tokens_per_second / (32 * 989e12), rel=1e-6)
    plan.save(tmp_path / "plan.json")
    again = make_plan(_gpt_on("h100:32", search_time=0), tmp_path / "plan.json")
    assert (again.step_time, again.peak_memory, again.record.blocks) == (
        plan.step_time,
        plan.peak_memory,
        record.blocks,
    )


def test_a_fixed_layout_that_does_not_fit_is_priced_with_a_warning_but_not_run():
    options = {"optimizer": ADAMW, "plan": {"data": 1, "recompute": "none"}, "memory_limit": "1MiB"}
    with pytest.warns(sw.ShardwrightWarning, match=r"'data=1,recompute=none' does not fit in 1.0 MiB"):
        plan = sw.plan(Mlp(256, 256), mlp_batch(64, 256), **options)
    assert plan.peak_memory > 1 << 20 and plan.step_time > 0 and "does not fit" in str(plan)
    with pytest.raises(sw.ShardwrightError, match="does not fit"):
        sw.parallelize(Mlp(256, 256), mlp_batch(64, 256), **options)


@pytest.mark.parametrize(
    ("fix", "message"),
    [
        ("tenser=2", "cannot fix 'tenser'. Did you mean 'tensor'"),
        ("tensor", "'tensor' without a value"),
        ("data=2,data=4", "'data' twice"),
        ("zero=4", "Use 0 to 3"),
        ("data=0", "from 1 up"),
        ("schedule=gpipe", "1f1b or zero-bubble"),
        ("data=3,tensor=2", "multiply to 6.*8 devices"),
        ("pipeline=8", "needs 8 chunks, and the model has 4 blocks"),
        ("pipeline=1,interleave=2", "one stage has nothing to interleave"),
        ("expert=2", "the model has no experts"),
        ("data=2,micro_batch=3", "must divide the batch of 8"),
    ],
)
def test_a_layout_that_cannot_be_is_explained(fix, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        make_plan(search_for(*tiny_gpt(), 8, optimizer=ADAMW), parse_fix(fix))


def test_a_search_that_is_cut_short_gives_a_true_gap():
    hasty, exact = (_gpt_on("a100:16", search_time=x).best() for x in (0, None))
    assert hasty.is_cut_short and not exact.is_cut_short
    assert hasty.bound < exact.candidate.cost <= hasty.candidate.cost


def test_pins_propagate_with_no_search():
    search = search_for(Mlp(512, 2048), mlp_batch(64, 512), 4, optimizer=ADAMW, shard={"up.*.weight": (4, 1)})
    plan = make_plan(search, "propagate")
    assert [row.strategy[1] for row in plan.record.modules] == [[4, 1], [1, 4]] * 2
    assert plan.record.search_cost * (1 - plan.gap) <= search.best().candidate.cost


def _blocks_by_stage(hosts):
    machines = replace(cluster(2), hosts=hosts)
    plan = make_plan(search_for(Mlp(512, 512, pairs=12), mlp_batch(256, 512), 0, machines, optimizer=ADAMW), "pipeline")
    return np.bincount([x.chunk % 2 for x in plan.record.blocks]), plan


def test_hosts_of_different_speed_or_memory_get_uneven_stages():
    even, plan = _blocks_by_stage(())
    assert abs(even[0] - even[1]) <= 1
    slow_first, _ = _blocks_by_stage((Hosts(1, 0.5, 1 << 40),))
    assert slow_first[1] == pytest.approx(2 * slow_first[0], abs=2)
    small_first, _ = _blocks_by_stage((Hosts(1, 1.0, plan.peak_memory // 2),))
    assert small_first[0] < even[0] * 0.6


@pytest.mark.parametrize("network", [UNet, Recommender])
def test_other_networks_get_the_same_search(network):
    model = network(width=256)
    search = search_for(model, model.batch(256), 0, two_hosts(4, 3e8, 1e-4), optimizer=ADAMW)
    found = search.best()
    assert found.bound == pytest.approx(found.candidate.cost)
    for fix in (Fix(pipeline=2, tensor=2, recompute="full"), Fix(pipeline=4), Fix(data=4, zero=3)):
        assert found.candidate.cost <= search.best(fix).candidate.cost


@pytest.mark.slow
def test_a_preset_plans_without_torch_and_a_list_gives_a_scaling_table():
    code = "import sys; sys.modules['torch'] = sys.modules['mpi4py'] = None; import shardwright.__main__"
    words = [
        "plan",
        "llama3-8b",
        "--cluster",
        "h100:1,4",
        "--batch-size",
        4,
        "--seq-len",
        1024,
        "--fix",
        "pipeline=1",
        "--json",
    ]
    found = json.loads(command(sys.executable, "-c", code, *words).stdout)
    assert [(x["devices"], x["fits"]) for x in found["scaling"]] == [(1, False), (4, True)] and found[
        "fewest_devices"
    ] == 4


@pytest.mark.slow
def test_the_largest_preset_is_planned_within_a_percent():
    words = ["plan", "llama3-405b", "--cluster", "h100:16384", "--batch-size", 2048, "--seq-len", 8192, "--json"]
    found = json.loads(shardwright(*words).stdout)
    assert found["gap"] <= 0.01 and found["peak_memory"] <= found["memory_limit"] and 0.3 < found["mfu"] < 0.6

from pathlib import Path

import pytest
from support.models import Mlp, mlp_batch

import shardwright as sw
from shardwright.common.units import parse_bytes

OPTIONS = {"optimizer": sw.optim.AdamW(), "cluster": "local:4"}
STORED = Path(__file__).with_name("plan_version_2.json")


@pytest.fixture(scope="module")
def plan():
    return sw.plan(Mlp(256, 1024), mlp_batch(64, 256), **OPTIONS)


def test_a_saved_plan_loads_and_prices_the_same(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert sw.Plan.load(tmp_path / "plan.json") == plan
    again = sw.plan(Mlp(256, 1024), mlp_batch(64, 256), plan=tmp_path / "plan.json", **OPTIONS)
    assert (again.step_time, again.peak_memory, again.gap) == (plan.step_time, plan.peak_memory, plan.gap)


def test_the_table_folds_blocks_and_shows_the_baselines():
    plan = sw.plan(Mlp(pairs=5), mlp_batch(), plan="data", **OPTIONS)
    lines = [line.split()[0] for line in str(plan).splitlines() if line.strip()]
    assert {"up.*", "down.*", "data", "fsdp", "tensor"} <= set(lines) and len(lines) == 17


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_again_by_an_editor_opens(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert sw.Plan.load(tmp_path / "plan.json") == sw.Plan.load(STORED)


@pytest.mark.parametrize(
    ("model", "rows", "cluster", "message"),
    [
        (Mlp(256, 1024), 64, "local:2", "for 4 ranks, and there are 2"),
        (Mlp(256, 512), 64, "local:4", "for a model of 1,051,136 parameters"),
        (Mlp(256, 1024), 32, "local:4", "for inputs of shapes"),
    ],
)
def test_a_plan_is_checked_against_the_model_and_the_ranks(plan, model, rows, cluster, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.plan(model, mlp_batch(rows, 256), plan=plan, **OPTIONS | {"cluster": cluster})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "[]", "not a plan"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3.*Upgrade"),
        (lambda text: text.replace('"peak_memory"', '"peak"'), "peak_memory is missing"),
        (lambda text: text.replace('"up.0:linear": [', '"up.0:linear": ["z", '), "entry for up.0:linear"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, damage, message):
    (tmp_path / "plan.json").write_text(damage(STORED.read_text()))
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.plan(Mlp(), mlp_batch(), plan=str(tmp_path / "plan.json"), **OPTIONS | {"cluster": "h100:2"})


def test_saving_where_it_cannot_be_written(plan, tmp_path):
    with pytest.raises(sw.ShardwrightError, match="cannot write the plan"):
        plan.save(tmp_path / "missing" / "plan.json")


@pytest.mark.parametrize(
    ("text", "count"),
    [("40GiB", 40 << 30), ("1.5 GB", 1_500_000_000), ("512mib", 512 << 20), ("1000", 1000), (2e9, 2 * 10**9)],
)
def test_sizes(text, count):
    assert parse_bytes(text, "memory_limit") == count


@pytest.mark.parametrize("text", ["lots", "-1GB", 0, True, "4 GiBs", "40Gb", "nan"])
def test_bad_sizes(text):
    with pytest.raises(sw.ShardwrightError, match="memory_limit is"):
        parse_bytes(text, "memory_limit")

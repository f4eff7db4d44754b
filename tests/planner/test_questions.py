"""What `plan` answers: whether a job fits and what would, how long it takes, and what it costs."""

import json
import re

import pytest
from support import language
from support.training import command

import shardwright as sw
from shardwright.frontends.decoders import DecoderShape
from shardwright.frontends.presets import PRESETS

SHAPE = DecoderShape(vocabulary=512, length=256, layers=2, width=256, hidden=1024, heads=4, key_value_heads=2)


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    def planned(*words, model="small"):
        command("plan", model, *words)
        shown = capsys.readouterr().out
        return json.loads(shown) if "--json" in words else shown

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, "small", SHAPE)
    return planned


@pytest.mark.slow
def test_clusters_and_batch_sizes_are_compared_by_hours_and_cost(plan):
    words = ("--cluster", "l4:1,rtx4090:1,2", "--batch-size", "2,4", "--tokens", "1.5B", "--price", "1,0.5")
    rows = plan(*words, "--json")["scaling"]
    assert [(x["devices"], x["batch_size"]) for x in rows] == [(1, 2), (1, 4), (1, 2), (1, 4), (2, 2), (2, 4)]
    for row, hourly in zip(rows, [1, 1, 0.5, 0.5, 1, 1], strict=True):
        hours = 1.5e9 / (row["batch_size"] * 256) * row["step_time"] / 3600
        assert (row["hours"], row["cost"]) == pytest.approx((hours, hours * hourly))
    assert "The cheapest: rtx4090:1, with a batch of 4." in plan(*words)
    for flag, value in (("--price", "1,2,3"), ("--tokens", "many"), ("--batch-size", "2,0")):
        with pytest.raises(sw.ShardwrightError, match=flag):
            plan("--cluster", "l4:1,a10g:1", flag, value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "rows", "changes"),
    [
        ("24MiB", 1, ["--offload", "--lora", "--cluster"]),
        ("41MiB", 1, ["--offload", "--lora", "--seq-len", "--cluster"]),
    ],
)
def test_a_job_that_does_not_fit_is_told_changes_that_do(plan, tmp_path, limit, rows, changes):
    words = ("--cluster", "l4:1", "--batch-size", rows, "--memory-limit", limit, "--offload", "none")
    with pytest.raises(sw.ShardwrightError, match=r"the fullest rank has weights .* optimizer") as refused:
        plan(*words, "--report", "report.md")
    found = [x.split() for x in re.findall(r"^  (--.*?)(?:, which.*)?: the leanest", str(refused.value), re.M)]
    assert [x[0] for x in found] == changes and "batch" not in str(refused.value)
    assert "What would fit" in (report := (tmp_path / "report.md").read_text()) and "--lora 16" in report
    for flags in found:
        assert plan(*words[2 * (flags[0] == "--cluster") :], *flags, "--json")["fits"]


def test_lora_and_a_smaller_base_take_the_bytes_that_they_should(plan):
    linear, other = 2 * (256 * (256 + 128 + 128 + 256) + 3 * 256 * 1024), 2 * 512 * 256
    adapters = 2 * 8 * (2 * 512 + 2 * 384 + 3 * 1280)
    for kind, each, rest in (("float32", 4, 4), ("bfloat16", 2, 2), ("int8", 1 + 4 / 64, 2), ("int4", 0.5 + 4 / 32, 2)):
        words = ("--cluster", "l4:1", "--dtype", "float32", "--lora", 8, "--base-dtype", kind, "--json")
        memory = plan(*words)["memory"]
        assert memory["weights"] == pytest.approx(linear * each + other * rest + 4 * (adapters + 5 * 256))
        assert (memory["gradients"], memory["optimizer"]) == (4 * adapters, 8 * adapters)


def test_inference_is_planned_with_its_cache_alike_for_a_preset_and_for_transformers(plan, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = language.save_llama(tmp_path / "model", num_hidden_layers=2, **sizes)
    monkeypatch.setitem(PRESETS, "small", DecoderShape(**vars(SHAPE) | {"vocabulary": 400}))
    words = ("--inference", "--cluster", "l4:1", "--batch-size", 8, "--seq-len", 512, "--dtype", "float32", "--json")
    ours, theirs = plan(*words), plan(*words, model="model")
    cache = 2 * 2 * 8 * 512 * 128
    assert ours["memory"]["weights"] == theirs["memory"]["weights"] == 4 * (model.num_parameters() + cache)
    assert ours["tokens_per_second"] == pytest.approx(8 / ours["step_time"])
    assert ours["step_time"] == pytest.approx(theirs["step_time"], rel=0.3)

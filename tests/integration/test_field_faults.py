"""Faults that users of similar tools have met. tests/field_faults.md gives the test for each."""

import json
import os
import re
import sys
import tomllib

import pytest
from support.jobs import PROGRAMS, ROOT, command, on_ranks

APART = {"MPIR_CVAR_NUM_CLIQUES": "4"}  # MPICH pretends that each rank has a host of its own, so all send messages


def test_every_test_that_the_table_names_exists():
    rows = [line for line in (ROOT / "tests" / "field_faults.md").read_text().splitlines() if "[report](" in line]
    assert len(rows) == 30
    for row in rows:
        named = re.findall(r"`([\w/]+\.py)::(\w+)`", row)
        assert any(name.startswith("test_") for _, name in named), row
        for file, name in named:
            source = (ROOT / "tests" / file if "/" in file else PROGRAMS / file).read_text()
            assert f"\ndef {name}(" in source, f"{file} has no {name}"


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_pytorch_models(ranks, tmp_path):
    assert "all take rank 0's" in on_ranks(ranks, "field_cases", tmp_path, timeout=500).stderr


@pytest.mark.slow
def test_on_three_ranks():
    on_ranks(3, "field_layouts", "fewer_key_value_heads_than_ranks", "batch_norm_with_a_rank_that_has_no_row")


@pytest.mark.slow
def test_on_four_ranks():
    cases = ("norm_with_unsplit_biases", "fewer_key_value_heads_than_ranks", "stages_with_two_lengths")
    on_ranks(4, "field_layouts", *cases, env=APART)


@pytest.mark.slow
def test_on_five_ranks():
    on_ranks(5, "field_layouts", "more_ranks_than_rows_or_layers")


@pytest.mark.slow
def test_the_balancing_loss_on_one_rank():
    on_ranks(1, "experts")


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_gpt2_under_each_end_of_the_transformers_releases_that_we_allow(tmp_path, release):
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["torch"]
    allowed = next(x for x in extra if x.startswith("transformers"))
    wanted = allowed.split(",")[0].replace(">=", "==") if release == "oldest" else allowed
    command(sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", tmp_path, wanted, timeout=400)
    code = (
        "import json, transformers; from support.torch_models import check_gradients, gpt2;"
        "check_gradients(*gpt2(), device='numpy'); print(json.dumps(transformers.__file__))"
    )
    paths = os.pathsep.join(map(str, (tmp_path, ROOT, ROOT / "tests", ROOT / "benchmarks")))
    assert json.loads(command(sys.executable, "-c", code, env={"PYTHONPATH": paths}).stdout).startswith(str(tmp_path))

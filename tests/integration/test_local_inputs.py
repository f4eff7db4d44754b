"""A rank's work on a batch does not grow with the job."""

import json

import pytest
from support.jobs import on_ranks, shardwright


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_rank_holds_only_its_rows(ranks):
    on_ranks(ranks, "local_inputs")


@pytest.mark.slow
def test_a_rehearsal_builds_every_stage():
    words = ["plan", "--cluster", "a100:8", "--fix", "data=2,tensor=2,pipeline=2", "--rehearse"]
    assert "the programs of 4 ranks fit together" in shardwright(*words).stdout
    assert json.loads(shardwright(*words, "--json").stdout)["start_seconds"] > 0
    assert "--rehearse builds one plan" in shardwright("plan", "--cluster", "a100:2,4", "--rehearse", expect=2).stderr

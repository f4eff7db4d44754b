"""Profiles of real ranks."""

import json

import pytest
from support.hosts import PRETENDED_HOSTS
from support.jobs import on_ranks, shardwright
from support.traces import tracks_of


@pytest.mark.slow
def test_stages_on_two_hosts_share_a_clock(tmp_path):
    on_ranks(2, "profiled", tmp_path, "numpy", "pipeline=2,micro_batch=2", 1000, env=PRETENDED_HOSTS)
    tracks = tracks_of(tmp_path)
    first, second = (tracks[f"rank {rank}, stage {rank}", "traffic"] for rank in range(2))
    for sender, receiver in ((first, second), (second, first)):
        sent, received = (
            [x for x in own if x["args"]["op"] == op] for own, op in ((sender, "send"), (receiver, "receive"))
        )
        assert len(sent) == len(received) >= 2
        for a, b in zip(sent, received, strict=True):
            assert a["args"]["peers"] == [b["pid"] - 1] and -2e4 < b["ts"] + b["dur"] - a["ts"] < 5e6
    modules = [{x["args"]["module"] for x in tracks[f"rank {rank}, stage {rank}", "compute"]} for rank in range(2)]
    assert "blocks.0.attention.qkv" in modules[0] - modules[1]


@pytest.mark.slow
def test_train_profiles_without_changing_its_losses(tmp_path):
    words = ("train", "-n", 2, "--steps", 3, "--seq-len", 8, "--plan", "fsdp", "--json")
    plain, watched = (
        [json.loads(line)["loss"] for line in shardwright(*words, *more).stdout.splitlines()]
        for more in ((), ("--profile", tmp_path / "new" / "folder"))
    )
    assert plain == watched and len(tracks_of(tmp_path / "new" / "folder")) == 4

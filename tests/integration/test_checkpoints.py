"""Checkpoints on real ranks."""

import shutil
import sys

import pytest
from support.checkpoints import manifest_of
from support.jobs import PROGRAMS, command, on_ranks, slow

MANY = [
    *("field_row:gpt", "shares"),
    *(f"any_plan:{seed}" for seed in range(1, 9)),
    *(f"any_plan:{seed}:{dtype}" for seed in range(2) for dtype in ("bfloat16", "float16")),
    *(f"tables:{seed}:{kind}" for seed in range(3) for kind in ("cached", "sparse")),
]


@pytest.mark.parametrize(
    ("before", "after", "cases", "device"),
    [
        (4, 3, ["field_row:mlp"], "numpy"),
        slow(4, 3, MANY, "numpy"),
        slow(2, 4, ["any_plan:0", "any_plan:0:bfloat16", "tables:0:cached"], "cpu"),
    ],
    ids=["few", "many", "compiled"],
)
def test_losses_go_on_as_in_an_unbroken_run(tmp_path, before, after, cases, device):
    on_ranks(before, "resuming", "save", tmp_path, ",".join(cases), device, timeout=500)
    on_ranks(after, "resuming", "load", tmp_path, ",".join(cases), device, timeout=500)


@pytest.mark.slow
def test_a_failure_on_one_rank_is_an_error_on_all_and_a_script_finishes_its_last_save(tmp_path):
    on_ranks(2, "failed_saves", "mistakes", tmp_path)
    assert manifest_of(tmp_path / "last")["extra"] == "unfinished"


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_last_save_that_fails_fails_the_job(tmp_path, ranks):
    done = on_ranks(ranks, "failed_saves", "fails_at_exit", tmp_path, expect=2)
    assert done.stderr.count("cannot save") == 1 and "File too large" in done.stderr
    assert not (tmp_path / "last").exists()


@pytest.mark.slow
def test_a_full_disk_loses_nothing(tmp_path):
    """The small file system is in a mount namespace of the test's own."""
    mounted = ("unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=256k tmpfs "$0" && "$@"')
    if not shutil.which("unshare") or command(*mounted, tmp_path, "true", expect=None).returncode:
        pytest.skip("mount namespaces are not allowed here")
    job = (sys.executable, "-m", "shardwright", "run", "-n", 2, PROGRAMS / "failed_saves.py", "full_disk", tmp_path)
    assert "done" in command(*mounted, tmp_path, *job).stdout


def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path):
    assert "done" in command(sys.executable, PROGRAMS / "killed_saves.py", tmp_path).stdout

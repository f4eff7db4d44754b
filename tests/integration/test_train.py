"""`shardwright train` on real ranks, stopped, killed and resumed."""

import json
import random
import re
import shutil
import signal
import sys
import time

import numpy as np
import pytest
from support.jobs import PROGRAMS, command, on_ranks, shardwright
from support.language import write_records
from support.training import SMALL, kill, metrics, running, saved_steps

from shardwright.runtime.job import faults

ENDLESS = ("--steps", 10**6)


def tiny(*words):
    return json.dumps([str(word) for word in ("train", "tiny", *SMALL, *words)])


def assert_close(found, expected):
    assert len(found) == len(expected)
    for line, wanted in zip(found, expected, strict=True):
        assert line == pytest.approx(wanted, rel=1e-5)


@pytest.mark.slow
def test_a_run_resumes_in_the_middle_of_a_later_epoch(tmp_path):
    """The file has 5 batches, and step 7 is during the warm-up."""
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 256, 5 * 4 * 8))
    words = ("--data", "ids.npy", "--lr", 0.01, "--warmup-steps", 9, "--steps", 12, "--resume", "--output")
    on_ranks(2, "tiny_commands", tiny(*words, "unbroken", "--save-every", 7), cwd=tmp_path)
    expected = metrics(tmp_path / "unbroken")
    assert [line["epoch"] for line in expected] == [1] * 5 + [2] * 5 + [3] * 2
    for ranks in (2, 1):
        folder = shutil.copytree(tmp_path / "unbroken", tmp_path / f"on {ranks}")
        shutil.rmtree(folder / "step-00000012")
        done = on_ranks(ranks, "tiny_commands", tiny(*words, folder), cwd=tmp_path)
        assert [json.loads(line)["step"] for line in done.stdout.splitlines()[:-1]] == [8, 9, 10, 11, 12]
        assert_close(metrics(folder), expected)
    assert metrics(tmp_path / "on 2") == expected


@pytest.mark.slow
def test_four_ranks_with_dropout_stop_and_three_go_on_under_another_plan(tmp_path):
    sizes = {"vocab_size": 256, "n_layer": 4, "n_embd": 24, "n_head": 3, "n_positions": 8, "eos_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "resid_pdrop": 0.3, **sizes}))
    words = ("train", tmp_path / "config.json", *SMALL[:4], "--json", "--eval-split", 0.0003, "--eval-every", 3)
    with running(*words, "-n", 4, "--plan", "pipeline", "--output", tmp_path / "run", *ENDLESS) as job:
        while job.next_step() < 4:
            pass
        job.process.send_signal(signal.SIGTERM)
        assert job.end()[0] == faults.STOPPED
    steps = ("--steps", saved_steps(tmp_path / "run")[-1] + 6)
    shardwright(*words, "-n", 3, "--plan", "tensor", "--output", tmp_path / "run", "--resume", *steps)
    shardwright(*words, "--output", tmp_path / "unbroken", *steps)
    found, expected = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("run", "unbroken"))
    assert found == pytest.approx(expected, rel=1e-5)
    assert_close(metrics(tmp_path / "run")[-1:], metrics(tmp_path / "unbroken")[-1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "ranks", "whom"),
    [
        (signal.SIGUSR1, 2, "one rank"),
        (signal.SIGTERM, 2, "all ranks"),
        *((number, ranks, "the command") for number in faults.STOP_SIGNALS for ranks in (1, 2)),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_signal_saves_the_current_step(tmp_path, number, ranks, whom):
    with running("train", *SMALL, *ENDLESS, "-n", ranks, "--output", tmp_path, "--max-restarts", ranks - 1) as job:
        last = job.next_step()
        for process in {"one rank": job.ranks()[-1:], "all ranks": job.ranks(), "the command": [job.process]}[whom]:
            process.send_signal(number)
        code, steps = job.end()
        last = max([last, *steps])
        assert code == faults.STOPPED and saved_steps(tmp_path)[-1] == last == len(metrics(tmp_path))
        assert len(re.findall(f"Stopped by {number.name} after step {last}.*--resume", job.errors())) == 1


@pytest.mark.slow
def test_without_a_folder_a_signal_says_that_nothing_is_saved():
    with running("train", *SMALL, *ENDLESS) as job:
        job.next_step()
        job.process.send_signal(signal.SIGINT)
        assert job.end()[0] == faults.STOPPED and "Nothing is saved" in job.errors()


@pytest.mark.slow
def test_a_job_is_restarted_and_holds_its_folder_against_another(tmp_path):
    words, run = ("train", *SMALL, "-n", 2, "--save-every", 20), tmp_path / "run"
    with running(*words, *ENDLESS, "--output", run, "--max-restarts", 1) as job:
        while job.next_step() < 45:
            pass
        kill(job.ranks()[:1])
        while "Resuming" not in job.errors():
            job.next_step()
        assert "a running job is using" in shardwright(*words, "--output", run, "--resume", expect=2).stderr
        kill(job.ranks()[-1:])
        assert job.end()[0] not in (0, faults.STOPPED) and job.errors().count("Resuming") == 1
    shardwright(*words, "--output", tmp_path / "unbroken", "--steps", len(metrics(run)))
    assert metrics(run) == metrics(tmp_path / "unbroken")


def _folders(run):
    return {path.name for path in run.iterdir() if path.is_dir() and not path.is_symlink()}


@pytest.mark.slow
@pytest.mark.parametrize("kills", [1, pytest.param(50, marks=pytest.mark.timeout(1800))])
def test_kills_at_random_moments_lose_no_checkpoint_and_change_no_loss(tmp_path, kills):
    data = write_records(tmp_path / "data.jsonl", [{"prompt": f"{x} ", "completion": f"{x * x}"} for x in range(50)])
    words = ("train", *SMALL, "-n", 2, "--data", data, "--warmup-steps", 3, "--eval-split", 0.1, "--eval-every", 7)
    run, chance, during_saves = tmp_path / "run", random.Random(0), 0
    resuming = (*words, "--output", run, "--save-every", 1, "--resume")
    for _ in range(kills):
        newest = max(saved_steps(run), default=0)
        with running(*resuming, *ENDLESS) as job:
            assert job.next_step() == newest + 1 and "damaged" not in job.errors()
            for _ in range(chance.randint(0, 3) + 2 * (not newest)):
                job.next_step()
            processes, ranks = job.processes(), job.ranks()
            time.sleep(chance.uniform(0, 0.1))
            kill(chance.choice([processes, ranks[:1], ranks[1:]]))
            assert job.end()[0]
        assert max(saved_steps(run)) >= newest
        during_saves += len(_folders(run)) > len(saved_steps(run))
    steps = ("--steps", saved_steps(run)[-1] + 3)
    assert len(shardwright(*resuming, *steps).stdout.splitlines()) == 3
    shardwright(*words, *steps, "--output", tmp_path / "unbroken")
    assert metrics(run) == metrics(tmp_path / "unbroken")
    newest = {f"step-{steps[1] - back:08}" for back in (0, 1)}
    assert _folders(run) == newest | {(run / "best").resolve().name}
    print(f"{during_saves} of {kills} kills were during a save, in {steps[1]} steps")
    assert during_saves >= kills // 10


FILLING = """
mount -t tmpfs -o size=25m none small || exit
"$@" > first.txt 2> errors.txt; echo $? > code.txt
cp -r small/run full && mount -o remount,size=99m small && "$@" --resume && cp -r small/run resumed
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_stops_the_run_and_spares_its_checkpoints(tmp_path, ranks):
    """The disk holds two checkpoints and a half."""
    if not shutil.which("unshare") or command("unshare", "-rm", "true", expect=None).returncode:
        pytest.skip("a small disk needs a mount namespace")
    (tmp_path / "small").mkdir()
    words = ("train", *SMALL, "-n", ranks, "--output", "small/run", "--save-every", 2, "--steps", 9)
    done = command(
        "unshare", "-rm", "sh", "-c", FILLING, "sh", sys.executable, "-m", "shardwright", *words, cwd=tmp_path
    )
    errors = (tmp_path / "errors.txt").read_text()
    assert (tmp_path / "code.txt").read_text() == "2\n" and errors.count("No space left") == 1
    assert "Traceback" not in errors and saved_steps(tmp_path / "full") == [2, 4] and "after step 4" in done.stderr
    before = metrics(tmp_path / "full")
    assert len(before) >= 6 and metrics(tmp_path / "resumed")[: len(before)] == before


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps(tmp_path):
    """The file is too large for one window, and the steps go through several."""
    records = ({"prompt": f"{x}", "completion": "ab", "note": "." * 2000} for x in range(8000))
    data = ("--data", write_records(tmp_path / "data.jsonl", records), "--eval-split", 0.01, "--eval-batches", 2)
    data += ("--ignore-field", "note")
    often = ("--output", tmp_path / "run", "--save-every", 20, "--eval-every", 20, "--batch-size", 16)
    sizes = {}
    with running(
        "run", "-n", 2, PROGRAMS / "tiny_commands.py", tiny(*data, *often, *ENDLESS, "--device", "cpu")
    ) as job:
        while (step := job.next_step()) <= 2000:
            if step % 50 == 0:
                sizes[step] = [(rank.memory_info().rss / 2**20, rank.num_fds()) for rank in job.ranks()]
    early, late = (np.median([sizes[step] for step in range(end - 450, end + 1, 50)], 0) for end in (1000, 2000))
    print(f"MiB and open files of each rank: {early.tolist()} up to step 1000, {late.tolist()} up to step 2000")
    assert early.shape == (2, 2) and (late - early <= 3).all()

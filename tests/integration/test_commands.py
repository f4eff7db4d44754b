import json
import os
import pty
import re
import subprocess
import sys

import pytest
import torch
import transformers
from support.jobs import ROOT, command, shardwright

from shardwright.launch.ranks.mpiexec import find_mpiexec

SMALL = ("--steps", 3, "--seq-len", 16, "--batch-size", 5)


def losses(done):
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert all(line.keys() == {"step", "loss", "seconds"} for line in lines)
    return [line["loss"] for line in lines]


@pytest.mark.slow
def test_the_defaults_cut_the_loss_by_a_fifth_within_40_steps():
    found = losses(shardwright("train", "-n", 2, "--steps", 40, "--json"))
    assert len(found) == 40 and found[-1] < 0.8 * found[0]


@pytest.mark.slow
def test_one_rank_many_ranks_mpirun_and_a_plan_file_agree(tmp_path):
    expected = losses(shardwright("train", *SMALL, "--json"))
    file = tmp_path / "a plan.json"
    summary = shardwright(
        "plan", *SMALL[2:], "--cluster", "local:3", "--shard", "*.up.weight=3,1", "-o", file, "--json"
    )
    assert {"step_time", "peak_memory", "gap"} <= json.loads(summary.stdout).keys()
    for done in (
        shardwright("train", *SMALL, "--json", "-n", 5, "--plan", "data", "--device", "numpy"),
        shardwright("train", *SMALL, "--json", "-n", 2, "--tune"),
        command(
            find_mpiexec(), "-n", 3, sys.executable, "-m", "shardwright", "train", *SMALL, "--json", "--plan", file
        ),
    ):
        assert losses(done) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_terminal_gets_the_plan_and_a_progress_bar():
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "shardwright", "train", "-n", "2", *map(str, SMALL)]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=theirs, timeout=120, check=True
    )
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    assert done.stdout.count(b"Plan for 2 ranks") == 1 and "3/3" in shown and "━" in shown


@pytest.mark.slow
@pytest.mark.download
def test_distilgpt2_fine_tunes(tmp_path):
    (tmp_path / "any.txt").write_text((ROOT / "README.md").read_text()[:1500])
    words = ("distilbert/distilgpt2", "--data", tmp_path / "any.txt", "--steps", 8, "--seq-len", 32, "--batch-size", 4)
    found = losses(shardwright("train", *words, "-n", 2, "--json"))
    assert sum(found[-3:]) < sum(found[:3])


@pytest.mark.slow
def test_a_saved_llama_starts_from_its_own_loss(tmp_path):
    """Its rotary frequencies are in no checkpoint. It has no tokenizer, and is told to read bytes."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=256, initializer_range=0.5))
    model.save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbfone row\r\nof sixteen")
    done = shardwright(
        "train", tmp_path, "--data", tmp_path / "text.txt", "--tokenizer", "bytes", *SMALL, "-n", 2, "--json"
    )
    ids = torch.tensor([list(b"one row\nof sixte")])
    assert losses(done)[0] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


@pytest.mark.slow
def test_a_factory(tmp_path):
    (tmp_path / "model.py").write_text("from support.torch_models import small_mlp\n")
    found = losses(shardwright("train", f"{tmp_path}/model.py:small_mlp", "-n", 2, "--steps", 3, "--json"))
    assert found == sorted(found, reverse=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("train", "-n", 2, "--data", "missing.txt"), "cannot read the data file missing.txt"),
        (("train", "-n", 3, "--data", "short.txt"), "short.txt is too short: it has 5 tokens"),
        (("train", "-n", 2, "--memory-limit", "1MiB", "--micro-batches", 1), "would do"),
        (("train", "model.py:make"), "there is no file model.py"),
        (("train", "--steps", 0), "--steps"),
        (("plan", "--cluster", "local:2", "--shard", "*.up.weight=3,1"), "3 shards, and there are 2 ranks"),
        (("run", "-n", 2, "missing.py"), "there is no script"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(tmp_path, words, message):
    (tmp_path / "short.txt").write_text("hello")
    done = shardwright(*words, cwd=tmp_path, expect=2)
    assert done.stderr.count(message) == 1 and "Traceback" not in done.stderr and not done.stdout


def test_run_passes_arguments_as_they_are_and_the_exit_code_back(tmp_path):
    script = "import sys, shardwright as sw\nprint(sw.rank(), sw.world_size(), sys.argv[1:])\nsw.barrier()\nsys.exit(7)"
    (tmp_path / "script.py").write_text(script)
    arguments = ["-n", ":", "a b; $(c)", "--help"]
    done = shardwright("run", "-n", 2, tmp_path / "script.py", *arguments, expect=7)
    assert sorted(done.stdout.splitlines()) == [f"0 2 {arguments}", f"[rank 1] 1 2 {arguments}"]


EXAMPLES = {path.name: path.read_text() for path in sorted((ROOT / "examples").glob("*.py"))}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, text in EXAMPLES.items() if "sw.prepare" not in text])
def test_the_examples_run(name):
    assert "loss" in shardwright("run", "-n", 2, ROOT / "examples" / name).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, text in EXAMPLES.items() if "sw.prepare" in text])
def test_an_example_prints_the_same_without_the_new_line(name, tmp_path):
    (tmp_path / name).write_text(re.sub(r".*sw\.prepare.*\n", "", EXAMPLES[name]))
    runs = command(sys.executable, tmp_path / name), shardwright("run", "-n", 2, ROOT / "examples" / name)
    wanted, found = ([float(x) for x in re.findall(r"loss\W+([\d.]+)", done.stdout)] for done in runs)
    assert len(wanted) > 3 and found == pytest.approx(wanted, abs=2e-3) and "slower" not in runs[1].stderr


def test_doctor_reports_each_part_with_remedies_for_what_is_missing():
    def report(*words, **env):
        text = shardwright("doctor", *words, env=env).stdout
        return {part.split()[0]: part for part in re.split(r"\n(?=\S)", text)}

    found = report("-n", 2)
    assert list(found) == ["Version", "MPI", "Launcher", "Hosts", "Cores", "Compiler", "BLAS", "GPU", "Transport"]
    assert [name for name, text in found.items() if "Remedy" in text and name != "Cores"] == ["GPU"]
    assert "MPI" in found["MPI"].split(maxsplit=1)[1] and "shared memory" in found["Transport"]
    broken = report(CC="/no/such/cc", MPI4PY_LIBMPI="/no/such/libmpi.so")
    assert "Remedy: Install gcc" in broken["Compiler"] and "Remedy: Run `pip install mpich`" in broken["MPI"]


_WRONG_SIGNATURE = """
import numpy as np
import shardwright as sw

@sw.register_op("... h{} -> ... h")
def centred(x):
    return x - x.mean(-1, True)

class Model(sw.nn.Module):
    def __init__(self):
        self.first, self.second = sw.nn.Linear(4, 6), sw.nn.Linear(6, 2)

    def forward(self, x):
        return sw.ops.square(self.second(centred(self.first(x)))).mean()

def make():
    return Model(), (np.ones((1, 4), np.float32),)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "code", "verdict"),
    [
        (":whole", 0, "results and gradients match one device's"),
        ("", 1, "first difference is in the result of the model (centred)"),
    ],
)
def test_check_names_the_first_op_that_differs(tmp_path, kind, code, verdict):
    (tmp_path / "model.py").write_text(_WRONG_SIGNATURE.format(kind))
    pins = ("--shard", "first.weight=2,1", "--shard", "second.weight=1,2", "--device", "numpy")
    assert verdict in shardwright("check", f"{tmp_path}/model.py:make", "-n", 2, *pins, expect=code).stdout

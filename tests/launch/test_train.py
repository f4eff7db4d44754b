"""`shardwright train` on one rank, in this process."""

import errno
import fcntl
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import language
from support.language import write_records
from support.training import SMALL, metrics, saved_steps, sparing

import shardwright as sw
from shardwright.frontends.presets import PRESETS, gpt
from shardwright.launch.cli.app import app
from shardwright.launch.train import output
from shardwright.launch.train.data import shuffling
from shardwright.launch.train.schedule import RateSchedule
from shardwright.runtime.job.world import world

FACTORY = """
import numpy as np
import shardwright as sw

class Model(sw.nn.Module):
    def __init__(self):
        self.layer = sw.nn.Linear(4, 2)

    def forward(self, x):
        return sw.ops.square(self.layer(x)).mean()

class Loader:
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __iter__(self):
        for _ in range(3):
            yield (self.generator.random((2, 4), np.float32) + np.random.rand(),)

def make():
    return Model(), Loader()
"""


@pytest.fixture(autouse=True)
def _own_folder_and_signals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, "tiny", gpt(1, 8, 2, vocabulary=256, length=16, dropout=0.3))
    monkeypatch.setattr(type(world()), "listen_for_stop", lambda self: None)


def train(*words, model="tiny", usual=SMALL):
    assert not app(["train", *map(str, (model, *usual, *words))], standalone_mode=False)


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    theirs = transformers.get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 4, 10).lr_lambdas[0]
    assert list(map(RateSchedule(2, 4, 10, "cosine"), range(10))) == pytest.approx(
        [0.5, 1, 1.5, 2, *(2 * theirs(step) for step in range(4, 10))]
    )
    assert list(map(RateSchedule(2, 2, 10), (0, 1, 9))) == [1, 2, 2]


def test_masked_losses_and_the_schedule_are_pytorchs(tmp_path, capsys):
    model, tokenizer = language.save_llama(tmp_path / "model"), language.tokenizer()
    pairs = [("The value", " is"), ("An", " expression is used in a list"), ("a b c", " d e")]
    held_out = [*pairs, ("The", " statement"), ("x", " y")]
    for name, own in (("train", pairs), ("eval", held_out)):
        write_records(tmp_path / f"{name}.jsonl", [{"prompt": a, "completion": b} for a, b in own])

    def loss_on(own):
        total, count = 0, 0
        for prompt, completion in own:
            given, wanted = (
                tokenizer(prompt).input_ids,
                tokenizer(f"{completion}</s>", add_special_tokens=False).input_ids,
            )
            logits = model(torch.tensor([given + wanted])).logits[0, len(given) - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(wanted), reduction="sum")
            count += len(wanted)
        return total / count

    data = ("--data", "train.jsonl", "--eval-data", "eval.jsonl", "--eval-every", 2, "--batch-size", 3, "--seq-len", 24)
    rates = ("--lr", 0.01, "--warmup-steps", 2, "--lr-schedule", "cosine", "--steps", 5)
    train(*data, *rates, "--output", "run", model="model")
    optimizer, found = torch.optim.AdamW(sparing(model)), metrics(tmp_path / "run")
    for line, share in zip(found, [0.5, 1, 1, 0.75, 0.25], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * share
        (loss := loss_on(pairs)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)
        optimizer.step()
        optimizer.zero_grad()
        expected = {"loss": loss.item(), "grad_norm": norm.item(), "lr": 0.01 * share}
        expected |= {"eval_loss": loss_on(held_out).item()} if line["step"] in (2, 4, 5) else {}
        assert line == pytest.approx(
            expected | {"step": line["step"], "epoch": line["step"], "tokens": line["tokens"]}, rel=1e-4
        )
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(x["loss"], x.get("eval_loss")) for x in printed] == [(x["loss"], x.get("eval_loss")) for x in found]
    language.save_llama(tmp_path / "model", rope_theta=5.0)
    with pytest.raises(sw.ShardwrightError, match=r"the model's rope_parameters\.rope_theta was 10000\.0 and is 5\.0"):
        train(*data, *rates, "--output", "run", "--resume", model="model")


def _keep_only(*names):
    def damage(folder):
        for file in folder.glob("tokenizer*"):
            file.unlink()
        for name, content in zip(names[::2], names[1::2], strict=True):
            (folder / name).write_text(content)

    return damage


ADDED = (
    '{"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {"5": {"content": "<a>"}, "6": {"content": "<b>"}}}'
)


@pytest.mark.parametrize(
    "damage",
    [
        _keep_only(),
        _keep_only("tokenizer.json", ""),
        _keep_only("tokenizer.json", "{}"),
        _keep_only("tokenizer_config.json", ADDED),
        _keep_only(
            "tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}', "vocab.json", "{}", "merges.txt", ""
        ),
        *(
            _keep_only("tokenizer_config.json", f'{{"tokenizer_class": "{x}Tokenizer"}}')
            for x in ("Llama", "T5", "Bert")
        ),
    ],
)
def test_trained_weights_without_their_tokenizer_are_refused(tmp_path, damage):
    language.save_llama(tmp_path / "model")
    damage(tmp_path / "model")
    for model, words in (("model", ()), ("model/config.json", ("--weights", "model"))):
        with pytest.raises(sw.ShardwrightError, match="--tokenizer"):
            train(*words, model=model)


@pytest.mark.slow
def test_a_run_keeps_its_tokenizer_and_exports_it(tmp_path):
    language.save_llama(tmp_path / "model")
    templates = {"default": language.TEMPLATE, "tool_use": "{{ tools }}"}
    language.tokenizer(templates).save_pretrained(tmp_path / "other")
    words = ("--output", "run", "--resume", "--steps", 1)
    train(*words, "--tokenizer", "other", model="model")
    os.rename("other", "moved")
    train(*words, "--tokenizer", "moved", model="model")
    with pytest.raises(sw.ShardwrightError, match="the chat template was"):
        train(*words, model="model")
    with pytest.raises(sw.ShardwrightError, match=r"the tokenizer was 400 tokens .* and is bytes"):
        train(*words, "--tokenizer", "bytes", model="model")
    stored = json.loads((tmp_path / "moved" / "tokenizer.json").read_text())
    (tmp_path / "moved" / "tokenizer.json").write_text(json.dumps(stored | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(sw.ShardwrightError, match="the tokenizer was 400 tokens"):
        train(*words, "--tokenizer", "moved", model="model")
    app(["export", "run", "--to", "hf", "-o", "exported"], standalone_mode=False)
    assert transformers.AutoTokenizer.from_pretrained("exported").chat_template == templates


def test_a_flag_that_a_refusal_asks_for_can_be_added_to_a_run_and_not_changed(tmp_path):
    write_records(tmp_path / "data.jsonl", [{"prompt": "a", "completion": "b", "title": "a"}])
    words = ("--data", "data.jsonl", "--output", "run", "--resume", "--steps")
    train(*words, 1)
    with pytest.warns(UserWarning, match="--ignore-field was not given"):
        train(*words, 2, "--overlong", "drop", "--ignore-field", "title")
    for more in (("--overlong", "cut"), ("--overlong", "drop", "--text-field", "title")):
        with pytest.raises(sw.ShardwrightError, match=f"another run: {more[-2]} was"):
            train(*words, 3, *more)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_folder_that_cannot_be_locked_is_used_with_a_warning(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(sw.ShardwrightWarning, match="cannot be locked"):
        output.Output(tmp_path / "run", 1, False).close()


def test_a_run_that_the_first_release_stored_goes_on_as_it_would_have(tmp_path, monkeypatch):
    """That release stored it after step 3, and gave these losses when it was not stopped."""
    expected = [4.86597, 4.795736, 4.546717, 4.31964, 4.130007, 3.583125, 3.183323, 3.04913, 2.537734]
    shutil.copytree(Path(__file__).with_name("run_version_1"), "run")
    monkeypatch.setitem(PRESETS, "smallest", gpt(1, 4, 1, vocabulary=128, length=12, dropout=0.3))
    write_records(tmp_path / "p.jsonl", [{"prompt": f"{x} squared ", "completion": f"{x * x}"} for x in range(30)])
    words = ("--data", "p.jsonl", "--seq-len", 12, "--lr", 0.05, "--steps", 9, "--output", "run", "--resume")
    with pytest.raises(sw.ShardwrightError, match="--overlong cut"):
        train(*words, model="smallest")
    with pytest.warns(UserWarning, match="they are cut"):
        train(*words, "--overlong", "cut", model="smallest")
    assert [line["loss"] for line in metrics(tmp_path / "run")] == pytest.approx(expected, rel=1e-5)


def test_a_factorys_iterable_resumes_at_its_place(tmp_path):
    (tmp_path / "model.py").write_text(FACTORY)
    for folder, steps in (("unbroken", 9), ("run", 4), ("run", 9)):
        train("--output", folder, "--steps", steps, "--resume", model="model.py:make", usual=SMALL[4:])
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["truncated", "altered"])
def test_a_damaged_shard_is_named_and_the_checkpoint_before_is_taken(tmp_path, capsys, damage):
    words, run = ("--output", "run", "--steps", 7, "--save-every", 2, "--eval-split", 0.0001), tmp_path / "run"
    train(*words)
    expected, shard = metrics(run), next((run / "step-00000007").glob("*.safetensors"))
    assert saved_steps(run) == [6, 7]
    content = shard.read_bytes()
    shard.write_bytes(content[:-9] if damage == "truncated" else content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    with pytest.warns(UserWarning, match=f"step-00000007.*{shard.name}"):
        train(*words, "--resume")
    assert "Resuming run after step 6" in capsys.readouterr().err and metrics(run) == expected
    train(*words, "--resume")
    shown = capsys.readouterr()
    assert "The run is finished" in shown.err and not shown.out and metrics(run) == expected


@pytest.mark.slow
def test_another_run_is_never_overwritten(tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    train("--output", "run", "--steps", 2)
    before = contents()
    (tmp_path / "other.txt").write_text("other text " * 9)
    monkeypatch.setitem(PRESETS, "wide", gpt(1, 16, 2, vocabulary=256, length=16))
    for words, model, message in [
        ((), "tiny", "already holds a run. Pass --resume"),
        (("--resume", "--seq-len", 6), "wide", "MODEL was tiny and is wide; --seq-len was 8 and is 6"),
        (("--resume", "--seed", 1), "tiny", "--seed was 0 and is 1"),
        (("--resume", "--data", "other.txt"), "tiny", "trained on pydoc_data, and the data is now other.txt"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=message):
            train("--output", "run", *words, model=model)
    monkeypatch.setattr(output, "_PATIENCE", 0.1)
    with (tmp_path / "run" / ".lock").open() as held, pytest.raises(sw.ShardwrightError, match="a running job"):
        fcntl.flock(held, fcntl.LOCK_EX)
        train("--output", "run", "--resume")
    assert contents() == before
    with pytest.warns(UserWarning, match="--lr was 0.0003 and is 0.1; --batch-size was 4 and is 3"):
        train("--output", "run", "--resume", "--steps", 3, "--lr", 0.1, "--batch-size", 3, "--clip-norm", "inf")
    assert saved_steps(tmp_path / "run") == [2, 3]


def test_a_bad_line_deep_in_a_file_costs_no_step(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "WINDOW", 8)
    monkeypatch.setattr(shuffling, "BEGINNING", 16)
    file = write_records(tmp_path / "data.jsonl", [{"text": "abcdefg"}] * 60 + [{"txet": "a"}])
    with pytest.raises(sw.ShardwrightError, match=r"(?s)line 61: .*Step \d+ is saved"):
        train("--output", "run", "--data", file)
    taken = len(metrics(tmp_path / "run"))
    assert saved_steps(tmp_path / "run") == [taken]
    file.write_text(file.read_text().replace("txet", "text"))
    with pytest.warns(UserWarning, match="has changed since the checkpoint"):
        train("--output", "run", "--data", file, "--resume", "--steps", taken + 1)
    assert metrics(tmp_path / "run")[-1]["epoch"] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--resume",), "--resume needs --output"),
        (("--max-restarts", 1), "--max-restarts needs --output"),
        (("--eval-every", 5), "--eval-every needs --eval-data or --eval-split"),
        (("--eval-split", 5), "between 0 and 1"),
        (("--eval-split", 0.1, "--eval-data", "a.txt"), "Leave one out"),
        (("--eval-data", "missing.txt"), "cannot read the data file missing.txt"),
        (("--token-dtype", "uint8"), "is for a .bin file"),
        (("--overlong", "cut"), "no file holds any"),
        (("--data-format", "text"), "--data-format needs --data"),
        (("--prompt-field", "a"), "--prompt-field needs --completion-field"),
        (("--text-field", "a", "--messages-field", "b"), "different kinds of record"),
        (("--tokenizer", "."), "which holds none"),
        (("--steps", 2, "--epochs", 1), "Leave one out"),
        (("--final-lr", 0), "--lr-schedule linear or cosine"),
        (("--lr-schedule", "linear", "--final-lr", 0.1), "above the learning rate"),
        (("--betas", "0.9"), "two numbers under 1"),
        (("--betas", "0.9;0.95"), "--betas is '0.9;0.95'"),
        (("--data", "a.jsonl", "--data-weights", "1,2"), "for each of the 1 --data"),
        (("--lora-alpha", 8), "--lora-alpha needs --lora"),
        (("--base-dtype", "int8"), "Pass --lora too"),
        (("--lora", 4), "LoRA needs a Hugging Face model"),
        (("--dpo-beta", 0.1), "these have none"),
        (("--sample-prompt", "a"), "needs a Hugging Face model"),
        (("--output", "run", "--log-to", "tensorbord"), "Did you mean 'tensorboard'"),
        (("--output", os.devnull + "/run"), "cannot write to the folder"),
    ],
)
def test_flags_that_cannot_work_are_refused(words, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        train(*words)

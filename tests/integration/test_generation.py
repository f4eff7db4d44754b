"""Generation on real ranks, from a script and by the command."""

import pytest
import torch
import transformers
from support.generating import DECODERS
from support.jobs import on_ranks, shardwright, slow
from support.language import save_llama

from shardwright.launch.train.data.files import documentation

EVERY_WAY = "greedy,sampled,beams,by_hand,edits,long,embedded,read_by_one_rank,seeds,steps"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("ranks", "plan", "ways"),
    [
        slow(2, "tensor", "edits,read_by_one_rank,steps"),
        *(slow(ranks, "tensor", EVERY_WAY) for ranks in (2, 3, 4)),
        slow(2, "pipeline", EVERY_WAY),
        slow(3, "search", EVERY_WAY),
    ],
)
def test_a_split_cache_gives_what_transformers_gives(ranks, plan, ways):
    on_ranks(ranks, "generating", plan, "cpu", ways, "llama")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_other_decoders_split(ranks):
    on_ranks(ranks, "generating", "tensor", "cpu", "greedy,beams", *DECODERS, timeout=580)


def continuation(model, tokenizer, text, tokens, chat):
    message = [{"role": "user", "content": text}]
    batch = (
        tokenizer.apply_chat_template(message, add_generation_prompt=True, return_tensors="pt")
        if chat
        else tokenizer(text, return_tensors="pt")
    )
    stops = [model.generation_config.eos_token_id, tokenizer.eos_token_id]
    made = model.generate(**batch, max_new_tokens=tokens, do_sample=False, eos_token_id=stops)
    return tokenizer.decode(made[0, batch["input_ids"].shape[1] :], skip_special_tokens=True) + "\n"


def loaded(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.slow
def test_the_command_continues_with_a_run(tmp_path):
    save_llama(tmp_path / "model")
    (tmp_path / "text.txt").write_text(documentation()[:3000], "utf-8")
    words = ("--data", tmp_path / "text.txt", "--steps", 3, "--seq-len", 16, "--lr", 0.1, "--output", tmp_path / "run")
    shardwright("train", tmp_path / "model", "-n", 2, *words)
    shardwright("export", tmp_path / "run", "--to", "hf", "-o", tmp_path / "trained")
    done = shardwright("generate", tmp_path / "run", "--prompt", "A rank", "-n", 3, "--max-new-tokens", 9, "--no-chat")
    before, after = (continuation(*loaded(tmp_path / x), "A rank", 9, chat=False) for x in ("model", "trained"))
    assert done.stdout == after != before


@pytest.mark.slow
def test_the_command_continues_with_a_run_of_the_default_model(tmp_path):
    (tmp_path / "text.txt").write_text("abcdefg " * 2000)
    shardwright("train", "--data", tmp_path / "text.txt", "--steps", 60, "--seq-len", 16, "--output", tmp_path / "run")
    for flags in (("-n", 2), ("--top-k", 1), ("--top-p", 0.01, "--temperature", 2)):
        done = shardwright("generate", tmp_path / "run", "--prompt", "abc", "--max-new-tokens", 20, *flags)
        assert done.stdout == "defg abcdefg abcdefg\n"


@pytest.mark.slow
@pytest.mark.download
def test_the_command_chats_with_a_model_that_is_larger_than_a_rank():
    question = "Why is the sky blue?"
    done = shardwright("generate", SMOL, "--prompt", question, "-n", 2, "--memory-limit", "320MiB", timeout=500)
    assert done.stdout == continuation(*loaded(SMOL), question, 64, chat=True)

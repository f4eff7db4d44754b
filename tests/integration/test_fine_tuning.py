"""Fine-tuning on several ranks: a real chat model against plain loops, records that the ranks tokenize, and DPO."""

import json

import peft
import pyarrow.parquet
import pytest
import torch
import transformers
from support import language
from support.data import corpus, records_of
from support.jobs import on_ranks, shardwright
from support.language import write_records
from support.training import metrics, saved_steps, sparing

from shardwright.launch.train.data.tokenizers import from_hugging_face

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, ROWS, LENGTH, RATE = 10, 4, 128, 5e-5  # all but the first are the command's defaults


def chat(number):
    turns = [
        (f"What is {number} plus {number + 3}?", f"By my abacus, that is {2 * number + 3}."),
        ("And twice that?", f"By my abacus, that is {4 * number + 6}."),
        ("Thank you!", "You are welcome."),
    ]
    messages = [{"role": "system", "content": "You do sums."}] * (number % 3 == 0)
    for question, answer in turns[: 2 + number % 2]:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def labelled(tokenizer, messages):
    def ids(count, **options):
        return tokenizer.apply_chat_template(messages[:count], **options)["input_ids"]

    whole = ids(len(messages))
    labels = [-100] * len(whole)
    for turn in (number for number, message in enumerate(messages) if message["role"] == "assistant"):
        start, end = len(ids(turn, add_generation_prompt=True)), len(ids(turn + 1))
        labels[start:end] = whole[start:end]
    return tuple(whole), labels


def trained_alike(folder, file, chats, length, rate, *flags):
    """By the command, and by a plain loop that takes a chat at a time. Gives the latter's model."""
    words = ("--data", file, "--steps", STEPS, "--output", folder, "--device", "cpu", "--json", *flags)
    done = shardwright("train", MODEL, "-n", 2, *words, timeout=1200)
    assert "NumPy" not in done.stderr
    found = [json.loads(line)["loss"] for line in done.stdout.splitlines()]

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    if "--lora" in flags:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer, expected = torch.optim.AdamW(sparing(model), rate), []
    by_ids = dict(labelled(tokenizer, messages) for messages in chats)
    order = corpus(file, ROWS, length, tokenizer=from_hugging_face(tokenizer), packs=True)  # it gives only the order
    for _ in range(STEPS):
        own = [ids for ids, _ in records_of(next(order))]
        logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in own]).double()
        labels = torch.tensor([label for ids in own for label in by_ids[ids][1:]])
        (loss := torch.nn.functional.cross_entropy(logits, labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    gap = max(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True))
    print(f"the loss goes from {found[0]:.4f} to {found[-1]:.4f}, and the largest gap is {gap:.1e}")
    assert gap < 1e-3
    return model.eval()


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.timeout(1800)
def test_a_chat_model_learns_as_in_transformers_and_its_export_generates(tmp_path):
    chats = [chat(number) for number in range(STEPS * ROWS)]
    file = write_records(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    model = trained_alike(tmp_path / "run", file, chats, LENGTH, RATE)
    shardwright("export", tmp_path / "run", "--to", "hf", "-o", tmp_path / "exported", "--dtype", "float32")
    own = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    prompt = own.apply_chat_template(chat(41)[:1], add_generation_prompt=True, return_tensors="pt")
    replies = [
        own.decode(x.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :])
        for x in (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported"), model)
    ]
    assert own.chat_template == transformers.AutoTokenizer.from_pretrained(MODEL).chat_template
    assert replies[0] == replies[1] and replies[0].startswith("By my abacus") and replies[0].endswith("<|im_end|>")


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.timeout(1800)
def test_lora_on_packed_chats_from_parquet_learns_as_with_peft(tmp_path):
    chats = [chat(number) for number in range(2 * STEPS * ROWS)]
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), file := tmp_path / "chats.parquet")
    model = trained_alike(tmp_path / "run", file, chats, 192, 2e-4, "--lora", 8, "--seq-len", 192)
    assert sum(x.stat().st_size for x in (tmp_path / "run").rglob("*.safetensors")) < 40 << 20
    shardwright("export", tmp_path / "run", "--to", "adapter", "-o", tmp_path / "adapter")
    ours = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    ids = torch.tensor([labelled(transformers.AutoTokenizer.from_pretrained(MODEL), chat(99))[0]])
    torch.testing.assert_close(ours(ids).logits, model(ids).logits, atol=5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "plans"), [(2, "some"), (2, "all"), (3, "all")])
def test_a_loss_in_chunks_under_any_plan(ranks, plans):
    on_ranks(ranks, "heads", "numpy" if plans == "some" else "cpu", plans)


@pytest.mark.slow
def test_ranks_divide_the_tokenizing_and_a_broken_row_costs_no_step(tmp_path):
    lines = "".join(f"{n}+,{n % 7}\n" for n in range(2500))
    (tmp_path / "data.csv").write_text(f"prompt,completion\n{lines}")
    words = ("train", "--data", "data.csv", "--seq-len", 15, "--batch-size", 128, "--epochs", 1, "--device", "numpy")
    for ranks in (1, 3):
        shardwright(*words, "--plan", "data", "-n", ranks, "--output", ranks, "--eval-split", 0.01, cwd=tmp_path)
    assert metrics(tmp_path / "3") == [pytest.approx(line, rel=1e-4) for line in metrics(tmp_path / "1")]
    assert sum(line["tokens"] for line in metrics(tmp_path / "3")) == 2 * 2475
    (tmp_path / "data.csv").write_text(f"prompt,completion\n{lines}{lines * 6}1,2,3\n")
    said = shardwright(*words, "--plan", "data", "-n", 2, "--output", "broken", cwd=tmp_path, expect=2).stderr
    assert "data.csv, line 17502: it has 3 cells" in said
    assert saved_steps(tmp_path / "broken") == [len(metrics(tmp_path / "broken"))]


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["fsdp", "tensor", "pipeline"])
def test_dpo_over_a_quantised_base_gives_one_ranks_losses_and_samples(tmp_path, plan):
    language.save_llama(tmp_path / "model", num_hidden_layers=2, hidden_size=64, intermediate_size=64)
    write_records(tmp_path / "data.jsonl", [{"prompt": f"{n}", "chosen": " is", "rejected": " not"} for n in range(40)])
    words = ("train", "model", "--data", "data.jsonl", "--seq-len", 16, "--steps", 3, "--lr", 0.01, "--eval-split", 0.1)
    words += ("--lora", 2, "--lora-dropout", 0.5, "--base-dtype", "int4", "--sample-prompt", "1", "--sample-tokens", 4)
    shardwright(*words, "--output", "one", cwd=tmp_path)
    shardwright(*words, "--output", "two", "-n", 2, "--plan", plan, cwd=tmp_path)
    assert metrics(tmp_path / "two") == [pytest.approx(line, rel=1e-3) for line in metrics(tmp_path / "one")]
    assert len({(tmp_path / x / "samples.jsonl").read_text() for x in ("one", "two")}) == 1


@pytest.mark.slow
def test_a_run_that_does_not_fit_is_told_what_would(tmp_path):
    said = shardwright(
        "train", "-n", 2, "--batch-size", 2, "--seq-len", 1024, "--memory-limit", "10MiB", expect=2
    ).stderr
    assert "the fullest rank has weights" in said and "\n  --seq-len " in said

"""Generation on one rank against transformers, and the command's flags."""

import copy

import pytest
import torch
import transformers
from support import generating
from support.generating import CACHE, DECODERS, assert_like_transformers, by_hand, decoder, generated, greedy, prompts
from support.jobs import slow
from support.language import save_llama, tokenizer

import shardwright as sw
from shardwright.api.generation import decoding as decoding_module
from shardwright.api.generation.decoding import Decoding
from shardwright.api.generation.intercepting import decoding
from shardwright.launch.cli.app import app
from shardwright.planner.make import collector_paused
from shardwright.program.instructions import accesses_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_every_way_of_generating():
    names = ("greedy", "sampled", "beams", "by_hand", "edits", "embedded")
    assert_like_transformers(decoder(), [getattr(generating, name) for name in names], device="cpu")


@pytest.mark.parametrize("name", [x if x == "mistral" else slow(x) for x in DECODERS])
def test_other_decoders(name):
    ways = [greedy, generating.beams] + [by_hand] * (name != "opt")  # without positions, OPT is refused
    assert_like_transformers(decoder(name), ways, device="cpu")


@pytest.mark.parametrize("name", [slow("llama"), slow("mistral")])
def test_generation_within_a_larger_scheme(name):
    ways = [generating.while_training, generating.looked_up, generating.in_two_turns]
    assert_like_transformers(decoder(name), ways, device="cpu")


@pytest.mark.parametrize("spare", [slow(0), 4096])
def test_a_cache_grows(monkeypatch, spare):
    monkeypatch.setattr(decoding_module, "_SPARE_SLOTS", spare)
    served = assert_like_transformers(decoder(), [generating.long], device="cpu")
    assert (served._split.capacity, served._split.slots) == (512, spare or 1024)


@pytest.mark.slow
def test_without_compiled_kernels():
    assert_like_transformers(decoder(), [greedy, by_hand], device="numpy")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02), (torch.float64, 1e-5)])
def test_other_types(device, dtype, tolerance):
    """The tokens are given, since rounding may change which is likeliest."""
    model, ids = decoder(hidden_size=192, intermediate_size=128), prompts(9, 9)["input_ids"]
    for weight in (x for x in model.parameters() if x.ndim > 1):
        weight.data /= 3

    @torch.no_grad()
    def forced(own):
        cache = own(ids[:, :6], use_cache=True)[CACHE]
        return [own(x[:, None], **{CACHE: cache}).logits for x in ids.T[6:]], generating.contents(cache)

    assert_like_transformers(model.to(dtype), [forced], tolerance, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 2.0}, {"rope_type": "longrope"}])
def test_rotary_embeddings_that_depend_on_the_length(rope):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 20}
    is_long = rope["rope_type"] == "longrope"
    rope = rope | {"rope_theta": 100.0} | (factors if is_long else {})
    model = decoder(rope_parameters=rope, max_position_embeddings=80 if is_long else 20)
    ways = [lambda own, n=n: generated(own, prompts(n), 4) for n in (18, 35, 5)]
    assert_like_transformers(model, ways, device="cpu")


@pytest.mark.slow
def test_a_prompt_may_end_just_before_the_last_position():
    @torch.no_grad()
    def way(model):
        return model(prompts(19)["input_ids"], use_cache=True).logits, generated(model, prompts(17), 3)

    assert_like_transformers(decoder("gpt2", n_positions=20), [way], device="cpu")


@pytest.mark.slow
def test_an_adapter_can_be_switched_off_and_on():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(decoder(), lora).eval()

    def both(own):
        with own.disable_adapter():
            without = generated(own, prompts(5))
        return without, generated(own, prompts(5))

    expected = both(copy.deepcopy(model))
    with decoding(model.get_base_model(), {"device": "cpu"}) as served:
        torch.testing.assert_close([both(model), both(model)], [expected, expected], atol=2e-4, rtol=2e-4)
    assert served.plan is not None and not torch.allclose(expected[0][1][0], expected[1][1][0])


def test_new_prompts_need_no_new_trace_and_a_token_copies_no_cache():
    model, runs = decoder(), []
    with decoding(model, {"device": "cpu"}) as served:
        generated(model, prompts(3, 2))
        generated(model, prompts(3, 2))
        split = served._split
        live = split.step._model
        live.run = lambda *arguments: runs.append(arguments)
        for length in (2, 16, 17, 50):
            generated(model, prompts(length, 2))
    assert served._split is split and len(live.recordings) == 2 and not runs
    buffers = {x.buffer for instruction in split.step._executor.program.instructions for x in accesses_of(instruction)}
    assert max(x.count for x in buffers if not x.name) < split.rows * split.capacity * 8


def test_a_finished_sequence_is_dropped_at_once_and_so_never_fetched():
    with decoding(model := decoder(), {"device": "cpu"}) as served:
        generated(model, prompts(3))
        with collector_paused():
            generated(model, prompts(3))
            assert served._holding() is None


def test_weights_are_the_current_ones_and_bad_ones_leave_no_trace():
    model = decoder()
    with decoding(model, {"device": "cpu"}), torch.no_grad():
        norm = model.model.layers[0].input_layernorm.weight
        first = generated(model, prompts(5))
        norm.fill_(torch.nan)
        assert generated(model, prompts(30))[1][0].isnan().all()
        norm.fill_(1)
        torch.testing.assert_close(generated(model, prompts(5)), first)


def test_calls_that_are_left_to_pytorch():
    model, ids = decoder(), prompts(5)["input_ids"]
    served, static = Decoding(model, {}), transformers.StaticCache(model.config, 16)
    assert served.begins((ids,), {"use_cache": True}) and served.begins((ids,), {CACHE: transformers.DynamicCache()})
    others = [{"labels": ids}, {"output_attentions": True}, {CACHE: static}, {"attention_mask": ids[:, 1:]}]
    for kwargs in ({}, {"use_cache": False}, *({"use_cache": True} | x for x in others)):
        assert not served.begins((ids,), kwargs) and not served.continues((ids,), kwargs)
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1))
    for module in (t5, torch.nn.Embedding(50, 2), decoder("mamba")):
        assert not Decoding(module, {}).begins((ids,), {"use_cache": True})


@torch.no_grad()
def test_pytorch_goes_on_with_a_held_cache_and_an_error_leaves_it_alone():
    model, ids = decoder(), prompts(6)["input_ids"]
    expected, cache = model(ids).logits, transformers.DynamicCache()
    with decoding(model, {"device": "cpu"}) as served:
        with pytest.raises(sw.ShardwrightError, match="out of range"):
            model(ids + 50, **{CACHE: cache})
        assert not cache.layers
        model(ids[:, :3], **{CACHE: cache})
        with pytest.raises(sw.ShardwrightError, match="Pass the cache that this model made for these rows"):
            model(ids.T, **{CACHE: cache})
        found = [
            model(ids[:, 3:4], **{CACHE: cache}).logits,
            model(ids[:, 4:5], **{CACHE: cache}, labels=ids[:, :1]).logits,
        ]
        assert served.continues((ids[:, 5:],), {CACHE: cache})
        found.append(model(ids[:, 5:], **{CACHE: cache}).logits)
    torch.testing.assert_close(torch.cat(found, 1), expected[:, 3:], atol=2e-4, rtol=2e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("llama")
    save_llama(made, max_position_embeddings=64, eos_token_id=1)
    return made


def run_command(*words):
    words = ["generate", *map(str, words)]
    app(words, standalone_mode=False, obj=words)


def test_the_command_is_greedy_and_chats_unless_it_is_asked_otherwise(folder, capsys):
    model, own = transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer()
    sampling = {"do_sample": True, "temperature": 5.0, "top_k": 0}
    for flags, ids, settings in [
        ((), own("<user>A rank</s><assistant>", add_special_tokens=False), {}),
        (("--no-chat", "--temperature", 5, "--seed", 3), own("A rank"), sampling),
    ]:
        run_command(folder, "--prompt", "A rank", "--max-new-tokens", 6, "--device", "cpu", *flags)
        torch.manual_seed(3)
        made = model.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=6, **settings)
        assert capsys.readouterr().out == own.decode(made[0, len(ids["input_ids"]) :], skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("{}", "--prompt", ""), "--prompt is empty"),
        (("{}", "--prompt", "\udcff"), "not text"),
        (("{}", "--prompt", "a", "--temperature", "nan"), "--temperature is nan"),
        (("{}", "--prompt", "a", "--top-p", 0), "--top-p is 0"),
        (("{}", "--prompt", "a", "--dtype", "int8"), "dtype is 'int8'"),
        (("{}", "--prompt", "a", "--no-chat"), "64 positions. Shorten the prompt, or pass --max-new-tokens 62"),
        (("{}/config.json", "--prompt", "a"), "not a model with trained weights"),
        (("llama3-8b", "--prompt", "a"), "not a model with trained weights"),
        (("{}/nothing", "--prompt", "a"), "there is no folder"),
        (("{}/..", "--prompt", "a"), "neither a checkpoint nor a config.json"),
    ],
)
def test_the_command_names_mistakes(folder, words, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        run_command(*(str(word).format(folder) for word in words))

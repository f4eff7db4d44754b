"""Tiny decoders, and ways of generating with them. Each way gives tensors, to be compared with transformers' own."""

import copy
import inspect

import torch
import transformers

from shardwright.api.generation.intercepting import decoding
from shardwright.frontends.torch.live.links import existing_link
from support.architectures import _settings

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
"""The argument's name in the installed transformers."""
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48},
    "gpt2": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "gemma2": _WINDOWS,
    "gemma3_text": _WINDOWS,
    "gemma4_text": {
        **{"sliding_window": 6, "layer_types": _WINDOWS["layer_types"] * 2, "num_hidden_layers": 4},
        **{"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4},
    },
    "phi": {},
    "phi3": {},
    "gpt_neox": {},
    "opt": {},
    "bloom": {},
    "falcon": {},
    "gpt_bigcode": {},
    "mixtral": {},
    "qwen3_moe": {},
    "gpt_oss": _WINDOWS,
    "deepseek_v3": {
        **{"q_lora_rank": 8, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 4},
        **{"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    },
}


def decoder(name="llama", **changes):
    """Its weights are large enough for each token to depend on those before it, and it never stops early."""
    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[name]
    settings = _settings(kind, {"max_position_embeddings": 1024} | DECODERS.get(name, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(kind(**settings)).eval()
    model.generation_config.eos_token_id = None
    with torch.no_grad():
        for weight in (x for x in model.parameters() if x.ndim > 1):
            weight.normal_(0, 0.2)
    return model


def prompts(*lengths):
    """Padded on the left."""
    ids = torch.randint(2, 50, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(sum(lengths)))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def generated(model, batch, tokens=8, **settings):
    out = model.generate(**batch, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **settings)
    return out.sequences, out.logits


def contents(cache):
    return [(x.keys, x.values, x.get_seq_length()) for x in cache.layers if x.keys is not None]


def greedy(model):
    return [generated(model, prompts(*lengths)) for lengths in [(5, 3), (7, 19)]]


def sampled(model):
    torch.manual_seed(1)
    return generated(model, prompts(4), do_sample=True, top_k=10, num_return_sequences=2)


def beams(model):
    return generated(model, prompts(6), num_beams=2, num_return_sequences=2)


@torch.no_grad()
def by_hand(model):
    """With no mask and no positions, and with all of the prompt's logits."""
    out, found = model(prompts(18, 18)["input_ids"], use_cache=True), []
    for _ in range(3):
        found.append(out.logits)
        out = model(out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)
    return found, out.logits, contents(out.past_key_values)


@torch.no_grad()
def edits(model):
    """The cache is cropped, reordered, edited and copied, and two sequences take turns."""
    ids, found = prompts(9, 9)["input_ids"], []
    cache = transformers.DynamicCache()

    def go_on(own):
        found.append(model(input_ids=ids[:, -1:], **{CACHE: own}, use_cache=True, return_dict=False)[0])

    model(ids, **{CACHE: cache})
    cache.crop(-3)
    go_on(cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    go_on(cache)
    cache.batch_select_indices(torch.tensor([1]))
    cache.batch_repeat_interleave(2)
    go_on(cache)
    cache.layers[1].values[0].mul_(2)
    go_on(cache)
    twin = copy.deepcopy(cache)
    twin.crop(-2)
    for own in (twin, cache, twin):
        go_on(own)
    return found, contents(cache), contents(twin)


def long(model):
    """The prompt takes a long piece and short ones. The rows then outgrow their capacity."""
    return generated(model, prompts(150, 40))[0], generated(model, prompts(250, 251), 12)


@torch.no_grad()
def embedded(model):
    """From embeddings, and with each layer's results."""
    embeds = torch.randn(2, 20, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    out = model(inputs_embeds=embeds, use_cache=True, output_hidden_states=True, logits_to_keep=6)
    return out.logits, out.hidden_states, generated(model, {"inputs_embeds": embeds}, 3)


def looked_up(model):
    """Several tokens are guessed from the prompt, and the wrong ones cropped."""
    return model.generate(prompts(6)["input_ids"].repeat(1, 3), max_new_tokens=12, prompt_lookup_num_tokens=3)


def in_two_turns(model):
    first = model.generate(**prompts(5), max_new_tokens=4, return_dict_in_generate=True)
    ids = first.sequences.repeat(1, 2)
    return generated(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), CACHE: first[CACHE]})


@torch.inference_mode()
def while_training(model):
    """As trainers do, which leave checkpointing on."""
    model.gradient_checkpointing_enable()
    return generated(model.train(), prompts(5, 3), use_cache=True), model.is_gradient_checkpointing


def assert_like_transformers(model, ways, tolerance=2e-4, **options):
    own = copy.deepcopy(model)
    with decoding(model, options) as served:
        for way in ways:
            torch.testing.assert_close(way(model), way(own), atol=tolerance, rtol=tolerance)
            assert existing_link(model.get_input_embeddings().weight).is_open is False, "PyTorch has run the model"
    return served

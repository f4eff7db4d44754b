"""The native decoder, against Hugging Face's models, and its presets."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from support.jobs import slow
from support.models import loss_and_gradients

import shardwright as sw
from shardwright.api.request import Request, analyse
from shardwright.frontends.decoders import Decoder, DecoderShape, GroupedRouting, Latent
from shardwright.frontends.presets import PRESETS, gpt
from shardwright.graph.signature import Kind
from shardwright.launch.train.workload import load_workload

LLAMA = DecoderShape(vocabulary=37, length=12, layers=2, width=16, hidden=20, heads=4, key_value_heads=2)
_LLAMA_CONFIG = {
    "vocab_size": 37,
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}
_LLAMA_NAMES = {
    "model.embed_tokens": "tokens",
    "model.layers": "blocks",
    "model.norm": "norm",
    "lm_head": "head",
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    "self_attn": "attention",
    "mlp.gate.": "mlp.router.",
    "mlp": "feed_forward",
    "experts.gate_up": "up",
    "experts.": "",
    "o_proj": "out",
    "_proj": "",
}
_GPT_NAMES = {
    "transformer.wte": "tokens",
    "transformer.wpe.weight": "places",
    "transformer.h": "blocks",
    "transformer.ln_f": "norm",
    "ln_": "norm",
    "attn.c_attn": "attention.qkv",
    "attn.c_proj": "attention.out",
    "mlp.c_fc": "feed_forward.up",
    "mlp.c_proj": "feed_forward.down",
}
_DEEPSEEK = replace(
    LLAMA,
    **{"key_value_heads": None, "head_size": 10, "latent": Latent(6, 5, 4, 3), "eps": 1e-6, "hidden": 8},
    **{"experts": 8, "routing": GroupedRouting(4, 2, 2.5), "shared_hidden": 8, "dense_layers": 1, "dense_hidden": 20},
)
_DEEPSEEK_CONFIG = _LLAMA_CONFIG | {
    **{"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_interleave": False, "q_lora_rank": 6, "kv_lora_rank": 5},
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 3, "moe_intermediate_size": 8},
    **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
}
_DEEPSEEK_NAMES = {
    "_a_proj": "_down",
    "_with_mqa": "",
    "_a_layernorm": "_norm",
    "_b_proj": "_up",
    "shared_experts": "shared",
}
FAMILIES = {
    "gpt2": (
        gpt(2, 16, 4, vocabulary=37, length=12, dropout=0),
        {"vocab_size": 37, "n_positions": 12, "n_layer": 2, "n_embd": 16, "n_head": 4},
        _GPT_NAMES,
    ),
    "llama": (LLAMA, _LLAMA_CONFIG, _LLAMA_NAMES),
    "mistral": (replace(LLAMA, window=3), _LLAMA_CONFIG | {"sliding_window": 3}, _LLAMA_NAMES),
    "mixtral": (replace(LLAMA, experts=4), _LLAMA_CONFIG | {"num_local_experts": 4}, _LLAMA_NAMES),
    "qwen3_moe": (
        replace(LLAMA, experts=4, head_size=6, head_norms=True),
        _LLAMA_CONFIG
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 20,
            "norm_topk_prob": True,
            "head_dim": 6,
        },
        _LLAMA_NAMES,
    ),
    "deepseek_v3": (_DEEPSEEK, _DEEPSEEK_CONFIG, _DEEPSEEK_NAMES | _LLAMA_NAMES),
}


def _as_ours(name, tensor, renames):
    array = tensor.detach().numpy()
    array = array.T if ".c_" in name else array
    array = array.reshape(len(array), 2, -1, array.shape[-1]) if "gate_up" in name else array
    for theirs, ours in renames.items():
        name = name.replace(theirs, ours)
    return name, array


def _both(family):
    shape, config, renames = FAMILIES[family]
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **config)).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    state = dict(_as_ours(*item, renames) for item in theirs.named_parameters())
    ours = Decoder(shape)
    ours.load_state_dict({"head.weight": state["tokens.weight"]} | state)
    return ours, theirs


def _check_against(theirs, wanted, family, result, grads):
    wanted.backward()
    assert float(result) == pytest.approx(wanted.item(), rel=1e-5)
    for name, grad in (_as_ours(name, x.grad, FAMILIES[family][2]) for name, x in theirs.named_parameters()):
        np.testing.assert_allclose(grads[name], grad, rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_hugging_faces(family):
    ours, theirs = _both(family)
    ids, labels = np.random.default_rng(0).integers(0, 37, (2, 3, 10))
    labels[0, 4:] = -100
    wanted = theirs(input_ids=torch.tensor(ids), labels=torch.tensor(labels)).loss
    _check_against(theirs, wanted, family, *loss_and_gradients(ours, (ids, labels), device="numpy"))


@pytest.mark.parametrize("device", ["numpy", slow("cpu")])
@pytest.mark.parametrize("family", [*list(FAMILIES)[:4], *map(slow, list(FAMILIES)[4:])])
def test_packed_documents_give_what_each_gives_hugging_face_alone(family, device):
    ours, theirs = _both(family)
    ids, lengths = np.random.default_rng(0).integers(0, 37, (2, 10)), [3, 7, 2, 3, 5]
    positions = np.concatenate([np.arange(length) for length in lengths]).reshape(ids.shape)
    documents = torch.tensor(ids).reshape(1, -1).split(lengths, 1)
    wanted = sum(theirs(input_ids=x, labels=x).loss * (x.numel() - 1) for x in documents) / np.count_nonzero(positions)
    found = loss_and_gradients(ours, (ids, np.where(positions, ids, -100), positions), device=device)
    _check_against(theirs, wanted, family, *found)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gpt3-175b", 174_604_259_328),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
    ],
)
def test_presets_have_the_published_sizes(name, count):
    workload = load_workload(name, None, 2048, None, 0, runs=False)
    assert sum(parameter.size for parameter in workload.module.parameters()) == count
    ids = next(workload.batches)["input_ids"]
    assert (ids.shape, ids.strides) == ((2048, PRESETS[name].length), (0, 0))


@pytest.mark.parametrize("name", ["gpt3-175b", "llama3-405b", "mixtral-8x7b"])
def test_batch_sequence_and_heads_can_be_cut_throughout(name):
    shape = replace(PRESETS[name], layers=1)
    ids = np.broadcast_to(np.int64(0), (6, shape.length))
    graph = analyse(Decoder(shape), (ids, ids), Request(optimizer=sw.optim.AdamW()), with_weights=False).graph
    assert graph.timing((2,)).batch is not None
    (sequence,) = graph.factoring.dims(graph.model.inputs["input_ids"])[1]
    for shardable in (shardable for shardable in graph.ops if shardable.factors.sizes):
        assert shardable.factors.kinds[graph.factor_number(shardable.node, sequence)] is not Kind.WHOLE, shardable.name
    mixer = next(shardable for shardable in graph.ops if shardable.node.op.name == "attention")
    assert np.prod([mixer.factors.sizes[f] for f in mixer.splittable]) == 6 * shape.heads * shape.length


def test_a_preset_gives_bytes_to_train_on_without_torch():
    code = (
        "import sys; from shardwright.launch.train.workload import load_workload;"
        "ids = next(load_workload('llama3-8b', None, 2, 16, 0, runs=True).batches)['input_ids'];"
        "assert ids.shape == (2, 16) and 0 < ids.max() < 256 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_impossible_shapes_and_lengths_are_refused():
    with pytest.raises(sw.ShardwrightError, match="must divide the heads"):
        replace(LLAMA, key_value_heads=3)
    with pytest.raises(sw.ShardwrightError, match="2048 positions"):
        load_workload("gpt3-175b", None, 1, 4096, 0, runs=False)


def test_experts_run_in_micro_batches():
    ids = np.random.default_rng(0).integers(0, 37, (4, 6))
    model = Decoder(replace(LLAMA, layers=1, experts=4))
    (loss, grads), (cut_loss, cut_grads) = (
        loss_and_gradients(model, (ids, ids), device="numpy", micro_batches=count) for count in (1, 2)
    )
    assert float(cut_loss) == pytest.approx(float(loss), rel=1e-5)
    for name, grad in grads.items():
        np.testing.assert_allclose(cut_grads[name], grad, rtol=1e-3, atol=1e-6, err_msg=name)


def test_mixed_precision_stays_close():
    ids = np.random.default_rng(0).integers(0, 37, (2, 6))
    model = Decoder(replace(LLAMA, layers=1))
    (_, grads), (_, narrow) = (
        loss_and_gradients(model, (ids, ids), device="numpy", dtype=dtype) for dtype in ("float32", "bfloat16")
    )
    for name, grad in grads.items():
        assert np.linalg.norm(narrow[name] - grad) < 0.05 * np.linalg.norm(grad), name

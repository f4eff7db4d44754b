"""The models that `gpu.py` times. Each factory takes `toy`, which shrinks it until an emulator can run it."""

from collections.abc import Callable
from functools import partial

import torch
from breadth_models import Trained, from_transformers
from workloads import Classifier, Workload, gpt, gpt2_small

_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_TOY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 32}
_BLOCK = 1 << 20


def _llama(sizes: dict, rows: int, length: int, toy: bool, dtype: torch.dtype = torch.float32) -> Workload:
    """Its matrices repeat one block of random numbers, since drawing billions would take minutes."""
    from transformers.initialization import no_init_weights

    heads = {"num_attention_heads": 2 if toy else 32, "num_key_value_heads": 1 if toy else 8}
    settings = {"vocab_size": 128_256, "use_cache": False, **heads, **sizes, **(_TOY if toy else {})}
    with no_init_weights():
        network = from_transformers("llama", "ForCausalLM", dtype=dtype, **settings)
    network.tie_weights()
    block = 0.02 * torch.randn(_BLOCK)
    for part in (part for x in network.parameters() if x.ndim > 1 for part in x.data.view(-1).split(_BLOCK)):
        part.copy_(block[: len(part)])
    ids = torch.randint(settings["vocab_size"], (2, 8) if toy else (rows, length))
    return Trained(network, lambda model, ids: model(input_ids=ids, labels=ids).loss), (ids,)


def lora_8b(toy: bool) -> Workload:
    import peft

    model, batch = _llama(_LLAMA_8B, 2, 2048, toy, torch.bfloat16)
    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model.network)
    for adapter in (x for x in model.parameters() if x.requires_grad):
        adapter.data = adapter.data.float()
    return model, batch


def gpt2(toy: bool) -> Workload:
    return gpt(rows=2, layers=1, width=16, heads=2, length=8, vocab=32, dropout=0.0) if toy else gpt2_small()


def resnet50(toy: bool) -> Workload:
    small = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]} if toy else {}
    rows, side = (2, 16) if toy else (128, 224)
    network = from_transformers("resnet", "ForImageClassification", num_labels=1000, **small)
    return Classifier(network), (torch.randn(rows, 3, side, side), torch.randint(1000, (rows,)))


MODELS: dict[str, Callable[[bool], Workload]] = {
    "gpt2": gpt2,
    "llama_1b_2048": partial(_llama, _LLAMA_1B, 4, 2048),
    "llama_1b_8192": partial(_llama, _LLAMA_1B, 1, 8192),
    "resnet50": resnet50,
    "lora_8b": lora_8b,
}

"""Hugging Face models, unedited, on real ranks."""

import pytest
import torch
from support import torch_models
from support.jobs import on_ranks

MODELS = ["gpt2", "bert", "llama", "t5", "vit", "resnet", "whisper", "mixtral", "lora_llama"]


@pytest.mark.parametrize("name", ["t5", "vit", "resnet", "whisper", "lora_llama"])
def test_each_model_matches_pytorch_on_one_rank(name):
    """The first three are in test_one_answer.py, and Mixtral is in test_field_faults.py."""
    torch.manual_seed(0)
    torch_models.check_gradients(*getattr(torch_models, name)(), device="numpy")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("names", [MODELS[:5], MODELS[5:]], ids=["first", "rest"])
def test_every_model_matches_pytorch_on_every_rank_count(ranks, names):
    on_ranks(ranks, "hugging_face", "cpu", *names, timeout=550)

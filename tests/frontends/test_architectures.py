"""Architectures that nothing was written for have PyTorch's loss and gradients."""

import pytest
import torch
from support import architectures
from support.jobs import on_ranks
from support.torch_models import check_gradients

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_on_one_rank(name):
    torch.manual_seed(0)
    check_gradients(*architectures.build(name), device="numpy")


def test_under_searched_and_random_plans():
    on_ranks(2, "hugging_face", "numpy", "Swin", "GptOss", "Bloom", "Wav2Vec2", "UNet", "LSTM", timeout=550)

import os  # noqa: F401

import torch  # noqa: F401
from support.torch_models import llama

import shardwright as sw  # noqa: F401

model, batch = llama()
batches = [batch] * 3

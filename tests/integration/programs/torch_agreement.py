"""Small models match PyTorch under the searched plan, each baseline, and random plans."""

import numpy as np
import torch
from support import torch_models
from support.models import check_copies, random_plan
from support.torch_models import call, check_against_torch

import shardwright as sw

rng = np.random.default_rng(sw.world_size())
MODELS = {
    1: ["small_gpt", "small_mlp", "gpt2", "llama", "bert"],
    2: ["small_gpt", "bert"],
    3: ["gpt2", "llama"],
    4: ["small_mlp", "llama"],
}
for number, name in enumerate(MODELS[sw.world_size()]):
    torch.manual_seed(0)
    model, batch = getattr(torch_models, name)()
    if sw.world_size() > 1:
        baseline = ["data", "fsdp", "tensor"][(number + sw.world_size()) % 3]
        check_against_torch(model, batch, plan=baseline, micro_batches=1 + number % 2, device="numpy")
        plan = random_plan(model, batch, rng, optimizer=sw.optim.SGD())
        step = check_against_torch(model, batch, clip_norm=0.1, plan=plan, device="cpu" if number == 0 else "numpy")
        for _ in range(17):
            call(step, batch)
        check_copies(step)
    else:  # where all baselines are the searched plan
        check_against_torch(model, batch, clip_norm=0.1, micro_batches=1 + number % 2)
print("done")

"""The named models have PyTorch's loss and gradients, under the searched plan and a random one."""

import sys

import numpy as np
import torch
from support import architectures, torch_models
from support.models import random_plan
from support.torch_models import check_gradients

import shardwright as sw

device, *names = sys.argv[1:]
for name in names:
    torch.manual_seed(0)
    model, batch = getattr(torch_models, name)() if hasattr(torch_models, name) else architectures.build(name)
    check_gradients(model, batch, device=device)
    if sw.world_size() > 1:
        plan = random_plan(model, batch, np.random.default_rng(sw.world_size()), optimizer=sw.optim.SGD())
        check_gradients(model, batch, plan=plan, device="numpy")
    print(name, "matches", flush=True)
print("done")

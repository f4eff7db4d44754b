"""Time a workload's steps in Shardwright; prints one JSON line.

shardwright run -n 2 shardwright_peer.py gpt_bytes [STEPS]
"""

import sys
import time

import torch
from harness import report, time_steps
from workloads import ALL

import shardwright as sw

name, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 5
torch.manual_seed(0)
model, batch = ALL[name]()
sw.barrier()
began = time.perf_counter()
step = sw.parallelize(model, batch, optimizer=sw.optim.AdamW(lr=3e-4) if model.training else None)
del model
figures = time_steps(lambda: step(*batch), began, steps)
if sw.rank() == 0:
    report(name, "shardwright", figures | {"predicted_s": round(step.plan.step_time, 4)})

"""Time a workload's steps in Shardwright; prints one JSON line.

shardwright run -n 2 shardwright_peer.py gpt_bytes [STEPS] [--profile] [--bfloat16]
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from harness import report, time_steps
from workloads import ALL

import shardwright as sw


def furthest_ops(step: sw.Step, seconds: float) -> dict[str, float]:
    """On rank 0, the three that take longest beyond their prices, with that time as a share of the step."""
    beyond = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        step.profile(folder)
        events = json.loads((Path(folder) / "trace.json").read_text())["traceEvents"] if sw.rank() == 0 else []
    for event in (x for x in events if x["pid"] == 1 and x.get("cat", "").startswith("compute")):
        beyond[event["args"]["op"]] += (event["dur"] - event["args"]["predicted_us"]) / 1e6 / seconds
    return {op: round(share, 3) for op, share in beyond.most_common(3)}


parser = argparse.ArgumentParser()
parser.add_argument("workload", choices=ALL)
parser.add_argument("steps", type=int, nargs="?", default=5)
parser.add_argument("--profile", action="store_true")
parser.add_argument("--bfloat16", action="store_true")
given = parser.parse_args()
torch.manual_seed(0)
model, batch = ALL[given.workload]()
sw.barrier()
began = time.perf_counter()
optimizer = sw.optim.AdamW(lr=3e-4) if model.training else None
step = sw.parallelize(model, batch, optimizer=optimizer, dtype="bfloat16" if given.bfloat16 else None)
del model
figures = time_steps(lambda: step(*batch), began, given.steps)
furthest = {"furthest": furthest_ops(step, figures["step_s"])} if given.profile else {}
if sw.rank() == 0:
    report(given.workload, "shardwright", figures | {"predicted_s": round(step.plan.step_time, 4)} | furthest)

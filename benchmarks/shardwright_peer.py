"""Time one training step of a workload in Shardwright, or the search for its plan; prints one JSON line.

shardwright run -n 2 shardwright_peer.py gpt_bytes step
python shardwright_peer.py gpt_bytes search
"""

import gc
import json
import statistics
import sys
import time

import torch
from workloads import WORKLOADS

import shardwright as sw
from shardwright.launch.machine import local_cluster
from shardwright.launch.request import Request, analyse
from shardwright.planner.make import make_plan


def time_steps(name: str) -> dict:
    model, batch = WORKLOADS[name]()
    step = sw.parallelize(model, batch, optimizer=sw.optim.AdamW(lr=3e-4))
    del model
    gc.collect()
    times = []
    for _ in range(7):
        start = time.perf_counter()
        step(*batch)
        times.append(time.perf_counter() - start)
    return {"step_s": round(statistics.median(times[2:]), 4), "predicted_s": round(step.plan.step_time, 4)}


def time_search(name: str) -> dict:
    """From the imported graph to the finished plan for two ranks, with the three baselines simulated."""
    request, cluster = Request(optimizer=sw.optim.AdamW(lr=3e-4)), local_cluster(2, 2)
    analysed = analyse(*WORKLOADS[name](), request, with_weights=False)
    start = time.perf_counter()
    make_plan(analysed.search(request, cluster), None)
    return {"search_s": round(time.perf_counter() - start, 2)}


if __name__ == "__main__":
    workload, what = sys.argv[1:]
    torch.manual_seed(0)
    figures = {"step": time_steps, "search": time_search}[what](workload)
    if sw.rank() == 0:
        print(json.dumps({"workload": workload, "peer": "shardwright", **figures}))

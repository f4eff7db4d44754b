"""A data-parallel step on two hosts, whose link is limited so that the gradients' traffic takes as long as compute.

    sudo python benchmarks/two_hosts.py

The hosts are network namespaces with a rank each, which is why it needs root. Compute is the step's time with both
ranks on one host, and traffic is that of an all-reduce of the gradients' size, alone on the limited link.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from harness import conclude, confine, table, time_steps
from torch_peer import parallelize, training_step
from workloads import gpt

import shardwright as sw

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import hosts, jobs

_STEPS, _ONE_THREAD = 7, {"OMP_NUM_THREADS": "1"}


def workload() -> tuple:
    torch.manual_seed(0)
    return gpt(rows=8, layers=12, width=384, heads=6, length=128, vocab=256, dropout=0.0)


def ours(cluster: str | None = None) -> dict:
    model, batch = workload()
    nbytes = sum(4 * x.numel() for x in model.parameters())
    step = sw.parallelize(model, batch, optimizer=sw.optim.AdamW(), plan={"data": 2}, cluster=cluster)
    seconds, zeros = time_steps(lambda: step(*batch), time.perf_counter(), _STEPS)["step_s"], np.zeros(nbytes // 4, "f")
    traffic = time_steps(lambda: sw.comm.all_reduce(zeros), time.perf_counter(), 1)["step_s"]
    return {"step": seconds, "traffic": traffic, "bytes": nbytes, "predicted": step.plan.step_time, "rank": sw.rank()}


def ddp(rank: str) -> dict:
    model, batch = workload()
    address = f"tcp://{hosts.ADDRESSES['alpha']}:29500"
    torch.distributed.init_process_group("gloo", address, world_size=2, rank=int(rank))
    step = training_step(parallelize(model, "ddp", False), tuple(x.chunk(2)[int(rank)] for x in batch), False, False)
    return {"step": time_steps(step, time.perf_counter(), _STEPS)["step_s"], "rank": int(rank)}


def main() -> None:
    confine()
    local = json.loads(jobs.shardwright("run", "-n", 2, __file__, "ours", env=_ONE_THREAD).stdout)
    with tempfile.TemporaryDirectory() as name, hosts.two_hosts(Path(name), local["bytes"] / local["step"]) as pair:
        where, options = ("--hosts", "alpha,beta", "-n", 2), {"env": _ONE_THREAD, "cwd": name}
        pair("calibrate", *where, **options)
        found = json.loads(pair("run", *where, Path(__file__).resolve(), "ours", "cluster.toml", **options).stdout)

        def peer(rank: int) -> str:
            words = (sys.executable, Path(__file__).resolve(), "ddp", rank)
            return pair.hosts[rank].run(*words, env=_ONE_THREAD | {"GLOO_SOCKET_IFNAME": "wire"}).stdout

        with ThreadPoolExecutor(2) as pool:
            theirs = json.loads(next(pool.map(peer, range(2))))["step"]
    larger = max(local["step"], found["traffic"])
    times = {"Compute": local["step"], "Traffic": found["traffic"], "Shardwright": found["step"]}
    times |= {"Its prediction": found["predicted"], "DDP": theirs}
    print(
        table({label: [x, x / larger] for label, x in times.items()}, ["Seconds", "Over the larger of the first two"])
    )
    conclude(
        {"within 1.25 times the larger": found["step"] <= 1.25 * larger, "faster than DDP": found["step"] < theirs}
    )


if __name__ == "__main__":
    if not sys.argv[1:]:
        main()
    elif not (figures := {"ours": ours, "ddp": ddp}[sys.argv[1]](*sys.argv[2:]))["rank"]:
        print(json.dumps(figures))

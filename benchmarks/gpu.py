"""Time a bfloat16 training step on one GPU beside PyTorch's, and the fused loops beside a copy.

    python benchmarks/gpu.py [MODEL ...] [--modes eager compiled compiled-graphs]

It needs a build of PyTorch for CUDA, downloads nothing, and exits with 1 if a target is missed. The contenders run one
after the other, so that each has the whole card. Each one's memory is what the driver has given it.
"""

import argparse
import copy
import gc
import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from gpu_models import MODELS
from harness import conclude, table
from workloads import Workload

sys.path.append(str(Path(__file__).resolve().parents[1]))  # so that the checkout need not be installed

import shardwright as sw
from shardwright.program.instructions import Action, Loop
from shardwright.runtime.cuda.device import Device, device_for
from shardwright.runtime.cuda.library import NoGpu

MODES = {"eager": None, "compiled": "default", "compiled-graphs": "reduce-overhead"}
TARGETS = {
    "speed against the fastest mode": (1.15, math.inf),
    "memory against that mode": (0, 1),
    "predicted against measured time": (0.9, 1.1),
    "predicted against measured memory": (0.95, 1.05),
    "large loops against the copy": (0.8, math.inf),
    "first loss against PyTorch's": (0.98, 1.02),
}
WARM_STEPS, ROUNDS, STEPS = 3, 3, 4
COPIED_BYTES, LARGE_LOOP_BYTES = 1 << 29, 1 << 24


def torch_step(workload: Workload, mode: str, device: str) -> Callable[[], float]:
    """Autocast with float32 weights and the fused AdamW. Its batch stays on the GPU; ours is sent for each step."""
    model, batch = copy.deepcopy(workload[0]).to(device), [x.to(device) for x in workload[1]]
    if batch[0].ndim == 4:  # as PyTorch's guides advise for images
        model, batch[0] = (x.to(memory_format=torch.channels_last) for x in (model, batch[0]))
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=3e-4, fused=True)
    forward = torch.compile(model, mode=MODES[mode]) if MODES[mode] else model

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = forward(*batch)
        loss.backward()
        optimizer.step()
        return loss.item()  # this waits for the update as well

    return step


class Measured(NamedTuple):
    seconds: float
    nbytes: int
    first_loss: float


def measured(step: Callable[[], float], used_bytes: Callable[[], int]) -> Measured:
    first, times = step(), []
    for _ in range(WARM_STEPS + ROUNDS * STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return Measured(statistics.median(times[WARM_STEPS:]), used_bytes(), first)


def loop_rates(step: sw.Step, device: Device) -> tuple[float, float]:
    """Bytes per second, read plus written, of a copy and of all large loops together. This spoils the step's state."""
    runtime, stream, executor = device.runtime, device.compute, step._executor
    spare, (start, stop) = runtime.malloc(2 * COPIED_BYTES), (runtime.eventCreate() for _ in range(2))
    copying = partial(
        runtime.memcpyAsync, spare, spare + COPIED_BYTES, COPIED_BYTES, runtime.memcpyDeviceToDevice, stream
    )

    def seconds(tasks: Sequence[Callable[[], object]]) -> float:
        times = []
        for _ in range(ROUNDS):
            copying()  # it empties the GPU's cache, and keeps the GPU busy while the rest is issued
            runtime.eventRecord(start, stream)
            for task in tasks:
                task()
            runtime.eventRecord(stop, stream)
            runtime.streamSynchronize(stream)
            times.append(runtime.eventElapsedTime(start, stop) / 1e3)
        return statistics.median(times)

    moved = total = 0.0
    firsts = ((batch.instructions[0], orders) for batch, orders in executor.schedule.computed.items())
    for loop, launches in (pair for pair in firsts if isinstance(pair[0], Loop)):
        touched = {(line.access, line.action is Action.LOAD) for line in loop.body if line.access >= 0}
        nbytes = sum(loop.accesses[access].distinct_bytes for access, _ in touched)
        if nbytes >= LARGE_LOOP_BYTES:
            moved, total = moved + nbytes, total + seconds([executor.bind(launch, stream) for launch in launches])
    copy_rate = 2 * COPIED_BYTES / seconds([copying])
    runtime.free(spare)
    return copy_rate, moved / total if total else float("nan")


def measure_ours(workload: Workload) -> tuple[Measured, dict[str, float]]:
    device = device_for(0)
    free, (model, batch) = device.free_memory(), workload
    step = sw.parallelize(model, batch, optimizer=sw.optim.AdamW(lr=3e-4), dtype="bfloat16", device="cuda")
    ours = measured(lambda: step(*batch).loss, lambda: free - device.free_memory())
    copy_rate, loop_rate = loop_rates(step, device)
    print("Chosen:", dict(Counter(step._executor._choices.names.values())), file=sys.stderr)
    return ours, {
        "predicted against measured time": step.plan.step_time / ours.seconds,
        "predicted against measured memory": step.plan.peak_memory / ours.nbytes,
        "copy, GB/s": copy_rate / 1e9,
        "large loops against the copy": loop_rate / copy_rate,
    }


def measure_torch(workload: Workload, mode: str, device: str) -> Measured:
    found = measured(torch_step(workload, mode, device), torch.cuda.memory_reserved)
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return found


def measure(workload: Workload, modes: Sequence[str], torch_device: str) -> dict[str, float]:
    """Each result is printed as it comes, in case a later one does not."""
    peers = {}
    for mode in modes:
        peers[mode] = measure_torch(workload, mode, torch_device)
        print(mode, peers[mode], file=sys.stderr, flush=True)
    ours, figures = measure_ours(workload)
    fastest = min(peers.values())
    return {
        **{f"{name}, ms per step": 1e3 * x.seconds for name, x in {"shardwright": ours, **peers}.items()},
        "shardwright, GiB": ours.nbytes / 2**30,
        "speed against the fastest mode": fastest.seconds / ours.seconds,
        "memory against that mode": ours.nbytes / fastest.nbytes if fastest.nbytes else math.nan,
        "first loss against PyTorch's": ours.first_loss / fastest.first_loss,
        **figures,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=" ".join(MODELS))
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    parser.add_argument("--toy", action="store_true", help="tiny models, with PyTorch on the CPU, to try this script")
    args = parser.parse_args()
    try:
        print(f"{device_for(0).gpu.name}, torch {torch.__version__}", flush=True)
    except NoGpu as fault:
        sys.exit(f"There is no usable GPU: {fault.reason}. {fault.remedy}")
    if not (args.toy or torch.cuda.is_available()):
        sys.exit("This build of PyTorch cannot use the GPU. Install one for CUDA.")
    if args.toy:
        globals().update(WARM_STEPS=1, ROUNDS=1, STEPS=1, COPIED_BYTES=1 << 12, LARGE_LOOP_BYTES=1 << 10)
    results = []
    for name in args.models:
        torch.manual_seed(0)
        results.append(measure(MODELS[name](args.toy), args.modes, "cpu" if args.toy else "cuda"))
        gc.collect()
    rows = {row: [found[row] for found in results] for row in results[0]}
    print(table(rows, args.models))
    conclude(
        {f"{row}, {low} to {high}": all(low <= x <= high for x in rows[row]) for row, (low, high) in TARGETS.items()}
    )


if __name__ == "__main__":
    main()

"""Time a bfloat16 training step on one GPU beside PyTorch's, and the fused loops beside a copy.

    python benchmarks/gpu.py [WORKLOAD ...] [--modes eager compiled compiled-graphs]

It needs a build of PyTorch for CUDA, downloads nothing, and exits with 1 if an aim is missed.
"""

import argparse
import copy
import gc
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from harness import table
from workloads import WORKLOADS, Workload, gpt2_small

sys.path.append(str(Path(__file__).resolve().parents[1]))  # so that the checkout need not be installed

import shardwright as sw
from shardwright.program.instructions import Action, Loop
from shardwright.runtime.cuda.device import Device, device_for
from shardwright.runtime.cuda.library import NoGpu

FACTORIES = {"gpt2_small": gpt2_small, **WORKLOADS}
MODES = {"eager": None, "compiled": "default", "compiled-graphs": "reduce-overhead"}
LEAST_SPEED, LEAST_BANDWIDTH = 1.0, 0.8
WARM_STEPS, ROUNDS, STEPS = 4, 3, 10
COPIED_BYTES, LARGE_LOOP_BYTES = 1 << 29, 1 << 24


def torch_step(workload: Workload, mode: str, device: str) -> Callable[[], float]:
    """Autocast with float32 weights and the fused AdamW. Its batch stays on the GPU; ours is sent for each step."""
    model, batch = copy.deepcopy(workload[0]).to(device), [x.to(device) for x in workload[1]]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    forward = torch.compile(model, mode=MODES[mode]) if MODES[mode] else model

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = forward(*batch)
        loss.backward()
        optimizer.step()
        return loss.item()  # this waits for the update as well

    return step


def step_seconds(steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Medians over rounds in which the contenders take turns."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for count in (WARM_STEPS, *[STEPS] * ROUNDS):
        for name, step in steps.items():
            for _ in range(count):
                start = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[WARM_STEPS:]) for name, found in times.items()}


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


def measure(workload: Workload, modes: Sequence[str], torch_device: str = "cuda") -> dict[str, float]:
    ours = sw.parallelize(*workload, optimizer=sw.optim.AdamW(lr=3e-4), dtype="bfloat16", device="cuda")
    peers = {mode: torch_step(workload, mode, torch_device) for mode in modes}
    seconds = step_seconds({"shardwright": partial(ours, *workload[1]), **peers})
    copy_rate, loop_rate = loop_rates(ours, device_for(0))
    return {
        **{f"{name}, ms per step": 1e3 * x for name, x in seconds.items()},
        "predicted, ms per step": 1e3 * ours.plan.step_time,
        "speed against the fastest mode": min(seconds[mode] for mode in modes) / seconds["shardwright"],
        "copy, GB/s": copy_rate / 1e9,
        "large loops against the copy": loop_rate / copy_rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(FACTORIES), help=" ".join(FACTORIES))
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    args = parser.parse_args()
    try:
        print(f"{device_for(0).gpu.name}, torch {torch.__version__}")
    except NoGpu as fault:
        sys.exit(f"There is no usable GPU: {fault.reason}. {fault.remedy}")
    if not torch.cuda.is_available():
        sys.exit("This build of PyTorch cannot use the GPU. Install one for CUDA.")
    results = []
    for name in args.workloads:
        torch.manual_seed(0)
        results.append(measure(FACTORIES[name](), args.modes))
        print(name, results[-1], file=sys.stderr, flush=True)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    rows = {row: [found[row] for found in results] for row in results[0]}
    print(table(rows, args.workloads), end="\n\n")
    aims = {"speed against the fastest mode": LEAST_SPEED, "large loops against the copy": LEAST_BANDWIDTH}
    missed = {
        row: [w for w, x in zip(args.workloads, rows[row], strict=True) if x < least] for row, least in aims.items()
    }
    for row, names in missed.items():
        print("MISSED:" if names else "met:   ", f"{row}, at least {aims[row]}", *names)
    sys.exit(any(missed.values()))


if __name__ == "__main__":
    main()

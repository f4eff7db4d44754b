"""Time Shardwright beside its peers on two cores, and check the targets for speed, memory and start-up.

    python benchmarks/compare.py [WORKLOAD ...] [--rounds 3] [--modes single ddp ...]

Every mode runs once, with empty caches. Shardwright and the modes that were near the fastest then run in alternating
rounds, with those caches. Run it on a quiet machine. The JAX modes need `pip install jax`.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from harness import RANKS, conclude, confine, table

HERE = Path(__file__).resolve().parent
OURS, COMPILED = "shardwright", "single-compiled"
TWO_RANKS = ["ddp", "fsdp", "tp"]
MODES = ["single", *TWO_RANKS, COMPILED, "ddp-compiled", "tp-compiled", "jax-single", "jax-dp", "jax-tp"]
LEAST_SPEED = {"gpt_bytes": 1.35, "gpt_plain": 1.1, "gpt_finetune": 1.5, "mlp_wide": 1.5, "resnet50": 1, "bert": 1}
LIBRARY_MODELS = {"resnet50": ["single", "ddp"], "bert": ["single", "ddp"]}
"""Their peers are the uncompiled modes that need no plan written for the model."""
MOST_OVER_FLOOR, MOST_MEMORY, MOST_START = 1.1, 0.9, 1 / 3
NEAR = 1.2


def command(workload: str, mode: str, steps: int) -> list[str]:
    python, own = sys.executable, [str(HERE / "shardwright_peer.py"), workload, str(steps)]
    if mode == "floor":
        return [python, str(HERE / "floor.py"), workload]
    if mode == OURS:
        return [python, "-m", "shardwright", "run", "-n", str(RANKS), *own]
    if mode.startswith("jax-"):
        return [python, str(HERE / "jax_peer.py"), workload, mode.removeprefix("jax-"), str(steps)]
    peer = [str(HERE / "torch_peer.py"), workload, mode.removesuffix("-compiled"), "--steps", str(steps)]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    return [python, *([] if mode.startswith("single") else launcher), *peer, *["--compile"] * ("-" in mode)]


def run(workload: str, mode: str, caches: Path, steps: int, *flags: str, watch_memory: bool = False) -> dict:
    """Watching memory takes processor time, so it has runs of its own."""
    folders = {"SHARDWRIGHT_CACHE": str(caches / OURS), "TORCHINDUCTOR_CACHE_DIR": str(caches / "torch")}
    environment, peak = os.environ | folders | {"GLOO_SOCKET_IFNAME": "lo"}, 0
    environment.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryFile("w+") as log:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen([*command(workload, mode, steps), *flags], env=environment, **pipes) as process:
            while watch_memory and process.poll() is None:
                with suppress(psutil.Error):
                    started = psutil.Process(process.pid).children(recursive=True)
                    peak = max(peak, sum(child.memory_full_info().pss for child in started))
                time.sleep(0.03)
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{workload} under {mode} failed:\n{output}")
    figures = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    figures |= {"pss_mib": peak >> 20} if watch_memory else {}
    print(json.dumps(figures), file=sys.stderr, flush=True)
    return figures


def compare(workload: str, modes: list[str], rounds: int, caches: Path) -> tuple[dict, dict[str, bool]]:
    """A column of the table, and the targets."""
    modes = [mode for mode in modes if mode in LIBRARY_MODELS.get(workload, MODES)]
    cold = {mode: run(workload, mode, caches, 2) for mode in (OURS, *sorted(modes, key=lambda x: x != COMPILED))}
    near = [mode for mode in modes if cold[mode]["step_s"] <= NEAR * min(cold[x]["step_s"] for x in modes)]
    has_floor = workload not in LIBRARY_MODELS
    runs: dict[str, list[dict]] = {mode: [] for mode in (*["floor"] * has_floor, OURS, *near)}
    for number in range(rounds):
        for mode in list(runs)[:: -1 if number % 2 else 1]:
            runs[mode].append(run(workload, mode, caches, 5))

    def median(mode: str, figure: str = "step_s") -> float:
        return statistics.median(x[figure] for x in runs.get(mode) or [cold[mode]])

    speed = min(map(median, near)) / median(OURS)
    column = {f"{mode}, s per step": median(mode) for mode in (OURS, *modes)} | {"speed against the fastest": speed}
    targets = {f"speed {speed:.2f}, at least {LEAST_SPEED[workload]}": speed >= LEAST_SPEED[workload]}
    column["predicted, s per step"] = median(OURS, "predicted_s")
    if has_floor:
        column |= {"floor, s": median("floor"), "time against the floor": (over := median(OURS) / median("floor"))}
        if workload.startswith("gpt"):
            targets[f"{over:.2f} times the floor, at most {MOST_OVER_FLOOR}"] = over <= MOST_OVER_FLOOR
    if has_floor and (rivals := [mode for mode in modes if mode in TWO_RANKS]):
        ours, *theirs = (run(workload, mode, caches, 1, watch_memory=True)["pss_mib"] for mode in (OURS, *rivals))
        column |= {f"{OURS}, peak MiB": ours, "leanest two-rank mode, peak MiB": min(theirs)}
        targets[f"memory {ours / min(theirs):.2f}, at most {MOST_MEMORY}"] = ours <= MOST_MEMORY * min(theirs)
    if COMPILED in modes:
        runs.setdefault(COMPILED, []).extend([] if COMPILED in near else [run(workload, COMPILED, caches, 2)])
        for state, (ours, theirs) in {
            "cold": (cold[mode]["first_step_s"] for mode in (OURS, COMPILED)),
            "warm": (median(mode, "first_step_s") for mode in (OURS, COMPILED)),
        }.items():
            column |= {f"{OURS}, {state} start, s": ours, f"torch.compile, {state} start, s": theirs}
            targets[f"{state} start {ours / theirs:.2f}, at most {MOST_START:.2f}"] = ours <= MOST_START * theirs
    return column, {f"{workload}: {target}": met for target, met in targets.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usable = [mode for mode in MODES if not mode.startswith("jax") or importlib.util.find_spec("jax")]
    parser.add_argument("workloads", nargs="*", default=list(LEAST_SPEED), help=" ".join(LEAST_SPEED))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", default=usable, choices=MODES)
    args = parser.parse_args()
    confine()
    columns, targets = [], {}
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as caches:
            column, own = compare(workload, args.modes, args.rounds, Path(caches))
        columns.append(column)
        targets |= own
    names = dict.fromkeys(name for column in columns for name in column)
    print(table({name: [column.get(name) for column in columns] for name in names}, args.workloads))
    conclude(targets)


if __name__ == "__main__":
    main()

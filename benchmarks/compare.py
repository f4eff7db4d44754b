"""Time Shardwright beside its peers on two ranks, in alternating rounds, and check the targets.

    python benchmarks/compare.py [WORKLOAD ...] [--rounds 3] [--modes single ddp ...]

Run it on a quiet machine. It confines itself to two cores, and exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
RANKS, OURS = 2, "shardwright"
WORKLOADS = ["gpt_bytes", "gpt_plain", "gpt_finetune", "mlp_wide"]
UNCOMPILED = ["single", "ddp", "fsdp", "tp"]
FURTHER = ["single-compiled", "ddp-compiled", "tp-compiled", "jax-single", "jax-dp", "jax-tp"]
LEAST_MEAN_SPEED, LEAST_SPEED, MOST_MEMORY, MOST_SEARCH_SECONDS = 1.0, 0.85, 1.0, 2.0


def command(workload: str, mode: str) -> list[str]:
    python, own = sys.executable, str(HERE / "shardwright_peer.py")
    if mode == "search":
        return [python, own, workload, "search"]
    if mode == OURS:
        return [python, "-m", "shardwright", "run", "-n", str(RANKS), own, workload, "step"]
    if mode.startswith("jax-"):
        return [python, str(HERE / "jax_peer.py"), workload, mode.removeprefix("jax-")]
    peer = [str(HERE / "torch_peer.py"), workload, mode.removesuffix("-compiled"), *["--compile"] * ("-" in mode)]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    return [python, *([] if mode.startswith("single") else launcher), *peer]


def run(workload: str, mode: str, watch_memory: bool = False) -> dict:
    """Watching memory takes processor time, so it has runs of its own."""
    environment, peak = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, 0
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command(workload, mode), env=environment, text=True, **pipes) as process:
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                started = psutil.Process(process.pid).children(recursive=True)
                ranks = [child for child in started if "python" in child.name() or "pt_" in child.name()]
                peak = max(peak, sum(rank.memory_full_info().pss for rank in ranks))
            time.sleep(0.03)
        output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{workload} under {mode} failed:\n{output}")
    line = next(line for line in output.splitlines() if line.startswith("{"))
    print(line, file=sys.stderr)
    return json.loads(line) | {"pss_mib": peak >> 20}


def table(rows: dict[str, list], workloads: list[str]) -> str:
    lines = [["", *workloads], ["---"] * (len(workloads) + 1), *([name, *row] for name, row in rows.items())]
    return "\n".join(
        f"| {' | '.join(f'{x:.2f}' if isinstance(x, float) else str(x) for x in line)} |" for line in lines
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=" ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", default=UNCOMPILED, choices=UNCOMPILED + FURTHER)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:RANKS])

    modes = [OURS, *args.modes]
    runs: dict[tuple[str, str], list[dict]] = {(w, mode): [] for w in args.workloads for mode in modes}
    for number in range(args.rounds):
        for workload in args.workloads:
            for mode in modes[:: -1 if number % 2 else 1]:
                runs[workload, mode].append(run(workload, mode))
    seconds = {key: statistics.median(x["step_s"] for x in found) for key, found in runs.items()}
    rivals = [mode for mode in args.modes if mode in UNCOMPILED] or args.modes
    speed = [min(seconds[w, mode] for mode in rivals) / seconds[w, OURS] for w in args.workloads]
    ours, ddp = ([run(w, mode, watch_memory=True)["pss_mib"] for w in args.workloads] for mode in (OURS, "ddp"))
    memory = [a / b for a, b in zip(ours, ddp, strict=True)]
    search = [run(workload, "search")["search_s"] for workload in args.workloads]

    rows = {f"{mode}, s per step": [seconds[w, mode] for w in args.workloads] for mode in modes}
    rows["speed against the fastest uncompiled mode"] = speed
    rows["predicted, s per step"] = [runs[w, OURS][0]["predicted_s"] for w in args.workloads]
    rows |= {f"{OURS}, peak PSS in MiB": ours, "ddp, peak PSS in MiB": ddp, "memory against ddp": memory}
    print(table(rows | {"search, s": search}, args.workloads), end="\n\n")
    mean = statistics.geometric_mean(speed)
    targets = {
        f"mean speed {mean:.2f}, at least {LEAST_MEAN_SPEED}": mean >= LEAST_MEAN_SPEED,
        f"lowest speed {min(speed):.2f}, at least {LEAST_SPEED}": min(speed) >= LEAST_SPEED,
        f"highest memory {max(memory):.2f}, at most {MOST_MEMORY}": max(memory) <= MOST_MEMORY,
        f"longest search {max(search):.2f} s, under {MOST_SEARCH_SECONDS}": max(search) < MOST_SEARCH_SECONDS,
    }
    for target, met in targets.items():
        print("met:   " if met else "MISSED:", target)
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()

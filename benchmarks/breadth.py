"""Time many kinds of model beside PyTorch on two cores, to find where Shardwright is slow or predicts badly.

    python benchmarks/breadth.py [MODEL ...] [--steps 3]

Each side runs once, with empty caches. PyTorch runs in one process, under DDP and compiled; and under compiled DDP if
DDP and compiling both gained. An op's roofline is the cost model's price for its FLOPs and bytes. The last column
has the ops that took longest beyond theirs, with that time as a share of the step.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from breadth_models import MODELS
from compare import COMPILED, MOST_START, OURS, run
from harness import conclude, confine, table

COLUMNS = [
    "Step, s",
    "PyTorch, s",
    "Times as fast",
    "Predicted share",
    "First step, s",
    "Against compiling",
    "Furthest ops",
]
LEAST_MEAN, LEAST_SPEED, MOST_MEDIAN_ERROR, MOST_ERROR = 1.5, 1.1, 0.07, 0.2


def measured(name: str, steps: int) -> list:
    with tempfile.TemporaryDirectory() as caches:
        ours = run(name, OURS, Path(caches), steps, "--profile")
        peers = {mode: run(name, mode, Path(caches), steps) for mode in ("single", "ddp", COMPILED)}
        if max(peers["ddp"]["step_s"], peers[COMPILED]["step_s"]) < peers["single"]["step_s"]:
            peers["ddp-compiled"] = run(name, "ddp-compiled", Path(caches), steps)
    seconds, first, theirs = ours["step_s"], ours["first_step_s"], min(x["step_s"] for x in peers.values())
    furthest = ", ".join(f"`{op}` {share:.0%}" for op, share in ours["furthest"].items())
    start = first / peers[COMPILED]["first_step_s"]
    return [seconds, theirs, theirs / seconds, ours["predicted_s"] / seconds, first, start, furthest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=" ".join(MODELS))
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    confine()
    lines = {name: measured(name, given.steps) for name in given.models}
    print(table(lines, COLUMNS))
    speeds, errors = [x[2] for x in lines.values()], [abs(x[3] - 1) for x in lines.values()]
    mean, error = statistics.geometric_mean(speeds), statistics.median(errors)
    start = max(x[5] for x in lines.values())
    conclude(
        {
            f"geometric mean of the speeds {mean:.2f}, at least {LEAST_MEAN}": mean >= LEAST_MEAN,
            f"lowest speed {min(speeds):.2f}, at least {LEAST_SPEED}": min(speeds) >= LEAST_SPEED,
            f"median error {error:.0%}, at most {MOST_MEDIAN_ERROR:.0%}": error <= MOST_MEDIAN_ERROR,
            f"worst error {max(errors):.0%}, at most {MOST_ERROR:.0%}": max(errors) <= MOST_ERROR,
            f"slowest start {start:.2f}, at most {MOST_START:.2f}": start <= MOST_START,
        }
    )


if __name__ == "__main__":
    main()

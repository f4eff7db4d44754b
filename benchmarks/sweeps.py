"""In each sweep of layouts for one job, compare the layout that is predicted fastest with the one measured fastest.

    python benchmarks/sweeps.py [GROUP ...]

`layout_sweeps.csv` has the runs that finished in Hugging Face's nanotron benchmarks, which lie behind "The Ultra-Scale
Playbook". All are on H100s, with 256 rows of 4,096 tokens and 131,072 words. A group's name ends in its number of
GPUs. The times are noisy, and nothing is fitted to them.
"""

import csv
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from published import search_of

from shardwright.frontends.presets import PRESETS
from shardwright.planner.make import collector_paused
from shardwright.planner.problem.fixing import Fix
from shardwright.planner.search.branching import Branching, Budget
from shardwright.planner.search.configurations import Wanted

_ROWS, _LENGTH, _WORDS = 256, 4096, 131072
_NEAR = 1.25  # only the layouts whose search costs are this near the least are simulated
_FIXED = ("data", "tensor", "pipeline", "micro_batch", "zero", "sequence")


def sweeps() -> dict[str, list[dict]]:
    found = defaultdict(list)
    with Path(__file__).with_name("layout_sweeps.csv").open(newline="") as file:
        for run in csv.DictReader(file):
            found[run["group"]].append(run)
    return found


def fix_of(run: dict) -> Fix:
    pipeline = {"interleave": 1, "schedule": "1f1b", "layers": "even"} if run["pipeline"] != "1" else {}
    return Fix.of({key: run[key] for key in _FIXED} | pipeline | {"context": 1, "recompute": "none", "overlap": "off"})


@collector_paused()
def predicted_fastest(name: str, runs: list[dict]) -> dict:
    """Among the layouts that the planner has too. All of them ran, so memory is no object."""
    sizes = {key: int(runs[0][key]) for key in ("layers", "width", "heads", "key_value_heads", "hidden")}
    shape = replace(PRESETS["llama3-8b"], **sizes, vocabulary=_WORDS, length=_LENGTH, tied_head=runs[0]["tied"] == "1")
    types = {"dtype": "bfloat16", "residual_dtype": "bfloat16"}
    search = search_of(shape, _ROWS, f"h100:{name.rpartition('-')[2]}", memory_limit=1 << 50, **types)
    found = []
    for run in runs:
        branching = Branching(search.configurations, Wanted(fix_of(run)), Budget())
        branching.run()
        found += [(x, run) for x in branching.found[-1:]]
    least = min(x.cost for x, _ in found)
    near = ((search.evaluator.simulated(x.sharding(), x.cost), run) for x, run in found if x.cost <= _NEAR * least)
    return min(near, key=lambda pair: pair[0].estimate.step_time)[1]


if __name__ == "__main__":
    print("| Sweep | Layouts | Measured best | Predicted best | It is slower by |\n|---|---|---|---|---|")
    regrets = []
    for group, own in sweeps().items():
        if len(own) > 1 and (not sys.argv[1:] or group in sys.argv[1:]):
            best, chosen = min(own, key=lambda run: float(run["seconds"])), predicted_fastest(group, own)
            regrets.append(float(chosen["seconds"]) / float(best["seconds"]) - 1)
            layouts = " | ".join(" ".join(f"{key} {run[key]}" for key in _FIXED[:5]) for run in (best, chosen))
            print(f"| {group} | {len(own)} | {layouts} | {regrets[-1]:.1%} |", flush=True)
    print(f"\nMedian {statistics.median(regrets):.1%}, worst {max(regrets):.1%}.")

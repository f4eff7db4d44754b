"""Price published training runs with their own layouts, and compare with their step times and their memory.

    python benchmarks/published.py [NAME ...] [--searched]

The presets' curves are fitted to tables of single kernels. Eight more numbers say how much of
those rates a training step sustains. This fits them to the runs, and gives each run's error with its whole source left
out of that fit. `--searched` also plans each job freely, and compares that plan with the published layout.

`published_runs.csv` has the facts, by source:

- megatron2021: Narayanan et al., arXiv:2104.04473, Table 1. Seconds follow from its FLOP/s by its equation 3.
- korthikanti2022: Korthikanti et al., arXiv:2205.05198, Tables 3 and 5, which give seconds.
- llama3: arXiv:2407.21783, Table 4. Seconds follow from its FLOP/s by an assumed count, and may be 4% off.
- mosaic: MosaicML's llm-foundry at 061f2c7, scripts/train/benchmarking/README.md. Seconds follow from tokens/s.
- simumax: MooreThreads/SimuMax at 4dcaae51, docs/b200. Megatron-LM on one node, with its allocated memory.
- dgxc: NVIDIA/dgxc-benchmarking at 0efdb235 and c5c765f2. NeMo, and two runs of MaxText.
- bridge: NVIDIA-NeMo/Megatron-Bridge at 067f987d, whose routing is forced to be even.
- moezoo: yanring/Megatron-MoE-ModelZoo at e8650517.

Grade A is a recent run in bfloat16 with a printed time. B is an older one, or one in float8, and C rests on a formula
for FLOPs. What a source does not say of its layout is left to the search. All runs are taken to keep the residual
stream in half precision, and to reduce gradients in it unless they say otherwise. LoRA adapts the queries, keys and
values at rank 32, as in NeMo's recipes for speed. The Megatron papers imply dropout and stored attention scores.
gpt-oss is priced without its windows.
"""

import csv
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import optimize

import shardwright as sw
from shardwright.api.clusters import resolve
from shardwright.api.request import Request, analyse
from shardwright.costmodel.choices import Prices
from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.samples import Samples
from shardwright.costmodel.simulator import simulate
from shardwright.frontends.decoders import Decoder, DecoderShape
from shardwright.frontends.lora import Lora, add_lora
from shardwright.frontends.presets import PRESETS, gpt
from shardwright.planner.make import collector_paused, make_plan
from shardwright.planner.problem.fixing import Fix, parse_fix
from shardwright.planner.search.evaluator import Candidate
from shardwright.planner.search.search import Search

_SIZES = ("layers", "width", "hidden", "heads", "key_value_heads", "vocabulary", "length")
_FAMILIES = {
    "gpt": gpt(1, 1, 1),
    "llama": PRESETS["llama3-8b"],
    "nemotron": replace(PRESETS["llama3-8b"], norm="layer", activation="relu_squared", gated=False),
    "mixtral": PRESETS["mixtral-8x7b"],
    "qwen3": PRESETS["qwen3-30b-a3b"],
    "gpt-oss": replace(PRESETS["mixtral-8x7b"], head_size=64, experts=128, experts_per_token=4),
    "deepseek": PRESETS["deepseek-v3"],
}
_CHIPS = {"a100": "Ampere", "h100": "Hopper", "b200": "Blackwell", "gb200": "Blackwell"}
FITTED = (
    *(f"sustained on {chip}" for chip in dict.fromkeys(_CHIPS.values())),
    *("sustained_attention", "sustained_experts", "sustained_float8", "memory", "1 / host_wait"),
)
"""The presets' keys that are fitted here."""
_NEUTRAL, _PULLS = (1, 1, 1, 0.8, 1 / 150e-6), (0.1, 0.1, 0.1, 0.1, 0.01)
_MOST = (1.3, 0.9)  # float8 is no more than twice as fast, and a plain copy reaches about that share of the bandwidth
_STEP = 1.1


class Priced(NamedTuple):
    run: dict
    seconds: float
    peak: int
    fits: bool
    shares: list[float]
    """Of its time, which each of `FITTED` sets."""


def runs() -> list[dict]:
    with Path(__file__).with_name("published_runs.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def shape_of(run: dict) -> DecoderShape:
    dropouts = dict.fromkeys(("embedding_dropout", "attention_dropout", "residual_dropout"), float(run["dropout"]))
    shape = replace(_FAMILIES[run["family"]], **{key: int(run[key]) for key in _SIZES}, **dropouts)
    return replace(shape, dense_layers=1) if shape.layers <= shape.dense_layers + 1 else shape


def search_of(shape: DecoderShape, rows: int, cluster: str, lora: int = 0, **options: object) -> Search:
    model, ids = Decoder(shape), np.broadcast_to(np.int64(0), (rows, shape.length))
    if lora:
        add_lora(model, Lora(lora, targets=("q", "k", "v")))
    request = Request(optimizer=sw.optim.AdamW(), offload="none", **options)
    return analyse(model, (ids, ids), request, with_weights=False).search(request, resolve(cluster))


def search_for(run: dict) -> Search:
    half = "float16" if run["dtype"] == "float16" else "bfloat16"
    types = {"dtype": half, "residual_dtype": half, "reduce_dtype": run["reduce"]}
    types |= {"matmul_dtype": "float8"} if run["dtype"] == "float8" else {}
    job = (shape_of(run), int(run["batch"]), run["cluster"], int(run["lora"] or 0))
    return search_of(*job, plan=parse_fix(run["fix"]), **types)


def as_published(search: Search, run: dict) -> tuple[Candidate, bool]:
    outcome = search.best(fix := Fix.of(parse_fix(run["fix"])))
    return (outcome if outcome.fits else search.regardless(fix, outcome.candidate)).candidate, outcome.fits


def _faster(cluster: Cluster) -> list[Cluster]:
    """In `sustained`, and then in each of the other fitted rates."""
    rates = ("matrix_flops", "attention_efficiency", "expert_efficiency", "float8_speedup", "bandwidth")
    found = [replace(cluster, **{rate: getattr(cluster, rate) * _STEP}) for rate in rates]
    return [*found, replace(cluster, host_wait=cluster.host_wait / _STEP)]


@collector_paused()
def priced(run: dict) -> Priced:
    search = search_for(run)
    (sharding, _, estimate), fits = as_published(search, run)
    shares, library, has_experts = [], search.evaluator.samples.library, bool(shape_of(run).experts)
    matters = (True, True, has_experts, run["dtype"] == "float8", True, has_experts)
    for cluster, is_used in zip(_faster(search.cluster), matters, strict=True):
        samples = Samples(cluster, search.graph, search.training)
        samples.library = library
        faster = simulate(Prices(search.graph, cluster, search.training), sharding, samples) if is_used else estimate
        shares.append((1 - faster.step_time / estimate.step_time) / (1 - 1 / _STEP))
    own = _CHIPS[run["cluster"].partition(":")[0]]
    shares[:1] = [shares[0] * (chip == own) for chip in dict.fromkeys(_CHIPS.values())]
    return Priced(run, estimate.step_time, estimate.peak_memory, fits, shares)


def _log_errors(found: Sequence[Priced], changes: np.ndarray) -> np.ndarray:
    """If each fitted rate is multiplied by the exponential of its change."""
    factors = 1 + np.array([x.shares for x in found]) @ np.expm1(-changes)
    return np.log(factors.clip(1e-3) * [x.seconds / float(x.run["seconds"]) for x in found])


def fitted(found: Sequence[Priced]) -> np.ndarray:
    """The logarithms of the factors on `FITTED`. Each source counts alike, and its float8 runs as another.

    The sources are few, so the rates that all chips share are pulled towards `_NEUTRAL`.
    """
    groups = [(x.run["source"], x.run["dtype"] == "float8") for x in found]
    weights = np.array([1 / groups.count(group) for group in groups])
    device = tomllib.loads((resources.files("shardwright.costmodel") / "presets/h100.toml").read_text())["device"]
    now = [*(device["efficiency"][key] for key in FITTED[-5:-1]), 1 / resolve("h100").host_wait]
    neutral = np.log(np.divide(_NEUTRAL, now))

    def loss(changes: np.ndarray) -> float:
        pull = np.dot(_PULLS, np.square(changes[-5:] - neutral))
        return float(weights @ np.hypot(_log_errors(found, changes), 0.03) + pull)

    bounds = [*[(-0.7, 0.7)] * (len(FITTED) - 3), *((-0.7, x) for x in np.log(np.divide(_MOST, now[2:4]))), (-2, 2)]
    return optimize.minimize(loss, np.zeros(len(FITTED)), bounds=bounds).x


def left_out(found: Sequence[Priced]) -> np.ndarray:
    """Each run's relative error, by a fit to the other sources."""
    fits = {y: fitted([x for x in found if x.run["source"] != y]) for y in {x.run["source"] for x in found}}
    return np.expm1([_log_errors([x], fits[x.run["source"]])[0] for x in found])


def _summary(label: str, errors: Sequence[float]) -> str:
    sizes = np.abs(errors)
    return f"| {label} | {len(sizes)} | {np.median(sizes):.1%} | {sizes.max():.1%} |" if len(sizes) else ""


def report(found: Sequence[Priced]) -> None:
    sources = dict.fromkeys(x.run["source"] for x in found)
    plain = np.expm1(_log_errors(found, np.zeros(len(FITTED))))
    errors = left_out(found) if len(sources) > 2 else plain
    print("| Run | Devices | Published, s | Predicted, s | Error | Source left out | Peak, GiB | Published |")
    for x, error, apart in zip(found, plain, errors, strict=True):
        times = f"{float(x.run['seconds']):.3g} | {x.seconds:.3g} | {error:+.1%} | {apart:+.1%}"
        peak = f"{x.peak / 2**30:.1f}{'' if x.fits else ', too much'} | {x.run['peak_gib']}"
        print(f"| {x.run['name']} | {x.run['cluster']} | {times} | {peak} |")
    kinds = {
        "Grade A": lambda run: run["grade"] == "A",
        "Grade A, dense": lambda run: run["grade"] == "A" and not shape_of(run).experts,
        "Grade A, with experts": lambda run: run["grade"] == "A" and shape_of(run).experts,
        "float8": lambda run: run["dtype"] == "float8",
        **{x: lambda run, x=x: run["source"] == x and run["dtype"] != "float8" for x in sources},
    }
    print("\n| Runs, each with its source left out | Count | Median error | Worst |\n|---|---|---|---|")
    for label, includes in kinds.items():
        print(_summary(label, [error for x, error in zip(found, errors, strict=True) if includes(x.run)]))
    print(_summary("Peak memory", [x.peak / 2**30 / float(x.run["peak_gib"]) - 1 for x in found if x.run["peak_gib"]]))
    least, most = np.percentile(
        [1 / (1 + y) for x, y in zip(found, errors, strict=True) if x.run["dtype"] != "float8"], [5, 95]
    )
    print(f"\nNine in ten half-precision runs took {least:.2f} to {most:.2f} times their prediction.")
    print(f"{sum(not x.fits for x in found)} runs are said not to fit.")
    if len(sources) > 2:
        factors = ", ".join(f"{key} by {x:.2f}" for key, x in zip(FITTED, np.exp(fitted(found)), strict=True))
        print(f"A fit to all sources would multiply the presets' {factors}.")


def compare_searched(run: dict) -> None:
    """Both are priced with the attention that the run had."""
    search = search_for(run)
    published, plan = as_published(search, run)[0].estimate.step_time, make_plan(search, None)
    print(f"| {run['name']} | {published:.3g} | {plan.step_time:.3g} | {plan.step_time / published:.3f} |", flush=True)


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    chosen = [x for x in runs() if not words or any(word in x["name"] for word in words)]
    if "--searched" in sys.argv:
        print("| Run | Published layout, s | Searched, s | Ratio |\n|---|---|---|---|")
        for one in chosen:
            compare_searched(one)
    else:
        report(list(map(priced, chosen)))

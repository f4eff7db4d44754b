"""Fit the GPU presets' kernel and link curves to public measurements.

    python tools/fit_presets.py DATA [--write]

DATA is the folder `systems/data` of github.com/ai-dynamo/aiconfigurator at 095f58a5 (Apache-2.0), whose Parquet tables
time single kernels. The curves are the cost model's own, and the loss is robust, since the tables are noisy. They time
forward kernels for a moment, so `benchmarks/published.py` finds how much of those rates a training step sustains.
"""

import re
import sys
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet
from scipy import optimize

from shardwright.common.units import BANDWIDTH
from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.cluster_file import read_preset
from shardwright.costmodel.communication import route
from shardwright.costmodel.prices import Load, compute_seconds

Table = dict[str, np.ndarray]
PRESETS = Path(__file__).parents[1] / "costmodel" / "presets"
SYSTEMS = {"a100": ["a100-40gb"], "h100": [], "h200": [], "b200": ["gb200"]}
"""The presets that have tables, each with those that have the same chip."""
_STREAMING = 0.8  # of the memory's bandwidth, for one kernel alone
NOTE = "fitted by tools/fit_presets.py"
_LEAST_SIDE, _LEAST_TOKENS, _LEAST_SECONDS = 512, 256, 2e-4
"""Smaller kernels are generation's and not training's, and are over before the GPU's power limit slows its clock."""


def newest(folder: Path, name: str) -> Table:
    file = max(folder.glob(f"*/{name}.parquet"), key=lambda x: [int(part) for part in x.parent.name.split(".")])
    table = {key: np.array(column) for key, column in pyarrow.parquet.read_table(file).to_pydict().items()}
    return table | {"seconds": table["latency"] / 1e3}


def rows_of(table: Table, chosen: np.ndarray) -> Table:
    return {key: column[chosen] for key, column in table.items()}


def fitted(label: str, curve: Callable[..., np.ndarray], start: Sequence[float], seconds: np.ndarray) -> list[float]:
    found = optimize.least_squares(
        lambda logs: np.log(curve(*np.exp(logs)) / seconds), np.log(start), loss="soft_l1", f_scale=0.05
    )
    print(f"  {label}: {len(seconds):,} rows, median error {np.median(abs(np.expm1(found.fun))):.1%}")
    return [float(x) for x in np.exp(found.x)]


def matmul_seconds(device: Cluster, rate: float, batch: object, *sides: np.ndarray, itemsize: int = 2) -> np.ndarray:
    rows, columns, depth = sides
    loads = np.zeros((len(rows), len(Load)))
    loads[:, Load.PACE], loads[:, Load.BATCH] = 2 / rate, batch
    loads[:, Load.ROWS], loads[:, Load.COLUMNS], loads[:, Load.DEPTH] = sides
    loads[:, Load.MEMORY] = loads[:, Load.BATCH] * (itemsize * depth * (rows + columns) + 2 * rows * columns)
    loads[:, Load.MEMORY] /= device.bandwidth
    return compute_seconds(device, loads)


def fit_matmuls(device: Cluster, peak: float, table: Table) -> dict[str, float]:
    def large(dtype: str) -> tuple[list[np.ndarray], np.ndarray]:
        sides = np.array([table[x] for x in "mnk"], float)
        is_large = (sides.min(0) >= _LEAST_SIDE) & (2 * sides.prod(0) >= _LEAST_SECONDS * peak)
        own = rows_of(table, (table["gemm_dtype"] == dtype) & is_large)
        return [own[x] for x in "mnk"], own["seconds"]

    sides, seconds = large("bfloat16")

    def curve(share: float, overhead: float) -> np.ndarray:
        return matmul_seconds(replace(device, tile_overhead=overhead), peak * share, 1, *sides)

    share, overhead = fitted("matmuls", curve, (0.7, 256), seconds)
    found, device = {"matrix": share, "tile_overhead": overhead}, replace(device, tile_overhead=overhead)
    sides, seconds = large("fp8")
    if len(seconds):
        converting = 3 * sides[0] * sides[2] / device.bandwidth  # the times include that of the activations

        def in_float8(own: float) -> np.ndarray:
            return converting + matmul_seconds(device, 2 * peak * share * own, 1, *sides, itemsize=1)

        found["float8"] = min(fitted("float8", in_float8, [1], seconds)[0], 1)
    return found


def fit_attention(device: Cluster, rate: float, table: Table) -> dict[str, float]:
    """Causal, with heads of 128, which most models have."""
    rows = table["batch_size"] * table["num_heads"] * table["isl"]
    is_plain = (table["kv_cache_dtype"] == "bfloat16") & (table["head_dim"] == 128) & (table.get("window_size", 0) == 0)
    chosen = is_plain & (table["isl"] >= _LEAST_SIDE) & (256.0 * rows * table["isl"] >= _LEAST_SECONDS * rate)
    flops, keys = 4 * 128.0 * rows[chosen], (table["isl"][chosen] + 1) / 2

    def curve(share: float, overhead: float) -> np.ndarray:
        return device.call_seconds + flops * (keys + overhead) / rate / share

    share, overhead = fitted("attention", curve, (0.7, 200), table["seconds"][chosen])
    return {"attention": min(share, 1), "attention_overhead": overhead}


def fit_experts(device: Cluster, rate: float, table: Table) -> dict[str, float]:
    """Gated ones, all on one GPU. Between their two matmuls is a pass over the hidden rows, and after them a sum."""
    each = table["num_tokens"] * table["topk"] / table["num_experts"]
    evenest = min(set(table["distribution"][table["moe_dtype"] == "bfloat16"]))
    is_plain = (table["moe_dtype"] == "bfloat16") & (table["distribution"] == evenest) & (table["moe_ep_size"] == 1)
    own = rows_of(table | {"each": each}, is_plain & (each >= _LEAST_TOKENS))
    count, each, width, hidden = (
        own["num_experts"],
        own["each"],
        own["hidden_size"],
        own["inter_size"] / own["moe_tp_size"],
    )
    passes = 2 * device.call_seconds + 2 * count * each * (3 * hidden + width) / device.bandwidth

    def curve(share: float, overhead: float) -> np.ndarray:
        shapes = ((each, 2 * hidden, width + overhead), (each, width, hidden + overhead))
        return passes + sum(matmul_seconds(device, rate * share, count, *sides) for sides in shapes)

    share, overhead = fitted("experts", curve, (0.8, 200), own["seconds"])
    return {"experts": min(share, 1), "expert_overhead": round(overhead)}


def fit_link(device: Cluster, nominal: float, table: Table) -> dict[str, float]:
    """Among the most GPUs that the table has, on arrays from 1 MiB up."""
    members = int(table["num_gpus"].max())
    own = rows_of(
        table, (table["nccl_dtype"] == "half") & (table["num_gpus"] == members) & (table["message_size"] >= 1 << 19)
    )
    nbytes, kinds = 2.0 * own["message_size"], own["op_name"]
    is_direct, received = kinds == "alltoall", nbytes * (1 - 1 / members)

    def curve(share: float, latency: float, direct: float) -> np.ndarray:
        level = device.levels[0]._replace(size=members, bandwidth=nominal * share, latency=latency, all_to_all=direct)
        way = route(replace(device, devices=members, levels=(level,)), (1, members), (1,))
        by_kind = [way.direct(received), way.all_reduce(nbytes)]
        return np.select([is_direct, kinds == "all_reduce"], by_kind, way.collective(received))

    share, latency, direct = fitted("collectives", curve, (0.8, 3e-6, 1), own["seconds"])
    return {"efficiency": min(share, 1), "latency": latency, "all_to_all": min(direct, 1)}


def with_entries(text: str, heading: str, entries: dict[str, float]) -> str:
    """In the first table of that heading."""
    before, table, after = re.split(rf"(?s)({re.escape(heading)}\n.*?)(?=\n\[|\Z)", text, maxsplit=1)
    for key, number in entries.items():
        written = f'"{number * 1e6:.2g} us"' if key == "latency" else round(number) if number > 1 else f"{number:.3g}"
        table, count = re.subn(rf"(?m)^{key} = .*$", line := f"{key} = {written}  # {NOTE}", table)
        table += "" if count else f"{line}\n"
    return before + table + after


def fit(name: str, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """The entries for the device, and those for its innermost links."""
    device, text = read_preset(name, 8), (PRESETS / f"{name}.toml").read_text()
    peak = device.matrix_flops / device.matrix_efficiency * device.half_speedup
    device = replace(device, bandwidth=BANDWIDTH.parse(tomllib.loads(text)["device"]["memory_bandwidth"]) * _STREAMING)
    found = fit_matmuls(device, peak, newest(folder / "gemm" / "vllm", "gemm_perf"))
    device, rate = replace(device, tile_overhead=found["tile_overhead"]), peak * found["matrix"]
    found |= fit_attention(device, rate, newest(folder / "attention" / "vllm", "context_attention_perf"))
    found |= fit_experts(device, rate, newest(folder / "moe" / "vllm", "moe_perf"))
    nominal = BANDWIDTH.parse(tomllib.loads(text)["links"][0]["bandwidth"])
    return found, fit_link(device, nominal, newest(folder / "comm" / "nccl", "nccl_perf"))


if __name__ == "__main__":
    for preset, alike in SYSTEMS.items():
        print(preset)
        of_device, of_link = fit(preset, Path(sys.argv[1], f"{preset}_sxm"))
        print(" ", {key: float(f"{x:.3g}") for key, x in (of_device | of_link).items()})
        for file in (PRESETS / f"{x}.toml" for x in (preset, *alike) if "--write" in sys.argv):
            file.write_text(
                with_entries(with_entries(file.read_text(), "[device.efficiency]", of_device), "[[links]]", of_link)
            )

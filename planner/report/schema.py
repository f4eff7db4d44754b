"""The form of what a plan's record holds for reports. `docs/reports.md` describes it."""

from collections.abc import Mapping
from typing import Any

from shardwright.costmodel.simulator import Memory
from shardwright.planner.form import NUMBER, Unbounded
from shardwright.strategies.layout import PARTIAL

_MOST_CANDIDATES, _MOST_WINDOWS = 1000, 16
_FRAME = {"stages": int, "mesh": [int], "micro_batches": int}
_PRICED = {"axes": [str], "strategy": [[int]], "compute": NUMBER, "traffic": NUMBER, "saved_bytes": int}
_TENSOR = {"name": str, "shape": [int], "slice": [int], "tensor_map": [int], "axes": [int], "strided": bool}
_OP = {
    **_PRICED,
    "device_matrix": [int],
    "repeats": int,
    "inputs": [_TENSOR],
    "outputs": [_TENSOR],
    "parameters": [{"name": str, "weight_slices": int, "state_slices": int}],
    "collectives": [
        {"kind": str, "of": str, "phase": str, "ranks": int, "bytes": int, "times": int, "seconds": NUMBER}
    ],
    "recomputed": bool,
    "pinned": bool,
    "options": int,
    "alternatives": [_PRICED],
}

PHASES = {"F": "forward", "B": "backward", "W": "weight gradients", "U": "update"}
BOUNDS = ("ops", "traffic", "memory")
"""What a frame's bounds take in, one after another."""
TICKS = 1_000_000
"""In a step. Times within it are whole numbers of these."""

EXPLANATION = {
    "search": dict.fromkeys(("variables", "most_stages", "frames", "bounded", "solved", "simulated"), int),
    "baselines": [{"name": str, "memory": dict.fromkeys(Memory._fields, int)}],
    "candidates": [
        {**_FRAME, "name": str, "interleave": int, "schedule": str, "step_time": NUMBER, "peak_memory": int}
        | {"fits": bool, "simulated": bool}
    ],
    "runners_up": [{**_FRAME, "roles": [str], "bounds": [NUMBER]}],
    "windows": [[int]],
    "timeline": [{"stage": int, "phases": str, "micro_batches": [int], "starts": [int], "lengths": [int]}],
    "memory": {"stage": int, "activations": [int], "other": [int]},
    "seed": Unbounded(),
    "seeds": [{"op": str, "key": [Unbounded()], "rewritten": bool}],
    "kind_of_op": [int],
    "kinds": [_OP],
}


def contradiction(found: Mapping[str, Any]) -> str | None:
    """The path of a part that has the right types, but does not agree with the rest."""
    tensors = [(kind, x) for kind in found["kinds"] for x in (*kind["inputs"], *kind["outputs"])]
    holds = {
        "kind_of_op": all(0 <= x < len(found["kinds"]) for x in found["kind_of_op"]),
        "kinds": all(
            len(x["axes"]) == len(kind["axes"]) and all(PARTIAL <= dim < len(x["shape"]) for dim in x["axes"])
            for kind, x in tensors
        ),
        "runners_up": all(
            0 < len(x["bounds"]) <= len(BOUNDS) and len(x["roles"]) == len(x["mesh"]) for x in found["runners_up"]
        ),
        "candidates": 0 < len(found["candidates"]) <= _MOST_CANDIDATES
        and all(min(x["step_time"], x["peak_memory"]) >= 0 for x in found["candidates"]),
        "windows": len(found["windows"]) <= _MOST_WINDOWS
        and all(len(x) == 2 and x[0] < x[1] for x in found["windows"]),
        "timeline": all(
            set(x["phases"]) <= PHASES.keys()
            and len({len(x[key]) for key in ("phases", "micro_batches", "starts", "lengths")}) == 1
            for x in found["timeline"]
        ),
        "memory": len(found["memory"]["activations"]) == len(found["memory"]["other"]) > 0,
    }
    return next((f".explanation.{key}" for key, is_right in holds.items() if not is_right), None)

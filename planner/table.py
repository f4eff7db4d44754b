"""A plan as text: its modules, with repeated blocks folded, beside the baselines."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.planner.units import bytes_text, seconds_text

_MOST_ROWS = 24


def plan_text(record: Mapping[str, Any]) -> str:
    ranks, micro_batches = math.prod(record["mesh"]), record["micro_batches"]
    heading = f"Plan for {ranks} rank{'s' * (ranks > 1)} ({record['cluster']})"
    heading += f", mesh {' x '.join(map(str, record['mesh']))}" if len(record["mesh"]) > 1 else ""
    heading += f", {micro_batches} micro-batches" if micro_batches > 1 else ""
    parts = ", ".join(f"{kind} {seconds_text(x)}" for kind, x in record["seconds"].items() if x)
    plans = [{**record, "name": "this plan", "fits": True}, *record["baselines"]]
    times = [
        (
            x["name"],
            seconds_text(x["step_time"]),
            bytes_text(x["peak_memory"]),
            "" if x["fits"] else "does not fit",
        )
        for x in plans
    ]
    return "\n".join(
        [
            heading,
            "",
            *_columns(
                [
                    ("module", "op", "slices of each input", "weight", "state"),
                    *_module_rows(record["modules"]),
                ]
            ),
            "",
            *_columns([("predicted", "step time", "peak memory", ""), *times]),
            "",
            f"This plan: {parts or 'no work'}.",
            f"Gap to the best plan: at most {record['gap']:.1%}. Memory limit: {bytes_text(record['memory_limit'])}.",
        ]
    )


def _module_rows(modules: Sequence[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    def share(slices: int) -> str:
        return {0: "-", 1: "whole"}.get(slices, f"1/{slices}")

    alike: dict[tuple[str, ...], list[str]] = {}
    for row in modules:
        pattern = ".".join("*" if part.isdigit() else part for part in row["module"].split("."))
        strategy = " ".join(f"({','.join(map(str, cuts))})" for cuts in row["strategy"])
        key = (pattern, row["op"], strategy, share(row["weight_slices"]), share(row["state_slices"]))
        alike.setdefault(key, []).append(row["module"])
    rows = [
        (f"{pattern or '(model)'} x{len(paths)}" if len(paths) > 1 else paths[0] or "(model)", *rest)
        for (pattern, *rest), paths in alike.items()
    ]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 1 :] = [(f"and {len(rows) - _MOST_ROWS + 1} more: see the plan's file", "", "", "", "")]
    return rows


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

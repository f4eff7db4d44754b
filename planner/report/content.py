"""A report's content as plain data. It is the JSON form, and the other forms show it."""

import math
from collections.abc import Iterator
from typing import Any

from shardwright.common.schemas import plain
from shardwright.planner.plan.explanation import PHASES, TICKS, Explanation, MemoryOverStep
from shardwright.planner.plan.figures import MemoryByKind
from shardwright.planner.plan.schema import MeasuredModule, MeasuredStep, PlanRecord
from shardwright.planner.plan.table import (
    accuracy_text,
    layout_text,
    own_entry,
    parameters_text,
    prediction_text,
    rate_text,
)
from shardwright.planner.report import reasons, wording
from shardwright.planner.report.tree import folded_name, pattern, tree
from shardwright.planner.search.configurations import BASELINES

_FIGURES = ("cluster", "mesh", "stages", "micro_batches", "step_time", "peak_memory", "memory_limit", "fits", "gap")
_MEASURES: dict[str, Any] = {
    "predicted_seconds": sum,
    "measured_seconds": sum,
    "predicted_bytes": max,
    "measured_bytes": max,
}


def content(record: PlanRecord) -> dict[str, Any]:
    """A part for which the plan has no data is None."""
    explanation = record.explanation
    return {
        "format": "shardwright-report",
        "version": 1,
        "sentence": sentence(record),
        "job": _job(record),
        "prediction": f"{prediction_text(record)} {accuracy_text(record)}",
        "workload": plain(record.workload),
        "split": _split(record),
        "frame": wording.configuration(record),
        "parameters": record.model.parameters,
        "inputs": record.model.inputs,
        "ranks": record.ranks,
        **{key: getattr(record, key) for key in _FIGURES},
        "mfu": record.mfu,
        "rate": rate_text(record),
        "plans": list(_plans(record)),
        "seconds": plain(record.seconds),
        "memory": plain(record.memory),
        "remedies": record.remedies,
        "timeline": _timeline(record, explanation) if explanation else None,
        "memory_over_step": _memory(record.memory, explanation.memory) if explanation and record.memory else None,
        "search": _search(record, explanation) if explanation else None,
        "measured": _measured(record.measured) if record.measured else None,
        "seed": explanation.seed if explanation else None,
        "model": tree(record),
    }


def _job(record: PlanRecord) -> str:
    size, ranks = parameters_text(record.model.parameters), wording.counted(record.ranks, "rank")
    return f"{size} on {ranks} ({record.cluster})"


def _split(record: PlanRecord) -> str:
    split = layout_text(record) if record.layout else f"a mesh of {wording.mesh(record.mesh)}"
    return split + f", in {record.micro_batches} micro-batches" * (record.micro_batches > 1)


def sentence(record: PlanRecord) -> str:
    return f"{_job(record)}: {_split(record)}."


def _plans(record: PlanRecord) -> Iterator[dict[str, Any]]:
    """This plan and the baselines, with those that do not exist."""
    explanation, ranks = record.explanation, record.ranks
    memories = {x.name: x.memory for x in (explanation.baselines if explanation else ())} | {"this plan": record.memory}
    for plan in (own_entry(record), *record.baselines):
        slowness = plan.step_time / record.step_time if record.step_time else 1
        reason = reasons.for_baseline(plan.peak_memory, record.memory_limit, memories.get(plan.name))
        yield {
            **plain(plan),
            "slowness": slowness,
            "mfu": record.mfu / slowness if record.mfu is not None and slowness else None,
            "reason": "" if plan.fits else reason,
        }
    for name in (x for x in BASELINES if x not in {plan.name for plan in record.baselines}):
        reason, most = "Not priced for this plan.", explanation.search.most_stages if explanation else math.inf
        if name == "pipeline" and ranks == 1:
            reason = "One rank has no pipeline."
        elif name == "pipeline" and most < ranks:
            reason = f"Impossible: a stage per rank needs {ranks:,} blocks, and the model has {most:,}."
        absent = dict.fromkeys(("step_time", "peak_memory", "slowness", "mfu"))
        yield {"name": name, **absent, "fits": False, "reason": reason}


def _timeline(record: PlanRecord, explanation: Explanation) -> dict[str, Any]:
    tick, lanes = record.step_time / TICKS, []
    for stream in explanation.timeline:
        rows = zip(stream.phases, stream.micro_batches, stream.starts, stream.lengths, strict=True)
        tasks = [
            {"phase": PHASES[phase], "micro_batch": number if number >= 0 else None}
            | {"start": start * tick, "seconds": length * tick}
            for phase, number, start, length in rows
        ]
        lanes.append({"stage": stream.stage, "tasks": tasks})
    return {"windows": [[start * tick, stop * tick] for start, stop in explanation.windows], "stages": lanes}


def _memory(peak: MemoryByKind, course: MemoryOverStep) -> dict[str, Any]:
    lasting = {x: [getattr(peak, x)] * len(course.other) for x in ("weights", "gradients", "optimizer")}
    return {"stage": course.stage, "bytes": lasting | {"activations": course.activations, "other": course.other}}


def _search(record: PlanRecord, explanation: Explanation) -> dict[str, Any]:
    points = [(x.step_time, x.peak_memory) for x in explanation.candidates]
    candidates = [
        {
            **plain(x),
            "frame": wording.configuration(x),
            "on_frontier": not any(y != own and y[0] <= own[0] and y[1] <= own[1] for y in points),
        }
        for x, own in zip(explanation.candidates, points, strict=True)
    ]
    cost = record.search_cost
    runners_up = [
        {**plain(x), "frame": wording.configuration(x), "reason": reason, "why": reasons.for_configuration(reason)}
        | {"excesses": [bound / cost - 1 if cost else 0.0 for bound in x.bounds]}
        for x in explanation.runners_up
        for reason in [reasons.loss(x.bounds, cost)]
    ]
    return {
        **plain(explanation.search),
        "ops": len(record.ops),
        "seconds": record.search_seconds,
        "cost": cost,
        "candidates": candidates,
        "runners_up": runners_up,
    }


def _measured(measured: MeasuredStep) -> dict[str, Any]:
    """With repeated blocks' modules in one row, and the slowest first."""
    alike: dict[str, list[MeasuredModule]] = {}
    for row in measured.ops:
        alike.setdefault(pattern(row.module), []).append(row)
    rows: list[dict[str, Any]] = [
        {"module": folded_name([x.module for x in own]) or "(model)", "count": len(own)}
        | {key: fold(getattr(x, key) for x in own) for key, fold in _MEASURES.items()}
        for own in alike.values()
    ]
    rows.sort(key=lambda row: -row["measured_seconds"])
    return {"step_time": measured.step_time, "peak_memory": measured.peak_memory, "ops": rows}

"""A plan as text: its modules, with repeated blocks folded, beside the baselines."""

from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from shardwright.common.units import bytes_text, seconds_text
from shardwright.planner.plan.schema import BaselineEntry, ModuleEntry, PlanRecord

_MOST_ROWS, _MOST_IDLE = 24, 8
_LOWERED = {
    "residual": "a {} residual stream",
    "reduction": "gradients reduced in {}",
    "float8": "float8 matmuls",
}


def plan_text(record: PlanRecord) -> str:
    ranks, micro_batches = record.ranks, record.micro_batches
    heading = f"Plan for {ranks} rank{'s' * (ranks > 1)} ({record.cluster})"
    heading += f", {record.stages} stages" if record.stages > 1 else ""
    heading += f", mesh {' x '.join(map(str, record.mesh))}" if len(record.mesh) > 1 else ""
    heading += f", {micro_batches} micro-batches" if micro_batches > 1 else ""
    parts = ", ".join(f"{kind} {seconds_text(x)}" for kind, x in asdict(record.seconds).items() if x)
    plans = [own_entry(record), *record.baselines]
    times = [
        (
            x.name,
            seconds_text(x.step_time),
            bytes_text(x.peak_memory),
            "" if x.fits else "does not fit",
        )
        for x in plans
    ]
    return "\n".join(
        [
            heading,
            prediction_text(record),
            *([f"Layout: {layout_text(record)}"] if record.layout else []),
            "",
            *columns(
                [
                    ("module", "op", "shards of each input", "weight", "state"),
                    *_module_rows(record.modules),
                ]
            ),
            "",
            *columns([("predicted", "step time", "peak memory", ""), *times]),
            "",
            f"This plan, as predicted: {parts or 'no work'}.",
            accuracy_text(record),
            *_figures(record),
            f"Gap to the best plan: at most {record.gap:.1%}. Memory limit: {bytes_text(record.memory_limit)}.",
        ]
    )


def own_entry(record: PlanRecord) -> BaselineEntry:
    """The plan as a row among its baselines."""
    return BaselineEntry("this plan", record.step_time, record.peak_memory, record.fits)


def parameters_text(count: int) -> str:
    unit, letter = next(((x, letter) for x, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")) if count >= x), (0, ""))
    return f"{count / unit:.{1 + (count < 10 * unit)}f}{letter} parameters" if unit else f"{count:,} parameters"


def workload_text(record: PlanRecord) -> str:
    """The model, batch, row length, type and optimizer."""
    size, known = parameters_text(record.model.parameters), record.workload
    words = [f"{known.model} ({size})" if known and known.model else f"a model of {size}"]
    if shape := next(filter(None, record.model.inputs), None):
        rows, *row = shape
        each = f"{row[0]:,} tokens" if row and record.tokens_per_second else f"shape {' x '.join(map(str, row))}"
        words.append(f"a batch of {rows:,} row{'s' * (rows != 1)}" + f" of {each}" * bool(row))
    if known:
        words += [
            known.dtype,
            *(_LOWERED[x].format(known.dtype) for x in known.lowered),
            known.optimizer or "inference",
        ]
    return printable(", ".join(words if known else [*words, "and a type and optimizer that the plan's file omits"]))


def prediction_text(record: PlanRecord) -> str:
    return f"Times and memory are predicted for {workload_text(record)}."


def accuracy_text(record: PlanRecord) -> str:
    """Whose kernels the prediction assumes, and how far real steps have been from such predictions."""
    text = printable("The prediction assumes " + (record.kernels or "Shardwright's own kernels") + ".")
    if record.step_time_range:
        least, most = map(seconds_text, record.step_time_range)
        text += f" By its errors on runs that it was not fitted to, a real step takes {least} to {most}."
    return text


def printable(text: str) -> str:
    """With control characters spelled out, so that a name can neither break a line nor steer a terminal."""
    return text if text.isprintable() else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def layout_text(record: PlanRecord) -> str:
    if (layout := record.layout) is None:
        return ""
    uses = ("data", "expert", "context", "tensor", "pipeline", "replicated")
    degrees = [f"{name} {degree}" for name in uses if (degree := getattr(layout, name)) not in (1, None)]
    others = "; ".join(f"{x.axis} {x.length} is {x.use} in {x.share:.0%} of the work" for x in layout.mixed or ())
    words = [
        (" x ".join(degrees) or "one device") + f" ({others})" * bool(others),
        *[f"ZeRO {layout.zero}"] * (layout.zero > 0),
        *[f"experts over {layout.all_to_all} ranks by all-to-all"] * bool(layout.all_to_all),
        *[f"ring attention over {layout.ring} ranks"] * bool(layout.ring),
        *[f"matmuls in {record.matmul_pieces} pieces beside their collectives"] * bool(record.matmul_pieces),
        *["optimizer state in host memory"] * bool(record.offload),
    ]
    if record.stages > 1:
        words += [
            f"{record.schedule} schedule",
            *[f"{record.interleave} chunks a stage"] * (record.interleave > 1),
        ]
    if idle := layout.idle:
        shown = " ".join(map(str, idle[:_MOST_IDLE])) + f" and {len(idle) - _MOST_IDLE} more" * (len(idle) > _MOST_IDLE)
        words.append(f"no work for rank{'s' * (len(idle) > 1)} {shown}" + " of each stage" * (record.stages > 1))
    levels = [f"{name} in {count}" for name, count in layout.recompute.items() if name != "none"]
    return ", ".join(words + [f"recompute {' and '.join(levels)} of {len(record.blocks)} blocks"] * bool(levels))


def rate_text(record: PlanRecord) -> str:
    rate, unit = (
        (record.tokens_per_second, "tokens") if record.tokens_per_second else (record.samples_per_second, "samples")
    )
    return f"{rate:,.0f} {unit}/s" if rate else ""


def _figures(record: PlanRecord) -> Iterator[str]:
    if record.memory:
        yield f"Fullest rank: {', '.join(f'{kind} {bytes_text(x)}' for kind, x in asdict(record.memory).items() if x)}."
    if record.host_memory:
        yield f"It keeps {bytes_text(record.host_memory)} of optimizer state in its host's memory."
    if record.mfu is not None:
        yield ", ".join(filter(None, (f"Predicted MFU {record.mfu:.1%}", rate_text(record)))) + "."


def _module_rows(modules: Sequence[ModuleEntry]) -> list[tuple[str, ...]]:
    def share(shards: int) -> str:
        return {0: "-", 1: "whole"}.get(shards, f"1/{shards}")

    alike: dict[tuple[str, ...], list[str]] = {}
    for row in modules:
        pattern = ".".join("*" if part.isdigit() else part for part in row.module.split("."))
        strategy = " ".join(f"({','.join(map(str, cuts))})" for cuts in row.strategy)
        key = (pattern, row.op, strategy, share(row.weight_shards), share(row.state_shards))
        alike.setdefault(key, []).append(row.module)
    rows = [
        (f"{pattern or '(model)'} x{len(paths)}" if len(paths) > 1 else paths[0] or "(model)", *rest)
        for (pattern, *rest), paths in alike.items()
    ]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 1 :] = [(f"and {len(rows) - _MOST_ROWS + 1} more: see the plan's file", "", "", "", "")]
    return rows


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

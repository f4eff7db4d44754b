"""`shardwright plan`: one plan, or a table that compares clusters and batch sizes."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from shardwright.api import clusters
from shardwright.api.rehearsal import rehearse as rehearsed
from shardwright.common.errors import DoesNotFit, ShardwrightError
from shardwright.common.units import bytes_text, duration_text, parse_count, seconds_text
from shardwright.launch.cli.options import (
    Adapter,
    AsJson,
    BaseDtype,
    ClipNorm,
    Device,
    Dtype,
    Fixed,
    LoraAlpha,
    LoraDropout,
    LoraRank,
    LoraTargets,
    MatmulDtype,
    MemoryLimit,
    MicroBatches,
    Model,
    Offload,
    OptimizerChoice,
    PlanChoice,
    ReduceDtype,
    ReportFile,
    ResidualDtype,
    SearchTime,
    Seed,
    SeqLen,
    Shard,
    TrustRemoteCode,
    library_arguments,
    model_and_lora,
    numbers_in,
    words_in,
)
from shardwright.launch.cli.planning import JobPlanner, check_report
from shardwright.launch.cli.remedies import PlannedJob
from shardwright.planner.plan.file import data_of
from shardwright.planner.plan.plan import Plan
from shardwright.planner.plan.table import columns, layout_text, prediction_text, printable, rate_text
from shardwright.runtime.job import launcher

_LEFT_TO_THE_FILE = (
    *("tensors", "format", "version", "model", "modules"),
    *("blocks", "ops", "hubs", "parameters", "explanation"),
)
_CLUSTER_HELP = "A TOML file, h100:64 or local:4; or a list to compare, such as h100:64,128 or a100:8,h100:4."


class _Answer(NamedTuple):
    job: PlannedJob
    plan: Plan | str
    """Or why there is none."""
    tokens: int | None
    price: float | None

    @property
    def fits(self) -> bool:
        return isinstance(self.plan, Plan) and self.plan.record.fits

    @property
    def totals(self) -> dict[str, float]:
        """The hours for the tokens and their cost, where those are asked for. With no tokens, the cost of an hour."""
        if isinstance(self.plan, str):
            return {}
        hourly, rate = (self.price or 0) * self.job.cluster.devices, self.plan.record.tokens_per_second
        if self.tokens is None:
            return {} if self.price is None else {"cost_per_hour": hourly}
        if not rate:
            raise ShardwrightError("--tokens is for a model whose first input is rows of tokens. Leave it out.")
        hours = self.tokens / rate / 3600
        return {"hours": hours} | ({} if self.price is None else {"cost": hours * hourly})

    def figures(self) -> dict[str, Any]:
        if isinstance(self.plan, str):
            return {"cluster": self.job.cluster.name, "fits": False, "reason": self.plan}
        return {key: x for key, x in data_of(self.plan.record).items() if key not in _LEFT_TO_THE_FILE} | self.totals

    def sentence(self) -> str:
        totals, parts = self.totals, []
        if "hours" in totals:
            parts.append(f"{self.tokens:,} tokens are predicted to take {duration_text(totals['hours'] * 3600)}")
        parts += [f"cost {totals['cost']:,.2f}"] if "cost" in totals else []
        parts += [f"An hour costs {totals['cost_per_hour']:,.2f}"] if "cost_per_hour" in totals else []
        priced = f" at {self.price:g} for a device and an hour" if self.price is not None else ""
        return f"\n{' and '.join(parts)}{priced}." if parts else ""


def plan_command(
    context: typer.Context,
    model: Model = None,
    cluster: Annotated[list[str] | None, typer.Option(help=_CLUSTER_HELP)] = None,
    batch_size: Annotated[
        list[str] | None, typer.Option(metavar="ROWS", help="Per step, over all ranks; or a list, such as 8,16.")
    ] = None,
    seq_len: SeqLen = None,
    tokens: Annotated[str | None, typer.Option(help="Give the hours for so many tokens, such as 50M.")] = None,
    price: Annotated[
        list[str] | None, typer.Option(help="Of a device for an hour; or a list, one for each kind of cluster.")
    ] = None,
    inference: Annotated[
        bool, typer.Option("--inference", help="Plan generation, with a cache of --seq-len tokens for each row.")
    ] = False,
    lora: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_targets: LoraTargets = None,
    lora_dropout: LoraDropout = None,
    adapter: Adapter = None,
    base_dtype: BaseDtype = None,
    optimizer: OptimizerChoice = "adamw",
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Save the plan to this file.")] = None,
    report: ReportFile = None,
    plan: PlanChoice = None,
    fix: Fixed = None,
    search_time: SearchTime = None,
    shard: Shard = None,
    memory_limit: MemoryLimit = None,
    micro_batches: MicroBatches = None,
    clip_norm: ClipNorm = None,
    dtype: Dtype = None,
    residual_dtype: ResidualDtype = None,
    reduce_dtype: ReduceDtype = None,
    matmul_dtype: MatmulDtype = None,
    offload: Offload = None,
    device: Device = "auto",
    seed: Seed = 0,
    trust_remote_code: TrustRemoteCode = False,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Also build and verify what the ranks would run.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Plan training or generation, without weights and without starting ranks."""
    check_report(report, output, plan)
    specs = [x for own in cluster or [f"local:{launcher.announced_size()}"] for x in clusters.expand(own)]
    sizes, prices, count = _sizes(batch_size), _prices(price, specs), tokens and parse_count(tokens, "--tokens")
    if (output or report or rehearse) and len(specs) * len(sizes) > 1:
        flag = "-o saves" if output else "--report explains" if report else "--rehearse builds"
        many = f"the cluster has {len(specs)} sizes" if specs[1:] else f"there are {len(sizes)} batch sizes"
        raise ShardwrightError(f"{flag} one plan, but {many}. Name one of them.")
    name, wanted = model_and_lora(context.params)
    planner = JobPlanner(name, context.params, library_arguments(context) | {"cluster": None})
    jobs = [(planner.job(spec, rows, wanted), prices[spec]) for spec in specs for rows in sizes]
    if len(jobs) > 1:
        rows = [_Answer(job, _plan_or_reason(planner, job), count or None, own) for job, own in jobs]
        text = json.dumps(_comparison_data(rows)) if as_json else _comparison_text(rows)
    else:
        ((job, own),) = jobs
        try:
            made = planner.plan(job)
        except DoesNotFit as error:
            raise planner.explained(job, error, report) from None
        priced = _Answer(job, made, count or None, own)
        figures, text = priced.figures(), f"{made}{priced.sentence()}"
        for file, write in ((output, made.save), (report, made.report)):
            if file is not None and launcher.announced_rank() == 0:
                write(file)
        if rehearse:
            found = rehearsed(planner.analysed(job)[0], made, job.cluster.target, seed)
            figures, text = figures | {"start_seconds": found.start_seconds}, f"{text}\n\n{found}"
        text = json.dumps(figures) if as_json else text
    if launcher.announced_rank() == 0:
        print(text)


def _sizes(given: list[str] | None) -> Sequence[int | None]:
    words = words_in(given)
    if given and not (words and all(x.isdecimal() and len(x) < 100 and int(x) and x[0] != "0" for x in words)):
        raise ShardwrightError(f"--batch-size is {','.join(given)!r}. Give whole numbers from 1 up, such as 8 or 8,16.")
    return list(dict.fromkeys(map(int, words))) or [None]


def _prices(given: list[str] | None, specs: Sequence[str]) -> dict[str, float | None]:
    kinds = list(dict.fromkeys(clusters.with_count(x, 1) for x in specs))
    prices: Sequence[float | None] = numbers_in(given, "--price", "2.5") or [None]
    if len(prices) not in (1, len(kinds)):
        raise ShardwrightError(
            f"--price has {len(prices)} numbers for {len(kinds)} kinds of cluster. Give one for all or one for each, "
            "with a point before any decimals."
        )
    return {x: prices[kinds.index(clusters.with_count(x, 1)) % len(prices)] for x in specs}


def _plan_or_reason(planner: JobPlanner, job: PlannedJob) -> Plan | str:
    planner.analysed(job)  # a fault of the model's is one of all rows
    try:
        return planner.plan(job)
    except ShardwrightError as error:
        return str(error).partition("; or use")[0]


def _fewest(rows: Sequence[_Answer]) -> int | None:
    return min((x.job.cluster.devices for x in rows if x.fits), default=None)


def _comparison_data(rows: Sequence[_Answer]) -> dict[str, Any]:
    found = [{"devices": x.job.cluster.devices, "batch_size": x.job.rows, **x.figures()} for x in rows]
    return {"scaling": found, "fewest_devices": _fewest(rows)}


def _comparison_text(rows: Sequence[_Answer]) -> str:
    names = {
        "cluster": len({clusters.with_count(x.job.spec, 1) for x in rows}) > 1,
        "devices": True,
        "batch": len({x.job.rows for x in rows}) > 1,
        **dict.fromkeys(("step time", "peak memory", "MFU", "rate"), True),
        **{name.replace("_", " "): True for x in rows for name in x.totals},
        **dict.fromkeys(("gap", "layout"), True),
    }
    shown = [name for name, is_shown in names.items() if is_shown]
    table = [shown, *([cells.get(name, "-") for name in shown] for cells in map(_cells, rows))]
    plans = [x.plan for x in rows if isinstance(x.plan, Plan)]
    heading = [*dict.fromkeys(prediction_text(x.record) for x in plans), *[""] * bool(plans)]
    verdicts = [f"The fewest of these that fit: {_fewest(rows)}." if _fewest(rows) else "None of these fits."]
    if len(fitting := [x for x in rows if x.fits and "cost" in x.totals]) > 1:
        best = min(fitting, key=lambda x: x.totals.get("cost", math.inf))
        verdicts.append(f"The cheapest: {printable(best.job.spec)}, with a batch of {best.job.rows}.")
    return "\n".join([*heading, *columns(table), "", *verdicts])


def _cells(row: _Answer) -> dict[str, str]:
    cells = {"cluster": printable(row.job.spec), "devices": str(row.job.cluster.devices), "batch": str(row.job.rows)}
    if isinstance(row.plan, str):
        return cells | {"layout": row.plan}
    record = row.plan.record
    return cells | {
        "step time": seconds_text(record.step_time),
        "peak memory": bytes_text(record.peak_memory),
        "MFU": f"{record.mfu:.1%}",
        "rate": rate_text(record),
        **{name.replace("_", " "): f"{x:,.2f}" for name, x in row.totals.items()},
        "gap": f"{record.gap:.1%}",
        "layout": "does not fit: " * (not record.fits) + layout_text(record),
    }

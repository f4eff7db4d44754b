"""`shardwright train`."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardwright.graph.optim import AdamW
from shardwright.launch import api
from shardwright.launch.options import (
    AsJson,
    BatchSize,
    ClipNorm,
    Device,
    Dtype,
    Fixed,
    JobCluster,
    MemoryLimit,
    MicroBatches,
    Model,
    PlanChoice,
    ReportFile,
    SearchTime,
    Seed,
    SeqLen,
    Shard,
    Weights,
    first_batch,
    library_arguments,
)
from shardwright.launch.planning import check_report
from shardwright.launch.starting import Ranks, start_ranks
from shardwright.launch.train import train as train_loop
from shardwright.launch.workload import load_workload
from shardwright.runtime.world import world


def train(
    context: typer.Context,
    model: Model = None,
    ranks: Ranks = None,
    data: Annotated[Path | None, typer.Option(help="A UTF-8 text file. Default: Python's documentation.")] = None,
    steps: Annotated[int, typer.Option(min=1)] = 100,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    lr: Annotated[float | None, typer.Option(min=0, help="AdamW's learning rate.")] = None,
    weights: Weights = None,
    cluster: JobCluster = None,
    plan: PlanChoice = None,
    fix: Fixed = None,
    search_time: SearchTime = None,
    shard: Shard = None,
    memory_limit: MemoryLimit = None,
    micro_batches: MicroBatches = None,
    clip_norm: ClipNorm = None,
    on_nonfinite: Annotated[str, typer.Option(help="raise or skip.")] = "raise",
    dtype: Dtype = None,
    device: Device = "auto",
    seed: Seed = 0,
    profile: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a trace of one step, and measured times, to this folder.")
    ] = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Plan and train, with AdamW."""
    check_report(report, plan)
    start_ranks(context)
    job = world()
    if job.rank == 0 and not as_json:
        print("Loading the model, planning and compiling...", file=sys.stderr, flush=True)
    workload = job.together("train", lambda: load_workload(model, data, batch_size, seq_len, seed, runs=True))[0]
    first, optimizer = first_batch(workload), AdamW(workload.lr if lr is None else lr)
    step = api.parallelize(workload.module, first, optimizer=optimizer, **library_arguments(context))
    batches = itertools.chain([first], workload.batches)
    del workload  # the step has its own copy of the weights
    if report is not None and job.rank == 0:
        step.plan.report(report)
    train_loop(step, batches, steps, as_json, profile)
    if report is not None and profile is not None and job.rank == 0:
        step.plan.report(report)  # now with what was measured

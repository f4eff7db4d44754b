"""The `shardwright` command."""

import runpy
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import shardwright
from shardwright.api.check import check, verdict
from shardwright.api.measuring.calibrate import calibrate
from shardwright.common.errors import ShardwrightError, ShardwrightWarning
from shardwright.graph.optim import AdamW
from shardwright.launch.cli import terminal
from shardwright.launch.cli.doctor import examine, self_test_report
from shardwright.launch.cli.exporting import export
from shardwright.launch.cli.generate_command import generate
from shardwright.launch.cli.options import (
    BatchSize,
    Device,
    Dtype,
    Fixed,
    JobCluster,
    MemoryLimit,
    MicroBatches,
    Model,
    PlanChoice,
    PlanFile,
    ReportFile,
    SearchTime,
    Seed,
    SeqLen,
    Shard,
    TrustRemoteCode,
    Weights,
    library_arguments,
)
from shardwright.launch.cli.plan_command import plan_command
from shardwright.launch.cli.planning import check_report
from shardwright.launch.cli.starting import Hostfile, Hosts, MaxRestarts, Ranks, Timeout, start_ranks
from shardwright.launch.cli.train_command import train
from shardwright.launch.ranks import spawn
from shardwright.launch.train.workload import first_batch, load_workload
from shardwright.planner.plan.plan import Plan
from shardwright.planner.report.diff import diff
from shardwright.planner.report.explain import explain
from shardwright.runtime import waiting
from shardwright.runtime.job import faults, launcher
from shardwright.runtime.job.world import world

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"shardwright {shardwright.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Split a model written for one device over MPI ranks, and train it."""


app.command()(train)
app.command("plan")(plan_command)


@app.command("explain")
def explain_command(
    plan: PlanFile,
    pattern: Annotated[
        str | None, typer.Argument(help="A module, a glob such as 'blocks.*.up', or a kind of op.")
    ] = None,
    report: ReportFile = None,
) -> None:
    """Say why a plan splits its ops as it does."""
    check_report(report, plan)
    loaded = Plan.load(plan)
    print(explain(loaded.record, pattern))
    if report is not None:
        loaded.report(report)


@app.command("diff")
def diff_command(a: PlanFile, b: PlanFile) -> None:
    """Show what differs between two plans, and what that costs."""
    print(diff(Plan.load(a).record, Plan.load(b).record, (str(a), str(b))))


@app.command("check")
def check_command(
    context: typer.Context,
    model: Model = None,
    ranks: Ranks = None,
    hosts: Hosts = None,
    hostfile: Hostfile = None,
    timeout: Timeout = None,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    weights: Weights = None,
    cluster: JobCluster = None,
    plan: PlanChoice = None,
    fix: Fixed = None,
    search_time: SearchTime = None,
    shard: Shard = None,
    memory_limit: MemoryLimit = None,
    micro_batches: MicroBatches = None,
    dtype: Dtype = None,
    device: Device = "auto",
    seed: Seed = 0,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Compare a plan's results and gradients with one device's, and name the first op that differs."""
    start_ranks(context)
    job = world()
    load = partial(
        load_workload, model, None, batch_size, seq_len, seed, runs=True, trust_remote_code=trust_remote_code
    )
    workload = job.together("check", waiting.at_length()(load))[0]
    options = {"optimizer": AdamW(workload.lr), **library_arguments(context)}
    with waiting.at_length():
        made, differences = check(workload.module, first_batch(workload), options)
    if job.rank == 0:
        print(f"{made}\n\n{verdict(differences)}")
    raise typer.Exit(any(x.matters for x in differences))


app.command()(export)
app.command()(generate)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(help="A Python script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    ranks: Ranks = None,
    hosts: Hosts = None,
    hostfile: Hostfile = None,
    timeout: Timeout = None,
    max_restarts: MaxRestarts = 0,
) -> None:
    """Run a script on every rank."""
    if not script.is_file():
        raise ShardwrightError(f"there is no script {script}. Check the path.")
    start_ranks(context)
    world()  # once MPI is up, a rank that ends early cannot leave the others waiting for it
    sys.argv = [str(script), *(arguments or ())]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except (EOFError, BrokenPipeError) as error:  # typer would hide these
        faults.end_job(error)


@app.command()
def doctor(
    context: typer.Context,
    ranks: Ranks = None,
    hosts: Hosts = None,
    hostfile: Hostfile = None,
    timeout: Timeout = None,
    self_test: Annotated[bool, typer.Option("--self-test", help="Also try every kind of GPU kernel.")] = False,
) -> None:
    """Report MPI, the compiler, BLAS, GPUs and the transport, with a remedy for whatever is missing."""
    start_ranks(context)
    with waiting.at_length():
        findings = examine(world())
    if world().rank == 0:
        print("\n".join(map(str, findings)), flush=True)
    if self_test:
        with waiting.at_length():
            lines, passes = self_test_report(world())
        if world().rank == 0:
            print("", *lines, sep="\n", flush=True)
        if not passes:
            raise ShardwrightError("the self-test failed. Jobs will leave out what failed, or be refused.")


@app.command("calibrate")
def calibrate_command(
    context: typer.Context,
    ranks: Ranks = None,
    hosts: Hosts = None,
    hostfile: Hostfile = None,
    timeout: Timeout = None,
    output: Annotated[Path, typer.Option("-o", "--output", help="The cluster file to write.")] = Path("cluster.toml"),
    device: Device = "auto",
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Measure the ranks' devices and the links between them, and write a cluster file."""
    start_ranks(context)
    job = world()

    def report(progress: str) -> None:
        if job.rank == 0:
            print(progress, file=sys.stderr, flush=True)

    with waiting.at_length():
        text = calibrate(job, output, device, force, report)
    if job.rank == 0:
        print(text, flush=True)
    report(f"Wrote {output}. Pass it to `train` or `plan` as --cluster.")


def main() -> None:
    usual = warnings.formatwarning

    def plain(message: Any, category: type[Warning], *rest: Any, **named: Any) -> str:
        return (
            f"shardwright: {message}\n" if category is ShardwrightWarning else usual(message, category, *rest, **named)
        )

    warnings.formatwarning = plain
    terminal.spell_out_missing_characters()
    arguments = spawn.own_arguments()
    try:
        app(arguments, prog_name="shardwright", obj=arguments)
    except ShardwrightError as error:
        if launcher.announced_size() > 1:
            faults.end_job(error)
        print(f"shardwright: error: {error}", file=sys.stderr)
        sys.exit(faults.USER_MISTAKE)

"""The flags of `shardwright train`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shardwright.common.errors import ShardwrightError, warn
from shardwright.launch.cli.options import (
    Adapter,
    AsJson,
    BaseDtype,
    BatchSize,
    ClipNorm,
    Device,
    Dtype,
    Fixed,
    JobCluster,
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
    Weights,
    library_arguments,
    words_in,
)
from shardwright.launch.cli.planning import check_report
from shardwright.launch.cli.settings_file import SettingsFile, settle_alternatives
from shardwright.launch.cli.starting import Hostfile, Hosts, MaxRestarts, Ranks, Timeout, start_ranks
from shardwright.launch.cli.training import DPO_BETA, KEEP, SAMPLE_TOKENS, SAVE_EVERY, STEPS, TrainingJob
from shardwright.launch.train.data.choice import Overlong, flag
from shardwright.launch.train.data.locations import Format
from shardwright.launch.train.schedule import USUAL_WEIGHT_DECAY, Decay
from shardwright.launch.train.trackers import check_trackers

_NEEDS = {
    **dict.fromkeys(("save_every", "keep", "resume", "max_restarts", "log_to"), ("output",)),
    **dict.fromkeys(("data_format", "data_weights", "data_split"), ("data",)),
    **dict.fromkeys(("eval_data_format", "eval_data_split"), ("eval_data",)),
    "eval_every": ("eval_data", "eval_split", "sample_prompt"),
    "eval_batches": ("eval_data", "eval_split"),
    "sample_tokens": ("sample_prompt",),
    "prompt_field": ("completion_field", "chosen_field"),
    "completion_field": ("prompt_field",),
    "chosen_field": ("rejected_field",),
    "rejected_field": ("chosen_field",),
}
_KINDS = ("text_field", "completion_field", "messages_field", "chosen_field")
_DATA_HELP = (
    "A file of records, text or token ids; a folder, a glob, or a data set on the Hub. May be repeated. "
    "Default: Python's documentation."
)


def train(
    context: typer.Context,
    model: Model = None,
    config: SettingsFile = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show some rows, the data's size and the run's time.")
    ] = False,
    ranks: Ranks = None,
    hosts: Hosts = None,
    hostfile: Hostfile = None,
    data: Annotated[list[str] | None, typer.Option(help=_DATA_HELP)] = None,
    data_weights: Annotated[
        list[str] | None, typer.Option(help="Each --data's share of the records, as in 3,1.")
    ] = None,
    data_split: Annotated[str | None, typer.Option(help="Of a folder or a data set. Default: train.")] = None,
    data_format: Annotated[
        Format | None, typer.Option(help="What --data holds. Default: what its extension says.")
    ] = None,
    token_dtype: Annotated[
        Literal["uint8", "uint16", "uint32", "int32", "int64"] | None,
        typer.Option(help="The type of a .bin file's ids."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face name or folder, or bytes. Default: the model's own.")
    ] = None,
    text_field: Annotated[str | None, typer.Option(help="The field of a record that holds a document.")] = None,
    prompt_field: Annotated[list[str] | None, typer.Option(help="A field of the prompt. May be repeated.")] = None,
    completion_field: Annotated[str | None, typer.Option(help="The field that is learned after the prompt.")] = None,
    messages_field: Annotated[str | None, typer.Option(help="The field that holds a chat.")] = None,
    chosen_field: Annotated[str | None, typer.Option(help="The better answer of a preference pair.")] = None,
    rejected_field: Annotated[str | None, typer.Option(help="The worse answer.")] = None,
    ignore_field: Annotated[list[str] | None, typer.Option(help="A field to leave out. May be repeated.")] = None,
    overlong: Annotated[
        Overlong | None,
        typer.Option(help="What to do with a chat or a prompt that is longer than a row. Default: stop."),
    ] = None,
    packing: Annotated[bool, typer.Option(help="Whether records share rows.")] = True,
    steps: Annotated[int | None, typer.Option(min=1, help=f"In all, with a resumed run's. Default: {STEPS}.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Passes over the data, in the place of --steps.")] = None,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    lora: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_targets: LoraTargets = None,
    lora_dropout: LoraDropout = None,
    adapter: Adapter = None,
    base_dtype: BaseDtype = None,
    dpo_beta: Annotated[float | None, typer.Option(help=f"For preference pairs. Default: {DPO_BETA}.")] = None,
    optimizer: OptimizerChoice = "adamw",
    weight_decay: Annotated[
        float | None, typer.Option(min=0, help=f"It spares norms and biases. Default: {USUAL_WEIGHT_DECAY}.")
    ] = None,
    betas: Annotated[str | None, typer.Option(help="Such as 0.9,0.95; or the momentum of sgd and muon.")] = None,
    lr: Annotated[float | None, typer.Option(min=0, help="The learning rate.")] = None,
    lr_schedule: Annotated[Decay, typer.Option(help="After the warm-up.")] = "constant",
    final_lr: Annotated[float | None, typer.Option(min=0, help="Where a decay ends. Default: 0.")] = None,
    warmup_steps: Annotated[int, typer.Option(min=0, help="Steps over which the learning rate rises to --lr.")] = 0,
    eval_data: Annotated[list[str] | None, typer.Option(help="As --data, for the evaluation loss.")] = None,
    eval_data_split: Annotated[str | None, typer.Option(help="Default: validation, or else test.")] = None,
    eval_data_format: Annotated[Format | None, typer.Option(help="As --data-format, for --eval-data.")] = None,
    eval_split: Annotated[float | None, typer.Option(help="Or a share to hold out of --data, such as 0.05.")] = None,
    eval_every: Annotated[int | None, typer.Option(min=1, help="Steps. Default: only at the end.")] = None,
    eval_batches: Annotated[int | None, typer.Option(min=1, help="The most to evaluate on. Default: all.")] = None,
    sample_prompt: Annotated[
        list[str] | None, typer.Option(help="A prompt to continue at each evaluation. May be repeated.")
    ] = None,
    sample_tokens: Annotated[int | None, typer.Option(min=1, help=f"At most. Default: {SAMPLE_TOKENS}.")] = None,
    log_to: Annotated[list[str] | None, typer.Option(help="tensorboard, wandb or mlflow. May be repeated.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder for checkpoints and metrics.")] = None,
    save_every: Annotated[int | None, typer.Option(min=1, help=f"Steps. Default: {SAVE_EVERY}.")] = None,
    keep: Annotated[int | None, typer.Option(min=1, help=f"Checkpoints to keep. Default: {KEEP}.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --output, if it has one.")] = False,
    max_restarts: MaxRestarts = 0,
    timeout: Timeout = None,
    weights: Weights = None,
    trust_remote_code: TrustRemoteCode = False,
    cluster: JobCluster = None,
    plan: PlanChoice = None,
    fix: Fixed = None,
    search_time: SearchTime = None,
    tune: Annotated[bool, typer.Option("--tune", help="Time the best few plans, and take the fastest.")] = False,
    shard: Shard = None,
    memory_limit: MemoryLimit = None,
    micro_batches: MicroBatches = None,
    clip_norm: ClipNorm = None,
    on_nonfinite: Annotated[str, typer.Option(help="raise or skip.")] = "raise",
    dtype: Dtype = None,
    residual_dtype: ResidualDtype = None,
    reduce_dtype: ReduceDtype = None,
    matmul_dtype: MatmulDtype = None,
    offload: Offload = None,
    device: Device = "auto",
    seed: Seed = 0,
    profile: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a trace of one step, and measured times, to this folder.")
    ] = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Plan and train."""
    settle_alternatives(context)
    check_report(report, context.params["plan"])
    _check_flags(context.params)
    job = TrainingJob(context.params, library_arguments(context))
    if dry_run:
        return job.preview()
    start_ranks(context)
    raise typer.Exit(job.run())


def _check_flags(given: Mapping[str, Any]) -> None:
    for name, needed in _NEEDS.items():
        if given[name] and not any(given[other] for other in needed):
            raise ShardwrightError(f"{flag(name)} needs {' or '.join(map(flag, needed))}. Pass that too, or neither.")
    if len(kinds := [flag(x) for x in _KINDS if given[x]]) > 1:
        raise ShardwrightError(f"{' and '.join(kinds)} name different kinds of record. Pass only one of them.")
    if given["eval_split"] is not None:
        if not 0 < given["eval_split"] < 1:
            raise ShardwrightError(
                f"--eval-split is {given['eval_split']:g}. Give a share between 0 and 1, such as 0.05."
            )
        if given["eval_data"]:
            raise ShardwrightError("--eval-data and --eval-split both say what to evaluate on. Leave one out.")
    if given["steps"] and given["epochs"]:
        raise ShardwrightError("--steps and --epochs both say how long to train. Leave one out.")
    if given["final_lr"] is not None and given["lr_schedule"] == "constant":
        raise ShardwrightError("--final-lr is where a decay ends. Pass --lr-schedule linear or cosine too.")
    if given["dpo_beta"] is not None and not 0 < given["dpo_beta"] < math.inf:
        raise ShardwrightError(f"--dpo-beta is {given['dpo_beta']:g}. Give a number above 0, such as {DPO_BETA}.")
    if given["dry_run"] and (given["hosts"] or given["hostfile"]) and not given["cluster"]:
        raise ShardwrightError("--dry-run starts no ranks, so it cannot measure other hosts. Pass --cluster too.")
    check_trackers(words_in(given["log_to"]))
    if not given["epochs"] and given["warmup_steps"] > (steps := given["steps"] or STEPS):
        warn(f"--warmup-steps is above --steps ({steps}), so the learning rate does not reach --lr.")

"""The arguments and flags that several commands share."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwright.common.errors import ShardwrightError
from shardwright.frontends.lora import BaseType, Lora
from shardwright.launch.train.adapting import base_of
from shardwright.launch.train.schedule import OptimizerName
from shardwright.planner.problem.fixing import parse_fix

_MODEL_HELP = (
    "A Hugging Face name, folder or config.json; a preset such as llama3-8b; or file.py:factory. "
    "Default: a small byte-level GPT."
)
Model = Annotated[str | None, typer.Argument(help=_MODEL_HELP, metavar="[MODEL]", show_default=False)]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Rows per step, over all ranks.")]
SeqLen = Annotated[int | None, typer.Option(min=2, help="Tokens per row.")]
Weights = Annotated[Path | None, typer.Option(help="A safetensors file or folder to start from.")]
JobCluster = Annotated[str | None, typer.Option(help="A cluster file to plan with. Default: the job's own figures.")]
PlanChoice = Annotated[
    str | None, typer.Option("--plan", help="A plan file; data, fsdp, tensor or pipeline; or propagate.")
]
Fixed = Annotated[str | None, typer.Option(help="Choices to fix, such as data=8,tensor=8,pipeline=4.")]
SearchTime = Annotated[float | None, typer.Option(min=0, help="Seconds after which to take the best plan so far.")]
Shard = Annotated[list[str] | None, typer.Option(help="A pin, such as 'blocks.*.up.weight=2,1'. May be repeated.")]
MemoryLimit = Annotated[str | None, typer.Option(help="Per rank, such as 4GiB.")]
MicroBatches = Annotated[int | None, typer.Option(min=1, help="Parts in which to run a batch.")]
ClipNorm = Annotated[float | None, typer.Option(help="The largest global norm of the gradient.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with a Hugging Face model.")
]
Dtype = Annotated[
    str | None,
    typer.Option(help="bfloat16 or float16 for mixed precision. Default: the model's; for a plan on GPUs, bfloat16."),
]
ResidualDtype = Annotated[str | None, typer.Option(help="The type of --dtype, to store the residual stream in it too.")]
ReduceDtype = Annotated[str | None, typer.Option(help="The type of --dtype, to send gradients in it.")]
MatmulDtype = Annotated[str | None, typer.Option(help="float8, to let GPUs multiply weights in it.")]
Offload = Annotated[
    str | None,
    typer.Option(help="optimizer keeps its state in host memory; none never does. Default: only if nothing else fits."),
]
Device = Annotated[str, typer.Option(help="auto, cuda, cpu, or numpy for no compiled kernels.")]
Seed = Annotated[int, typer.Option(min=0, help="For initial weights, dropout and the order of the data.")]
ReportFile = Annotated[Path | None, typer.Option(help="Write a report on the plan: FILE.html, FILE.md or FILE.json.")]
PlanFile = Annotated[Path, typer.Argument(help="A plan, as `plan -o` saves it.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
LoraRank = Annotated[
    int | None, typer.Option("--lora", min=1, metavar="RANK", help="Freeze the model, and train LoRA of this rank.")
]
LoraAlpha = Annotated[
    float | None, typer.Option(help="LoRA's updates are scaled by this over the rank. Default: twice the rank.")
]
LoraTargets = Annotated[
    list[str] | None, typer.Option(help="Layers, such as q_proj,v_proj. Default: all linear ones but the head.")
]
LoraDropout = Annotated[float | None, typer.Option(help="Of the adapters' inputs. Default: 0.")]
Adapter = Annotated[Path | None, typer.Option(metavar="DIR", help="A LoRA adapter to train further.")]
BaseDtype = Annotated[BaseType | None, typer.Option(help="How the frozen weights are kept under LoRA.")]
Base = Annotated[str | None, typer.Option(help="The model under a run's adapter, if it has moved.")]
OptimizerChoice = Annotated[OptimizerName, typer.Option("--optimizer", case_sensitive=False)]


def words_in(given: str | list[str] | tuple[str, ...] | None) -> list[str]:
    """Of a flag that may be repeated, or be given a list with commas."""
    parts = [given] if isinstance(given, str) else given or ()
    return [word for part in parts for word in map(str.strip, part.split(",")) if word]


def numbers_in(given: Any, flag: str, example: str) -> list[float]:
    with suppress(ValueError):
        found = list(map(float, words_in(given)))
        if all(0 <= x < math.inf for x in found) and bool(found) == bool(given):
            return found
    raise ShardwrightError(f"{flag} is {','.join(words_in(given))!r}. Give numbers from 0 up, as in {flag} {example}.")


def model_and_lora(given: Mapping[str, Any]) -> tuple[str | None, Lora | None]:
    """From a command's flags. If MODEL is an adapter, the model is its base."""
    targets = [x for x in words_in(given["lora_targets"]) if x != "all-linear"]
    alpha, dropout, adapter = given["lora_alpha"], given["lora_dropout"], given["adapter"]
    for name in ("lora_alpha", "lora_targets", "lora_dropout"):
        if given[name] not in (None, (), []) and not given["lora"]:
            raise ShardwrightError(f"--{name.replace('_', '-')} needs --lora. Pass that too, or neither.")
    if given["lora"] and adapter:
        raise ShardwrightError("--lora starts a new adapter, and --adapter goes on with one. Leave one out.")
    if alpha is not None and not 0 < alpha < math.inf:
        raise ShardwrightError(f"--lora-alpha is {alpha:g}. Give a number above 0.")
    if not 0 <= (dropout or 0) < 1:
        raise ShardwrightError(f"--lora-dropout is {dropout:g}. Give a share from 0 to just under 1.")
    wanted = Lora(
        given["lora"], alpha, targets, dropout or 0, given["base_dtype"], adapter and os.path.expanduser(adapter)
    )
    model, lora = base_of(given["model"], wanted)
    if lora is not None and (lora.rank or lora.adapter):
        return model, lora
    if given["base_dtype"]:
        raise ShardwrightError("--base-dtype is for the frozen weights under LoRA. Pass --lora too, or use --dtype.")
    return model, None


def library_arguments(context: typer.Context) -> dict[str, Any]:
    names = (
        "weights",
        "plan",
        "cluster",
        "memory_limit",
        "micro_batches",
        "clip_norm",
        "on_nonfinite",
        "dtype",
        "residual_dtype",
        "reduce_dtype",
        "matmul_dtype",
        "offload",
        "device",
        "seed",
        "search_time",
        "tune",
    )
    pins = {}
    for pin in context.params["shard"] or ():
        glob, _, cuts = pin.rpartition("=")
        try:
            pins[glob] = tuple(int(parts) for parts in cuts.strip("() ").split(",") if parts.strip())
        except ValueError:
            raise ShardwrightError(f"--shard is {pin!r}. Write it as in 'blocks.*.up.weight=2,1'.") from None
    arguments = {name: context.params[name] for name in names if name in context.params} | {"shard": pins}
    if (fix := context.params["fix"]) is not None:
        if arguments["plan"] is not None:
            raise ShardwrightError("--plan and --fix both say which plan to take. Leave one out.")
        arguments["plan"] = parse_fix(fix)
    return arguments

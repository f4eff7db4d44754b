"""What `shardwright train` does with its flags: set a run up and start it, or show what it would be."""

import json
import math
import os
import warnings
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from shardwright.api.functions import make_step
from shardwright.api.step import Step
from shardwright.common.errors import DoesNotFit, ShardwrightError
from shardwright.frontends.hf.files import TOKENIZER_FILES
from shardwright.launch.cli.options import model_and_lora, numbers_in, words_in
from shardwright.launch.cli.planning import JobPlanner
from shardwright.launch.cli.remedies import PlannedJob
from shardwright.launch.ranks.spawn import RESTART
from shardwright.launch.train import dry_run
from shardwright.launch.train.adapting import Trainee, trainee_of
from shardwright.launch.train.data.choice import DataChoice, flag, stream_kind
from shardwright.launch.train.data.corpus import Corpus
from shardwright.launch.train.data.records import Fields
from shardwright.launch.train.feeds import Feed, feed_of
from shardwright.launch.train.loop import TrainingLoop
from shardwright.launch.train.output import VERSION, Output, Settings
from shardwright.launch.train.progress import say
from shardwright.launch.train.samples import Sampler
from shardwright.launch.train.schedule import USUAL_WEIGHT_DECAY, RateSchedule, optimizer_of
from shardwright.launch.train.workload import Workload, first_batch, load_workload
from shardwright.planner.make import PROPAGATE
from shardwright.planner.search.configurations import BASELINES
from shardwright.runtime import waiting
from shardwright.runtime.job import launcher
from shardwright.runtime.job.world import world

STEPS, SAVE_EVERY, KEEP, SAMPLE_TOKENS, DPO_BETA, LORA_RATE = 100, 500, 2, 64, 0.1, 2e-4
_OF_THE_ROWS = (
    *("--token-dtype", "--overlong", "--data-weights", "--text-field", "--prompt-field", "--completion-field"),
    *("--messages-field", "--chosen-field", "--rejected-field"),
)
_FREE = (
    "warmup_steps",
    "lr_schedule",
    "final_lr",
    "weight_decay",
    "betas",
    "clip_norm",
    "dpo_beta",
    "dtype",
    "residual_dtype",
    "reduce_dtype",
    "matmul_dtype",
)


class TrainingJob:
    """`given` are the command's flags, and `options` the library's arguments among them."""

    def __init__(self, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self._given, self._options = given, options
        self._model, self._lora = model_and_lora(given)
        self._betas = numbers_in(given["betas"], "--betas", "0.9,0.95")
        if self._betas and (len(self._betas) != 2 - (given["optimizer"] in ("sgd", "muon")) or max(self._betas) >= 1):
            raise ShardwrightError(
                "--betas takes two numbers under 1, such as 0.9,0.95; for sgd and muon, only the first."
            )
        self._choice = self._data_choice()

    def _data_choice(self) -> DataChoice:
        given, adapter = self._given, self._lora and self._lora.adapter
        values = {name: given[name] for name in DataChoice._fields if name != "fields" and given[name] is not None}
        values["data_weights"] = weights = numbers_in(given["data_weights"], "--data-weights", "3,1")
        if weights and (len(weights) != len(given["data"]) or not all(weights)):
            raise ShardwrightError(
                f"--data-weights needs a number above 0 for each of the {len(given['data'])} --data."
            )
        if adapter and any((Path(adapter) / name).is_file() for name in TOKENIZER_FILES):
            values.setdefault("tokenizer", adapter)
        fields = {name: given[f"{name}_field"] for name in Fields._fields if given[f"{name}_field"]}
        return DataChoice(**values, fields=Fields(**fields))

    def _workload(self, choice: DataChoice, *, runs: bool, version: int = VERSION) -> Workload:
        given = self._given
        is_planned_here = given["plan"] in (None, PROPAGATE, *BASELINES)  # a plan file is for `plan`'s inputs
        return load_workload(
            *(self._model, choice, given["batch_size"], given["seq_len"], given["seed"]),
            runs=runs,
            reads=True,
            trust_remote_code=given["trust_remote_code"],
            has_weights=given["weights"] is not None,
            may_pack=is_planned_here and given["packing"],
            epochs=given["epochs"],
            by_blocks=version == 1,
        )

    def _beta(self, workload: Workload, example: Any) -> float | None:
        if workload.form is not None and "pairs" in example:
            return float(self._given["dpo_beta"] or DPO_BETA)
        if self._given["dpo_beta"] is not None:
            raise ShardwrightError('--dpo-beta is for records with "chosen" and "rejected", and these have none.')
        return None

    def _schedule(self, workload: Workload, is_dpo: bool) -> RateSchedule:
        given = self._given
        usual = (LORA_RATE if self._lora else workload.lr) / (20 if is_dpo else 1)
        peak, steps = usual if given["lr"] is None else given["lr"], given["steps"] or STEPS
        if (given["final_lr"] or 0) > peak:
            raise ShardwrightError(f"--final-lr is above the learning rate, {peak:g}. Give a rate, and not a share.")
        steps = math.inf if given["epochs"] else steps
        return RateSchedule(peak, given["warmup_steps"], steps, given["lr_schedule"], given["final_lr"] or 0)

    def run(self) -> int:
        """On every rank. Gives the exit code."""
        given, job = self._given, world()
        output, resumes = given["output"], given["resume"] or RESTART in os.environ
        with (
            closing(Output(Path(output).expanduser(), given["keep"] or KEEP, resumes))
            if output
            else nullcontext() as folder
        ):
            if not given["as_json"]:
                say("Loading the model, planning and compiling...")
            version = folder.version if folder else VERSION
            workload = job.together("train", lambda: self._workload(self._choice, runs=True, version=version))[0]
            feed = feed_of(workload)
            beta = self._beta(workload, feed.example)
            schedule, parts = self._schedule(workload, beta is not None), (self._lora, beta, given["weights"])

            @waiting.at_length()
            def adapt() -> tuple[Trainee, Sampler | None]:
                found = trainee_of(workload.module, *parts, given["seed"], runs=True)
                return found, self._sampler(found, workload)

            trainee, sampler = job.together("train", adapt)[0]
            if folder:
                folder.take_settings(self._settings(workload, schedule, trainee))
            step = self._step(workload, trainee, feed, schedule, version)
            self._report(step)
            code = TrainingLoop(
                step=step,
                feed=feed,
                schedule=schedule,
                epochs=given["epochs"],
                output=folder,
                trackers=words_in(given["log_to"]),
                sampler=sampler,
                save_every=given["save_every"] or SAVE_EVERY,
                eval_every=given["eval_every"],
                eval_batches=given["eval_batches"],
                profile=given["profile"] and Path(given["profile"]),
                as_json=given["as_json"],
            ).run()
        if given["profile"] is not None:
            self._report(step)  # now with what was measured
        return code

    def _report(self, step: Step) -> None:
        if self._given["report"] is not None and world().rank == 0:
            step.plan.report(self._given["report"])

    def _sampler(self, trainee: Trainee, workload: Workload) -> Sampler | None:
        given, options = self._given, {name: self._options[name] for name in ("device", "dtype", "cluster")}
        prompts, tokens = given["sample_prompt"], given["sample_tokens"] or SAMPLE_TOKENS
        return Sampler(trainee.model, workload.batches, prompts, tokens, options) if prompts else None

    def _step(self, workload: Workload, trainee: Trainee, feed: Feed, schedule: RateSchedule, version: int) -> Step:
        given, decay = self._given, self._given["weight_decay"]
        optimizer = optimizer_of(
            given["optimizer"],
            schedule,
            USUAL_WEIGHT_DECAY if decay is None else decay,
            (self._betas[0], self._betas[-1]) if self._betas else None,
            workload.form.vocabulary if workload.form else None,
            spares=version > 1 or decay is not None,
        )
        options = {**self._options, **trainee.options, "optimizer": optimizer, "inputs": feed.inputs}
        try:
            step = make_step(trainee.module, feed.example, options)
        except DoesNotFit as error:
            raise DoesNotFit(world().from_first("train", partial(self._explained, error, feed.example))) from None
        step._state.leave_out(trainee.left_out, trainee.files)
        feed.pool = step._pool
        return step

    def _planner(self, example: Any, options: Mapping[str, Any], ranks: int) -> tuple[JobPlanner, PlannedJob]:
        planner = JobPlanner(self._model, self._given, options, example)
        return planner, planner.job(options["cluster"] or f"local:{ranks}", self._given["batch_size"], self._lora)

    def _explained(self, error: DoesNotFit, example: Any) -> str:
        """The changes are checked against the figures that the run itself was planned with."""
        if error.cluster is None:
            return str(error)
        planner, job = self._planner(example, {**self._options, "device": "cpu", "cluster": None}, world().size)
        job = replace(job, spec=self._options["cluster"] or job.spec, cluster=error.cluster)
        return str(planner.explained(job, error, self._given["report"] and Path(self._given["report"])))

    def _settings(self, workload: Workload, schedule: RateSchedule, trainee: Trainee) -> Settings:
        """A model is known by the last part of its name, so that its folder can move."""
        given = self._given
        fixed: dict[str, Any] = {"MODEL": self._model and Path(os.path.abspath(self._model)).name, "--lora": None}
        fixed |= {flag(name): given[name] for name in ("seed", "eval_split", "optimizer")} | dict(trainee.settings)
        free = {flag(name): given[name] for name in _FREE} | {"--lr": schedule.peak}
        if schedule.decay != "constant":
            free |= {"--steps": None if given["epochs"] else schedule.steps, "--epochs": given["epochs"]}
        if isinstance(workload.batches, Corpus):
            form, flags = workload.batches.form, self._choice.flags()
            fixed["--seq-len"], free["--batch-size"] = form.length - form.spare, form.rows
            fixed |= {x: flags[x] for x in _OF_THE_ROWS} | world().from_first("train", workload.batches.reading)
            free["--ignore-field"] = flags["--ignore-field"]
        return Settings(fixed | {f"the model's {key}": value for key, value in workload.config.items()}, free)

    def preview(self) -> None:
        """In one process, with no weights. Nothing is written but the report."""
        given, overlong = self._given, self._choice.overlong
        has_records = stream_kind(self._choice.locations()[0], bool(self._choice.data_weights)) is None
        choice = self._choice._replace(overlong=overlong or "drop") if has_records else self._choice
        workload = self._workload(choice, runs=False)
        corpus, figures, steps = workload.batches, dict[str, Any](), given["steps"] or STEPS
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* as --overlong asks")
            example = first_batch(workload)
            if isinstance(corpus, Corpus):
                rows, counts = dry_run.shown_rows(corpus, example), dry_run.counted(corpus)
                steps = math.ceil(given["epochs"] * counts.steps_per_epoch - 1e-9) if given["epochs"] else steps
                figures = {"rows_shown": rows, **counts._asdict()}
                self._show(
                    "The learned tokens are between ⟦ and ⟧.", *rows, "", *dry_run.summary(corpus, counts, overlong)
                )
        self._beta(workload, example)
        planner, job = self._planner(example, self._options, given["ranks"] or launcher.announced_size())
        try:
            plan = planner.plan(job)
        except DoesNotFit as error:
            raise planner.explained(job, error, given["report"] and Path(given["report"])) from None
        if given["report"] is not None:
            plan.report(given["report"])
        self._show("", str(plan), "", dry_run.duration(steps, plan))
        if given["as_json"] and launcher.announced_rank() == 0:
            predicted = {
                "step_time": plan.step_time,
                "peak_memory": plan.peak_memory,
                "seconds": steps * plan.step_time,
            }
            print(json.dumps(figures | {"steps": steps, **predicted}))

    def _show(self, *lines: str) -> None:
        if not self._given["as_json"] and launcher.announced_rank() == 0:
            print("\n".join(lines), flush=True)

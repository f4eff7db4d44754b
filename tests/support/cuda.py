"""What a model's step would tell a GPU, found without one."""

from dataclasses import replace
from functools import cache

import numpy as np

import shardwright as sw
from shardwright.graph.ir import STEP
from shardwright.program.build import build, single_function
from shardwright.program.lower import Lowering
from shardwright.program.target import Target
from shardwright.runtime.cuda.launches import CudaLaunch
from shardwright.runtime.cuda.regular import best_form
from shardwright.runtime.cuda.schedule import StreamSchedule, collectives
from shardwright.strategies.layout import Position
from support.models import Function, cluster, loss_and_gradients, search_for

EXPERTS_SHARES = [0.03, 0.1, 0.7, 0, 0.07, 0.1, 0, 0]
"""Of the tokens. They are far from even, and some experts get none."""

_CASES_IN_A_STEP = 40


def schedule_for(model, inputs, ranks=1, family=None, general=False, **options):
    search = search_for(model, inputs, ranks, replace(cluster(ranks), target=Target.CUDA), **options)
    program = build(search.graph, search.best(family).candidate.sharding, search.training, 0, target=Target.CUDA)
    return StreamSchedule(program, 99 << 10, list(map(best_form, collectives(program))), general)


def program_of(given, results, position=None):
    """Values as a program, with inputs and outputs named by their numbers. Buffers are reused as early as can be."""
    lowering = Lowering(results, target=Target.CUDA)
    inputs, outputs = ({str(i): lowering.access(x) for i, x in enumerate(side)} for side in (given, results))
    position = position or Position.of_rank((1, 1), 0)
    program = single_function(
        lowering.instructions, position, lowering.access(STEP), Target.CPU, inputs=inputs, outputs=outputs
    )
    return program


def in_form(monkeypatch, form):
    """Make every step take its kernels in the "constant" or the "general" form."""
    plain = StreamSchedule.__init__

    def forced(self, program, shared_bytes, forms, general=False, *rest, **of_a_trial):
        plain(self, program, shared_bytes, forms, general if of_a_trial else form == "general", *rest, **of_a_trial)

    monkeypatch.setattr(StreamSchedule, "__init__", forced)


def sources(schedule):
    return list(dict.fromkeys(order.source for order, _ in schedule.commands if isinstance(order, CudaLaunch)))


def expert_layer(tokens, width, hidden, dtype="float32"):
    """A model and its batch. Each token goes to two of eight gated experts."""
    model = Function(lambda x, weights, up, down, ids: sw.ops.square(sw.ops.experts(x, ids, weights, up, down)).mean())
    shapes = [(tokens, width), (tokens, 2), (8, 2, hidden, width), (8, width, hidden)]
    model.w = [sw.nn.Parameter(shape, sw.nn.normal(0.5), dtype=dtype) for shape in shapes]
    return model, (np.random.default_rng(0).choice(8, (tokens, 2), p=EXPERTS_SHARES),)


class Trials(sw.nn.Module):
    """Several op cases as one model, since a step costs more than a case does."""

    def __init__(self, cases):
        from support.op_cases import Trial

        trials = [Trial(case) for case in cases]
        self.parts, self.cases = [trial.model for trial in trials], cases
        self.trial = trials.__getitem__
        self.outputs = [f"{i}.{j}" for i, trial in enumerate(trials) for j in trial.outputs]

    def forward(self):
        results = [part() for part in self.parts]
        outputs = {f"{i}.{name}": x for i, own in enumerate(results) for name, x in own.items() if name != "loss"}
        return {"loss": sum(own["loss"] for own in results), **outputs}

    def check(self, device, subtests):
        result, grads = loss_and_gradients(self, (), outputs=self.outputs, device=device)
        for i, case in enumerate(self.cases):
            with subtests.test(case.op):
                self.trial(i).check_values([result.outputs[f"{i}.{j}"] for j in self.trial(i).outputs])
                for name, wanted in self.trial(i).grads.items():
                    np.testing.assert_allclose(grads[f"parts.{i}.{name}"], wanted, rtol=1e-4, atol=1e-5, err_msg=name)


@cache
def op_trials():
    from support.op_cases import CASES

    return [Trials(CASES[start : start + _CASES_IN_A_STEP]) for start in range(0, len(CASES), _CASES_IN_A_STEP)]


@cache
def schedules_of_op_cases(general=False):
    return [schedule_for(x, (), general=general, optimizer=sw.optim.SGD(), outputs=x.outputs) for x in op_trials()]


def sources_of_op_cases(general=False):
    return list(dict.fromkeys(source for x in schedules_of_op_cases(general) for source in sources(x)))

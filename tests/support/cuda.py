"""What a model's step would tell a GPU, found without one."""

from dataclasses import replace
from functools import cache

import shardwright as sw
from shardwright.program import ops
from shardwright.program.build import build
from shardwright.program.target import Target
from shardwright.runtime.cuda.launches import Launch
from shardwright.runtime.cuda.schedule import Schedule
from support.models import cluster, search_for


def schedule_for(model, inputs, ranks=1, family=None, general=False, **options):
    search = search_for(model, inputs, ranks, replace(cluster(ranks), target=Target.CUDA), **options)
    program = build(search.sites, search.best(family).candidate.sharding, search.training, 0, target=Target.CUDA)
    return Schedule(program, 99 << 10, [None] * sum(map(ops.is_collective, program.instructions)), general)


def sources(schedule):
    return list(dict.fromkeys(order.source for order, _ in schedule.orders if isinstance(order, Launch)))


@cache
def sources_of_op_cases():
    from support.op_cases import CASES, Trial

    schedules = (schedule_for(x.model, (), optimizer=sw.optim.SGD(), outputs=x.outputs) for x in map(Trial, CASES))
    return list(dict.fromkeys(source for schedule in schedules for source in sources(schedule)))

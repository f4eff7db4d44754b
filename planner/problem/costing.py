"""The search cost of any sharding, whether or not the search could have found it."""

from collections.abc import Hashable

import numpy as np

from shardwright.costmodel.grid import LayoutGrid
from shardwright.graph.ir import Value
from shardwright.planner.problem.folding import Folding
from shardwright.planner.problem.priced import Priced
from shardwright.planner.problem.space import Space
from shardwright.planner.problem.tables import Tables
from shardwright.planner.problem.terms import LEVELS
from shardwright.planner.search.cuts import Arrangement
from shardwright.planner.search.evaluator import Evaluator
from shardwright.planner.search.fitting import Fitting, Solution
from shardwright.planner.search.schedules import PipelineSchedule, Schedules
from shardwright.program.sharding import Sharding
from shardwright.program.staging import Staging
from shardwright.strategies.blocks import alike


def costed(evaluator: Evaluator, sharding: Sharding, weights_share: float) -> Solution:
    """As the one solution of tables in which each variable has one option."""
    graph, pipeline = evaluator.prices.graph, sharding.pipeline
    blocks = Staging(graph, sharding).blocks
    levels = {block.start: block.recompute for block in blocks}

    def label(role: str, root: Value) -> Hashable:
        return sharding.shared_layouts[root] if role == "shared" else sharding.storage[root]

    marks = {
        shardable: (sharding.assignments[shardable], levels.get(number)) for number, shardable in enumerate(graph.ops)
    }
    folding = Folding(evaluator.prices, alike(graph, [block[:2] for block in blocks], marks), label)
    options = []
    for role, owner in folding.variables:
        if role == "storage":
            weight, state, deferred, kept = sharding.storage[owner]
            options.append([*weight[1:], *state[1:], deferred if sharding.mesh[0] > 1 else kept])
        elif role == "recompute":
            options.append([LEVELS.index(levels[owner.start])])
        else:
            options.append(list((sharding.assignments if role == "op" else sharding.shared_layouts)[owner][1:]))
    space = Space(folding, len(sharding.mesh) - 1, [np.array([row], np.int64) for row in options])
    tables = Tables(Priced(space, LayoutGrid(evaluator.cluster, sharding.mesh)), [np.zeros(1, int)] * len(options))
    starts = np.searchsorted([block.chunk for block in blocks], np.arange(pipeline.chunks + 1)).tolist()
    schedule = PipelineSchedule(
        Arrangement(folding, pipeline.stages, starts), pipeline, pipeline.turns(sharding.mesh[0], weights_share)
    )
    return Fitting(tables, Schedules([schedule], sharding.mesh[0], *evaluator.stages(pipeline.stages)), 0).solution(
        [0] * len(options)
    )

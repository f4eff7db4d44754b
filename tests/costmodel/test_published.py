"""Predictions against published runs, and memory against published formulas. For sources see `published.py`."""

import statistics

import numpy as np
import published
import pytest
from support.models import search_for

import shardwright as sw
from shardwright.api.clusters import resolve
from shardwright.costmodel.samples import Samples
from shardwright.frontends.decoders import Decoder
from shardwright.frontends.presets import gpt
from shardwright.planner.problem.fixing import Fix, parse_fix
from shardwright.program import ops
from shardwright.program.build import build
from shardwright.program.gradients import Delivery
from shardwright.program.staging import Part, Staging
from shardwright.strategies.layout import Position
from shardwright.strategies.redistribute import Move

ADAMW = sw.optim.AdamW()


def _errors(runs):
    found = {run["name"]: (published.as_published(published.search_for(run), run)[0], run) for run in runs}
    return {name: abs(x.estimate.step_time / float(run["seconds"]) - 1) for name, (x, run) in found.items()}


@pytest.mark.slow
def test_korthikantis_runs_are_predicted_better_than_by_calculon():
    errors = _errors(run for run in published.runs() if run["source"] == "korthikanti2022")
    assert len(errors) == 4 and statistics.mean(errors.values()) < 0.0365, errors


@pytest.fixture(scope="module")
def errors_of_papers():
    sources = ("megatron2021", "korthikanti2022", "llama3", "mosaic")
    return _errors(run for run in published.runs() if run["source"] in sources)


@pytest.mark.slow
def test_the_median_error_on_the_papers_runs(errors_of_papers):
    assert statistics.median(errors_of_papers.values()) < 0.1, errors_of_papers


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["a100", pytest.param("h100", marks=pytest.mark.xfail(strict=True, reason="a miss: see docs/search.md"))]
)
def test_the_worst_error_on_the_papers_runs(errors_of_papers, device):
    names = (run["name"] for run in published.runs() if run["cluster"].startswith(device))
    assert max(errors_of_papers.get(name, 0) for name in names) < 0.2, errors_of_papers


S, B, H, A, T = 2048, 2, 2048, 32, 4
# Bytes for each element of (s, b, h). Outside the tensor-parallel part there are two norms' inputs, which are float32
# here and 16-bit in the paper, two products' inputs and two masks; inside it, 24. A score has its softmax, which is
# float32 here, its mask and what dropout leaves.
OUTSIDE, INSIDE, SCORE, CHECKPOINT = 2 * 4 + 2 * 2 + 2 * 1, 24, 4 + 1 + 2, 4


@pytest.mark.parametrize(
    ("fix", "per_element"),
    [
        ("tensor=1,recompute=none", OUTSIDE + INSIDE + SCORE * A * S / H),
        (f"tensor={T},sequence=off,recompute=none", OUTSIDE + (INSIDE + SCORE * A * S / H) / T),
        (f"tensor={T},sequence=on,recompute=none", (OUTSIDE + INSIDE + SCORE * A * S / H) / T),
        (f"tensor={T},sequence=off,recompute=selective", OUTSIDE + INSIDE / T),
        (f"tensor={T},sequence=on,recompute=selective", (OUTSIDE + INSIDE) / T),
        (f"tensor={T},sequence=off,recompute=full", CHECKPOINT),
    ],
)
def test_a_layer_saves_what_korthikanti_et_al_count(fix, per_element):
    fix = parse_fix(f"{fix},attention=stored,micro_batch={B},pipeline=1")
    batch, machines = (np.zeros((B, S), np.int64),) * 2, resolve(f"a100:{fix['tensor']}")
    search = search_for(Decoder(gpt(4, H, A)), batch, 0, machines, optimizer=ADAMW, dtype="bfloat16", plan=fix)
    staging = Staging(search.graph, search.best(Fix.of(fix)).candidate.sharding)
    samples, mesh = Samples(machines, search.graph, search.training), staging.sharding.mesh
    use = samples.library.use_of(staging, staging.blocks[-2])
    deliveries = dict.fromkeys(use.delivered, Delivery(True, True))
    layer = samples.of(samples.library.block(staging, use, Position.fullest(mesh), deliveries, True), mesh)
    assert layer.pieces[Part.FORWARD].net == pytest.approx(S * B * H * per_element, rel=0.05)


@pytest.mark.parametrize(
    ("zero", "whole", "shared", "moved"), [(0, 18, 0, 2), (1, 6, 12, 2), (2, 2, 16, 2), (3, 0, 18, 3)]
)
def test_zero_holds_and_moves_what_rajbhandari_et_al_count(zero, whole, shared, moved):
    """Bytes per parameter: 2 for the weight, 4 for its gradient where the paper has 2, and 12 for Adam."""
    model, ranks = Decoder(gpt(2, 1024, 8, vocabulary=512, length=128)), 64
    rows = ranks * (2 if zero == 1 else 1)  # with one micro-batch, stage 1 is stage 2
    search = search_for(
        model, (np.zeros((rows, 128), np.int64),) * 2, 0, resolve("a100:64"), optimizer=ADAMW, dtype="bfloat16"
    )
    found, count = (
        search.best(Fix(data=ranks, zero=zero, micro_batch=1)).candidate,
        sum(x.size for x in model.parameters()),
    )
    assert sum(found.estimate.stages[0][:3]) == pytest.approx(count * (whole + shared / ranks), rel=0.05)
    elements = 0
    for call in filter(ops.is_collective, build(search.graph, found.sharding, search.training, 0).instructions):
        is_gather = call.op is ops.exchange and call.attributes["transfer"].step.move is Move.ALL_GATHER
        elements += np.prod((call.outputs if is_gather else call.inputs)[0].shape) * (1 + (call.op is ops.all_reduce))
    assert elements == pytest.approx(moved * count, rel=0.05)

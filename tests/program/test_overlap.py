"""What runs beside what, and the rounds of an all-to-all."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.large_plans import routed_decoder
from support.models import search_for, tiny_gpt

import shardwright as sw
from shardwright.api.clusters import resolve
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.place import Place
from shardwright.planner.problem.fixing import Fix
from shardwright.program import ops
from shardwright.program.build import build
from shardwright.program.hazards import are_apart
from shardwright.program.instructions import Access, Buffer, KernelCall
from shardwright.program.target import Target
from shardwright.runtime.comm.routing import spans_of


def _elements(x):
    return set(Place(x.offset, tuple(zip(x.shape, x.strides, strict=True)), 0).indices().tolist())


def test_accesses_that_are_said_to_be_apart_share_no_element():
    rng, buffer, apart = np.random.default_rng(0), Buffer(1000, np.dtype("f")), 0
    for _ in range(3000):
        first, second = (
            Access(
                buffer,
                int(rng.integers(12)),
                tuple(rng.integers(1, 4, 2).tolist()),
                (int(rng.choice([0, 3, 6, 12])), 1),
            )
            for _ in range(2)
        )
        if are_apart(first, second):
            apart += 1
            assert _elements(first).isdisjoint(_elements(second))
    assert apart > 500


@pytest.mark.parametrize("seed", range(5))
def test_rounds_deliver_every_row_once_and_within_the_capacity(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 9, (4, 4)) * rng.integers(0, 3, 4)
    routing, arrived = ops.Routing((1,), 5, 0), [[] for _ in counts]
    rows = [
        [(sender, receiver, n) for receiver, count in enumerate(own) for n in range(count)]
        for sender, own in enumerate(counts)
    ]
    for turn in range(-(-counts.sum(0).max() // 5)):
        spans = [spans_of(counts, own, routing, turn) for own in range(4)]
        for sender, receiver in itertools.product(range(4), repeat=2):
            sent, room = rows[sender][spans[sender].outgoing[receiver]], spans[receiver].incoming[sender]
            assert len(sent) == room.stop - room.start and room.stop <= spans[receiver].unfilled <= 5
            arrived[receiver] += sent
    assert arrived == [[row for own in rows for row in own if row[1] == receiver] for receiver in range(4)]


def _calls(search, fix, rank, target=Target.CPU):
    program = build(search.graph, search.best(fix).candidate.sharding, search.training, rank, target=target)
    return [x for x in program.instructions if isinstance(x, KernelCall)]


def test_a_ring_is_balanced_and_repeats_no_keys():
    model, (ids, documents) = routed_decoder(np.random.default_rng(0), 1, 64, 1, packed=True)
    search, seen = search_for(model, (ids, documents), 4, optimizer=sw.optim.SGD()), []
    visible = (documents[0, :, None] == documents[0]) & np.tri(64, dtype=bool)
    for rank in range(4):
        calls = _calls(search, Fix(context=4, ring=4, recompute="none"), rank)
        blocks = [x.attributes for x in calls if x.op is attention]
        seen.append([visible[x["place"].indices() % 64, x["key_range"][0] :][:, :16].sum() for x in blocks])
        for call in (x for x in calls if x.op is attention_grad):
            assert [x.distinct_bytes for x in (call.inputs[1], call.outputs[1])] == [2 * 16 * 4 * 8] * 2
    assert np.sum(seen) == 4 * visible.sum()  # of four heads
    assert np.sum(seen, 1).max() < 1.15 * np.sum(seen, 1).mean()


def test_a_matmul_in_pieces_alternates_with_its_collective_and_is_faster():
    model, batch = tiny_gpt(layers=1, width=4096, heads=32, rows=2, length=4096)
    search = search_for(model, batch, 8, resolve("h100:8"), optimizer=sw.optim.SGD(), dtype="bfloat16")
    fix = Fix(tensor=8, sequence="on", micro_batch=2)
    whole, overlapped = (search.best(replace(fix, overlap=x)).candidate for x in ("off", None))
    assert overlapped.sharding.matmul_pieces > 1 and overlapped.estimate.step_time < 0.97 * whole.estimate.step_time
    names = " ".join(x.op.name for x in _calls(search, fix, 0, Target.CUDA))
    assert "matmul exchange " * overlapped.sharding.matmul_pieces in names

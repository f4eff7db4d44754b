"""Kernels that serve many shapes, and launches that serve many loops."""

import copy

import numpy as np
import pytest
from support.cuda import schedule_for, sources
from support.models import Function, Mlp, loss_and_gradients, mlp_batch

import shardwright as sw
from shardwright.frontends.byte_gpt import ByteGpt
from shardwright.runtime.cuda import executor
from shardwright.runtime.cuda.launches import CudaLaunch


def _gpt_sources(rows, length, ranks):
    inputs, options = (np.zeros((rows, length + 1), int),), {"optimizer": sw.optim.AdamW(), "dtype": "bfloat16"}
    return set(sources(schedule_for(ByteGpt(length, 64, 2, 1), inputs, ranks, "fsdp", general=True, **options)))


@pytest.mark.slow
@pytest.mark.cuda_source
@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_sweep_of_shapes_soon_needs_no_new_kernel(ranks):
    first = _gpt_sources(4, 100, ranks)
    known = first.union(*(_gpt_sources(*shape, ranks) for shape in [(3, 2), (8, 300), (16, 511), (32, 512), (96, 512)]))
    assert len(known) <= len(first) + 15
    for rows, length in np.random.default_rng(0).integers((3, 2), (33, 513), (12, 2)).tolist():
        assert _gpt_sources(rows, length, ranks) <= known, (rows, length)


class Tagger(sw.nn.Module):
    def __init__(self):
        self.tokens, self.norm = sw.nn.Embedding(11, 16), sw.nn.LayerNorm(16)

    def forward(self, ids):
        x = sw.ops.dropout(self.norm(sw.ops.cumsum(self.tokens(ids), 1)), 0.2)
        x = sw.ops.attention(x, x, x, causal=True, keep_prob=0.9)
        return sw.ops.cross_entropy(sw.ops.linear(x, self.tokens.weight), ids)


@pytest.mark.slow
def test_shorter_inputs_train_as_on_numpy_and_compile_once(cuda, monkeypatch):
    ids, model = np.random.default_rng(0).integers(0, 11, (3, 20)), Tagger()
    steps = [
        sw.parallelize(copy.deepcopy(model), (ids,), optimizer=sw.optim.SGD(0.1), device=x) for x in ("cuda", "numpy")
    ]
    asked, plain = [], executor.compiled
    monkeypatch.setattr(executor, "compiled", lambda *given: asked.append(plain(*given)) or dict(asked[-1]))
    for rows, length in [(3, 20), (3, 19), (2, 8), (3, 5), (2, 13), (3, 20)]:
        ours, theirs = (step(ids[:rows, :length]) for step in steps)
        np.testing.assert_allclose([ours.loss, ours.grad_norm], [theirs.loss, theirs.grad_norm], rtol=1e-5)
    asked = [set(x) for x in asked if x]
    assert len(asked) == 4 and all(later <= asked[0] for later in asked)


def _packed(count):
    offsets = np.cumsum(np.arange(count + 1)).tolist()
    x = sw.Tensor(np.random.default_rng(0).standard_normal((offsets[-1], 2, 8), np.float32), lod=[offsets])

    def forward(w, x):
        return (sw.ops.packed_attention(x * w, x, x, causal=True, keep_prob=0.8) ** 2).mean()

    return Function(forward, np.ones(8, np.float32)), (x,)


@pytest.mark.cuda_source
def test_a_hundred_lengths_of_attention_share_a_few_kernels():
    found = sources(schedule_for(*_packed(100), optimizer=sw.optim.SGD()))
    assert len(found) <= 15 and sum("Attention" in source for source in found) == 3


def test_attention_over_packed_sequences_matches_numpy(cuda):
    (ours, found), (theirs, expected) = (loss_and_gradients(*_packed(12), device=x) for x in ("cuda", "numpy"))
    np.testing.assert_allclose(ours.loss, theirs.loss, rtol=1e-5)
    np.testing.assert_allclose(found["w.0"], expected["w.0"], atol=1e-6)


def _update_launches(pairs):
    schedule = schedule_for(Mlp(8, 16, pairs), mlp_batch(), optimizer=sw.optim.AdamW())
    updates = (own for batch, own in schedule.computed.items() if batch.instructions[0].origin.phase == "update")
    return sum(isinstance(order, CudaLaunch) for own in updates for order in own)


@pytest.mark.cuda_source
def test_small_parameters_are_updated_together():
    """Here are 40 more parameters, each of which has a loop for its norm and one for its update."""
    assert _update_launches(12) - _update_launches(2) <= 8


@pytest.mark.slow
def test_updates_that_run_together_match_numpy(cuda):
    arrays = [np.linspace(-1, 1, size, dtype=np.float32) for size in (*range(1, 30), 1500, 3000, 8192, 8193)]
    model = Function(lambda *weights: sum((w * w * w).sum() for w in weights), *arrays)
    steps = [
        sw.parallelize(copy.deepcopy(model), (), optimizer=sw.optim.AdamW(), clip_norm=1, device=x)
        for x in ("cuda", "numpy")
    ]
    for _ in range(3):
        np.testing.assert_allclose(*(step().grad_norm for step in steps), rtol=1e-5)
    found, expected = (step.state_dict() for step in steps)
    for name, wanted in expected.items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-6, err_msg=name)

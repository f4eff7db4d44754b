"""The tiled attention kernels, against the NumPy function."""

from typing import NamedTuple

import numpy as np
import pytest
from support.cuda import in_form, schedule_for
from support.models import Function, loss_and_gradients

import shardwright as sw

# Of the largest element. NumPy rounds only the results; tensor cores take the probabilities rounded too.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}


class Case(NamedTuple):
    dtype: str
    queries: int
    keys: int
    size: int
    value_size: int
    causal: bool = False
    keep_prob: float = 1.0
    mask: str = ""
    key_heads: int = 2


CASES = [
    Case("bfloat16", 150, 150, 64, 64, causal=True, keep_prob=0.8),
    Case("float16", 70, 131, 20, 9, keep_prob=0.7, mask="boolean"),
    Case("bfloat16", 40, 90, 128, 72, causal=True, mask="learnt"),
    Case("float32", 70, 67, 24, 12, causal=True, keep_prob=0.6, mask="lowest"),
    Case("float64", 33, 18, 128, 100, keep_prob=0.9),
    Case("float32", 3, 0, 4, 4),
    Case("bfloat16", 210, 210, 16, 16, keep_prob=0.8, mask="documents"),
    Case("bfloat16", 70, 70, 16, 16, causal=True, keep_prob=0.8, key_heads=1),
]


def _name(case):
    return "-".join(map(str, case))


def _check(case):
    rng, real = np.random.default_rng(0), np.float64 if case.dtype == "float64" else np.float32
    shapes = [(case.queries, 2, case.size), *((case.keys, case.key_heads, x) for x in (case.size, case.value_size))]
    weights = [rng.standard_normal((1, *shape)).astype(real) for shape in shapes]
    mix, seen = (
        rng.standard_normal((2, case.queries, case.value_size)).astype(real),
        rng.random((case.queries, case.keys)) < 0.7,
    )
    seen[2] = False
    masks = {"boolean": seen, "lowest": np.where(seen, 0, np.finfo(np.float32).min).astype(real)}
    query, key = np.ogrid[: case.queries, : case.keys]
    masks["documents"] = (query // 135 == key // 135) & (key <= query) & (query >= 64)  # the first tiles see nothing

    def forward(q, k, v, *learnt):
        q, k, v = (sw.ops.broadcast_to(x.transpose(1, 2), (1, 2, *x.shape[1::2])) for x in (q, k, v))
        mask = learnt[0] if learnt else masks.get(case.mask)
        out = sw.ops.attention(q, k, v, mask, case.causal, keep_prob=case.keep_prob)
        return {"loss": (out * mix).sum() / 64, "out": out}

    model = Function(forward, *weights, *[rng.standard_normal(seen.shape).astype(real)] * (case.mask == "learnt"))
    runs = [loss_and_gradients(model, (), outputs=["out"], dtype=case.dtype, device=x) for x in ("cuda", "numpy")]
    found, expected = ({"out": result.outputs["out"], **grads} for result, grads in runs)
    assert not runs[0][0].skipped
    for name, wanted in expected.items():
        most = TOLERANCES[case.dtype] * np.abs(wanted).max(initial=0) + np.finfo(real).eps * 4 * (name != "out")
        np.testing.assert_allclose(found[name], wanted, rtol=0, atol=most, err_msg=name)


@pytest.mark.parametrize("case", CASES, ids=_name)
def test_values_and_gradients_match_numpy(cuda, case):
    _check(case)


@pytest.mark.parametrize(
    "case", [CASES[1], *(pytest.param(x, marks=pytest.mark.slow) for x in CASES if x != CASES[1])], ids=_name
)
def test_so_do_those_of_the_general_form(cuda, monkeypatch, case):
    in_form(monkeypatch, "general")
    _check(case)


@pytest.mark.cuda_source
def test_a_gpu_older_than_ampere(new_emulator, monkeypatch):
    """It has neither the tensor-core instructions nor bfloat16 conversions, and less shared memory."""
    new_emulator([b"old"], capability=75).install(monkeypatch)
    _check(Case("bfloat16", 20, 40, 200, 16, causal=True, keep_prob=0.8))
    with pytest.raises(sw.ShardwrightError, match="heads of 256 in float32 needs 67328 bytes of shared memory"):
        _check(Case("float32", 3, 3, 256, 256))


def test_heads_too_wide_for_tiles_are_expanded_and_that_is_said(cuda):
    with pytest.warns(sw.ShardwrightWarning, match="stores its whole score matrix"):
        _check(Case("float32", 5, 6, 260, 3, causal=True, keep_prob=0.8, mask="boolean"))


@pytest.mark.cuda_source
def test_no_score_matrix_is_stored():
    length = 8192
    x = sw.nn.Parameter((1, length, 64), sw.nn.normal())
    model = Function(lambda x: sw.ops.attention(x, x, x, causal=True, keep_prob=0.9).sum())
    model.w = [x]
    assert schedule_for(model, (), optimizer=sw.optim.SGD(), dtype="bfloat16").memory < length * length / 4

"""Matmuls of half-precision operands, by each method. One that the processor lacks is emulated."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support.jobs import slow
from support.models import Function, loss_and_gradients

import shardwright as sw
from shardwright.graph.floats import as_dtype
from shardwright.runtime.cpu import bfloat16, kernels, matmuls
from shardwright.runtime.cpu.arena import aligned_zeros
from shardwright.runtime.cpu.compiler import shared_compiler
from shardwright.runtime.cpu.launches import HalfMethod
from shardwright.runtime.cpu.matmuls import Matrices

WIDENED, DOTS, AMX = HalfMethod
EMULATING = f"cc -include {Path(__file__).with_name('bfloat16_units.h')}"


def operand(rng, shape, dtype):
    """Of small whole numbers, among NaNs that must not be read, with its rows, its columns or neither dense."""
    is_turned, step = rng.integers(2), 1 + (rng.random() < 0.2)
    *batch, rows, columns = (*shape[:-2], *shape[-2:][:: -1 if is_turned else 1])
    part = np.full((*batch, rows + 1, columns * step + 3), np.nan, dtype)[..., 1:, 1 : 1 + columns * step : step]
    part[...] = rng.integers(-8, 9, part.shape)
    return part.mT if is_turned else part


@pytest.mark.parametrize(
    ("dtype", "method", "vector_bytes"),
    [
        *(("bfloat16", method, None) for method in HalfMethod),
        ("float16", WIDENED, None),
        *(slow("bfloat16", method, width) for method in HalfMethod for width in (16, 64)),
    ],
)
def test_any_shape_and_strides(monkeypatch, dtype, method, vector_bytes):
    if vector_bytes or method not in (WIDENED, *bfloat16.offered()):
        monkeypatch.setenv("CC", EMULATING + f" -DVECTOR_BYTES={vector_bytes}" * bool(vector_bytes))
    rng, scratch = np.random.default_rng(0), [aligned_zeros(matmuls.SCRATCH_BYTES) for _ in range(3)]
    sides = [4, 7, 16, 32, 33, 64, 131]
    shapes = [(*rng.choice(sides, 2), rng.choice([1, 3, *sides, 401])) for _ in range(60)]
    for rows, columns, depth in [*shapes, (1100, 20, 760), (9, 2100, 70), (40, 150, 1601)]:
        batch, adding = (2,) * int(rows * columns < 1000), bool(rng.integers(2))
        a, b = (operand(rng, shape, as_dtype(dtype)) for shape in ((*batch, rows, depth), (depth, columns)))
        whole = np.ones((*batch, rows + 1, columns + 1), np.float32)
        expected, spaces = whole.copy(), scratch[: rng.integers(1, 4)]
        expected[..., :-1, :-1] = a.astype(np.float32) @ b.astype(np.float32) + adding
        for space in spaces:
            space.fill(255)
        operands = Matrices(a), Matrices(b), whole[..., :-1, :-1]
        for launch in matmuls.matmul_launches(shared_compiler(), *operands, adding, spaces, method):
            launch()
        np.testing.assert_array_equal(whole, expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instructions are x86's")
@pytest.mark.parametrize(("method", "instruction"), [(DOTS, "vdpbf16ps"), (AMX, "tdpbf16ps")])
def test_the_real_instructions_assemble(monkeypatch, method, instruction):
    found, run = [], subprocess.run

    def for_another_processor(command, **options):
        command = ["-march=sapphirerapids" if word == "-march=native" else word for word in command]
        done = run(command, **options)
        found.append(run(["objdump", "-d", command[command.index("-o") + 1]], capture_output=True, text=True).stdout)
        return done

    monkeypatch.setattr(subprocess, "run", for_another_processor)
    monkeypatch.setenv("CC", f"cc -DNEVER_RUN_{np.random.default_rng().integers(1 << 60)}")
    shared_compiler().kernel("matmul.c", **matmuls.macros(as_dtype("bfloat16"), method))
    assert instruction in found[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds", "chosen"), [((1, 0.5, 0.1), (AMX, 10)), ((1, 0.5, 0.8), (DOTS, 2)), ((1, 2, 0.95), (WIDENED, 1))]
)
def test_the_method_is_chosen_by_timing_and_kept(monkeypatch, seconds, chosen):
    monkeypatch.setenv("CC", EMULATING)
    monkeypatch.setattr(
        bfloat16, "_VERDICTS", bfloat16.CachedFiles(f"test{np.random.default_rng().integers(1 << 60)}", 1)
    )
    monkeypatch.setattr(bfloat16, "offered", lambda: [DOTS, AMX])
    monkeypatch.setattr(bfloat16, "_seconds", lambda _, method: seconds[method])
    assert bfloat16.fastest.__wrapped__(shared_compiler()) == chosen
    monkeypatch.setattr(bfloat16, "_seconds", None)
    assert bfloat16.fastest.__wrapped__(shared_compiler()) == chosen


def test_a_method_that_gives_wrong_results_is_not_used(monkeypatch):
    monkeypatch.setenv("CC", f"{EMULATING} -DFAULT")
    monkeypatch.setattr(bfloat16, "_seconds", lambda _, method: 1 if method is WIDENED else 0.1)
    with pytest.warns(match="AMX gave wrong results"):
        assert bfloat16._measure(shared_compiler(), [AMX]) == (WIDENED, 1)


def test_plans_are_priced_at_the_chosen_methods_rate(monkeypatch):
    model, x = sw.nn.Linear(1024, 1024), np.zeros((1024, 1024), np.float32)
    monkeypatch.setattr(bfloat16, "fastest", lambda _: (AMX, 8.0))
    plain, fast, other = (sw.plan(model, (x,), dtype=dtype).step_time for dtype in (None, "bfloat16", "float16"))
    assert fast < 0.5 * plain < 0.7 * other


@pytest.mark.parametrize("method", [WIDENED, slow(DOTS), slow(AMX)])
def test_convolutions_and_experts_use_it_in_all_passes(monkeypatch, method):
    if method is not WIDENED:
        monkeypatch.setenv("CC", EMULATING)
    monkeypatch.setattr(bfloat16, "fastest", lambda _: (method, 1.0))
    monkeypatch.setattr(kernels, "bind_call", None)
    rng = np.random.default_rng(0)
    arrays = [np.float32(rng.integers(-1, 2, x)) for x in ((2, 7, 13, 11), (6, 7, 2, 3), (3, 10, 9))]
    indices, by = rng.integers(0, 3, (2, 6, 6)), np.float32(rng.integers(-1, 2, (2, 6, 6, 10)))

    def ours(x, filters, experts, indices, by):
        return (sw.ops.routed_linear(sw.ops.conv(x, filters, stride=(2, 1)), experts, indices) * by).sum()

    x, filters, experts = given = [torch.tensor(x, requires_grad=True) for x in arrays]
    (
        loss := (
            (experts[indices] @ torch.conv2d(x, filters, stride=(2, 1))[..., None])[..., 0] * torch.tensor(by)
        ).sum()
    ).backward()
    result, found = loss_and_gradients(Function(ours, *arrays), (indices, by), dtype="bfloat16", device="cpu")
    assert result.loss == loss.item()  # whole numbers this small are not rounded
    for number, tensor in enumerate(given):
        np.testing.assert_array_equal(found[f"w.{number}"], tensor.grad)

"""Checkpoints between a GPU and the CPU."""

import numpy as np
import pytest
from support.checkpoints import assert_same_weights, losses, small_step
from support.jobs import on_ranks, slow


@pytest.mark.parametrize("dtype", ["bfloat16", slow(None)])
def test_a_step_on_a_gpu_saves_and_loads(cuda, tmp_path, dtype):
    step, on_cpu = small_step(2, device="cuda", dtype=dtype), small_step(dtype=dtype)
    step.save(tmp_path / "c", wait=False)
    weights, expected = step.state_dict(), losses(step, 2)
    on_cpu.load(tmp_path / "c")
    assert_same_weights(on_cpu, weights)
    on_cpu.save(tmp_path / "d")
    step.load(tmp_path / "d")
    assert losses(step, 2) == expected
    np.testing.assert_allclose(losses(on_cpu, 2), expected, rtol=1e-2 if dtype else 1e-5)


def test_state_in_the_hosts_memory_trains_saves_and_loads(cuda, tmp_path):
    step, on_cpu = small_step(2, device="cuda", offload="optimizer"), small_step()
    assert step.plan.record.host_memory and not step.plan.record.memory.optimizer
    step.save(tmp_path / "c")
    on_cpu.load(tmp_path / "c")
    expected = losses(small_step(2), 2)
    np.testing.assert_allclose([losses(step, 2), losses(on_cpu, 2)], [expected] * 2, rtol=1e-5)
    step.load(tmp_path / "c")
    np.testing.assert_allclose(losses(step, 2), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.cuda_source
@pytest.mark.usefixtures("new_emulator")
def test_what_emulated_gpus_saved_goes_on_elsewhere(tmp_path):
    on_ranks(2, "emulated", "own", "resuming", "save", tmp_path, "tables:1:cached", "cuda", timeout=500)
    on_ranks(3, "resuming", "load", tmp_path, "tables:1:cached")

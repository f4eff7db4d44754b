"""A whole step on one GPU: training, graphs, errors and fallbacks."""

import gc
import os
import sys

import numpy as np
import pytest
import torch
from support import torch_models
from support.cuda import schedule_for
from support.jobs import command, shardwright
from support.models import Function, Mlp, mlp_batch

import shardwright as sw
from shardwright.graph.ir import OPS
from shardwright.graph.registry import primitive
from shardwright.runtime.cache import cache_folder
from shardwright.runtime.cuda import compiler, library
from shardwright.runtime.cuda.blas import Gemm
from shardwright.runtime.cuda.device import device_for
from shardwright.runtime.cuda.schedule import COMPUTE, Await, Mark


@pytest.mark.parametrize("name", ["small_gpt", pytest.param("llama", marks=pytest.mark.slow)])
def test_training_matches_pytorch(cuda, name):
    torch.manual_seed(0)
    step = torch_models.check_against_torch(*getattr(torch_models, name)(), clip_norm=0.5, device="auto")
    assert step._executor.graph and cuda.gpu.name in str(step.plan)


def _look_up(**options):
    table, ids = np.ones((5, 4), np.float32), np.array([1, 2])
    model = Function(lambda table, ids, x: (sw.ops.embedding(table, ids) * x).sum(), table)
    return sw.parallelize(model, (ids, np.float32(1)), optimizer=sw.optim.SGD(0.5), device="cuda", **options), ids


def test_errors_are_flags_that_leave_the_weights_alone(cuda):
    step, ids = _look_up()
    losses = [step(ids, np.float32(1)).loss for _ in range(2)]
    with pytest.raises(sw.ShardwrightError, match="index 1000000 is out of range"):
        step(np.array([1, 1_000_000]), np.float32(1))
    with pytest.raises(sw.ShardwrightError, match="not finite"):
        step(ids, np.float32("inf"))
    assert [*losses, step(ids, np.float32(1)).loss] == [8, 4, 0] and step._executor.graph


@pytest.mark.cuda_source
def test_a_step_is_one_graph_launch_and_one_wait(emulator):
    step, ids = _look_up()
    step(ids, np.float32(1)), step(ids, np.float32(1))
    emulator.runtime.calls.clear()
    step(ids, np.float32(1))
    assert emulator.runtime.calls == {"graphLaunch": 1, "streamSynchronize": 1}


@pytest.mark.cuda_source
def test_a_capture_that_fails_is_said_and_survived(emulator, monkeypatch):
    step, ids = _look_up()
    monkeypatch.setattr(emulator.driver, "status", 801)
    with pytest.warns(sw.ShardwrightWarning, match="cannot be captured as a CUDA graph") as seen:
        assert [step(ids, np.float32(1)).loss for _ in range(3)] == [8, 4, 0]
    assert len(seen) == 1


def test_an_op_with_no_kernel_runs_on_the_host_and_says_so_once(cuda):
    @primitive("r c:whole -> r c")
    def sort_rows(x: "Array"):  # noqa: F821
        return np.sort(x)

    del OPS["sort_rows"]
    x = np.random.default_rng(0).standard_normal((4, 6), np.float32)
    with pytest.warns(sw.ShardwrightWarning, match="sort_rows has no CUDA kernel") as seen:
        step = sw.parallelize(Function(lambda x: sort_rows(sort_rows(-x).T) * 2), (x,), device="cuda")
    for scale in (1, 2, 3):
        np.testing.assert_array_equal(step(x * scale), np.sort(np.sort(-x * scale).T) * 2)
    assert len(seen) == 1 and not step._executor.graph


def test_running_out_of_memory_names_the_bytes(cuda):
    model, x = Function(lambda x: (x[:, None] * x) @ x), np.ones(1 << 19, np.float32)
    with pytest.raises(sw.ShardwrightError, match=r"needs 10995\d{8} bytes, and \d+ of \d+ are free.*memory_limit"):
        sw.parallelize(model, (x,), device="cuda", memory_limit="2TiB")
    with pytest.raises(sw.ShardwrightError, match="no plan fits"):
        sw.plan(model, (x,), device="cuda")


@pytest.mark.cuda_source
def test_a_dropped_step_gives_its_memory_back(emulator):
    device_for(0), gc.collect()
    before, (step, ids) = set(emulator.runtime.device_memory), _look_up()
    step(ids, np.float32(1)), step(ids, np.float32(1))
    assert len(set(emulator.runtime.device_memory) - before) == 3, "state, constants and working memory"
    del step
    assert len(set(emulator.runtime.device_memory) - before) == 1, "the parameters still have their values"
    gc.collect()
    assert set(emulator.runtime.device_memory) == before


@pytest.mark.cuda_source
def test_gradients_travel_while_earlier_layers_compute():
    schedule = schedule_for(Mlp(64, 256, pairs=4), mlp_batch(512, 64), 2, "data", optimizer=sw.optim.AdamW())
    sent, hidden = [], set()
    for order, stream in schedule.commands:
        if isinstance(order, Mark) and stream != COMPUTE:
            sent.append(order.number)
        elif isinstance(order, Await) and stream == COMPUTE:
            sent = [number for number in sent if number > order.number]
        elif isinstance(order, Gemm):
            hidden.update(sent)
    assert len(hidden) >= 14, "of the 16 parameters, only the first layer's two have no product after them"


@pytest.mark.cuda_source
def test_kernels_are_cached_and_a_damaged_one_is_made_again(emulator, monkeypatch):
    source = f'extern "C" __global__ void __launch_bounds__(32) KERNEL() {{}} // {os.urandom(8).hex()}\n'
    compiled, real = [], compiler.compile_kernels
    monkeypatch.setattr(compiler, "compile_kernels", lambda batch, *rest: compiled.extend(batch) or real(batch, *rest))
    for _ in range(2):
        compiler.CudaCompiler(90).functions([source])
    assert len(compiled) == 1
    (cache_folder() / f"{compiled[0]}.cubin").write_bytes(b"damaged" * 9)
    assert compiler.CudaCompiler(90).functions([source])[source] and len(compiled) == 2


@pytest.mark.cuda_source
def test_a_gpu_that_nvrtc_does_not_know_is_not_used(new_emulator, monkeypatch):
    new_emulator([b"ancient"], capability=61).install(monkeypatch)
    with pytest.raises(sw.ShardwrightError, match=r"compute capability 6\.1\. Use the extra \[cuda12\]"):
        sw.parallelize(Mlp(), mlp_batch(), device="cuda")


@pytest.mark.cuda_source
def test_a_newer_gpu_of_a_known_family_takes_that_familys_code(new_emulator, monkeypatch):
    new_emulator([b"newer"], capability=88).install(monkeypatch)
    step, ids = _look_up()
    assert step(ids, np.float32(1)).loss == 8


@pytest.mark.slow
@pytest.mark.cuda_source
def test_cupy_without_a_driver_gives_the_cpu_and_one_line(new_emulator, monkeypatch):
    if library.has_driver():
        pytest.skip("this machine has a driver")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    words = ("train", "-n", 2, "--steps", 1, "--seq-len", 8, "--json")
    (line,) = shardwright(*words).stderr.splitlines()
    assert "steps run on the CPU, because CuPy is installed, but there is no NVIDIA driver" in line
    with pytest.raises(sw.ShardwrightError, match=r'device is "cuda", but .*no NVIDIA driver\. Install one'):
        sw.parallelize(Mlp(), mlp_batch(), device="cuda")
    monkeypatch.setattr(library, "has_driver", lambda: True)  # now the real CuPy is asked, as with too old a driver
    with pytest.warns(sw.ShardwrightWarning, match=r"no usable GPU \(cudaErrorInsufficientDriver"):
        sw.parallelize(Mlp(), mlp_batch())


@pytest.mark.cuda_source
def test_cupy_loads_though_the_home_folder_cannot_be_written(new_emulator, tmp_path):
    (tmp_path / "file").touch()
    env = {"HOME": str(tmp_path / "file" / "home"), "TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    code = "from shardwright.runtime.cuda import library; print(library.bindings().nvrtc.getVersion())"
    assert command(sys.executable, "-c", code, env=env, inherit=False).stderr.count("so the cache is in") == 1
    assert list(tmp_path.glob("shardwright-*/cupy"))

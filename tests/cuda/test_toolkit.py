"""The real NVRTC, cuBLAS and CuPy, as far as they can be asked without a GPU."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import workloads
from support.cuda import schedule_for, sources, sources_of_op_cases
from support.models import Function

import shardwright as sw
from shardwright.runtime.cuda import blas, library
from shardwright.runtime.cuda.compiler import compile_kernels

pytestmark = [pytest.mark.cuda_source, pytest.mark.usefixtures("new_emulator")]


def _compile(kernels, capabilities=(80, 90)):
    """For each GPU, each kernel's bytes of stack, which registers that spill or arrays that are indexed take."""
    named = {f"kernel{i}": source for i, source in enumerate(kernels)}

    def stacks(capability):
        image, log = compile_kernels(named, capability, ["--ptxas-options=--verbose"])
        assert image.startswith(b"\x7fELF")
        found = dict(re.findall(r"properties for (kernel\d+)\s.*?(\d+) bytes stack frame", log, re.DOTALL))
        assert found.keys() == named.keys()
        return list(map(int, found.values()))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(stacks, capabilities))


def _workload_sources(dtype, ranks):
    found = []
    for factory in workloads.WORKLOADS.values():
        with torch.device("meta"):
            model, batch = factory()
        batch = [torch.zeros(x.shape, dtype=x.dtype) for x in batch]
        found += sources(schedule_for(model, batch, ranks, optimizer=sw.optim.AdamW(), dtype=dtype))
    return list(dict.fromkeys(found))


@pytest.mark.parametrize(
    ("dtype", "ranks"),
    [("bfloat16", 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("float32", 1), ("float16", 2)])],
)
def test_the_workloads_kernels_compile_and_stay_in_registers(dtype, ranks):
    for stacks in _compile(_workload_sources(dtype, ranks)):
        assert max(stacks) <= 64


def test_the_op_tests_kernels_compile():
    _compile(sources_of_op_cases())


def _attention_sources(dtype):
    model = Function(lambda x: (sw.ops.attention(x, x, x, causal=True, keep_prob=0.9) * 3).sum())
    model.w = [sw.nn.Parameter((2, 256, 32), sw.nn.normal())]
    return sources(schedule_for(model, (), optimizer=sw.optim.SGD(), dtype=dtype))


def test_attention_uses_tensor_cores_and_loops_move_vectors(monkeypatch):
    nvrtc = library.bindings().nvrtc
    monkeypatch.setattr(nvrtc, "getCUBIN", nvrtc.getPTX)
    named = {f"kernel{i}": source for i, source in enumerate(_attention_sources("float16"))}
    ptx = compile_kernels(named, 90)[0].decode()
    for name, text in re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx, re.DOTALL):
        if "Attention" in named[name]:
            assert "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" in text and "cp.async" in text
        elif "Vector<float, 4>" in named[name]:
            assert re.search(r"(ld|st)\.global(\.nc)?\.(v4\.[bf]32|v2\.b64)", text), named[name]
    assert "atom." not in ptx and "red." not in ptx.replace("shared.", "").replace("pred.", "")


def test_kernels_compile_for_older_and_newer_gpus():
    _compile(_attention_sources("bfloat16"), (75, 120))


def test_cublas_is_called_as_its_header_says():
    from support.emulator.signatures import cublas_constant, cublas_prototype

    loaded = library.cublas()
    for name, parameters in blas.PROTOTYPES.items():
        ours = [ctypes.c_void_p if issubclass(kind, ctypes._Pointer) else kind for kind in parameters]
        assert hasattr(loaded, name) and ours == list(cublas_prototype(name).values()), name
    assert {name: cublas_constant(name) for name in blas.CONSTANTS} == blas.CONSTANTS


def test_cupy_knows_the_device_properties_that_we_read(emulator, monkeypatch):
    """Without a driver it cannot be asked for them, but their names are in its compiled code."""
    import cupy_backends.cuda.api.runtime as compiled

    code = Path(compiled.__file__).read_bytes()
    assert [key for key in emulator.runtime.getDeviceProperties(0) if key.encode() not in code] == []

"""The real NVRTC, cuBLAS and CuPy, as far as they can be asked without a GPU."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import workloads
from support.cuda import expert_layer, schedule_for, schedules_of_op_cases, sources, sources_of_op_cases
from support.jobs import slow
from support.models import Function, tiny_gpt

import shardwright as sw
from shardwright.graph.floats import as_dtype, full_type
from shardwright.graph.ir import OPS, OpForm
from shardwright.program import lower, substitutes
from shardwright.program.ops import COLLECTIVES, MARKS, folded_matmul
from shardwright.runtime.cuda import blas, device, library
from shardwright.runtime.cuda.binding import arrays_of
from shardwright.runtime.cuda.compiler import PLAIN, compile_kernels
from shardwright.runtime.cuda.forms import Form, Trial
from shardwright.runtime.cuda.kernels import KERNELS
from shardwright.runtime.cuda.launches import CudaLaunch
from shardwright.runtime.cuda.schedule import OnHost
from shardwright.runtime.cuda.selftest.report import all_kinds
from shardwright.runtime.cuda.selftest.trials import prepared
from shardwright.runtime.cuda.vendor import cublaslt

pytestmark = [pytest.mark.cuda_source, pytest.mark.usefixtures("new_emulator")]


def _compile(kernels, capabilities=(80, 90), quickly=False):
    """For each GPU, each kernel's bytes of stack, which registers that spill or arrays that are indexed take."""
    named = {f"kernel{i}": source for i, source in enumerate(kernels)}

    def stacks(capability):
        image, log = compile_kernels(
            named, capability, ["--ptxas-options=--verbose", *["--Ofast-compile=mid"] * quickly]
        )
        assert image.startswith(b"\x7fELF")
        found = dict(re.findall(r"properties for (kernel\d+)\s.*?(\d+) bytes stack frame", log, re.DOTALL))
        assert found.keys() == named.keys()
        for name, report in re.findall(r"properties for (kernel\d+)\s(.*?Used [^\n]*)", log, re.DOTALL):
            assert quickly or not (re.search("Attention|Experts<", named[name]) and "smem" in report), (
                "its launch may take all shared memory"
            )
        return list(map(int, found.values()))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(stacks, capabilities))


def _workload_sources(dtype, ranks, general):
    found = []
    for factory in workloads.WORKLOADS.values():
        with torch.device("meta"):
            model, batch = factory()
        batch = [torch.zeros(x.shape, dtype=x.dtype) for x in batch]
        found += sources(schedule_for(model, batch, ranks, general=general, optimizer=sw.optim.AdamW(), dtype=dtype))
    return list(dict.fromkeys(found))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "ranks", "general", "capabilities"),
    [
        ("bfloat16", 1, False, [90]),
        ("bfloat16", 1, False, [80]),
        ("float32", 1, False, [80, 90]),
        ("float16", 2, False, [80, 90]),
        ("bfloat16", 2, True, [80, 90]),
    ],
    ids=str,
)
def test_the_workloads_kernels_compile_and_stay_in_registers(dtype, ranks, general, capabilities):
    for stacks in _compile(_workload_sources(dtype, ranks, general), capabilities):
        assert max(stacks) <= 64


@pytest.mark.slow
@pytest.mark.parametrize("capabilities", [(80, 90), (90, 80)], ids=str)
def test_the_op_tests_kernels_compile_and_none_is_left_to_the_host(capabilities):
    """Each case compiles every kernel, for one of the two GPUs."""
    orders = (order for schedule in schedules_of_op_cases() for order, _ in schedule.commands)
    assert {order.call.op.name for order in orders if isinstance(order, OnHost)} == set()
    kernels = sources_of_op_cases()
    for number, first in enumerate(
        range(0, len(kernels), 50)
    ):  # The compiler's time grows faster than a file's length.
        _compile(kernels[first : first + 50], [capabilities[number % 2]], quickly=True)


@pytest.mark.slow
@pytest.mark.parametrize("general", [False, True])
def test_they_compile_with_all_optimizations_in_both_forms(general):
    _compile(sources_of_op_cases(general), [90])


def test_every_primitive_has_a_way_to_run_on_a_gpu():
    """Also those that have no case, because only gradients and optimizers use them."""
    primitives = (
        op for op in OPS.values() if op.form is OpForm.PRIMITIVE and op.function.__module__.startswith("shardwright.")
    )
    plain = {op for op in primitives if op.has_kernels and not (op.scalar or op.reducer or op.expansion)}
    assert plain - {*KERNELS, *COLLECTIVES, *MARKS, *lower._RULES, *substitutes._ALWAYS} == {
        folded_matmul
    }  # only lowering for CPUs makes it


def _attention_sources(dtype, general=False, mask=None):
    model = Function(lambda x: (sw.ops.attention(x, x, x, mask, causal=True, keep_prob=0.9) * 3).sum())
    model.w = [sw.nn.Parameter((2, 256, 32), sw.nn.normal())]
    return sources(schedule_for(model, (), general=general, optimizer=sw.optim.SGD(), dtype=dtype))


def test_attention_uses_tensor_cores_and_loops_move_vectors(monkeypatch):
    nvrtc = library.bindings().nvrtc
    monkeypatch.setattr(nvrtc, "getCUBIN", nvrtc.getPTX)
    named = {f"kernel{i}": source for i, source in enumerate(_attention_sources("float16"))}
    ptx = compile_kernels(named, 90)[0].decode()
    for name, text in re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx, re.DOTALL):
        if "Attention" in named[name]:
            assert "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" in text and "cp.async" in text
        elif "load<4>" in named[name] and "Vector<float, 4>" in named[name]:
            assert re.search(r"(ld|st)(\.global)?(\.nc)?\.(v4\.[bf]32|v2\.b64)", text), named[name]
    assert "atom." not in ptx and "red." not in ptx.replace("shared.", "").replace("pred.", "")


def _expert_sources(dtype, general=False, width=4096):
    """Of a layer of Mixtral's. The sort, the products with the weights and their transposes, and the outer one."""
    layer = expert_layer(4096, width, 14336, full_type(as_dtype(dtype)))
    schedule = schedule_for(*layer, general=general, optimizer=sw.optim.SGD(), dtype=dtype, memory_limit="1TiB")
    kinds = ("Router<", "TRANSPOSED = 0", "TRANSPOSED = 1", ".outer(")
    return [next(source for source in sources(schedule) if kind in source) for kind in kinds]


@pytest.mark.parametrize(
    ("dtype", "general", "width"),
    [
        ("bfloat16", False, 4096),
        slow("float16", True, 4096),
        slow("bfloat16", True, 4095),
        slow("float32", False, 4096),
        slow("float32", True, 4095),
        slow("float64", True, 4096),
    ],
)
def test_the_experts_kernels_do_not_spill(dtype, general, width):
    assert _compile(_expert_sources(dtype, general, width)) == [[0] * 4] * 2


def test_experts_use_tensor_cores_and_copy_vectors(monkeypatch):
    nvrtc = library.bindings().nvrtc
    monkeypatch.setattr(nvrtc, "getCUBIN", nvrtc.getPTX)
    named = {f"kernel{i}": source for i, source in enumerate(_expert_sources("bfloat16")[1:])}
    ptx = compile_kernels(named, 80, ["--Ofast-compile=mid"])[0].decode()
    assert all("LEFT_ALIGNED = 1" in x and "RIGHT_ALIGNED = 1" in x for x in named.values())
    assert "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" in ptx and "cp.async" in ptx and "atom." not in ptx


def test_the_general_form_compiles():
    def forward(table, ids):
        x = sw.ops.dropout(sw.ops.layer_norm(sw.ops.cumsum(sw.ops.embedding(table, ids), 1) * table[0]), 0.1)
        return (sw.ops.attention(x, x, x, causal=True) + sw.ops.uniform_real(x.shape)).sum()

    model, ids = Function(forward, np.ones((9, 16), np.float32)), np.zeros((3, 50), int)
    _compile(sources(schedule_for(model, (ids,), general=True, optimizer=sw.optim.SGD(), dtype="bfloat16")), [90])


def test_many_sums_in_one_loop_fit_in_shared_memory():
    model = Function(lambda x: [(x + i).sum(0) for i in range(8)])
    _compile(sources(schedule_for(model, (np.zeros((64, 64)),))), [80])


def test_padded_rows_of_odd_length_move_in_vectors():
    model = Function(lambda w, x, y: sw.ops.cross_entropy(sw.ops.linear(x, w), y), np.zeros((50257, 8), np.float32))
    inputs = (np.zeros((4, 8), np.float32), np.zeros(4, int))
    found = [
        x for x in sources(schedule_for(model, inputs, optimizer=sw.optim.SGD(), dtype="bfloat16")) if "50264" in x
    ]
    assert len(found) == 2 and all("= load<8>(" in source for source in found)


@pytest.mark.slow
def test_kernels_compile_for_older_and_newer_gpus():
    _compile(_attention_sources("bfloat16"), (75, 120))


@pytest.mark.slow
@pytest.mark.parametrize("general", [False, True])
def test_attention_with_a_mask_compiles_without_spilling(general):
    stacks = _compile(_attention_sources("bfloat16", general, np.tri(256, dtype=bool)))
    assert not any(map(any, stacks))


@pytest.mark.slow
def test_the_experts_kernels_compile_for_older_and_newer_gpus():
    _compile(_expert_sources("bfloat16"), (75, 120))


@pytest.mark.parametrize(("module", "load"), [(blas, library.cublas), (cublaslt, library.cublas_lt)])
def test_cublas_is_called_as_its_header_says(module, load):
    from support.emulator.signatures import cublas_prototype, header_constant

    for name, parameters in module.PROTOTYPES.items():
        ours = [ctypes.c_void_p if issubclass(kind, ctypes._Pointer) else kind for kind in parameters]
        assert hasattr(load(), name) and ours == list(cublas_prototype(name).values()), name
    assert {name: header_constant(name) for name in module.CONSTANTS} == module.CONSTANTS


def test_cublas_lt_and_the_driver_have_the_structure_and_the_flag_that_we_assume():
    from support.emulator.signatures import cublas_fields, header_constant

    assert cublas_fields("cublasLtMatmulAlgo_t") == [("uint64_t", "data", "8")]
    kinds = {"cublasLtMatmulAlgo_t": ctypes.c_uint64 * 8, "size_t": ctypes.c_size_t, "float": ctypes.c_float}
    fields = [
        (name, kinds.get(kind, ctypes.c_int), n) for kind, name, n in cublas_fields("cublasLtMatmulHeuristicResult_t")
    ]
    assert [(name, kind * int(n) if n else kind) for name, kind, n in fields] == list(cublaslt.Heuristic._fields_)
    assert header_constant("CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY") == device.USE_NODE_PRIORITY


def test_every_buffer_starts_where_the_libraries_are_fastest():
    schedule = schedule_for(*tiny_gpt(width=24, rows=3, length=5), optimizer=sw.optim.AdamW(), dtype="bfloat16")
    arrays = [x for command, _ in schedule.commands for x in arrays_of(command)]
    assert len(arrays) > 100 and not any(x.buffer.offset % 256 for x in arrays if x.buffer.count > 1)


@pytest.mark.slow
@pytest.mark.parametrize("form", [Form.CONSTANT, Form.GENERAL, Form.PLAIN], ids=lambda form: form.name)
def test_the_self_tests_kernels_compile(form, new_emulator, monkeypatch):
    with monkeypatch.context() as patch:
        new_emulator([b"compiled"]).install(patch)
        ready = [x for kind in dict.fromkeys(all_kinds()) for x in prepared(Trial(kind, form), device.device_for(0))]
    kernels = list(dict.fromkeys(x.source for own in ready for x in own.commands if isinstance(x, CudaLaunch)))
    for is_plain in (False, True):
        own = [x for x in kernels if x.startswith(PLAIN) == is_plain]
        for first in range(0, len(own), 50):
            _compile(own[first : first + 50], [90], quickly=True)


def test_cupy_knows_the_device_properties_that_we_read(emulator, monkeypatch):
    """Without a driver it cannot be asked for them, but their names are in its compiled code."""
    import cupy_backends.cuda.api.runtime as compiled

    code = Path(compiled.__file__).read_bytes()
    assert [key for key in emulator.runtime.getDeviceProperties(0) if key.encode() not in code] == []

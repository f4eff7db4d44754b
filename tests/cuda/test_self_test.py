"""A fault is planted in each kind of kernel in the emulator. Training then gives the CPU's losses, or is refused."""

import numpy as np
import pytest
from support.jobs import slow
from support.models import Function

import shardwright as sw
from shardwright.runtime.cuda.device import device_for
from shardwright.runtime.cuda.forms import Form, KernelKind, Trial
from shardwright.runtime.cuda.kernels import KERNELS
from shardwright.runtime.cuda.memory import DeviceArena
from shardwright.runtime.cuda.selftest import report, verdicts
from shardwright.runtime.job.world import world

ops, rng = sw.ops, np.random.default_rng(0)
IDS = rng.integers(0, 9, 24)


LAYERS = {
    "plain": lambda x: ops.tanh(x @ x.T),
    "attention": lambda x: ops.attention(x[None], x[None], x[None], causal=True),
    "dropout": lambda x: ops.dropout(x, 0.5),
    "random": lambda x: x * ops.uniform_real(x.shape),
    "scatter": lambda x: ops.tensor_scatter(x, IDS, x * 2, "max"),
    "sort": lambda x: ops.sort(x)[0] * np.arange(16, dtype=np.float32),
    "cumsum": lambda x: ops.cumsum(x, 1),
    "experts": lambda x: ops.experts(
        x, IDS[:, None] % 2, x[:, :1], x[:16].reshape(2, 2, 4, 16), x[:8].reshape(2, 16, 4)
    ),
}


def losses(layer, device, sparse=False, **options):
    def forward(table, bias, ids):
        x = ops.sparse_gather_v2(table, ids) if sparse else ops.embedding(table, ids)
        return ops.square(LAYERS[layer](x + bias)).mean()

    model = Function(forward, *(np.random.default_rng(1).normal(0, 0.5, x).astype("f") for x in ((90, 16), 16)))
    step = sw.parallelize(
        model, (IDS,), optimizer=sw.optim.SGD(1e-3 if layer == "experts" else 0.05, 0.5), device=device, **options
    )
    return [step(IDS).loss for _ in range(3)]


HALF = {"dtype": "bfloat16"}
ONLY_ON_TENSOR_CORES = "SW_ARCH >= 800 ? 2 : 1"
# The kind that must be named, the layer, the right and the wrong source, and the step's options.
SURVIVED = [
    ("attention (", "attention", "boost / totals[0],", f"({ONLY_ON_TENSOR_CORES}) * boost / totals[0],", HALF),
    slow("attention_grad (", "attention", "key_sums, scale, scale)", "key_sums, scale, -scale)", {}),
    slow(
        "routed_linear (", "experts", "(sums[i][j + 1], a[i], b[2], b[3])", "(sums[i][j + 1], a[i], b[3], b[2])", HALF
    ),
    slow("routed_outer (", "experts", ".outer(grad, x, out)", ".outer(grad, grad, out)", {}),
    slow("dropout_gen_mask", "dropout", "four.at[i] = bits >> i & 1", "four.at[i] = bits >> (3 - i) & 1", {}),
    slow("random_words", "random", "index & 2 ?", "index & 4 ?", {}),
    slow("embedding (", "plain", "store(vector, rows + c.row(i)", "if (i) store(vector, rows + c.row(i)", {}),
    slow("add_rows (", "plain", "while (++i < c.COUNT && target(i) == found)", "while (false)", {}),
    slow("fold_rows (", "scatter", "while (++i < c.COUNT && target(i) == found)", "while (false)", {}),
    slow(
        "put_rows (", "plain", "if (0 <= found && found < c.HELD)\n", "if (0 < found && found < 4)\n", {"sparse": True}
    ),
    slow("argsort (", "sort", "return (a < b || b != b) != (bool)C::DESCENDING", "return a < b", {}),
    slow("cumsum (", "cumsum", "if (lane >= distance)", "if (lane > distance)", {}),
    slow("batched loops", "plain", "if (block >= own.blocks) return;", "if (block + 1 >= own.blocks) return;", {}),
    slow("fused loops (", "plain", "group < 300;", "group < 299;", {}),
]


@pytest.mark.cuda_source
@pytest.mark.parametrize(("kind", "layer", "right", "wrong", "options"), SURVIVED, ids=lambda x: str(x)[:16])
def test_a_faulty_kernel_gives_way_to_a_simpler_form(fresh, kind, layer, right, wrong, options):
    fresh.nvrtc.planted = [(right, wrong)]
    with pytest.warns(sw.ShardwrightWarning, match="failed its self-test .* a simpler and slower form") as seen:
        found = losses(layer, "cuda", **options)
    assert any(str(x.message).startswith(kind) for x in seen)
    np.testing.assert_allclose(found, losses(layer, "numpy", **options), rtol=2e-2 if "dtype" in options else 1e-5)


@pytest.mark.cuda_source
def test_matmuls_become_loops_if_cublas_is_wrong(fresh):
    fresh.cublas.error = 1e-2
    with pytest.warns(sw.ShardwrightWarning, match=r"cuBLAS \(float32, float32\) failed its self-test \(1 of") as seen:
        np.testing.assert_allclose(losses("plain", "cuda"), losses("plain", "numpy"), rtol=1e-5)
    assert len(seen) == 1


@pytest.mark.cuda_source
def test_a_graph_that_loses_work_is_not_used(fresh, monkeypatch):
    monkeypatch.setattr(fresh.runtime, "graphLaunch", lambda graphExec, stream: None)
    with pytest.warns(sw.ShardwrightWarning, match="CUDA graph failed its self-test .* it is not used"):
        np.testing.assert_allclose(losses("plain", "cuda"), losses("plain", "numpy"), rtol=1e-5)


@pytest.mark.cuda_source
@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        (r"function \(tanh,", "SW_REAL(tanh)", "SW_INLINE float sw_tanh(float x) { return tanhf(x) * 1.001f; }"),
        slow("fused loops", "for (unsigned group = 1; group < groups", "for (unsigned group = 2; group < groups"),
        slow("fused loops", "for (unsigned i = 1; i < lanes / 32; i++)", "for (unsigned i = 2; i < lanes / 32; i++)"),
    ],
)
def test_a_job_is_refused_if_no_form_passes(fresh, kind, right, wrong):
    fresh.nvrtc.planted = [(right, wrong)]
    with pytest.raises(sw.ShardwrightError, match=f"no form of {kind}.*differ from NumPy's.*doctor --self-test"):
        losses("plain", "cuda")


@pytest.mark.cuda_source
def test_state_in_host_memory_is_refused_if_kernels_cannot_reach_it(fresh, monkeypatch):
    plain = DeviceArena.address  # so kernels read and write a little beside the host's arrays
    monkeypatch.setattr(DeviceArena, "address", lambda self, x: plain(self, x) + 16 * x.buffer.on_host)
    with pytest.raises(sw.ShardwrightError, match="no form of host memory"):
        losses("plain", "cuda", offload="optimizer", **HALF)


@pytest.mark.cuda_source
def test_a_crash_ends_the_job_and_the_next_one_leaves_the_kernel_out(fresh, start_again):
    def crash(*_):
        fresh.runtime.has_crashed = True

    fresh.cublas._matrices = lambda *_: crash() or np.zeros((1, 1, 1))
    with pytest.raises(
        sw.ShardwrightError, match=r"cuBLAS .* crashed in its self-test .*IllegalAddress.* Start the job"
    ):
        losses("plain", "cuda")
    start_again()
    with pytest.warns(sw.ShardwrightWarning, match="cuBLAS .* failed its self-test"):
        np.testing.assert_allclose(losses("plain", "cuda"), losses("plain", "numpy"), rtol=1e-5)


@pytest.mark.cuda_source
def test_trials_run_once_for_a_gpu_and_its_driver(fresh, start_again, monkeypatch):
    tried, plain = [], verdicts.prepared
    monkeypatch.setattr(verdicts, "prepared", lambda trial, device: tried.append(trial) or plain(trial, device))
    losses("plain", "cuda")
    count = len(tried)
    start_again()
    losses("plain", "cuda")
    assert len(tried) == len(set(tried)) == count > 5
    start_again().runtime.driverGetVersion = lambda: 13010
    losses("plain", "cuda")
    assert len(tried) == 2 * count


@pytest.mark.slow
@pytest.mark.cuda_source
def test_the_plain_form_of_every_kind_passes_too(emulator, monkeypatch):
    monkeypatch.setattr(report, "HEAD_SIZES", (24,))
    trials = [
        Trial(kind, Form.PLAIN) for kind in report.all_kinds() if not kind.family.startswith(("cuDNN", "cuBLASLt"))
    ]
    assert {op.name for op in KERNELS} < {trial.kind.family for trial in trials}
    assert {str(x.kind): y for x, y in verdicts.verdicts(device_for(0)).of(trials, again=True).items() if y.fault} == {}


@pytest.mark.slow
def test_sound_kernels_pass_in_every_type_that_a_model_can_have(cuda):
    floats = ("float64", "float32", "bfloat16", "float16")
    every = (*floats, "int64", "int32", "int16", "int8", "uint8", "bool")
    kinds = [KernelKind("fused loops", (x,)) for x in every] + [KernelKind("cuBLAS", ("float64", "float64"))]
    kinds += [KernelKind(name, (x, "")) for name in ("embedding", "put_rows", "argsort") for x in every]
    kinds += [KernelKind(name, (x, "")) for name in ("add_rows", "cumsum") for x in every[:-1]]
    kinds += [KernelKind("fold_rows", (x, how)) for how in ("mul", "min", "max") for x in every[:-1]]
    kinds += [KernelKind(name, ("float64", "")) for name in ("routed_linear", "routed_outer")]
    for name in ("attention", "attention_grad"):
        kinds += [KernelKind(name, (x, 3, 5, "causal", "dropout", mask)) for x in floats for mask in (x, "float32")]
    found = verdicts.verdicts(cuda).of([Trial(kind, Form.GENERAL) for kind in kinds], again=True)
    assert {str(trial.kind): x.fault for trial, x in found.items() if x.fault} == {}


@pytest.mark.slow
@pytest.mark.cuda_source
def test_the_report_lists_every_family_and_each_failure(fresh, monkeypatch):
    monkeypatch.setattr(report, "HEAD_SIZES", (16,))
    fresh.cudnn.error = 1
    lines, passes = report.report(device_for(0), world())
    failures = [line for line in lines if line.startswith("FAILED")]
    assert not passes and len(failures) == 34 and all("cuDNN's" in line for line in failures)
    assert "driver 13.0" in lines[0] and not any("left out" in line for line in lines)

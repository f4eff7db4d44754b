"""cuBLASLt and cuDNN in place of our kernels. Timing is overruled, so that each candidate gets to run."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from support import torch_models
from support.cuda import schedule_for
from support.jobs import slow
from support.models import Function, Mlp, loss_and_gradients, mlp_batch

import shardwright as sw
from shardwright.program.instructions import Access, Buffer
from shardwright.runtime.cuda import library
from shardwright.runtime.cuda.binding import LibraryCall, arrays_of, bind_alone
from shardwright.runtime.cuda.device import device_for
from shardwright.runtime.cuda.forms import Form, KernelKind, Trial
from shardwright.runtime.cuda.memory import Scratch
from shardwright.runtime.cuda.selftest.verdicts import TrialResult, verdicts
from shardwright.runtime.cuda.vendor import calls, choices, cudnn, float8
from shardwright.runtime.cuda.vendor.sites import sites
from shardwright.runtime.job.world import world

ops = sw.ops


def real(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


@pytest.fixture
def favoured(cuda, monkeypatch):
    """Each site takes its last candidate that works. It gives the names of those that did, with their ops'."""
    taken = set()

    def fastest(self, site, schedule, form):
        names = [x.name for x in site.candidates if self._seconds_of(x, site, form) < np.inf]
        taken.update((name, site.call.op.name, site.call.attributes.get("epilogue")) for name in names[-1:])
        return names[-1] if names else choices.OURS

    monkeypatch.setattr(choices, "LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(choices.KernelChoices, "_fastest", fastest)
    monkeypatch.setattr(choices._FILES, "read", lambda key: None)
    monkeypatch.setattr(choices._FILES, "write", lambda key, content: None)
    choices.choices.cache_clear()
    yield taken
    choices.choices.cache_clear()


def check(model, inputs=(), tolerance=1e-4, **options):
    (found, grads), (expected, wanted) = (
        loss_and_gradients(model, inputs, **own) for own in ({"device": "cuda", **options}, {"device": "numpy"})
    )
    np.testing.assert_allclose(found.loss, expected.loss, rtol=tolerance)
    for name, grad in wanted.items():
        assert np.linalg.norm(grads[name] - grad) <= tolerance * np.linalg.norm(grad), name


def _perceptron(activation):
    def forward(first, bias, second, other_bias, x):
        return ops.square(ops.linear(activation(ops.linear(x, first, bias)), second, other_bias) @ x.T).mean()

    return Function(forward, real(32, 16), real(32), real(16, 32), real(16)), (real(48, 16),)


def _gelu_as_gpt2_spells_it(x):
    return 0.5 * x * (1.0 + ops.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3.0)))


@pytest.mark.parametrize("dtype", ["bfloat16", slow(None)])
def test_biases_and_gelu_join_their_matmuls(favoured, dtype):
    check(*_perceptron(lambda x: ops.gelu(x, "tanh")), 3e-2 if dtype else 1e-4, dtype=dtype)
    assert {epilogue for _, _, epilogue in favoured} == {"GELU_AUX_BIAS", "BIAS", None}


@pytest.mark.cuda_source
@pytest.mark.parametrize(
    ("activation", "epilogues"),
    [
        (_gelu_as_gpt2_spells_it, ["GELU_BIAS", "BIAS"]),
        *((x, ["BIAS"]) for x in (ops.gelu, ops.relu, ops.tanh, lambda x: x * 2)),
        (lambda x: ops.minimum(ops.gelu(x, "tanh"), 1e6), ["BIAS"]),
        (lambda x: ops.gelu(x, "tanh") * real(48, 32), ["BIAS"]),
    ],
)
def test_only_what_an_epilogue_computes_is_taken_for_one(activation, epilogues):
    found = (x.call.attributes.get("epilogue") for x in sites(schedule_for(*_perceptron(activation)), False))
    assert list(filter(None, found)) == epilogues


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 8, 9, 7), (16, 8, 3, 2), {"stride": 2, "padding": ((1, 0), (0, 1))}),
        slow((2, 16, 8, 8), (16, 16, 3, 3), {"padding": 1}),
        slow((2, 8, 6, 6), (8, 1, 3, 3), {"groups": 8, "dilation": 2, "padding": 2}),
        slow((3, 16, 20), (32, 8, 5), {"groups": 2}),
        slow((1, 8, 4, 5, 6), (8, 8, 2, 2, 2), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [None, slow("bfloat16")])
def test_convolutions_in_all_three_passes(favoured, x, weight, options, dtype):
    model = Function(
        lambda x, weight: ops.square(ops.conv(ops.tanh(x), weight, **options)).mean(), real(*x), real(*weight)
    )
    check(model, (), 3e-2 if dtype else 1e-4, dtype=dtype)
    assert len({op for name, op, _ in favoured if name == "cuDNN"}) == 3 or "Emulated" not in device_for(0).gpu.name


@pytest.mark.slow
def test_a_resnet_and_a_llama_match_pytorch(favoured):
    torch.manual_seed(0)
    torch_models.check_gradients(*torch_models.resnet(), device="cuda")
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=50))
    batch = {**torch_models.tokens(), "attention_mask": (torch.arange(8) < torch.tensor([[8], [5], [7]])).long()}
    step = sw.parallelize(model, batch, optimizer=sw.optim.SGD(0.1), dtype="bfloat16", device="cuda")
    expected = torch_models.train_in_torch(copy.deepcopy(model), batch, lambda x: torch.optim.SGD(x, 0.1), 3)
    np.testing.assert_allclose([torch_models.call(step, batch).loss for _ in range(3)], expected[0], rtol=1e-2)
    assert {"convolution", "attention", "attention_grad"} <= {op for name, op, _ in favoured if name == "cuDNN"}


def _attending(groups=2, **options):
    def forward(q, k, v):
        out = ops.attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)
        return ops.square(out - real(2, 24, 4, 16)).sum()

    return Function(forward, real(2, 24, 4, 16), real(2, 24, groups, 16), real(2, 24, groups, 16)[::-1] * 2)


PADDED = np.tri(24, dtype=bool) & (np.arange(24) >= np.array([0, 5]).reshape(2, 1, 1, 1))  # some queries see no key


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (2, {"causal": True}),
        (2, {"mask": PADDED}),
        slow(4, {}),
        slow(4, {"mask": PADDED[1, 0, -1]}),
        slow(2, {"mask": real(4, 24, 24) > 0}),
        slow(1, {"causal": True}),
    ],
)
def test_attention(favoured, groups, options):
    check(_attending(groups, **options), (), 4e-2, dtype="bfloat16")
    assert {op for name, op, _ in favoured if name == "cuDNN"} == {"attention", "attention_grad"}


@pytest.mark.cuda_source
@pytest.mark.parametrize("options", [{"keep_prob": 0.9}, {"mask": real(24, 24)}, {"dtype": None}])
def test_attention_that_cudnn_would_compute_otherwise_stays_ours(options):
    dtype = options.pop("dtype", "bfloat16")
    assert not list(sites(schedule_for(_attending(**options), (), optimizer=sw.optim.SGD(), dtype=dtype), False))


@pytest.mark.slow
@pytest.mark.parametrize("cuda", [pytest.param("emulator", marks=pytest.mark.cuda_source)], indirect=True)
@pytest.mark.parametrize(("scores", "pieces"), [(4, 2), (2, 4)])
def test_a_backward_pass_whose_scores_do_not_fit_goes_in_pieces(favoured, monkeypatch, scores, pieces):
    from support.emulator.cudnn import Graph

    check(_attending(mask=PADDED), (), 4e-2, dtype="bfloat16")  # so that the trials have room
    monkeypatch.setattr(cudnn, "_planned", cudnn._planned.__wrapped__)
    monkeypatch.setattr(
        Graph, "deselect_workspace_greater_than", lambda self, _: setattr(self, "_most_bytes", scores * 24 * 24 * 2)
    )
    check(_attending(mask=PADDED), (), 4e-2, dtype="bfloat16")
    step = sw.parallelize(_attending(mask=PADDED), (), optimizer=sw.optim.SGD(), dtype="bfloat16", device="cuda")
    assert (
        max(sum(isinstance(x, LibraryCall) for x in own) for own in step._executor.replacements.commands.values())
        == pieces
    )


def test_float8_runs_only_when_asked_and_stays_near(favoured):
    check(*_perceptron(ops.tanh), 3e-2, dtype="bfloat16")
    assert "float8" not in {name for name, _, _ in favoured}
    if device_for(0).gpu.capability >= float8.LEAST_CAPABILITY:
        check(*_perceptron(ops.tanh), 0.2, dtype="bfloat16", matmul_dtype="float8")
        assert "float8" in {name for name, _, _ in favoured}


@pytest.mark.slow
@pytest.mark.cuda_source
def test_float8_takes_one_scale_where_the_library_has_none_for_rows(fresh):
    fresh.cublas_lt.scales_rows = False
    trial = Trial(KernelKind("cuBLASLt in float8", ("bfloat16", "float32")), Form.CONSTANT)
    assert verdicts(device_for(0)).of([trial]) == {trial: TrialResult()} and fresh.cublas_lt.seen == {"float8 False"}


def test_every_bfloat16_rounds_to_the_nearest_float8(cuda):
    numbers = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    numbers = numbers[np.abs(numbers.astype(np.float32)) < 256]
    rows = np.stack([numbers, numbers * 2.0**40, numbers * 0]).astype(numbers.dtype)
    x = Access(Buffer(rows.size, rows.dtype, offset=0), 0, (1, *rows.shape), (0, len(numbers), 1))
    commands, bits, scales = float8._rounded(x, calls.Setting.of(cuda, False), by_rows=True)
    arena = Scratch(cuda, [y for command in commands for y in arrays_of(command)])
    arena.upload(x.buffer, rows)
    (run := bind_alone(commands, cuda, arena))()  # the emulator reads its arguments late
    assert arena.read(scales)[:2].tolist() == [1, 2.0**40]
    expected = np.stack([numbers, numbers, numbers * 0]).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(arena.read(bits)[0], expected.view(np.uint8))
    del run


def _step_timed_as(monkeypatch, ours, theirs):
    timings = []

    def seconds(self, commands):
        timings.append(commands)
        return theirs if any(isinstance(x, LibraryCall) for x in commands) else ours

    monkeypatch.setattr(choices, "LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(choices.KernelChoices, "_seconds", seconds)
    return sw.parallelize(Mlp(), mlp_batch(), optimizer=sw.optim.SGD(0.1), device="cuda"), timings


def _losses(step):
    return [step(*mlp_batch()).loss for _ in range(3)]


@pytest.mark.cuda_source
def test_the_faster_one_is_taken_and_kept(fresh, start_again, monkeypatch):
    step, timings = _step_timed_as(monkeypatch, ours=2, theirs=1)
    before, expected = fresh.cublas.products, _losses(step)
    assert timings and fresh.cublas.products == before
    start_again()
    step, timings = _step_timed_as(monkeypatch, ours=1, theirs=2)
    assert not timings and step._executor.replacements.commands and _losses(step) == expected


@pytest.mark.cuda_source
def test_a_checkpoint_brings_its_choices_to_a_machine_that_chose_otherwise(fresh, start_again, monkeypatch, tmp_path):
    step, _ = _step_timed_as(monkeypatch, ours=2, theirs=1)
    step.save(tmp_path / "c")
    expected = _losses(step)
    emulator = start_again()
    monkeypatch.setattr(choices._FILES, "read", lambda key: None)
    resumed, _ = _step_timed_as(monkeypatch, ours=1, theirs=2)
    assert _losses(resumed) and not resumed._executor.replacements.commands
    resumed.load(tmp_path / "c")
    before = emulator.cublas.products
    assert _losses(resumed) == expected and emulator.cublas.products == before
    assert choices.choices(device_for(0), world()).names == step._executor._choices.names
    sw.parallelize(Mlp(), mlp_batch(), optimizer=sw.optim.SGD(0.1), device="numpy").load(tmp_path / "c")


@pytest.mark.cuda_source
def test_a_library_that_is_wrong_is_not_used_however_fast(fresh, monkeypatch):
    fresh.cublas_lt.error = 1
    with pytest.warns(sw.ShardwrightWarning, match="cuBLASLt.* failed its self-test .* it is not used"):
        step, _ = _step_timed_as(monkeypatch, ours=2, theirs=1)
    assert not step._executor.replacements.commands


@pytest.mark.slow
@pytest.mark.cuda_source
@pytest.mark.filterwarnings("error")
def test_without_cudnn_nothing_is_said(fresh, monkeypatch):
    monkeypatch.setattr(library, "has_cudnn", lambda: False)
    monkeypatch.setattr(choices, "LEAST_MULTIPLICATIONS", 0)
    check(_attending(causal=True), (), 4e-2, dtype="bfloat16")
    assert not fresh.cudnn.calls

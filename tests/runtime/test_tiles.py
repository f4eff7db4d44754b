"""The hand-written kernels and the threads, against NumPy, with the vectors of each kind of processor."""

import math
import operator

import numpy as np
import pytest
import torch
from support.jobs import slow
from support.models import Function, loss_and_gradients, random_graph

import shardwright as sw
from shardwright.graph.ops.attention import attention as attention_op
from shardwright.program.instructions import Loop
from shardwright.runtime.cpu import (
    attention,
    depthwise,
    experts,
    kernels,
    lines,
    lookups,
    loops,
    matmuls,
    one_token,
    winograd,
)
from shardwright.runtime.cpu.arena import aligned_zeros
from shardwright.runtime.cpu.compiler import shared_compiler
from shardwright.runtime.cpu.matmuls import Matrices
from shardwright.runtime.job.world import world


@pytest.fixture(params=[None, slow(16), slow(32), slow(64)])
def any_vectors(request, monkeypatch):
    if request.param:
        monkeypatch.setenv("CC", f"cc -DVECTOR_BYTES={request.param}")


@pytest.fixture
def threads(monkeypatch):
    """Three, for work of any size."""
    monkeypatch.setattr(world(), "threads", 3)
    leasts = {loops: "_LEAST_ELEMENTS", matmuls: "_LEAST_FLOPS", attention: "_LEAST_SCORES", kernels: "_LEAST_DRAWS"}
    for module, name in leasts.items():
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(loops, "_WHOLE_LINES", 1)


def strided(rng, shape, dtype, may_be_sparse=True):
    """Inside a larger array, with its rows, its columns or neither dense."""
    is_turned, step = rng.integers(2), 1 + (may_be_sparse and rng.random() < 0.15)
    *batch, rows, columns = (*shape[:-2], *shape[-2:][:: -1 if is_turned else 1])
    whole = rng.standard_normal((*batch, rows + 1, columns * step + 3)).astype(dtype)
    part = whole[..., 1:, 1 : 1 + columns * step : step]
    return whole, part.mT if is_turned else part


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_any_shape_and_strides(any_vectors, dtype):
    rng, scratch = np.random.default_rng(0), [aligned_zeros(matmuls.SCRATCH_BYTES) for _ in range(8)]
    sides = [4, 5, 6, 7, 16, 23, 64, 65, 131]
    shapes = [(*rng.choice(sides, 2), rng.choice([1, 3, *sides, 401])) for _ in range(120)]
    for rows, columns, depth in [*shapes, *[(1100, 300, 800), (9, 2100, 70)] * 3]:
        batch, adding = (2, 3)[: rng.integers(3) * (rows * columns < 1e4)], bool(rng.integers(2))
        (_, a), (_, b) = strided(rng, (*batch, rows, depth), dtype), strided(rng, (*batch[1:], depth, columns), dtype)
        whole, out = strided(rng, (*batch, rows, columns), dtype, may_be_sparse=False)
        before, start, results = whole.copy(), out.copy(), []
        for spaces in (scratch[:1], scratch):
            out[...] = start
            for launch in matmuls.matmul_launches(shared_compiler(), Matrices(a), Matrices(b), out, adding, spaces):
                launch()
            results.append(out.copy())
        expected = a.astype(float) @ b + start * adding
        np.testing.assert_allclose(out, expected, 0, 4 * np.finfo(dtype).eps * (depth + 4))
        np.testing.assert_array_equal(*results)
        out[...] = start
        np.testing.assert_array_equal(whole, before)


@pytest.mark.parametrize("seeds", [range(4), slow(range(4, 40))])
def test_convolutions_gather_their_windows(any_vectors, threads, seeds):
    for rng in map(np.random.default_rng, seeds):
        rank, groups, (channels, filters) = rng.integers(1, 3), int(rng.integers(1, 3)), rng.choice([4, 7, 50], 2)
        x = rng.standard_normal((3, groups * channels, *rng.choice([7, 12, 21], rank)))
        weight = rng.standard_normal((groups * filters, channels, *rng.integers(1, 4, rank)))
        settings = [tuple(rng.choice(options, rank).tolist()) for options in ([1, 1, 1, 2], [0, 1, 1, 3], [1, 1, 2])]
        given = [torch.tensor(array, requires_grad=True) for array in (x, weight)]
        expected = torch.convolution(*given, None, *settings, False, [0] * rank, groups)
        expected.square().sum().backward()
        model = Function(
            lambda x, w, one, own=(*settings, groups): (sw.ops.conv(x, w, None, *own) ** 2).sum() * one, x, weight
        )
        for device in ("cpu", "numpy"):
            _, found = loss_and_gradients(model, (np.float64(1),), device=device)
            for name, tensor in zip(("w.0", "w.1"), given, strict=True):
                np.testing.assert_allclose(found[name], tensor.grad, 1e-9, 1e-9)


def attention_case(rng, dtype):
    queries, keys = rng.choice([1, 5, 16, 37, 70, 132], 2)
    size, value_size = rng.choice([1, 6, 8, 35], 2)
    q, k, v = (
        rng.standard_normal((2, 2, *x)).astype(dtype) for x in ((queries, size), (keys, size), (keys, value_size))
    )
    distance = np.subtract.outer(np.arange(queries), np.arange(keys))
    masks = [None, None, abs(distance) < 9, distance < -20, rng.random((2, 1, 1, keys)) < 0.6]
    masks += [
        (distance >= 0) & (distance <= np.arange(queries)[:, None] % 50),
        distance > -40,
    ]  # documents; a wide band
    mask = [*masks, np.where(distance % 3, distance / 50, -np.inf).astype(dtype)][rng.integers(8)]
    options = {"causal": bool(rng.integers(2)), "keep_prob": float(rng.choice([1, 0.7]))}
    weights = rng.standard_normal((2, 2, queries, value_size)).astype(dtype)
    if mask is not None and mask.dtype != bool:  # it is learnt, as a bias by relative position is

        def biased(q, k, v, bias, w):
            return (sw.ops.attention(q, k, v, mask + bias, **options) * w).sum()

        return Function(biased, q, k, v, np.zeros((2, queries, keys), dtype)), (weights,)
    return Function(lambda q, k, v, w: (sw.ops.attention(q, k, v, mask, **options) * w).sum(), q, k, v), (weights,)


def assert_as_in_numpy(model, inputs, tolerance):
    (result, found), (wanted, expected) = (loss_and_gradients(model, inputs, device=x) for x in ("cpu", "numpy"))
    assert result.loss == pytest.approx(wanted.loss, tolerance, 10 * tolerance)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], tolerance, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance", "count"), [(np.float32, 5e-5, 25), slow(np.float64, 1e-10, 60)])
def test_attention_with_any_mask(any_vectors, threads, dtype, tolerance, count):
    for seed in range(count):
        assert_as_in_numpy(*attention_case(np.random.default_rng(seed), dtype), tolerance)


@pytest.mark.parametrize("groups", [1, 2])
def test_heads_that_share_keys_add_up_their_gradients(threads, groups):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, groups, heads, 70, 8)) for heads in (3, 1, 1))

    def grouped(q, k, v, w):
        k, v = (sw.ops.broadcast_to(x, q.shape) for x in (k, v))
        return (sw.ops.attention(q, k, v, causal=True) * w).sum()

    tensors, weights = [torch.tensor(x, requires_grad=True) for x in (q, k, v)], rng.standard_normal(q.shape)
    heads = (x.flatten(1, 2) for x in tensors)
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    (mixed.reshape(q.shape) * torch.tensor(weights)).sum().backward()
    _, found = loss_and_gradients(Function(grouped, q, k, v), (weights,), device="cpu")
    for number, tensor in enumerate(tensors):
        np.testing.assert_allclose(found[f"w.{number}"], tensor.grad, 1e-9, 1e-9)


@pytest.mark.parametrize("shape", [(1000,), (3, 67)])
def test_dropout_masks_are_numpys(any_vectors, threads, shape):
    model, x = Function(lambda x: sw.ops.dropout(x, 0.4)), np.ones(shape, np.float32)
    np.testing.assert_array_equal(*(sw.parallelize(model, (x,), device=device)(x) for device in ("cpu", "numpy")))


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(3), range(3, 20)])
def test_random_graphs_on_threads(threads, seeds):
    for seed in seeds:
        assert_as_in_numpy(*random_graph(np.random.default_rng(seed)), 1e-9)


def in_type(array, dtype):
    """Its values can be stored in that type."""
    return torch.from_numpy(array).to(getattr(torch, dtype)).to(torch.float64 if dtype == "float64" else torch.float32)


TYPES = ["float32", slow("float64"), slow("bfloat16"), slow("float16")]


@pytest.mark.parametrize("dtype", TYPES)
def test_a_few_rows_times_a_large_matrix(any_vectors, threads, monkeypatch, dtype):
    monkeypatch.setattr(one_token, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(matmuls, "bind_matmul", None)
    rng = np.random.default_rng(0)
    weight, *rows = (in_type(rng.standard_normal((n, 139)), dtype).numpy() for n in (139, 1, 3, 11))
    model = sw.nn.Linear(139, 139, bias=False)
    model.weight = sw.nn.Parameter(weight)
    model.forward = lambda *xs: [y for x in xs for y in (x @ model.weight, x @ model.weight.T)]
    found = sw.parallelize(model, tuple(rows), dtype=dtype, device="cpu")(*rows)
    expected = [x.astype(float) @ w for x in rows for w in (weight, weight.T)]
    rounding = torch.finfo(getattr(torch, dtype)).eps
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rounding, 4 * 139 * np.finfo(weight.dtype).eps)


@pytest.mark.parametrize("dtype", TYPES)
def test_attention_of_one_query(any_vectors, threads, monkeypatch, dtype):
    monkeypatch.setattr(one_token, "_LEAST_ELEMENTS", 1)
    monkeypatch.setitem(kernels._BINDERS, attention_op, None)
    rng, keys = np.random.default_rng(0), np.arange(45)
    q, k, v = (in_type(rng.standard_normal((4, 2, *shape)), dtype) for shape in [(1, 37), (45, 37), (45, 85)])
    shown = np.array([keys >= 0, keys < 0, (keys > 4) & (keys < 23) & (keys != 9), keys == 44])[:, None, None]
    masks = [None, shown, in_type(rng.standard_normal((2, 1, 45)), dtype).numpy()]
    model = sw.nn.Module()
    model.q, model.k, model.v = (sw.nn.Parameter(x.numpy()) for x in (q, k, v))
    model.forward = lambda *given: [sw.ops.attention(model.q, model.k, model.v, mask) for mask in (None, *given)]
    found = sw.parallelize(model, tuple(masks[1:]), dtype=dtype, device="cpu")(*masks[1:])
    rounding = torch.finfo(getattr(torch, dtype)).eps
    for ours, mask in zip(found, masks, strict=True):
        expected = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask if mask is None else torch.tensor(mask)
        )
        np.testing.assert_allclose(ours, expected, rounding, 16 * torch.finfo(q.dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_depthwise_convolutions_match_pytorch_in_all_passes(any_vectors, threads, monkeypatch, dtype):
    monkeypatch.setattr(depthwise, "_LEAST_PRODUCTS", 1)
    for seed in range(24):
        rng = np.random.default_rng(seed)
        monkeypatch.setattr(depthwise, "_TILE_PIXELS", int(rng.choice([16, 1024])))
        monkeypatch.setattr(depthwise, "_WIDEST_TILE", int(rng.choice([5, 256])))
        count, channels = int(rng.integers(1, 3)), int(rng.choice([1, 5, 16, 35]))
        taps, stride, dilation, padding = (rng.integers(*x, count) for x in ((1, 8), (1, 4), (1, 3), (0, 5)))
        lengths = (taps - 1) * dilation + rng.integers(1, 24, count)
        settings = {"stride": stride.tolist(), "padding": padding.tolist(), "dilation": dilation.tolist()}
        order = (0, *np.roll(range(1, count + 2), seed % 2).tolist())  # the channels first, or last
        shape = np.array([2, channels, *lengths])[np.argsort(order)]
        arrays = [rng.standard_normal(x).astype(dtype) for x in (shape, (channels * (1 + (seed % 5 == 0)), 1, *taps))]

        def ours(x, weight, factor, order=order, settings=settings, channels=channels):
            return (
                sw.ops.square(sw.ops.conv(sw.ops.transpose(x, order), weight, groups=channels, **settings)).sum()
                * factor
            )

        x, weight = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays)
        conv = getattr(torch.nn.functional, f"conv{count}d")
        (loss := conv(x.permute(order), weight, groups=channels, **settings).square().sum()).backward()
        result, found = loss_and_gradients(Function(ours, *arrays), (dtype(1),), device="cpu")
        assert result.loss == pytest.approx(loss.item(), rel=1e-5), seed
        for name, wanted in (("w.0", x.grad), ("w.1", weight.grad)):
            np.testing.assert_allclose(found[name], wanted, 0, 100 * np.finfo(dtype).eps * wanted.abs().max().item())


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
def test_small_filters_match_pytorch_in_all_passes(any_vectors, threads, monkeypatch, dtype):
    monkeypatch.setattr(winograd, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(winograd, "_FEWEST_PATCHES", 5)
    monkeypatch.setattr(matmuls, "bind_matmul", None)
    for seed in range(16):
        rng = np.random.default_rng(seed)
        for name, options in {
            "_MOST_PATCHES": [5, 128],
            "_PLANES_BYTES": [1, 1 << 22],
            "_WIDEST_BLOCK": [16, 256],
        }.items():
            monkeypatch.setattr(winograd, name, int(rng.choice(options)))
        groups, (channels, filters), padding = 1 + (seed % 3 == 0), rng.choice([16, 19, 70], 2), rng.integers(0, 3, 2)
        order = (0, *np.roll(range(1, 4), seed % 2).tolist())  # the channels first, or last
        shape = np.array([3, groups * channels, *rng.integers(5, 20, 2)])[np.argsort(order)]
        arrays = [rng.standard_normal(x).astype(dtype) for x in (shape, (groups * filters, channels, 3, 3))]
        settings = {"padding": padding.tolist(), "groups": groups}

        def ours(x, weight, factor, order=order, settings=settings):
            return sw.ops.square(sw.ops.conv(sw.ops.transpose(x, order), weight, **settings)).sum() * factor

        x, weight = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays)
        (loss := torch.conv2d(x.permute(order), weight, **settings).square().sum()).backward()
        for device in ("cpu", "numpy")[: 1 + (seed < 4)]:
            result, found = loss_and_gradients(Function(ours, *arrays), (dtype(1),), device=device)
            assert result.loss == pytest.approx(loss.item(), rel=1e-5), seed
            for name, wanted in (("w.0", x.grad), ("w.1", weight.grad)):
                np.testing.assert_allclose(found[name], wanted, 0, 20 * np.finfo(dtype).eps * wanted.abs().max().item())


def test_small_filters_read_nothing_outside_their_windows():
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in ((2, 16, 12, 12), (16, 16, 3, 3)))
    x[0, :, :7], x[1, :, :, :7], x[0, 3, 10, 5], x[1, 0, 4, 9] = 0, 0.3, np.nan, np.nan
    found = sw.parallelize(Function(lambda w, x: sw.ops.conv(x, w), weight), (x,), device="cpu")(x)
    expected = np.einsum("ncijab,ocab->noij", np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3)), weight)
    np.testing.assert_allclose(found, expected, 0, 2e-5)
    assert not found[0, :, :5].any() and (found[1, :, :, :4] == found[1, :, :1, :1]).all()  # so pooling's ties stay


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), slow(np.float64, 1e-10)])
def test_experts_with_any_number_of_tokens(any_vectors, threads, monkeypatch, dtype, tolerance):
    monkeypatch.setattr(experts, "_ROWS_BYTES", 0)
    monkeypatch.setattr(experts, "_FEWEST_ROWS", 11)
    for rng in map(np.random.default_rng, range(8)):
        tokens, (inputs, outputs) = int(rng.choice([3, 20, 70])), rng.choice([1, 7, 33, 64], 2)
        indices, factors = (
            rng.choice([0, 0, 0, 1, 3], (tokens, 2)),
            rng.standard_normal((tokens, 2, outputs)).astype(dtype),
        )
        x, weight = (
            rng.standard_normal(x).astype(dtype) for x in ((tokens, rng.integers(1, 3), inputs), (5, outputs, inputs))
        )
        model = Function(lambda x, w, indices, by: (sw.ops.routed_linear(x, w, indices) * by).sum(), x, weight)
        assert_as_in_numpy(model, (indices, factors), tolerance)


@pytest.mark.parametrize("shape", [(131, 150), (2, 9, 1000), (5, 70, 3, 65)])
def test_a_copy_that_turns_matrices(any_vectors, threads, shape):
    x, order = np.random.default_rng(0).standard_normal(shape, np.float32), np.roll(range(len(shape)), 1).tolist()
    turned = sw.parallelize(Function(lambda x: sw.ops.transpose(x, order)), (x,), device="cpu")(x)
    np.testing.assert_array_equal(turned, x.transpose(order))


def test_many_short_rows(any_vectors, threads):
    x, by = np.random.default_rng(0).standard_normal((2, 70, 80, 3), np.float32)
    model = Function(lambda x, by: (sw.ops.softmax(sw.ops.relu(x)) * by).sum(-1).mean() * 1000, x)
    (_, found), own = loss_and_gradients(model, (by,), device="cpu"), torch.tensor(x, requires_grad=True)
    ((own.relu().softmax(-1) * torch.tensor(by)).sum(-1).mean() * 1000).backward()
    np.testing.assert_allclose(found["w.0"], own.grad, atol=1e-6)


def assert_as_in_pytorch(ours, theirs, arrays, *inputs):
    """The gradients of the results' weighted sum."""
    given = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    expected = theirs(*given, *map(torch.tensor, inputs))
    by = np.random.default_rng(1).standard_normal(expected.shape, np.float32)
    (loss := (expected * torch.tensor(by)).sum()).backward()
    model = Function(lambda *x: (ours(*x[:-1]) * x[-1]).sum(), *arrays)
    result, found = loss_and_gradients(model, (*inputs, by), device="cpu")
    assert result.loss == pytest.approx(loss.item(), abs=1e-6 * expected.abs().sum().item())
    for number, tensor in enumerate(given):
        np.testing.assert_allclose(found[f"w.{number}"], tensor.grad, 0, 1e-5 * tensor.grad.abs().max().item())


@pytest.mark.parametrize("shape", [(2, 40, 21, 23), (3, 3, 50, 41), slow((2, 300, 9, 9)), slow((1, 2100, 5, 8))])
def test_norms_and_softmaxes_over_channels_and_in_both_orders_of_memory(any_vectors, threads, shape):
    rng, last = np.random.default_rng(0), (0, 2, 3, 1)
    arrays = [rng.standard_normal(x, np.float32) for x in (shape, [shape[i] for i in last], shape[1], shape[1])]

    def ours(x, y, scale, shift):
        x = sw.ops.transpose(x, last)
        return sw.ops.softmax(sw.ops.layer_norm(x, scale, shift) + y) + x * y * sw.ops.range(0, shape[1])

    def theirs(x, y, scale, shift):
        x = x.permute(last)
        return (torch.layer_norm(x, shape[1:2], scale, shift) + y).softmax(-1) + x * y * torch.arange(shape[1])

    assert_as_in_pytorch(ours, theirs, arrays)


@pytest.mark.parametrize("axis", range(3))
def test_look_ups_along_any_axis(threads, monkeypatch, axis):
    monkeypatch.setattr(lookups, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(kernels, "bind_call", None)
    rng, before = np.random.default_rng(axis), (slice(None),) * axis
    x, indices = rng.standard_normal((9, 11, 13), np.float32), rng.integers(0, 9, (4, 5))
    assert_as_in_pytorch(lambda x, at: sw.ops.gather(x, at, axis), lambda x, at: x[(*before, at)], [x], indices)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(70, 33, 1), (1, 33, 70), (3, 5, 2), (1, 200, 1), (40, 1, 3)])
def test_matmuls_too_narrow_for_a_tile(threads, monkeypatch, rows, depth, columns):
    monkeypatch.setattr(kernels, "bind_call", None)
    arrays = [np.random.default_rng(0).standard_normal(x, np.float32) for x in ((6, rows, depth), (6, depth, columns))]
    assert_as_in_pytorch(operator.matmul, operator.matmul, arrays)


def test_the_gradients_of_many_slices_are_added_in_place():
    def steps(x):
        return sum(x[:, i] * x[:, i + 1 : i + 3].sum(1) for i in range(38)) + x.sum(1)

    x = np.random.default_rng(0).standard_normal((3, 40, 50), np.float32)
    assert_as_in_pytorch(lambda x: steps(x * x), lambda x: steps(x * x), [x])
    step = sw.parallelize(Function(lambda x, y: steps(x * y).sum(), x), (x,), optimizer=sw.optim.SGD(0.1), device="cpu")
    loops = [x for x in step._executor.program.instructions if isinstance(x, Loop)]
    assert sum(math.prod(loop.sizes) == x.size for loop in loops) < 15


def test_random_numbers_are_numpys(any_vectors, threads, monkeypatch):
    model, x = Function(lambda x: x + sw.ops.uniform_real(x.shape)), np.zeros((5, 131), np.float32)
    expected = sw.parallelize(model, (x,), device="numpy")(x)
    monkeypatch.setattr(kernels, "bind_call", None)
    np.testing.assert_array_equal(sw.parallelize(model, (x,), device="cpu")(x), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_sorts_and_running_sums_along_any_axis(threads, monkeypatch, dtype):
    monkeypatch.setattr(lines, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(kernels, "bind_call", None)
    x = np.random.default_rng(0).integers(-4, 5, (1, 5, 37, 8)).astype(dtype)
    x[0, 1:3, 5:7, 2] = np.nan if dtype is np.float32 else 1 << 60
    ways, own = [(axis, way) for axis in (0, 1, 2, -1) for way in (False, True)], torch.tensor(x)
    model = Function(lambda x: [op(x, *way) for op in (sw.ops.argsort, sw.ops.cumsum) for way in ways])
    expected = [own.argsort(dim=axis, descending=way, stable=True) for axis, way in ways]
    expected += [own.flip(axis).cumsum(axis).flip(axis) if way else own.cumsum(axis) for axis, way in ways]
    for ours, theirs in zip(sw.parallelize(model, (x,), device="cpu")(x), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)

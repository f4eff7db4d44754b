"""Ops that run at once, against PyTorch and against the same module once it is parallelized."""

import inspect

import generate
import numpy as np
import pytest
import torch
from support.eager import eager_training
from support.models import Function, Mlp, mlp_batch

import shardwright as sw

ops = sw.ops


def test_ops_run_at_once_and_give_tensors():
    y = ops.relu(sw.Tensor([[1.5, -2]]) * 2 + np.float32([1, 1]))
    assert isinstance(y, sw.Tensor) and y.dtype == np.float32 and y.numpy().tolist() == [[4, 0]]
    assert isinstance(ops.range(3), sw.Tensor) and bool(y.sum() > 3) and repr(y) == "Tensor([[4., 0.]], dtype=float32)"
    assert list(inspect.signature(ops.linear).parameters) == ["x", "weight", "bias"] and "bias" in ops.linear.__doc__


def test_gradients_add_up_over_uses_and_over_calls():
    data = np.random.default_rng(0).standard_normal((3, 4))
    ours, theirs = sw.Tensor(data, requires_grad=True), torch.tensor(data, requires_grad=True)
    for x, tanh in ((ours, ops.tanh), (theirs, torch.tanh)):
        shared = tanh(x @ x.T)
        (shared * shared + shared.detach() * x[:, :3]).sum().backward()
        (x * x).backward(torch.ones(3, 4).double() if x is theirs else np.ones((3, 4)))
    np.testing.assert_allclose(ours.grad.numpy(), theirs.grad, atol=1e-12)


def test_an_unused_part_of_a_split_has_zero_gradient():
    x = sw.Tensor(np.ones(6), requires_grad=True)
    ops.split(x, 3)[1].sum().backward()
    assert x.grad.numpy().tolist() == [0, 0, 1, 1, 0, 0]


def test_a_module_debugged_eagerly_parallelizes_unchanged():
    batches = [mlp_batch()] * 3
    step = sw.parallelize(Mlp(), batches[0], optimizer=sw.optim.SGD(0.1), device="numpy")
    losses, weights = eager_training(Mlp(), batches, 0.1)
    np.testing.assert_allclose([step(*batch).loss for batch in batches], losses, rtol=1e-5)
    for name, found in step.state_dict().items():
        np.testing.assert_allclose(found, weights[name], atol=1e-6)


def test_dropout_is_fresh_each_time_and_its_gradient_uses_the_same_mask():
    x = sw.Tensor(np.ones(200), requires_grad=True)
    first, second = ops.dropout(x), ops.dropout(x)
    first.sum().backward()
    assert np.array_equal(x.grad, first) and not np.array_equal(first, second)


def test_updates_happen_at_once():
    norm, x = sw.nn.BatchNorm(2), np.float32([[1, 2], [3, 6]])
    norm(x)
    np.testing.assert_allclose(norm.running_mean.numpy(), [0.2, 0.4])
    counter = sw.nn.Parameter(np.int64(5), requires_grad=False)
    assert int(ops.assign_add(counter, 2)) == 7 == counter.numpy()


def test_attributes_may_be_tensors():
    x = sw.Tensor(np.arange(6.0))
    y = ops.transpose(ops.reshape(x, sw.Tensor([2, 3])), [sw.Tensor(1), 0])
    assert ops.reduce_sum(y, sw.Tensor([1])).numpy().tolist() == [3, 5, 7]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_arithmetic(dtype):
    a, b = (np.random.default_rng(0).standard_normal((2, 5, 2)) @ [1, 1j]).astype(dtype)
    a[0], b[1], a[2] = 0, b[1] * 1e30, a[2] * 1e30

    def formula(x, y):
        return x / y, abs(x), (x - y) * 2j + 1, 3 / y, x * np.ones(5, dtype).real, -x

    parallel = sw.parallelize(Function(formula), (a, b), device="numpy")(a, b)
    for found in (parallel, formula(sw.Tensor(a), sw.Tensor(b))):
        for ours, wanted in zip(found, formula(a, b), strict=True):
            np.testing.assert_allclose(np.asarray(ours), wanted, rtol=8 * np.finfo(dtype).eps, strict=True)


def test_gradients_flow_through_complex_arithmetic():
    z = np.array([3 + 4j, 0, -1j])
    ours, theirs = sw.Tensor(z, requires_grad=True), torch.tensor(z, requires_grad=True)
    for x in (ours, theirs):
        abs(x * x / (x + 2)).sum().backward()
    np.testing.assert_allclose(ours.real.grad.numpy() + 1j * ours.imag.grad.numpy(), theirs.grad, atol=1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sw.Tensor([[1], [2, 3]]), "pass lod="),
        (lambda: sw.Tensor([1], requires_grad=True), "Pass floats"),
        (lambda: (sw.Tensor([1.0]) * 2).backward(), "requires_grad=True"),
        (lambda: (sw.Tensor([1.0, 2], requires_grad=True) * 2).backward(), "needs one number"),
        (lambda: ops.embedding(sw.Tensor([[1.0]]), sw.Tensor([3])), "embedding: index 3 is out of range"),
        (lambda: ops.exp(sw.Tensor([1j])), "exp: it takes no complex"),
        (lambda: ops.relu(1.0, x=2.0), r"relu\(x\)"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        make()


def test_the_stub_and_the_reference_are_current():
    stale = [path.name for path, make in generate.FILES.items() if path.read_text() != make()]
    assert not stale, "run `python tools/generate.py`"

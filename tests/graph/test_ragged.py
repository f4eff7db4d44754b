import numpy as np
import pytest
from support.models import Function

import shardwright as sw

ops = sw.ops


def six_rows(dtype="float32", **options):
    return sw.Tensor(np.arange(12).reshape(6, 2), lod=[[0, 2, 5, 6]], dtype=dtype, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize(
    ("arguments", "lod"),
    [
        ({"target_lod": [0, 4, 6]}, [[0, 4, 6]]),
        ({"y": sw.Tensor([0, 2, 6]), "target_lod": [0, 6]}, [[0, 2, 6]]),
        ({"y": sw.Tensor(np.ones(6), lod=[[0, 2, 4], [0, 2, 5, 6]])}, [[0, 2, 4], [0, 2, 5, 6]]),
        ({"target_lod": range(7), "append": True}, [[0, 2, 5, 6], list(range(7))]),
    ],
)
def test_lod_reset(dtype, arguments, lod):
    x = six_rows(dtype)
    out = ops.lod_reset(x, **arguments)
    assert out.lod == lod and out.dtype == dtype and x.lod == [[0, 2, 5, 6]]
    assert np.shares_memory(out.numpy(), x.numpy()) and np.array_equal(out, x)


def test_the_gradient_of_lod_reset_has_the_inputs_levels():
    x, grad = six_rows(requires_grad=True), np.arange(12.0).reshape(6, 2)
    ops.lod_reset(x, target_lod=[0, 6]).backward(grad)
    assert x.grad.lod == x.lod and np.array_equal(x.grad, grad)


def test_offsets_follow_the_rows():
    x = six_rows()
    assert ops.linear(ops.tanh(x + 1), np.ones((3, 2), "f")).reshape(6, 3, 1).lod == x.lod
    assert x.T.lod == x.sum(0).lod == x[1:].lod == []
    nested = ops.lod_reset(x, sw.Tensor(np.ones(6), lod=[[0, 2, 3], [0, 2, 5, 6]]))
    assert ops.sequence_pool(ops.sequence_pool(nested)).numpy().tolist() == [[20, 25], [10, 11]]


def test_offsets_that_arrive_as_data_are_read_at_each_step():
    model = Function(lambda x, y: (ops.lod_reset(x, y), ops.sequence_pool(ops.lod_reset(x, y))))
    x = np.arange(6.0)
    step = sw.parallelize(model, (x, np.array([0, 2, 6])), device="numpy")
    for offsets, sums in [([0, 2, 6], [1, 14]), ([0, 5, 6], [10, 5]), ([0, 1, 2, 6], [0, 1, 14])]:
        ragged, pooled = step(x, np.array(offsets))
        assert ragged.lod == [offsets] and pooled.tolist() == sums


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.lod_reset(six_rows()), "Pass y or target_lod"),
        (lambda: ops.lod_reset(six_rows(), target_lod=[1, 6]), "must start at 0"),
        (lambda: ops.lod_reset(six_rows(), target_lod=[0, 4, 3, 6]), "never fall"),
        (lambda: ops.lod_reset(six_rows(), sw.Tensor([0, 5])), "number of rows, 6"),
        (lambda: ops.lod_reset(six_rows(), sw.Tensor([0.0, 6.0])), "whole numbers"),
        (lambda: sw.Tensor([1, 2], lod=[0, 2]), "list of levels"),
        (lambda: ops.sequence_pool(sw.Tensor([1.0])), "not ragged"),
        (lambda: ops.sequence_pool(six_rows(), "median"), "Use one of sum"),
        (lambda: sw.parallelize(Function(ops.sequence_pool), (six_rows(),))(six_rows().numpy()), "only one is ragged"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        make()

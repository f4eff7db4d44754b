"""The optimizer ops against the formulas in NumPy, at once and inside a step."""

import numpy as np
import pytest
from support.optimizer_ops import TRIALS, Updating, assert_updates_as_by_hand

import shardwright as sw


@pytest.mark.parametrize("name", TRIALS)
def test_at_once(name):
    model = Updating(name)
    assert_updates_as_by_hand(name, model, model.state_dict)


@pytest.mark.parametrize("name", TRIALS)
def test_in_a_step(name):
    model = Updating(name)
    step = sw.parallelize(model, model.batch(1), device="numpy")
    assert_updates_as_by_hand(name, step, step.state_dict)


def test_the_first_step_of_sgd_is_not_dampened():
    weight, accum, stat = (sw.nn.Parameter(np.float32([x])) for x in (1, 5, 1))
    for expected in (1 - 0.5 * 2, -0.5 * (0.5 * 2 + 0.75 * 2)):
        assert sw.ops.sgd(weight, [2.0], 0.5, accum, 0.5, stat, dampening=0.25).item() == expected
    assert (weight.numpy(), accum.numpy(), stat.numpy()) == (-1.25, 2.5, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, v: sw.ops.muon(w, w, 0.1, v), r"gradient has shape \(3,\). Give it the shape \(3, 2\)"),
        (lambda w, v: sw.ops.muon(v, v, 0.1, v), "Pass a matrix"),
        (lambda w, v: sw.ops.muon(w, w, v, w), "lr has shape .* Pass one number"),
        (lambda w, v: sw.ops.sparse_apply_ftrl(w, w, w, w, [0, 1, 3]), "index 3 is out of range"),
        (lambda w, v: sw.ops.sparse_apply_ftrl(w, w, w, w, [0, 1]), r"Give it the shape \(2, 2\)"),
        (lambda w, v: sw.ops.sparse_apply_ftrl(w, w, w, w, [0, 1, 2], lr=0), "lr above 0"),
    ],
)
def test_mistakes_are_named_and_change_nothing(call, message):
    matrix, vector = sw.nn.Parameter(np.ones((3, 2), np.float32)), sw.nn.Parameter(np.ones(3, np.float32))
    with pytest.raises(sw.ShardwrightError, match=message):
        call(matrix, vector)
    assert (matrix.numpy() == 1).all()

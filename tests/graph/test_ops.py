"""Every op's values and gradients against PyTorch, in NumPy and in compiled kernels. No op can escape the table."""

import pytest
from support.models import Function
from support.op_cases import CASES, TESTED_ELSEWHERE, Trial, apply, real

import shardwright as sw
from shardwright.graph.ir import OPS
from shardwright.graph.tracing import tracing


def test_every_op_has_a_case():
    assert {case.op for case in CASES} | TESTED_ELSEWHERE == {name for name, op in OPS.items() if op.public}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_values_and_gradients_match_pytorch(case):
    trial = Trial(case)
    trial.check("numpy")
    trial.check("cpu")
    trial.check_eagerly()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_every_op_has_strategies_with_prices(case):
    shapes = [x.shape for x in case.inputs]
    whole = sw.strategy_info(case.op, shapes, [(1,) * len(shape) for shape in shapes], 4, **case.attributes)
    with tracing():  # from shapes alone, a ragged input is one sequence
        results = apply(
            case._replace(offsets=case.offsets[:: max(len(case.offsets) - 1, 1)]),
            list(map(sw.nn.Parameter, case.inputs)),
        )
    assert whole.repeats == 4 and list(whole.output_slice_shapes) == [x.shape for x in results]
    assert whole.batch_strategy() in whole.candidates()
    for strategy in whole.candidates():
        info = sw.strategy_info(case.op, shapes, strategy, 4, **case.attributes)
        assert info.devices == 4 and 0 < info.price().memory <= whole.price().memory


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sw.ops.matmul(real(2, 3), real(4, 5)), "matmul: .*summed dimension: 3 and 4"),
        (lambda: sw.ops.add(real(2, 3), real(4)), r"add: shapes \(2, 3\) and \(4,\) do not broadcast"),
        (lambda: sw.ops.reshape(real(2, 3), (4, -1)), "6 elements cannot"),
        (lambda: sw.ops.softmax(real(2, 3), 2), "axis 2"),
        (lambda: sw.ops.embedding(real(2, 3), real(2)), "Pass integers"),
        (lambda: sw.ops.linear(real(2, 3)), r"linear\(x, weight, bias\)"),
        (lambda: sw.ops.get("mat_mull"), "Did you mean 'matmul'"),
        (lambda: sw.plan(Function(lambda x: x if x > 0 else -x), real(1)), "cannot branch"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        make()


def test_look_up_ignores_case_and_underscores():
    assert sw.ops.get("DropoutDoMask") is sw.ops.dropout_do_mask
    assert sw.ops.get("MatMul") is sw.ops.matmul

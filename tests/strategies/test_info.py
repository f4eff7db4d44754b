import json
from pathlib import Path

import pytest

import shardwright as sw

CASES = json.loads(Path(__file__).with_name("mindspore_cases.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_mindspores_figures(case):
    arguments = (case["op"], case["input_shapes"], case["strategy"], case["devices"])
    if "invalid" in case:
        with pytest.raises(sw.ShardwrightError, match=f"^{sw.ops.get(case['op']).name}: strategy"):
            sw.strategy_info(*arguments, **case["attributes"])
    else:
        info = sw.strategy_info(*arguments, **case["attributes"])
        assert {key: json.loads(json.dumps(getattr(info, key))) for key in case["expected"]} == case["expected"]


def test_repeats_are_the_last_dimension_and_uneven_slices_round_up():
    info = sw.strategy_info("matmul", [(5, 32), (32, 64)], [(2, 1), (1, 1)], 8)
    assert (info.device_matrix, info.repeats) == ((2, 1, 1, 4), 4)
    assert info.input_tensor_maps == ((3, 2), (2, 1))
    assert info.output_slice_shapes == ((3, 64),)


def test_candidates_and_the_batch_strategy():
    info = sw.strategy_info("matmul", [(8, 8), (8, 8)], [(1, 1), (1, 1)], 2)
    assert sorted(info.candidates()) == [((1, 1), (1, 1)), ((1, 1), (1, 2)), ((1, 2), (2, 1)), ((2, 1), (1, 1))]
    assert info.batch_strategy() == ((2, 1), (1, 1))
    assert sw.strategy_info("embedding", [(9, 4), (6, 3)], [(1, 1), (1, 1)], 3).batch_strategy() == ((1, 1), (3, 1))


def test_a_price_falls_with_the_slices_and_counts_partial_sums():
    whole, summed = (
        sw.strategy_info("matmul", [(512, 512), (512, 512)], strategy, 2).price()
        for strategy in ([(1, 1), (1, 1)], [(1, 2), (2, 1)])
    )
    assert summed.compute == pytest.approx(whole.compute / 2, rel=0.15)
    assert whole.traffic == 0 < summed.traffic
    assert summed.memory == 2 * 512 * 512 * 4


def test_dropout_has_one_entry_whether_or_not_the_mask_is_listed():
    for shapes in ([(6, 4)], [(6, 4), (6, 4)]):
        info = sw.strategy_info("DropoutDoMask", shapes, [(1, 4)], 4)
        assert (info.device_matrix, info.input_tensor_maps, info.batch_strategy()) == ((1, 4), ((1, 0),), ((4, 1),))
        assert len(info.candidates()) == 6 and info.price().compute > 0
        with pytest.raises(sw.ShardwrightError, match="has 2 entries, but needs exactly 1"):
            sw.strategy_info("DropoutDoMask", shapes, [(1, 4), (1, 4)], 4)


@pytest.mark.parametrize(
    ("op", "shapes", "strategy", "message"),
    [
        ("matmul", [(8, 8), (8, 8)], [(2, 4), (2, 1)], "dimension 1 of input 0 4 ways but dimension 0 of input 1 2"),
        ("softmax", [(8, 8)], [(1, 2)], "dimension 1 of input 0, which the op needs whole"),
        ("add", [(8, 8), (1, 8)], [(2, 1), (2, 1)], "dimension 0 of input 1, which has size 1"),
        ("relu", [(8, 8)], [(3, 1)], "needs 3 devices, and there are 8"),
        ("relu", [(8, 8)], (2, 1), "one tuple per input"),
        ("reshape", [(8, 8)], [(2, 1)], "attribute 'shape' is needed"),
        ("add", [(8, 8)], [(2, 1)], "Pass those of: x, y"),
    ],
)
def test_a_refusal_names_the_op_the_input_and_the_dimension(op, shapes, strategy, message):
    with pytest.raises(sw.ShardwrightError, match=f"^{op}: .*{message}"):
        sw.strategy_info(op, shapes, strategy, 8)

"""What the table of op cases cannot hold: bad indices, empty tensors, other types, and tensors as settings."""

import itertools

import numpy as np
import pytest
import torch
from support.models import Function, loss_and_gradients
from support.op_cases import real

import shardwright as sw
from shardwright.graph.coo import COOTensor
from shardwright.graph.evaluate import evaluate, expand
from shardwright.graph.ir import Constant
from shardwright.graph.ops.lookup import positions_in
from shardwright.graph.place import Place

ops, equal = sw.ops, np.testing.assert_array_equal
FLOATS = np.finfo(np.float32)


def _step(function, arrays, inputs, **options):
    return sw.parallelize(Function(function, *arrays), inputs, **{"device": "numpy", **options})


LISTED = """AddN Square SquaredDifference SquareSumAll FusedMulAdd DivNoNan Erfc EqualCount ClipByNormNoDivSum
ReduceMean ArgMaxWithValue Sort TopK CumSum Einsum MatMul BatchMatMul BiasAdd Relu GeLU Sigmoid HSigmoid Softplus
Softsign Tanh SiLU Softmax LogSoftmax SoftmaxGradExt LayerNorm RMSNorm BatchNorm SoftmaxCrossEntropyWithLogits
SigmoidCrossEntropyWithLogits Reshape Transpose ExpandDims Squeeze Tile Slice StridedSlice Concat Split Stack Pad Cast
Identity OnesLike Range LinSpace OneHot SequenceMask DynamicStitch StandardNormal Gather EmbeddingLookup ScatterAdd
ScatterSub ScatterUpdate UnsortedSegmentSum UnsortedSegmentMin UnsortedSegmentMax DynamicShape CTCGreedyDecoder
MaskedSelect Unique"""


def test_mindspore_names_are_found():
    for name in LISTED.split():
        assert ops.get(name).op.name.replace("_", "") == name.lower()


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: ops.gather_elements(x, i[:, None], 0), 4),
        (lambda x, i: ops.tensor_scatter(x, i, x[:2]), -1),
        (lambda x, i: ops.scatter_elements(x, i[:, None], 1.0, 0, "max"), 1 << 40),
        (lambda x, i: ops.unsorted_segment_sum(x[:2], i, 4), 4),
        (lambda x, i: COOTensor(ops.stack([i * 0, i], 1), x[0, :2], (3, 4)).to_dense(), 4),
        (lambda x, i: COOTensor(ops.stack([i, i * 0], 1), x[0, :2], (3, 4)) @ x, 3),
    ],
)
def test_an_index_out_of_range_is_reported(function, bad):
    step = _step(function, [real(4, 3)], (np.array([0, 1]),))
    with pytest.raises(sw.ShardwrightError, match="index"):
        step(np.array([0, bad]))
    assert np.isfinite(step(np.array([2, 0]))).all()


def test_indices_from_top_k_need_no_check_and_so_allow_micro_batches():
    def routed(weight, x):
        scores, chosen = ops.top_k(x @ weight, 2)
        return ops.square(ops.scatter_elements(x, chosen, scores, 1, "add")).sum()

    weight, x = torch.tensor(real(5, 5), requires_grad=True), torch.tensor(real(4, 5))
    scores, chosen = (x @ weight).topk(2)
    x.scatter_add(1, chosen, scores).square().sum().backward()
    model = Function(routed, weight.detach().numpy())
    _, grads = loss_and_gradients(model, (x.numpy(),), micro_batches=2, device="numpy")
    np.testing.assert_allclose(grads["w.0"], weight.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "box", [((0, 3), (0, 4)), ((1, 3), (0, 4)), ((0, 3), (2, 3)), ((1, 2), (3, 4)), ((2, 2), (1, 3))]
)
def test_positions_in_a_strided_slice(box):
    place, indices = Place.of_box((3, 4), box), np.arange(-13, 26)
    held = place.indices().tolist()
    equal(positions_in(Constant(indices), place).numpy(), [held.index(i) if i in held else -1 for i in indices])


def test_empty_segments_and_infinite_elements():
    x, ids = np.float32([3, -np.inf, np.nan, 1, np.inf]), np.array([0, 2, 3, 3, 4])
    equal(ops.unsorted_segment_max(x, ids, 5).numpy(), [3, FLOATS.min, -np.inf, np.nan, np.inf])
    equal(ops.unsorted_segment_min(x, ids, 5).numpy(), [3, FLOATS.max, -np.inf, np.nan, np.inf])
    equal(ops.unsorted_segment_min(np.int32([4, 2]), [1, 1], 2).numpy(), np.int32([2**31 - 1, 2]), strict=True)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_empty_tensors_and_other_types(device):
    def forward(x, none, flags, small):
        return (
            ops.tensor_scatter(x, none, x[:0]),
            ops.unsorted_segment_max(x[:0], none, 1),
            ops.reduce_prod(x[:0], 0),
            ops.sort(x[:, :0])[0],
            ops.einsum([x[:0], x[:0]], "ki,kj->ij"),
            ops.tensor_scatter(flags, [0, 0, 1], [True, True, False], "add"),
            ops.sort(flags, descending=True)[0],
            ops.tensor_scatter(small, [2, 2], [7, 9]),
            ops.argmin(small),
            ops.floor(ops.cast(small, "int64") + 2**53),
            ops.scatter_elements(x, [[1]], [[5.0, 6.0]], 0),
        )

    inputs = (np.float32([[1, 2], [3, 4]]), np.zeros(0, int), np.array([False, False, True]), np.uint8([255, 0, 3]))
    wanted = [inputs[0], [[FLOATS.min] * 2], [1, 1], np.zeros((2, 0)), np.zeros((2, 2)), [1, 0, 1], [1, 0, 0]]
    wanted += [[255, 0, 9], 1, np.array([255, 0, 3]) + 2**53, [[1, 2], [5, 4]]]
    for found, expected in zip(_step(forward, [], inputs, device=device)(*inputs), wanted, strict=True):
        equal(found, expected)


def test_expansions_agree_with_the_numpy_functions():
    x = np.float32([[1, np.nan, -np.inf, 1, np.nan], [0, 2, 0, 2, -1], [3, 2, 1, 0, 2]])
    values = [ops.argsort.op(x, axis, descending) for axis in (0, 1) for descending in (False, True)]
    values += [ops.tensor_scatter.op(x, [2, 0, 2], x, how) for how in ("update", "mul", "min", "max")]
    for found, wanted in zip(evaluate(expand(values, lambda node: node.op.expansion)), evaluate(values), strict=True):
        equal(found, wanted)


def test_dynamic_stitch_merges_and_the_last_index_wins():
    data, mix = [real(4), real(2, 4), real(2, 2, 4)], real(7, 4)

    def forward(a, b, c, indices):
        merged = ops.dynamic_stitch([6, np.array([4, 1]), indices], [a, b, c])
        return {"loss": (merged * mix).sum(), "merged": merged}

    inputs = (np.array([[5, 2], [0, 1]]),)
    result, grads = loss_and_gradients(Function(forward, *data), inputs, outputs=["merged"], device="numpy")
    a, b, c = data
    equal(result.outputs["merged"], [c[1, 0], c[1, 1], c[0, 1], np.zeros(4), b[0], c[0, 0], a])
    for found, wanted in zip(grads.values(), [mix[6], [mix[4], np.zeros(4)], mix[inputs[0]]], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    info = sw.strategy_info("DynamicStitch", [(2, 4), (1, 4)], [(1, 2), (1, 2)], 2, indices=[[0, 2], [1]])
    assert info.output_slice_shapes == ((3, 2),) and info.price().compute > 0


def test_a_coo_tensor_acts_like_its_dense_form():
    entries, values, dense = np.array([[0, 1], [3, 2], [0, 1], [2, 0]]), real(4), real(4, 5)
    whole = np.zeros((4, 3), np.float32)
    np.add.at(whole, tuple(entries.T), values)
    sparse = COOTensor(entries, values, (4, 3))
    np.testing.assert_allclose((2 * sparse).T.to_dense().numpy(), 2 * whole.T, rtol=1e-6)
    np.testing.assert_allclose((sparse.T @ dense).numpy(), whole.T @ dense, atol=1e-6)
    np.testing.assert_allclose((sparse @ dense[0, :3]).numpy(), whole @ dense[0, :3], atol=1e-6)
    learned = sw.Tensor(values, requires_grad=True)
    (COOTensor(entries, learned * 2, (4, 3)).T @ dense).sum().backward()
    np.testing.assert_allclose(learned.grad, 2 * dense.sum(1)[entries[:, 0]], rtol=1e-5)


def test_greedy_decoding_of_the_example_in_mindspores_manual():
    scores = np.float32([[[0.6, 0.4, 0.2], [0.8, 0.6, 0.3]], [[0.0, 0.6, 0.0], [0.5, 0.4, 0.5]]])
    indices, labels, shape, cost = (x.numpy() for x in ops.ctc_greedy_decoder(scores, [2, 2]))
    assert (indices.tolist(), labels.tolist(), shape.tolist()) == ([[0, 0], [0, 1], [1, 0]], [0, 1, 0], [2, 2])
    np.testing.assert_allclose(cost, [[-1.2], [-1.3]], rtol=1e-6)


@pytest.mark.parametrize("merge", [True, False])
def test_greedy_decoding_follows_the_lengths(merge):
    def forward(weight, scores, lengths):
        return ops.ctc_greedy_decoder(scores * weight, lengths, merge)

    scores = real(9, 4, 3)
    step = _step(forward, [np.float32(1)], (scores, np.full(4, 9)))
    for lengths in np.array([[9, 0, 4, 7], [0, 0, 0, 0]]):
        paths = [scores[:length, row].argmax(-1) for row, length in enumerate(lengths)]
        paths = [[label for label, _ in itertools.groupby(path)] if merge else path for path in paths]
        decoded = [[label for label in path if label != 2] for path in paths]
        indices, labels, shape, cost = step(scores, lengths)
        assert indices.tolist() == [[row, i] for row, own in enumerate(decoded) for i in range(len(own))]
        assert labels.tolist() == list(itertools.chain(*decoded)) and shape.tolist() == [4, max(map(len, decoded))]
        wanted = [-scores[:length, row].max(-1).sum() for row, length in enumerate(lengths)]
        np.testing.assert_allclose(cost[:, 0], wanted, rtol=1e-5)
    with pytest.raises(sw.ShardwrightError, match="10"):
        step(scores, np.array([1, 10, 1, 1]))


def test_sizes_that_depend_on_data_are_the_true_ones():
    def forward(x, ids):
        rows = ops.compress(ops.concat([x, ids[:, None]], 1), x[:, 0] > 0)
        by_id = ops.unsorted_segment_sum(rows, ops.cast(rows[:, 2], "int64"), 2)
        return ops.dynamic_shape(rows), rows.mean(0), ops.mse_loss(rows, rows * 0), ops.reduce_all(rows < 6), by_id

    x, ids = np.float32([[9, 9], [1, 2], [-7, 8], [3, 5]]), np.array([1, 0, 1, 1])
    step = _step(forward, [], (x, ids))
    x[0, 0] = -1
    wanted = [[2, 3], [2, 3.5, 0.5], 40 / 6, True, [[1, 2, 0], [3, 5, 1]]]
    for found, expected in zip(step(x, ids), wanted, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_settings_may_be_tensors():
    def forward(n, lengths):
        return ops.range(n), ops.one_hot(lengths, n, 5, -1), ops.sequence_mask(lengths), ops.top_k(lengths, n - 2)[0]

    inputs = (np.array(3), np.array([2, -1]))
    found = _step(forward, [], inputs)(*inputs)
    for result, wanted in zip(found, [[0, 1, 2], [[-1, -1, 5], [-1] * 3], [[True] * 2, [False] * 2], [2]], strict=True):
        equal(result, np.array(wanted), strict=True)


def test_strided_slices_are_pythons():
    x, ends = np.arange(7), (None, -9, -3, 0, 2, 9)
    for cut in (slice(start, stop, stride) for start in ends for stop in ends for stride in (-3, -1, 2)):
        equal(ops.identity(x)[cut].numpy(), x[cut])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 1), (3, 4)]),
        ("ii", [(3, 3)]),
        ("iji->j", [(3, 2, 3)]),
        ("Ba,a", [(2, 3), (3,)]),
        (",i->i", [(), (3,)]),
        ("i...,...->...i", [(2, 3, 1), (4,)]),
        ("ab,cd,bc,a->d", [(2, 3), (4, 5), (3, 4), (2,)]),
        ("...i->i", [(2, 1, 3)]),
    ],
)
def test_einsum_reads_equations_as_pytorch_does(equation, shapes):
    xs = [real(*shape) for shape in shapes]
    wanted = torch.einsum(equation, *map(torch.tensor, xs)).numpy()
    np.testing.assert_allclose(ops.einsum(xs, equation).numpy(), wanted, atol=1e-5, strict=True)


def test_a_class_that_is_ruled_out_adds_no_loss():
    logits, labels = np.float32([[1e4, 1e4, -np.inf]]), np.float32([[1, 0, 0]])
    model = Function(lambda w: ops.softmax_cross_entropy_with_logits(w + logits, labels)[0].sum(), labels * 0)
    result, grads = loss_and_gradients(model, (), device="numpy")
    np.testing.assert_allclose([result.loss, *grads["w.0"][0]], [np.log(2), -0.5, 0.5, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.top_k(real(3), 4), "top_k: k is 4"),
        (lambda: ops.argmax(real(2, 0)), "axis 1 is empty"),
        (lambda: ops.tensor_scatter(real(3, 2), [0], real(1, 3)), "do not fit indices"),
        (lambda: ops.tensor_scatter(real(3), [0], real(1), "mean"), "reduction is 'mean'"),
        (lambda: ops.gather_elements(real(3, 2), [[0, 0, 0]]), "no larger but for axis 0"),
        (lambda: ops.unsorted_segment_sum(real(3, 2), [0, 1], 2), "leading dimensions"),
        (lambda: ops.unsorted_segment_sum(real(2), [0, 1], -2), "num_segments is -2"),
        (lambda: ops.dynamic_stitch([[0, 1]], [real(3, 2)]), "do not fit indices"),
        (lambda: ops.einsum([real(2, 3), real(4, 2)], "ij,jk"), "sizes 3 and 4"),
        (lambda: ops.einsum([real(2)], "i->j"), "adds a letter"),
        (lambda: ops.squeeze(real(2, 1), 0), "only dimensions of size 1"),
        (lambda: ops.range(0, 5, 0), "delta cannot be 0"),
        (lambda: ops.bitwise_and(real(2), 1), "Pass integers"),
        (lambda: ops.batch_norm(real(1, 3), training=True), "one value per channel"),
        (lambda: ops.batch_norm(real(2, 3)), "no running statistics"),
        (lambda: ops.bias_add(real(2, 3), real(2)), "one element for each"),
        (lambda: ops.standard_normal(3, dtype="int32"), "float32 or float64"),
        (lambda: COOTensor([[0, 1]], [1.0], (2, 3)) @ real(2, 2), "cannot multiply"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        make()


def test_batch_norm_keeps_pytorchs_running_statistics_when_run_at_once():
    theirs = torch.nn.BatchNorm2d(3, affine=False, momentum=0.3)
    mean, variance = (sw.nn.Parameter(np.full(3, start, np.float32), requires_grad=False) for start in (0, 1))
    for training in (True, True, False):
        x = real(4, 3, 2, 5) * 2 + 1
        found = ops.batch_norm(x, None, None, mean, variance, training, momentum=0.3)
        np.testing.assert_allclose(found, theirs.train(training)(torch.tensor(x)), atol=1e-5)
    np.testing.assert_allclose(variance.numpy(), theirs.running_var, rtol=1e-5)

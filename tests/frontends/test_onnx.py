"""ONNX models on one rank, against ONNX Runtime and PyTorch."""

import gc
import sys
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import jobs
from support.onnx_models import (
    HEADS,
    agreeing_step,
    assert_agrees,
    encoder,
    encoder_batch,
    parse,
    reals,
)
from torch.nn import functional

import shardwright as sw
from shardwright.api.request import Request, analyse
from shardwright.graph import user_ops
from shardwright.graph.ir import OPS
from shardwright.launch.train.workload import load_workload


def parallelize(model, inputs, **options):
    return sw.parallelize(model, inputs, device="numpy", **options)


def initializers(model):
    return {x.name: numpy_helper.to_array(x).copy() for x in model.graph.initializer}


def assert_trains_as_torch(model, batch, loss_of, trained, **options):
    """`loss_of(tensors, *batch)` is the model in PyTorch."""
    tensors = {name: torch.tensor(x, requires_grad=name in trained) for name, x in initializers(model).items()}
    optimizer = torch.optim.SGD([tensors[name] for name in trained], lr=0.1, momentum=0.9, weight_decay=0.01)
    step = parallelize(model, batch, optimizer=sw.optim.SGD(lr=0.1, momentum=0.9, weight_decay=0.01), **options)
    for _ in range(3):
        optimizer.zero_grad()
        loss = loss_of(tensors, *map(torch.tensor, batch))
        loss.backward()
        optimizer.step()
        assert float(step(*batch)) == pytest.approx(loss.item(), rel=1e-5)
    state = step.state_dict()
    assert list(state) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(state[name], tensor.detach().numpy(), rtol=1e-4, atol=1e-6, err_msg=name)
    return step


def test_exported_layers_are_recognised_and_follow_other_shapes():
    model, batch = encoder(), encoder_batch()[:2]
    nodes = analyse(model, batch, Request(), with_weights=False).graph.model.nodes
    assert {"layer_norm", "linear", "attention", "gelu"} <= {node.op.name for node in nodes}
    step = agreeing_step(model, *batch)
    for shape in ((3, 5), (1, 1), (5, 9)):
        assert_agrees(step, model, encoder_batch(*shape)[:2])


def test_a_row_that_is_all_masked_is_treated_as_onnx_runtime_does():
    ids, mask, _ = encoder_batch()
    mask[1] = 0
    agreeing_step(encoder(), ids, mask, device="cpu")


def test_a_transformer_trains_as_in_pytorch_and_is_written_back():
    def loss_of(w, ids, mask, labels):
        x = w["table"][ids]
        projected = functional.layer_norm(x, x.shape[-1:], w["gain"], w["shift"]) @ w["qkv"] + w["qkv_bias"]
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in projected.chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)
        logits = functional.gelu(mixed.transpose(1, 2).flatten(2) + x) @ w["head"]
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model, trained = encoder(), ["table", "gain", "shift", "qkv", "qkv_bias", "head"]
    before = model.SerializeToString()
    step = assert_trains_as_torch(model, encoder_batch(), loss_of, trained, loss_fn=sw.ops.cross_entropy)
    assert model.SerializeToString() == before
    step.write_back()
    onnx.checker.check_model(model)
    np.testing.assert_equal(initializers(model), step.state_dict())


@pytest.mark.parametrize("training", [0, 1])
def test_a_convolutional_net_with_its_own_loss_trains_only_its_weights(training):
    arrays = {"centre": reals(2, 1, 1), "filters": reals(3, 2, 3, 3), "gain": reals(3), "shift": reals(3, seed=1)}
    arrays |= {"mean": reals(3, seed=2), "variance": np.ones(3, "f4"), "slope": reals(1), "scales": np.ones(4, "f4")}
    arrays |= {"dense": reals(4, 3), "bias": reals(4), "temperature": np.float32([0.5])}
    nodes = [
        helper.make_node("Sub", ["x", "centre"], ["centred"]),
        helper.make_node("Resize", ["centred", "", "scales"], ["resized"]),
        helper.make_node("Conv", ["resized", "filters"], ["maps"], pads=[1] * 4),
        helper.make_node(
            "BatchNormalization",
            ["maps", "gain", "shift", "mean", "variance"],
            ["normal", *["new_mean", "new_variance"] * training],
            training_mode=training,
        ),
        helper.make_node("PRelu", ["normal", "slope"], ["active"]),
        helper.make_node("MaxPool", ["active"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("GlobalAveragePool", ["pooled"], ["features"]),
        helper.make_node("Flatten", ["features"], ["rows"]),
        helper.make_node("Gemm", ["rows", "dense", "bias"], ["raw"], transB=1),
        helper.make_node("Mul", ["raw", "temperature"], ["logits"]),
        helper.make_node("SoftmaxCrossEntropyLoss", ["logits", "labels"], ["error"], ignore_index=3),
    ]
    real, whole = TensorProto.FLOAT, TensorProto.INT64
    sides = ([("x", real, None), ("labels", whole, None)], [("logits", real, None), ("error", real, [])])
    ends = ([helper.make_tensor_value_info(*end) for end in side] for side in sides)
    stored = [numpy_helper.from_array(x, name) for name, x in arrays.items()]
    model = helper.make_model(helper.make_graph(nodes, "net", *ends, stored))

    def loss_of(w, x, labels):
        maps = functional.conv2d(x - w["centre"], w["filters"], padding=1)
        running = (None, None) if training else (w["mean"], w["variance"])
        normal = functional.batch_norm(maps, *running, w["gain"], w["shift"], bool(training))
        if training:
            w["mean"].lerp_(maps.detach().mean((0, 2, 3)), 0.1)
            w["variance"].lerp_(maps.detach().var((0, 2, 3), correction=0), 0.1)
        rows = functional.max_pool2d(functional.prelu(normal, w["slope"]), 2).mean((2, 3))
        logits = functional.linear(rows, w["dense"], w["bias"]) * w["temperature"]
        return functional.cross_entropy(logits, labels, ignore_index=3)

    batch = (reals(5, 2, 4, 4), np.array([0, 3, 1, 2, 2]))
    assert_trains_as_torch(model, batch, loss_of, ["filters", "gain", "shift", "slope", "dense", "bias"])


def test_weights_behind_a_setting_that_depends_on_data_are_still_trained():
    model = parse(
        """g (float[n, 3] x) => (loss) {
            h = MatMul(x, w)
            bound = ReduceMean <keepdims = 0> (h)
            clipped = Clip(h, bound)
            loss = ReduceSumSquare <keepdims = 0> (clipped)
        }""",
        w=reals(3, 2) / 4,
    )

    def loss_of(tensors, x):
        return (x @ tensors["w"]).clamp((x @ tensors["w"]).mean()).square().sum()

    assert_trains_as_torch(model, (reals(4, 3),), loss_of, ["w"])


def test_inputs_by_name_may_replace_an_initializer():
    model = parse(
        "g (float[n] a, float[n] b, float[2] c) => (float[n] y) { d = Sub(a, b)\n y = Mul(d, c) }", c=reals(2)
    )
    batch = {"b": reals(2, seed=1), "a": reals(2, seed=2).astype(np.float64)}
    np.testing.assert_allclose(parallelize(model, batch)(**batch), (batch["a"] - batch["b"]) * reals(2), rtol=1e-6)
    batch["c"] = np.float32([1, -1])
    np.testing.assert_allclose(parallelize(model, batch)(**batch), (batch["a"] - batch["b"]) * [1, -1], rtol=1e-6)


def test_an_input_that_fixes_a_shape_specialises_again():
    model = parse("g (float[3, 5] x, int64[1] k) => (float[3, n] y, int64[3, n] i) { y, i = TopK(x, k) }")
    step = agreeing_step(model, reals(3, 5), np.array([2]))
    assert_agrees(step, model, (reals(3, 5, seed=1), np.array([4])))


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (11, "y = Softmax <axis = 1> (x)"),
        (11, "y = LogSoftmax(x)"),
        (11, "y = Hardmax(x)"),
        (9, "y = Slice <starts = [1, -9], ends = [9, -1], axes = [1, 3]> (x)"),
        (9, "y = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 1.5> (x)"),
        (9, "y = Clip <min = -0.5> (x)"),
        (9, "y, i = TopK <k = 2, axis = 2> (x)"),
        (11, "a = Unsqueeze <axes = [-1, 0]> (x)\n y = Squeeze <axes = [0]> (a)"),
        (11, "a, y = Split <split = [1, 2], axis = 1> (x)"),
        (11, "y = ReduceSum <axes = [0, -1], keepdims = 0> (x)"),
        (8, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "linear"> (x)'),
        (10, "s = Constant <value = float[4] {1, 1, 0.7, 2.5}> ()\n y = Resize(x, s)"),
        (10, "y = Dropout <ratio = 0.3> (x)"),
        (10, "y = AveragePool <kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)"),
    ],
)
def test_older_opsets(opset, nodes):
    agreeing_step(parse(f"g (float[2, 3, 4, 5] x) => (y) {{ {nodes} }}", opset), reals(2, 3, 4, 5))


@pytest.mark.parametrize(("op", "gates", "more"), [("RNN", 1, ""), ("GRU", 3, ""), ("LSTM", 4, ", input_forget = 1")])
def test_recurrent_layers_in_both_directions_with_lengths(op, gates, more):
    model = parse(
        f"""g (float[4, 3, 2] x, int32[3] lengths, float[2, 3, 5] h) => (y, last) {{
            y, last = {op} <hidden_size = 5, direction = "bidirectional", clip = 1.5{more}> (x, w, r, b, lengths, h)
        }}""",
        w=reals(2, gates * 5, 2),
        r=reals(2, gates * 5, 5),
        b=reals(2, gates * 10),
    )
    agreeing_step(model, reals(4, 3, 2), np.int32([4, 0, 2]), reals(2, 3, 5))


def test_functions_branches_and_loops():
    model = parse(
        """g (float[2, 3] x, bool flag, int64 turns) => (y, all) {
            a = own.Layer <slope = 0.5> (x, w)
            b = own.Layer(a, w)
            c = If(flag) <then_branch = t () => (float[2, 3] o) { o = Neg(b) },
                          else_branch = e () => (float[2, 3] o) { o = Identity(a) }>
            total = ReduceSum <keepdims = 0> (c)
            positive = Greater(total, zero)
            d = If(positive) <then_branch = t () => (float[2, 3] o) { o = Sin(c) },
                              else_branch = e () => (float[2, 3] o) { o = Cos(c) }>
            y, all = Loop(turns, , d) <body = l (int64 i, bool go, float[2, 3] s) => (bool on, float[2, 3] n, old) {
                on = Identity(go)
                n = MatMul(s, w)
                old = Identity(s)
            }>
        }
        <domain: "own", opset_import: ["": 18]>
        Layer <slope: float = 0.25> (x, w) => (y) { p = MatMul(x, w)\n y = LeakyRelu <alpha: float = @slope> (p) }""",
        w=reals(3, 3),
        zero=np.float32(0),
    )
    step = agreeing_step(model, reals(2, 3), np.array(True), np.array(2))
    assert_agrees(step, model, (reals(2, 3), np.array(False), np.array(3)))


@pytest.mark.parametrize(("code", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_a_cast_to_a_half_rounds_exactly(code, dtype):
    every = np.arange(2**16, dtype=np.uint32) << 16 if code == 16 else np.arange(2**19, dtype=np.uint32) << 13
    half = 1 << (15 if code == 16 else 12)
    x = (every[:, None] + np.uint32([0, half - 1, half, half + 1])).view(np.float32)
    model = parse(f"g (float[n, 4] x) => (y) {{ h = Cast <to = {code}> (x)\n y = Cast <to = 1> (h) }}")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(parallelize(model, (x,))(x), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("code", [17, 18, 19, 20])
def test_a_cast_to_an_8_bit_float_rounds_as_the_reference_does(code, saturate):
    x = np.arange(0, 2**16, 4, dtype=np.uint16).view(np.float16).astype(np.float32)
    nodes = f"h = Cast <to = {code}, saturate = {saturate}> (x)\n y = Cast <to = 1> (h)"
    model = parse(f"g (float[n] x) => (y) {{ {nodes} }}", opset=24)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(parallelize(model, (x,))(x), ReferenceEvaluator(model).run(None, {"x": x})[0])


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_casts_round_and_doubles_do_not_in_a_model_of_halves(dtype):
    model = parse(
        """g (float16[n, 2] x, float[n, 2] fine, double[n, 2] times) => (lost, late, y) {
            half = Cast <to = 10> (fine)
            wide = Cast <to = 1> (half)
            lost = Sub(fine, wide)
            first = ReduceMin(times)
            late = Sub(times, first)
            seconds = Cast <to = 10> (late)
            product = MatMul(seconds, w)
            y = Add(product, x)
        }""",
        w=np.eye(2, dtype=np.float16),
    )
    x, fine, times = np.ones((3, 2), np.float16), reals(3, 2), 1.7e9 + 7 * np.arange(6.0).reshape(3, 2)
    found = parallelize(model, (x, fine, times), dtype=dtype)(x, fine, times)
    np.testing.assert_array_equal(found["lost"], fine - fine.astype(np.float16), strict=True)
    np.testing.assert_array_equal(found["late"], times - 1.7e9, strict=True)
    np.testing.assert_array_equal(found["y"], times - 1.7e9 + 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_unsigned_integers_use_their_whole_range(dtype):
    top, name = np.iinfo(dtype).max, np.dtype(dtype).name
    edges = np.array([1, 2, 7, top // 3, top // 2, top // 2 + 1, top - 1, top], dtype)
    a, b = (x.ravel() for x in np.meshgrid(edges, edges))
    ops = {
        "Add": a + b,
        "Sub": a - b,
        "Mul": a * b,
        "Div": a // b,
        "Mod": a % b,
        "Max": np.maximum(a, b),
        "Less": a < b,
    }
    nodes = "\n".join(f"y{op} = {op}(a, b)" for op in ops) + "\n real = Cast <to = 11> (yMul)"
    model = parse(f"g ({name}[n] a, {name}[n] b) => ({', '.join(f'y{op}' for op in ops)}, real) {{ {nodes} }}")
    found = parallelize(model, (a, b))(a, b)
    for own, expected in zip(found.values(), [*ops.values(), (a * b).astype(np.float64)], strict=True):
        np.testing.assert_array_equal(own, expected, strict=True)


def test_a_float16_model_runs_in_mixed_precision():
    x, w = reals(4, 8).astype(np.float16), reals(8, 3).astype(np.float16)
    model = parse("g (float16[n, 8] x) => (float16[n, 3] y) { p = MatMul(x, w)\n y = Tanh(p) }", w=w)
    assert_agrees(parallelize(model, (x,)), model, (x,), tolerance=2e-3)


def test_a_batch_of_no_rows_is_planned():
    agreeing_step(parse("g (float[n, 8] x) => (y) { y = MatMul(x, w) }", w=reals(8, 3)), reals(0, 8))


def test_a_dynamically_quantised_layer_agrees():
    model = parse(
        """g (float[n, 64] x) => (y) {
            q, scale, zero = DynamicQuantizeLinear(x)
            product = MatMulInteger(q, w, zero)
            real = Cast <to = 1> (product)
            y = Mul(real, scale)
        }""",
        w=(reals(64, 32) * 15).astype(np.int8),
    )
    agreeing_step(model, reals(3, 64))


def test_sizes_that_depend_on_data_are_never_taken_for_their_bound():
    x = np.float32([[0, 2, 0], [3, 0, 4]])
    agreeing_step(parse("g (float[2, 3] x) => (y) { i = NonZero(x)\n y = ReduceSum(i) }"), x)
    with pytest.raises(sw.ShardwrightError, match=r"\(Shape\).*depends on data"):
        parallelize(parse("g (float[2, 3] x) => (y) { i = NonZero(x)\n y = Shape(i) }"), (x,))


@pytest.mark.parametrize(("start", "end"), [(-1, -(2**63)), (-1, 2**63 - 1), (-9, -9), (9, 1), (1, 3)])
def test_backward_slices_are_clamped(start, end):
    model = parse("g (float[5] x) => (y) { y = Slice(x, start, end, , step) }", start=[start], end=[end], step=[-2])
    agreeing_step(model, reals(5))


def test_an_index_out_of_range_is_reported():
    model = parse("g (float[3, 4] x, int64[n, 2] i) => (y) { y = GatherND(x, i) }")
    step = agreeing_step(model, reals(3, 4), np.array([[-3, 3], [2, -4]]))
    with pytest.raises(sw.ShardwrightError, match="out of range"):
        step(reals(3, 4), np.array([[0, 4], [0, 0]]))


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(encoder(), path, save_as_external_data=True, location="weights.bin", size_threshold=32)
    return path


def test_external_data_is_mapped_and_then_let_go(saved, monkeypatch):
    mappings, original = [], np.memmap.__new__

    def noting(*arguments):
        mappings.append(weakref.ref(mapping := original(*arguments)))
        return mapping

    monkeypatch.setattr(np.memmap, "__new__", noting)
    step = parallelize(saved, encoder_batch()[:2])
    gc.collect()
    assert [mapping() for mapping in mappings] == [None] * 6
    assert_agrees(step, encoder(), encoder_batch(2, 3)[:2])
    with pytest.raises(sw.ShardwrightError, match="does not overwrite the file"):
        step.write_back()


def test_links_of_a_download_cache_are_followed(saved, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in saved.parent.iterdir():
        (snapshot / file.name).symlink_to(file)
    batch = encoder_batch()[:2]
    assert_agrees(parallelize(str(snapshot / "model.onnx"), batch), encoder(), batch)


@pytest.mark.parametrize("form", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_not_followed(saved, tmp_path, form):
    outside = (saved.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (saved.parent / "link.bin").symlink_to(outside)
    model = onnx.load(saved, load_external_data=False)
    for entry in (x for tensor in model.graph.initializer for x in tensor.external_data if x.key == "location"):
        entry.value = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[form]
    saved.write_bytes(model.SerializeToString())
    with pytest.raises(sw.ShardwrightError, match="outside its folder"):
        parallelize(saved, encoder_batch()[:2])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.onnx", None, "cannot read the model"),
        ("model.onnx", lambda data: b"", "not a whole ONNX model"),
        ("model.onnx", lambda data: data[: len(data) // 2], "cut short"),
        ("model.onnx", lambda data: b"<!DOCTYPE html>", "not an ONNX model"),
        ("model.onnx", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("weights.bin", None, "weights.bin is missing"),
        ("weights.bin", lambda data: data[:-1], "Copy or download that again"),
    ],
)
def test_damaged_files(saved, file, change, message):
    path = saved.parent / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(sw.ShardwrightError, match=message):
        parallelize(saved, encoder_batch()[:2])


def test_a_proto_without_its_external_data(saved):
    with pytest.raises(sw.ShardwrightError, match="Pass the model's path"):
        parallelize(onnx.load(saved, load_external_data=False), encoder_batch()[:2])


def test_a_registered_op_stands_for_an_onnx_one(monkeypatch):
    monkeypatch.setattr(user_ops, "_IMPORTED", {})
    known = set(OPS)

    @sw.register_op("..., ... -> ...", onnx="Blend")
    def onnx_blend(x, y, share=0.5):
        return x * share + y * (1 - share)

    try:
        model = parse("g (float[2, 3] x) => (y) { y = own.Blend <share = 0.25> (x, w) }", w=reals(3))
        found = parallelize(model, (reals(2, 3),))(reals(2, 3))
    finally:
        for name in OPS.keys() - known:
            del OPS[name]
    np.testing.assert_allclose(found, reals(2, 3) * 0.25 + reals(3) * 0.75, rtol=1e-6)


def test_unsupported_ops_are_listed_together():
    model = parse("g (float[2, 2] x) => (y) { a = Det(x)\n b = own.Fused(a)\n y = Det(b) }")
    model.graph.node[0].name = "/block/Det"
    with pytest.raises(sw.ShardwrightError, match=r"Det: '/block/Det', 'y'\n  own\.Fused: 'b'"):
        parallelize(model, (reals(2, 2),))


@pytest.mark.parametrize(
    ("nodes", "inputs", "message"),
    [
        ("y = Relu(x)", (reals(2, 3), reals(2, 3)), r"inputs are \(x\), but the example inputs are 2"),
        ("y = Relu(x)", {"z": reals(2, 3)}, r"example inputs are \(z\)"),
        ("y = Relu(x)", (reals(2, 4),), r"takes \(n, 3\)"),
        ("y = Relu(x)", (np.ones((2, 3), int),), "is int64, but the model takes float"),
        ("y = Relu(z)", (reals(2, 3),), "'z' is not an input"),
        ("y = Add(x)", (reals(2, 3),), "it has 1 inputs"),
        ("y = Softmax <axes = [1]> (x)", (reals(2, 3),), "no attribute axes"),
        ("s = Shape(x)\n y = Add(x, s)", (reals(2, 3),), "mixes float and int64"),
        ("y = MatMul(x, x)", (reals(2, 3),), r"node 'y' \(MatMul\).*summed dimension"),
        ("y = Cast <to = 8> (x)", (reals(2, 3),), "type string is not supported"),
    ],
)
def test_mistakes_are_named(nodes, inputs, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        parallelize(parse(f"g (float[n, 3] x) => (y) {{ {nodes} }}"), inputs)


def test_the_commands_say_how_to_give_batches():
    with pytest.raises(sw.ShardwrightError, match=r"no batches of its own. Pass file.py:factory"):
        load_workload("model.onnx", None, None, None, 0, runs=False)


def test_a_missing_onnx_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(sw.ShardwrightError, match="`onnx` extra"):
        parallelize("model.onnx", ())


@pytest.mark.slow
def test_ranks_agree_with_onnx_runtime_and_never_import_torch(saved):
    jobs.on_ranks(3, "onnx_agreement", saved)


@pytest.mark.slow
@pytest.mark.download
def test_minilm_matches_onnx_runtime_on_three_ranks():
    from huggingface_hub import hf_hub_download

    jobs.on_ranks(3, "onnx_minilm", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

"""Small ONNX models, written in ONNX's text form, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import shardwright as sw

VOCABULARY, WIDTH, HEADS = 13, 8, 2


def parse(text, opset=18, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    return model


def reals(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def by_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, dict(zip((x.name for x in session.get_inputs()), inputs, strict=True)))


def assert_agrees(step, model, inputs, tolerance=1e-5):
    found = step(*inputs)
    found = list(found.values()) if isinstance(found, dict) else [found]
    for own, expected in zip(found, by_runtime(model, inputs), strict=True):
        assert (own.shape, own.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(own, expected, rtol=tolerance, atol=tolerance)


def agreeing_step(model, *inputs, **options):
    step = sw.parallelize(model, inputs, **{"device": "numpy"} | options)
    assert_agrees(step, model, inputs)
    return step


def encoder():
    """A transformer block in the small ops that exporters use, with symbolic dimensions."""
    shapes = {"table": (VOCABULARY, WIDTH), "gain": (WIDTH,), "shift": (WIDTH,), "qkv": (WIDTH, 3 * WIDTH)}
    shapes |= {"qkv_bias": (3 * WIDTH,), "head": (WIDTH, VOCABULARY)}
    numbers = {"eps": 1e-5, "two": 2, "one": 1, "half": 0.5, "root_two": 2**0.5, "lowest": np.finfo("f4").min}
    return parse(
        f"""encoder (int64[rows, length] ids, float[rows, length] mask) => (float[rows, length, {VOCABULARY}] logits)
        <int64[1] last = {{-1}}, int64[2] heads = {{{HEADS}, -1}}, int64[2] middle = {{1, 2}}> {{
            x = Gather(table, ids)
            mean = ReduceMean(x, last)
            centred = Sub(x, mean)
            squares = Pow(centred, two)
            variance = ReduceMean(squares, last)
            safe = Add(variance, eps)
            deviation = Sqrt(safe)
            unit = Div(centred, deviation)
            scaled = Mul(unit, gain)
            normal = Add(scaled, shift)
            product = MatMul(normal, qkv)
            all = Add(qkv_bias, product)
            q, k, v = Split <axis = -1, num_outputs = 3> (all)
            leading = Shape(ids)
            by_head = Concat <axis = 0> (leading, heads)
            q4 = Reshape(q, by_head)
            k4 = Reshape(k, by_head)
            v4 = Reshape(v, by_head)
            queries = Transpose <perm = [0, 2, 1, 3]> (q4)
            keys = Transpose <perm = [0, 2, 3, 1]> (k4)
            values = Transpose <perm = [0, 2, 1, 3]> (v4)
            raw = MatMul(queries, keys)
            scores = Div(raw, two)
            hidden = Sub(one, mask)
            penalty = Mul(hidden, lowest)
            added = Unsqueeze(penalty, middle)
            masked = Add(scores, added)
            shares = Softmax(masked)
            mixed = MatMul(shares, values)
            by_row = Transpose <perm = [0, 2, 1, 3]> (mixed)
            whole = Shape(x)
            joined = Reshape(by_row, whole)
            sum = Add(joined, x)
            narrowed = Div(sum, root_two)
            error = Erf(narrowed)
            gate = Add(error, one)
            gated = Mul(sum, gate)
            active = Mul(gated, half)
            logits = MatMul(active, head)
        }}""",
        **{name: reals(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())},
        **{name: np.float32(number) for name, number in numbers.items()},
    )


def encoder_batch(rows=4, length=6):
    ids, labels = np.random.default_rng(length).integers(0, VOCABULARY, (2, rows, length))
    return ids, (np.arange(length) < length - np.arange(rows)[:, None] % length).astype(np.float32), labels

"""The CUDA kernels' results, against PyTorch's and NumPy's."""

import numpy as np
import pytest
from support.cuda import sources_of_op_cases
from support.models import Function, loss_and_gradients
from support.op_cases import CASES, Trial

import shardwright as sw
from shardwright.graph.floats import as_dtype
from shardwright.graph.ir import Origin
from shardwright.program.buffers import assign_offsets
from shardwright.program.instructions import Access, Action, Buffer, Life, Loop, Program, Statement
from shardwright.runtime.cuda.executor import CudaExecutor
from shardwright.runtime.world import world
from shardwright.strategies.layout import Position

ops = sw.ops


def real(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def test_every_op_matches_pytorch(cuda, subtests):
    cuda.compiler.functions(sources_of_op_cases())  # one run of the compiler is much faster than one for each case
    for case in CASES:
        with subtests.test(case.op):
            Trial(case).check("cuda")


def _norm_gradient(x, w):
    """Row sums and column sums in one loop."""
    centred = x * w - x.mean(-1, True)
    return centred, (centred * x).sum(0), ops.reduce_max(centred, 0)


LOOPS = {
    "odd and broadcast": (lambda x, y: x * y + 1, (7, 1, 331), (3, 1)),
    "vectors at odd addresses": (lambda x: x[:, 1:9] * x[:, 4:], (50, 12)),
    "transposed, in tiles": (lambda x, y: x.transpose(1, 2) + y, (2, 48, 72), (2, 72, 48)),
    "transposed, odd": (lambda x, y: x.T * y, (33, 7), (7, 33)),
    "positions": (lambda x: x + ops.iota((12, 20)).T, (20, 12)),
    "rows shorter than a warp": (lambda x: ops.softmax(x), (301, 12)),
    "rows over three warps": (lambda x: ops.layer_norm(x), (5, 1500)),
    "rows too long to hold": (lambda x: ops.log_softmax(x), (2, 9001)),
    "long rows over many blocks": (lambda x: (x * 2, ops.sqrt((x * x).sum(1)), ops.reduce_min(x, 1)), (3, 40_000)),
    "all of a strided tensor": (lambda x: x[:, :101].sum(), (150, 104)),
    "few columns of many rows": (lambda x: x.sum(0), (5000, 3)),
    "many columns of few rows": (lambda x: ops.reduce_max(x, 0), (3, 4100)),
    "columns over many blocks": (lambda x: (x.sum(0), (x * x).sum(0)), (300, 136)),
    "the middle dimension": (lambda x: x.sum(1), (5, 70, 24)),
    "both outer dimensions": (lambda x: x.sum((0, 2)), (40, 3, 260)),
    "columns of a transposed tensor": (lambda x: x.T.sum(0), (20, 90)),
    "sums that keep different dimensions": (lambda x: (x.sum(0), x.sum(1), x.sum(2)), (6, 10, 12)),
    "rows and columns": (_norm_gradient, (70, 768), (768,)),
    "short rows and columns": (_norm_gradient, (300, 6), (6,)),
    "columns of rows too long for both": (_norm_gradient, (3, 4100), (4100,)),
    "small types": (lambda x: (ops.reduce_max(x > 2, 0), ops.reduce_min(ops.cast(x * 9, "int8"), 1)), (40, 64)),
}


def test_every_shape_of_loop_matches_numpy(cuda, form, subtests):
    def all_loops(*arrays):
        given = iter(arrays)
        return {name: function(*(next(given) for _ in shapes)) for name, (function, *shapes) in LOOPS.items()}

    arrays = [real(*shape) for _, *shapes in LOOPS.values() for shape in shapes]
    found, expected = (sw.parallelize(Function(all_loops), arrays, device=x)(*arrays) for x in ("cuda", "numpy"))
    for name, wanted in expected.items():
        with subtests.test(name):
            np.testing.assert_allclose(found[name], wanted, rtol=1e-5, atol=3e-6 * np.abs(wanted).max(), strict=True)


def test_nans_infinities_and_denormals_survive(cuda):
    x = real(3, 40)
    x[1, 17], x[2, 3], x[0] = np.nan, np.inf, 1e-42
    model = Function(lambda x: (*(ops.reduce_max(x, axis) for axis in (0, 1)), ops.argmax(x), x * 2, ops.is_finite(x)))
    expected = (x.max(0), x.max(1), x.argmax(1), x * 2, np.isfinite(x))
    for found, wanted in zip(sw.parallelize(model, (x,), device="cuda")(x), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("dtype", list(map(as_dtype, ["bfloat16", "float16"])), ids=str)
def test_narrow_products_are_summed_in_float32(cuda, dtype):
    """The result's rows of 301 are padded, and a weight's gradient is not rounded."""
    x, w = real(1001, 24).astype(dtype).astype(np.float32), real(301, 24).astype(dtype).astype(np.float32)
    model = Function(lambda w, x: {"loss": (y := ops.linear(x, w)).sum() / 2**16, "y": y}, w)
    result, grads = loss_and_gradients(model, (x,), dtype=dtype, outputs=["y"], device="cuda")
    np.testing.assert_allclose(
        result.outputs["y"], x @ w.T, rtol=2 ** -(8 if dtype.name == "bfloat16" else 11), atol=1e-5
    )
    np.testing.assert_allclose(grads["w.0"], np.tile(x.sum(0) / 2**16, (301, 1)), atol=3e-7)


def test_products_of_any_strides(cuda):
    def products(a, b, c):
        heads = a.reshape(2, 5, 3, 4).transpose(1, 2)
        wide = ops.broadcast_to(c[:1, :1], (1, 4))
        return heads @ b, (heads @ b).transpose(2, 3), heads @ heads.transpose(2, 3), c[:, :1].T @ c, wide @ c, c @ c[0]

    arrays = (real(2, 5, 12), real(3, 4, 7), real(4, 6))
    found, expected = (sw.parallelize(Function(products), arrays, device=x)(*arrays) for x in ("cuda", "numpy"))
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5)


def test_look_ups_add_in_order(cuda, form):
    """Bit for bit as NumPy adds, so that ranks which repeat the sum agree."""
    ids = np.random.default_rng(0).zipf(1.5, (3, 70)) % 300
    model = Function(lambda table, ids: (ops.embedding(table, ids) * real(3, 70, 132)).sum(), np.zeros((300, 132), "f"))
    ours, theirs = (loss_and_gradients(model, (ids,), device=x)[1]["w.0"] for x in ("cuda", "numpy"))
    np.testing.assert_array_equal(ours, theirs)


def test_dropout_masks_equal_the_cpus(cuda, form):
    shapes = [(5, 7), (3, 1024), (1,)]
    model = Function(lambda: [ops.dropout_gen_mask(shape, 0.3 + i / 4) for i, shape in enumerate(shapes)])
    on_gpu, on_cpu = (sw.parallelize(model, (), device=x, seed=3) for x in ("cuda", "cpu"))
    for count in (0, 1, 2**40):
        on_gpu.count = on_cpu.count = count
        for ours, theirs in zip(on_gpu(), on_cpu(), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_offsets_beyond_32_bits(cuda, form):
    """The first and last rows lie 2**32 elements apart, which 32-bit offsets would put in one place."""
    dtype, shape = np.dtype(np.uint8), (5, 40)
    x, out = (Access(Buffer(200, dtype, Life.LASTING), 0, shape, (40, 1)) for _ in range(2))
    far = Access(Buffer(2**32 + 40, dtype), 0, shape, (2**30, 1))
    copy = (Statement(Action.LOAD, dtype, False, access=0), Statement(Action.STORE, dtype, False, None, (0,), 1))
    loops = [Loop(shape, 1, pair, copy, Origin()) for pair in ((x, far), (far, out))]
    program = Program(Position.of_rank((1, 1), 0), loops, {}, x, {}, {}, {"out": out}, [])
    assign_offsets(program)
    executor = CudaExecutor(program, world(), cuda, None)
    executor.port(x)[...] = np.arange(200).reshape(shape)
    executor.run()
    np.testing.assert_array_equal(executor.port(out), executor.port(x))

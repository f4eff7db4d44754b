import sys

import numpy as np
import pytest
from scipy import special
from support.jobs import command
from support.models import Function, Mlp, mlp_batch

import shardwright as sw


def compiled(function, *arrays):
    return sw.parallelize(Function(function), arrays)(*arrays)


@pytest.mark.parametrize(
    ("op", "exact", "reach"), [("exp", np.exp, 86), ("tanh", np.tanh, 12), ("erf", special.erf, 6)]
)
def test_vectorised_functions_are_within_three_units_in_the_last_place(op, exact, reach):
    x = np.concatenate([np.linspace(-reach, reach, 400_001), np.geomspace(1e-30, 1, 1000)]).astype(np.float32)
    wanted = exact(x.astype(np.float64))
    assert (np.abs(compiled(sw.ops.get(op), x) - wanted) <= 3 * np.spacing(np.abs(wanted).astype(np.float32))).all()
    edges = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 88.7, 88.8, -200])
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(compiled(sw.ops.get(op), edges), exact(edges), rtol=1e-6)


@pytest.mark.parametrize("op", ["expm1", "log", "log1p", "sin", "cos"])
def test_the_same_holds_for_floats_of_any_size(op):
    any_bits = np.random.default_rng(0).integers(0, 1 << 32, 400_000, np.uint32).view(np.float32)
    edges = [0, 1, -1, np.inf, -np.inf, 1e-45, *np.arange(2000) * np.pi / 2]
    x = np.concatenate([any_bits, np.float32(edges), np.linspace(-4, 4, 200_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        wanted = getattr(np, op)(x.astype(np.float64))
        rounded, found = wanted.astype(np.float32), compiled(sw.ops.get(op), x)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    assert (np.abs(found[finite] - wanted[finite]) <= 3 * np.spacing(np.abs(rounded[finite]))).all()


def test_a_long_sum_stays_accurate():
    assert compiled(sw.ops.reduce_sum, np.full(1 << 24, 0.1, np.float32)) == pytest.approx(0.1 * (1 << 24), rel=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_keep_a_nan(axis):
    x = np.arange(120, dtype=np.float32).reshape(3, 40)
    x[1, 17] = np.nan
    found = compiled(lambda x: (sw.ops.reduce_max(x, axis), sw.ops.reduce_min(x, axis)), x)
    np.testing.assert_array_equal(found, [x.max(axis), x.min(axis)])


@pytest.mark.parametrize(("compiler", "reason"), [("/no/such/cc", "was not found"), ("false", "failed")])
def test_without_a_compiler_the_same_program_runs_on_numpy(monkeypatch, compiler, reason):
    expected = sw.parallelize(Mlp(), mlp_batch())(*mlp_batch())
    monkeypatch.setenv("CC", compiler)
    with pytest.warns(sw.ShardwrightWarning, match=f"{reason}.*run on NumPy") as seen:
        assert sw.parallelize(Mlp(), mlp_batch())(*mlp_batch()) == pytest.approx(expected, rel=1e-5)
    assert len(seen) == 1


def test_a_program_can_be_built_while_python_exits():
    script = """if True:
        import atexit, numpy as np, shardwright as sw
        model, x = sw.nn.Linear(8, 8), np.ones((8, 8), np.float32)
        step = sw.parallelize(model, (x,), device="cpu")
        atexit.register(lambda: print(np.allclose(step(x[:5]), first[:5])))
        first = np.array(step(x))
    """
    assert command(sys.executable, "-c", script).stdout == "True\n"

"""The onnx package's node tests, run through `sw.parallelize`."""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import shardwright as sw

_ORDINARY = {
    "BOOL",
    "FLOAT16",
    "FLOAT",
    "DOUBLE",
    *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
}


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float
    atol: float


def is_ordinary(model):
    types = [x.type.tensor_type.elem_type for x in (*model.graph.input, *model.graph.output)]
    return all(TensorProto.DataType.Name(code) in _ORDINARY for code in types)


def _array(tensor):
    return numpy_helper.to_array(tensor) if isinstance(tensor, TensorProto) else np.asarray(tensor)


@functools.cache
def node_cases():
    """Those whose inputs and outputs are all tensors of ordinary numeric types."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return [
        Case(x.name, x.model, *(list(map(_array, side)) for side in x.data_sets[0]), x.rtol, x.atol)
        for x in found
        if is_ordinary(x.model)
    ]


def as_list(outputs):
    return list(outputs.values()) if isinstance(outputs, dict) else [outputs]


def outcome(case, device):
    """One of "passed", "refused: ..." and "wrong: ...". Any other error is raised."""
    try:
        found = as_list(sw.parallelize(case.model, case.inputs, device=device)(*case.inputs))
    except sw.ShardwrightError as error:
        return f"refused: {error}"
    try:
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in case.outputs], "shapes or types"
        for own, expected in zip(found, case.outputs, strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(own, expected, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(own, expected)
    except AssertionError as error:
        return f"wrong: {error}"
    return "passed"

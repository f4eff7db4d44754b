"""Sorting, and reading and writing by index."""

import numpy as np

from support.op_cases.kit import Case, integers, real

_TORCH_NAMES = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}


def _rows_in_turn(x, indices, updates):
    x = x.clone()
    for index, row in zip(indices.flatten(), updates.flatten(0, indices.ndim - 1), strict=True):
        x[index] = row
    return x


def _reduced_rows(reduction):
    def reference(x, indices, updates):
        spread = indices.reshape(-1, 1).expand(-1, x.shape[1])
        return x.scatter_reduce(0, spread, updates.flatten(0, -2), _TORCH_NAMES[reduction])

    inputs = [real(6, 4).round(), integers(5, 2, 4), real(2, 4, 4).round()]  # with ties and zeros
    return Case("tensor_scatter", inputs, reference, {"reduction": reduction})


def _reduced_elements(reduction):
    return Case(
        "scatter_elements",
        [real(2, 4, 3), integers(4, 2, 6, 3), real(2, 6, 3)],
        lambda x, indices, updates: x.scatter_reduce(1, indices, updates, _TORCH_NAMES[reduction]),
        {"axis": 1, "reduction": reduction},
    )


def _stored(op, reference):
    """The first input is a parameter here, and no gradient flows through what a parameter stores."""
    return Case(op, [real(5, 3), integers(5, 6), real(6, 3)], lambda *inputs: reference(*inputs).detach())


_WITH_NAN = np.float32([[1, np.nan, -np.inf, 1, np.nan, np.inf], [0, -0.0, 0, 2, 2, -1]])
CASES = [
    Case("argsort", [_WITH_NAN], lambda x: x.argsort(stable=True)),
    Case("argsort", [_WITH_NAN], lambda x: x.argsort(stable=True, descending=True), {"descending": True}),
    Case("sort", [real(7, 4).round()], lambda x: x.sort(dim=0, stable=True), {"axis": 0}),
    Case("top_k", [real(4, 9)], lambda x: x.topk(3), {"k": 3}),
    Case("gather_elements", [real(2, 5, 3), integers(5, 2, 7, 3)], lambda x, i: x.gather(1, i), {"axis": 1}),
    Case("flip", [real(3, 4, 5)], lambda x: x.flip(0, 2), {"axis": (0, -1)}),
    Case("tensor_scatter", [real(6, 2, 3), integers(4, 2, 3), real(2, 3, 2, 3)], _rows_in_turn),
    *map(_reduced_rows, _TORCH_NAMES),
    *map(_reduced_elements, ["add", "max"]),
    Case(
        "scatter_elements",
        [real(2, 5), np.array([[4, 0, 2], [1, 3, 0]]), real(2, 3)],
        lambda x, indices, updates: x.scatter(1, indices, updates),
        {"axis": -1},
    ),
    _stored("scatter_add", lambda x, indices, updates: x.index_add(0, indices, updates)),
    _stored("scatter_sub", lambda x, indices, updates: x.index_add(0, indices, -updates)),
    _stored("scatter_update", _rows_in_turn),
]

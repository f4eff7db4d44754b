"""Sorting, and reading and writing by index."""

import numpy as np
import torch
from torch.nn import functional as F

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


def _segments(name, reduction):
    def reference(x, ids):
        rows = [x[ids == segment] for segment in range(5)]
        return torch.stack([reduction(own, 0) if len(own) else torch.zeros(4) for own in rows])

    ids = np.array([[0, 3, -1, 3], [1, 4, 3, 2 if name != "sum" else 0]])
    return Case(f"unsorted_segment_{name}", [real(2, 4, 4).round(), ids], reference, {"num_segments": 5})


def _sparse(indices, values):
    return torch.zeros(4, 6).index_put(tuple(indices.T), values, accumulate=True)


_ENTRIES = np.array([[0, 1], [3, 5], [2, 0], [0, 1], [3, 2]])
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
    Case("argmin", [_WITH_NAN], lambda x: x.argmin(-1)),
    Case("arg_max_with_value", [real(6, 5).round()], lambda x: tuple(x.max(0))[::-1]),
    Case("arg_min_with_value", [real(6, 5)], lambda x: tuple(x.min(1, True))[::-1], {"axis": 1, "keep_dims": True}),
    Case(
        "embedding_lookup",
        [real(4, 3), integers(10, 2, 6)],
        lambda table, indices: F.pad(table, (0, 0, 3, 3))[indices],
        {"offset": 3},
    ),
    _segments("sum", torch.sum),
    _segments("min", torch.amin),
    _segments("max", torch.amax),
    Case(
        "dynamic_stitch",
        [real(4), real(2, 4), real(2, 2, 4)],
        lambda a, b, c: torch.stack([c[1, 0], c[1, 1], c[0, 1], torch.zeros(4), b[0], c[0, 0], a]),
        {"indices": [6, [4, 1], [[5, 2], [0, 1]]]},
    ),
    Case("sparse_to_dense", [_ENTRIES, real(5)], _sparse, {"sparse_shape": (4, 6)}),
    Case(
        "sparse_dense_matmul", [_ENTRIES, real(5), real(6, 4)], lambda i, x, dense: _sparse(i, x) @ dense, {"rows": 4}
    ),
]
TESTED_ELSEWHERE = {"ctc_greedy_decoder"}  # in test_indexing_ops.py

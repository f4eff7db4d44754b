"""Routed products. Expert 2 gets no token."""

import numpy as np
import torch
from torch.nn import functional as F

from support.op_cases.kit import Case, real

_ROUTES = np.array([[0, 1], [3, 0], [1, 3], [0, 3], [0, 0]])


def _routed(x, weight, indices):
    return (weight[indices] @ x[..., None])[..., 0]


def _experts(activation):
    def reference(x, indices, weights, up, down):
        first, *gated = torch.einsum("td,tkghd->gtkh", x, up[indices])
        hidden = activation(first) * gated[0] if gated else activation(first)
        return (_routed(hidden, down, indices) * weights[..., None]).sum(1)

    return reference


CASES = [
    Case("routed_linear", [real(5, 2, 3), real(4, 6, 3), _ROUTES], _routed),
    Case("routed_linear", [real(5, 1, 3), real(4, 6, 3), _ROUTES], _routed),
    Case("experts", [real(5, 3), _ROUTES, real(5, 2), real(4, 2, 6, 3) / 2, real(4, 3, 6) / 2], _experts(F.silu)),
    Case(
        "experts",
        [real(5, 3), _ROUTES, real(5, 2), real(4, 1, 6, 3) / 2, real(4, 2, 6) / 2],
        _experts(F.gelu),
        {"activation": "gelu"},
    ),
]

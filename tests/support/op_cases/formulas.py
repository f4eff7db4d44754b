"""Short formulas, activations, losses, and ops that make or rearrange tensors."""

import numpy as np
import torch
from torch.nn import functional as F

from support.op_cases.kit import Case, integers, positive, real


def _softmax_gradient(grad, out, scale):
    jacobian = torch.diag_embed(out) - out[..., None] * out[..., None, :]
    return (jacobian @ grad[..., None])[..., 0] * scale


def _soft_cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none"), logits.softmax(-1) - labels


def _clipping_divisor(squares, threshold, fallback, clip_norm):
    return torch.stack([x.sqrt() if x > threshold else x for x in squares]).maximum(clip_norm)


_EDGES = np.float32([-100, -3.5, -3, -1, 0, 0.5, 2.5, 3, 30, 100])
_ODD = np.float32([1, np.nan, np.inf, -np.inf, 0])
_DIVISORS = np.float32([2, 0, -4, 0.5])
CASES = [
    Case("add_n", [real(3, 4), real(3, 4), real(4)], lambda *xs: sum(xs)),
    Case("squared_difference", [real(3, 4), real(4)], lambda x, y: (x - y) ** 2),
    Case("fused_mul_add", [real(3, 4), real(4), real(3, 1)], lambda x, y, z: torch.addcmul(z, x, y)),
    Case("reciprocal", [positive(3, 4)], torch.reciprocal),
    Case("div_no_nan", [real(3, 4), _DIVISORS], lambda x, y: x / y.masked_fill(y == 0, torch.inf)),
    Case("clip", [_EDGES, np.float32(-3), np.float32(2.5)], torch.clamp),
    Case("is_nan", [_ODD], torch.isnan),
    Case("is_inf", [_ODD], torch.isinf),
    Case("clip_by_norm_no_div_sum", [np.float32([0, 0.04, 4, 9]), *np.float32([0, 1, 0.5])], _clipping_divisor),
    Case("square_sum_all", [real(3, 4), real(3, 4)], lambda x, y: (x.square().sum(), y.square().sum())),
    Case("equal_count", [integers(2, 3, 4), integers(2, 3, 4)], lambda x, y: (x == y).sum()[None]),
    Case("softmax_grad_ext", [real(3, 4), positive(3, 4) / 4, real()], _softmax_gradient),
    Case("batch_matmul", [real(2, 4, 3), real(2, 4, 5)], lambda a, b: torch.bmm(a.mT, b), {"transpose_a": True}),
    Case("bias_add", [real(2, 3, 4), real(3)], lambda x, bias: x + bias[:, None]),
    Case("softplus", [_EDGES], F.softplus),
    Case("softsign", [_EDGES], F.softsign),
    Case("hsigmoid", [_EDGES], F.hardsigmoid),
    Case("hswish", [real(3, 7) * 3], F.hardswish),
    Case("leaky_relu", [_EDGES], lambda x: F.leaky_relu(x, 0.2)),
    Case("elu", [_EDGES], lambda x: F.elu(x, 0.7), {"alpha": 0.7}),
    Case("softmax_cross_entropy_with_logits", [real(3, 8) * 5, positive(3, 8) / 8], _soft_cross_entropy),
    Case(
        "sigmoid_cross_entropy_with_logits",
        [_EDGES, np.linspace(0, 1, 10, dtype=np.float32)],
        lambda x, labels: F.binary_cross_entropy_with_logits(x, labels, reduction="none"),
    ),
    Case("reduce_any", [integers(4, 6, 4) == 0], lambda x: x.any(1), {"axis": 1}),
    Case("reduce_all", [integers(4, 4, 6)], lambda x: x.all(0, True), {"axis": 0, "keep_dims": True}),
    Case("expand_dims", [real(3, 4)], lambda x: x.unsqueeze(-2), {"axis": -2}),
    Case("squeeze", [real(1, 3, 1, 4)], torch.squeeze),
    Case("tile", [real(3, 4)], lambda x: x.tile(2, 1, 3), {"multiples": (2, 1, 3)}),
    Case("strided_slice", [real(3, 8)], lambda x: x[:, [6, 3]], {"axis": 1, "start": -2, "stop": 0, "stride": -3}),
    Case("dynamic_shape", [real(3, 4)], lambda x: torch.tensor(x.shape)),
    Case("ones_like", [real(3, 4)], torch.ones_like),
    Case("range", [], lambda: torch.arange(2.5, -1, -0.75), {"start": 2.5, "limit": -1, "delta": -0.75}),
    Case("linspace", [real(), real()], lambda a, b: torch.lerp(a, b, torch.linspace(0, 1, 6)), {"num": 6}),
    Case("one_hot", [integers(6, 2, 4)], lambda x: F.one_hot(x, 6)[..., :5].mT.float(), {"depth": 5, "axis": 1}),
    Case("sequence_mask", [integers(6, 2, 4)], lambda x: torch.ones(6, 5).tril(-1).bool()[x], {"maxlen": 5}),
]

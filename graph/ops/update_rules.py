"""The optimizers' arithmetic, which `sw.optim` and the optimizer ops share. Each rule gives the new weight and state.

A setting is a number or a scalar tensor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph.floats import full_type
from shardwright.graph.ir import Value
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import convert, maximum, sign, sqrt, square, where
from shardwright.graph.ops.shapes import stack
from shardwright.graph.signature import Shape

MUON_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class WeightShard:
    """The part of a weight that is being updated, and the way to the rest. Here it is all of it."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        """Of the whole weight."""
        self.multiplies_in: np.dtype | None = None
        """A narrower type for an update's matmuls."""

    def total(self, sums: Value) -> Value:
        """From sums over this share, those over the whole weight."""
        return sums

    def row_totals(self, x: Value) -> Value:
        """The sums of whole rows, in a shape that broadcasts to the share's."""
        return x.sum(tuple(range(1, x.ndim)), True) if x.ndim > 1 else x

    def whole(self, x: Value) -> Value:
        return x

    def part(self, whole: Value) -> Value:
        return whole


def with_momentum(
    weight: Value, grad: Value, velocity: Value, *, momentum: Any, intake: Any, grad_rate: Any, velocity_rate: Any
) -> list[Value]:
    velocity = momentum * velocity + intake * grad
    return [weight - (grad_rate * grad + velocity_rate * velocity), velocity]


def moments(grad: Value, state: Sequence[Value], first_intake: Any, second_intake: Any) -> tuple[Value, Value]:
    """The running means of the gradient and of its square."""
    mean, power = state
    return mean + first_intake * (grad - mean), power + second_intake * (square(grad) - power)


def adam(
    weight: Value,
    grad: Value,
    state: Sequence[Value],
    *,
    first_intake: Any,
    second_intake: Any,
    rate: Any,
    eps: Any,
    decay: Any = None,
    look_ahead: Any = None,
) -> list[Value]:
    """`decay` multiplies the weight. `look_ahead` is the gradient's further share of the mean, as Nesterov has it."""
    mean, power = moments(grad, state, first_intake, second_intake)
    ahead = mean if look_ahead is None else mean + look_ahead * (grad - mean)
    move = rate * ahead / (sqrt(power) + eps)
    return [(weight if decay is None else weight * decay) - move, mean, power]


def lamb(
    weight: Value,
    grad: Value,
    state: Sequence[Value],
    share: WeightShard,
    *,
    first_intake: Any,
    second_intake: Any,
    first_boost: Any,
    second_boost: Any,
    eps: Any,
    weight_decay: Any,
    rate: Any,
) -> list[Value]:
    """The boosts undo the moments' bias towards zero."""
    mean, power = moments(grad, state, first_intake, second_intake)
    move = first_boost * mean / (sqrt(second_boost * power) + eps) + weight_decay * weight
    norms = sqrt(share.total(stack([square(weight).sum(), square(move).sum()])))
    trust = where((norms[0] > 0) & (norms[1] > 0), norms[0] / norms[1], 1)
    return [weight - (rate * trust) * move, mean, power]


def check_muon(ns_coefficients: Any, ns_steps: Any, adjust_lr_fn: Any) -> None:
    numbers = isinstance(ns_coefficients, Sequence) and all(isinstance(x, int | float) for x in ns_coefficients)
    if not (numbers and len(ns_coefficients) == 3):
        raise ShardwrightError(f"ns_coefficients is {ns_coefficients!r}. Pass three numbers.")
    if ns_steps not in range(100):
        raise ShardwrightError(f"ns_steps is {ns_steps!r}. Use a whole number from 0 to 99.")
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ShardwrightError(f'adjust_lr_fn is {adjust_lr_fn!r}. Use None, "original" or "match_rms_adamw".')


def _orthogonalised(matrix: Value, coefficients: Sequence[float], steps: int, eps: Any) -> Value:
    """Newton-Schulz steps, on the side whose Gram matrix is the smaller. Matmuls take the matrix's own type."""
    (linear, cubic, quintic), is_tall, dtype = coefficients, matrix.shape[0] > matrix.shape[1], matrix.dtype

    def wide(x: Value) -> Value:
        return convert(x, full_type(dtype))

    x = convert(wide(matrix) / maximum(sqrt(square(wide(matrix)).sum()), eps), dtype)
    for _ in range(steps):
        gram = matmul(x.T, x) if is_tall else matmul(x, x.T)
        polynomial = convert(cubic * wide(gram) + quintic * wide(matmul(gram, gram)), dtype)
        x = convert(linear * wide(x) + wide(matmul(x, polynomial) if is_tall else matmul(polynomial, x)), dtype)
    return wide(x)


def muon(
    weight: Value,
    grad: Value,
    velocity: Value,
    share: WeightShard,
    *,
    intake: Any,
    look_ahead: Any,
    eps: Any,
    decay: Any,
    rate: Any,
    ns_coefficients: Sequence[float],
    ns_steps: int,
    adjust_lr_fn: str | None,
) -> list[Value]:
    rows, columns = share.shape
    adjustment = math.sqrt(max(1, rows / max(columns, 1)))
    if adjust_lr_fn == "match_rms_adamw":
        adjustment = 0.2 * math.sqrt(max(rows, columns))
    velocity = velocity + intake * (grad - velocity)
    whole = share.whole(convert(velocity + look_ahead * (grad - velocity), share.multiplies_in or weight.dtype))
    move = share.part(_orthogonalised(whole, [float(x) for x in ns_coefficients], int(ns_steps), eps))
    return [weight * decay - (rate * adjustment) * move, velocity]


def ftrl(
    weight: Value, grad: Value, accum: Value, linear: Value, *, lr: Any, l1: Any, l2: Any, lr_power: Any
) -> tuple[Value, Value]:
    """The new weight and linear term. `accum` is the sum of squares before this gradient."""
    before, after = accum**-lr_power, (accum + square(grad)) ** -lr_power
    linear = linear + grad - (after - before) / lr * weight
    return where(abs(linear) > l1, (sign(linear) * l1 - linear) / (after / lr + 2 * l2), 0), linear


def proximal_adagrad(weight: Value, grad: Value, accum: Value, *, lr: Any, l1: Any, l2: Any) -> Value:
    """The new weight. `accum` is the sum of squares before this gradient."""
    accum = accum + square(grad)
    moved = weight - lr * where(accum == 0, 0, grad / sqrt(accum))
    return sign(moved) * maximum(abs(moved) - lr * l1, 0) / (1 + lr * l2)

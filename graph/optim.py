"""Optimizers, with PyTorch's argument names, defaults and arithmetic.

An optimizer here is a description: the step owns its state. Each step, `scalars` turns a group's
options into the few numbers that `update`, a pointwise graph, reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from shardwright.graph.errors import ShardwrightError, suggest
from shardwright.graph.ir import Value
from shardwright.graph.ops.pointwise import sqrt, square

__all__ = ["SGD", "Adam", "AdamW"]

Options = Mapping[str, Any]
Rate = float | Callable[[int], float]
Groups = Mapping[str, Options] | None


class Optimizer:
    """`groups` maps globs of parameter names to the options that differ there; the first match wins."""

    def __init__(self, defaults: Options, groups: Groups) -> None:
        self.defaults = dict(defaults)
        if groups is not None and not (
            isinstance(groups, Mapping) and all(isinstance(group, Mapping) for group in groups.values())
        ):
            raise ShardwrightError('groups must map globs to options, as in {"*.bias": {"weight_decay": 0}}.')
        self.groups = {glob: dict(group) for glob, group in (groups or {}).items()}
        for group in self.groups.values():
            for name in group.keys() - self.defaults.keys():
                raise ShardwrightError(f"{type(self).__name__} has no option {name!r}. {suggest(name, self.defaults)}")
        for number in range(len(self.groups) + 1):
            self._check(self._options(number, 0))

    def _assign(self, names: Sequence[Sequence[str]]) -> list[int | None]:
        """The group of each weight, given all of its names. None leaves a weight untrained."""
        matches = [[any(fnmatchcase(name, glob) for name in own) for glob in self.groups] for own in names]
        for number, glob in enumerate(self.groups):
            if not any(row[number] for row in matches):
                known = [name for own in names for name in own]
                raise ShardwrightError(f"the optimizer's group {glob!r} matches no parameter. {suggest(glob, known)}")
        return [row.index(True) if any(row) else len(self.groups) for row in matches]

    def _options(self, group: int, step: int) -> Options:
        options = self.defaults | [*self.groups.values(), {}][group]
        return options | {"lr": options["lr"](step)} if callable(options["lr"]) else options

    def _check(self, options: Options) -> None:
        for name, value in options.items():
            if name != "betas" and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise ShardwrightError(
                    f"{type(self).__name__}'s {name} is {value!r}. Pass a number from 0 up"
                    + (", or a function of the step. The parameters are not passed." if name == "lr" else ".")
                )

    def _slots(self, options: Options) -> tuple[str, ...]:
        """The names of the state tensors that each weight has. They start at zero."""
        raise NotImplementedError

    def _scalars(self, options: Options, updates: int) -> dict[str, float]:
        """The numbers for the next update, after so many earlier ones."""
        raise NotImplementedError

    def _update(
        self, weight: Value, grad: Value, state: Sequence[Value], scalars: Mapping[str, Value]
    ) -> Sequence[Value]:
        """The new weight, followed by the new state."""
        raise NotImplementedError


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum and weight decay."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        groups: Groups = None,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__({"lr": lr, **options, "nesterov": nesterov}, groups)

    def _check(self, options: Options) -> None:
        super()._check(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ShardwrightError("nesterov=True needs momentum above 0 and dampening=0. Set them so.")

    def _slots(self, options: Options) -> tuple[str, ...]:
        return ("momentum_buffer",) if options["momentum"] else ()

    def _scalars(self, options: Options, updates: int) -> dict[str, float]:
        lr, momentum = options["lr"], options["momentum"]
        return {
            "weight_decay": options["weight_decay"],
            "momentum": momentum,
            "intake": 1 - options["dampening"] if updates and momentum else 1,
            "grad_rate": lr if options["nesterov"] or not momentum else 0,
            "velocity_rate": lr * momentum if options["nesterov"] or not momentum else lr,
        }

    def _update(
        self, weight: Value, grad: Value, state: Sequence[Value], scalars: Mapping[str, Value]
    ) -> Sequence[Value]:
        grad = grad + scalars["weight_decay"] * weight
        if not state:
            return [weight - scalars["grad_rate"] * grad]
        velocity = scalars["momentum"] * state[0] + scalars["intake"] * grad
        return [weight - (scalars["grad_rate"] * grad + scalars["velocity_rate"] * velocity), velocity]


class Adam(Optimizer):
    """Adam, whose weight decay is added to the gradient."""

    _decoupled = False

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        groups: Groups = None,
    ) -> None:
        super().__init__({"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, groups)

    def _check(self, options: Options) -> None:
        super()._check(options)
        betas = options["betas"]
        if not (isinstance(betas, Sequence) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise ShardwrightError(f"betas is {betas!r}. Pass two numbers from 0 to just under 1.")

    def _slots(self, options: Options) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def _scalars(self, options: Options, updates: int) -> dict[str, float]:
        lr, (first, second), decay = options["lr"], options["betas"], options["weight_decay"]
        correction = math.sqrt(1 - second ** (updates + 1))
        return {
            "decay": 1 - lr * decay if self._decoupled else decay,
            "first_intake": 1 - first,
            "second_intake": 1 - second,
            "rate": lr * correction / (1 - first ** (updates + 1)),
            "eps": options["eps"] * correction,
        }

    def _update(
        self, weight: Value, grad: Value, state: Sequence[Value], scalars: Mapping[str, Value]
    ) -> Sequence[Value]:
        if not self._decoupled:
            grad = grad + scalars["decay"] * weight
        mean = state[0] + scalars["first_intake"] * (grad - state[0])
        power = state[1] + scalars["second_intake"] * (square(grad) - state[1])
        move = scalars["rate"] * mean / (sqrt(power) + scalars["eps"])
        return [(weight * scalars["decay"] if self._decoupled else weight) - move, mean, power]


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    _decoupled = True

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        groups: Groups = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, groups=groups)

"""A `torch.optim` instance as one of our optimizers. Its groups are read at every step, so schedulers work."""

from collections.abc import Sequence
from typing import Any

from shardwright.graph import optim
from shardwright.graph.errors import ShardwrightError
from shardwright.graph.optim.base import Optimizer, Options
from shardwright.graph.signature import Shape

_KINDS = ("SGD", "Adam", "AdamW", "Muon")


def follow(optimizer: Any, module: Any) -> Optimizer:
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim") or kind.__name__ not in _KINDS:
        raise ShardwrightError(
            f"the optimizer {kind.__name__} is not supported. Use PyTorch's {', '.join(_KINDS)}, or one of sw.optim."
        )
    if optimizer.state:
        raise ShardwrightError("the optimizer has already taken steps, and its state would be lost. Pass a new one.")
    for flag in ("amsgrad", "maximize"):
        if any(group.get(flag) for group in optimizer.param_groups):
            raise ShardwrightError(f"the optimizer's {flag}=True is not supported. Leave it out.")
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    group_of = {}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise ShardwrightError(
                    "the optimizer holds a tensor that is not a parameter of the model. Build it from "
                    "model.parameters(), or use sw.optim for a model that is not a torch module."
                )
            group_of[names[id(parameter)]] = number
    base: Any = optim.AdamW if optimizer.defaults.get("decoupled_weight_decay") else getattr(optim, kind.__name__)
    known = base().defaults

    class Following(base):
        def __init__(self) -> None:
            pass

        def _assign(self, names: Sequence[Sequence[str]], shapes: Sequence[Shape]) -> list[int | None]:
            return [group_of.get(own[0]) for own in names]

        def _options(self, group: int, step: int) -> Options:
            optimizer._opt_called = True  # or schedulers warn that the optimizer never steps
            live = optimizer.param_groups[group]
            return {name: _plain(live.get(name, default)) for name, default in known.items()}

    Following.__name__ = kind.__name__
    return Following()


def _plain(option: Any) -> Any:
    """With no tensor in it."""
    if isinstance(option, tuple | list):
        return tuple(map(float, option))
    return option if option is None or isinstance(option, str) else float(option)

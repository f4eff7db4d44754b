"""Trace a `sw.nn` module."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwright.frontends.arrays import Examples
from shardwright.frontends.calling import Caller
from shardwright.graph import nn
from shardwright.graph.errors import ShardwrightError
from shardwright.graph.ir import Placeholder, Value, nodes_of
from shardwright.graph.model import Traced, Weight, named_outputs


def trace_module(module: nn.Module, examples: Examples, loss_fn: Callable[..., Any] | None) -> Traced:
    caller = Caller(module.forward, examples, loss_fn)
    arrays = zip(caller.names, examples.arrays.values(), strict=True)
    inputs = {name: Placeholder(name, array.shape, array.dtype, array) for name, array in arrays}
    result, loss = caller.call(module, list(inputs.values()))
    if loss_fn is not None and not isinstance(loss, Value):
        raise ShardwrightError(f"loss_fn returned {type(loss).__name__}. Return a tensor made with sw.ops.")
    outputs, structure = named_outputs(result, lambda x: isinstance(x, Value))
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in module.named_parameters():
        names.setdefault(parameter, []).append(name)
    for node in nodes_of([*outputs.values(), *([] if loss is None else [loss])]):
        if any(isinstance(value, nn.Parameter) and value not in names for value in node.inputs):
            raise ShardwrightError(
                f"{node} reads a parameter that the model does not hold. Make it an attribute of a module in __init__."
            )
    alive = weakref.ref(module)

    def write_back(name: str, array: np.ndarray) -> None:
        if (target := alive()) is not None:
            dict(target.named_parameters())[name].data = array

    weights = [Weight(parameter, tuple(own), parameter.requires_grad) for parameter, own in names.items()]
    keys = [name for name, _ in module.named_parameters()]
    return Traced(inputs, weights, outputs, structure, loss, {}, keys, module.training, write_back)

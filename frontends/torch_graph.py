"""Walk an exported graph, converting each ATen op by its rule in `aten.py`."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate, map_arg

from shardwright.frontends.arrays import as_array
from shardwright.frontends.aten import RULES, Unsupported, is_constant, numpy_dtype
from shardwright.graph.errors import ShardwrightError
from shardwright.graph.ir import Constant, Origin, Placeholder, Value, originating
from shardwright.graph.ops.shapes import stop_gradient

Refusal = tuple[str, str]
"""An op, and the path of the module that uses it."""


def unsupported_error(refusals: Sequence[Refusal]) -> ShardwrightError:
    paths: dict[str, list[str]] = {}
    for op, path in dict.fromkeys(refusals):
        paths.setdefault(op, []).append(path or "the model itself")
    lines = [
        f"  {op}: in {', '.join(found[:4])}{f' and {len(found) - 4} more' if len(found) > 4 else ''}"
        for op, found in paths.items()
    ]
    return ShardwrightError(
        "the model uses ops that Shardwright does not support:\n" + "\n".join(lines) + "\n"
        "Rewrite them with other ops, or compute them before the step and pass the results as inputs."
    )


def _name(target: Any) -> str:
    return target.overloadpacket.__name__ if getattr(target, "namespace", "") == "aten" else ""


def _path(node: torch.fx.Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path = stack[-1][0] if stack else ""
    return "" if path == "model" else path.removeprefix("model.")


class Importer:
    def __init__(self) -> None:
        self.unsupported: list[Refusal] = []

    @staticmethod
    def knows(target: Any) -> bool:
        return _name(target) in RULES

    def named_as_in(self, earlier: "Importer") -> list[Refusal]:
        """Our refusals under the names that the user's own code would show, from before decomposition."""
        named = []
        for op, path in self.unsupported:
            original = [x for x in earlier.unsupported if x[1] == path and not x[0].endswith("_")]
            named += original if len(original) == 1 else [(op, path)]
        return named

    def run(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        values: dict[torch.fx.Node, Any] = {}
        supplied = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return list(args[0])
            if node.op == "call_function":
                with originating(Origin(_path(node))):
                    values[node] = self._call(node, args, kwargs)
            else:
                values[node] = next(supplied) if node.op == "placeholder" else getattr(module, node.target)
        raise AssertionError("an exported graph ends in an output node")

    def _call(self, node: torch.fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        target, name, expected = node.target, _name(node.target), node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            results = self.run(args[1], args[2:])
            return results if args[0] else [stop_gradient(x) if isinstance(x, Value) else x for x in results]
        if target is torch.ops.higher_order.wrap_with_autocast:
            return self.run(args[4], args[5:])
        if name.startswith(("_assert", "sym_constrain")):
            return None
        try:
            if name not in RULES:
                raise Unsupported
            return _conformed(RULES[name](expected, **_by_name(target, args, kwargs)), expected)
        except Unsupported as refusal:
            if name and _can_fold(target, args, kwargs):
                return _folded(target, args, kwargs)
            shown = f"aten.{name}" if name else str(target)
            self.unsupported.append((f"{shown} {refusal}".strip(), _path(node)))
            return _stand_in(expected)


def _by_name(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments under the schema's names, with `self` and `input` both called x."""
    named = dict(zip((argument.name for argument in target._schema.arguments), args, strict=False)) | kwargs
    return {"x" if name in ("self", "input") else name: value for name, value in named.items()}


def _conformed(result: Any, expected: Any) -> Any:
    """PyTorch has the last word on types."""
    if isinstance(expected, list | tuple):
        return [_conformed(x, e) for x, e in zip(result, expected, strict=False)]
    if not isinstance(result, Value) or not torch.is_tensor(expected):
        return result
    if not all(isinstance(size, int) for size in expected.shape):
        raise Unsupported("on a tensor whose shape depends on values")
    assert result.shape == tuple(expected.shape), f"{result} stands for a tensor of shape {expected.shape}"
    return result.astype(numpy_dtype(expected.dtype))


def _stand_in(expected: Any) -> Any:
    """Something of the right shape, so that the walk can go on and find the other unsupported ops."""
    if isinstance(expected, list | tuple):
        return [_stand_in(item) for item in expected]
    if not torch.is_tensor(expected):
        return 1
    shape = tuple(size if isinstance(size, int) else 1 for size in expected.shape)
    return Placeholder("unsupported", shape, np.float32 if expected.is_complex() else numpy_dtype(expected.dtype))


def _can_fold(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    found: list[Any] = []
    map_aggregate((args, kwargs), found.append)
    pure = not target._schema.is_mutable and torch.Tag.nondeterministic_seeded not in target.tags
    return pure and is_constant([x for x in found if isinstance(x, Value)])


def _folded(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An op without a rule whose inputs are all constants is itself a constant."""

    def real(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.tensor(x.numpy())
        return torch.device("cpu") if isinstance(x, torch.device) else x

    result = target(*map_aggregate(args, real), **map_aggregate(kwargs, real))
    return map_aggregate(result, lambda x: Constant(as_array(x, str(target))) if torch.is_tensor(x) else x)

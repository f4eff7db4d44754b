"""A model as every front end hands it over: its forward graph, weights and named outputs."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from shardwright.graph import philox
from shardwright.graph.errors import ShardwrightError, suggest
from shardwright.graph.ir import Array, Node, Origin, Placeholder, Value, nodes_of, originating
from shardwright.graph.ops.pointwise import where
from shardwright.graph.ops.reductions import reduce_max, reduce_min
from shardwright.graph.ops.shapes import identity
from shardwright.graph.parameter import Parameter

Structure = Literal["single", "tuple", "dict"]


class Weight(NamedTuple):
    """A parameter under all of its names. The first is the one that plans use."""

    value: Parameter
    names: tuple[str, ...]
    trainable: bool

    @property
    def name(self) -> str:
        return self.names[0]


class IndexCheck(NamedTuple):
    """`worst` is an index outside `range(bound)` if the op met one, and else one inside."""

    op: str
    worst: Value
    bound: int


@dataclass(frozen=True, eq=False)
class Traced:
    """What a front end found by following a module's forward pass."""

    inputs: Mapping[str, Placeholder]
    weights: Sequence[Weight]
    outputs: Mapping[str, Value]
    structure: Structure
    loss: Value | None = None
    """The result of the user's `loss_fn`."""
    buffers: Mapping[str, Array] = field(default_factory=dict)
    """The constants that belong in the module's state dict."""
    state_keys: Sequence[str] = ()
    in_training_mode: bool = True
    write_back: Callable[[str, Array], None] = lambda name, array: None
    """Copies a weight into the user's module, without keeping the module alive."""
    again: Callable[[Any], "Traced"] | None = None
    """Follows the model on other `Examples`, which are named as `inputs` are. The result has weights of the same
    names and shapes, whose values are never read. This must not keep the module or its weights' memory alive."""


def named_outputs(result: Any, is_tensor: Callable[[Any], bool]) -> tuple[dict[str, Any], Structure]:
    """Name the tensors that a model returned. Nested ones get dotted names."""
    if is_tensor(result):
        return {"output": result}, "single"
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif hasattr(result, "__dataclass_fields__") and not isinstance(result, Mapping):
        result = vars(result)
    if not isinstance(result, Mapping | tuple | list):
        return {}, "single"
    found: dict[str, Any] = {}
    for key, item in result.items() if isinstance(result, Mapping) else enumerate(result):
        inner, structure = named_outputs(item, is_tensor)
        found |= {str(key) if structure == "single" else f"{key}.{name}": x for name, x in inner.items()}
    return found, "dict" if isinstance(result, Mapping) else "tuple"


class Model:
    """The part of a traced module that a step computes.

    Each result (the loss, an output, a check) is an `identity` of its own, which marks the place
    where the value must be whole on every rank.
    """

    def __init__(
        self, traced: Traced, *, trained: Collection[str] | None, outputs: Sequence[str | int] | None = None
    ) -> None:
        """`trained` names the weights that an optimizer updates, and is None for inference."""
        self.inputs, self.structure, training = traced.inputs, traced.structure, trained is not None
        self.weights = [weight._replace(trainable=weight.name in (trained or ())) for weight in traced.weights]
        available = dict(traced.outputs)
        loss = _find_loss(traced) if training else None
        if traced.loss is not None:
            available["loss"] = traced.loss
        if outputs is not None:
            wanted = [str(name) for name in ([outputs] if isinstance(outputs, str | int) else outputs)]
            self.structure = "dict"
        elif traced.loss is not None and not training:
            wanted, self.structure = ["loss"], "single"
        else:
            wanted = [] if training else list(available)
        for name in wanted:
            if name not in available:
                raise ShardwrightError(f"the model has no output named {name!r}. {suggest(name, available)}")
        if loss is None and not wanted:
            raise ShardwrightError("the model returns no tensor. Return a tensor, or a tuple or dict of them.")
        with originating(Origin()):
            self.loss: Value | None = None if loss is None else identity(loss.reshape(()))
            self.outputs: dict[str, Value] = {name: identity(available[name]) for name in wanted}
            computed = [*([] if self.loss is None else [self.loss]), *self.outputs.values()]
            self.checks = [_index_check(node) for node in nodes_of(computed) if node.op.indices]
        self.results: list[Value] = computed + [check.worst for check in self.checks]
        self.nodes = nodes_of(self.results)

    @cached_property
    def ordinals(self) -> dict[Node, int]:
        """Each random op's number among those of its module."""
        counts: Counter[str] = Counter()
        ordinals = {}
        for node in self.nodes:
            if "seed0" in node.attributes:
                ordinals[node] = counts[node.origin.path]
                counts[node.origin.path] += 1
        return ordinals

    def seeds(self, node: Node, seed: int) -> dict[str, int]:
        """The attributes that replace a random op's default seeds; none for a user's own."""
        if node not in self.ordinals or (node.attributes["seed0"], node.attributes["seed1"]) != (0, 0):
            return {}
        key = philox.make_key(seed, node.origin.path, self.ordinals[node])
        return {"seed0": key[0], "seed1": key[1]}


def _find_loss(traced: Traced) -> Value:
    loss = traced.loss
    if loss is None:
        first = next(iter(traced.outputs.values()), None) if traced.structure != "dict" else None
        loss = traced.outputs.get("loss", first)
    if loss is None or loss.size != 1 or loss.dtype.kind != "f":
        shown = traced.outputs if traced.loss is None else {"loss_fn's result": traced.loss}
        found = ", ".join(f"{name} ({x.dtype}, shape {x.shape})" for name, x in shown.items()) or "no tensor"
        raise ShardwrightError(
            f"training needs a loss that is one floating-point number, but the model gives {found}. "
            "Return the loss, pass loss_fn=, or for a Hugging Face model add labels to the inputs."
        )
    return loss


def _index_check(node: Node) -> IndexCheck:
    assert node.op.indices is not None
    with originating(node.origin):
        indices, bound = node.op.indices(node)
        least = reduce_min(indices)
        worst = where(least < 0, least, reduce_max(indices)) if indices.size else np.zeros((), np.int64)
        return IndexCheck(str(node), identity(worst), bound)

"""Nested tuples, lists and dicts of tensors, as flat mappings from dotted names and back."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardwright.graph.complex import Complex

Tree = Any
"""The nesting alone: each tensor is replaced by its name."""


def _items(thing: Any) -> Any:
    """Named tuples and dataclasses count as dicts."""
    if hasattr(thing, "_asdict"):
        return thing._asdict()
    if hasattr(thing, "__dataclass_fields__") and not isinstance(thing, Mapping):
        return vars(thing)
    return thing


def flatten(thing: Any, is_leaf: Callable[[Any], bool], name: str = "") -> tuple[dict[str, Any], Tree]:
    """What is neither a leaf nor holds one becomes None, or is left out of its dict."""
    if is_leaf(thing):
        return {name: thing}, name
    items = _items(thing)
    if not isinstance(items, Mapping | tuple | list):
        return {}, None
    leaves: dict[str, Any] = {}
    parts = {}
    for key, item in items.items() if isinstance(items, Mapping) else enumerate(items):
        found, parts[key] = flatten(item, is_leaf, f"{name}.{key}" if name else str(key))
        leaves |= found
    if not leaves:
        return {}, None
    if isinstance(thing, Complex):
        return leaves, Complex(*parts.values())
    if isinstance(items, Mapping):
        return leaves, {key: part for key, part in parts.items() if part is not None}
    return leaves, (list if isinstance(items, list) else tuple)(parts.values())


def rebuild(tree: Tree, leaves: Mapping[str, Any], join: Callable[[Any, Any], Any] = Complex) -> Any:
    """`join` makes a complex tensor of its parts."""
    if isinstance(tree, str):
        return leaves[tree]
    if isinstance(tree, Complex):
        return join(leaves[tree.real], leaves[tree.imag])
    if isinstance(tree, dict):
        return {key: rebuild(part, leaves, join) for key, part in tree.items()}
    return None if tree is None else type(tree)(rebuild(part, leaves, join) for part in tree)


def subtrees(tree: Tree, name: str = "") -> Iterator[tuple[str, Tree]]:
    """Every part, under its dotted name."""
    if tree is not None:
        yield (tree if isinstance(tree, str) else name), tree
    if isinstance(tree, dict | tuple | list):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from subtrees(part, f"{name}.{key}" if name else str(key))


def names_in(tree: Tree) -> list[str]:
    return list(flatten(tree, lambda part: isinstance(part, str))[0].values())

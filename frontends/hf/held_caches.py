"""A script's `DynamicCache` while its keys and values are on the ranks.

Its layers stay the same Python objects. Their lengths, cropping and a new order of the rows cost nothing. Any other use
fetches the keys and values, and turns all of the layers back into ordinary ones.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from shardwright.frontends.torch.live.links import for_real

Fetch = Callable[[int], tuple[torch.Tensor, torch.Tensor]]
"""From a layer's number to its keys and values, by row, head and slot."""


class Holding:
    """What the layers of one cache share. It lives for as long as one of them is held."""

    def __init__(self, layers: Sequence[Any], numbers: Sequence[int], rows: int, fetch: Fetch) -> None:
        """`numbers` are those of the layers that keep something."""
        self._layers, self._fetch = {number: weakref.ref(layers[number]) for number in numbers}, fetch
        for layer in (layers[number] for number in numbers):
            length = layer.get_seq_length()
            layer.keys = layer.values = None
            layer.is_initialized, layer.device, layer.cumulative_length = True, torch.device("cpu"), length
            layer._holding, layer._rows = self, tuple(range(rows))
            layer.__class__ = _HELD[type(layer)]

    def state(self, layers: Sequence[Any]) -> tuple[int, tuple[int, ...]] | None:
        """The length, and the stored row that each row now is; or None if the layers do not agree on those."""
        own = [layers[number] if number < len(layers) else None for number in self._layers]
        if any(
            x is not ref() or not isinstance(x, _HeldLayer) for x, ref in zip(own, self._layers.values(), strict=True)
        ):
            return None
        states = {(x.cumulative_length, x._rows) for x in own if x is not None}
        return states.pop() if len(states) == 1 else None

    def advance(self, length: int, rows: int) -> None:
        """The stored rows are in the layers' order again, and have this length."""
        order = tuple(range(rows))
        for layer in filter(None, (ref() for ref in self._layers.values())):
            layer.cumulative_length, layer._rows = length, order

    def give_back(self) -> None:
        """Any rank may do this alone."""
        layers, self._layers = self._layers, {}
        for number, layer in ((number, x) for number, ref in layers.items() if (x := ref()) is not None):
            length, rows = layer.cumulative_length, list(layer._rows)
            is_windowed = layer.is_sliding and not layer.record_past
            start = max(length - layer.sliding_window + 1, 0) if is_windowed else 0
            with for_real():
                keys, values = (x[:, :, start:length][rows] for x in self._fetch(number))
            layer.__class__ = DynamicSlidingWindowLayer if layer.is_sliding else DynamicLayer
            layer.keys, layer.values = keys, values
            del layer._holding, layer._rows
            if not layer.is_sliding:
                del layer.cumulative_length


def _fetched(name: str) -> property:
    def read(layer: Any) -> Any:
        layer._holding.give_back()
        return getattr(layer, name)

    def write(layer: Any, tensor: Any) -> None:
        layer._holding.give_back()
        setattr(layer, name, tensor)

    return property(read, write)


class _HeldLayer(DynamicLayer):
    _holding: Holding
    _rows: tuple[int, ...]
    cumulative_length: int
    keys, values = _fetched("keys"), _fetched("values")

    def _as_ordinary(self) -> Any:
        self._holding.give_back()
        return self

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_ordinary().update(*args, **kwargs)

    def reset(self) -> None:
        self._as_ordinary().reset()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0 or self.cumulative_length >= vars(self).get("sliding_window", float("inf")):
            self._as_ordinary().crop(tokens_to_remove)
        else:
            self.cumulative_length = max(self.cumulative_length + int(tokens_to_remove), 0)

    def batch_select_indices(self, indices: Any) -> None:
        self._rows = tuple(torch.tensor(self._rows)[indices].tolist())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rows = tuple(row for row in self._rows for _ in range(repeats))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary().__reduce_ex__(protocol)


class _HeldWindow(_HeldLayer, DynamicSlidingWindowLayer):
    pass


_NO_CACHE = getattr(cache_utils, "DummyLayer", None)  # older releases of transformers have no such layers
_HELD = {DynamicLayer: _HeldLayer, DynamicSlidingWindowLayer: _HeldWindow}


def holding_of(cache: Any) -> Holding | None:
    return vars(cache.layers[0]).get("_holding") if cache.layers else None


def give_back(cache: Any) -> None:
    """Make all of its layers ordinary."""
    for layer in cache.layers:
        if (holding := vars(layer).get("_holding")) is not None:
            holding.give_back()


def can_hold(cache: Any) -> bool:
    """Whether it is a plain `DynamicCache`."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return {_NO_CACHE, *_HELD, *_HELD.values()}.issuperset(map(type, cache.layers))


def windows_of(cache: Any) -> list[bool | None]:
    """For each layer, whether it has a sliding window; or None if it keeps nothing, as one that shares another's."""
    return [None if type(layer) is _NO_CACHE else layer.is_sliding for layer in cache.layers]

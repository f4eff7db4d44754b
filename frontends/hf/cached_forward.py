"""A decoder's forward pass with a key/value cache of fixed capacity, as a module whose shapes seldom change."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin

from shardwright.common.errors import ShardwrightError
from shardwright.frontends.torch.live.links import for_real, link_to
from shardwright.graph.ir import Array
from shardwright.graph.parameter import Source
from shardwright.graph.place import Box

CACHE_NAMES = ("cache", "past_key_values")
_BY_TOKEN = ("logits", "last_hidden_state", "hidden_states")
"""The outputs that have a row for each token, so that a prompt can be run in pieces."""


class LayerShape(NamedTuple):
    """Of what a layer keeps for one token: the heads and their size, for the keys and for the values."""

    keys: tuple[int, int]
    values: tuple[int, int]


class OtherShapes(ShardwrightError):
    """The model keeps other tensors than were expected. None stands for a layer that keeps nothing."""

    def __init__(self, shapes: Sequence[LayerShape | None]) -> None:
        super().__init__("the shapes of the model's keys and values have changed. Prepare the model again.")
        self.shapes = list(shapes)


def likely_shape(config: Any) -> LayerShape:
    """What most models' layers keep. The first trace corrects it."""

    def number(name: str, default: int) -> int:
        found = vars(config).get(getattr(config, "attribute_map", {}).get(name, name))
        return found if isinstance(found, int) and found > 0 else default

    heads = number("num_attention_heads", 1)
    own = number("num_key_value_heads", heads), number("head_dim", max(number("hidden_size", 1) // heads, 1))
    return LayerShape(own, own)


class _Zeros(Source):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def take(self, indices: Array) -> Array:
        return np.zeros(indices.shape)

    def read(self, sizes: Sequence[int], box: Box, out: Array) -> None:
        out.fill(0)


class _Stores(torch.nn.Module):
    """One layer's. They take no memory but the ranks' shards."""

    def __init__(self, shape: LayerShape | None, slots: int, model: Any) -> None:
        super().__init__()
        self.shape = shape
        for name, (heads, size) in shape._asdict().items() if shape else ():
            with for_real():
                store = torch.nn.Parameter(torch.empty((heads, slots, size), dtype=model.dtype, device="meta"), False)
            if not next(model.parameters()).is_meta:  # if it is, it is only being planned for
                link_to(store).start_from(_Zeros((heads, slots, size)))
            self.register_parameter(name, store)


class _TracedLayer(CacheLayerMixin):
    """To the model it is a static cache. A sliding window is left to the mask."""

    is_compileable = True

    def __init__(self, stores: _Stores, position: torch.Tensor, capacity: int, is_sliding: bool) -> None:
        super().__init__()
        self._stores, self._position, self._capacity = stores, position, capacity
        self.is_sliding, self.is_initialized, self.cumulative_length = is_sliding, True, position
        self.written: list[tuple[torch.Size, torch.Size]] = []

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if keys.ndim != 4 or values.ndim != 4:
            raise ShardwrightError("the model's cache does not hold keys and values by batch, heads and tokens.")
        self.written.append((keys.shape, values.shape))
        self.keys, self.values = self._with("keys", keys), self._with("values", values)
        self.cumulative_length = self._position + keys.shape[2]
        return self.keys, self.values

    @property
    def shape(self) -> LayerShape | None:
        return LayerShape(*((x[1], x[3]) for x in self.written[0])) if self.written else None

    def _with(self, name: str, new: torch.Tensor) -> torch.Tensor:
        if self.shape != self._stores.shape:  # the trace goes on only to find the other layers' shapes
            return new[:, :, :1].expand(-1, -1, self._capacity, -1).contiguous()
        return torch.ops.shardwright.cached(getattr(self._stores, name), new, self._position, self._capacity)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self._capacity


@contextmanager
def _without_checkpointing(model: torch.nn.Module) -> Iterator[None]:
    """A trace has gradients switched on, and a layer that checkpoints them would drop its cache."""
    parts = [x for x in model.modules() if vars(x).get("gradient_checkpointing") is True]
    try:
        for part in parts:
            part.gradient_checkpointing = False
        yield
    finally:
        for part in parts:
            part.gradient_checkpointing = True


class CachedForward(torch.nn.Module):
    """Its inputs have the same names at every call, so one that is not given is empty."""

    def __init__(
        self, model: Any, shapes: Sequence[LayerShape | None], sliding: Sequence[bool | None], slots: int
    ) -> None:
        super().__init__()
        self.decoder, self._sliding = model, tuple(sliding)
        self.stores = torch.nn.ModuleList(_Stores(shape, slots, model) for shape in shapes)
        named = inspect.signature(type(model).forward).parameters
        self._cache_name = next((x for x in CACHE_NAMES if x in named), CACHE_NAMES[0])
        self.keywords: Mapping[str, Any] = {}
        """Further arguments of the model, none of which is a tensor."""
        self.output_form: tuple[Any, ...] = ()
        """The class of the model's output, and then its fields."""

    def forward(
        self,
        input_ids: torch.Tensor,
        inputs_embeds: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        logits_to_keep: torch.Tensor,
        position: torch.Tensor,
    ) -> dict[str, Any]:
        """The mask has a column for each slot of a row's capacity. `position` counts the tokens that are cached."""
        given = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "position_ids": position_ids}
        given = {name: x for name, x in (given | {"logits_to_keep": logits_to_keep}).items() if x.numel()}
        (batch, capacity), tokens = attention_mask.shape, max(input_ids.shape[1], inputs_embeds.shape[1])
        layers = [_TracedLayer(x, position, capacity, bool(y)) for x, y in zip(self.stores, self._sliding, strict=True)]
        pairs = zip(layers, self._sliding, strict=True)  # only newer releases of transformers have layers with no cache
        cache = Cache(layers=[cache_utils.DummyLayer() if y is None else x for x, y in pairs])
        own = {self._cache_name: cache, "use_cache": True, "return_dict": True}
        with _without_checkpointing(self.decoder):
            output = self.decoder(**given, attention_mask=attention_mask, **own, **self.keywords)
        writes = [[(x[0], x[2]) for pair in layer.written for x in pair] for layer in layers]
        if not writes[0] or any(x not in ([], [(batch, tokens)] * 2) for x in writes):
            raise ShardwrightError("the model does not add one key and one value to its cache for each token.")
        if any(layer.shape != stores.shape for layer, stores in zip(layers, self.stores, strict=True)):
            raise OtherShapes([layer.shape for layer in layers])
        for name in (name for name, x in output.items() if name not in _BY_TOKEN and x is not cache):
            raise ShardwrightError(f"the model returns {name}, which a split cache cannot give. Do not ask for it.")
        if self.output_form != (form := (type(output), *output.keys())):
            self.output_form = form
        return {name: x for name, x in output.items() if x is not cache}

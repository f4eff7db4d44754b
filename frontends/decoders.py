"""A decoder-only language model in `sw.nn`, whose hyper-parameters cover the families of the presets."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from shardwright.common.errors import ShardwrightError
from shardwright.graph import nn
from shardwright.graph.ir import Value
from shardwright.graph.ops.activations import sigmoid, swiglu
from shardwright.graph.ops.attention import attention
from shardwright.graph.ops.caching import cached
from shardwright.graph.ops.dropout import dropout
from shardwright.graph.ops.elements import gather_elements
from shardwright.graph.ops.experts import ACTIVATIONS, experts
from shardwright.graph.ops.lookup import embedding
from shardwright.graph.ops.losses import cross_entropy
from shardwright.graph.ops.norms import softmax
from shardwright.graph.ops.pointwise import cos, sin, where
from shardwright.graph.ops.reductions import reduce_min
from shardwright.graph.ops.rotary import rotary
from shardwright.graph.ops.shapes import broadcast_to, concat, iota, pad, split, unstack
from shardwright.graph.ops.sorting import top_k

IGNORED = -100
"""The label of a token that does not count in the loss."""

_INIT = nn.normal(0.02)

Tables = tuple[Value, Value] | None
"""The cosines and sines of rotary positions."""


class Latent(NamedTuple):
    """DeepSeek's attention, whose queries and keys pass through narrow layers. Only a part of each head is rotated."""

    query_rank: int
    key_value_rank: int
    rotary_size: int
    value_size: int


class GroupedRouting(NamedTuple):
    """DeepSeek-V3's router. Scores are sigmoids, and a token's experts come from its best few groups."""

    groups: int
    groups_per_token: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class DecoderShape:
    """The defaults are Llama's."""

    vocabulary: int
    length: int
    """Of the sequences that it is trained on, and of the table of positions if those are learned."""
    layers: int
    width: int
    hidden: int
    """The inner width of the feed-forward layer, or of one expert."""
    heads: int
    key_value_heads: int | None = None
    head_size: int | None = None
    latent: Latent | None = None
    head_norms: bool = False
    """Whether each head's queries and keys are normalised."""
    window: int | None = None
    """How many tokens, its own included, each one attends to."""
    rotary_base: float | None = 10000.0
    """None for learned positions."""
    norm: Literal["rms", "layer"] = "rms"
    eps: float = 1e-5
    activation: str = "silu"
    gated: bool = True
    fused_qkv: bool = False
    attention_bias: bool = False
    feed_forward_bias: bool = False
    tied_head: bool = False
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    experts: int = 0
    experts_per_token: int = 2
    routing: GroupedRouting | None = None
    shared_hidden: int = 0
    """The inner width of an expert that every token goes through."""
    dense_layers: int = 0
    dense_hidden: int = 0
    """So many of the first layers have no experts, and this inner width."""

    def __post_init__(self) -> None:
        rules = {
            "the heads must divide the width": self.head_size or self.width % self.heads == 0,
            "key_value_heads must divide the heads": self.heads % self.groups == 0,
            "fused_qkv needs a key and a value for each head": not self.fused_qkv or self.groups == self.heads,
            "rotary positions need heads of even size": self.rotary_base is None or self.per_head % 2 == 0,
            f"the activation must be one of {', '.join(ACTIVATIONS)}": self.activation in ACTIVATIONS,
            "experts_per_token cannot be above experts": not self.experts or self.experts_per_token <= self.experts,
            "latent attention needs rotary positions": not self.latent or self.rotary_base is not None,
            "the routing's groups must divide the experts": not self.routing or self.experts % self.routing.groups == 0,
            "experts have no biases": not (self.experts and self.feed_forward_bias),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ShardwrightError(f"no decoder has this shape: {broken[0]}. Change the hyper-parameters.")

    @property
    def groups(self) -> int:
        """Of heads that share a key and a value."""
        return self.key_value_heads or self.heads

    @property
    def per_head(self) -> int:
        return self.head_size or self.width // self.heads


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.weight = nn.Parameter((outputs, inputs), _INIT)
    layer.bias = nn.Parameter(outputs, nn.constant(0)) if bias else None
    return layer


def _norm(shape: DecoderShape) -> nn.Module:
    return (nn.RMSNorm if shape.norm == "rms" else nn.LayerNorm)(shape.width, shape.eps)


class Attention(nn.Module):
    def __init__(self, shape: DecoderShape) -> None:
        self.shape = shape
        width, inner, bias = shape.width, shape.heads * shape.per_head, shape.attention_bias
        if latent := shape.latent:
            self.q_down, self.q_norm = _linear(width, latent.query_rank, bias), nn.RMSNorm(latent.query_rank, shape.eps)
            self.q_up = _linear(latent.query_rank, inner, False)
            self.kv_down = _linear(width, latent.key_value_rank + latent.rotary_size, bias)
            self.kv_norm = nn.RMSNorm(latent.key_value_rank, shape.eps)
            each = shape.per_head - latent.rotary_size + latent.value_size
            self.kv_up, inner = (
                _linear(latent.key_value_rank, shape.heads * each, False),
                shape.heads * latent.value_size,
            )
        elif shape.fused_qkv:
            self.qkv = _linear(width, 3 * inner, bias)
        else:
            self.q = _linear(width, inner, bias)
            self.k, self.v = (_linear(width, shape.groups * shape.per_head, bias) for _ in range(2))
        self.out = _linear(inner, width, bias)
        if shape.head_norms:
            self.q_norm, self.k_norm = (nn.RMSNorm(shape.per_head, shape.eps) for _ in range(2))
        self.cache: list[nn.Parameter] = []

    def _latent_heads(self, x: Value, latent: Latent, tables: tuple[Value, Value]) -> list[Value]:
        (rows, length, _), plain = x.shape, self.shape.per_head - latent.rotary_size
        compressed, placed = split(self.kv_down(x), (latent.key_value_rank, latent.rotary_size), -1)
        wide = self.q_up(self.q_norm(self.q_down(x))), self.kv_up(self.kv_norm(compressed))
        q, kv = (part.reshape(rows, length, self.shape.heads, -1).transpose(1, 2) for part in wide)
        (q, turned), (k, v) = split(q, (plain, latent.rotary_size), -1), split(kv, (plain, latent.value_size), -1)
        placed = broadcast_to(rotary(placed[:, None], *tables), turned.shape)
        return [concat([q, rotary(turned, *tables)], -1), concat([k, placed], -1), v]

    def _heads(self, x: Value, tables: Tables) -> list[Value]:
        shape, (rows, length, _) = self.shape, x.shape
        if shape.latent and tables:
            return self._latent_heads(x, shape.latent, tables)
        if shape.fused_qkv:
            parts = unstack(self.qkv(x).reshape(rows, length, 3, -1), 2)
        else:
            parts = (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.reshape(rows, length, -1, shape.per_head).transpose(1, 2) for part in parts)
        if shape.head_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        return [q, k, v] if tables is None else [rotary(q, *tables), rotary(k, *tables), v]

    def forward(self, x: Value, tables: Tables, visible: Value | None = None, position: Value | None = None) -> Value:
        shape, (rows, length, _), (q, k, v) = self.shape, x.shape, self._heads(x, tables)
        if position is not None:
            k, v = (cached(x, new, position, x.shape[1] // rows) for x, new in zip(self.cache, (k, v), strict=True))
        if shape.groups < shape.heads:
            q = q.reshape(rows, shape.groups, -1, length, shape.per_head)
            k, v = (broadcast_to(part[:, :, None], (*q.shape[:3], *part.shape[2:])) for part in (k, v))
        near = iota((length, 1)) - shape.window < iota(length) if shape.window and shape.window < length else None
        if visible is not None:
            visible = visible[:, None] if shape.groups < shape.heads else visible
            near = visible if near is None else near & visible
        keep_prob = 1.0 - shape.attention_dropout * self.training
        mixed = attention(q, k, v, near, causal=position is None, keep_prob=keep_prob)
        return self.out(mixed.reshape(rows, shape.heads, length, -1).transpose(1, 2).reshape(rows, length, -1))


class FeedForward(nn.Module):
    def __init__(self, shape: DecoderShape, hidden: int) -> None:
        self.activation = shape.activation
        self.gate = _linear(shape.width, hidden, shape.feed_forward_bias) if shape.gated else None
        self.up = _linear(shape.width, hidden, shape.feed_forward_bias)
        self.down = _linear(hidden, shape.width, shape.feed_forward_bias)

    def forward(self, x: Value) -> Value:
        activate = ACTIVATIONS[self.activation]
        if self.gate is None:
            return self.down(activate(self.up(x)))
        gate, up = self.gate(x), self.up(x)
        return self.down(swiglu(gate, up) if self.activation == "silu" else activate(gate) * up)


class Experts(nn.Module):
    """Each token goes to the experts with the highest scores, weighted by the softmax of those scores."""

    def __init__(self, shape: DecoderShape) -> None:
        self.activation, self.chosen, self.routing = shape.activation, shape.experts_per_token, shape.routing
        self.router = _linear(shape.width, shape.experts, bias=False)
        self.up = nn.Parameter((shape.experts, 1 + shape.gated, shape.hidden, shape.width), _INIT)
        self.down = nn.Parameter((shape.experts, shape.width, shape.hidden), _INIT)
        self.shared = FeedForward(shape, shape.shared_hidden) if shape.shared_hidden else None

    def _routed(self, logits: Value) -> tuple[Value, Value]:
        if self.routing is None:
            scores, indices = top_k(logits, self.chosen)
            return indices, softmax(scores)
        scores = sigmoid(logits)
        by_group = scores.detach().reshape(*scores.shape[:-1], self.routing.groups, -1)
        merits = top_k(by_group, 2)[0].sum(-1)
        is_open = merits >= reduce_min(top_k(merits, self.routing.groups_per_token)[0], -1, True)
        indices = top_k(where(is_open[..., None], by_group, 0).reshape(scores.shape), self.chosen)[1]
        weights = gather_elements(scores, indices, -1)
        return indices, weights / weights.sum(-1, True) * self.routing.scale

    def forward(self, x: Value) -> Value:
        routed = experts(x, *self._routed(self.router(x)), self.up, self.down, self.activation)
        return routed if self.shared is None else routed + self.shared(x)


class DecoderBlock(nn.Module):
    def __init__(self, shape: DecoderShape, is_dense: bool = False) -> None:
        self.norm1, self.attention, self.norm2 = _norm(shape), Attention(shape), _norm(shape)
        hidden = shape.dense_hidden if is_dense else shape.hidden
        self.feed_forward = Experts(shape) if shape.experts and not is_dense else FeedForward(shape, hidden)
        self.dropout = nn.Dropout(shape.residual_dropout)

    def forward(self, x: Value, tables: Tables, visible: Value | None = None, position: Value | None = None) -> Value:
        x = x + self.dropout(self.attention(self.norm1(x), tables, visible, position))
        return x + self.dropout(self.feed_forward(self.norm2(x)))


class Decoder(nn.Module):
    """Its parameters take no memory until a job starts."""

    def __init__(self, shape: DecoderShape) -> None:
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocabulary, shape.width, init=_INIT)
        self.places = nn.Parameter((shape.length, shape.width), _INIT) if shape.rotary_base is None else None
        self.blocks = nn.ModuleList(DecoderBlock(shape, number < shape.dense_layers) for number in range(shape.layers))
        self.norm = _norm(shape)
        self.head = _linear(shape.width, shape.vocabulary, bias=False)
        if shape.tied_head:
            self.head.weight = self.tokens.weight

    def forward(self, input_ids: Value, labels: Value | None = None, position_ids: Value | None = None) -> Value:
        """The mean loss of predicting each label from the tokens before it; with no labels, the logits.

        `position_ids` count each document's tokens from 0, in rows that hold several.
        """
        if input_ids.ndim != 2:
            raise ShardwrightError(f"input_ids has shape {input_ids.shape}. Pass (rows, tokens).")
        length = input_ids.shape[1]
        x = self.tokens(input_ids)
        if self.places is not None:
            if length > self.shape.length:
                raise ShardwrightError(
                    f"the rows have {length} tokens, but the model has {self.shape.length} positions. Shorten them."
                )
            x = x + learned_positions(self.places, length, position_ids)
        x = dropout(x, self.shape.embedding_dropout * self.training)
        tables, visible = _rotary_tables(self.shape, length, position_ids), own_document(position_ids)
        for block in self.blocks:
            x = block(x, tables, visible)
        logits = self.head(self.norm(x))
        if labels is None:
            return logits
        # Shifting the labels, not the logits, leaves the sequence one dimension that can be cut throughout.
        return cross_entropy(logits, pad(labels[:, 1:], 1, 0, 1, IGNORED), IGNORED)


class NextToken(nn.Module):
    """A decoder that takes one token of each row, and keeps the keys and values of up to `length` of them."""

    def __init__(self, decoder: Decoder, rows: int, length: int) -> None:
        self.decoder, self.length, shape = decoder, length, decoder.shape
        sizes = shape.per_head, shape.latent.value_size if shape.latent else shape.per_head
        stores = [(shape.groups, rows * length, size) for size in sizes]
        for layer in [x for _, x in decoder.named_modules() if isinstance(x, Attention)]:
            layer.cache = [nn.Parameter(store, nn.constant(0), requires_grad=False) for store in stores]

    def forward(self, input_ids: Value, position: Value) -> Value:
        decoder, places, slots = self.decoder, position.reshape(1, 1), iota((1, 1, 1, self.length), position.dtype)
        x = decoder.tokens(input_ids)
        x = x if decoder.places is None else x + learned_positions(decoder.places, 1, places)
        visible = (slots <= position) & (slots > position - (decoder.shape.window or self.length))
        for block in decoder.blocks:
            x = block(x, _rotary_tables(decoder.shape, 1, places), visible, position)
        logits: Value = decoder.head(decoder.norm(x))
        return logits


def own_document(position_ids: Value | None) -> Value | None:
    """A mask of (rows, 1, queries, keys) that hides earlier documents. Causal attention hides the later ones."""
    if position_ids is None:
        return None
    places = iota(position_ids.shape[1], position_ids.dtype)
    return (places - position_ids)[:, None, :, None] <= places


def learned_positions(table: Value, length: int, position_ids: Value | None) -> Value:
    return table[:length] if position_ids is None else embedding(table, position_ids)


def _rotary_tables(shape: DecoderShape, length: int, position_ids: Value | None) -> Tables:
    if shape.rotary_base is None:
        return None
    size = shape.latent.rotary_size if shape.latent else shape.per_head
    frequencies = shape.rotary_base ** -(np.arange(0, size, 2) / size)
    places = (
        iota((length, 1), np.float32) if position_ids is None else position_ids[:, None, :, None].astype(np.float32)
    )
    angles = places * np.tile(frequencies, 2).astype(np.float32)
    return cos(angles), sin(angles)

"""What keeps the import of large PyTorch models cheap, and their graphs small: masks, repeated calls, composites."""

import math
import tracemalloc
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from support.torch_models import check_gradients
from torch import nn
from torch.nn import functional as F

import shardwright as sw
from shardwright.api.request import Request, analyse
from shardwright.frontends.torch.aten.constants import Constants
from shardwright.frontends.torch.aten.masks import simplified
from shardwright.frontends.torch.live import recording as torch_recording
from shardwright.graph.evaluate import expand
from shardwright.graph.ir import Constant
from shardwright.graph.ops.shapes import broadcast_to, iota


def _graph(module, inputs):
    return analyse(module, inputs, Request(optimizer=sw.optim.SGD(0.1)), with_weights=False).graph


def _language_model(family, **changes):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | changes))


@pytest.mark.parametrize(
    ("family", "composites"),
    [("mixtral", {"rms_norm": 5, "rotary": 4}), ("llama", {"swiglu": 2, "mul": 0}), ("gpt2", {"gelu": 2, "mul": 0})],
)
def test_a_huge_batch_costs_nothing_and_layers_are_composites(family, composites):
    with torch.device("meta"):
        model = _language_model(family)
    ids = np.broadcast_to(np.int64(0), (2**16, 4096))  # its masks have 2^40 elements
    graph = _graph(model, {"input_ids": ids, "labels": ids})
    counts = Counter(shardable.node.op.name for shardable in graph.ops)
    assert {name: counts[name] for name in composites} == composites
    mixers = [shardable.node for shardable in graph.ops if shardable.node.op.name == "attention"]
    assert [(node.attributes["causal"], 3 in node.slots) for node in mixers] == [(True, False)] * 2
    assert graph.timing((2,)).batch is not None


@pytest.mark.slow
def test_a_sliding_window_keeps_pytorchs_answer():
    ids = torch.randint(32, (2, 9))
    check_gradients(_language_model("mistral", sliding_window=4), {"input_ids": ids, "labels": ids}, device="cpu")


_ROWS, _KEYS = iota((1500, 1)), iota(1500)
_ODD_ONE = (iota((3, 1, 1)) == 2) & (_ROWS == 0) & (_KEYS == 7)


@pytest.mark.parametrize(
    ("mask", "keeps_mask", "causal"),
    [
        (_KEYS <= _ROWS, False, True),
        (_KEYS >= 0, False, False),
        (sw.ops.where(_KEYS <= _ROWS, 0.0, -math.inf).reshape(1, 1, 1500, 1500), False, True),
        ((_KEYS <= _ROWS) & (_KEYS > _ROWS - 40), True, True),
        (Constant(np.tri(1500, dtype=bool)), False, True),
        (_KEYS < _ROWS, True, False),
        (_KEYS < 1000, True, False),
        (_KEYS < 0, True, False),
        (sw.ops.where(_KEYS <= _ROWS, 0.0, -9.0), True, False),
        ((_KEYS <= _ROWS) | _ODD_ONE, True, False),
    ],
)
def test_masks_are_simplified_to_the_same_effect(mask, keeps_mask, causal):
    rest, found = simplified(mask, False, 1500, 1500)
    assert (rest is not None, found) == (keeps_mask, causal)
    if rest is not mask:
        seen = (True if rest is None else rest.numpy()) & (np.tri(1500, dtype=bool) | (not causal))
        assert (seen == (mask.numpy() if mask.dtype == bool else mask.numpy() == 0)).all()


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("shift", [0, 2, -1])
def test_constants_that_repeat_have_their_plain_values(rows, shift):
    table = sw.ops.cumsum(broadcast_to(iota((rows, 5)) % 3, (3, 5)), 1).reshape(15, 1)
    (value,) = expand([sw.ops.embedding(table, iota((3, 1)) * 5 + (iota(4) + shift))])
    np.testing.assert_array_equal(Constants().of(value), value.numpy(), strict=True)


def test_a_mask_is_never_whole_in_memory():
    mask = broadcast_to(iota(8192) <= iota((8192, 1)), (2048, 1, 8192, 8192))
    tracemalloc.start()
    assert simplified(mask, False, 8192, 8192) == (None, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


class _Layer(nn.Module):
    def __init__(self, number, notes):
        super().__init__()
        self.number, self.notes, self.inner = number, notes, nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.inner(x.to(torch.float32))
        y[:, : 1 + self.number // 3].mul_(2 if self.number % 2 else 2.0)
        first, second = y.clone().chunk(2, 1)
        with torch.set_grad_enabled(self.number != 2):
            z = torch.cat([second, first if self.number != 4 else second], 1).tanh()
        total = torch.zeros_like(z)
        total += z
        self.notes.append(total.square().mean())
        return x + total / (self.number + 1)


class _Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.notes = []
        self.layers = nn.Sequential(*(_Layer(number, self.notes) for number in range(6)))

    def forward(self, x):
        loss = self.layers(x).square().mean() + sum(self.notes)
        self.notes.clear()
        return loss


def test_repeated_calls_give_the_graph_that_export_alone_gives(monkeypatch):
    def graph():
        nodes, numbers = _graph(_Stack(), (np.ones((3, 4), np.float32),)).model.nodes, {}
        named = [[getattr(x, "name", None) or numbers.setdefault(x, len(numbers)) for x in n.inputs] for n in nodes]
        constants = [x.data.tolist() for x in numbers if isinstance(x, Constant)]
        return [(node.op, node.origin, node.attributes) for node in nodes], named, constants

    exports, repeats, export, repeat = [], [], torch.export.export, torch_recording.Repeating._repeat
    monkeypatch.setattr(torch.export, "export", lambda *x, **named: exports.append(0) or export(*x, **named))
    monkeypatch.setattr(torch_recording.Repeating, "_repeat", lambda *x: repeats.append(0) or repeat(*x))
    fast = graph()
    assert len(exports) == 1
    assert len(repeats) > 40
    monkeypatch.setattr(torch_recording, "Repeating", nullcontext)
    assert fast == graph()


def _rotated(x, w, halves):
    first, second = halves(x)
    return x * w.cos() + torch.cat([-second, first], -1) * w.sin()


def _shared_scale(x, w):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    return x * scale * w + scale


_CHAINS = {
    "norm": ("rms_norm", lambda x, w: (1 + w) * (x / (x * x).mean(-1, keepdim=True).add(1e-3).sqrt())),
    "fast gelu": ("gelu", lambda x, w: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))),
    "exact gelu": ("gelu", lambda x, w: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    "gate": ("swiglu", lambda x, w: x * x.sigmoid() * (x + w)),
    "chunks": ("rotary", lambda x, w: _rotated(x, w, lambda x: x.chunk(2, -1))),
    "other axis": (None, lambda x, w: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-3)),
    "other halves": (None, lambda x, w: _rotated(x, w, lambda x: (x[:, 2:], x[:, :2]))),
    "other constant": (None, lambda x, w: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))),
    "scale read twice": (None, _shared_scale),
    "gate read twice": (None, lambda x, w: (gate := F.silu(x)) * (x + w) + gate),
}


class _Chains(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: _Chain(function) for name, (_, function) in _CHAINS.items()})

    def forward(self, x):
        return sum(part(x).sin().mean() for part in self.parts.values())


class _Chain(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(x + self.w, self.w)


def test_chains_become_composites_only_where_that_changes_nothing():
    model, batch = _Chains(), (torch.randn(4, 4),)
    composites = [
        shardable for shardable in _graph(model, batch).ops if shardable.node.op.name in dict(_CHAINS.values())
    ]
    assert [shardable.name for shardable in composites] == [
        f"parts.{name}:{op}" for name, (op, _) in _CHAINS.items() if op
    ]
    check_gradients(model, batch, device="numpy")

"""Run a module's forward pass under `torch.export`. PyTorch describes the model and never runs a step."""

import gc
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module

_MOST_RESULTS = 4096

Forward = Callable[[torch.nn.Module, Any, Sequence[torch.Tensor]], Sequence[torch.Tensor]]
"""From the module and the loss function, as export shows them, and the inputs to a flat list of results."""


class AtenGraph(NamedTuple):
    module: torch.fx.GraphModule
    arguments: Sequence[tuple[str, torch.Tensor] | None]
    """For each of its placeholders, a tensor of the model with its name, or None for the next input."""


class _Wrapper(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, loss_fn: Any, run: Forward) -> None:
        super().__init__()
        self.model, self.loss_fn, self.run = model, loss_fn, run

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.run(self.model, self.loss_fn, inputs))


@contextmanager
def quietly() -> Iterator[None]:
    """When it fails, export prints the graph so far, on every rank."""
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def hurrying() -> Iterator[None]:
    """Export would print its graph as Python several times, and the collector walk its nodes again and again."""
    collects = gc.isenabled()
    gc.disable()
    try:
        with _use_lazy_graph_module(True):
            yield
    finally:
        if collects:
            gc.enable()


@contextmanager
def true_lstm_shapes() -> Iterator[None]:
    """Traced by torch 2.11, an LSTM's last states get one dimension too many."""
    from torch._decomp import decompositions

    def layer(x: Any, states: Sequence[torch.Tensor], *rest: Any, **options: Any) -> Any:
        out, last = plain(x, states, *rest, **options)
        return out, tuple(y if y.ndim == like.ndim else y[0] for y, like in zip(last, states, strict=True))

    plain, decompositions.one_layer_lstm = decompositions.one_layer_lstm, layer
    try:
        yield
    finally:
        decompositions.one_layer_lstm = plain


def export(module: torch.nn.Module, loss_fn: Any, run: Forward, inputs: Sequence[torch.Tensor]) -> AtenGraph:
    with quietly(), hurrying(), true_lstm_shapes():
        program = torch.export.export(_Wrapper(module, loss_fn, run), tuple(inputs), strict=False)
    if len(FakeTensorMode.cache) > _MOST_RESULTS:  # PyTorch would keep a result for each op and shape for ever
        FakeTensorMode.cache_clear()
    signature, tensors = program.graph_signature, dict(program.named_buffers()) | program.state_dict | program.constants
    assert all(x.kind.name == "USER_OUTPUT" for x in signature.output_specs), "writes stay in the graph as they are"
    names = [None if x.kind.name == "USER_INPUT" else x.target for x in signature.input_specs]
    return AtenGraph(program.graph_module, [None if name is None else (name, tensors[name]) for name in names])


@contextmanager
def as_if_exporting() -> Iterator[None]:
    """Models take other paths when they are traced, and ask PyTorch whether they are."""
    flags = torch.compiler
    before = flags._is_compiling_flag, flags._is_exporting_flag
    flags._is_compiling_flag = flags._is_exporting_flag = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        flags._is_compiling_flag, flags._is_exporting_flag = before

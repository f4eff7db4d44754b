"""Trace a module with the modes that export uses, but without the checks and rewrites that export puts around them.

Those take longer than the model's own calls. This serves for a batch of a new shape, and only for ordinary models: it
raises an error at anything else, and the model is then exported.
"""

import operator
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _make_graph_module
from torch.fx.experimental import proxy_tensor

from shardwright.frontends.torch.export import AtenGraph, Forward, as_if_exporting, hurrying, quietly, true_lstm_shapes

_CALLING = torch.nn.Module._call_impl.__code__
_REGIONS = (torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast)


def running_module(paths: Mapping[int, str]) -> str | None:
    """The path of the innermost module that is running, among those whose ids are given."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if frame.f_code is _CALLING and id(module := frame.f_locals["self"]) in paths:
            return paths[id(module)]
    return None


class _Tracer(proxy_tensor.PythonKeyTracer):
    def __init__(self, paths: Mapping[int, str]) -> None:
        self._paths: Mapping[int, str] = {}
        super().__init__()
        self.root, self.graph, self._paths = torch.nn.Module(), torch.fx.Graph(), paths
        self.tensor_attrs: dict[Any, str] = {}

    @property
    def module_stack(self) -> Any:
        """Only the innermost module is ever read."""
        path = running_module(self._paths)
        return OrderedDict() if path is None else OrderedDict({path: (path, torch.nn.Module)})

    @module_stack.setter
    def module_stack(self, _: Any) -> None:
        pass

    def placeholder_for(self, tensor: torch.Tensor, mode: FakeTensorMode) -> FakeTensor:
        """A tensor of the same kind without values, which is the graph's next input."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.storage_offset() or tensor.is_conj():
            raise NotImplementedError
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        fake, node = (
            FakeTensor(mode, like.requires_grad_(tensor.requires_grad), tensor.device),
            self.graph.placeholder("x"),
        )
        node.meta["val"] = FakeTensor(mode, like.detach(), tensor.device)  # the model may reshape the other in place
        proxy_tensor.set_proxy_slot(fake, self, proxy_tensor._ProxyTensor(torch.fx.Proxy(node, self), None))
        return fake


def trace_directly(module: torch.nn.Module, loss_fn: Any, run: Forward, inputs: Sequence[torch.Tensor]) -> AtenGraph:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    tops = [(name, x) for name, x in (("model", module), ("loss_fn", loss_fn)) if isinstance(x, torch.nn.Module)]
    parts = [pair for name, top in tops for pair in top.named_modules(prefix=name, remove_duplicate=False)]
    paths = {id(part): path for path, part in parts}
    if len(paths) < len(parts):
        raise NotImplementedError("export names a shared module after the way in which each call reaches it")
    holders = [(path, holder) for path, part in parts for holder in (part._parameters, part._buffers)]
    held = [(f"{path}.{key}", holder, key, x) for path, holder in holders for key, x in holder.items() if x is not None]
    own = {id(x): (name, x) for name, _, _, x in reversed(held)}
    with quietly(), hurrying():
        tracer, shapes = _Tracer(paths), ShapeEnv()
        mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True, export=True)
        mode.cache_enabled = False  # it would keep each shape for ever, and repeated calls never reach it
        fakes = {key: tracer.placeholder_for(x, mode) for key, (_, x) in own.items()}
        given = [tracer.placeholder_for(x, mode) for x in inputs]
        try:
            for _, holder, key, x in held:
                holder[key] = fakes[id(x)]
            with _recording(tracer, mode):
                results = run(module, loss_fn, given)
        finally:
            for _, holder, key, x in held:
                holder[key] = x
        if shapes.var_to_range:
            raise NotImplementedError("a size or a number depends on values")
        tracer.graph.output(tuple(proxy_tensor.get_proxy_slot(x, tracer).proxy.node for x in results))
        constants = _lifted_constants(tracer)
        return AtenGraph(_with_regions(tracer.graph), [*constants, *own.values(), *[None] * len(inputs)])


@contextmanager
def _recording(tracer: _Tracer, fake_mode: FakeTensorMode) -> Iterator[None]:
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
    from torch.export._trace import _ignore_backend_decomps

    with ExitStack() as stack:
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        for context in (
            *(as_if_exporting(), _ignore_backend_decomps(), fake_mode, _NonStrictTorchFunctionHandler()),
            *(enable_python_dispatcher(), proxy_tensor.PreDispatchTorchFunctionMode(tracer)),
            proxy_tensor.ProxyTorchDispatchMode(tracer, "real", pre_dispatch=True),
            *(proxy_tensor.disable_autocast_cache(), true_lstm_shapes()),
        ):
            stack.enter_context(context)
        yield


def _lifted_constants(tracer: _Tracer) -> list[tuple[str, torch.Tensor]]:
    """Each tensor with values that the graph holds becomes its first placeholder, as in export's graphs."""
    graph, lifted = tracer.graph, list[tuple[str, torch.Tensor]]()
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(tracer.root, node.target)
        if type(tensor) is not torch.Tensor:
            raise NotImplementedError("the graph holds a branch, or a tensor from another trace")
        with graph.inserting_before(None):
            placeholder = graph.placeholder("constant")
        placeholder.meta = node.meta
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)
        lifted.insert(0, (node.target, tensor))
    return lifted


def _with_regions(graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Where gradients or autocast are switched, export's own passes make nested graphs."""
    from torch._export.passes.replace_autocast_with_hop_pass import replace_autocast_with_hop_pass
    from torch._export.passes.replace_set_grad_with_hop_pass import replace_set_grad_with_hop_pass

    targets = {node.target for node in graph.nodes if node.op == "call_function"}
    if any(not isinstance(x, torch._ops.OpOverload) for x in targets - {operator.getitem, *_REGIONS}):
        raise NotImplementedError("the graph has more than plain ops")
    module = _make_graph_module(torch.nn.Module(), graph)
    if _REGIONS[0] in targets:
        module, _ = replace_set_grad_with_hop_pass(module, None)
    if _REGIONS[1] in targets:
        module, _ = replace_autocast_with_hop_pass(module, None)
    return module

"""Import a PyTorch module through `torch.export`. PyTorch describes the model and never runs a step."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardwright.frontends.arrays import Examples, as_array
from shardwright.frontends.aten import numpy_dtype
from shardwright.frontends.calling import Caller
from shardwright.frontends.torch_graph import Importer, unsupported_error
from shardwright.frontends.torch_skeleton import Skeleton
from shardwright.graph.errors import ShardwrightError
from shardwright.graph.ir import Constant, Placeholder, Value
from shardwright.graph.model import Structure, Traced, Weight, named_outputs
from shardwright.graph.parameter import Parameter


class _Wrapper(torch.nn.Module):
    """Gives export a flat list of tensors at either end, and notes what the outputs are called."""

    def __init__(self, model: torch.nn.Module, caller: Caller, notes: Callable[[list[str], Structure], None]) -> None:
        super().__init__()
        self.model, self.caller, self.notes = model, caller, notes
        if isinstance(caller.loss_fn, torch.nn.Module):
            self.loss_fn = caller.loss_fn  # so that export finds its buffers

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        caches = hasattr(getattr(self.model, "config", None), "use_cache")
        accepts = any(
            p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in self.caller.signature.parameters.values()
        )
        result, loss = self.caller.call(self.model, inputs, **({"use_cache": False} if caches and accepts else {}))
        if self.caller.loss_fn is not None and not torch.is_tensor(loss):
            raise ShardwrightError(f"loss_fn returned {type(loss).__name__}. Return a torch tensor.")
        outputs, structure = named_outputs(result, torch.is_tensor)
        self.notes(list(outputs), structure)
        return (*outputs.values(), *([] if loss is None else [loss]))


def trace_torch(module: torch.nn.Module, examples: Examples, loss_fn: Callable[..., Any] | None) -> Traced:
    skeleton = Skeleton(module, loss_fn)
    by_name = examples.by_name

    def again(others: Examples) -> Traced:
        copied, copied_loss_fn = skeleton.rebuilt()
        return replace(_trace(copied, others._replace(by_name=by_name), copied_loss_fn), again=again)

    return replace(_trace(module, examples, loss_fn), again=again)


def _trace(module: torch.nn.Module, examples: Examples, loss_fn: Callable[..., Any] | None) -> Traced:
    caller = Caller(module.forward, examples, loss_fn)
    noted: list[Any] = []
    wrapper = _Wrapper(module, caller, lambda *found: noted.extend(found))
    exported = _export(wrapper, examples)
    names, structure = noted[-2:]
    arrays = zip(caller.names, examples.arrays.values(), strict=True)
    inputs = {name: Placeholder(name, array.shape, array.dtype, array) for name, array in arrays}
    weights = _weights(module)
    results = _import(exported, list(inputs.values()), {name: w.value for w in weights for name in w.names})
    keys = list(module.state_dict(keep_vars=True))
    buffers = {
        name: as_array(buffer, name).copy()
        for name, buffer in module.named_buffers(remove_duplicate=False)
        if name in keys and not buffer.is_meta
    }
    alive = weakref.ref(module)

    def write_back(name: str, array: np.ndarray) -> None:
        if (target := alive()) is not None:
            target.get_parameter(name).detach().copy_(torch.from_numpy(array))

    outputs, loss = dict(zip(names, results, strict=False)), results[-1] if loss_fn is not None else None
    return Traced(inputs, weights, outputs, structure, loss, buffers, keys, module.training, write_back)


def _export(wrapper: _Wrapper, examples: Examples) -> Any:
    first = next(wrapper.model.parameters(), torch.empty(0))
    # Each input is a copy: export would merge two arguments that are one tensor.
    tensors = [torch.tensor(array, device=first.device) for array in examples.arrays.values()]
    if first.is_floating_point() and first.element_size() < 4:
        tensors = [x.to(first.dtype) if x.is_floating_point() else x for x in tensors]
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.export.export(wrapper, tuple(tensors), strict=False)
    except ShardwrightError:
        raise
    except Exception as error:
        reason = (str(error).strip().splitlines() or [""])[0]
        raise ShardwrightError(
            f"torch.export could not follow the model on the example inputs: {type(error).__name__}: {reason}\n"
            "Check that the model runs on them, and that it does not branch on a tensor's value."
        ) from error


def _weights(module: torch.nn.Module) -> list[Weight]:
    names: dict[torch.Tensor, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [Weight(_parameter(tensor, own[0]), tuple(own), tensor.requires_grad) for tensor, own in names.items()]


def _parameter(tensor: torch.Tensor, name: str) -> Parameter:
    if not tensor.is_meta:
        return Parameter(as_array(tensor, name, keep_narrow=True))

    def missing(*_: Any) -> np.ndarray:
        raise ShardwrightError(
            f"the parameter {name} is on the meta device, so the model can be planned but not run. "
            "Build the model on the CPU."
        )

    narrow = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
    return Parameter(tuple(tensor.shape), missing, dtype=narrow.get(tensor.dtype) or numpy_dtype(tensor.dtype))


def _import(exported: Any, inputs: list[Placeholder], parameters: Mapping[str, Value]) -> list[Value]:
    """Convert the graph as exported; if that meets an op without a rule, let PyTorch break such ops up."""
    importer, results = _convert(exported, inputs, parameters)
    if importer.unsupported:
        rules = torch.export.default_decompositions()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                smaller = exported.run_decompositions({k: v for k, v in rules.items() if not importer.knows(k)})
        except Exception as error:
            raise unsupported_error(importer.unsupported) from error
        second, results = _convert(smaller, inputs, parameters)
        if second.unsupported:
            raise unsupported_error(second.named_as_in(importer))
    return results


def _convert(exported: Any, inputs: list[Placeholder], parameters: Mapping[str, Value]) -> tuple[Importer, list[Value]]:
    tensors = dict(itertools.chain(exported.named_buffers(), exported.state_dict.items(), exported.constants.items()))
    supplied = iter(inputs)
    arguments: list[Value] = []
    planning_only = any(isinstance(x, Parameter) and x.data is None for x in parameters.values())
    for spec in exported.graph_signature.input_specs:
        name = (spec.target or "").removeprefix("model.")
        if spec.kind.name == "USER_INPUT":
            arguments.append(next(supplied))
        elif name in parameters and spec.kind.name == "PARAMETER":
            arguments.append(parameters[name])
        else:
            arguments.append(_constant(name, tensors[spec.target], planning_only))
    importer = Importer()
    results = importer.run(exported.graph_module, arguments)
    outputs = []
    for spec, result in zip(exported.graph_signature.output_specs, results, strict=True):
        if spec.kind.name == "USER_OUTPUT":
            outputs.append(result)
        elif spec.kind.name != "USER_INPUT_MUTATION":
            path, _, name = spec.target.removeprefix("model.").rpartition(".")
            importer.unsupported.append((f"an update of {name} during the step", path))
    return importer, outputs


def _constant(name: str, tensor: torch.Tensor, planning_only: bool) -> Any:
    if tensor.is_meta and planning_only:  # a plan needs no values, and running fails on the parameters
        return Constant(np.broadcast_to(np.zeros((), numpy_dtype(tensor.dtype)), tuple(tensor.shape)))
    return Constant(as_array(tensor, f"the buffer {name}"))

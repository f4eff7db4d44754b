"""cuDNN's front end. Names and keywords are checked against the installed one's, and PyTorch gives the results."""

import importlib
from collections import Counter
from functools import cached_property

import numpy as np

from shardwright.graph.floats import as_dtype
from support.emulator.signatures import check_keywords

_TYPES = {"HALF": "float16", "BFLOAT16": "bfloat16", "FLOAT": "float32"}
_STAGES = ("validate", "build_operation_graph", "create_execution_plans", "check_support", "build_plans")


class Cudnn:
    def __init__(self, runtime):
        self.runtime, self.stream, self.calls, self.error = runtime, None, Counter(), 0

    @cached_property
    def real(self):
        return importlib.import_module("cudnn")

    def __getattr__(self, name):
        return getattr(self.real, name)

    def create_handle(self):
        return id(self)

    def set_stream(self, **given):
        check_keywords(self.real.set_stream, given)
        self.stream = given["stream"]

    def backend_version_string(self):
        assert self.real.backend_version_string
        return "0.0.0"

    def pygraph(self, **given):
        check_keywords(self.real.pygraph.__init__, given)
        return Graph(self)


class Tensor:
    def __init__(self, real, **described):
        self._real, self.described = real, described

    def __getattr__(self, name):
        assert name.startswith("set_") and hasattr(self._real.tensor, name)
        return lambda value: self.described.update({name.removeprefix("set_"): value}) or self

    def at(self, address, runtime):
        dtype, shape, strides = (
            as_dtype(_TYPES[self.described["data_type"].name]),
            *map(self.described.get, ("dim", "stride")),
        )
        assert address % 16 == 0 and min(strides) > 0 and 4 <= len(shape) == len(strides) <= 5
        memory = runtime.on_device(address, (1 + int(np.dot(np.subtract(shape, 1), strides))) * dtype.itemsize)
        return np.ndarray(shape, dtype, memory, 0, np.multiply(strides, dtype.itemsize))


class Graph:
    def __init__(self, cudnn):
        self._cudnn, self._stages, self._most_bytes, self._shunned = cudnn, [], float("inf"), set()

    def tensor(self, **described):
        assert described.keys() == {"dim", "stride", "data_type"}
        return Tensor(self._cudnn.real, **described)

    def __getattr__(self, name):
        real = getattr(self._cudnn.real.pygraph, name)

        def node(**given):
            check_keywords(real, given)
            self._method, self._given = name, given
            self._made = [Tensor(self._cudnn.real) for _ in range({"sdpa": 2, "sdpa_backward": 3}.get(name, 1))]
            return self._made if name.startswith("sdpa") else self._made[0]

        return (lambda *_: self._stages.append(name)) if name in _STAGES else node

    def deselect_numeric_notes(self, notes):
        self._shunned = {note.name for note in notes}

    def deselect_workspace_greater_than(self, nbytes):
        self._most_bytes = nbytes

    def get_workspace_size(self):
        """The deterministic backward pass stores its scores."""
        if self._method != "sdpa_backward":
            return 0
        q, k = (self._given[name].described["dim"] for name in "qk")
        return 2 * int(np.prod(q[:3])) * k[2]

    def check_support(self):
        self._stages.append("check_support")
        if self.get_workspace_size() > self._most_bytes:
            raise self._cudnn.real.cudnnGraphNotSupportedError("no engine has so small a workspace")

    def execute(self, tensor_to_device_buffer, workspace, handle):
        import torch

        cudnn, runtime = self._cudnn, self._cudnn.runtime
        assert tuple(self._stages) == _STAGES and handle == id(cudnn) and all(x.described["output"] for x in self._made)
        assert (
            self._given.get("use_deterministic_algorithm")
            or self._method == "sdpa"
            or "NONDETERMINISTIC" in self._shunned
        )
        assert all(type(x) is int for x in (workspace, *tensor_to_device_buffer.values()))
        scratch = runtime.on_device(workspace, self.get_workspace_size())
        arrays = {x: x.at(address, runtime) for x, address in tensor_to_device_buffer.items()}

        def run():
            scratch[:] = 0xFF
            given = {
                name: torch.tensor(arrays[x].astype("f")) if isinstance(x, Tensor) else x
                for name, x in self._given.items()
            }
            compute = _attention if self._method.startswith("sdpa") else _convolution
            with torch.enable_grad():
                results = compute(torch, self._made[0].described["dim"], **given)
            for x, result in zip(self._made, results, strict=True):
                assert arrays[x].shape == result.shape
                arrays[x][...] = result.detach().numpy() + cudnn.error

        cudnn.calls[self._method] += 1
        runtime.enqueue(cudnn.stream, run)


def _attention(torch, _shape, q, k, v, attn_scale, use_causal_mask, bias=0, o=None, dO=None, stats=None, **_):
    """The backward pass trusts the forward pass's results, as in Dao's "FlashAttention-2"."""
    groups = (k.shape[1], q.shape[1] // k.shape[1])
    k, v = (x.repeat_interleave(groups[1], 1) for x in (k, v))
    scores = q @ k.mT * attn_scale + bias
    if use_causal_mask:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=bool).triu(1), -torch.inf)
    if dO is None:
        return scores.softmax(-1) @ v, scores.logsumexp(-1, True)
    probabilities = (scores - stats).exp()
    by_scores = probabilities * (dO @ v.mT - (dO * o).sum(-1, True)) * attn_scale
    return by_scores @ k, *(x.unflatten(1, groups).sum(2) for x in (by_scores.mT @ q, probabilities.mT @ dO))


def _convolution(torch, shape, pre_padding, post_padding, stride, dilation, loss=None, **given):
    image, weight = given.get("image"), given.get("weight", given.get("filter"))
    wanted = torch.zeros(shape, requires_grad=True)
    image, weight = (wanted if x is None else x for x in (image, weight))
    padding = [n for pair in zip(pre_padding[::-1], post_padding[::-1], strict=True) for n in pair]
    convolve, groups = getattr(torch, f"conv{len(stride)}d"), image.shape[1] // weight.shape[1]
    out = convolve(torch.nn.functional.pad(image, padding), weight, None, stride, 0, dilation, groups)
    return [out] if loss is None else torch.autograd.grad(out, wanted, loss)

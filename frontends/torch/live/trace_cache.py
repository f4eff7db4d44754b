"""Keep a model's first trace on disk, so that the next start of the script need not export.

A stored trace is never taken on trust. The model's Python is replayed against its tape, which notices any edit of the
model. The key holds what a tape cannot show: the tensors' kinds, and the code that turns a call into a graph.
"""

import hashlib
import io
import math
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from shardwright.frontends.live.recordings import Diverged, Recording
from shardwright.frontends.torch.initial import tensors_of
from shardwright.frontends.torch.live import tape
from shardwright.frontends.torch.state import identity
from shardwright.graph.ir import OPS, STEP, Node, Op, Placeholder, nodes_of
from shardwright.graph.model import Traced
from shardwright.graph.parameter import Parameter, constant
from shardwright.graph.user_ops import imports_from

_MOST_BYTES = 16 << 20
_NAMESPACES: Sequence[Any] = (
    *(torch, torch.Tensor, torch.nn.functional, torch.functional, torch.linalg, torch.special, torch.fft),
    *(torch._C, torch._C._nn, torch._C._VariableFunctions, torch.ops.aten, torch.ops.shardwright, tape),
)
"""Where the functions on a stored tape may come from. Any other could have been edited unseen."""
_TRUSTED = ("torch", "builtins", "types", "typing", "typing_extensions")


class Shelf(Protocol):
    """Files that only this user can have written. A damaged one counts as missing."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, content: bytes) -> None: ...


class StoredTrace(NamedTuple):
    recording: Recording
    updated: set[str]
    """The buffers and attributes that the model changes in place."""
    answers_readings: bool


def key_of(modules: Sequence[Any], settings: Any) -> str | None:
    """None if something stands between the model's calls and PyTorch's own code."""
    has_modes = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    functions = [(name, x) for space in _NAMESPACES[:10] for name, x in _callables_in(space)]
    if has_modes or imports_from("torch") or not all(_package_of(x) in _TRUSTED for _, x in functions):
        return None
    aliases = [(name, own) for name, x in functions if (own := getattr(x, "__name__", name)) != name]
    first: dict[Any, str] = {}
    kinds: list[Any] = [(path, type(part).__qualname__) for top in modules for path, part in top.named_modules()]
    with torch._C.DisableTorchFunction():
        for name, x in ((name, holder[key]) for top in modules for name, holder, key in tensors_of(top)):
            if x.layout != torch.strided or x.is_nested:
                return None
            ties = first.setdefault(id(x), name), first.setdefault(identity(x), name)
            kinds.append((name, ties, x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad))
    versions = sys.version, np.__version__, torch.__version__, torch.version.git_version
    return hashlib.sha256(repr((versions, _code(), sorted(aliases), kinds, settings)).encode()).hexdigest()[:32]


def _callables_in(space: Any) -> Iterator[tuple[str, Any]]:
    items = getattr(space, "__dict__", {}).items()
    return ((name, x) for name, x in items if callable(x) and not isinstance(x, type))


def _package_of(function: Any) -> str:
    """A wrapper may copy a function's name and module, but not its globals."""
    function = function.__wrapped__ if hasattr(type(function), "cache_info") else function
    function = function.__func__ if isinstance(function, MethodType) else function
    module = function.__globals__.get("__name__") if isinstance(function, FunctionType) else type(function).__module__
    return str(module).partition(".")[0]


@cache
def _code() -> list[tuple[int, int]]:
    ours, theirs = Path(__file__).parents[3], Path(torch.__file__).parent
    files = [file for package in ("frontends", "graph") for file in sorted((ours / package).rglob("*.py"))]
    files += [theirs / name for name in ("__init__.py", "_tensor.py", "functional.py", "nn/functional.py")]
    return [(x.st_size, x.st_mtime_ns) for x in (file.stat() for file in files if file.exists())]


def save(shelf: Shelf, key: str, stored: StoredTrace) -> None:
    """Nothing is saved unless a replay in another process can vouch for it, without running a step."""
    recording, traced = stored.recording, stored.recording.traced
    if recording.tape is None or not recording.tape.is_portable or not all(x.is_static for x in recording.questions):
        return
    values = [*traced.outputs.values(), *traced.kept.values(), *traced.updates.values()]
    values += [*(x.value for x in traced.guards), *(x.value for x in recording.questions)]
    values += [] if traced.loss is None else [traced.loss]
    file, bare = io.BytesIO(), stored._replace(recording=replace(recording, trainable_outside=()))
    with suppress(pickle.PicklingError, AttributeError, TypeError, RecursionError):
        _Writer(file, [x.function for x in recording.tape.calls]).dump((nodes_of(values), bare))  # in order, so flat
        if file.tell() <= _MOST_BYTES:
            shelf.write(key, file.getvalue())


def load(shelf: Shelf, key: str) -> StoredTrace | None:
    with suppress(Exception):  # whatever is wrong with it, the model can still be exported
        reader = _Reader(io.BytesIO(shelf.read(key) or b""))
        _, stored = reader.load()
        for node in sorted(reader.nodes, key=lambda x: x.serial):
            node.put_off()
        return stored if isinstance(stored, StoredTrace) else None
    return None


class _Blank(FakeTensor):
    """In place of one of export's tensors, which cannot be made without importing PyTorch's compiler."""

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, is_constant: bool) -> Any:
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made.fake_device, made.constant = device, is_constant or None
        return made

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def device(self) -> torch.device:
        return self.fake_device

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Diverged


class _Writer(pickle.Pickler):
    """Functions and ops are written as their names, and neither the batch nor the weights are written."""

    def __init__(self, file: io.BytesIO, functions: Sequence[Callable[..., Any]]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._functions = {id(x): _address(x) for x in {id(x): x for x in functions}.values()}
        self._array_bytes = 0

    def reducer_override(self, x: Any) -> Any:
        if id(x) in self._functions:
            return _function_at, self._functions[id(x)]
        if isinstance(x, Op):
            return _op_named, (x.name,)
        if isinstance(x, Node):
            return _new_node, (), x.__getstate__()
        if isinstance(x, Placeholder):
            return (_step, ()) if x is STEP else (Placeholder, (x.name, x.shape, x.dtype))
        if isinstance(x, Parameter):
            return _parameter, (x.shape, x.requires_grad, x.given_dtype)
        if isinstance(x, Traced):
            return _traced, ({name: item for name, item in vars(x).items() if name != "write_back"},)
        if isinstance(x, torch.Tensor) and all(type(size) is int for size in x.shape):
            return _Blank, (tuple(x.shape), x.dtype, x.device, getattr(x, "constant", None) is not None)
        self._array_bytes += x.nbytes if isinstance(x, np.ndarray) else 0
        if self._array_bytes > _MOST_BYTES or isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat):
            raise pickle.PicklingError
        return NotImplemented


class _Reader(pickle.Unpickler):
    """It lists the nodes, which must be numbered after those that this process has made."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.nodes: list[Node] = []

    def find_class(self, module: str, name: str) -> Any:
        return self._listed_node if name == _new_node.__name__ else super().find_class(module, name)

    def _listed_node(self) -> Node:
        self.nodes.append(_new_node())
        return self.nodes[-1]


def _address(function: Any) -> tuple[int, str, str]:
    """A namespace's number, a name in it, and for a property or an overload, an attribute of what has that name."""
    owner = getattr(function, "overloadpacket", None) or getattr(function, "__self__", None)
    name = str(getattr(function, "__name__", ""))
    ways = [(name, ""), (str(getattr(owner, "__name__", "")), name.rpartition(".")[2])]
    ways += [(alias, "") for alias, x in vars(torch.Tensor).items() if x is function]
    for address in ((number, *way) for way in ways for number in range(len(_NAMESPACES))):
        with suppress(AttributeError):
            if _function_at(*address) == function:
                return address
    raise pickle.PicklingError


def _function_at(number: int, name: str, attribute: str) -> Any:
    found = getattr(_NAMESPACES[number], name)
    return getattr(found, attribute) if attribute else found


def _op_named(name: str) -> Op:
    return OPS[name]


def _new_node() -> Node:
    return Node.__new__(Node)


def _step() -> Placeholder:
    return STEP


def _parameter(shape: tuple[int, ...], requires_grad: bool, dtype: np.dtype) -> Parameter:
    return Parameter(shape, constant(math.nan), requires_grad=requires_grad, dtype=dtype)


def _traced(fields: Mapping[str, Any]) -> Traced:
    return Traced(**fields)

"""The ops as functions: `sw.ops.matmul(a, b)`. `get` finds one by a name in any spelling."""

from shardwright.graph.errors import suggest as _suggest
from shardwright.graph.ir import OPS as _OPS
from shardwright.graph.registry import Op as _Op
from shardwright.graph.registry import get

__all__ = ["get", *(name for name, op in _OPS.items() if op.public)]


def __getattr__(name: str) -> _Op:
    if name not in __all__:
        raise AttributeError(f"there is no op named {name!r}. {_suggest(name, __all__)}")
    return _OPS[name]


def __dir__() -> list[str]:
    return __all__

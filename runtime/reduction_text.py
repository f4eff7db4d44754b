"""The expressions of a reduction, which C and CUDA spell alike."""

from shardwright.graph.ir import OPS
from shardwright.program.instructions import Statement


def identity(line: Statement, infinity: str) -> str:
    """The value that the total starts from, given the language's name for infinity."""
    assert line.op is not None and line.op.reducer is not None
    value = line.op.reducer.identity(line.dtype)
    if line.dtype.kind == "f":
        return f"{'-' * (value < 0)}{infinity}" if value else "0"
    return f"({int(value) + 1}LL - 1)" if value < 0 else f"{int(value)}LL"


def combined(line: Statement, total: str, value: str) -> str:
    assert line.op is not None and line.op.reducer is not None
    return (OPS[line.op.reducer.combine].scalar or "").format(total, value)

"""Print a loop as CUDA, for the grid that `geometry.py` gave it.

Sizes and strides are constants, so that divisions become multiplications and rows stay in registers; alike layers still
share kernels. Nothing is stored until the last pass over a row, so that every load reads what was there before.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from shardwright.graph.floats import is_narrow, wide
from shardwright.graph.ir import OPS
from shardwright.program.instructions import Action, Life, Loop, Statement
from shardwright.runtime.cuda.geometry import Stage, passes, stages
from shardwright.runtime.cuda.launches import Launch, Workspace, cuda_type, has_vectors, index_type, offset_of

_WRITES = (Action.STORE, Action.ACCUMULATE)


def loop_launches(loop: Loop, workspace: Workspace) -> list[Launch]:
    return [_Printer(stage).launch() for stage in stages(loop, workspace)]


def _register_type(dtype: np.dtype) -> str:
    return "int" if dtype.kind == "b" else cuda_type(wide(dtype))


def _identity(line: Statement) -> str:
    assert line.op is not None and line.op.reducer is not None
    value = line.op.reducer.identity(line.dtype)
    if line.dtype.kind == "f":
        return f"{'-' * (value < 0)}SW_INFINITY" if value else "0"
    return f"({int(value) + 1}LL - 1)" if value < 0 else f"{int(value)}LL"


def _combined(line: Statement, total: str, value: str) -> str:
    assert line.op is not None and line.op.reducer is not None
    return (OPS[line.op.reducer.combine].scalar or "").format(total, value)


def _combiner(line: Statement, kind: str) -> str:
    return f"[]({kind} a, {kind} b) -> {kind} {{ return {_combined(line, 'a', 'b')}; }}"


class _Printer:
    def __init__(self, stage: Stage) -> None:
        self.loop, self.body, self.grid = stage.loop, stage.loop.body, stage.grid
        self.rows = math.prod(self.loop.sizes[: self.loop.outer])
        self.columns = math.prod(self.loop.sizes[self.loop.outer :])
        self.passes = passes(self.body)
        self.sums = [i for i, line in enumerate(self.body) if line.action is Action.REDUCE]
        self.writes = [i for i, line in enumerate(self.body) if line.action in _WRITES and not line.per_row]
        self.accumulations = [i for i in self.writes if self.body[i].action is Action.ACCUMULATE]
        self.text: list[str] = []

    @contextmanager
    def _block(self, opening: str, pragma: str = "") -> Iterator[None]:
        self.text += [*[f"#pragma {pragma}"] * bool(pragma), f"{opening} {{"]
        yield
        self.text.append("}")

    def launch(self) -> Launch:
        grid, threads = self.grid, self.grid.lanes * self.grid.groups
        with self._block(f'extern "C" __global__ void __launch_bounds__({threads}) KERNEL({self._parameters()})'):
            self.text += [
                f"typedef {index_type(self.loop.accesses)} Index;",
                f"const Index lane = threadIdx.x % {grid.lanes}, group = threadIdx.x / {grid.lanes};",
                f"const Index row_block = blockIdx.x / {grid.column_blocks};",
                f"const Index column_block = blockIdx.x % {grid.column_blocks};",
            ]
            self._begin_accumulations()
            # All threads of a block go round equally often, because they meet at barriers.
            steps = f"top = row_block * {grid.groups}; top < {self.rows}; top += {grid.row_blocks * grid.groups}"
            with self._block(f"for (Index {steps})", "unroll 1" if self.sums else "unroll 4"):
                self._row()
            self._end_accumulations()
        arguments = tuple(x.offset if x.buffer.life is Life.INDEX else x for x in self.loop.accesses)
        return Launch("\n".join(self.text) + "\n", grid.row_blocks * grid.column_blocks, threads, arguments)

    def _parameters(self) -> str:
        uses = Counter(access.buffer for access in self.loop.accesses)
        written = {line.access for line in self.body if line.action in _WRITES}
        parameters = []
        for a, (buffer, *_) in enumerate(self.loop.accesses):
            pointer = f"{'const ' * (a not in written)}{cuda_type(buffer.dtype)} *"
            pointer += "__restrict__ " * (uses[buffer] == 1)
            parameters.append(f"{'long long ' if buffer.life is Life.INDEX else pointer}a{a}")
        return ", ".join(parameters)

    def _offset(self, a: int, column: str | None) -> str:
        """Of the current row, and a column in it."""
        access, outer = self.loop.accesses[a], self.loop.outer
        runs = list(zip(access.shape, access.strides, strict=True))
        suffix = "LL" * (access.buffer.life is Life.INDEX)
        terms = [offset_of("row", runs[:outer], suffix), offset_of(column, runs[outer:], suffix) if column else "0"]
        return f"({' + '.join(term for term in terms if term != '0') or '0'})"

    def _vector_form(self, a: int) -> str:
        access, vector = self.loop.accesses[a], self.grid.vector
        stride = access.strides[-1]
        return f"<{vector}, {'UNALIGNED' if stride == 1 and not has_vectors(access, vector) else stride}>"

    def _vector_type(self, line: Statement) -> str:
        return f"Vector<{cuda_type(line.dtype)}, {self.grid.vector}>"

    @contextmanager
    def _chunks(self, condition: str = "live") -> Iterator[None]:
        """A loop over the lane's chunks, with the chunk's number in `k` and its first element's in `column`."""
        vector, lanes, _, chunks, _, blocks = self.grid
        if chunks is None:
            first, step = f"(column_block * {lanes} + lane) * {vector}", blocks * lanes * vector
            with self._block(f"for (Index column = {first}; column < {self.columns}; column += {step})", "unroll 4"):
                self.text.append("constexpr int k = 0;")
                yield
        else:
            with self._block(f"for (int k = 0; k < {chunks}; k++)", "unroll"):
                self.text.append(f"const Index column = ((column_block * {chunks} + k) * {lanes} + lane) * {vector};")
                with self._block(f"if ({condition} && column < {self.columns})"):
                    yield

    def _needed(self, sinks: Sequence[int]) -> list[int]:
        found, stack = set(), [self.body[i].arguments[0] for i in sinks]
        while stack:
            i = stack.pop()
            if i not in found and not self.body[i].per_row:
                found.add(i)
                stack += self.body[i].arguments
        return sorted(found)

    def _row(self) -> None:
        body, held = self.body, self.grid.chunks
        self.text.append(f"const bool live = top + group < {self.rows};")
        self.text.append("const Index row = live ? top + group : top;")
        loads = [i for i in self._needed(self.sums + self.writes) if body[i].action is Action.LOAD]
        self.text += [f"{self._vector_type(body[i])} x{i}[{held or 1}];" for i in loads]
        if held and loads:
            with self._chunks():
                self._load(loads)
        last = max([*(self.passes[i] for i in self.writes), *(self.passes[i] - 1 for i in self.sums)], default=0)
        for number in range(max(self.passes) + 1):
            for i, line in enumerate(body):
                if line.per_row and self.passes[i] == number and line.action not in (Action.REDUCE, Action.STORE):
                    self._value(i)
            self._pass([i for i in self.sums if self.passes[i] == number + 1], self.writes if number == last else [])
        for line in (line for line in body if line.per_row and line.action is Action.STORE):
            target = f"a{line.access}[{self._offset(line.access, None)} + column_block]"
            self.text.append(
                f"if (live && lane == 0) {target} = narrow<{cuda_type(line.dtype)}>(v{line.arguments[0]});"
            )

    def _load(self, loads: Sequence[int]) -> None:
        for i in loads:
            a = self.body[i].access
            self.text.append(f"x{i}[k] = load{self._vector_form(a)}(a{a} + {self._offset(a, 'column')});")

    def _value(self, i: int) -> None:
        line, kind = self.body[i], _register_type(self.body[i].dtype)
        a = line.access
        if line.action is Action.LOAD:
            expression = f"widen(a{a}[{self._offset(a, None)}])" if line.per_row else f"widen(x{i}[k].at[e])"
        elif line.action is Action.INDEX:
            within = "" if line.per_row else f" + e * {self.loop.accesses[a].strides[-1]}LL"
            expression = f"a{a} + {self._offset(a, None if line.per_row else 'column')}{within}"
        else:
            assert line.op is not None and line.op.scalar is not None
            expression = line.op.scalar.format(*(f"v{argument}" for argument in line.arguments))
            if line.dtype.kind == "b":
                expression = f"({expression}) != 0"
            elif is_narrow(line.dtype):
                expression = f"widen(narrow<{cuda_type(line.dtype)}>({expression}))"
        self.text.append(f"const {kind} v{i} = {expression};")

    def _pass(self, sums: Sequence[int], writes: Sequence[int]) -> None:
        if not sums and not writes:
            return
        body, needed = self.body, self._needed([*sums, *writes])
        stores = [i for i in writes if body[i].action is Action.STORE]
        self.text += [f"{_register_type(body[i].dtype)} total{i} = {_identity(body[i])};" for i in sums]
        with self._chunks():
            if self.grid.chunks is None:
                self._load([i for i in needed if body[i].action is Action.LOAD])
            self.text += [f"{self._vector_type(body[i])} y{i};" for i in stores]
            with self._block(f"for (int e = 0; e < {self.grid.vector}; e++)", "unroll"):
                for i in needed:
                    self._value(i)
                for i in (*sums, *writes):
                    value, total = f"v{body[i].arguments[0]}", f"total{i}" if i in sums else f"sum{i}[k].at[e]"
                    if i in stores:
                        self.text.append(f"y{i}.at[e] = narrow<{cuda_type(body[i].dtype)}>({value});")
                    else:
                        self.text.append(f"{total} = {_combined(body[i], total, value)};")
            for i in stores:
                a = body[i].access
                self.text.append(f"store{self._vector_form(a)}(a{a} + {self._offset(a, 'column')}, y{i});")
        for i in sums:
            kind = _register_type(body[i].dtype)
            self.text.append(
                f"const {kind} v{i} = fold_lanes<{self.grid.lanes}>(total{i}, {_combiner(body[i], kind)});"
            )

    def _begin_accumulations(self) -> None:
        for i in self.accumulations:
            self.text.append(f"{self._vector_type(self.body[i])} sum{i}[{self.grid.chunks}];")
            with self._block(f"for (int i = 0; i < {self.grid.chunks} * {self.grid.vector}; i++)", "unroll"):
                self.text.append(
                    f"sum{i}[i / {self.grid.vector}].at[i % {self.grid.vector}] = {_identity(self.body[i])};"
                )

    def _end_accumulations(self) -> None:
        for i in self.accumulations:
            line, grid = self.body[i], self.grid
            with self._block(f"for (int k = 0; k < {grid.chunks}; k++)", "unroll"):
                combiner = _combiner(line, cuda_type(line.dtype))
                self.text.append(f"fold_groups<{grid.lanes}, {grid.groups}>(sum{i}[k], {combiner});")
            with self._chunks("group == 0"):
                target = f"a{line.access} + (row_block * {self.columns} + {self._offset(line.access, 'column')})"
                self.text.append(f"store{self._vector_form(line.access)}({target}, sum{i}[k]);")

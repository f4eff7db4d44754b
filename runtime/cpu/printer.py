"""Print a loop as C.

Sizes, strides and constants are arguments, so one kernel serves every rank and shape; only whether an
innermost stride is 0, 1 or something else is fixed, and whether that loop is short. A row is passed over
once for each reduction that depends on an earlier one, and what a later pass needs is loaded again or
recomputed.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from shardwright.graph.floats import full_type, is_half
from shardwright.graph.ops.pointwise import where
from shardwright.program.instructions import Action, Loop, Statement, passes
from shardwright.runtime.reduction_text import combined, identity

_STRETCH = 2048  # elements summed in their own type, before the sum is added to a wider one
_ROWS_AT_ONCE = 256
_CLAUSES = {"add": "+", "maximum": "max", "minimum": "min"}
_WRITES = (Action.STORE, Action.ACCUMULATE)


@cache
def c_type(dtype: np.dtype) -> str:
    if is_half(dtype):
        return "uint16_t"
    return {"bool": "uint8_t", "float32": "float", "float64": "double"}.get(dtype.name, f"{dtype.name}_t")


def _register_type(dtype: np.dtype) -> str:
    return "int" if dtype.kind == "b" else c_type(full_type(dtype))


def _converted(direction: str, dtype: np.dtype, expression: str) -> str:
    """From a half-precision type's bits, or to them."""
    return f"sw_{direction}_{dtype.name}({expression})" if is_half(dtype) else expression


def loop_numbers(loop: Loop, cleared: Collection[int] = ()) -> list[int]:
    """The kernel's second argument: the sizes, then each access's strides, offset and buffer length.

    The length is what the kernel clears before it accumulates, and so 0 for accesses that are `cleared` already.
    """
    each = ((*x.strides, x.offset, x.buffer.count * (i not in cleared)) for i, x in enumerate(loop.accesses))
    return [*loop.sizes, *(n for own in each for n in own)]


def _has_long_tail(loop: Loop) -> bool:
    """Whether much of its innermost loop is left over from the vectors, of which those of booleans have 32 lanes."""
    return loop.sizes[-1] < 256 and loop.sizes[-1] % 32 != 0


def _has_long_rows(loop: Loop) -> bool:
    """Of a loop that runs across them: whether their sums need a wider type."""
    return math.prod(loop.sizes[loop.outer : -1]) > _STRETCH // 8


_SOURCES: dict[tuple, str] = {}


def loop_source(loop: Loop, across: bool = False) -> str:
    """Layers, ranks and batches repeat the same few, so each is printed once."""
    forms = tuple((x.buffer.dtype, x.strides[-1] == 1, *map(bool, x.strides)) for x in loop.accesses)
    key = (len(loop.sizes), loop.outer, forms, loop.body, _has_long_tail(loop), across and 1 + _has_long_rows(loop))
    if key not in _SOURCES:
        _SOURCES[key] = (_AcrossPrinter if across else _Printer)(loop).source()
    return _SOURCES[key]


def _identity(line: Statement) -> str:
    return identity(line, "__builtin_inf()")


def _combined(line: Statement, total: str, value: str) -> str:
    return f"{total} = {combined(line, total, value)};"


class _Printer:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.body, self.last = loop, loop.body, len(loop.sizes) - 1
        self.text: list[str] = []
        self.passes = passes(self.body)
        self.stored: dict[int, int] = {}

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        self.text.append(f"{opening} {{")
        yield
        self.text.append("}")

    @contextmanager
    def _stretches(self, most: int) -> Iterator[None]:
        with self._block(f"for (int64_t start = 0; start < n{self.last}; start += {most})"):
            self.text.append(f"const int count = n{self.last} - start < {most} ? n{self.last} - start : {most};")
            yield

    def source(self) -> str:
        with self._block("void KERNEL(void *const *arrays, const int64_t *numbers)"):
            self._declare()
            self._open_loops(0, self.loop.outer)
            self._row()
            self.text.append("}" * self.loop.outer)
        return "\n".join(self.text) + "\n"

    def _row(self) -> None:
        for number in range(max(self.passes) + 1):
            for i in self._by_row(number):
                self._statement(i)
            self._pass(number)

    def _declare(self) -> None:
        rank = len(self.loop.sizes)
        self.text += [f"const int64_t n{d} = numbers[{d}];" for d in range(rank)]
        for a, access in enumerate(self.loop.accesses):
            at, kind = rank + a * (rank + 2), c_type(access.buffer.dtype)
            self.text += [f"const int64_t s{a}_{d} = numbers[{at + d}];" for d in range(rank) if access.strides[d]]
            for line in self.body:
                if line.access == a and line.action is Action.INDEX:
                    self.text.append(f"const int64_t offset{a} = numbers[{at + rank}];")
                    break
            else:
                self.text.append(f"{kind} *const a{a} = arrays[{a}];")
        for line in self.body:
            if line.action is Action.ACCUMULATE:
                length = f"numbers[{rank + line.access * (rank + 2) + rank + 1}]"
                self.text.append(f"for (int64_t i = 0; i < {length}; i++) a{line.access}[i] = {_identity(line)};")

    def _open_loops(self, start: int, stop: int) -> None:
        self.text += [f"for (int64_t i{d} = 0; i{d} < n{d}; i{d}++) {{" for d in range(start, stop)]

    def _is_uniform(self, line: Statement) -> bool:
        return self.loop.accesses[line.access].strides[-1] == 0

    def _address(self, a: int) -> tuple[str, str]:
        """Where the current stretch starts, and the current element's distance from there."""
        *strides, inner = self.loop.accesses[a].strides
        terms = [f"i{d} * s{a}_{d}" for d, stride in enumerate(strides) if stride]
        unit = "" if inner == 1 else f" * s{a}_{self.last}"
        return " + ".join([*terms, f"start{unit}" if inner else "0"]), f"i{unit}" if inner else "0"

    def _element(self, a: int) -> str:
        start, distance = self._address(a)
        return f"(a{a} + {start})[{distance}]"

    def _statement(self, i: int) -> None:
        line, kind = self.body[i], _register_type(self.body[i].dtype)
        arguments = [f"v{argument}" for argument in line.arguments]
        if line.action is Action.STORE:
            self.text.append(f"{self._element(line.access)} = {_converted('to', line.dtype, arguments[0])};")
            return
        if i in self.stored or line.action is Action.LOAD:
            expression = _converted("from", line.dtype, self._element(self.stored.get(i, line.access)))
        elif line.action is Action.INDEX:
            start, distance = self._address(line.access)
            expression = f"({kind})(offset{line.access} + {start}) + ({kind})({distance})"
        else:
            assert line.op is not None and line.op.scalar is not None
            is_by_bits = line.op is where and kind == "float" and _has_long_tail(self.loop)
            expression = ("sw_select({} != 0, {}, {})" if is_by_bits else line.op.scalar).format(*arguments)
            expression = f"({expression}) != 0" if line.dtype.kind == "b" else expression
            expression = _converted("from", line.dtype, _converted("to", line.dtype, expression))
        self.text.append(f"const {kind} v{i} = {expression};")

    def _needed(self, sinks: list[int]) -> list[int]:
        found, stack = set(), [self.body[i].arguments[0] for i in sinks]
        while stack:
            i = stack.pop()
            if i not in found and not self.body[i].per_row:
                found.add(i)
                stack += () if i in self.stored else self.body[i].arguments
        return sorted(found)

    def _by_row(self, number: int) -> list[int]:
        """The statements that run once for each row before a pass, with the stores last."""
        now = [i for i, line in enumerate(self.body) if line.per_row and self.passes[i] == number]
        now = [i for i in now if self.body[i].action is not Action.REDUCE]
        return sorted(now, key=lambda i: self.body[i].action in _WRITES)

    def _sinks(self, number: int) -> tuple[list[int], list[int]]:
        """What a pass sums over the row, and what it writes."""
        lines = list(enumerate(self.body))
        sums = [i for i, x in lines if x.action is Action.REDUCE and self.passes[i] == number + 1]
        return sums, [i for i, x in lines if x.action in _WRITES and not x.per_row and self.passes[i] == number]

    def _note_stores(self, writes: list[int]) -> None:
        for line in (self.body[i] for i in writes if self.body[i].action is Action.STORE):
            made = self.body[line.arguments[0]]
            if made.action is Action.APPLY and not made.per_row:
                self.stored[line.arguments[0]] = line.access

    def _pass(self, number: int) -> None:
        body, (sums, writes) = self.body, self._sinks(number)
        if not sums and not writes:
            return
        folded = sums + [i for i in writes if body[i].action is Action.ACCUMULATE and self._is_uniform(body[i])]
        needed = self._needed(sums + writes)
        hoisted = [i for i in needed if body[i].action is Action.LOAD and self._is_uniform(body[i])]
        for i in sums:
            kind = "double" if body[i].dtype.kind == "f" else _register_type(body[i].dtype)
            self.text.append(f"{kind} total{i} = {_identity(body[i])};")
        self._open_loops(self.loop.outer, self.last)
        with self._stretches(_STRETCH):
            for i in hoisted:
                self._statement(i)
            clauses = [self._begin_fold(i) for i in folded]
            self.text.append(" ".join(["#pragma omp simd", *clauses]))
            with self._block("for (int i = 0; i < count; i++)"):
                for i in needed:
                    if i not in hoisted:
                        self._statement(i)
                for i in sums + writes:
                    self._sink(i, i in folded)
            for i in folded:
                self._end_fold(i)
        self.text.append("}" * (self.last - self.loop.outer))
        self.text += [f"const {_register_type(body[i].dtype)} v{i} = total{i};" for i in sums]
        self._note_stores(writes)

    def _clause(self, i: int) -> str:
        op = self.body[i].op
        assert op is not None and op.reducer is not None
        return _CLAUSES[op.reducer.combine]

    def _watches_nan(self, i: int) -> bool:
        """OpenMP's max and min drop a NaN, so a flag beside them remembers it."""
        return self._clause(i) != "+" and self.body[i].dtype.kind == "f"

    def _begin_fold(self, i: int) -> str:
        self.text.append(f"{_register_type(self.body[i].dtype)} part{i} = {_identity(self.body[i])};")
        self.text += [f"int nan{i} = 0;"] * self._watches_nan(i)
        return f"reduction({self._clause(i)}: part{i})" + f" reduction(|: nan{i})" * self._watches_nan(i)

    def _sink(self, i: int, folded: bool) -> None:
        line, value = self.body[i], f"v{self.body[i].arguments[0]}"
        if folded and self._clause(i) == "+":
            self.text.append(f"part{i} += {value};")
        elif folded:
            self.text.append(
                f"part{i} = {value} {'>' if self._clause(i) == 'max' else '<'} part{i} ? {value} : part{i};"
            )
            self.text += [f"nan{i} |= {value} != {value};"] * self._watches_nan(i)
        elif line.action is Action.ACCUMULATE:
            self.text.append(_combined(line, self._element(line.access), value))
        else:
            self._statement(i)

    def _end_fold(self, i: int) -> None:
        line = self.body[i]
        self.text += [f'if (nan{i}) part{i} = __builtin_nan("");'] * self._watches_nan(i)
        total = f"total{i}" if line.action is Action.REDUCE else self._element(line.access)
        self.text.append(_combined(line, total, f"part{i}"))


class _AcrossPrinter(_Printer):
    """The last dimension counts rows, and each lane has one. So what is known of each row lies in arrays."""

    def _row(self) -> None:
        with self._stretches(_ROWS_AT_ONCE):
            for number in range(max(self.passes) + 1):
                if now := self._by_row(number):
                    kept = [i for i in now if self.body[i].action not in _WRITES]
                    self.text += [f"{_register_type(self.body[i].dtype)} r{i}[{_ROWS_AT_ONCE}];" for i in kept]
                    with self._lanes(now):
                        for i in now:
                            self._statement(i)
                        self.text += [f"r{i}[i] = v{i};" for i in kept]
                self._pass(number)

    @contextmanager
    def _lanes(self, statements: Collection[int], *clauses: str) -> Iterator[None]:
        """A loop in which the statements find what they read of their rows."""
        read = {x for i in statements if i not in self.stored for x in self.body[i].arguments if self.body[x].per_row}
        self.text.append(" ".join(["#pragma omp simd", *clauses]))
        with self._block("for (int i = 0; i < count; i++)"):
            earlier = sorted(read.difference(statements))
            self.text += [f"const {_register_type(self.body[i].dtype)} v{i} = r{i}[i];" for i in earlier]
            yield

    def _pass(self, number: int) -> None:
        body, (sums, writes) = self.body, self._sinks(number)
        if not sums and not writes:
            return
        folded = [i for i in writes if body[i].action is Action.ACCUMULATE and self._is_uniform(body[i])]
        needed = self._needed(sums + writes)
        hoisted = [i for i in needed if body[i].action is Action.LOAD and self._is_uniform(body[i])]
        for i in sums:
            is_wide = body[i].dtype.kind == "f" and self._clause(i) == "+" and _has_long_rows(self.loop)
            self.text.append(f"{'double' if is_wide else _register_type(body[i].dtype)} r{i}[{_ROWS_AT_ONCE}];")
            self.text.append(f"for (int i = 0; i < count; i++) r{i}[i] = {_identity(body[i])};")
        self._open_loops(self.loop.outer, self.last)
        for i in hoisted:
            self._statement(i)
        with self._lanes([*needed, *sums, *writes], *[self._begin_fold(i) for i in folded]):
            for i in needed:
                if i not in hoisted:
                    self._statement(i)
            self.text += [_combined(body[i], f"r{i}[i]", f"v{body[i].arguments[0]}") for i in sums]
            for i in writes:
                self._sink(i, i in folded)
        for i in folded:
            self._end_fold(i)
        self.text.append("}" * (self.last - self.loop.outer))
        self._note_stores(writes)

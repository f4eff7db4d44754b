"""Bind instructions to compiled kernels. Ops with none here run their NumPy function."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from shardwright.graph import philox
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.ops.dropout import dropout_gen_mask
from shardwright.graph.ops.lookup import add_rows, embedding
from shardwright.graph.place import Place
from shardwright.graph.registry import Op
from shardwright.program.instructions import Access, Call, Instruction, Loop
from shardwright.runtime.arena import Arena, aligned_zeros
from shardwright.runtime.c_printer import c_type, loop_numbers, loop_source
from shardwright.runtime.compiler import Compiler, Kernel
from shardwright.runtime.numpy_backend import Task, bind_call

_ATTENTION_BLOCK, _ATTENTION_PAD = 48, 32


class _Launch:
    """A kernel with its arguments, and the tables that they point to. An array is an address or a NumPy array."""

    __slots__ = ("_kept", "_kernel", "_numbers", "_pointers")

    def __init__(self, kernel: Kernel, arrays: Sequence[Any], numbers: Iterable[int]) -> None:
        pointers = np.array([x if isinstance(x, int) else x.ctypes.data for x in arrays], np.uintp)
        table = np.fromiter(numbers, np.int64)
        self._kernel, self._kept = kernel, (arrays, pointers, table)
        self._pointers, self._numbers = pointers.ctypes.data, table.ctypes.data

    def __call__(self) -> None:
        self._kernel(self._pointers, self._numbers)


def _offsets(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    return Place(0, tuple(zip(shape, strides, strict=False)), 0).indices()


def _dropout(attributes: Mapping[str, Any]) -> tuple[int, int, int]:
    return attributes["seed0"], attributes["seed1"], philox.keep_threshold(attributes["keep_prob"])


class Kernels:
    def __init__(self, compiler: Compiler, arena: Arena, instructions: Sequence[Instruction]) -> None:
        self._compiler, self._arena = compiler, arena
        self._sources = {id(loop): loop_source(loop) for loop in instructions if isinstance(loop, Loop)}
        self._loops = compiler.loops(self._sources.values())
        calls = (x for x in instructions if isinstance(x, Call) and x.op in (attention, attention_grad))
        self._scratch = aligned_zeros(max(map(_attention_scratch, calls), default=0))

    def bind(self, instruction: Instruction) -> Task:
        if isinstance(instruction, Loop):
            addresses = [self._arena.address(access) for access in instruction.accesses]
            return _Launch(self._loops[self._sources[id(instruction)]], addresses, loop_numbers(instruction))
        binder = _BINDERS.get(instruction.op)
        return binder(self, instruction) if binder else bind_call(instruction, self._arena)

    def _mask(self, call: Call) -> Task:
        place: Place = call.attributes["place"]
        runs = place.runs if place.runs and place.runs[-1][1] == 1 else (*place.runs, (1, 1))
        starts = place._replace(runs=runs[:-1]).indices()
        arrays = [self._arena.address(call.outputs[0]), starts, self._arena.address(call.inputs[0])]
        return _Launch(self._compiler.kernel("mask.c"), arrays, (len(starts), runs[-1][0], *_dropout(call.attributes)))

    def _rows(self, call: Call) -> Task:
        table, indices, rows = (*call.inputs, *call.outputs)[:3]
        kernel = self._compiler.kernel("rows.c", REAL=c_type(table.buffer.dtype), ADDING=int(call.op is add_rows))
        offsets = [_offsets(indices.shape, access.strides) for access in (indices, rows)]
        numbers = (math.prod(indices.shape), table.shape[1], call.attributes["place"].offset, table.shape[0])
        arrays = [*map(self._arena.address, (table, indices, rows)), *offsets]
        return _Launch(kernel, arrays, (*numbers, *table.strides, rows.strides[-1]))

    def _attention(self, call: Call) -> Task:
        backward = call.op is attention_grad
        options = dict(call.attributes["options"]) if backward else call.attributes
        q, k, v, mask, step, out, log_total, *grads = chain(call.op.spread(call.inputs, call.slots), call.outputs)
        tensors: list[Access] = [q, k, v, q if mask is None else mask, out, log_total, *(grads or [q] * 4)]
        strides = [_broadcast_strides(access, len(q.shape)) for access in tensors]
        strides[5] = (*log_total.strides, 0)
        heads = q.shape[:-2]
        mask_kind = 0 if mask is None else 1 if mask.buffer.dtype.kind == "b" else 2
        numbers = [math.prod(heads), q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1], mask_kind]
        numbers += [options["causal"], options["queries"], options["keep_prob"] < 1, *_dropout(options)]
        arrays = [
            *map(self._arena.address, tensors),
            np.concatenate([_offsets(heads, own) for own in strides]),
            options["place"].indices(),
            self._arena.address(step),
            np.array([options["scale"], 1 / options["keep_prob"]], np.float64),
            self._scratch,
        ]
        macros = {"BACKWARD": int(backward), "BLOCK": _ATTENTION_BLOCK, "PAD": _ATTENTION_PAD}
        kernel = self._compiler.kernel("attention.c", REAL=c_type(q.buffer.dtype), **macros)
        return _Launch(kernel, arrays, numbers + [stride for own in strides for stride in own[-2:]])


def _broadcast_strides(access: Access, rank: int) -> tuple[int, ...]:
    own = (stride if size > 1 else 0 for size, stride in zip(access.shape, access.strides, strict=True))
    return (*[0] * (rank - len(access.shape)), *own)


def _attention_scratch(call: Call) -> int:
    """Enough bytes for the matrices that attention.c carves out, in either direction."""
    q, k, v = call.inputs[:3]
    keys, size, value_size = (n + 2 * _ATTENTION_PAD for n in (k.shape[-2], q.shape[-1], v.shape[-1]))
    elements = keys * (3 * size + 2 * value_size + 1) + _ATTENTION_BLOCK * (2 * keys + 2 * size + value_size)
    return elements * q.buffer.dtype.itemsize


_BINDERS: dict[Op, Callable[[Kernels, Call], Task]] = {
    dropout_gen_mask: Kernels._mask,
    embedding: Kernels._rows,
    add_rows: Kernels._rows,
    attention: Kernels._attention,
    attention_grad: Kernels._attention,
}

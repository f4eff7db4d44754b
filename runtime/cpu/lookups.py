"""Bind look-ups, and the ops that write rows by index, to `c/rows.c`."""

from shardwright.graph.ops.lookup import add_rows
from shardwright.graph.ops.sparse import put_rows
from shardwright.program.instructions import KernelCall
from shardwright.runtime.cpu.launches import Launch, Workshop, offsets, shares
from shardwright.runtime.cpu.numpy_backend import Task
from shardwright.runtime.cpu.printer import c_type

_LEAST_ELEMENTS = 1 << 14  # for a thread


def bind_rows(shop: Workshop, call: KernelCall) -> Task:
    """A table of three dimensions has its rows in runs, which threads share out."""
    table, indices, rows = (*call.inputs, *call.outputs)[:3]
    macros = {"ADDING": int(call.op is add_rows), "PUTTING": int(call.op is put_rows)}
    kernel = shop.compiler.kernel("rows.c", REAL=c_type(table.buffer.dtype), **macros)
    first = call.attributes["place"].offset if "place" in call.attributes else 0
    lines = [axis for axis, size in enumerate(indices.shape) if size != 1]
    count, steps = 1, [x.strides[lines[-1]] if lines else 0 for x in (indices, rows)]
    while lines and [x.strides[lines[-1]] for x in (indices, rows)] == [step * count for step in steps]:
        count *= indices.shape[lines.pop()]
    starts = [offsets([indices.shape[i] for i in lines], [x.strides[i] for i in lines]) for x in (indices, rows)]
    runs, table_run, run = (table.shape[1], table.strides[1], rows.strides[-2]) if len(table.shape) == 3 else (1, 0, 0)
    layout = (table.shape[-1], first, table.shape[0], table.strides[0], table_run, table.strides[-1], run)
    launches, itemsize = [], table.buffer.dtype.itemsize
    for part in shares(runs, shop.parts(rows.distinct_bytes // itemsize, _LEAST_ELEMENTS, runs)):
        moved = zip((table, indices, rows), (table_run, 0, run), strict=True)
        arrays = [shop.address(x) + part.start * stride * itemsize for x, stride in moved]
        numbers = (len(starts[0]), count, *steps, part.stop - part.start, *layout, rows.strides[-1])
        launches.append(Launch(kernel, [*arrays, *starts], numbers))
    return shop.together(launches)

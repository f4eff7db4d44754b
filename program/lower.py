"""From a rank's graph to instructions: expand composites, turn renamings into views, and fuse the rest."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from shardwright.graph.evaluate import expand
from shardwright.graph.floats import full_type, is_half
from shardwright.graph.ir import Constant, Node, Op, Placeholder, State, Value, nodes_of
from shardwright.graph.ops import shapes
from shardwright.graph.ops.attention import attention, attention_grad, attention_score_grad, repeats_of
from shardwright.graph.ops.experts import routed_outer
from shardwright.graph.ops.lookup import add_rows, embedding
from shardwright.graph.ops.matmuls import matmul
from shardwright.graph.ops.pointwise import add, cast
from shardwright.graph.ops.sparse import put_rows
from shardwright.graph.ops.windows import overlap_add, windows
from shardwright.graph.place import merge_runs
from shardwright.graph.signature import Shape
from shardwright.graph.tracing import tracing
from shardwright.program import equivalents, ops
from shardwright.program.backends import INFERENCE, substitute_for
from shardwright.program.fusion import Fuser, can_share_a_loop
from shardwright.program.instructions import Access, Buffer, Instruction, KernelCall, Life
from shardwright.program.target import Target
from shardwright.program.views import View, regroup, without_repeats

_ALIGNED_ROW, _LONG_ROW = 8, 256
_MASK = attention.operands.index("mask")


class Lowering:
    """`kept` values are for the host to read, and `held` ones last too. `passed` ones are stored for later functions,
    and `run` ones are only computed. `shared` has the views of placeholders that other functions read as well.

    A kept value shares its memory with nothing. For a result, that stops it from changing with a weight that
    it is a view of. For gradients, it makes a step's memory at least state plus gradients plus saved
    activations, the sum that the search's bound rests on.
    """

    def __init__(
        self,
        kept: Sequence[Value],
        held: Sequence[Value] = (),
        target: Target = Target.CPU,
        run: Sequence[Value] = (),
        passed: Sequence[Value] = (),
        shared: Mapping[Value, View] = {},
    ) -> None:
        self._target, self._shared = target, shared
        self.borrowed: set[Buffer] = set()
        """The buffers of those `shared` placeholders that it reads."""
        expanded = expand([*kept, *held, *passed, *run], substitute_for(target))
        self._expanded = dict(zip([*kept, *held, *passed], expanded, strict=False))
        self._views: dict[Value, View] = {}
        self._rooms: dict[Value, View] = {}
        self._numbers: dict[tuple[np.dtype, bytes], View] = {}
        self._fuser = Fuser(target)
        self._readers: dict[Value, list[Node | None]] = defaultdict(list)
        nodes, results = self._note_readers(expanded), set(expanded[: len(kept)])
        for node in nodes:
            if node.origin.phase != self._fuser.origin.phase:
                self._fuser.barrier()
            self._fuser.origin = node.origin
            for value, view in zip(node.outputs, self._lower(node), strict=True):
                self._views[value] = self._own(view) if value in results else view
        for value in expanded[len(kept) : len(kept) + len(held)]:
            self._views[value] = view = self._strided(self._view(value))
            view.buffer.life = Life.LASTING
        wanted = {self.view(x).buffer for x in passed}
        self.instructions: list[Instruction] = self._fuser.finish(wanted)
        if target.can.has_libraries:
            self.instructions = equivalents.noted(self.instructions, wanted)

    def _note_readers(self, results: Sequence[Value]) -> list[Node]:
        nodes = nodes_of(results)
        for node in nodes:
            for value in node.inputs:
                self._readers[value].append(node)
        for value in results:
            self._readers[value].append(None)
        return nodes

    def view(self, value: Value) -> View:
        """Of a placeholder, or of a value that is kept, held or passed."""
        return self._view(self._expanded.get(value, value))

    def access(self, value: Value) -> Access:
        return self.view(value).access()

    def _view(self, value: Value) -> View:
        if (view := self._views.get(value)) is not None:
            return view
        if (view := self._shared.get(value)) is not None:
            self.borrowed.add(view.buffer)
        elif isinstance(value, Constant):
            view = self._constant(value.data)
        else:
            view = self._padded(value) if isinstance(value, ops.Passed) else _new(value)
            view.buffer.life = Life.LASTING
            if isinstance(value, State):
                view.buffer.name, view.buffer.on_host = value.name, isinstance(value, ops.HostState)
        return self._views.setdefault(value, view)

    def _constant(self, data: np.ndarray) -> View:
        """Equal numbers share a buffer."""
        view = constant_view(data)
        return view if data.ndim else self._numbers.setdefault((data.dtype, data.tobytes()), view)

    def _lower(self, node: Node) -> Sequence[View]:
        op, inputs = node.op, [self._view(value) for value in node.inputs]
        # A rank with an empty slice computes nothing, but it still joins the collectives.
        if op not in (*ops.COLLECTIVES, *ops.MARKS) and all(0 in value.shape for value in node.outputs):
            return [_new(value) for value in node.outputs]
        if op in _RULES:
            return _RULES[op](self, node, inputs)
        if op.scalar is not None:
            return [self._pointwise(op, inputs, self._padded(node.outputs[0]), fresh=True)]
        if op.reducer is not None:
            return [self._reduce(node, inputs[0])]
        return self._kernel(node, inputs)

    def _pointwise(self, op: Op | None, inputs: Sequence[View], out: View, *, fresh: bool) -> View:
        if not all(view.is_strided for view in inputs) and not can_share_a_loop([*inputs, out], out.shape):
            inputs = [self._strided(view) for view in inputs]
        self._fuser.pointwise(op, inputs, out, fresh=fresh)
        return out

    def _copy(self, view: View) -> View:
        out = View.dense(Buffer(math.prod(view.shape), view.buffer.dtype), view.shape)
        return self._pointwise(None, [view], out, fresh=True) if out.buffer.count else out

    def _strided(self, view: View) -> View:
        return view if view.is_strided and view.buffer.life is not Life.INDEX else self._copy(view)

    def _dense(self, view: View) -> View:
        return view if view.is_dense and view.buffer.life is not Life.INDEX else self._copy(view)

    def _own(self, view: View) -> View:
        """The same elements, dense, in a lasting buffer that holds nothing else."""
        is_own = view.buffer.life is Life.TEMPORARY and view.buffer not in self.borrowed
        if not (is_own and view.is_dense and view.buffer.count == math.prod(view.shape)):
            view = self._copy(view)
        view.buffer.life = Life.LASTING
        return view

    def _reshaped(self, view: View, shape: Shape) -> View:
        return view.reshaped(shape) or View.dense(self._copy(view).buffer, shape)

    def _sliced(self, view: View, axis: int, start: int, stop: int) -> View:
        result = view.sliced(axis, start, stop) or self._copy(view).sliced(axis, start, stop)
        assert result is not None
        return result

    def _reduce(self, node: Node, x: View) -> View:
        (value,), axes = node.outputs, node.attributes["axis"]
        assert node.op.reducer is not None
        if 0 in x.shape:
            return self._constant(np.array(node.op.reducer.identity(value.dtype), value.dtype)).broadcast(value.shape)
        if all(x.shape[axis] == 1 for axis in axes):
            return self._reshaped(x, value.shape)
        out = _new(value)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        self._fuser.reduce(node.op, x, axes, View.dense(out.buffer, shape))
        return out

    def _call(self, node: Node, inputs: Sequence[View], outputs: Sequence[View] | None = None) -> Sequence[View]:
        inputs = [self._strided(view) for view in inputs]
        if (target := node.op.updates) is not None:
            if not (inputs[target].is_dense and self._is_spent(node.inputs[target], inputs[target])):
                inputs[target] = self._copy(inputs[target])
            outputs = [inputs[target]]
        outputs = outputs or [_new(value) for value in node.outputs]
        arrays = (tuple(view.access() for view in views) for views in (inputs, outputs))
        self._fuser.call(KernelCall(node.op, node.slots, node.attributes, next(arrays), next(arrays), node.origin))
        return outputs

    def _is_spent(self, value: Value, view: View) -> bool:
        """Whether nothing else can read a value's buffer, so that its one reader may overwrite it."""
        while len(self._readers[value]) == 1 and value.node and value.node.op.is_view:
            value = value.node.inputs[0]
        own = value.node is not None and not value.node.op.aliases and value.node.op.reducer is None
        is_sum = (
            value.node is not None
            and value.node.op in (ops.overwrite, ops.add_matmul, ops.owned)
            and not view.buffer.name
        )
        return own and len(self._readers[value]) == 1 and (is_sum or view.buffer.life is Life.TEMPORARY)

    def _in_readers_order(self, value: Value, last: Collection[int]) -> View:
        """A new buffer, laid out so that a transpose that follows is dense, if one of `last` stays last."""
        reader = next(iter(self._readers[value]), None)
        if reader is not None and reader.op is shapes.transpose:
            perm = reader.attributes["perm"]
            if perm[-1] - len(perm) in last:
                return self._padded(reader.outputs[0]).transposed(np.argsort(perm).tolist())
        return self._padded(value)

    def _padded(self, value: Value) -> View:
        """A new buffer. cuBLAS is fast only on aligned rows, so long half-precision ones, such as logits', get a gap
        after."""
        if not (
            self._target.can.aligns_half_rows
            and is_half(value.dtype)
            and value.ndim > 1
            and value.shape[-1] >= _LONG_ROW
        ):
            return _new(value)
        *rows, length = value.shape
        room = Value((*rows, length + -length % _ALIGNED_ROW), value.dtype)
        return self._sliced(_new(room), len(rows), 0, length)

    def _matmul(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        """BLAS reads and writes matrices with either dimension dense. The CPU's own kernel also gathers them."""
        if (
            self._target.can.gathers_anywhere
            and not all(map(_is_matrix, inputs))
            and _can_gather(node.outputs[0], inputs)
        ):
            out, (a, b) = self._in_readers_order(node.outputs[0], (-1, -2)), map(_by_runs, inputs)
            out = out._replace(buffer=Buffer(out.buffer.count, full_type(out.buffer.dtype)))
            runs = tuple((len(x.dims[-2]), len(x.dims[-1])) for x in inputs)
            self._fuser.call(
                KernelCall(ops.folded_matmul, (0, 1), {"runs": runs}, (a, b), (out.access(),), node.origin)
            )
            return [self._converted(out, node.outputs[0].dtype)]
        inputs = [view if _is_matrix(view) else self._copy(view) for view in inputs]
        return self._kernel(node, inputs, [self._in_readers_order(node.outputs[0], (-1, -2))])

    def _add_matmul(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        *factors, total = inputs
        return self._call(node, [*(view if _is_matrix(view) else self._copy(view) for view in factors), total], [total])

    def _routed_outer(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        totals = [self._reshaped(x, node.outputs[0].shape) for x in inputs[3:]]
        return self._call(node, [*inputs[:3], *totals], totals)

    def _attention(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        """Heads that share their keys get a dimension of their own, along which the keys have size 1."""
        (q, k, *_), heads = inputs, len(inputs[0].shape) - 3
        is_scores = node.op is attention_score_grad
        results = [_new(x) if is_scores else self._in_readers_order(x, (-1,)) for x in node.outputs]
        if (repeats := repeats_of(q.shape, k.shape)) == 1 or k.shape[heads] == 1:
            return self._kernel(node, inputs, results)

        def grouped(x: View) -> View:
            if not x.shape:
                return x
            size = x.shape[heads]
            parts = (k.shape[heads], repeats) if size == q.shape[heads] else (size, 1)
            return self._reshaped(x, (*x.shape[:heads], *parts, *x.shape[heads + 1 :]))

        scores = (*q.shape[:-1], k.shape[-2])
        operands = (x.broadcast(scores) if slot == _MASK else x for x, slot in zip(inputs, node.slots, strict=True))
        found = self._kernel(node, list(map(grouped, operands)), list(map(grouped, results)))
        return [self._reshaped(x, value.shape) for x, value in zip(found, node.outputs, strict=True)]

    def _kernel(self, node: Node, inputs: Sequence[View], outputs: Sequence[View] | None = None) -> Sequence[View]:
        """A call, in the types that the back end's kernel has."""
        inference = INFERENCE[self._target.device].get(node.op)
        if inference is None:
            return self._call(node, inputs, outputs)
        taken, made = inference(node)
        inputs = [self._converted(self._strided(view), dtype) for view, dtype in zip(inputs, taken, strict=True)]
        views = zip(outputs or map(_new, node.outputs), made, strict=True)
        results = self._call(node, inputs, [x._replace(buffer=Buffer(x.buffer.count, dtype)) for x, dtype in views])
        return [self._converted(view, value.dtype) for view, value in zip(results, node.outputs, strict=True)]

    def _with_equivalent(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        """The op's expansion, which is fused with nothing around it, between two notes."""
        inputs, given = list(map(self._strided, inputs)), [Placeholder("", x.shape, x.dtype) for x in node.inputs]
        self._views.update(zip(given, inputs, strict=True))
        with tracing(follows_extents=False):
            results = expand(node.op.run(given, node.slots, node.attributes), substitute_for(self._target))
        self._fuser.barrier()
        self._fuser.call(equivalents.START)
        for part in self._note_readers(results):
            self._views.update(zip(part.outputs, self._lower(part), strict=True))
        outputs = [self._strided(self._view(x)) for x in results]
        self._fuser.barrier()
        self._fuser.call(equivalents.end_of(node, [x.access() for x in (*inputs, *outputs)]))
        return outputs

    def _converted(self, view: View, dtype: np.dtype) -> View:
        """A strided view's elements in another type, in the order in which they lie in memory."""
        if view.buffer.dtype == dtype:
            return view
        order = sorted(range(len(view.shape)), key=lambda axis: -(view.access().strides[axis] or math.inf))
        source = view.transposed(order)
        out = View.dense(Buffer(math.prod(view.shape), dtype), source.shape)
        if out.buffer.count:
            self._pointwise(cast, [source], out, fresh=True)
        return out.transposed(np.argsort(order).tolist())

    def _iota(self, node: Node, _inputs: Sequence[View]) -> Sequence[View]:
        (value,), place = node.outputs, node.attributes["place"]
        dims = regroup(merge_runs(place.runs), value.shape)
        assert dims is not None
        return [View(Buffer(place.whole, value.dtype, Life.INDEX), place.offset, value.shape, dims)]

    def _unstack(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        axis = node.attributes["axis"]
        x = inputs[0] if len(inputs[0].dims[axis]) <= 1 else self._copy(inputs[0])
        return [self._reshaped(self._sliced(x, axis, i, i + 1), out.shape) for i, out in enumerate(node.outputs)]

    def _concat(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        out, axis, start = self._room_for(node.outputs[0]), node.attributes["axis"], 0
        for view in inputs:
            if (size := view.shape[axis]) and view.buffer is not out.buffer:
                self._pointwise(None, [view], self._sliced(out, axis, start, start + size), fresh=False)
            start += size
        return [out]

    def _room_for(self, joined: Value) -> View:
        """A concatenation that only goes into another, as in padding along several axes, is made in its place there."""
        if joined not in self._rooms:
            reader, *others = self._readers[joined]
            if others or reader is None or reader.op is not shapes.concat:
                self._rooms[joined] = _new(joined)
            else:
                axis = reader.attributes["axis"]
                start = sum(x.shape[axis] for x in itertools.takewhile(lambda x: x is not joined, reader.inputs))
                room = self._room_for(reader.outputs[0])
                self._rooms[joined] = self._sliced(room, axis, start, start + joined.shape[axis])
        return self._rooms[joined]

    def _windows(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        axis, shape = node.attributes["axis"], node.outputs[0].shape
        x = inputs[0] if len(inputs[0].dims[axis]) <= 1 else self._copy(inputs[0])
        return [x.windows(axis, shape[axis], shape[-1], node.attributes["stride"], node.attributes["dilation"])]

    def _overlap_add(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        """One loop for each range of offsets within which the windows do not overlap."""
        (value,), x = node.outputs, self._strided(inputs[0])
        axis, stride, dilation = (node.attributes[name] for name in ("axis", "stride", "dilation"))
        out = self._copy(self._constant(np.zeros((), value.dtype)).broadcast(value.shape))
        targets, apart = (
            out.windows(axis, x.shape[axis], x.shape[-1], stride, dilation),
            stride // math.gcd(stride, dilation),
        )
        for start in range(0, x.shape[-1] if x.shape[axis] else 0, apart):
            target, part = (self._sliced(y, value.ndim, start, min(start + apart, x.shape[-1])) for y in (targets, x))
            self._fuser.barrier()
            self._pointwise(add, [target, part], target, fresh=False)
        self._fuser.barrier()
        return [out]

    def _add_slice(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        (total, part), axis, start = inputs, node.attributes["axis"], node.attributes["start"]
        is_whole = total.buffer.count == math.prod(total.shape) and len(total.dims[axis]) <= 1
        total = total if is_whole and self._is_spent(node.inputs[0], total) else self._copy(total)
        target = self._sliced(total, axis, start, start + part.shape[axis])
        self._pointwise(add, [target, part], target, fresh=False)
        return [total]

    def _embedding(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        """A look-up along an inner axis keeps the order of the axes in memory, and so turns nothing."""
        (table, indices), (value,) = inputs, node.outputs
        runs = self._outer_run(table, 1)
        if runs is None:
            return self._call(node, inputs)
        out = _by_outer_run(Buffer(value.size, value.dtype), indices.shape, runs)
        self._call(node, [self._reshaped(table, (table.shape[0], *runs)), indices], [out])
        return [self._reshaped(out, value.shape)]

    def _add_rows(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        (table, indices, rows), (value,) = inputs, node.outputs
        runs = self._outer_run(rows, len(indices.shape))
        if runs is None or table.buffer.count > 1:
            return self._call(node, inputs)
        out = _by_outer_run(Buffer(value.size, value.dtype), table.shape[:1], runs)
        self._pointwise(None, [self._reshaped(table, out.shape)], out, fresh=False)
        rows = self._strided(self._reshaped(rows, (*indices.shape, *runs)))
        operands = tuple(x.access() for x in (out, self._strided(indices), rows))
        self._fuser.call(KernelCall(node.op, node.slots, node.attributes, operands, operands[:1], node.origin))
        return [self._reshaped(out, value.shape)]

    def _outer_run(self, rows: View, rank: int) -> tuple[int, int] | None:
        """A row as (outer, inner), if the `rank` dimensions that count rows lie between those two in memory."""
        strides, runs = [stride for dim in rows.dims[:rank] for _, stride in dim], rows.dims[-1]
        if not (self._target.can.gathers_anywhere and strides and 0 < len(runs) <= 2 and 0 not in rows.shape):
            return None
        return (runs[0][0], rows.shape[-1] // runs[0][0]) if runs[0][1] > max(strides) > 0 else None

    def _all_reduce(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        x = self._dense(inputs[0])
        return self._call(node, [x], [x] if self._is_spent(node.inputs[0], x) else None)

    def _boundary(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        given = []
        for value, view in zip(node.inputs, inputs, strict=True):
            wanted = self._padded(value)
            is_alike = (view.dims, view.buffer.count) == (wanted.dims, wanted.buffer.count)
            if 0 in value.shape or not is_alike or view.buffer.life is Life.INDEX or view.buffer in self.borrowed:
                view = self._pointwise(None, [view], wanted, fresh=True) if value.size else wanted
            given.append(view)
        self._fuser.barrier()
        return self._call(node, given)

    def _overwrite(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        target, value, _ = inputs
        return [target if value == target else self._pointwise(ops.overwrite, inputs, target, fresh=False)]

    def _end_rounds(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        buffers = dict.fromkeys(x.buffer for x in inputs if x.buffer.life is not Life.INDEX)
        self._fuser.barrier()
        return self._call(node, [View.dense(x, (x.count,)) for x in buffers])

    def _alone(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        return inputs if self._is_spent(node.inputs[0], inputs[0]) else [self._copy(inputs[0])]

    def _send(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        self._fuser.barrier()
        return self._call(node, inputs)


def constant_view(data: np.ndarray) -> View:
    """A broadcast array is stored once."""
    core = without_repeats(data)
    return View.dense(Buffer(core.size, core.dtype, Life.LASTING, core), core.shape).broadcast(data.shape)


def _new(value: Value) -> View:
    return View.dense(Buffer(value.size, value.dtype), value.shape)


def _by_outer_run(buffer: Buffer, rows: Shape, runs: tuple[int, int]) -> View:
    """Of shape (*rows, *runs), with the first of the runs outermost in memory."""
    return View.dense(buffer, (runs[0], *rows, runs[1])).transposed([*range(1, len(rows) + 1), 0, len(rows) + 1])


def _is_matrix(view: View) -> bool:
    if not view.is_strided:
        return False
    runs = sorted((dim[0] for dim in view.dims[-2:] if dim), key=lambda run: run[1])
    return runs[0][1] == 1 and runs[1][1] >= runs[0][0] if len(runs) == 2 else all(stride for _, stride in runs)


def _can_gather(product: Value, operands: Sequence[View]) -> bool:
    return min(product.shape[-2:]) >= ops.LEAST_PACKED_SIDE and all(
        x.buffer.dtype == operands[0].buffer.dtype
        and full_type(x.buffer.dtype) == full_type(product.dtype) in (np.float32, np.float64)
        and x.buffer.life is not Life.INDEX
        and 0 not in x.shape
        and all(len(dim) <= 1 for dim in x.dims[:-2])
        and all(1 <= len(dim) <= ops.MOST_RUNS for dim in x.dims[-2:])
        for x in operands
    )


def _by_runs(view: View) -> Access:
    """With a dimension for each run of its rows and columns."""
    runs = (*view.dims[-2], *view.dims[-1])
    shape, dims = (*view.shape[:-2], *(size for size, _ in runs)), (*view.dims[:-2], *((run,) for run in runs))
    return View(view.buffer, view.offset, shape, dims).access()


Rule = Callable[[Lowering, Node, Sequence[View]], Sequence[View]]

_RULES: dict[Op, Rule] = {
    shapes.identity: lambda self, node, x: x,
    shapes.stop_gradient: lambda self, node, x: x,
    shapes.reshape: lambda self, node, x: [self._reshaped(x[0], node.outputs[0].shape)],
    shapes.transpose: lambda self, node, x: [x[0].transposed(node.attributes["perm"])],
    shapes.broadcast_to: lambda self, node, x: [x[0].broadcast(node.outputs[0].shape)],
    shapes.slice_: lambda self, node, x: [self._sliced(x[0], **node.attributes)],
    shapes.add_slice: Lowering._add_slice,
    embedding: Lowering._embedding,
    add_rows: Lowering._add_rows,
    shapes.unstack: Lowering._unstack,
    shapes.concat: Lowering._concat,
    shapes.iota: Lowering._iota,
    windows: Lowering._windows,
    overlap_add: Lowering._overlap_add,
    put_rows: lambda self, node, x: self._call(node, x, x[:1]),  # into a weight or its state
    matmul: Lowering._matmul,
    **dict.fromkeys(equivalents.WHOLE.values(), Lowering._with_equivalent),
    ops.add_matmul: Lowering._add_matmul,
    **dict.fromkeys((attention, attention_grad, attention_score_grad), Lowering._attention),
    routed_outer: Lowering._routed_outer,
    ops.overwrite: Lowering._overwrite,
    ops.exchange: lambda self, node, x: self._call(node, x[:1], x[1:]),
    ops.all_reduce: Lowering._all_reduce,
    ops.all_to_all: lambda self, node, x: self._call(node, [self._dense(x[0]), x[1]], x[2:]),
    ops.end_rounds: Lowering._end_rounds,
    ops.after: lambda self, node, x: x[:1],
    ops.send: Lowering._send,
    ops.boundary: Lowering._boundary,
    ops.owned: lambda self, node, x: x,
    ops.alone: Lowering._alone,
}
"""The ops that shape memory. Any other op lowers by its record alone."""

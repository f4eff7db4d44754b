"""A program as actions on two streams, with the waits between them. Making this needs no GPU."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from shardwright.graph.ops.products import matmul
from shardwright.program import ops
from shardwright.program.instructions import Action, Buffer, Call, Instruction, Life, Loop, Program, accesses_of
from shardwright.runtime.cuda.batches import Batch, batches, written
from shardwright.runtime.cuda.blas import Product, products
from shardwright.runtime.cuda.kernels import KERNELS
from shardwright.runtime.cuda.launches import Launch, Workspace
from shardwright.runtime.cuda.printer import loop_launches
from shardwright.runtime.cuda.templates import Context
from shardwright.runtime.cuda.traffic import Regular, Swap, Swapper

_MOST_CALL_VARIANTS, _MOST_LOOP_VARIANTS = 8, 32


class Zero(NamedTuple):
    buffer: Buffer


class OnHost(NamedTuple):
    """An op that has neither a kernel nor an expansion runs its NumPy function."""

    call: Call


class Mark(NamedTuple):
    """Notes how far the stream has got."""

    number: int


class Await(NamedTuple):
    """Holds the stream back until the other has passed a mark."""

    number: int


Order = Launch | Product | Zero | OnHost | Swap | Regular | Mark | Await


class _InFlight(NamedTuple):
    mark: int
    read: Buffer
    written: Buffer


def _overlap(a: Buffer, b: Buffer) -> bool:
    return a.life is not Life.INDEX and a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes


class Schedule:
    """`regular` has an entry for each collective: NCCL's form of it, or None for swaps.

    `general` asks for kernels that serve other shapes too (see `sizes.py`). All ranks must pass the same, since it can
    change the order of a sum.

    A collective starts when the compute before it has finished. Compute waits for a collective only when it is about
    to touch memory that the collective writes, or to write memory that the collective reads.
    """

    def __init__(
        self, program: Program, shared_bytes: int, regular: Sequence[Regular | None], general: bool = False
    ) -> None:
        self.orders: list[tuple[Order, bool]] = []
        """Each with whether it is on the traffic stream."""
        self.marks = 0
        self._in_flight: list[_InFlight] = []
        context, planned = Context(Workspace(program.memory), shared_bytes, general), batches(program.instructions)
        local = [x for x in planned if not ops.is_collective(x.instructions[0])]
        self.computed = dict(zip(local, _compute_all(local, context), strict=True))
        """The orders of all but the collectives."""
        staging, forms = Workspace(context.workspace.stop), iter(regular)
        for batch in planned:
            if batch in self.computed:
                self._await(max(map(self._last_in_the_way, batch.instructions)))
                self.orders += [(order, False) for order in self.computed[batch]]
            else:
                call, form = batch.instructions[0], next(forms)
                assert isinstance(call, Call)
                self._send(call, [form] if form else Swapper(call, program.position, staging, general).actions)
        self._await(len(self._in_flight))
        self.memory = staging.stop
        """The bytes of the arena and the workspaces."""

    def _send(self, call: Call, orders: Sequence[Order]) -> None:
        ready, done, self.marks = self.marks, self.marks + 1, self.marks + 2
        self.orders += [(Mark(ready), False), *((order, True) for order in (Await(ready), *orders, Mark(done)))]
        self._in_flight.append(_InFlight(done, call.inputs[0].buffer, call.outputs[0].buffer))

    def _last_in_the_way(self, instruction: Instruction) -> int:
        """How many of the collectives in flight must finish first."""
        touched, changed = ({x.buffer for x in side} for side in (accesses_of(instruction), written(instruction)))
        for count in range(len(self._in_flight), 0, -1):
            other = self._in_flight[count - 1]
            if any(_overlap(x, other.written) for x in touched) or any(_overlap(x, other.read) for x in changed):
                return count
        return 0

    def _await(self, count: int) -> None:
        if count:
            self.orders.append((Await(self._in_flight[count - 1].mark), False))
            del self._in_flight[:count]


def _compute_all(local: Sequence[Batch], context: Context) -> list[Sequence[Order]]:
    """Where one op or loop comes in many shapes, as over packed sequences, they share its general form."""
    orders = [_compute(batch, context) for batch in local]
    families: dict[tuple[Hashable, int], list[int]] = defaultdict(list)
    for i, x in enumerate(() if context.general else (batch.instructions[0] for batch in local)):
        if isinstance(x, Call):
            families[x.op, _MOST_CALL_VARIANTS].append(i)
        # Other ranks may decide otherwise, so a loop with a sum, whose bits depend on its form, is left alone.
        elif not any(line.action in (Action.REDUCE, Action.ACCUMULATE) for line in x.body):
            families[x.body, _MOST_LOOP_VARIANTS].append(i)
    for (_, most), members in families.items():
        if len({tuple(x.source for x in orders[i] if isinstance(x, Launch)) for i in members}) > most:
            for i in members:
                orders[i] = _compute(local[i], context._replace(general=True))
    return orders


def _compute(batch: Batch, context: Context) -> Sequence[Order]:
    if launch := batch.launch():
        return [launch]
    (instruction,) = batch.instructions
    context.workspace.clear()
    if isinstance(instruction, Loop):
        return loop_launches(instruction, context.workspace, context.general)
    if instruction.op is matmul:
        return list(products(instruction)) if instruction.inputs[0].shape[-1] else [Zero(instruction.outputs[0].buffer)]
    kernel = KERNELS.get(instruction.op)
    return kernel(instruction, context) if kernel else [OnHost(instruction)]

"""Functions that are lowered together, such as the parts of a block, and what they take from and give to others."""

import enum
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardwright.graph.ir import Node, Placeholder, State, Value
from shardwright.program import ops
from shardwright.program.calls import Function
from shardwright.program.instructions import Buffer, KernelCall, Life
from shardwright.program.lower import Lowering
from shardwright.program.target import Target
from shardwright.program.views import View


class Role(enum.Enum):
    """What a buffer holds of a value."""

    VALUE = "value"  # an activation, or a parameter's next value
    GRADIENT = "gradient"  # of an activation; or of a weight, from the blocks so far
    TOTAL = "total"  # a weight's gradient over the micro-batches so far, and at last over all ranks
    INDICES = "indices"  # of the rows of a row-sparse total
    WHOLE = "whole"  # a sum over the whole batch, which the first pass adds up
    RESULT = "result"
    RETAINED = "retained"  # an activation that the host may read afterwards
    WATCHED = "watched"  # the same of its gradient
    LOOKED_UP = "looked up"  # the indices of a row-sparse gradient, before equal ones are summed
    ROWS = "rows"
    SQUARES = "squares"  # of a total, summed


SLOTTED = (Role.RESULT, Role.RETAINED, Role.WATCHED, Role.LOOKED_UP, Role.ROWS, Role.SQUARES)
"""All the buffers that calls make in one of these roles, for one value, lie end to end. All squares do."""


class Argument(NamedTuple):
    role: Role
    value: int
    """Its number among the values that the functions are called for."""
    buffer: Buffer


@dataclass(eq=False)
class Code:
    """Parts run in their order here. `takes` and `gives` are by part."""

    parts: dict[Hashable, Function] = field(default_factory=dict)
    takes: dict[Hashable, list[Argument]] = field(default_factory=dict)
    gives: dict[Hashable, list[Argument]] = field(default_factory=dict)
    keeps: list[Argument] = field(default_factory=list)
    """What it makes in memory that lasts."""
    state: list[tuple[str, int, Buffer]] = field(default_factory=list)
    """Of weights: the kind of state, and the weight's number among the values."""
    temporaries: list[Buffer] = field(default_factory=list)
    paths: Sequence[str] = ()
    nodes: Sequence[Node] = ()
    """Those of a shared value that draw."""
    draws: Sequence[tuple[int, int, int]] = ()
    """For each random op: its number among the block's nodes, and the rest of a `Draw`."""
    is_pinned: bool = False
    """Whether it is right only for the micro-batch that was lowered."""


class Draft:
    """`shared` has the views of the placeholders that are the same for all functions."""

    def __init__(self, name: str, values: Sequence[Value], shared: Mapping[Value, View], target: Target) -> None:
        self._name, self._shared, self._target = name, shared, target
        self._numbers = {value: number for number, value in enumerate(values)}
        self._takes: dict[int, list[tuple[Role, int, Value]]] = defaultdict(list)
        self._gives: dict[int, list[tuple[Role, int, Value]]] = defaultdict(list)
        self._keeps: list[tuple[Role, int, Value]] = []
        self._ends: dict[Hashable, Value] = {}
        self.effects: list[Value] = []
        """What must be computed, though nothing reads it."""

    def _number(self, value: Value | None) -> int:
        return -1 if value is None else self._numbers[value]

    def take(self, role: Role, value: Value | None, shape: Sequence[int], dtype: np.dtype, own: bool = False) -> Value:
        """If it is its `own`, nothing else reads the buffer, so the function may overwrite it."""
        argument = (ops.Passed if role in (Role.VALUE, Role.GRADIENT) else Placeholder)(role.value, tuple(shape), dtype)
        self._takes[len(self._ends)].append((role, self._number(value), argument))
        return ops.owned(argument) if own else argument

    def state(self, kind: str, weight: Value, shape: Sequence[int], dtype: np.dtype, on_host: bool = False) -> Value:
        return (ops.HostState if on_host else State)(f"{kind}:{self._numbers[weight]}", tuple(shape), dtype)

    def give(self, role: Role, value: Value, local: Value, own: bool = False) -> None:
        """At the end of the present part. `own` is as the taker has it."""
        self._gives[len(self._ends)].append((role, self._numbers[value], ops.alone(local) if own else local))

    def keep(self, role: Role, value: Value | None, local: Value) -> None:
        self._keeps.append((role, self._number(value), local))

    def end(self, part: Hashable) -> None:
        self._ends[part] = ops.boundary([local for _, _, local in self._gives[len(self._ends)]])

    def lowered(self, paths: Sequence[str] = ()) -> Code:
        kept, run = [local for _, _, local in self._keeps], [*self.effects, *self._ends.values()]
        lowering, code = Lowering(kept, target=self._target, run=run, shared=self._shared), Code(paths=paths)
        code.keeps = [Argument(role, number, lowering.access(x).buffer) for role, number, x in self._keeps]
        parts, body = iter(enumerate(self._ends)), []
        for instruction in lowering.instructions:
            if not (isinstance(instruction, KernelCall) and instruction.op is ops.boundary):
                body.append(instruction)
                continue
            turn, part = next(parts)
            code.parts[part], body = Function(f"{self._name}, {getattr(part, 'value', part)}", body), []
            code.takes[part] = [Argument(role, n, lowering.view(x).buffer) for role, n, x in self._takes[turn]]
            pairs = zip(self._gives[turn], instruction.inputs, strict=True)
            code.gives[part] = [Argument(role, number, x.buffer) for (role, number, _), x in pairs]
        assert not body, "every instruction belongs to a part"
        used = [x for function in code.parts.values() for x in function.buffers]
        buffers = dict.fromkeys([*used, *(x.buffer for given in code.gives.values() for x in given)])
        code.temporaries = [x for x in buffers if x.life is Life.TEMPORARY and x not in lowering.borrowed]
        code.state = [(kind, int(number), x) for x in buffers if x.name for kind, number in [x.name.split(":")]]
        return code

"""Bind functions to the buffers of one micro-batch, and so make calls of them."""

from collections.abc import Hashable, Sequence

from shardwright.graph.ir import Node, Value
from shardwright.program.calls import Call, Draw
from shardwright.program.drafts import SLOTTED, Code, Role
from shardwright.program.instructions import Buffer, Life
from shardwright.program.library import Library

Held = dict[tuple[Role, Value | None], Buffer]


class Linker:
    """For a whole program. It has the buffers that all micro-batches share."""

    def __init__(self, library: Library, seed: int) -> None:
        self.library, self._seed = library, seed
        self.state: dict[str, Buffer] = {}
        self.lasting: Held = {}

    def named(self, kind: str, weight: Value, like: Buffer) -> Buffer:
        name = f"{kind}:{self.library.graph.weights[weight].name}"
        return self.state.setdefault(
            name, Buffer(like.count, like.dtype, Life.LASTING, name=name, on_host=like.on_host)
        )

    def draws(self, code: Code, nodes: Sequence[Node]) -> list[Draw]:
        draws = []
        for number, per_row, whole in code.draws:
            seeds = {**nodes[number].attributes, **self.library.graph.model.seeds(nodes[number], self._seed)}
            draws.append(Draw((seeds["seed0"], seeds["seed1"]), per_row, whole))
        return draws


class Scope:
    """The buffers that pass from call to call. Each call must be made after those that make what it takes."""

    def __init__(self, linker: Linker) -> None:
        self.linker = linker
        self.held: Held = {}
        self.slots: list[tuple[Role, Value | None, Buffer]] = []
        self._shared: set[Code] = set()

    def shared_for(self, call: Call) -> list[Call]:
        """Those that make the shared values which this call is the first to read, and then itself."""
        makers, calls = self.linker.library.globals.makers, []
        for code in (makers[x] for x in call.function.buffers if x in makers):
            if code not in self._shared:
                self._shared.add(code)
                calls += self.shared_for(Call(code.parts[None], draws=self.linker.draws(code, code.nodes)))
        return [*calls, call]


class Instance:
    """Functions that were lowered together, for one block or one weight."""

    def __init__(
        self, scope: Scope, code: Code, values: Sequence[Value], nodes: Sequence[Node] = (), paths: Sequence[str] = ()
    ) -> None:
        self._scope, self._code, self._values, linker = scope, code, [*values, None], scope.linker
        self._paths, self._draws = dict(zip(code.paths, paths, strict=False)), linker.draws(code, nodes)
        self._buffers = {x: Buffer(x.count, x.dtype) for x in code.temporaries}
        self._buffers |= {x: linker.named(kind, values[number], x) for kind, number, x in code.state}
        for role, number, buffer in code.keeps:
            own = Buffer(buffer.count, buffer.dtype, Life.LASTING)
            if role in SLOTTED:
                scope.slots.append((role, self._values[number], own))
            else:
                own = linker.lasting.setdefault((role, self._values[number]), own)
            self._buffers[buffer] = own

    def call(self, part: Hashable) -> list[Call]:
        code, scope, lasting = self._code, self._scope, self._scope.linker.lasting
        for role, number, buffer in code.takes[part]:
            if (key := (role, self._values[number])) not in scope.held and key not in lasting:
                assert role not in (Role.VALUE, Role.GRADIENT), key
                lasting[key] = Buffer(buffer.count, buffer.dtype, Life.LASTING)
            self._buffers[buffer] = scope.held.get(key) or lasting[key]
        for role, number, buffer in code.gives[part]:
            scope.held[role, self._values[number]] = self._buffers.get(buffer, buffer)
        function = code.parts[part]
        return (
            scope.shared_for(Call(function, self._buffers, self._paths, self._draws)) if function.instructions else []
        )

    def calls(self) -> list[Call]:
        return [call for part in self._code.parts for call in self.call(part)]

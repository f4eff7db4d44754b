"""The kinds of kernel that prove themselves one by one, and the forms that take the place of one that fails."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from shardwright.common.errors import ShardwrightError
from shardwright.graph.floats import full_type
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.ops.matmuls import matmul
from shardwright.program import ops
from shardwright.program.instructions import Action, Instruction, KernelCall, Loop, Statement
from shardwright.runtime.cuda.kernels import KERNELS

REPORT = "`shardwright doctor --self-test` prints a report for a bug."


class Form(enum.IntEnum):
    CONSTANT = 0  # with sizes as constants
    GENERAL = 1  # with sizes as arguments
    PLAIN = 2  # the same without tensor cores or asynchronous copies; a matmul is a loop, and loops are not batched
    HOST = 3  # in NumPy


class KernelKind(NamedTuple):
    family: str
    details: tuple[Any, ...] = ()

    def __str__(self) -> str:
        shown = ", ".join(str(x) for x in self.details if x)
        return f"{self.family} ({shown})" if shown else self.family


class Trial(NamedTuple):
    kind: KernelKind
    form: Form


LOOPS, FUNCTION, CUBLAS = "fused loops", "function", "cuBLAS"
BATCHED, HOST_MEMORY, GRAPH = KernelKind("batched loops"), KernelKind("host memory"), KernelKind("CUDA graph")
_ONLY_ON_THE_GPU = (LOOPS, FUNCTION, CUBLAS, BATCHED.family, HOST_MEMORY.family)  # NumPy would take for ever


def attention_details(call: KernelCall) -> tuple[Any, ...]:
    """All that chooses among the instances of the template."""
    options = dict(call.attributes["options"]) if call.op is attention_grad else call.attributes
    q, _, v, mask, *_ = call.op.spread(call.inputs, call.slots)
    flags = ("causal" * bool(options["causal"]), "dropout" * (options["keep_prob"] < 1))
    return q.buffer.dtype.name, q.shape[-1], v.shape[-1], *flags, "" if mask is None else mask.buffer.dtype.name


@lru_cache(maxsize=1 << 12)
def _kinds_in(body: tuple[Statement, ...]) -> tuple[KernelKind, ...]:
    """A user's own function is left out, since nothing says for which numbers it is meant."""
    found = []
    for line in body:
        if line.action in (Action.LOAD, Action.STORE):
            found.append(KernelKind(LOOPS, (line.dtype.name,)))
        elif line.op and line.op.function.__module__.startswith("shardwright."):
            types = (full_type(x.dtype).name for x in (*(body[i] for i in line.arguments), line))
            found.append(KernelKind(FUNCTION, (line.op.name, *types)))
    return tuple(dict.fromkeys(found))


def kinds_of(instruction: Instruction) -> Sequence[KernelKind]:
    if isinstance(instruction, Loop):
        return [*_kinds_in(instruction.body), *[HOST_MEMORY] * any(x.buffer.on_host for x in instruction.accesses)]
    op, types = instruction.op, [x.buffer.dtype.name for x in chain(instruction.inputs, instruction.outputs)]
    if ops.is_collective(instruction):  # loops pack its pieces and add them up
        return [KernelKind(LOOPS, (types[0],))]
    if op in (matmul, ops.add_matmul):
        return [KernelKind(CUBLAS, (types[0], types[-1]))]
    if op in (attention, attention_grad):
        return [KernelKind(op.name, attention_details(instruction))]
    return [KernelKind(op.name, (types[0], instruction.attributes.get("reduction", "")))] if op in KERNELS else []


class FormChooser:
    """`faults` says why some trials failed, on any rank. `used` gets those on which the choices rest."""

    def __init__(self, faults: Mapping[Trial, str] = {}, first: Form = Form.CONSTANT) -> None:
        self._faults, self._first = faults, first
        self.used: dict[Trial, None] = {}

    def form_for(self, kinds: Iterable[KernelKind], general: bool) -> Form:
        kinds, fault = list(kinds), None
        for form in list(Form)[max(self._first, general) : Form.HOST]:
            trials = [Trial(kind, form) for kind in kinds]
            if (fault := next((x for x in trials if x in self._faults), None)) is None:
                self.used.update(dict.fromkeys(trials))
                return form
        if fault is not None and fault.kind.family in _ONLY_ON_THE_GPU:
            raise ShardwrightError(
                f"no form of {fault.kind} passes the self-test on this job's GPUs: {self._faults[fault]}. Try another "
                f'GPU or driver, or pass device="cpu". {REPORT}'
            )
        return Form.HOST

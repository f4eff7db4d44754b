"""Run every kind of trial afresh, for `shardwright doctor --self-test`."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from shardwright.common.errors import ShardwrightError
from shardwright.graph.floats import as_dtype, full_type
from shardwright.graph.ir import OPS, Placeholder
from shardwright.graph.ops.attention import attention, attention_grad
from shardwright.graph.ops.convolution import CONVOLUTIONS
from shardwright.graph.tracing import tracing
from shardwright.program.lower import Lowering
from shardwright.program.target import Target
from shardwright.runtime.cuda import forms
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.forms import Form, KernelKind, Trial
from shardwright.runtime.cuda.kernels import KERNELS
from shardwright.runtime.cuda.selftest import traffic
from shardwright.runtime.cuda.selftest.verdicts import verdicts
from shardwright.runtime.cuda.vendor import cudnn, sites
from shardwright.runtime.cuda.vendor.calls import NotOffered
from shardwright.runtime.job.world import World

FLOATS, HEAD_SIZES = ("float32", "bfloat16", "float16"), (64, 128)


def _functions() -> Iterator[KernelKind]:
    """Each built-in one, on float32 and on integers, as far as it takes them."""
    for op, dtype in itertools.product([x for x in OPS.values() if x.public and (x.scalar or x.reducer)], ("f", "l")):
        with suppress(ShardwrightError, TypeError), tracing(follows_extents=False):
            result = op(*(Placeholder("", (2, 2), as_dtype(dtype)) for _ in op.operands))
            found = (kind for x in Lowering([result], target=Target.CUDA).instructions for kind in forms.kinds_of(x))
            yield from [kind for kind in found if kind.family == forms.FUNCTION]


def all_kinds() -> Iterator[KernelKind]:
    yield from (KernelKind(forms.LOOPS, (dtype,)) for dtype in (*FLOATS, "float64", "int64", "bool"))
    yield from (*_functions(), forms.BATCHED, forms.HOST_MEMORY, forms.GRAPH)
    for op in (x for x in KERNELS if x not in (attention, attention_grad)):
        types = ("int64",) if "step" in op.operands else FLOATS
        yield from (KernelKind(op.name, (dtype, "max" * (op.name == "fold_rows"))) for dtype in types)
    for dtype in FLOATS:
        is_half = dtype != "float32"
        for result in dict.fromkeys((dtype, full_type(as_dtype(dtype)).name)):
            yield from (KernelKind(x, (dtype, result)) for x in (forms.CUBLAS, sites.MATMUL, *[sites.FLOAT8] * is_half))
        yield from (KernelKind(sites.EPILOGUE, (dtype, name)) for name in ("BIAS", "GELU_BIAS", "GELU_AUX_BIAS"))
        yield from (KernelKind(sites.CONVOLUTION, (op.name, dtype, 2, "")) for op in CONVOLUTIONS)
        for op in (attention, attention_grad):
            yield KernelKind(op.name, (dtype, HEAD_SIZES[0], HEAD_SIZES[0], "", "dropout", "bool"))
            masked = (dtype, HEAD_SIZES[0], HEAD_SIZES[0], "", "", "bool")
            for details in (*((dtype, size, size, "causal", "", "") for size in HEAD_SIZES), masked):
                yield from (KernelKind(op.name, details), *[KernelKind(sites.ATTENTION, (op.name, *details))] * is_half)


def report(device: Device, world: World) -> tuple[list[str], bool]:
    """Its lines, and whether nothing failed. The verdicts replace those in the cache. Every rank must call this."""
    start, trials = time.perf_counter(), [Trial(x, form) for x in all_kinds() for form in (Form.CONSTANT, Form.GENERAL)]
    own, _ = world.together("doctor", lambda: verdicts(device).of(trials, again=True))
    lines, failures = [f"Self-test of {device.gpu.name}, with {device.versions()}"], []
    with suppress(NotOffered):
        lines[0] += f", {cudnn.version(device)}"
    for family in dict.fromkeys(x.kind.family for x in trials):
        found = [x for trial, x in own.items() if trial.kind.family == family]
        missing = Counter(x.fault for x in found if x.is_missing)
        outcome = f"{sum(not x.fault for x in found)} of {len(found)} passed"
        lines.append(f"  {family:<22}{outcome}" + "".join(f"; {n} left out: {why}" for why, n in missing.items()))
    wrong = [f"{x.kind}, {x.form.name.lower()} form: {y.fault}" for x, y in own.items() if y.fault and not y.is_missing]
    for rank, theirs in enumerate(world.gather(wrong)):
        failures += [f"on rank {rank}, {line}" for line in theirs]
    if world.size > 1:
        transport = traffic.transport_for(device, world)
        fault, (kind, reason, _) = traffic.fault_of(transport, device, world), transport.choice
        lines.append(f"  {kind.value:<22}{'failed' if fault else 'passed'} on {world.size} ranks")
        failures += [f"{kind.value}: {fault}"] * bool(fault) + [reason] * ("self-test" in reason)
    lines += [f"FAILED: {line}" for line in failures]
    return [*lines, f"{len(failures) or 'No'} failures, in {time.perf_counter() - start:.0f} s."], not failures

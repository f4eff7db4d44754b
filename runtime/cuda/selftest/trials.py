"""Run a trial's cases on the GPU, and compare their results with NumPy's."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardwright.graph.floats import kind_of
from shardwright.program.build import single_function
from shardwright.program.instructions import Access, Buffer, Life
from shardwright.program.program import Program
from shardwright.program.target import Target
from shardwright.runtime.cuda.binding import LocalCommand, bind_alone
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.forms import GRAPH, FormChooser, Trial
from shardwright.runtime.cuda.memory import DeviceArena, new_store
from shardwright.runtime.cuda.schedule import StreamSchedule
from shardwright.runtime.cuda.selftest.cases import Case, cases
from shardwright.runtime.cuda.vendor import sites
from shardwright.runtime.cuda.vendor.calls import NotOffered, Setting
from shardwright.strategies.layout import Position

_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""Shares of an element's size plus a typical one's. That of float32 is too tight for TF32."""
_FLOAT8_TOLERANCE = 0.2
OF_LIBRARIES = (sites.MATMUL, sites.EPILOGUE, sites.FLOAT8, sites.ATTENTION, sites.CONVOLUTION)


class ReadyCase(NamedTuple):
    case: Case
    program: Program
    memory: int
    commands: list[LocalCommand]
    library_bytes: int


def prepared(trial: Trial, device: Device) -> list[ReadyCase]:
    return [_prepared(trial, case, device) for case in cases(trial.kind)]


def _prepared(trial: Trial, case: Case, device: Device) -> ReadyCase:
    step = Access(Buffer(1, np.dtype(np.int64), Life.LASTING), 0, (), ())
    inputs, outputs = ({str(i): x for i, (x, _) in enumerate(side)} for side in (case.given, case.expected))
    alone = Position.of_rank((1, 1), 0)
    program = single_function(case.instructions, alone, step, Target.CUDA, inputs=inputs, outputs=outputs)
    schedule = StreamSchedule(program, device.shared_bytes, None, chooser=FormChooser(first=trial.form))
    setting = Setting.of(device, bool(trial.form))
    own: list[Iterable[object]] = [[command] for command, _ in schedule.commands]
    if trial.kind.family in OF_LIBRARIES:
        found = sites.sites(schedule, trial.kind.family == sites.FLOAT8)
        pairs = [
            (site, fitting[0]) for site in found if (fitting := [x for x in site.candidates if x.kind == trial.kind])
        ]
        if not pairs:
            raise NotOffered("no call has this form")
        for site, candidate in pairs:
            for number in site.commands:
                own[number] = candidate.commands(site.call, setting) if number == site.commands[-1] else []
    commands = [x for listed in own for x in listed if isinstance(x, LocalCommand)]
    return ReadyCase(case, program, schedule.memory, commands, setting.workspace.stop - setting.workspace.start)


def difference(found: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
    """Empty if there is none to speak of."""
    if kind_of(expected.dtype) == "f":
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        sizes = np.abs(expected[np.isfinite(expected)])
        typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0
        is_wrong = ~np.isclose(found, expected, tolerance, 1.5 * tolerance * typical, equal_nan=True)
    else:
        is_wrong = found != expected
    if not is_wrong.any():
        return ""
    first = f"{found[is_wrong][0]:.6g} for {expected[is_wrong][0]:.6g}"
    return f"{is_wrong.sum()} of {is_wrong.size} results differ from NumPy's, such as {first}"


def fault_in(trial: Trial, ready: ReadyCase, device: Device) -> str:
    """Empty if it passes."""
    with device.needing(ready.memory):
        arena = DeviceArena(device, ready.program, ready.memory, new_store(device), object)
        arena.reserve_for_libraries(ready.library_bytes)
        for access, x in ready.case.given:
            with arena.filling(access) as array:
                array[...] = x
        run = bind_alone(ready.commands, device, arena)
        if trial.kind == GRAPH:
            device.runtime.graphLaunch(graph := device.captured(run), device.compute)
            device.runtime.streamSynchronize(device.compute)
            device.runtime.graphExecDestroy(graph)
        else:
            run()
        results = [(arena.read(access), x) for access, x in ready.case.expected]
    tolerance = max(_TOLERANCES.get(x.dtype.name, 0) for _, x in (*ready.case.given, *ready.case.expected))
    tolerance = _FLOAT8_TOLERANCE if trial.kind.family == sites.FLOAT8 else tolerance
    return next(filter(None, (difference(found, x, tolerance) for found, x in results)), "")

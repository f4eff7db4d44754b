"""Run another program, or a command, with an emulated GPU on each rank: `emulated.py SETTING PROGRAM ...`."""

import os
import runpy
import sys
from pathlib import Path

import pytest
from support.cuda import in_form
from support.emulator import Emulator
from support.emulator.mpi import without_reductions_on_gpus

import shardwright as sw
from shardwright.launch.cli import app as cli
from shardwright.runtime.cuda.selftest import traffic, verdicts
from shardwright.runtime.cuda.vendor import choices
from shardwright.runtime.job.world import world

_, setting, program, *arguments = sys.argv
own, everyones = [b"%d" % sw.rank()], [b"%d" % rank for rank in range(sw.world_size())]
visible = {
    "all-visible": everyones,
    "shared": [b"one"],
    "shared-cuda-aware": [b"one"],
    "none-on-1": own[sw.rank() == 1 :],
}
if setting in ("nccl-adds-wrongly", "new"):  # a GPU that no kept verdict is about
    own = [os.urandom(8)]
emulator = Emulator(visible.get(setting, own))
emulator.install(pytest.MonkeyPatch(), has_nccl=setting != "no-nccl", cuda_aware=setting == "shared-cuda-aware")
emulator.nccl.refuses, emulator.nccl.has_no_network = setting == "nccl-fails", setting == "no-network"
if setting == "shared-cuda-aware":
    world()._comm = without_reductions_on_gpus(world().communicator, emulator.runtime)
if setting == "general":
    in_form(pytest.MonkeyPatch(), "general")
if setting == "libraries":  # each call that a library has is made by it
    emulator.runtime.name += b" with libraries"
    choices.LEAST_MULTIPLICATIONS, choices.KernelChoices._fastest = 1, lambda _, site, *__: site.candidates[0].name
if setting == "old-nccl":
    emulator.nccl.version = 22500
emulator.nccl.adds_wrongly = setting == "nccl-adds-wrongly"


def uncounted(trial):
    def run(*arguments):
        counters = [(x, x.copy()) for x in (emulator.nccl.calls, emulator.runtime.calls)]
        fault = trial(*arguments)
        for counter, before in counters:
            counter &= before
        return fault

    return run


traffic.fault_of, verdicts.fault_in = uncounted(traffic.fault_of), uncounted(verdicts.fault_in)
sys.argv = [program, *arguments]
if program == "shardwright":
    cli.app(arguments, standalone_mode=False, obj=arguments)
else:
    runpy.run_path(str(Path(__file__).with_name(f"{program}.py")), {"emulator": emulator}, "__main__")
if sw.rank() == sw.world_size() - 1:
    print("done on GPU", emulator.runtime.current, "with", *sorted(emulator.nccl.calls + emulator.runtime.calls))

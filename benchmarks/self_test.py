"""What the self-test adds to a first run on a GPU, as far as that can be measured without one.

    python benchmarks/self_test.py

It times the making of the trials with NumPy's results, and the real NVRTC on their kernels, on one core. A card adds
the trials' own small launches, and the time that cuDNN takes to build its plans. A later run only reads the verdicts.
"""

import sys
import time
from pathlib import Path

import pytest
import torch
from breadth_models import MODELS
from harness import conclude, table
from workloads import Workload, gpt2_small, resnet50

import shardwright as sw
from shardwright.runtime.cuda.compiler import compile_kernels
from shardwright.runtime.cuda.device import device_for
from shardwright.runtime.cuda.forms import Form, Trial
from shardwright.runtime.cuda.launches import CudaLaunch
from shardwright.runtime.cuda.selftest.trials import prepared
from shardwright.runtime.cuda.selftest.verdicts import Verdicts
from shardwright.runtime.cuda.vendor.sites import sites

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.cuda import schedule_for
from support.emulator import Emulator

ROWS = ("Trials", "Kernels", "First run, s", "Later run, s")


def measure(workload: Workload) -> tuple[int, int, float, float]:
    schedule = schedule_for(*workload, optimizer=sw.optim.AdamW(), dtype="bfloat16", memory_limit="1TiB")
    of_libraries = (Trial(x.kind, Form.CONSTANT) for site in sites(schedule, False) for x in site.candidates)
    trials = list(dict.fromkeys([*schedule.chooser.used, *of_libraries]))
    with pytest.MonkeyPatch.context() as patch:
        Emulator().install(patch)
        Verdicts(device := device_for(0)).of(trials)
        start = time.perf_counter()
        Verdicts(device).of(trials)
        later, start = time.perf_counter() - start, time.perf_counter()
        commands = [x for trial in trials for case in prepared(trial, device) for x in case.commands]
    sources = dict.fromkeys(x.source for x in commands if isinstance(x, CudaLaunch))
    compile_kernels({f"kernel{i}": source for i, source in enumerate(sources)}, 90)
    return len(trials), len(sources), time.perf_counter() - start, later


if __name__ == "__main__":
    torch.manual_seed(0)
    found = {x.__name__: measure(x()) for x in (MODELS["llama"], gpt2_small, MODELS["mixtral"], resnet50)}
    print(table(dict(zip(ROWS, zip(*found.values(), strict=True), strict=True)), list(found)))
    conclude({"under 10 s": all(x[2] < 10 for x in found.values())})

"""Jobs under a real Slurm, on one node."""

import json
import os
import re
import sys

import pytest
from support.hosts import OPEN_MPI, WHEEL, needs_open_mpi
from support.jobs import PROGRAMS, shardwright
from support.slurm import slurm, wait_for

pytestmark = pytest.mark.slow

PLACED = (PROGRAMS / "placed.py", 8, "", "tensor")
SHARDWRIGHT = (sys.executable, "-m", "shardwright")


@pytest.fixture(scope="module")
def on_node():
    with slurm() as run:
        yield run


@pytest.mark.parametrize(("mpi", "vendor"), [("pmi2", "MPICH"), pytest.param("pmix", "Open MPI", marks=needs_open_mpi)])
def test_srun_makes_one_job(on_node, mpi, vendor):
    found = json.loads(on_node("srun", "-n", 3, f"--mpi={mpi}", sys.executable, *PLACED, env=WHEEL).stdout)
    alone = json.loads(shardwright("run", *PLACED).stdout)
    assert found["vendor"] == [vendor] * 3
    assert found["tensor"]["losses"] == pytest.approx(alone["tensor"]["losses"], rel=1e-5)


@pytest.mark.parametrize(("mpi", "library"), [("none", WHEEL), pytest.param("pmi2", OPEN_MPI, marks=needs_open_mpi)])
def test_tasks_that_cannot_be_joined_stop(on_node, tmp_path, mpi, library):
    words = ("srun", "-n", 2, f"--mpi={mpi}", *SHARDWRIGHT, "train", "--output", "run")
    done = on_node(*words, env=library, cwd=tmp_path, expect=None)
    assert done.returncode and "srun --mpi=pmi2" in done.stderr and not done.stdout and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("library", "vendor"), [(WHEEL, "MPICH"), pytest.param(OPEN_MPI, "Open MPI", marks=needs_open_mpi)]
)
def test_our_own_launcher_works_inside_a_single_task(on_node, library, vendor):
    done = on_node("srun", "-n", 1, "--mpi=pmix", *SHARDWRIGHT, "run", "-n", 2, *PLACED, env=library)
    assert json.loads(done.stdout)["vendor"] == [vendor] * 2


_MODEL = """
import itertools, os, time
import numpy as np
import shardwright as sw

class Model(sw.nn.Module):
    def __init__(self):
        self.layer = sw.nn.Linear(4, 4)

    def forward(self, x):
        return sw.ops.square(self.layer(x) - 1).mean()

def batches():
    for index in itertools.count():
        time.sleep(0.1 * ("SLURM_JOB_ID" in os.environ))
        yield (np.random.default_rng(index).normal(size=(4, 4)).astype(np.float32),)

def make():
    return Model(), batches()
"""
_BATCH = """#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --signal=USR1@30
#SBATCH --requeue
#SBATCH --time=2
#SBATCH --output=log
#SBATCH --open-mode=append

srun --mpi=pmi2 --kill-on-bad-exit {train} --output run --resume
code=$?
echo "exit code $code"
if [ $code = 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
"""


def test_a_job_that_is_warned_of_its_time_limit_saves_and_goes_on_when_requeued(on_node, tmp_path):
    """Slurm itself sends the signal, up to a minute before the 30 s that are asked for."""
    (tmp_path / "model.py").write_text(_MODEL)
    train = (*SHARDWRIGHT, "train", "model.py:make", "--device", "numpy", "--plan", "data", "--json")
    (tmp_path / "job.sh").write_text(_BATCH.format(train=" ".join(train) + " --steps 1000000"))
    log = tmp_path / "log"
    log.touch()
    job = on_node("sbatch", "--parsable", "job.sh", env=WHEEL, cwd=tmp_path).stdout.strip()
    wait_for(
        lambda: re.search(r'exit code (?!75)|exit code 75.*"loss".*\n', log.read_text(), re.S), 400, "a second start"
    )
    on_node("scancel", job)
    runs = [re.findall(r'^\{"step".*\}$', part, re.M) for part in log.read_text().split("exit code 75")]
    assert len(runs) > 1, log.read_text()[-3000:]
    found = [json.loads(line) for line in runs[0] + runs[1][:1]]
    unbroken = on_node(*train, "--steps", len(found), cwd=tmp_path).stdout.splitlines()
    assert [line["step"] for line in found] == list(range(1, len(found) + 1))
    assert [line["loss"] for line in found] == pytest.approx([json.loads(x)["loss"] for x in unbroken], rel=1e-4)

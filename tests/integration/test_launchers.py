"""Jobs under other launchers than our own, and ranks that are not dealt host by host."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.hosts import OPEN_MPI, PRETENDED_HOSTS, WHEEL, needs_open_mpi
from support.jobs import PROGRAMS, command, shardwright, slow

PLACED = PROGRAMS / "placed.py"
MPIRUN = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 2)
HYDRA = Path(sys.prefix, "bin", "mpiexec.hydra")
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
PMIX = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"}


@needs_open_mpi
def test_open_mpis_launcher_gets_its_own_library():
    """Through a shell, as when an op's script stands between the launcher and the rank."""
    words = (*MPIRUN, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, PLACED, 8, "", "tensor")
    found = json.loads(command(*words, env=WHEEL).stdout)
    assert found["vendor"] == ["Open MPI"] * 2 and found["first_on_host"] == [0, 0]
    assert found["tensor"]["losses"] == sorted(found["tensor"]["losses"], reverse=True)


@pytest.mark.slow
@needs_open_mpi
def test_a_script_may_import_mpi4py_after_shardwright():
    code = "import shardwright as sw; from mpi4py import MPI; assert MPI.COMM_WORLD.size == sw.world_size() == 2"
    command(*MPIRUN, sys.executable, "-c", code, env=WHEEL)


@pytest.mark.slow
def test_a_sites_mpich_gets_its_own_library_even_inside_an_srun(tmp_path):
    wheel = Path(sys.prefix)
    shutil.copytree(wheel / "lib" / "mpich", tmp_path / "lib" / "mpich")
    (tmp_path / "bin").mkdir()
    for file in ("bin/mpiexec.hydra", "bin/hydra_pmi_proxy", "lib/libmpi.so.12"):
        shutil.copy(wheel / file, tmp_path / file)
    done = command(tmp_path / "bin/mpiexec.hydra", "-n", 2, sys.executable, PLACED, 8, "", env=WHEEL | PMIX)
    assert json.loads(done.stdout)["library"] == [str(tmp_path / "lib/libmpi.so.12")] * 2


@pytest.mark.parametrize(
    "variables",
    [
        WHEEL | SRUN,
        WHEEL | SRUN | PMIX,
        slow(WHEEL | PMIX),
        slow(WHEEL | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}),
        pytest.param(OPEN_MPI | SRUN, marks=[pytest.mark.slow, needs_open_mpi]),
    ],
    ids=" ".join,
)
def test_processes_that_cannot_be_joined_stop_before_they_write(tmp_path, variables):
    done = shardwright("train", "--output", "run", env=variables, cwd=tmp_path, expect=2)
    assert all(remedy in done.stderr for remedy in ("srun --mpi=pmi2", "srun --mpi=pmix", "MPI4PY_LIBMPI"))
    assert not done.stdout and not os.listdir(tmp_path)


@pytest.mark.slow
@needs_open_mpi
@pytest.mark.parametrize(
    ("launcher", "variables", "message"),
    [
        (MPIRUN, {"MPI4PY_LIBMPI": f"{sys.prefix}/lib/libmpi.so.12"}, "an MPICH that does not"),
        ((HYDRA, "-n", 2), OPEN_MPI, "the library is Open MPI"),
        ((HYDRA, "-n", 2), WHEEL | {"MPI4PY_MPIABI": "openmpi"}, "Unset MPI4PY_MPIABI"),
    ],
)
def test_a_chosen_library_that_does_not_fit_the_launcher_is_refused(launcher, variables, message):
    done = command(*launcher, sys.executable, "-m", "shardwright", "train", env=variables, expect=None, timeout=60)
    assert done.returncode and message in done.stderr and not re.search("Traceback|MPI_Init", done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [4, 8])
def test_one_stage_boundary_crosses_hosts_that_were_dealt_ranks_in_turn(ranks):
    found = json.loads(shardwright("run", "-n", ranks, PLACED, 8, "", "pipeline", env=PRETENDED_HOSTS).stdout)
    assert found["launchers_rank"] == [*range(0, ranks, 2), *range(1, ranks, 2)]
    assert f"{ranks} stages" in found["pipeline"]["plan"]  # stage i is on rank i
    assert found["first_on_host"] == [0] * (ranks // 2) + [ranks // 2] * (ranks // 2)


def doctor(*words, **variables):
    text = shardwright("doctor", *words, env=variables).stdout
    return {part.split()[0]: part for part in re.split(r"\n(?=\S)", text)}


def test_doctor_tells_of_the_launcher_the_hosts_and_the_cores():
    found = doctor("-n", 3, OMP_NUM_THREADS="999", **PRETENDED_HOSTS)
    assert "MPICH" in found["MPI"] and "hydra_pmi_proxy, which speaks PMI" in found["Launcher"]
    assert re.search(r"\(2 ranks\), .* \(1 rank\); ranks are numbered host by host", found["Hosts"])
    assert "999 threads for this rank" in found["Cores"] and "Remedy: Lower or unset OMP" in found["Cores"]

"""Run a job that goes wrong, and see that it ends soon and leaves nothing behind."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

NOTES = "TEST_NOTES"


def leave_note():
    """In a rank: the time, its process, and the shared memory that it has mapped."""
    maps = Path("/proc/self/maps")
    files = re.findall(r"/dev/shm/\S+", maps.read_text() if maps.exists() else "")
    rank = os.environ.get("PMI_RANK") or os.environ.get("PMIX_RANK", "0")
    draft = Path(os.environ[NOTES], f"{rank}.draft")
    draft.write_text(json.dumps({"time": time.time(), "pid": os.getpid(), "files": files}))
    draft.rename(draft.with_suffix(".note"))


def notes(folder, count=1):
    """By rank, once there are so many."""
    deadline = time.monotonic() + 120
    while len(files := list(folder.glob("*.note"))) < count:
        assert time.monotonic() < deadline, "the ranks left no notes"
        time.sleep(0.02)
    return {int(file.stem): json.loads(file.read_text()) for file in files}


def processes_of(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.create_time() >= psutil.Process().create_time() and process.environ().get(NOTES) == str(folder):
                found.append(process)
    return found


def assert_nothing_is_left(folder):
    deadline = time.monotonic() + 10
    while (left := processes_of(folder)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    assert not left
    assert not [file for note in notes(folder, 0).values() for file in note["files"] if os.path.exists(file)]


def launch_words(launcher, ranks):
    """Up to the script. "careless" leaves the other ranks alone when one dies, as srun does."""
    if launcher == "run":
        return [sys.executable, "-m", "shardwright", "run", "-n", ranks]
    if launcher == "open_mpi":
        return ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", ranks, sys.executable]
    hydra = Path(sys.executable).with_name("mpiexec.hydra")
    return [hydra, *["-disable-auto-cleanup"] * (launcher == "careless"), "-n", ranks, sys.executable]


@contextmanager
def job(launcher, ranks, folder, *words, env=None):
    from support.jobs import started  # it imports pytest, which ranks can do without

    library = {} if launcher == "run" else {"MPI4PY_LIBMPI": "libmpi.so.40" * (launcher == "open_mpi")}
    with started(*launch_words(launcher, ranks), *words, env={NOTES: str(folder)} | library | (env or {})) as process:
        yield process
    assert_nothing_is_left(folder)


def outcome(process):
    out, err = process.communicate(timeout=120)
    done = subprocess.CompletedProcess(process.args, process.returncode, out, err)
    done.time = time.time()
    return done


def finished(launcher, ranks, folder, *words, env=None):
    with job(launcher, ranks, folder, *words, env=env) as process:
        return outcome(process)

"""Start real ranks, under a time limit."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests" / "integration" / "programs"


def slow(*values):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def command(*words, timeout=240, env=None, cwd=None, expect=0, inherit=True):
    paths = {"PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in ("", "tests", "benchmarks"))}
    environment = (os.environ | paths if inherit else {}) | (env or {})
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([str(word) for word in words], text=True, env=environment, cwd=cwd, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except BaseException:
            for started in [*psutil.Process(process.pid).children(recursive=True), process]:
                started.send_signal(signal.SIGKILL)
            raise
    done = subprocess.CompletedProcess(words, process.returncode, out, err)
    assert expect is None or done.returncode == expect, f"exit {done.returncode}\n{out[-3000:]}\n{err[-6000:]}"
    return done


def shardwright(*words, **options):
    return command(sys.executable, "-m", "shardwright", *words, **options)


def on_ranks(ranks, program, *arguments, **options):
    """Run one of the programs, which assert for themselves and print "done" from rank 0 at their end."""
    done = shardwright("run", "-n", ranks, PROGRAMS / f"{program}.py", *arguments, **options)
    assert done.returncode or "done" in done.stdout
    return done

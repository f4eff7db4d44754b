"""Start real ranks, under a time limit."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests" / "integration" / "programs"


def slow(*values):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


@contextmanager
def started(*words, env=None, cwd=None, inherit=True):
    """A running command, in a process group of its own. If the block fails, all that it has started is killed."""
    paths = {"PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in ("", "tests", "benchmarks"))}
    environment = (os.environ | paths if inherit else {}) | (env or {})
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    words = [str(word) for word in words]
    with subprocess.Popen(words, text=True, env=environment, cwd=cwd, process_group=0, **pipes) as process:
        try:
            yield process
        except BaseException:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            process.kill()
            raise


def command(*words, timeout=240, expect=0, **options):
    with started(*words, **options) as process:
        out, err = process.communicate(timeout=timeout)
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

"""Check a GPU in under ten minutes, and write all that was found to one file. `make gpu-check` runs this.

Each stage is a process with a time limit, so one that fails, crashes or hangs does not stop the others. What a stage
leaves of its time goes to those after it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]
MODELS = ("gpt2", "llama_1b_2048", "llama_1b_8192", "resnet50", "lora_8b")
_MOST_CHARACTERS = 40_000


class Stage(NamedTuple):
    name: str
    share: float
    """Of the time."""
    words: Sequence[str]


def stages(toy: bool) -> list[Stage]:
    workers = "0" if toy else str(min(len(psutil.Process().cpu_affinity()), 8))
    chosen = ("-m", "gpu", "-k", "flags_that_leave") if toy else ("-m", "gpu and not slow")
    tests = ("-m", "pytest", "tests/cuda", *chosen, "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider")
    benchmark = ("--toy", "--modes", "eager") if toy else ("--modes", "compiled")
    return [
        Stage("self-test", 0.6, ("-m", "shardwright", "doctor", "--self-test")),
        Stage(
            "NCCL with two ranks on one GPU", 0.5, ("-m", "shardwright", "run", "-n", "2", "tools/nccl_on_one_gpu.py")
        ),
        Stage("GPU tests", 1.2, (*tests, "--numprocesses", workers)),
        *(Stage(f"benchmark of {name}", 1, ("benchmarks/gpu.py", name, *benchmark)) for name in MODELS),
    ]


def run(stage: Stage, seconds: float) -> tuple[str, str]:
    """Its outcome, and what it printed."""
    paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        process = psutil.Popen([sys.executable, *stage.words], cwd=ROOT, env=environment, **pipes)
        try:
            code = process.wait(seconds)
            outcome = f"FAILED with exit code {code}" if code else "passed"
        except psutil.TimeoutExpired:
            outcome = "RAN OUT OF TIME"
            for own in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    own.kill()
            process.wait()
        output.seek(0)
        return outcome, output.read()[-_MOST_CHARACTERS:]


def check(listed: Sequence[Stage], seconds: float, file: Path) -> bool:
    """The file is written anew after each stage, so it is of use even if this is stopped."""
    deadline, summary, details = time.monotonic() + seconds, [], []
    for number, stage in enumerate(listed):
        start = time.monotonic()
        outcome, output = run(stage, max(deadline - start, 0) * stage.share / sum(x.share for x in listed[number:]))
        summary.append(f"{stage.name}: {outcome}, after {time.monotonic() - start:.0f} s")
        details.append(f"\n===== {stage.name}: python {' '.join(stage.words)}\n{output}")
        print(summary[-1], flush=True)
        file.write_text("\n".join([*summary, *details]), encoding="utf-8")
    return all(": passed" in line for line in summary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.txt"))
    parser.add_argument("--seconds", type=float, default=570, help="for all stages together")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try this script")
    args = parser.parse_args()
    passes = check(stages(args.toy), args.seconds, args.output)
    print(f"The report is in {args.output}.")
    sys.exit(not passes)

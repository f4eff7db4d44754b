"""`make gpu-check`, whose stages run here at toy sizes on the emulator."""

import os
import re
import sys

import gpu_check
import pytest
from support.jobs import ROOT, command


def test_it_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path):
    scripts = ["raise SystemExit('no good')", "import os; os.abort()", "import time; print('so far'); time.sleep(60)"]
    listed = [gpu_check.Stage(str(i), 1, ("-c", code)) for i, code in enumerate([*scripts, "print('the last')"])]
    assert not gpu_check.check(listed, 4, tmp_path / "report.txt")
    text = (tmp_path / "report.txt").read_text()
    outcomes = ["FAILED with exit code 1", "FAILED with exit code -6", "RAN OUT OF TIME", "passed"]
    assert re.findall(r"^\d: (.*), after", text, re.MULTILINE) == outcomes
    assert all(f"\n{x}\n" in text for x in ("no good", "so far", "the last"))


@pytest.mark.slow
@pytest.mark.cuda_source
@pytest.mark.usefixtures("new_emulator")
def test_every_stage_runs(tmp_path):
    paths = os.pathsep.join(str(ROOT / x) for x in ("tests", "tests/support/emulator/site"))
    words = (sys.executable, ROOT / "tools/gpu_check.py", "--toy", "--output", tmp_path / "report.txt")
    command(*words, env={"PYTHONPATH": paths, "EMULATED_GPU": "checked"}, expect=1, timeout=590)
    text = (tmp_path / "report.txt").read_text()
    assert text.count(": passed, after") == 3 and "Traceback" not in text, text
    assert "No failures" in text and text.count("gives the CPU's losses") == 3 and re.search(r"\n1 passed", text)
    assert text.count("met:    first loss against PyTorch's") == text.count("MISSED: speed") == len(gpu_check.MODELS)

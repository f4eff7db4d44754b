import gc
import hashlib
import json
from pathlib import Path

import pytest

SECONDS = Path(__file__).with_name("slow_seconds.json")
"""How long the longer slow tests take. `--note-seconds` writes it."""
_USUAL_SECONDS, _SHARE_SECONDS = 4, 40
_taken = {}


def pytest_addoption(parser):
    parser.addoption("--slow-share", metavar="SEED", help="Also run a few of the slow tests, chosen by this text.")
    parser.addoption("--note-seconds", action="store_true", help=f"Write the slow tests' times to {SECONDS.name}.")


def pytest_configure(config):
    if config.getoption("--slow-share"):
        config.option.markexpr = "slow or not slow"


def pytest_collection_modifyitems(config, items):
    if seed := config.getoption("--slow-share"):
        seconds, room, left_out = json.loads(SECONDS.read_text()), _SHARE_SECONDS, set()
        slow = (x for x in items if x.get_closest_marker("slow"))
        for item in sorted(slow, key=lambda x: hashlib.sha256(f"{seed} {x.nodeid}".encode()).digest()):
            if (needed := seconds.get(item.nodeid, _USUAL_SECONDS)) <= room:
                room -= needed
            else:
                left_out.add(item)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [x for x in items if x not in left_out]


def pytest_collection_finish():
    """`parallelize` collects garbage, which is slow if it has to walk all of torch's objects each time."""
    gc.freeze()


def pytest_runtest_logreport(report):
    if report.when == "call" and "slow" in report.keywords and report.duration > 2 * _USUAL_SECONDS:
        _taken[report.nodeid] = round(report.duration)


def pytest_sessionfinish(session):
    if session.config.getoption("--note-seconds") and not hasattr(session.config, "workerinput"):
        SECONDS.write_text(json.dumps(_taken, indent=0, sort_keys=True) + "\n")


@pytest.fixture(autouse=True)
def _only_gpu_tests_see_gpus(request, monkeypatch):
    """So that device="auto" means the CPU on every machine."""
    if request.node.get_closest_marker("gpu") is None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

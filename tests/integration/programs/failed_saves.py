"""`failed_saves.py CASE FOLDER`: saves and loads that go wrong on some ranks, or that the script leaves unfinished."""

import os
import resource
import shutil
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import flip, losses, shards_in, small_step

import shardwright as sw
from shardwright.runtime.checkpoints import saving

case, folder = sys.argv[1], Path(sys.argv[2])
step, is_last = small_step(2, plan="fsdp"), sw.rank() == sw.world_size() - 1


def refused(words):
    return pytest.raises(sw.ShardwrightError, match=words)


@contextmanager
def small_files(applies):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]) if applies else usual)
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def assert_only_the_first_is_there():
    assert step.load(folder / "c") == "first"
    assert os.listdir(folder) == ["c"] and len(os.listdir(folder / "c")) == sw.world_size() + 1
    sw.barrier()


def fails_to_save(words, extra=None):
    for name in ("c", "d"):
        with refused(words):
            step.save(folder / name, extra)
        step.save(folder / name, extra, wait=False)
        with refused(words):
            losses(step, 10**5)
        assert_only_the_first_is_there()


def mistakes():
    for applies in (is_last, sw.rank() == 0):
        with small_files(applies):
            fails_to_save("cannot save to .*: File too large")
    with refused("rank 1 does not see there what rank 0 made"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "_SECONDS_TO_APPEAR", 0.1)
        step.save(folder / "d" if sw.rank() == 0 else folder / "elsewhere" / "d")
    with refused("rank 1 does not see the checkpoint that rank 0 does"):
        step.load(folder / "c" if sw.rank() == 0 else folder / "elsewhere")
    with refused("of type object"):
        step.save(folder / "d", object() if is_last else None)
    for call in (step.save, step.load):
        with refused(f"rank 0 called {call.__name__}, but rank.* called step. Every rank must"):
            call(folder / "c") if sw.rank() == 0 else losses(step, 1)
    assert_only_the_first_is_there()

    expected = losses(step, 3)
    step.load(folder / "c")
    losses(step, 1)
    file = shards_in(folder / "c")[-1]
    if sw.rank() == 0:
        flip(file, -200)
    with refused(f"{file.name} has been altered"):
        step.load(folder / "c")
    assert losses(step, 2) == expected[1:]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step.save(folder / "c", sw.rank())
    assert "only rank 0's is kept" in str(caught[0].message) and step.load(folder / "c") == 0
    unfinished()


def unfinished():
    usual = saving.write_shard
    saving.write_shard = lambda *given: time.sleep(0.3 * is_last) or usual(*given)
    step.save(folder / "last", "unfinished", wait=False)


def fails_at_exit():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000) if is_last else resource.getrlimit(resource.RLIMIT_FSIZE))
    unfinished()


def full_disk():
    fails_to_save("No space left on device", np.zeros(shutil.disk_usage(folder).total, np.uint8))
    step.save(folder / "d")


step.save(folder / "c", "first")
globals()[case]()
print("done" * (sw.rank() == 0))

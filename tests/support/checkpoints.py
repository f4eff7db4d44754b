"""Small steps to save and load, and ways to look into a checkpoint without our own reader."""

import itertools
import json
import math
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors

import shardwright as sw
from shardwright.graph.floats import as_dtype
from shardwright.runtime.checkpoints.manifest import checksum_of
from support.models import Mlp, mlp_batch


class Noisy(Mlp):
    """With dropout, and a counter that the model itself changes."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.calls = sw.nn.Parameter(np.zeros((), np.float32), requires_grad=False)

    def forward(self, x, y):
        sw.ops.assign_add(self.calls, 1.0)
        return super().forward(sw.ops.dropout(x, 0.25), y)


BATCH = mlp_batch()


def small_step(steps=0, model=None, **options):
    options = {
        "optimizer": sw.optim.AdamW(lr=lambda step: 0.05 / (1 + step)),
        "device": "numpy",
        "plan": "data",
    } | options
    step = sw.parallelize(model or Noisy(), BATCH, **options)
    losses(step, steps)
    return step


def losses(step, count, batch=BATCH):
    return [float(step(*batch)) for _ in range(count)]


def assert_same_weights(step, expected):
    found = step.state_dict()
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, name)


def shards_in(folder):
    return sorted(Path(folder).glob("*.safetensors"))


def manifest_of(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


@contextmanager
def forged(folder):
    """Change a manifest, and give it the checksum to match."""
    body = manifest_of(folder)
    del body["checksum"]
    yield body
    (Path(folder) / "manifest.json").write_text(json.dumps(body | {"checksum": checksum_of(body)}))


def flip(file, offset):
    content = bytearray(Path(file).read_bytes())
    content[offset] ^= 1
    Path(file).write_bytes(content)


def assembled(folder):
    """Every tensor, put together as the docs say with the safetensors library. No element may be stored twice."""
    manifest, tensors = manifest_of(folder), {}
    files = [dict(safetensors.deserialize((Path(folder) / x["file"]).read_bytes())) for x in manifest["shards"]]
    for key, entry in manifest["tensors"].items():
        factors, dtype = [cuts for dim in entry["cuts"] for cuts in dim], as_dtype(entry["dtype"])
        whole = np.empty([cuts[-1] for cuts in factors], dtype)
        for cell, shard in zip(itertools.product(*map(itertools.pairwise, factors)), entry["shards"], strict=True):
            part = whole[(*itertools.starmap(slice, cell), ...)]
            part[...] = np.frombuffer(files[shard].pop(key)["data"], dtype).reshape(part.shape)
        tensors[key] = whole.reshape(entry["shape"])
        assert math.prod(entry["shape"]) == whole.size
    assert all(list(rest) == ["checksums"] for rest in files)
    return tensors


@contextmanager
def counting_reads():
    """The list gets the size of each read from a shard."""
    counts, usual = [], os.preadv

    def counted(*arguments):
        counts.append(usual(*arguments))
        return counts[-1]

    os.preadv = counted
    try:
        yield counts
    finally:
        os.preadv = usual

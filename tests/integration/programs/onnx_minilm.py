"""A real BERT export matches ONNX Runtime, at the example's shape and at a shorter one."""

import sys

import numpy as np
from support.onnx_models import assert_agrees

import shardwright as sw


def batch(rows, length):
    ids = np.random.default_rng(length).integers(0, 30000, (rows, length))
    return ids, (np.arange(length) < length - 2 * np.arange(rows)[:, None]).astype(np.int64), ids % 2


step = sw.parallelize(sys.argv[1], batch(4, 16))
for shape in ((4, 16), (2, 9)):
    assert_agrees(step, sys.argv[1], batch(*shape), tolerance=1e-4)
print("done")

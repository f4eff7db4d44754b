"""The encoder, from a file with external data, matches ONNX Runtime; and it trains alike under every baseline."""

import sys

import numpy as np
from support.onnx_models import assert_agrees, by_runtime, encoder_batch

import shardwright as sw

path, batch = sys.argv[1], encoder_batch()
step = sw.parallelize(path, batch[:2], plan="tensor", device="numpy")
assert_agrees(step, path, batch[:2])
assert_agrees(step, path, encoder_batch(2, 5)[:2])

(logits,) = by_runtime(path, batch[:2])
expected = np.mean(np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, batch[2][..., None], -1)[..., 0])
states = []
for plan in ("data", "fsdp", "tensor"):
    options = {"optimizer": sw.optim.SGD(lr=0.1), "loss_fn": sw.ops.cross_entropy, "plan": plan, "device": "numpy"}
    step = sw.parallelize(path, batch, **options)
    np.testing.assert_allclose(float(step(*batch)), expected, rtol=1e-5)
    step(*encoder_batch(3, 4))
    states.append(step.state_dict())
    for name, array in states[0].items():
        np.testing.assert_allclose(states[-1][name], array, rtol=1e-4, atol=1e-6, err_msg=name)
assert "torch" not in sys.modules
print("done")

"""Train on two ranks over real NCCL, with one GPU: `shardwright run -n 2 tools/nccl_on_one_gpu.py`.

NCCL refuses two ranks on one GPU only if it takes them to be on one host, and NCCL_HOSTID names the host. Their
traffic then goes over the loopback interface.
"""

import os

import numpy as np

import shardwright as sw
from shardwright.api.devices import find_gpus
from shardwright.frontends.decoders import Decoder
from shardwright.frontends.presets import gpt
from shardwright.runtime.cuda.transports import TransportKind
from shardwright.runtime.job.world import world

os.environ |= {"NCCL_HOSTID": f"rank-{sw.rank()}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
PLANS = ({"data": 2, "zero": 3}, {"tensor": 2}, {"pipeline": 2})

choice = find_gpus("cuda", world()).transport.choice
assert choice.transport is TransportKind.NCCL, choice.reason
ids = np.random.default_rng(0).integers(0, 32, (4, 8))
for plan in PLANS:
    shape = gpt(2, 16, 2, vocabulary=32, length=8)
    on_gpu, on_cpu = (
        sw.parallelize(Decoder(shape), (ids, ids), optimizer=sw.optim.SGD(0.1), plan=plan, device=device)
        for device in ("cuda", "numpy")
    )
    found, expected = ([step(ids, ids).loss for _ in range(4)] for step in (on_gpu, on_cpu))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert on_gpu._executor.graph, "the step was not captured"
    if sw.rank() == 0:
        print(plan, "gives the CPU's losses:", found, flush=True)

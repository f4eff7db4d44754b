"""Trouble on rank 1's emulated GPU, which `emulated.py` passes as `emulator`."""

import os
import sys
import time

import numpy as np
import pytest
from support.models import Mlp, check_copies, mlp_batch

import shardwright as sw
from shardwright.runtime.cuda import transports
from shardwright.runtime.cuda.blas import Gemm
from shardwright.runtime.cuda.vendor import choices

emulator, trouble, is_troubled = globals()["emulator"], sys.argv[1], sw.rank() == 1
batch, plan = mlp_batch(8), {"data": 2, "tensor": sw.world_size() // 2, "zero": 0}


def step_on(device):
    return sw.parallelize(Mlp(), batch, optimizer=sw.optim.SGD(0.1), plan=plan, device=device)


if trouble == "kernel":
    emulator.cublas.error = is_troubled
elif trouble == "timing":  # each rank finds another candidate the fastest
    emulator.runtime.name += os.urandom(8).hex().encode()
    choices.LEAST_MULTIPLICATIONS = 0
    choices.KernelChoices._fastest = lambda self, site, *_: site.candidates[sw.rank()].name
elif trouble in ("mpi", "host"):
    emulator.runtime.uuids = [emulator.runtime.uuids[0] + trouble.encode()]
    kind = transports.CudaAwareMpi if trouble == "mpi" else transports.ThroughHost
    plain = kind.swap

    def sending_too_late(self, position, axes, outgoing, incoming, stream):
        moved = {member: (at + 8 * is_troubled, nbytes) for member, (at, nbytes) in outgoing.items()}
        return plain(self, position, axes, moved, incoming, stream)

    kind.swap = sending_too_late

if trouble == "host":
    with pytest.raises(sw.ShardwrightError, match="no transport works between the GPUs"):
        step_on("cuda")
else:
    step, on_cpu = step_on("cuda"), step_on("numpy")
    np.testing.assert_allclose(*([x(*batch).loss for _ in range(3)] for x in (step, on_cpu)), rtol=1e-5)
    check_copies(step)
    commands = step._executor.schedule.commands
    assert any(isinstance(x, Gemm) for x, _ in commands) == (trouble != "kernel")
    if trouble == "timing":
        assert set(step._executor._choices.names.values()) == {"cuBLASLt 1"} and step._executor.replacements.commands
    if trouble == "streams":
        assert {stream for _, stream in commands} == {0, 1}
    if trouble == "link":
        if is_troubled:
            emulator.nccl.link_is_down = True
            print(time.time(), flush=True)
        step(*batch)

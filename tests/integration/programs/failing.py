"""One rank goes wrong, in the way that the argument names, while the others wait for it."""

import os
import sys

from support.models import Mlp, mlp_batch

import shardwright as sw

how, batch = sys.argv[1], mlp_batch()
if how == "before_mpi" and os.environ["PMI_RANK"] == "1":
    raise ValueError("the disk is on fire")
step = sw.parallelize(Mlp(), batch, optimizer=sw.optim.SGD(), device="numpy")
if how == "everywhere":
    step(batch[0])
if sw.rank() == 1 and how == "exception":
    raise ValueError("the disk is on fire")
if sw.rank() != 1:
    step(*batch)

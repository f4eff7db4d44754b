"""The collectives on plain arrays, and updated parameters under random plans."""

import numpy as np
import pytest
from support.models import Function, random_plan

import shardwright as sw

rank, size, comm = sw.rank(), sw.world_size(), sw.comm
everyones = [np.arange(10.0).reshape(5, 2) * (r + 1) for r in range(size)]
own = everyones[rank]

np.testing.assert_array_equal(comm.all_reduce(own.T), np.sum(everyones, 0).T)
np.testing.assert_array_equal(comm.all_reduce(own, "max"), everyones[-1])
assert comm.all_reduce(rank, "mean") == (size - 1) / 2 and comm.all_reduce(True) == size
np.testing.assert_array_equal(comm.all_gather(comm.reduce_scatter(own)), np.sum(everyones, 0))
np.testing.assert_array_equal(comm.all_gather(own[:rank]), np.concatenate([x[:r] for r, x in enumerate(everyones)]))
assert comm.all_gather(rank).tolist() == list(range(size))
np.testing.assert_array_equal(comm.broadcast(own if rank == size - 1 else None, size - 1), everyones[-1])
swapped = comm.all_swap([np.full((rank + 2 * r, 2), rank) for r in range(size)])
assert [(x.shape, set(x.flat) - {r}) for r, x in enumerate(swapped)] == [
    ((r + 2 * rank, 2), set()) for r in range(size)
]
np.testing.assert_array_equal(own, np.arange(10.0).reshape(5, 2) * (rank + 1))

mistakes = {"op is 'avg'": lambda: comm.all_reduce(1, "avg"), "root is 9": lambda: comm.broadcast(1, 9)}
if size > 1:
    mistakes[r"rank 1 passed float64 \[\(2,\)\]"] = lambda: comm.all_reduce(np.ones(rank + 1))
    mistakes["called comm.all_gather"] = lambda: comm.all_gather(1) if rank else comm.all_reduce(1)
    mistakes["of type str"] = lambda: comm.all_gather("one" if rank else 1)
for message, call in mistakes.items():
    with pytest.raises(sw.ShardwrightError, match=message):
        call()


def rotate(a, b, x):
    """Each read sees the writes before it, and none after."""
    before = a * 1
    sw.ops.assign(a, b.T)
    sw.ops.assign_add(b, a + before * x)
    return b - before


rng = np.random.default_rng(0)
for _ in range(4):
    a, b, x = rng.standard_normal((3, 5, 5))
    model = Function(rotate, a, b)
    step = sw.parallelize(model, (x,), plan=random_plan(model, (x,), rng), device="numpy")
    for _ in range(3):
        before, a, b = a, b.T, b + b.T + a * x
        np.testing.assert_allclose(step(x), b - before, atol=1e-12)
    np.testing.assert_allclose(list(step.state_dict().values()), [a, b], atol=1e-12)
print("done")

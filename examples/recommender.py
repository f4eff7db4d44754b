"""A recommender whose tables are larger than a rank's memory limit.

The users' table stays in host memory, and the step holds a cache of its rows. The items' table is in the step, and
its gradient is only the rows that a batch reads.

shardwright run -n 2 examples/recommender.py
"""

import numpy as np

import shardwright as sw

USERS, ITEMS, WIDTH, BATCH = 500_000, 5_000, 16, 1024
MEMORY_LIMIT = 4 << 20


class Recommender(sw.nn.Module):
    def __init__(self):
        self.users = sw.nn.Embedding(USERS, WIDTH, cache_rows=4 * BATCH, init=sw.nn.uniform(-0.1, 0.1))
        self.items = sw.nn.Embedding(ITEMS, WIDTH, sparse=True, init=sw.nn.uniform(-0.1, 0.1))

    def forward(self, users, items, ratings):
        return sw.ops.mse_loss((self.users(users) * self.items(items)).sum(-1), ratings)


def ratings(rng):
    """A few users and items are very common. A rating is high if the two are of the same one of four tastes."""
    users, items = rng.zipf(1.3, BATCH) * 7919 % USERS, rng.zipf(1.3, BATCH) % ITEMS
    return users, items, np.where(users % 4 == items % 4, 1, -1 / 3).astype(np.float32)


rng, model = np.random.default_rng(0), Recommender()
optimizer = sw.optim.SparseApplyProximalAdagrad(lr=0.1, initial_accum=1e-6)
step = sw.parallelize(model, ratings(rng), optimizer=optimizer, memory_limit=MEMORY_LIMIT)
losses = [float(step(*ratings(rng))) for _ in range(150)]

if sw.rank() == 0:
    table = model.users.weight
    print(f"The users' table has {table.size * table.dtype.itemsize} bytes.")
    print(f"A rank's step takes {step.plan.peak_memory} bytes, and its memory_limit is {MEMORY_LIMIT} bytes.")
    print(f"The loss on new batches went from {np.mean(losses[:5]):.3f} to {np.mean(losses[-5:]):.3f}.")

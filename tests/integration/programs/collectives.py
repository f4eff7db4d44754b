"""Each collective of the group of all ranks against NumPy, with shares that are uneven, strided or many pieces long."""

import numpy as np

import shardwright as sw
from shardwright.graph.floats import as_dtype
from shardwright.graph.place import cut
from shardwright.runtime.comm import groups
from shardwright.runtime.job.world import world
from shardwright.strategies.layout import Position

groups._SCRATCH_BYTES = 1 << 19
rank, count = sw.rank(), sw.world_size()
group = world().group(Position.of_rank((1, count), rank), (1,))
assert isinstance(group, groups.TwoLevelGroup) == (count % 2 == 0)
for rows, columns, dtype in [(1, 1, "float32"), (3, 7, "int64"), (900, 1501, "float32"), (700, 999, "bfloat16")]:
    everyones = np.random.default_rng(rows).integers(-8, 8, (count, rows, columns)).astype(as_dtype(dtype))
    total, x = everyones.astype(float).sum(0), everyones[rank].copy()
    shares = [np.s_[:, slice(*cut(columns, count, member))] for member in range(count)]

    own = np.empty_like(x[shares[rank]])
    group.reduce_scatter([x[share] for share in shares], own)()
    assert np.array_equal(own.astype(float), total[shares[rank]])

    whole = np.empty_like(x)
    group.all_gather(own, [whole[share] for share in shares])()
    assert np.array_equal(whole.astype(float), total)

    group.all_reduce(x, whole, np.maximum)()
    group.all_reduce(x, x)()
    assert np.array_equal(x.astype(float), total) and np.array_equal(whole, everyones.max(0))
print("done")

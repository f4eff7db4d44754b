"""Silent faults reported against other tools, each as its smallest input, with the right value."""

import numpy as np
import pytest
import torch
from support import torch_models
from support.models import Function, Mlp, loss_and_gradients, mlp_batch
from support.torch_models import check_against_torch

import shardwright as sw

ranks = sw.world_size()
numpy = {"device": "numpy"}

# A mean over uneven and empty shards is the whole tensor's.
for shape in [(3, 4), (1, 12), (2, 6)]:
    model = Function(lambda w: w.mean(), np.arange(12.0).reshape(shape))
    result, grads = loss_and_gradients(model, (), shard={"w.0": (ranks, 1)})
    assert result.loss == 5.5
    np.testing.assert_allclose(grads["w.0"], 1 / 12)

# A constant, or a bias, is added to a partial sum once; nothing non-linear reads a partial sum.
assert sw.parallelize(Function(lambda w: w.sum() + 10, np.arange(10.0)), (), shard={"w.0": (ranks,)})() == 55
layer = Function(lambda w, b, x: sw.ops.relu(sw.ops.linear(x, w, b)).sum(), [[1, -2, 1, 1.0], [-1, 0, 0, 0]], [5, 0.5])
result, grads = loss_and_gradients(layer, (np.ones((3, 4)),), shard={"w.0": (1, ranks)})
assert result.loss == 18 and grads["w.1"].tolist() == [3, 0]

# Rows with few labels weigh less, across ranks and micro-batches; a slice with no label adds nothing;
# shifted labels cross the edges of sequence slices; one tensor given twice stays two inputs.
torch.manual_seed(0)
model, batch = torch_models.gpt2()
ragged = {"input_ids": batch["input_ids"], "labels": batch["labels"].clone()}
ragged["labels"][0, 2:] = ragged["labels"][1:, :5] = -100
check_against_torch(model, ragged, micro_batches=2, plan="data", **numpy)
check_against_torch(model, ragged, shard={"input_ids": (1, ranks), "labels": (1, 1)}, **numpy)
step = sw.parallelize(model, batch, outputs="loss", shard={"input_ids": (1, ranks)}, **numpy)
np.testing.assert_allclose(step(**ragged)["loss"], model(**ragged).loss.item(), rtol=1e-5)

# Packed documents do not see each other: a mask that depends on an input is not taken for a causal one.
model, _ = torch_models.llama()
packed = {"input_ids": torch.arange(8)[None], "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])}
step = sw.parallelize(model, packed | {"position_ids": torch.arange(8)[None]}, shard={"input_ids": (1, ranks)}, **numpy)
before = step(**packed)["logits"]
packed["input_ids"][0, 0] = 9
assert (step(**packed)["logits"] != before).any(-1).tolist() == [[True] * 3 + [False] * 5]

# Ranks that built different weights all start from rank 0's.
torch.manual_seed(0)
expected = torch.nn.Linear(4, 6).state_dict()
torch.manual_seed(sw.rank())
state = sw.parallelize(torch.nn.Linear(4, 6), (torch.ones(2, 4),), shard={"weight": (ranks, 1)}).state_dict()
assert all(np.array_equal(state[name], expected[name]) for name in expected)

# Mistakes on one rank are raised on all of them, and the step goes on working.
x, y = mlp_batch()
step = sw.parallelize(Mlp(), (x, y), optimizer=sw.optim.SGD(0.1), plan="fsdp")
start = step.state_dict()
with pytest.raises(sw.ShardwrightError, match=r"batches differ.*input y on rank 1.*DistributedSampler"):
    step(x, y + sw.rank())
with pytest.raises(sw.ShardwrightError, match="x is float64"):
    step(x.astype(np.float64) if sw.rank() == 1 else x, y)
with pytest.raises(sw.ShardwrightError, match=r"rank 0 called state_dict.*rank 1 called step.*Every rank"):
    step.state_dict() if sw.rank() == 0 else step(x, y)
with pytest.raises(sw.ShardwrightError, match="not finite"):
    step(np.where(np.arange(6)[:, None] == 5, np.float32("nan"), x), y)
with pytest.raises(sw.ShardwrightError, match="different models"):
    sw.parallelize(Mlp(hidden=8 + sw.rank()), (x, y))
assert step.count == 0 and all(np.array_equal(start[name], array) for name, array in step.state_dict().items())
assert step(x, y).loss > step(x, y).loss

scheduled = sw.parallelize(Mlp(), (x, y), optimizer=sw.optim.SGD(lambda _: 0.1 + sw.rank()), **numpy)
with pytest.raises(sw.ShardwrightError, match="settings on rank 1 are not rank 0's"):
    scheduled(x, y)

lookup = Function(lambda table, ids: sw.ops.embedding(table, ids).sum(), np.ones((5, 2), np.float32))
step = sw.parallelize(lookup, (np.arange(4),), optimizer=sw.optim.SGD(1), shard={"w.0": (ranks, 1)})
for index in (5, -1, 1 << 40):
    with pytest.raises(sw.ShardwrightError, match=f"embedding.*index {index} is out of range.*0 to 4"):
        step(np.array([0, 1, 2, index]))
assert (step.state_dict()["w.0"] == 1).all()

# A model that data parallelism cannot hold trains under the limit, to the same losses.
big, batch = Mlp(64, 1024), mlp_batch(4, 64)
data = sw.parallelize(big, batch, optimizer=sw.optim.AdamW(), plan="data")
limit = int(data.plan.peak_memory * 0.6)
fitted = sw.parallelize(big, batch, optimizer=sw.optim.AdamW(), memory_limit=limit)
assert fitted._executor.program.memory <= limit
np.testing.assert_allclose([fitted(*batch).loss for _ in range(3)], [data(*batch).loss for _ in range(3)], rtol=1e-5)
print("done")

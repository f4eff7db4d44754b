"""Under any plan, mixed precision with dropout stays near float32 on one device, and copies of a weight stay equal."""

import sys

import numpy as np
from support.models import Function, check_copies, random_plan

import shardwright as sw
from shardwright.api.request import Request, analyse
from shardwright.graph.autodiff import gradients
from shardwright.graph.evaluate import evaluate
from shardwright.graph.ir import STEP

ops, device, count = sw.ops, sys.argv[1], int(sys.argv[2])
STEPS, RATE = 3, 0.25


def forward(table, gain, fused, bias, up, down, ids):
    x = ops.dropout(ops.embedding(table, ids[:, :-1]), 0.1)
    parts = ops.split(ops.linear(ops.layer_norm(x, gain), fused, bias), 3, -1)
    q, k, v = (part.reshape(4, 6, 2, 8).transpose(1, 2) for part in parts)
    x = x + ops.attention(q, k, v, causal=True, keep_prob=0.8).transpose(1, 2).reshape(4, 6, 16)
    x = x + ops.gelu(x @ up) @ down
    return ops.cross_entropy(x @ table.T, ids[:, 1:])


def one_device(arrays):
    """Plain SGD on the unsplit graph, in float32 NumPy."""
    losses = []
    for number in range(STEPS):
        model = Function(forward, *arrays)
        whole = analyse(model, (ids,), Request(optimizer=sw.optim.SGD()), with_weights=True).graph.model
        for node in whole.nodes:
            node.attributes = {**node.attributes, **whole.seeds(node, 0)}
        given = {next(iter(whole.inputs.values())): ids, STEP: np.array(number)}
        loss, *grads = evaluate([whole.loss, *gradients([whole.loss], [ops.identity(1.0)], model.w)], given)
        arrays, losses = [x - RATE * grad for x, grad in zip(arrays, grads, strict=True)], [*losses, loss]
    return losses, arrays


rng = np.random.default_rng(sw.world_size())
ids = rng.integers(0, 259, (4, 7))
first = [
    rng.standard_normal(shape, np.float32) / 4 for shape in [(259, 16), (16,), (48, 16), (48,), (16, 24), (24, 16)]
]
losses, last = one_device(first)
optimizer = sw.optim.SGD(RATE)
for number in range(count):
    dtype, unit = [("bfloat16", 2**-8), ("float16", 2**-11)][number % 2]
    model = Function(forward, *first)
    plan = (
        ["fsdp", "data"][number // 2] if number in (0, 2) else random_plan(model, (ids,), rng, 2, optimizer=optimizer)
    )
    lowered = {"residual_dtype": dtype, "reduce_dtype": dtype} if number % 3 == 2 else {}
    step = sw.parallelize(model, (ids,), optimizer=optimizer, plan=plan, dtype=dtype, device=device, **lowered)
    np.testing.assert_allclose([step(ids).loss for _ in range(STEPS)], losses, rtol=unit / 4)
    for before, wanted, found in zip(first, last, step.state_dict().values(), strict=True):
        assert np.linalg.norm(found - wanted) < 4 * unit * np.linalg.norm(wanted - before), (dtype, before.shape)
    check_copies(step)
print("done")

"""A small model with all that large jobs' plans act on, and random plans that favour joint cuts."""

from dataclasses import replace

import numpy as np

import shardwright as sw
from shardwright.graph.autodiff import gradients
from shardwright.graph.evaluate import evaluate
from support.models import Function, random_sharding, search_for

WIDTH, HEADS, GROUPS, SIZE, EXPERTS, HIDDEN, WORDS = 8, 4, 2, 4, 6, 4, 11
ops = sw.ops


def routed_decoder(rng, rows=4, length=16, layers=2, skew=0.0, packed=False, causal=True, dtype=np.float64):
    """It has grouped keys, dropout, experts and a balancing loss. With a large `skew`, nearly all tokens choose the
    first two experts."""
    layer = [(HEADS * SIZE, WIDTH), *[(GROUPS * SIZE, WIDTH)] * 2, (WIDTH, HEADS * SIZE), (EXPERTS, WIDTH)]
    layer += [(EXPERTS, 2, HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN)]
    weights = [(rng.standard_normal(x) * 0.4).astype(dtype) for x in [*[(WORDS, WIDTH)] * 2, *layer * layers]]
    favour = (skew * (np.arange(EXPERTS) < 2)).astype(dtype)

    def forward(table, head, *rest):
        *own, ids, documents = rest
        (rows, length), x, counts, shares = ids.shape, ops.embedding(table, ids), 0, 0
        mask = documents[:, None, :, None] == documents[:, None, None, :] if packed else None
        for start in range(0, len(own), len(layer)):
            *projections, out, router, up, down = own[start : start + len(layer)]
            q, k, v = (ops.linear(x, w).reshape(rows, length, -1, SIZE).transpose(1, 2) for w in projections)
            spread = (rows, GROUPS, HEADS // GROUPS, length, SIZE)
            k, v = (ops.broadcast_to(y[:, :, None], spread).reshape(q.shape) for y in (k, v))
            mixed = ops.attention(q, k, v, mask, causal=causal, keep_prob=0.8)
            x = x + ops.linear(mixed.transpose(1, 2).reshape(rows, length, -1), out)
            scores = ops.softmax(ops.linear(x, router) + favour)
            best, chosen = ops.top_k(scores, 2)
            x = x + ops.dropout(ops.experts(x, chosen, best, up, down), 0.1)
            counts = counts + (chosen[..., None] == ops.iota(EXPERTS)).astype(dtype).mean((0, 1, 2))
            shares = shares + scores.mean((0, 1))
        return ops.cross_entropy(ops.linear(x, head), ids) + (counts * shares).sum()

    documents = (rng.random((rows, length)) < 0.2).cumsum(1)
    return Function(forward, *weights), (rng.integers(0, WORDS, (rows, length)), documents)


def unsplit(model, inputs):
    """The loss and the gradients of the whole graph, by the ops' NumPy functions."""
    whole = search_for(model, inputs, 1, optimizer=sw.optim.SGD()).graph.model
    for node in whole.nodes:
        node.attributes = {**node.attributes, **whole.seeds(node, 0)}
    grads = gradients([whole.loss], [ops.identity(np.ones((), whole.loss.dtype))], model.w)
    return evaluate([whole.loss, *grads], dict(zip(whole.inputs.values(), inputs, strict=True)))


def with_joint_cuts(graph, ranks, rng, micro_batches):
    """A random sharding in which each op that has joint cuts takes one along some axis."""
    stages = int(rng.choice([x for x in (1, 2, 3) if ranks % x == 0 and ranks > x]))
    sharding = random_sharding(graph, ranks, rng, micro_batches, stages)
    assignments = dict(sharding.assignments)
    for shardable in (x for x in graph.ops if x.factors.joints):
        own = list(assignments[shardable])
        own[rng.integers(1, len(own))] = int(rng.choice(shardable.entries[len(shardable.splittable) :]))
        assignments[shardable] = tuple(own)
    return replace(sharding, assignments=assignments)

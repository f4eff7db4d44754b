"""Ring attention, experts by all-to-all and a balancing loss give the unsplit graph's answer under random plans."""

import sys

import numpy as np
from support.large_plans import routed_decoder, unsplit, with_joint_cuts
from support.models import loss_and_gradients, plan_of, search_for

import shardwright as sw
from shardwright.api import deployment

first, count, device = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
ranks = sw.world_size()
deployment.cached_or_made = lambda search, request: request.constraints  # pricing it would take most of the time
for seed in range(first, first + count):
    rng = np.random.default_rng([seed, ranks])
    length = int(rng.choice([ranks**2, ranks**2, 2 * ranks**2, 7])) if ranks < 8 else 64
    options = {"skew": [0.0, 30.0][seed % 2], "packed": seed % 3 == 1, "causal": seed % 5 != 4}
    model, inputs = routed_decoder(rng, 3 + seed % 2, length, 1 + seed % 2, **options)
    try:
        graph = search_for(model, inputs, ranks, optimizer=sw.optim.SGD()).graph
        plan = plan_of(graph, with_joint_cuts(graph, ranks, rng, int(rng.integers(1, 4))))
        result, found = loss_and_gradients(model, inputs, plan=plan, device=device)
        loss, *expected = unsplit(model, inputs)
        np.testing.assert_allclose(result.loss, loss, rtol=1e-10)
        for (name, grad), wanted in zip(found.items(), expected, strict=True):
            np.testing.assert_allclose(grad, wanted, rtol=1e-8, atol=1e-10, err_msg=name)
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
print("done")

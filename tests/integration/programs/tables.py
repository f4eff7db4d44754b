"""Every optimizer, on dense, sparse and cached tables under random plans, trains as the formulas do on one device."""

import sys

import numpy as np
from support import optimizer_ops
from support.models import random_plan
from support.optimizers import BY_ROWS, SETTINGS, Tables, assert_trains_as_by_hand, optimizer, table_batches

import shardwright as sw

first, count, device = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
TRIALS = [
    *(({"cache_rows": 14}, setting) for setting in BY_ROWS),
    *(({"sparse": True}, setting) for setting in SETTINGS),
    *(({}, setting) for setting in ("ftrl", "lamb", "muon")),
]
for seed in range(first, first + count):
    rng = np.random.default_rng([seed, sw.world_size()])
    table, setting = TRIALS[seed * 7 % len(TRIALS)]
    model, batches = Tables(**table), table_batches(seed=seed)
    options = {"optimizer": optimizer(setting), "clip_norm": 1.0, "device": device}
    try:
        plan = random_plan(model, batches[0], rng, 1 + seed % 2, **options)
        step = sw.parallelize(model, batches[0], plan=plan, **options)
        assert_trains_as_by_hand(step, Tables(), batches, setting, 1.0)
    except Exception as error:
        error.add_note(f"seed {seed}: {table}, {setting}")
        raise
for name in list(optimizer_ops.TRIALS)[:count]:
    model = optimizer_ops.Updating(name)
    plan = random_plan(model, model.batch(1), rng, device=device)
    step = sw.parallelize(model, model.batch(1), plan=plan, device=device)
    optimizer_ops.assert_updates_as_by_hand(name, step, step.state_dict)
print("done")

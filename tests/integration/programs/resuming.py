"""`resuming.py save|load FOLDER CASES [DEVICE]`: save under some plans, or go on from those saves under others."""

import json
import sys
from pathlib import Path

import numpy as np
from support.checkpoints import BATCH, Noisy, assembled, assert_same_weights, counting_reads, losses, shards_in
from support.models import Mlp, mlp_batch, random_plan, tiny_gpt
from support.optimizers import Tables, optimizer, table_batches

import shardwright as sw

action, folder, cases, device = sys.argv[1], Path(sys.argv[2]), sys.argv[3].split(","), [*sys.argv, "numpy"][4]
saves = action == "save"


def field_row(kind):
    """A user who resumes under other tensor and pipeline sizes."""
    model, batch = (
        (Noisy(pairs=4), BATCH) if kind == "mlp" else tiny_gpt(4, width=12, heads=3, rows=4, length=4, vocabulary=11)
    )
    options = {"optimizer": sw.optim.AdamW(lr=lambda step: 0.002 * (step + 1)), "seed": 7}
    return model, [batch] * 6, options | {"plan": "pipeline" if saves else "tensor"}


def any_plan(seed, dtype=None):
    model, batch = tiny_gpt(layers=2, width=12, heads=3, rows=4, length=4, vocabulary=11)
    options = {"optimizer": sw.optim.SGD(lr=0.05, momentum=0.9), "dtype": dtype}
    rng = np.random.default_rng([int(seed), sw.world_size()])
    return model, [batch] * 6, options | {"plan": random_plan(model, batch, rng, int(rng.integers(1, 3)), **options)}


def tables(seed, kind):
    model, batches = (
        Tables(**{"cached": {"cache_rows": 14 if saves else 17}, "sparse": {"sparse": True}}[kind]),
        table_batches((5,) * 6),
    )
    options = {"optimizer": optimizer("adamw")}
    rng = np.random.default_rng([int(seed), sw.world_size()])
    return model, batches, options | {"plan": random_plan(model, batches[0], rng, **options)}


def resume(case):
    name, *settings = case.split(":")
    model, batches, options = globals()[name](*settings)
    step = sw.parallelize(model, batches[0], device=device, **options)

    def rest():
        return [float(step(*batch)) for batch in batches[step.count :]]

    if saves:
        for batch in batches[:3]:
            step(*batch)
        at_save = step.state_dict()
        step.save(folder / case, {"case": case}, wait=False)
        unbroken, weights = rest(), step.state_dict()
        step.load(folder / case)
        assert rest() == unbroken, case
        assert_same_weights(step, weights)
        if sw.rank() == 0:
            stored = assembled(folder / case)
            distinct = {id(array): name for name, array in reversed(at_save.items())}
            assert {key for key in stored if key.startswith("weight:")} == {f"weight:{x}" for x in distinct.values()}
            assert all(np.array_equal(stored[f"weight:{name}"], at_save[name]) for name in distinct.values()), case
            (folder / f"{case}.json").write_text(json.dumps(unbroken))
        return
    assert step.load(folder / case) == {"case": case} and step.count == 3
    step.save(folder / "again")
    if sw.rank() == 0:
        before, after = assembled(folder / case), assembled(folder / "again")
        assert all(np.array_equal(x, after[key]) for key, x in before.items() if not key.startswith("cache:")), case
    expected = json.loads((folder / f"{case}.json").read_text())
    np.testing.assert_allclose(rest(), expected, rtol=1e-2 if options.get("dtype") else 1e-5, err_msg=case)


def shares():
    """Copies share the writing, and each rank reads about its own part."""
    model, batch = Mlp(128, 1536, 2), mlp_batch(4, 128)
    shard = {"up.*.weight": (sw.world_size(), 1), "down.*.weight": (1, sw.world_size())}
    options = {"plan": "data"} if saves else {"plan": "tensor", "shard": shard}
    options |= {"optimizer": sw.optim.AdamW(), "device": device}
    step = sw.parallelize(model, batch, **options)
    state = 3 * sum(x.size * 4 for _, x in model.named_parameters())
    if saves:
        losses(step, 1, batch)
        step.save(folder / "shares")
        sizes = [file.stat().st_size for file in shards_in(folder / "shares")]
        assert state < sum(sizes) < 1.01 * state and max(sizes) < 1.1 * state / sw.world_size(), sizes
        return
    with counting_reads() as counts:
        step.load(folder / "shares")
    assert state / sw.world_size() <= sum(counts) < 1.02 * state / sw.world_size(), (sum(counts), state)
    with counting_reads() as counts:
        sw.parallelize(model, batch, weights=folder / "shares", **options)
    assert sum(counts) < 1.5 * state / 3 / sw.world_size(), (sum(counts), state)


for case in cases:
    shares() if case == "shares" else resume(case)
print("done" * (sw.rank() == 0))

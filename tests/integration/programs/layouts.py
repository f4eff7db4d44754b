"""Each case, a network and a layout as in gpt:data=2,tensor=4, gives the losses and weights of one rank.

Arguments: a folder for one rank's results, the device, and the cases. On one rank it writes those results.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from support.large_plans import routed_decoder
from support.models import tiny_gpt
from support.networks import Recommender, UNet

import shardwright as sw
from shardwright.frontends.decoders import Decoder
from shardwright.planner.plan.file import data_of
from shardwright.planner.problem.fixing import DEGREES, parse_fix

folder, device, *cases = sys.argv[1:]


def network(name):
    if name in ("unet", "recommender"):
        model = UNet() if name == "unet" else Recommender()
        return model, model.batch(8)
    if name == "uneven":
        return routed_decoder(np.random.default_rng(0), 8, 16, skew=2.0, packed=True, dtype=np.float32)
    model, (ids, _) = tiny_gpt(layers=4, rows=8, length=12, vocabulary=37)
    if name == "experts":
        changes = {"rotary_base": 1e4, "gated": True, "feed_forward_bias": False, "experts": 4, "layers": 2}
        model = Decoder(replace(model.shape, **changes, fused_qkv=False, key_value_heads=2))
    return model, (ids, np.where(ids % 5 == 0, -100, ids))


def run(name, plan):
    """Three steps, and one on a shorter batch."""
    (model, batch), optimizer = network(name), sw.optim.SGD(0.5, momentum=0.9)
    step = sw.parallelize(model, batch, optimizer=optimizer, plan=plan, clip_norm=1, device=device, seed=3)
    results = [step(*batch) for _ in range(3)] + [step(*(x[:5] for x in batch))]
    numbers = [x for result in results for x in (result.loss, result.grad_norm)]
    return data_of(step.plan.record), np.concatenate([numbers, *(x.ravel() for x in step.state_dict().values())])


for name, _, layout in (case.partition(":") for case in cases):
    file, fix = Path(folder, f"{name}.npy"), parse_fix(layout)
    if sw.world_size() > 1:
        record, found = run(name, fix)
        named = {"ring", "zero", *(DEGREES if "expert_tensor" not in fix else ())}
        assert all(record["layout"][key] == int(fix[key]) for key in fix.keys() & named), record["layout"]
        assert "dispatch" not in fix or record["layout"]["all_to_all"] == int(fix["expert"]), record["layout"]
        assert "overlap" not in fix or record["matmul_pieces"] > 1
        assert all(str(record[key]) == fix[key] for key in fix.keys() & record.keys()), layout
        np.testing.assert_allclose(found, np.load(file), 1e-4, 1e-5, err_msg=layout)
    elif not file.exists():
        np.save(file, run(name, None)[1])
print("done")

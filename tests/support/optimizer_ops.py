"""A model for each optimizer op, which applies it to the gradient that it is given."""

import numpy as np

import shardwright as sw
from support.optimizers import FORMULAS

SHAPE, BETAS = (7, 4), (0.8, 0.9)
MOMENTS = {"lr": 0.1, "betas": BETAS, "eps": 1e-3}
SHRINKING = {"lr": 0.2, "l1": 0.1, "l2": 0.3}


def _adam_settings(t):
    return (0.8**t, 0.9**t, 0.1, *BETAS, 1e-3)


# By MindSpore's name: the state's first values, the operands from (weight, state, gradient, t), and the formula.
TRIALS = {
    "SGD": (
        (0, 1),
        lambda w, s, g, t: (w, *g, 0.1, s[0], 0.8, s[1], 0.0, 0.2),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.2}),
    ),
    "Adam": ((0, 0), lambda w, s, g, t: (w, *s, *_adam_settings(t), *g), ("FusedSparseAdam", MOMENTS)),
    "AdamWeightDecay": (
        (0, 0),
        lambda w, s, g, t: (w, *s, 0.1, *BETAS, 1e-3, 0.2, *g),
        ("AdamWeightDecay", {**MOMENTS, "weight_decay": 0.2}),
    ),
    "Lamb": (
        (0, 0),
        lambda w, s, g, t: (w, *s, 0.1, *BETAS, 1e-3, 0.2, t, *g),
        ("Lamb", {**MOMENTS, "weight_decay": 0.2}),
    ),
    "Muon": (
        (0,),
        lambda w, s, g, t: (w, *s, 0.1, *g, 0.2, 0.8),
        ("Muon", {"lr": 0.1, "weight_decay": 0.2, "momentum": 0.8, "ns_steps": 5}),
    ),
    "FusedSparseAdam": (
        (0, 0),
        lambda w, s, g, t: (w, *s, *_adam_settings(t), *g, True),
        ("FusedSparseAdam", {**MOMENTS, "nesterov": True}),
    ),
    "SparseApplyFtrl": (
        (0.3, 0),
        lambda w, s, g, t: (w, *s, *g, 0.2, 0.1, 0.3),
        ("SparseApplyFtrl", {**SHRINKING, "lr_power": -0.5, "initial_accum": 0.3}),
    ),
    "SparseApplyProximalAdagrad": (
        (0.3,),
        lambda w, s, g, t: (w, *s, 0.2, 0.1, 0.3, *g),
        ("SparseApplyProximalAdagrad", {**SHRINKING, "initial_accum": 0.3}),
    ),
}


class Updating(sw.nn.Module):
    def __init__(self, name):
        self.name, self.weight = name, sw.nn.Parameter(np.random.default_rng(0).standard_normal(SHAPE))
        self.state = [sw.nn.Parameter(np.full(SHAPE, float(first))) for first in TRIALS[name][0]]

    def forward(self, t, *gradient):
        result = sw.ops.get(self.name)(*TRIALS[self.name][1](self.weight, self.state, gradient, t))
        return result[0] if isinstance(result, tuple) else result

    def batch(self, t):
        rng = np.random.default_rng(t)
        if "Sparse" not in self.name:
            return np.array(float(t)), rng.standard_normal(SHAPE)
        return np.array(float(t)), rng.standard_normal((4, SHAPE[1])), np.array([t, 6, t, 0])


def assert_updates_as_by_hand(name, run, state_dict):
    model, (kind, options), state = Updating(name), TRIALS[name][2], {}
    weight = model.weight.numpy()
    for t in (1, 2, 3):
        _, grad, *indices = batch = model.batch(t)
        if indices:
            grad = np.eye(SHAPE[0])[indices[0]].T @ grad
        weight = FORMULAS[kind](weight, grad, state, t, **options)
        np.testing.assert_allclose(run(*batch), weight, rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(state_dict()["weight"], weight, rtol=1e-9, atol=1e-12)

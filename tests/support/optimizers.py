"""The optimizers written out in NumPy from their published formulas, and a model with tables to train with them."""

import copy

import numpy as np

import shardwright as sw

MOMENTS = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}
SETTINGS = {
    "plain": ("SGD", {"lr": 0.3}),
    "momentum": ("SGD", {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.1}),
    "adamw": ("AdamW", MOMENTS),
    "adam_weight_decay": ("AdamWeightDecay", MOMENTS),
    "fused_sparse_adam": ("FusedSparseAdam", {**MOMENTS, "nesterov": True}),
    "ftrl": ("SparseApplyFtrl", {"lr": 0.5, "l1": 0.002, "l2": 0.1, "lr_power": -0.6, "initial_accum": 0.3}),
    "proximal_adagrad": ("SparseApplyProximalAdagrad", {"lr": 0.2, "l1": 0.1, "l2": 0.1, "initial_accum": 0.3}),
    "lamb": ("Lamb", MOMENTS),
    "muon": ("Muon", {"lr": 0.05, "weight_decay": 0.1, "momentum": 0.8, "ns_steps": 2}),
}
BY_ROWS = [name for name in SETTINGS if name not in ("lamb", "muon")]


def optimizer(setting):
    kind, options = SETTINGS[setting]
    return getattr(sw.optim, kind)(**options)


def _moments(state, g, betas):
    state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
    return state["m"], state["v"]


def _corrected(state, g, t, betas, eps):
    m, v = _moments(state, g, betas)
    return m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)


def _sgd(w, g, state, t, lr, momentum=0, weight_decay=0):
    state["m"] = momentum * state.get("m", 0) + g + weight_decay * w
    return w - lr * state["m"]


def _adamw(w, g, state, t, lr, weight_decay, betas=(0.9, 0.999), eps=1e-8):
    return w - lr * (_corrected(state, g, t, betas, eps) + weight_decay * w)


def _adam_weight_decay(w, g, state, t, lr, betas, eps, weight_decay):
    m, v = _moments(state, g, betas)
    return w - lr * (m / (np.sqrt(v) + eps) + weight_decay * w)


def _fused_sparse_adam(w, g, state, t, lr, betas, eps, weight_decay=0, nesterov=False):
    g = g + weight_decay * w
    m, v = _moments(state, g, betas)
    m = betas[0] * m + (1 - betas[0]) * g if nesterov else m
    return w - lr * np.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t) * m / (np.sqrt(v) + eps)


def _lamb(w, g, state, t, lr, betas, eps, weight_decay):
    move = _corrected(state, g, t, betas, eps) + weight_decay * w
    size, length = np.linalg.norm(w), np.linalg.norm(move)
    return w - lr * (size / length if size and length else 1) * move


def _muon(w, g, state, t, lr, weight_decay, momentum, ns_steps):
    """A Newton-Schulz step is a polynomial of each singular value."""
    if w.ndim != 2:
        return _adamw(w, g, state, t, lr, weight_decay)
    state["m"] = momentum * state.get("m", 0) + (1 - momentum) * g
    u, s, v = np.linalg.svd((1 - momentum) * g + momentum * state["m"], full_matrices=False)
    s = s / max(np.linalg.norm(s), 1e-7)
    for _ in range(ns_steps):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return w * (1 - lr * weight_decay) - lr * np.sqrt(max(1, w.shape[0] / w.shape[1])) * (u * s) @ v


def _rows_with_gradient(g):
    return np.flatnonzero(g.reshape(len(g), -1).any(1))


def _ftrl(w, g, state, t, lr, l1, l2, lr_power, initial_accum):
    w, accum, linear = w.copy(), state.setdefault("a", w * 0 + initial_accum), state.setdefault("z", w * 0)
    for i in _rows_with_gradient(g):
        grown = accum[i] + g[i] ** 2
        linear[i] += g[i] - (grown**-lr_power - accum[i] ** -lr_power) / lr * w[i]
        w[i] = (np.clip(linear[i], -l1, l1) - linear[i]) / (grown**-lr_power / lr + 2 * l2)
        accum[i] = grown
    return w


def _proximal_adagrad(w, g, state, t, lr, l1, l2, initial_accum):
    w, accum = w.copy(), state.setdefault("a", w * 0 + initial_accum)
    for i in _rows_with_gradient(g):
        accum[i] += g[i] ** 2
        moved = w[i] - lr * g[i] / np.sqrt(accum[i])
        w[i] = (moved - np.clip(moved, -lr * l1, lr * l1)) / (1 + lr * l2)
    return w


FORMULAS = {
    "SGD": _sgd,
    "AdamW": _adamw,
    "AdamWeightDecay": _adam_weight_decay,
    "FusedSparseAdam": _fused_sparse_adam,
    "Lamb": _lamb,
    "Muon": _muon,
    "SparseApplyFtrl": _ftrl,
    "SparseApplyProximalAdagrad": _proximal_adagrad,
}


def train_by_hand(model, batches, setting, clip_norm=None):
    """The losses, gradient norms and final weights. The gradients are dense ones, from eager mode on a copy."""
    model, (kind, options) = copy.deepcopy(model), SETTINGS[setting]
    weights = {name: x.astype(np.float64) for name, x in model.state_dict().items()}
    states, losses, norms = {name: {} for name in weights}, [], []
    for t, batch in enumerate(batches, 1):
        model.zero_grad()
        loss = model(*batch)
        loss.backward()
        grads = {name: x.grad.numpy().astype(np.float64) for name, x in model.named_parameters() if x.grad is not None}
        losses.append(float(loss))
        norms.append(np.sqrt(sum(np.sum(g**2) for g in grads.values())))
        scale = min(1, (clip_norm or np.inf) / (norms[-1] + 1e-6))
        weights |= {
            name: FORMULAS[kind](weights[name], g * scale, states[name], t, **options) for name, g in grads.items()
        }
        model.load_state_dict(weights)
    return losses, norms, weights


def assert_trains_as_by_hand(step, model, batches, setting, clip_norm=None):
    losses, norms, weights = train_by_hand(model, batches, setting, clip_norm)
    results = [step(*batch) for batch in batches]
    np.testing.assert_allclose([x.loss for x in results], losses, rtol=2e-5)
    np.testing.assert_allclose([x.grad_norm for x in results], norms, rtol=2e-5)
    found = step.state_dict()
    assert found.keys() == weights.keys()
    for name, array in found.items():
        np.testing.assert_allclose(array, weights[name], rtol=1e-5, atol=1e-5, err_msg=name)


class Tables(sw.nn.Module):
    """A table that is read twice and whose columns are reshaped, one of width 1, and one that no batch row picks."""

    def __init__(self, **table):
        self.items, self.biases = sw.nn.Embedding(41, 6, **table), sw.nn.Embedding(41, 1, **table)
        self.places, self.head = sw.nn.Embedding(3, 6, **table), sw.nn.Linear(3, 2)

    def forward(self, seen, offered, target):
        history = self.items(seen) * self.places(sw.ops.iota(2)) + self.items(40 - offered)[:, None]
        scores = self.head(sw.ops.tanh(history).reshape(-1, 2, 2, 3)).sum((1, 2))
        return sw.ops.mse_loss(scores + self.biases(offered), target)


def table_batches(rows=(5, 5, 5, 3, 5, 5), seed=0):
    """Each has at most 14 distinct items, and at least one twice."""
    rng, batches = np.random.default_rng(seed), []
    for count in rows:
        seen = rng.integers(0, 41, (count, 2))
        seen[-1, 1] = seen[0, 0]
        batches.append((seen, rng.integers(0, 41, count), rng.standard_normal((count, 2), np.float32)))
    return batches

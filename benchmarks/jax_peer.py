"""Time one training step of a workload in JAX (XLA's SPMD partitioner); prints one JSON line.

python jax_peer.py gpt_bytes single|dp|tp [STEPS]
"""

import itertools
import os
import sys
import time

import jax
import numpy as np
import torch
from harness import report, time_steps
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import WORKLOADS, Gpt

name, mode = sys.argv[1:3]
jax.config.update("jax_num_cpu_devices", 1 if mode == "single" else len(os.sched_getaffinity(0)))
torch.manual_seed(0)
model, torch_batch = WORKLOADS[name]()


def linear(w, key, x):
    return x @ w[f"{key}.weight"].T + w[f"{key}.bias"]


def norm(w, key, x):
    x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * w[f"{key}.weight"] + w[f"{key}.bias"]


def dropout(rng, x, rate):
    return jnp.where(jax.random.bernoulli(rng, 1 - rate, x.shape), x / (1 - rate), 0) if rate else x


def gpt_loss(w, rng, ids, targets):
    rows, length = ids.shape
    x = w["tokens.weight"][ids] + w["places.weight"]
    for i, block in enumerate(model.blocks):
        at, keys = f"blocks.{i}", jax.random.split(jax.random.fold_in(rng, i), 3)
        h = norm(w, f"{at}.norm1", x)
        q, k, v = (linear(w, f"{at}.{p}", h).reshape(rows, length, -1, block.head_size) for p in "qkv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / block.head_size**0.5
        scores = jnp.where(np.tri(length, dtype=bool), scores, -jnp.inf)
        h = jnp.einsum("bhqk,bkhd->bqhd", dropout(keys[0], jax.nn.softmax(scores), block.dropout), v)
        x += dropout(keys[1], linear(w, f"{at}.out", h.reshape(x.shape)), block.dropout)
        h = jax.nn.gelu(linear(w, f"{at}.up", norm(w, f"{at}.norm2", x)), approximate=False)
        x += dropout(keys[2], linear(w, f"{at}.down", h), block.dropout)
    log_p = jax.nn.log_softmax(norm(w, "norm", x) @ w["tokens.weight"].T)
    return -jnp.take_along_axis(log_p, targets[..., None], -1).mean()


def mlp_loss(w, _rng, x, y):
    for i in range(len(model.up)):
        x += linear(w, f"down.{i}", jax.nn.relu(linear(w, f"up.{i}", x)))
    return ((x - y) ** 2).mean()


def step(w, m, v, t, *batch):
    loss_of = gpt_loss if isinstance(model, Gpt) else mlp_loss
    loss, g = jax.value_and_grad(loss_of)(w, jax.random.key(t), *batch)
    m = {k: 0.9 * m[k] + 0.1 * g[k] for k in w}
    v = {k: 0.999 * v[k] + 0.001 * g[k] ** 2 for k in w}
    move = {k: m[k] / (1 - 0.9**t) / (jnp.sqrt(v[k] / (1 - 0.999**t)) + 1e-8) for k in w}
    return {k: w[k] * (1 - 3e-6) - 3e-4 * move[k] for k in w}, m, v, loss


def place(array, *spec):
    return jax.device_put(array, NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec(*spec)))


def weight_spec(key):
    parts = set(key.split("."))
    if mode == "tp" and parts & {"q", "k", "v", "up"}:
        return ("x",)
    return (None, "x") if mode == "tp" and parts & {"out", "down"} and "weight" in parts else ()


w, m, v = (
    {k: place(p.detach().numpy() * scale, *weight_spec(k)) for k, p in model.named_parameters()} for scale in (1, 0, 0)
)
batch = [place(t.numpy(), *["x"] * (mode == "dp")) for t in torch_batch]
layouts = {k: a.sharding for k, a in w.items()}
compiled = jax.jit(step, donate_argnums=(0, 1, 2), out_shardings=(layouts, layouts, layouts, None))
counts = itertools.count(1)


def take_step():
    global w, m, v
    w, m, v, _ = jax.block_until_ready(compiled(w, m, v, next(counts), *batch))


report(name, f"jax-{mode}", time_steps(take_step, time.perf_counter(), int(sys.argv[3]) if sys.argv[3:] else 5))

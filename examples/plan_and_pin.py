"""A model written with `sw.nn`, without PyTorch: compare two plans, then train with one.

shardwright run -n 2 examples/plan_and_pin.py
"""

import numpy as np

import shardwright as sw


class Residual(sw.nn.Module):
    def __init__(self, width, hidden):
        self.up, self.down = sw.nn.Linear(width, hidden), sw.nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(sw.ops.relu(self.up(x)))


model = sw.nn.Sequential(*(Residual(256, 2048) for _ in range(3)))
x = np.random.default_rng(0).standard_normal((32, 256), np.float32)
batch = (x, np.tanh(x))
options = {"optimizer": sw.optim.AdamW(lr=1e-3), "loss_fn": sw.ops.mse_loss}

searched = sw.plan(model, batch, **options)
by_rows = sw.plan(model, batch, shard={"x": (sw.world_size(), 1)}, **options)
step = sw.parallelize(model, batch, plan=searched, **options)
losses = [float(step(*batch)) for _ in range(20)]

if sw.rank() == 0:
    print(searched)
    print(f"\nPinning the input's rows would take {by_rows.step_time / searched.step_time:.2f} times as long.")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")

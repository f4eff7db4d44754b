"""Add two ops, try them at once, and then train with them on any number of ranks.

shardwright run -n 2 examples/custom_op.py
"""

import numpy as np

import shardwright as sw


@sw.register_op("... h:whole, h -> ... h")
def unit_rows(x, gain, eps=1e-6):
    """Written with sw.ops, it gets its gradient and its kernels from them."""
    return x * sw.ops.rsqrt(sw.ops.square(x).sum(-1, True) + eps) * gain


@sw.register_op(
    "... -> ...", numpy=True, c="{0} > 0 ? {0} * {0} : 0", gradient=lambda g, out, x: 2 * g * sw.ops.relu(x)
)
def squared_relu(x):
    """A NumPy function. With the C expression it is fused into loops, on CPUs and GPUs."""
    return np.maximum(x, 0) ** 2


class Model(sw.nn.Module):
    def __init__(self):
        self.gain = sw.nn.Parameter(16, sw.nn.constant(4))
        self.up, self.down = sw.nn.Linear(16, 64), sw.nn.Linear(64, 1)

    def forward(self, x, y):
        return sw.ops.mse_loss(self.down(squared_relu(self.up(unit_rows(x, self.gain)))), y)


model, x = Model(), np.random.default_rng(0).standard_normal((256, 16), np.float32)
y = np.abs(x[:, :1])

loss = model(sw.Tensor(x), sw.Tensor(y))  # eager: each op runs at once, on this process
loss.backward()

step = sw.parallelize(model, (x, y), optimizer=sw.optim.AdamW(lr=0.01))
losses = [float(step(x, y)) for _ in range(60)]
if sw.rank() == 0:
    print(f"eager loss {float(loss):.4f}, gradient of the gain {np.linalg.norm(model.gain.grad):.4f}")
    print(f"parallel loss {losses[0]:.4f}, and {losses[-1]:.4f} after {len(losses)} steps")

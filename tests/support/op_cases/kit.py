"""What op cases are made of, and how one is run."""

from typing import NamedTuple

import numpy as np
import torch

import shardwright as sw
from support.models import Function, loss_and_gradients

rng = np.random.default_rng(0)


def reseed():
    """Before each family, so that its inputs do not depend on the others."""
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def real(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def positive(*shape):
    return np.abs(real(*shape)) + np.float32(0.3)


def integers(bound, *shape):
    return rng.integers(0, bound, shape)


class Case(NamedTuple):
    op: str
    inputs: list
    reference: object
    attributes: dict = {}  # noqa: RUF012
    offsets: tuple = ()
    """They make the first input ragged."""


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def apply(case, operands):
    op = sw.ops.get(case.op)
    if case.offsets:
        operands = [sw.ops.lod_reset(operands[0], target_lod=case.offsets), *operands[1:]]
    named = dict(zip(op.op.operands, [operands] if op.op.variadic else operands, strict=False))
    return _as_list(op(**named, **case.attributes))


def _padded(mix, x):
    """To the shape of a result whose size is only bounded."""
    return (
        np.pad(mix, [(0, room - size) for room, size in zip(x.shape, mix.shape, strict=True)], constant_values=9)
        if x.bounded
        else mix
    )


class Trial:
    """A case as a model whose parameters are the op's inputs, with PyTorch's values and gradients."""

    def __init__(self, case):
        tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in case.inputs]
        expected = _as_list(case.reference(*tensors))
        mixes = [np.random.default_rng(1).standard_normal(x.shape).astype(np.float32) for x in expected]
        loss = sum((x * torch.tensor(mix)).sum() for x, mix in zip(expected, mixes, strict=True))
        if loss.requires_grad:
            loss.backward()

        def forward(anchor, *operands):
            results = apply(case, list(operands))
            total = sum((x * _padded(mix, x)).sum() for x, mix in zip(results, mixes, strict=True))
            return {"loss": total + anchor, **{str(i): x for i, x in enumerate(results)}}

        self.model, self.values = Function(forward, np.float32(0), *case.inputs), [x.detach().numpy() for x in expected]
        self.outputs, self.grads = range(len(expected)), {}
        for i, tensor in enumerate(tensors, 1):
            self.model.w[i].requires_grad = tensor.grad is not None and bool(tensor.grad.isfinite().all())
            self.grads |= {f"w.{i}": tensor.grad} if self.model.w[i].requires_grad else {}

    def check_values(self, values):
        for found, wanted in zip(values, self.values, strict=True):
            np.testing.assert_allclose(np.asarray(found), wanted, rtol=1e-5, atol=2e-6, strict=True)

    def check_eagerly(self):
        self.model.zero_grad()
        loss, *values = self.model().values()
        self.check_values(values)
        if self.grads:
            loss.backward()
        for name, wanted in self.grads.items():
            found = dict(self.model.named_parameters())[name].grad
            np.testing.assert_allclose(0 if found is None else found, wanted, rtol=1e-4, atol=1e-5)

    def check(self, device):
        result, grads = loss_and_gradients(self.model, (), outputs=self.outputs, device=device)
        self.check_values(result.outputs.values())
        for name, wanted in self.grads.items():
            np.testing.assert_allclose(grads[name], wanted, rtol=1e-4, atol=1e-5)

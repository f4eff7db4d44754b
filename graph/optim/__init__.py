"""Optimizers, with PyTorch's argument names, and its defaults and arithmetic where it has them; else MindSpore's."""

from shardwright.graph.optim.by_rows import FusedSparseAdam, SparseApplyFtrl, SparseApplyProximalAdagrad
from shardwright.graph.optim.by_weights import Lamb, Muon
from shardwright.graph.optim.pointwise import SGD, Adam, AdamW, AdamWeightDecay

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "AdamWeightDecay",
    "FusedSparseAdam",
    "Lamb",
    "Muon",
    "SparseApplyFtrl",
    "SparseApplyProximalAdagrad",
]

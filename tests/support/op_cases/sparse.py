"""Sparse look-ups. The optimizers' ops change their operands, and have tests/graph/test_optimizer_ops.py."""

import torch

from support.op_cases.kit import Case, integers, real

CASES = [
    Case("sparse_gather_v2", [real(7, 4), integers(7, 3, 4)], lambda table, i: table[i]),
    Case("sparse_gather_v2", [real(5, 2, 3), integers(5, 6)], lambda table, i: table[i]),
    Case("sparse_gather_v2", [real(3, 5), integers(5, 4)], lambda table, i: table[:, i], {"axis": 1}),
    Case(
        "sparse_gather_v2",
        [real(3, 4), integers(3, 8)],
        lambda table, i: torch.nn.functional.embedding(i, table, padding_idx=1),
        {"padding_idx": 1},
    ),
]

TESTED_ELSEWHERE = {
    "adam",
    "adam_weight_decay",
    "fused_sparse_adam",
    "lamb",
    "muon",
    "sgd",
    "sparse_apply_ftrl",
    "sparse_apply_proximal_adagrad",
}

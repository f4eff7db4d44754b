"""Ragged tensors, and results whose size depends on data."""

import itertools

import numpy as np
import torch
from torch.nn import functional as F

from support.op_cases.kit import Case, integers, real

OFFSETS = (0, 3, 3, 4, 9)


def _sequences(x):
    return [x[start:stop] for start, stop in itertools.pairwise(OFFSETS)]


def _pool(pool_type, function):
    def reference(x):
        return torch.stack([function(rows) if len(rows) else torch.full(x.shape[1:], 7.0) for rows in _sequences(x)])

    return Case("sequence_pool", [real(9, 3)], reference, {"pool_type": pool_type, "pad_value": 7}, OFFSETS)


def _packed(*tensors):
    parts = zip(*(_sequences(x) for x in tensors), strict=True)
    each = (F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in part), is_causal=True) for part in parts)
    return torch.cat(list(each), 1).transpose(0, 1)


def _unique(x):
    distinct = list(dict.fromkeys(x.tolist()))
    return torch.tensor(distinct), torch.tensor([distinct.index(item) for item in x.tolist()])


CASES = [
    Case("lod_reset", [real(6, 2)], torch.clone, {"target_lod": (0, 4, 6)}),
    _pool("sum", lambda rows: rows.sum(0)),
    _pool("AVERAGE", lambda rows: rows.mean(0)),
    _pool("sqrt", lambda rows: rows.sum(0) / len(rows) ** 0.5),
    _pool("max", lambda rows: rows.amax(0)),
    _pool("first", lambda rows: rows[0]),
    _pool("last", lambda rows: rows[-1]),
    Case("sequence_softmax", [real(9, 2) * 9], lambda x: torch.cat([y.softmax(0) for y in _sequences(x)]), {}, OFFSETS),
    Case("sequence_positions", [real(9, 2)], lambda x: torch.tensor([0, 1, 2, 0, 0, 1, 2, 3, 4]), {}, OFFSETS),
    Case("packed_attention", [real(9, 2, 4), real(9, 2, 4), real(9, 2, 3)], _packed, {"causal": True}, OFFSETS),
    Case("compress", [real(3, 6), real(6) > 0], lambda x, mask: x[:, mask], {"axis": 1}),
    Case("masked_select", [real(3, 5), real(5) > 0], torch.masked_select),
    Case("masked_select", [real(1), np.zeros(1, bool)], torch.masked_select),
    Case("nonzero", [integers(2, 3, 4)], torch.nonzero),
    Case("unique", [integers(6, 11)], _unique),
]

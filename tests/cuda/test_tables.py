"""Optimizers, row-sparse gradients and tables in host memory, on a GPU."""

import numpy as np
import pytest
from support.jobs import on_ranks
from support.optimizers import Tables, assert_trains_as_by_hand, optimizer, table_batches

import shardwright as sw


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("table", "setting"),
    [({"cache_rows": 14}, "momentum"), ({"cache_rows": 14}, "ftrl"), ({"sparse": True}, "lamb"), ({}, "muon")],
    ids=str,
)
def test_optimizers_follow_their_formulas(cuda, table, setting):
    batches = table_batches((5,) * 4)
    step = sw.parallelize(Tables(**table), batches[0], optimizer=optimizer(setting), clip_norm=1.0, device="cuda")
    assert_trains_as_by_hand(step, Tables(), batches, setting, 1.0)


class Wide(sw.nn.Module):
    def __init__(self, **table):
        self.table = sw.nn.Embedding(12, 96, **table)

    def forward(self, ids):
        return sw.ops.square(self.table(ids)).mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gap", [0, 1 << 20])
def test_cached_rows_are_copied_alone_or_with_those_between(cuda, gap, monkeypatch):
    monkeypatch.setattr("shardwright.runtime.cuda.memory._BYTES_PER_COPY", gap)
    batches = [(np.array(ids),) for ids in ([0, 1, 2, 3], [1, 3, 8, 9], [0, 11, 9, 9], [1, 2, 8, 3])]
    step = sw.parallelize(Wide(cache_rows=4), batches[0], optimizer=optimizer("adamw"), device="cuda")
    assert_trains_as_by_hand(step, Wide(), batches, "adamw")


@pytest.mark.slow
@pytest.mark.cuda_source
@pytest.mark.usefixtures("new_emulator")
def test_tables_on_emulated_gpus():
    on_ranks(2, "emulated", "own", "tables", 0, 3, "cuda", timeout=500)

"""Any plan, on real ranks, gives one device's answer."""

import numpy as np
import pytest
import torch
from support import full_size
from support.hosts import PRETENDED_HOSTS
from support.jobs import on_ranks, slow
from support.torch_models import train_in_torch


@pytest.mark.parametrize("ranks", [slow(1), slow(2), 3, slow(4), slow(6)])
def test_random_graphs_under_random_plans(ranks):
    on_ranks(ranks, "random_graphs", 0, {1: 10, 2: 12, 3: 8, 4: 8, 6: 4}[ranks], "numpy")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_random_graphs_with_compiled_kernels(ranks):
    on_ranks(ranks, "random_graphs", 100, 4, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "env", "hosts"), [(3, {}, 1), (6, {}, 1), (4, PRETENDED_HOSTS, 2)])
def test_every_layout_goes_to_every_other(ranks, env, hosts):
    assert f"done {hosts}" in on_ranks(ranks, "redistribution", "numpy", env=env).stdout


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_small_models_match_pytorch(ranks):
    on_ranks(ranks, "torch_agreement", timeout=400)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "count"), [(2, 6), (3, 1), (3, 4)])
def test_mixed_precision_under_any_plan(ranks, count):
    on_ranks(ranks, "mixed_precision", "cpu", count)


@pytest.mark.parametrize(("ranks", "mesh"), [(2, (2,)), slow(3, (3,)), slow(4, (2, 2))])
def test_every_strategy_of_every_op(ranks, mesh):
    on_ranks(ranks, "strategies", 1, 0, *mesh, timeout=590)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "device", "rounds"), [(3, "numpy", 1), (2, "cpu", 8)])
def test_halos_selections_ragged_batches_and_other_shapes(ranks, device, rounds):
    on_ranks(ranks, "any_shape", device, rounds)


@pytest.mark.parametrize("ranks", [1, 3])
def test_collectives_on_arrays_and_updated_parameters(ranks):
    on_ranks(ranks, "comm")


@pytest.mark.parametrize("counts", [(1, 2), slow((1, 3, 4))], ids=str)
def test_dropout_ignores_the_layout(tmp_path, counts):
    runs = []
    for ranks in counts:
        on_ranks(ranks, "dropout", tmp_path / f"{ranks}.npz")
        runs.append(np.load(tmp_path / f"{ranks}.npz"))
    for run in runs:
        np.testing.assert_array_equal(run["masks"], runs[0]["masks"])
        np.testing.assert_array_equal(run["backward"], runs[0]["backward"])
        np.testing.assert_allclose(run["losses"], np.tile(runs[0]["losses"][0], (6, 1)), rtol=1e-5)
    masks = runs[0]["masks"][:, :3].reshape(6, -1)
    assert set(np.unique(masks)) == {0, 2}
    assert len(np.unique(masks, axis=0)) == 6, "each op has its own mask at each step"


@pytest.fixture(scope="module")
def pytorch_results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytorch")

    def results(name):
        file = folder / f"{name}.npz"
        if not file.exists():
            model, batch = full_size.load(name)
            model = full_size.with_float64_loss(model)
            losses, *_ = train_in_torch(model, batch, lambda p: torch.optim.AdamW(p, 3e-4), full_size.ADAMW_STEPS)
            *_, weights = train_in_torch(model, batch, lambda p: torch.optim.SGD(p, 0.01), full_size.SGD_STEPS)
            np.savez(file, losses=losses, **weights)
        return file

    return results


def _full_size_cases():
    for name in ("distilgpt2", "gpt_plain", "gpt_finetune", "mlp_wide"):
        for ranks in (1, 2, 3, 4):
            yield pytest.param(name, ranks, marks=[pytest.mark.download] * (name == "distilgpt2"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), list(_full_size_cases()))
def test_full_size_workloads_match_pytorch(name, ranks, pytorch_results):
    print(name, ranks, on_ranks(ranks, "full_size", name, pytorch_results(name), timeout=500).stdout)

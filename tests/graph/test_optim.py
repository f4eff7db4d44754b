import copy

import numpy as np
import pytest
import torch
from support.torch_models import small_mlp, train_in_torch

import shardwright as sw


def _assert_same_weights(step, expected):
    for name, array in step.state_dict().items():
        np.testing.assert_allclose(array, expected[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.01, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.3}),
    ],
)
def test_updates_match_pytorch(kind, options):
    torch.manual_seed(0)
    model, batch = small_mlp()
    _, norms, expected = train_in_torch(model, batch, lambda p: getattr(torch.optim, kind)(p, **options), 5, 0.5)
    step = sw.parallelize(model, batch, optimizer=getattr(sw.optim, kind)(**options), clip_norm=0.5)
    np.testing.assert_allclose([step(*batch).grad_norm for _ in range(5)], norms, rtol=1e-5)
    assert norms[0] > 0.5
    _assert_same_weights(step, expected)


@pytest.mark.parametrize(
    "options", [{}, {"lr": 0.02, "nesterov": False, "momentum": 0.7, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}]
)
def test_muon_matches_pytorch_in_both_spellings(options, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # PyTorch's Newton-Schulz steps round to it
    torch.manual_seed(0)
    model, batch = small_mlp()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 2)

    def muon(parameters):
        return torch.optim.Muon([p for p in parameters if p.ndim == 2], **options)

    _, _, expected = train_in_torch(model, batch, muon, 3)
    for own, optimizer in ((copy.deepcopy(model), sw.optim.Muon(**options)), (model, muon(model.parameters()))):
        step = sw.parallelize(own, batch, optimizer=optimizer, device="numpy")
        for _ in range(3):
            step(*batch)
        _assert_same_weights(step, expected)
    optimizer.param_groups[0]["ns_steps"] = 1
    reference, theirs = copy.deepcopy((model, optimizer))
    reference(*batch).backward()
    theirs.step()
    step(*batch)
    _assert_same_weights(step, reference.state_dict())


@pytest.mark.filterwarnings("error")
def test_groups_and_schedules_in_both_spellings():
    torch.manual_seed(0)
    model, batch = small_mlp()
    model.up[0].weight.requires_grad_(False)

    def scheduled(model):
        biases, weights = ([p for p in model.parameters() if p.ndim == n] for n in (1, 2))
        optimizer = torch.optim.AdamW(
            [{"params": biases, "weight_decay": 0}, {"params": weights}], 0.01, weight_decay=1
        )
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    reference = copy.deepcopy(model)
    (optimizer, scheduler), (followed, followed_scheduler) = scheduled(reference), scheduled(model)
    ours = sw.optim.AdamW(lambda step: 0.01 / (1 + step), weight_decay=1, groups={"*.bias": {"weight_decay": 0}})
    steps = [sw.parallelize(own, batch, optimizer=x) for own, x in ((copy.deepcopy(model), ours), (model, followed))]
    for _ in range(4):
        optimizer.zero_grad()
        reference(*batch).backward()
        optimizer.step()
        scheduler.step()
        for step in steps:
            step(*batch)
        followed_scheduler.step()
    for step in steps:
        _assert_same_weights(step, reference.state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: sw.optim.AdamW(model.parameters()), "parameters are not passed"),
        (lambda model: sw.optim.SGD(-1), "lr is -1"),
        (lambda model: sw.optim.AdamW(betas=(0.9, 1)), "betas"),
        (lambda model: sw.optim.AdamW(groups={"*.bais": {"lr": 0}}), "matches no parameter"),
        (lambda model: sw.optim.AdamW(groups={"*": {"decay": 0}}), "no option 'decay'"),
        (lambda model: sw.optim.Muon(adjust_lr_fn="rms"), "adjust_lr_fn is 'rms'"),
        (lambda model: sw.optim.Muon(ns_steps=2.5), "ns_steps is 2.5"),
        (lambda model: sw.optim.SparseApplyFtrl(lr_power=0.5), "lr_power is 0.5"),
        (lambda model: sw.optim.SparseApplyFtrl(lr=0), "divides by it"),
        (lambda model: sw.optim.AdamW, "Pass an instance"),
        (lambda model: torch.optim.RMSprop(model.parameters()), "RMSprop is not supported"),
        (lambda model: torch.optim.Adam(model.parameters(), amsgrad=True), "amsgrad"),
        (lambda model: torch.optim.SGD(small_mlp()[0].parameters()), "not a parameter of the model"),
    ],
)
def test_mistakes_are_named(make, message):
    model, batch = small_mlp()
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.parallelize(model, batch, optimizer=make(model))


def test_muon_under_mixed_precision_multiplies_in_bfloat16_as_pytorch_does():
    torch.manual_seed(0)
    model, batch = small_mlp()[0], (torch.randn(256, 10), torch.randn(256, 10))  # rounding fills a low rank with noise
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 2)
    before = copy.deepcopy(model.state_dict())
    _, _, expected = train_in_torch(model, batch, lambda own: torch.optim.Muon([x for x in own if x.ndim == 2]), 1)
    step = sw.parallelize(model, batch, optimizer=sw.optim.Muon(), dtype="bfloat16", device="numpy")
    step(*batch)
    calls = [x for x in step._executor.program.instructions if hasattr(x, "op") and "matmul" in x.op.name]
    assert {x.inputs[0].buffer.dtype.name for x in calls if x.origin.phase == "update"} == {"bfloat16"}
    for name, found in step.state_dict().items():
        move = expected[name] - before[name].numpy()
        assert np.linalg.norm(found - expected[name]) <= 0.1 * np.linalg.norm(move), name

"""A config that says "tied", whatever the files hold, gives the model that `from_pretrained` gives."""

import copy

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import torch_models
from torch import nn

import shardwright as sw
from shardwright.frontends import checkpoint
from shardwright.frontends.checkpoint import Start
from shardwright.frontends.torch.supply import supply_for
from shardwright.launch.cli.weight_exports import export_weights

HEAD, TABLE = "lm_head.weight", "transformer.wte.weight"


def on_meta(model):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def save(folder, model, changed=(), dropped=(), form="single"):
    """Each name has a copy of its own. Those that are changed differ in their last element alone."""
    state = {name: x.clone() for name, x in model.state_dict().items() if name not in dropped}
    for number, name in enumerate(changed, 1):
        state[name].view(-1)[-1] += number
    model.config.architectures = [type(model).__name__]
    if form == "sharded":
        model.save_pretrained(folder, state_dict=state, max_shard_size="8KB")
        assert HEAD in checkpoint.shards_of(folder / checkpoint.INDEX)
        return
    model.config.save_pretrained(folder)
    if form == "pickled":
        torch.save(state, folder / "pytorch_model.bin")
    else:
        save_file(state, folder / checkpoint.SINGLE, {"format": "pt"})


def ties(model):
    names = {}
    for name, x in model.named_parameters(remove_duplicate=False):
        names.setdefault(x, set()).add(name)
    return sorted(sorted(own) for own in names.values() if len(own) > 1)


@pytest.mark.parametrize(
    ("name", "changed", "dropped", "form"),
    [
        ("gpt2", [HEAD], [], "single"),
        ("gpt2", [HEAD], [], "sharded"),
        ("gpt2", [], [], "single"),
        ("gpt2", [HEAD], [TABLE], "single"),
        ("t5", [HEAD], [], "single"),
        ("t5", [HEAD], ["shared.weight"], "single"),
        ("t5", [HEAD, "decoder.embed_tokens.weight"], ["encoder.embed_tokens.weight"], "single"),
        ("bert", ["cls.predictions.decoder.bias"], [], "single"),
    ],
)
def test_ties_and_values_are_the_librarys(tmp_path, monkeypatch, name, changed, dropped, form):
    monkeypatch.setattr(checkpoint, "_WINDOW", 100)
    model = getattr(torch_models, name)()[0]
    save(tmp_path, model, changed, dropped, form)
    expected, empty = type(model).from_pretrained(tmp_path), on_meta(model)
    found = supply_for(empty, Start(tmp_path, 0)).parameters
    assert ties(empty) == ties(expected)
    for key, x in expected.named_parameters(remove_duplicate=False):
        np.testing.assert_array_equal(found[key].whole(np.float32), x.detach(), err_msg=key)


@pytest.mark.slow
def test_an_untied_head_trains_resumes_and_exports(tmp_path):
    (model, batch), folder = torch_models.gpt2(), tmp_path / "model"
    save(folder, model, [HEAD])
    expected = type(model).from_pretrained(folder).train()
    losses, _, weights = torch_models.train_in_torch(expected, batch, lambda p: torch.optim.SGD(p, lr=0.5), 3)
    empty = on_meta(model)
    optimizer = torch.optim.SGD(empty.named_parameters(), lr=0.5)
    first = sw.parallelize(empty, batch, optimizer=optimizer, weights=folder, device="numpy")
    found = [first(**batch).loss]
    first.save(tmp_path / "first")
    plan = sw.plan(folder, batch, optimizer=sw.optim.SGD(lr=0.5), device="numpy")
    second = sw.parallelize(folder, batch, optimizer=sw.optim.SGD(lr=0.5), plan=plan, device="numpy")
    second.load(tmp_path / "first")
    np.testing.assert_allclose(found + [second(**batch).loss for _ in range(2)], losses, rtol=1e-5)
    second.save(tmp_path / "second")
    exported = transformers.AutoModelForCausalLM.from_pretrained(export_weights(tmp_path / "second", "hf", None))
    for key, x in exported.state_dict().items():
        np.testing.assert_allclose(x, weights[key], atol=1e-5, err_msg=key)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*holds the whole model")
def test_a_head_in_a_pickled_file_is_kept(tmp_path):
    model, batch = torch_models.gpt2()
    save(tmp_path, model, [HEAD], form="pickled")
    found = sw.parallelize(tmp_path, batch, device="numpy").state_dict()
    for key, x in type(model).from_pretrained(tmp_path).state_dict().items():
        np.testing.assert_array_equal(found[key], x, err_msg=key)


@pytest.mark.parametrize("library", [nn, sw.nn])
def test_a_tie_in_the_code_that_the_file_contradicts_is_refused(tmp_path, library):
    first, second = library.Linear(30, 30, bias=False), library.Linear(30, 30, bias=False)
    second.weight, changed = first.weight, torch.zeros(30, 30)
    changed[-1, -1] = 1
    save_file({"0.weight": torch.zeros(30, 30), "1.weight": changed}, tmp_path / "w.safetensors")
    with pytest.raises(sw.ShardwrightError, match=r"0\.weight and 1\.weight are one tensor in the model, but differ"):
        sw.parallelize(library.Sequential(first, second), (np.ones((2, 30), np.float32),), weights=tmp_path)

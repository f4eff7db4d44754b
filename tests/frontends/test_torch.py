import gc
import weakref

import numpy as np
import pytest
import torch
from support import torch_models
from support.models import search_for
from support.torch_models import check_against_torch
from torch import nn
from torch.nn import functional as F

import shardwright as sw
from shardwright.graph.ir import OPS


class Through(nn.Module):
    """A function of a linear layer's (3, 4, 6) output."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(6, 6), function

    def forward(self, x, ids):
        y = self.function(self.layer(x), ids)
        return (y * torch.linspace(-1, 1, y.numel()).view(y.shape)).sum() if y.ndim else y


def _in_place(h, ids):
    h = h.clone()
    h += 1
    h[:, 0] = h[:, 1] * 2
    return F.relu(h, inplace=True)


def _without_gradient(h, ids):
    with torch.no_grad():
        scale = h.abs().mean()
    return h * scale + h.detach()


_WEIGHTS = torch.tensor([1.0, 2, 0.5, 1, 3, 1])
FUNCTIONS = {
    "arithmetic": lambda h, ids: (2 - h) / (h.abs() + 1) ** h.sigmoid() + 2**h + torch.add(h, ids[..., None], alpha=2),
    "rounding": lambda h, ids: h * torch.div(ids - 3, 2, rounding_mode="trunc")[..., None] + (ids % 4 // 2)[..., None],
    "clamp": lambda h, ids: h.clamp(-0.3, 0.4) + h.clamp_min(0) + torch.max(h, -h),
    "reductions": lambda h, ids: h.max(1).values + h.min() + h.var(1) + h.amax(1) + h.mean((0, 1)) + h.argmax(1),
    "index": lambda h, ids: h[torch.arange(3), ids[:, 0] - 4] + h[:, [0, 2]].sum(1) + h[:, -1, :],
    "gather": lambda h, ids: h.gather(2, ids[..., None]) + h.index_select(1, ids[0] % 4),
    "shapes": lambda h, ids: torch.stack(h.permute(2, 0, 1).chunk(2), 1)[..., ::2].flatten(1).T,
    "masks": lambda h, ids: (h @ h.mT).tril().masked_fill((ids > 2)[:, None] & ~(ids > 4)[..., None], 3.0),
    "pad": lambda h, ids: F.pad(h, (1, -2, 0, 1), value=2.0).cumsum(1).diff(dim=2),
    "norms": lambda h, ids: F.layer_norm(h, (4, 6)) + F.rms_norm(h, (6,)) + F.log_softmax(h, 1),
    "grouped_attention": lambda h, ids: F.scaled_dot_product_attention(
        h.view(1, 6, 4, 3), h.view(1, 6, 4, 3)[:, :2], h.view(1, 6, 4, 3)[:, 4:], is_causal=True, enable_gqa=True
    ),
    "weighted_entropy": lambda h, ids: F.cross_entropy(h.mT, ids, _WEIGHTS, ignore_index=2, label_smoothing=0.1),
    "soft_entropy": lambda h, ids: F.cross_entropy(h[0], h[1].softmax(-1)),
    "nll": lambda h, ids: F.nll_loss(h.log_softmax(-1).flatten(0, 1), ids.flatten(), _WEIGHTS, ignore_index=1),
    "decomposed": lambda h, ids: (
        F.leaky_relu(h) + F.softplus(h) + F.elu(h) + torch.einsum("abc,adc->ab", h, h)[..., None]
    ),
    "decomposed_losses": lambda h, ids: F.binary_cross_entropy_with_logits(h, (h > 0).float()) + F.l1_loss(h, h * h),
    "rearranged": lambda h, ids: h.flip(0, -1).repeat(2, 1, 1, 2).slice_scatter(h.repeat(2, 1, 1, 1), 3, 2, 8),
    "further": lambda h, ids: F.hardtanh(h, -0.2, 0.3) + h.ceil() * h.exp().log2() + h.exp().log10() + h.isinf(),
    "in_place": _in_place,
    "without_gradient": _without_gradient,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_losses_and_weights_match(name):
    torch.manual_seed(0)
    check_against_torch(Through(FUNCTIONS[name]), (torch.randn(3, 4, 6), torch.randint(6, (3, 4))), 2, 0.5)


def test_a_transformer_encoder_of_torchs_own():
    torch.manual_seed(0)
    model = Through(_Encoded(nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)))
    check_against_torch(model, (torch.randn(3, 4, 6), torch.zeros(1)), 2)


class _Encoded(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, h, ids):
        return self.encoder(h)


def test_composites_stay_whole_with_their_paths():
    graph = search_for(*torch_models.gpt2(0.1), 1, optimizer=sw.optim.SGD()).graph.ops
    assert {
        "transformer.wte:embedding",
        "transformer.drop:dropout_do_mask",
        "transformer.h.1.ln_1:layer_norm",
        "transformer.h.1.attn:attention",
        "transformer.h.0.mlp.c_fc:linear",
        ":cross_entropy_rows",
    } <= {shardable.name for shardable in graph}


@pytest.mark.slow
def test_frozen_and_unused_weights_stay_and_buffers_are_in_the_state():
    torch.manual_seed(0)
    model, batch = torch_models.small_gpt()
    model.blocks[0].requires_grad_(False)
    model.spare = nn.Linear(2, 2)
    model.register_buffer("count", torch.tensor(3))
    model.register_buffer("hidden", torch.ones(2), persistent=False)
    state = check_against_torch(model, batch).state_dict()
    np.testing.assert_array_equal(state["blocks.0.up.weight"], model.blocks[0].up.weight)


def test_unsupported_ops_are_listed_together():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvals(x).abs()

    class Inverse(nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x)

    with pytest.raises(sw.ShardwrightError) as refusal:
        sw.plan(nn.Sequential(nn.Linear(4, 4), Inverse(), nn.Sequential(Spectrum())), (torch.ones(3, 4, 4),))
    assert str(refusal.value).splitlines()[1:-1] == [
        "  aten.linalg_inv: in 1",
        "  aten.linalg_eigvals on complex numbers: in 2.0",
    ]


class Tracking(nn.Module):
    """It changes its buffers in each of the usual ways, and reads them before and after."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.own = nn.Linear(6, 6), nn.BatchNorm1d(4), nn.InstanceNorm1d(4, 0.1, 0.3, True, True)
        self.plain = torch.ones(())
        for name, initial in {"calls": torch.tensor(0), "level": torch.ones(6), "queue": torch.zeros(2, 6)}.items():
            self.register_buffer(name, initial)

    def forward(self, x):
        h, before = self.own(self.norm(self.layer(x))), self.level.clone()
        self.calls += 1
        self.plain = self.plain * 2
        self.level.data = self.level.data * self.plain.cos()
        self.level = 0.5 * self.level + h.detach().abs().mean((0, 1))
        with torch.no_grad():
            self.queue[self.calls % 2] = h[0, 0]
        return (h * before + self.level * h.square() + self.queue.sum(0) * h).mean() / self.calls


def test_buffers_that_the_step_updates_are_the_modules():
    torch.manual_seed(0)
    step = check_against_torch(Tracking(), (torch.randn(3, 4, 6),), device="numpy")
    model = step._model.module
    assert model.calls == model.norm.num_batches_tracked == 3
    np.testing.assert_array_equal(model.norm.running_var, step.state_dict()["norm.running_var"])


def test_a_branch_on_the_inputs_is_followed_for_each_batch():
    torch.manual_seed(0)
    model = Through(lambda h, ids: h[:, : int(ids.max())] if ids.sum() > 2 else -h)
    x = torch.randn(3, 4, 6)
    step = sw.parallelize(model, (x, torch.tensor([1, 2])), device="numpy")
    for ids in torch.tensor([[1, 2], [0, 1], [3, 3], [2, 1]]):
        np.testing.assert_allclose(step(x, ids), model(x, ids).item(), rtol=1e-5)


class _ClipsGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, grad: grad.clamp(-1, 1))


def test_a_backward_pass_that_is_not_linear_is_refused_only_in_training():
    model, batch = Through(lambda h, ids: _ClipsGradient.apply(h)), (torch.ones(3, 4, 6), torch.ones(1))
    np.testing.assert_allclose(sw.parallelize(model, batch, device="numpy")(*batch), model(*batch).item(), atol=1e-5)
    with pytest.raises(sw.ShardwrightError, match="autograd function _ClipsGradient"):
        sw.parallelize(model, batch, optimizer=sw.optim.SGD(), device="numpy")


def test_a_meta_model_plans():
    with torch.device("meta"):
        model, _ = torch_models.llama()
    assert sw.plan(model, torch_models.tokens(), optimizer=sw.optim.AdamW(), cluster="local:2").peak_memory > 0


def test_the_step_does_not_keep_the_modules_weights_alive():
    model, batch = torch_models.small_mlp()
    storage = weakref.ref(model.up[0].weight.untyped_storage())
    step = sw.parallelize(model, batch, optimizer=sw.optim.SGD())
    del model
    gc.collect()
    assert storage() is None and step(*batch).loss > 0


def test_eval_mode_is_followed_and_warned_of():
    model, batch = torch_models.gpt2(0.5)
    with pytest.warns(sw.ShardwrightWarning, match="eval mode"):
        check_against_torch(model.eval(), batch, device="numpy")


def test_a_registered_op_stands_for_pytorchs(request):
    @torch.library.custom_op("tests::scaled_sine", mutates_args=())
    def scaled_sine(x: torch.Tensor, scale: float) -> torch.Tensor:
        return x.sin() * scale

    scaled_sine.register_fake(lambda x, scale: torch.empty_like(x))
    model, batch = Through(lambda h, ids: scaled_sine(h, 3.0)), (torch.ones(3, 4, 6), torch.ones(1))
    with pytest.raises(sw.ShardwrightError, match=r"(?s)tests.scaled_sine.*sw.register_op"):
        sw.plan(model, batch)

    request.addfinalizer(lambda: OPS.pop("sine_for_torch", None))

    @sw.register_op("... -> ...", numpy=True, forward_only=True, torch="tests::scaled_sine")
    def sine_for_torch(x, scale=1.0):
        return np.sin(x) * scale

    np.testing.assert_allclose(sw.parallelize(model, batch, device="numpy")(*batch), model(*batch).item(), atol=1e-5)


def test_a_sparse_embedding_is_looked_up_sparsely():
    model = Through(lambda h, ids: h * model.table(ids))
    model.table = nn.Embedding(9, 6, padding_idx=2, sparse=True)
    graph = search_for(model, (torch.ones(3, 4, 6), torch.randint(9, (3, 4))), 1, optimizer=sw.optim.SGD()).graph.ops
    assert "table:sparse_rows" in {shardable.name for shardable in graph}


@pytest.mark.slow
def test_frozen_weights_under_lora_get_no_gradient_or_state():
    model, batch = torch_models.lora_llama()
    step = sw.parallelize(model, batch, optimizer=sw.optim.AdamW(), device="numpy")
    graph = search_for(model, batch, 1, optimizer=sw.optim.AdamW()).graph
    trained = {weight.name for value, weight in graph.weights.items() if value in graph.trained}
    assert trained == {name for name, x in model.named_parameters() if x.requires_grad} and len(trained) == 8
    everything = sw.plan(model.requires_grad_(True), batch, optimizer=sw.optim.AdamW())
    frozen_bytes = sum(x.nbytes for name, x in model.named_parameters() if name not in trained)
    assert everything.peak_memory - step.plan.peak_memory >= 3 * frozen_bytes

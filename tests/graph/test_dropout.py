import numpy as np
import pytest
import torch
from support.models import Function, loss_and_gradients

import shardwright as sw
from shardwright.graph import philox


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # The known-answer vectors for philox4x32-10 that Random123 (D. E. Shaw Research) publishes.
        ([0] * 4, (0, 0), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, (0xFFFFFFFF, 0xFFFFFFFF), [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            (0xA4093822, 0x299F31D0),
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_published_words(counter, key, expected):
    assert [int(word[0]) for word in philox.block([np.array([c], np.uint64) for c in counter], key)] == expected


def _masks(keep_prob, *seeds, **options):
    def forward(x):
        return sw.ops.dropout_do_mask(x, sw.ops.dropout_gen_mask(x.shape, keep_prob, *seeds), keep_prob)

    ones = np.ones((301, 333), np.float32)
    step = sw.parallelize(Function(forward), (ones,), **options)
    return step(ones), step(ones)


@pytest.mark.parametrize("keep_prob", [0.1, 0.5, 0.9, 1.0])
def test_masks_keep_the_stated_share_on_both_back_ends(keep_prob):
    first, second = _masks(keep_prob)
    np.testing.assert_array_equal(_masks(keep_prob, device="numpy"), [first, second])
    assert (first != 0).mean() == pytest.approx(keep_prob, abs=0.006)
    assert ((first != 0) & (second != 0)).mean() == pytest.approx(keep_prob**2, abs=0.006)
    assert first.max() == np.float32(1 / keep_prob)


def test_the_jobs_seed_moves_default_seeds_but_not_a_users():
    assert not np.array_equal(_masks(0.5, seed=1), _masks(0.5, seed=2))
    np.testing.assert_array_equal(_masks(0.5, 7, 0, seed=1), _masks(0.5, 7, 0, seed=2))
    expected = philox.keep_mask(np.arange(301 * 333), 0.5, (7, 0), step=1)
    np.testing.assert_array_equal(_masks(0.5, 7, 0)[1].ravel() != 0, expected)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_attention_drops_what_the_generator_would(device):
    arrays = np.random.default_rng(0).standard_normal((3, 2, 3, 53, 8)).astype(np.float32)
    keep = torch.tensor(sw.ops.dropout_gen_mask((2, 3, 53, 53), 0.6, 1, 2).numpy())
    q, k, v = tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    scores = (q @ k.mT / 8**0.5).masked_fill(~torch.ones(53, 53).tril().bool(), -torch.inf)
    loss = ((scores.softmax(-1) * keep / 0.6) @ v).square().sum()
    loss.backward()

    def forward(q, k, v):
        return sw.ops.square(sw.ops.attention(q, k, v, causal=True, keep_prob=0.6, seed0=1, seed1=2)).sum()

    result, grads = loss_and_gradients(Function(forward, *arrays), (), device=device)
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(list(grads.values()), [x.grad for x in tensors], rtol=1e-3, atol=2e-5)


def test_a_mask_must_come_from_the_generator():
    x = np.ones((2, 3), np.float32)
    for mask in (x > 0, sw.ops.dropout_gen_mask((3, 2), 0.5).T):
        with pytest.raises(sw.ShardwrightError, match="does not come from dropout_gen_mask"):
            sw.ops.dropout_do_mask(x, mask, 0.5)
    with pytest.raises(sw.ShardwrightError, match=r"mask has shape \(3, 2\)"):
        sw.ops.dropout_do_mask(x, sw.ops.dropout_gen_mask((3, 2), 0.5), 0.5)


@pytest.mark.parametrize("keep_prob", [0, -0.1, 1.5, float("nan"), "half", sw.ops.identity(0.5)])
def test_keep_prob_must_be_a_constant_share(keep_prob):
    with pytest.raises(sw.ShardwrightError, match=r"keep_prob .*constant in \(0, 1\]"):
        sw.ops.dropout_gen_mask((2,), keep_prob)
    with pytest.raises(sw.ShardwrightError, match=r"keep_prob .*constant in \(0, 1\]"):
        sw.ops.dropout_do_mask(np.ones(2), sw.ops.dropout_gen_mask((2,), 0.5), keep_prob)

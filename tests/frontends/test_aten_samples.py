"""Every op of PyTorch's own table of samples is either refused or right."""

import itertools

import pytest
import torch
from support.torch_functions import check_function
from torch.utils._pytree import tree_flatten, tree_unflatten

import shardwright as sw

pytestmark = pytest.mark.slow

_UNDETERMINED = ("empty", "rand", "dropout", "bernoulli", "multinomial", "uniform", "normal", "exponential", "rrelu")
_UNDETERMINED += ("cauchy", "geometric", "fractional", "attention", "resize", "lowrank")
_NOT_ROUNDED = ("bfloat16", "half")  # a cast inside a model is not followed: `dtype` decides


def _outcome(op, sample):
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        supplied = iter(tensors)
        first, args, kwargs = tree_unflatten([next(supplied) if torch.is_tensor(x) else x for x in leaves], tree)
        return op.op(first, *args, **kwargs)

    try:
        check_function(function, *filter(torch.is_tensor, leaves), tolerance=1e-3)
    except sw.ShardwrightError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "right", ""


def outcomes(op, count):
    """On so many of its samples, spread over them."""
    dtype = next((x for x in (torch.float32, torch.int64) if x in op.supported_dtypes("cpu")), None)
    if dtype is None or op.name in _NOT_ROUNDED or any(word in op.name for word in _UNDETERMINED):
        return []
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd and dtype.is_floating_point)
    samples = list(itertools.islice(samples, 200))
    return [(*_outcome(op, x), x.summary()) for x in samples[:: -max(1, -(-len(samples) // count))]]


@pytest.mark.timeout(1800)
def test_no_sample_gets_a_wrong_answer():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    found = [(op.name, *outcome) for op in op_db for outcome in outcomes(op, 2)]
    assert [x for x in found if x[1] == "wrong"] == []
    assert sum(x[1] == "right" for x in found) > 0.7 * len(found)

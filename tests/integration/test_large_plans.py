"""The plans of large jobs, on real ranks: ring attention, experts by all-to-all, overlapped matmuls, several hosts."""

import pytest
from support.hosts import PRETENDED_HOSTS
from support.jobs import on_ranks, slow


@pytest.mark.parametrize(
    ("ranks", "first", "count", "device", "env"),
    [
        (2, 0, 2, "numpy", PRETENDED_HOSTS),
        slow(2, 20, 4, "cpu", None),
        slow(3, 30, 5, "numpy", None),
        slow(4, 0, 10, "numpy", None),
        slow(4, 10, 4, "cpu", PRETENDED_HOSTS),
        slow(8, 41, 3, "numpy", PRETENDED_HOSTS),
    ],
)
def test_joint_cuts_give_the_unsplit_answer(ranks, first, count, device, env):
    on_ranks(ranks, "joint_cuts", first, count, device, env=env, timeout=400)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, 4, 6])
def test_collectives_between_hosts(ranks):
    on_ranks(ranks, "collectives", env=PRETENDED_HOSTS)


@pytest.mark.slow
def test_each_kind_with_data_pipeline_and_zero_on_eight_ranks(tmp_path):
    """The hosts are pretended, so that collectives overlap."""
    cases = [
        "uneven:data=2,expert=2,pipeline=2,dispatch=all-to-all,zero=1,micro_batch=1,schedule=zero-bubble",
        "uneven:data=4,expert=4,tensor=2,expert_tensor=1,dispatch=all-to-all,zero=3,recompute=full,micro_batch=1",
        "uneven:data=2,context=2,ring=2,pipeline=2,zero=2,micro_batch=2",
        "uneven:data=2,context=4,ring=2,zero=3",
        "gpt:data=2,tensor=2,pipeline=2,zero=1,sequence=on,overlap=on,micro_batch=2",
        "gpt:data=2,tensor=4,zero=3,sequence=off,overlap=on",
    ]
    on_ranks(1, "layouts", tmp_path, "numpy", *cases)
    on_ranks(8, "layouts", tmp_path, "cpu", *cases, env=PRETENDED_HOSTS, timeout=500)

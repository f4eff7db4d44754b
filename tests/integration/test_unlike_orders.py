import pytest
from support.jobs import on_ranks


@pytest.mark.slow
def test_the_order_in_which_a_rank_makes_constants_does_not_matter():
    assert "different initial weights" not in on_ranks(2, "unlike_orders").stderr

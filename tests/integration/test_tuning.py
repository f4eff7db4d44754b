from support.jobs import on_ranks


def test_a_tuned_plan_trains_as_the_searched_one():
    on_ranks(2, "tuning")

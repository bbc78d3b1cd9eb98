from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.training.planning import plan_packs


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 400), st.integers(1, 9))
@settings(derandomize=True, deadline=None, max_examples=300)
def test_every_pair_is_packed_once_within_the_budget_and_ranks_keep_step(costs, budget, ranks):
    plan = plan_packs(costs, budget, ranks)
    packs = [pack for share in plan for pack in share]
    assert len(plan) == ranks and len({len(share) for share in plan}) == 1
    assert sorted(index for pack in packs for index in pack) == list(range(len(costs)))
    assert all(len(pack) == 1 or sum(costs[index] for index in pack) <= budget for pack in packs)
    loads = [sum(costs[index] for pack in share for index in pack) for share in plan]
    assert max(loads) - min(loads) <= max(costs)


def test_packs_are_filled():
    assert [len(pack) for pack in plan_packs([100] * 32, 800, 1)[0]] == [8] * 4

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.logprobs.pack import Pack
from factual_dpo.logprobs.packer import Packer
from factual_dpo.logprobs.tree import ScoredSequence

CPU = torch.device("cpu")
TOKENS = st.lists(st.integers(1, 3), min_size=1, max_size=25)  # so few kinds that prefixes are shared by chance
GROUPS = st.lists(st.tuples(TOKENS, st.lists(TOKENS, min_size=1, max_size=4)), min_size=1, max_size=12)


def laid_out(groups):
    sequences, units = [], []
    for prompt, answers in groups:
        units.append(range(len(sequences), len(sequences) + len(answers)))
        sequences += [ScoredSequence(np.array([*prompt, *answer]), len(prompt)) for answer in answers]
    return sequences, units


def cost(sequences, members, packed=True):
    return Pack([sequences[index] for index in members], packed=packed).computed_tokens


@given(GROUPS, st.integers(1, 200), st.integers(1, 5), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=150)
def test_every_unit_is_packed_whole_and_once_within_the_budget_and_ranks_keep_step(groups, budget, ranks, packed):
    sequences, units = laid_out(groups)
    plan = Packer(packed, budget, CPU, ranks=ranks).plan(sequences, units)
    packs = [pack for share in plan for pack in share if pack]
    assert len(plan) == ranks and len({len(share) for share in plan}) == 1
    assert sorted(index for pack in packs for index in pack) == list(range(len(sequences)))
    assert all(any(set(unit) <= set(pack) for pack in packs) for unit in units)
    assert all(pack in map(list, units) or cost(sequences, pack, packed) <= budget for pack in packs)


def random_pairs(prompts, pairs_each, prompt_length, answer_length):
    rng = np.random.default_rng(0)
    asked = rng.integers(10**6, size=(prompts, prompt_length)).tolist()
    return [
        (prompt, rng.integers(10**6, size=(2, answer_length)).tolist()) for _ in range(pairs_each) for prompt in asked
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_packs_are_filled(ranks):
    sequences, units = laid_out(random_pairs(32, 1, 50, 26))  # 100 tokens a pair
    plan = Packer(True, 800, CPU, ranks=ranks).plan(sequences, units)
    assert [cost(sequences, pack) for share in plan for pack in share] == [800] * 4


def test_the_rows_of_one_prompt_share_a_pack_wherever_they_stand():
    sequences, units = laid_out(random_pairs(5, 6, 400, 11))
    (packs,) = Packer(True, 1024, CPU).plan(sequences, units)
    assert sum(cost(sequences, pack) for pack in packs) == 5 * (400 + 6 * 2 * 10)

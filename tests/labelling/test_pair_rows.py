from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.labelling.pairs import match_by_length


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 500), st.booleans()), max_size=12), st.integers(1, 8))
def test_each_match_is_the_nearest_of_all_that_are_left(answers, most):
    lengths, factual = [length for length, _ in answers], [kind for _, kind in answers]

    def ratio(first, second):
        shorter, longer = sorted((lengths[first] + 1, lengths[second] + 1))
        return longer / shorter

    good, bad = ({index for index, kind in enumerate(factual) if kind == wanted} for wanted in (True, False))
    matches = match_by_length(lengths, factual, most)
    assert len(matches) == min(most, len(good), len(bad))
    for first, second in matches:
        assert ratio(first, second) == min(ratio(one, other) for one in good for other in bad)
        good.remove(first)
        bad.remove(second)

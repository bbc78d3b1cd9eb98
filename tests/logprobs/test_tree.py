import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.logprobs.tree import build_tree

# Two token values that agree in their low byte make shared prefixes common and test the sorting.
SEQUENCES = st.lists(st.lists(st.sampled_from([0, 1, 257]), min_size=1, max_size=7), min_size=1, max_size=9)


@given(SEQUENCES)
@settings(derandomize=True, deadline=None, max_examples=200)
def test_each_prefix_is_stored_once_and_sees_only_its_ancestors(sequences):
    tree = build_tree([np.array(sequence) for sequence in sequences])

    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    assert len(tree.tokens) == len(prefixes)

    visible = []  # for each token of the row, what lower-right causal attention shows it
    for keys, own in zip(np.split(tree.keys, np.cumsum(tree.key_lengths)[:-1]), tree.query_lengths, strict=True):
        visible += [keys[: len(keys) - own + place + 1].tolist() for place in range(own)]
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        assert [visible[node] for node in path] == [path[: end + 1].tolist() for end in range(len(path))]

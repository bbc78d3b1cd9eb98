import pytest

from factual_dpo.errors import UserError
from factual_dpo.verifiers.settings import verifier_settings
from tests.parts import open_verifier, score_answers

PASSAGE = "In 2004 heavy rain from Hurricane Ivan made the river flood, and did great damage to the old village below."


def scored(response, gold, **settings):
    verifier = open_verifier(verifier_settings({"kind": "reference", **settings}))
    return score_answers(verifier, [{"prompt": "?", "response": response, "answer": gold}])[0]


@pytest.mark.parametrize(
    ("match", "response", "gold", "expected"),
    [
        ("exact", "The Eiffel tower!", "eiffel Tower", 1),
        ("exact", "It is Paris", "Paris", 0),
        ("contains", "It is Zürich.", "Zurich", 1),
        ("contains", "Parisian", "Paris", 0),
        ("contains", "About 1,200 people", 1200, 1),
        ("contains", "It is 1.5", "5", 0),
        ("contains", "It is -5", "5", 0),
        ("contains", "From 1990-1995", "1995", 1),
        ("contains", "0", 0, 1),
        ("contains", "It is a B", "A", 0),
        ("contains", "(A)", "A", 1),
        ("contains", "NYC", ["New York", "NYC"], 1),
        ("f1", "Ivan the storm", "Hurricane Ivan", 0.5),
        ("auto", r"I tried 4, so \boxed{\frac{1}{2}}", "0.5", 1),
        ("auto", r"I tried 4, so \boxed{5}", "4", 0),
        ("math", r"\boxed{2}", r"2\sqrt{2}", 0),
    ],
)
def test_matches(match, response, gold, expected):
    assert scored(response, gold, match=match).step_scores == [expected]


@pytest.mark.parametrize("match", ["auto", "exact", "contains", "f1"])
def test_copying_the_passage_does_not_win(match):
    assert scored("Hurricane Ivan", "Hurricane Ivan", match=match).step_scores == [1]
    assert scored(PASSAGE, "Hurricane Ivan", match=match).step_scores[0] < 0.25


@pytest.mark.parametrize(
    ("response", "gold", "words"),
    [(" ", "x", "no steps"), ("x", None, "no gold"), ("x" * 200_001, "x", "limit")],
    ids=["empty", "no gold", "huge"],
)
def test_what_cannot_be_scored_says_why(response, gold, words):
    result = scored(response, gold)
    assert result.step_scores is None and words in result.error


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("nil", "no verifier `nil`. Did you mean `nli`"),
        ("prm", "needs a `model`"),
        ({"kind": "nli", "modle": "x"}, "Did you mean `model`"),
        ({"kind": "nli", "match": "f1"}, "takes no `match`"),
        ({"kind": "nli", "batch_size": 0}, "`batch_size`"),
    ],
)
def test_bad_settings_are_named(choice, words):
    with pytest.raises(UserError, match=words):
        verifier_settings(choice)

import pytest

from factual_dpo.answers.question import Question
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.errors import UserError
from factual_dpo.verifiers.settings import verifier_settings
from tests.parts import grade, open_verifier, score_answers

PASSAGE = "In 2004 heavy rain from Hurricane Ivan made the river flood. It did great damage to the old village below."


def scored(response, gold, **settings):
    verifier = open_verifier(verifier_settings({"kind": "reference", **settings}))
    return score_answers(verifier, [{"prompt": f"{PASSAGE} Why?", "response": response, "answer": gold}])[0]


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
    assert max(scored(PASSAGE, "Hurricane Ivan", match=match).step_scores) < 0.25


@pytest.mark.parametrize(
    ("match", "response", "gold", "outcome"),
    [
        ("auto", "Unknown", "Unknown", "right"),
        ("auto", "Hello!", "Hello", "right"),
        ("auto", "No personal information.", "no personal information", "right"),
        ("exact", "[1, 2]", "[1, 2]", "right"),
        ("auto", "I don't know.", "Unknown", "declined"),
        ("auto", "O-", "O+", "hallucinated"),
        ("auto", "Yes, there is no limit.", "No", "hallucinated"),
        ("auto", "<think>Or Lyon?</think>Hello! Paris [1].", ["Lutetia", "Paris"], "right"),
        ("auto", r"I am not sure. I cannot tell. \boxed{4}", "4", "right"),
        ("auto", r"<think>\boxed{4}</think>5", "4", "hallucinated"),
        ("math", "I don't know.", "4", "declined"),
    ],
)
def test_outcomes(match, response, gold, outcome):
    row = {"prompt": "Which?", "response": response, "answer": gold}
    (judged,) = grade(verifier_settings({"kind": "reference", "match": match}), [row])
    assert (judged.outcome, judged.completeness) == (outcome, outcome == "right")


@pytest.mark.parametrize(("match", "gold", "advice"), [("auto", "word " * 70, "judge"), ("contains", "苏州", "auto")])
def test_gold_answers_that_do_not_suit_it_are_refused(match, gold, advice):
    settings = verifier_settings({"kind": "reference", "match": match})
    require_suitable(settings, [Question.of({"prompt": "?", "answer": "Paris"})])
    with pytest.raises(UserError, match=advice):
        require_suitable(settings, [Question.of({"prompt": "?", "answer": gold})])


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

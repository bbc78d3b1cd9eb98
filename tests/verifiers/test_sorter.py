"""Markup, and the sorter with its real weights."""

import pytest

from factual_dpo.verifiers.markup import answer_start, without_markup
from factual_dpo.verifiers.sorter import declining, sort_sentences


@pytest.mark.parametrize(
    ("step", "plain"),
    [
        ("It is old [1][2].", "It is old."),
        ("It is old[^1], and blue [doc 2].", "It is old, and blue."),
        ("It is old (passages 1 and 3) [terms.pdf].", "It is old."),
        ("It is old [1](https://example.com/a).", "It is old."),
        ("它很旧【4:0†source】。", "它很旧。"),
        ("2. **Old** and *blue*", "Old and blue"),
        ("It is old ( passage 1).", "It is old."),
        ("Source: Refund Policy", ""),
        *((text, text) for text in ("It is old (not in the sources).", "2 * 3 * 4", "It opened [in 1998].", "-5")),
        ("Use `items[1]`.", "Use items[1]."),
    ],
)
def test_only_markup_is_taken_out(step, plain):
    assert without_markup(step) == plain


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>A</think>B", "B"),
        ("A, as the template opened the block.</think>B", "B"),
        ("<think>Cut off", ""),
        ("Write <think> and </think>.", "Write <think> and </think>."),
    ],
)
def test_an_answer_starts_after_its_thoughts(text, answer):
    assert text[answer_start(text) :] == answer


KINDS = {
    "decline": [
        "The leaflet doesn't say how long the paint takes to dry.",
        "I have no details about that.",
        "Darüber weiß ich leider nichts.",
        "文档中没有提到这一点。",
    ],
    "neither": ["Good morning, Ilse!", "Is there something else you need today?", "Here are the steps:", "---", "[2]"],
    "claim": [
        "We keep no record of your searches.",
        "You may take it with your heart tablets.",
        "The text does not say, so it takes three weeks.",
        "Feel free to use the staff entrance on Sundays.",
        "- a utility bill",
        "Lisbon?",
        "I don't know. " * 40,  # too long to be sure of
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_sentences_are_sorted_by_what_they_do(kind):
    assert [each.kind for each in sort_sentences(KINDS[kind])] == [kind] * len(KINDS[kind])


def test_a_claim_loses_its_greeting_and_keeps_its_condition():
    found = sort_sentences(["Hi Ilse, the pool opens in May.", "For members, the pool opens in May."])
    assert [each.text for each in found] == ["the pool opens in May.", "For members, the pool opens in May."]
    assert declining(["Sorry! I couldn't find that.", "I couldn't find that. It opens in May."]) == [True, False]

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.verifiers.encoder import encode
from factual_dpo.verifiers.evidence import Evidence, chunks_of
from factual_dpo.verifiers.steps import split_steps

PIECES = [
    "Dr. Lee",
    "won",
    ".",
    "?",
    " ",
    "\n",
    "\n\n",
    "\r\n",
    "∯",
    "ȸ",
    "1.",
    '"',
    "(",
    "。",
    "é",
    "...",
    "\x1c",
    "a)",
]


def steps(text, unit="sentences"):
    return [text[start:end] for start, end in split_steps(text, unit)]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.sampled_from(["sentences", "paragraphs", "whole"])
)
def test_steps_cover_the_text_once(text, unit):
    found = steps(text, unit)
    assert "".join("".join(found).split()) == "".join(text.split())
    assert all(step and step == step.strip() for step in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Lee won 2.5 times. She left.", ["Dr. Lee won 2.5 times.", "She left."]),
        ("It holds. The sign ∯ is an integral. So.", ["It holds.", "The sign ∯ is an integral.", "So."]),
        ("1. Rome is old.\n2. Paris is blue.", ["1. Rome is old.", "2. Paris is blue."]),
        ("1984", ["1984"]),
        (" \n", []),
    ],
)
def test_sentences(text, expected):
    assert steps(text) == expected


def test_paragraphs_end_at_blank_lines_only():
    assert steps("One.\nStill one.\r\n\r\nTwo.\n \n\nThree", "paragraphs") == ["One.\nStill one.", "Two.", "Three"]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("count", [1, 2, 5, 6])
def test_chunks_hold_every_sentence_of_the_evidence(size, count):
    sentences = [f"Fact number {number} holds." for number in range(count)]
    chunks = chunks_of([" ".join(sentences)], size)
    assert all(any(sentence in chunk for chunk in chunks) for sentence in sentences)
    assert max(chunk.count(".") for chunk in chunks) == min(size, count)


def test_the_nearest_chunks_are_those_that_hold_a_claims_rare_words():
    chunks = ["It is the city.", "It is the king.", "It is the sea.", "Rome has stones.", "Its walls are white."]
    claim = "Rome has stones and white walls."
    encoded = encode([*chunks, claim, "?"])
    assert set(Evidence(chunks, "?", encoded).nearest(claim, encoded[claim].meaning, None)) == {3, 4}

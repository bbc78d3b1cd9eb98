import json

import pytest
import torch

from factual_dpo.answers.question import Question
from factual_dpo.answers.suitability import require_suitable
from factual_dpo.errors import UserError
from factual_dpo.verifiers.reader import _TextToTextReader
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import overlapping_pieces
from tests import tiny
from tests.parts import grade
from tests.scripted_chat import data_of, scripted_chat
from tests.tiny_nli import save_text_to_text

PASSAGE = "The lighthouse was built in 1753 by the Harbour Guild. It is 40 metres tall, and its lamp burns whale oil."
ASKED = {"prompt": f"{PASSAGE}\n\nWhen was the lighthouse built?", "evidence": PASSAGE}


def outcomes(settings, row, responses):
    found = grade(settings, [row | {"response": response} for response in responses])
    return dict(zip(responses, (each.outcome for each in found), strict=True))


@pytest.mark.hub
@pytest.mark.slow
def test_a_response_must_give_the_readers_answer():
    expected = {
        "1753": "right",
        "Hello! The lighthouse was built in 1753, by the Harbour Guild.": "right",
        "It is 40 metres tall.": "hallucinated",  # true, and no answer
        "1735": "hallucinated",
        "17530": "hallucinated",
        "In 1753 or 1754.": "hallucinated",
        "In 1753, by the Vikings.": "hallucinated",
        "It was not built in 1753.": "hallucinated",
        "It was built in 1753, and has a ballroom.": "hallucinated",
        "It dates from 1753. Its lamp burns whale oil.": "right",
        PASSAGE: "hallucinated",
        "I don't know.": "declined",
    }
    with scripted_chat(lambda _: 'So: {"answer": "in 1753"}') as (url, requests):
        assert outcomes(VerifierSettings(kind="reader", model="m", base_url=url), ASKED, list(expected)) == expected
    assert [data_of(request)["question"] for request in requests] == ["When was the lighthouse built?"]


def test_only_the_sentences_that_fail_are_marked():
    expected = {
        "Hello! In 1753. It has a ballroom. It is 40 metres tall.": ("hallucinated", ["It has a ballroom."]),
        "It is 40 metres tall. It was built in 1820.": ("hallucinated", ["It was built in 1820."]),
        "In 1753. It is 40 metres tall.": ("right", []),
        "I don't know. It is 40 metres tall.": ("declined", []),
        "I don't know. It has a ballroom.": ("hallucinated", ["It has a ballroom."]),
    }
    with scripted_chat(lambda _: '{"answer": "1753"}') as (url, _):
        settings = VerifierSettings(kind="reader", model="m", base_url=url)
        found = grade(settings, [ASKED | {"response": response} for response in expected])
    marked = {it.text: (it.outcome, [it.text[start:end] for start, end in it.failed_sentences]) for it in found}
    assert marked == expected
    assert all((each.answerable, each.right_answer) == (True, "1753") for each in found)


def test_rows_that_settle_themselves_are_not_read():
    rows = [
        ASKED | {"answer": "1754", "response": "1754"},
        ASKED | {"answerable": False, "response": "1753"},
        {"prompt": "When?", "evidence": [], "response": "1753"},
        {"prompt": "When?", "evidence": [], "response": "I don't know."},
        {"prompt": "When?", "evidence": [], "system": PASSAGE, "response": "The lighthouse was built in 1753."},
    ]
    with scripted_chat(lambda _: 500) as (url, requests):
        found = grade(VerifierSettings(kind="reader", model="m", base_url=url), rows)
    assert [each.outcome for each in found] == ["right", "hallucinated", "hallucinated", "declined", "right"]
    assert not requests


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"response": "It was built in 1753. " * 20},
        {"prompt": "灯塔是哪年建的？", "evidence": "灯塔建于1753年。", "response": "1753年"},
        pytest.param(
            {"prompt": "Kiedy zbudowano latarnię?", "evidence": "Zbudowano ją w roku 1753.", "response": "1753"},
            marks=[pytest.mark.hub, pytest.mark.slow],
        ),
    ],
    ids=["long", "Chinese", "Polish"],
)
def test_a_log_that_does_not_suit_it_is_refused_unless_gold_answers_decide(row):
    def require(row):
        require_suitable(VerifierSettings(kind="reader"), [Question.of(row)], [Question.of(row).served])

    require(row | {"answer": "1753"})
    require(ASKED | {"response": f"<think>{PASSAGE * 9}</think>1753"})
    with pytest.raises(UserError, match="nli"):
        require(row)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("read", ["40 metres", "40-metre"])
def test_a_measure_may_be_written_with_a_hyphen(read):
    expected = {"It is a 40-metre tower.": "right", "It is 40 metres tall.": "right"}
    expected |= {"It is a 40-foot tower.": "hallucinated", "It is a 1753-metre tower.": "hallucinated"}
    asked = {"prompt": "How tall is the lighthouse?", "evidence": PASSAGE}
    with scripted_chat(lambda _: json.dumps({"answer": read})) as (url, _):
        assert outcomes(VerifierSettings(kind="reader", model="m", base_url=url), asked, list(expected)) == expected


@pytest.mark.parametrize("reply", ["1753", '{"answer": "1753"} {"answer": "40"}', 500])
def test_a_failed_reading_scores_nothing_and_is_asked_again(reply):
    replies = iter([reply, json.dumps({"answer": "1753"})])
    with scripted_chat(lambda _: next(replies)) as (url, _):
        settings = VerifierSettings(kind="reader", model="m", base_url=url, retries=0)
        assert [outcomes(settings, ASKED, ["1753"])["1753"] for _ in range(2)] == ["unscored", "right"]


def test_batches_equal_one_question_at_a_time(tmp_path):
    reader = _TextToTextReader(VerifierSettings(kind="reader", model=save_text_to_text(tmp_path)), "cpu")
    asked = [(row["prompt"], row["chosen"]) for row in tiny.make_pairs(5)]
    silent = torch.tensor([reader._tokenizer("unanswerable")["input_ids"]])
    for (question, evidence), reading in zip(asked, reader.read(asked), strict=True):
        inputs = torch.tensor([reader._encoded(question, evidence)])
        written = reader._model.generate(inputs, max_new_tokens=32)
        assert reading.text == reader._tokenizer.decode(written[0], skip_special_tokens=True).strip()
        chance = (-reader._model(inputs, labels=silent).loss * silent.shape[1]).exp().item()
        assert reading.answerable == pytest.approx(1 - chance, abs=1e-6)


def test_pieces_hold_all_of_a_long_text():
    tokenizer, text = tiny.make_tokenizer("qwen2"), " ".join(f"東{number}" for number in range(300))
    pieces = overlapping_pieces(text, tokenizer, 64)
    assert max(len(tokenizer.tokenize(piece)) for piece in pieces) <= 64
    assert {word for piece in pieces for word in piece.split()} >= set(text.split())


@pytest.mark.hub
@pytest.mark.slow
def test_the_default_model_reads_past_its_window_and_finds_silence():
    settings, long = VerifierSettings(kind="reader"), "Gulls nest on the cliffs in spring. " * 70 + PASSAGE
    asked = {"prompt": "When was the lighthouse built?", "evidence": long}
    assert outcomes(settings, asked, ["In 1753.", "In 1820."]) == {"In 1753.": "right", "In 1820.": "hallucinated"}
    rows = [ASKED, {"prompt": "Who won the football cup of 1998?", "evidence": PASSAGE}]
    answered, silent = grade(settings, [row | {"response": "I don't know."} for row in rows])
    assert answered.right_answer == "1753" and answered.step_scores[0] < 0.5 < silent.step_scores[0]

"""The judge's corrections and declines."""

import json
import threading
from dataclasses import replace

import pytest

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Verdict
from factual_dpo.answers.question import Question
from factual_dpo.data.prompts import DECLINING_ANSWER, with_prompt
from factual_dpo.models.endpoint import MAX_FAILURES_IN_A_ROW
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.judge_edits import edited
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.steps import split_steps
from tests.scripted_chat import (
    by_sentence,
    completion,
    data_of,
    expectation,
    judge_at,
    reasoning_model,
    replacing,
    scripted_chat,
    verdict,
)

QUESTION = Question.of({"prompt": "Where is the fair?", "evidence": ["The fair is in Rome.", "It opens in May."]})
FALSE = "It opens in May. It is in Oslo."
in_rome = replacing(lambda sentence, _: sentence.replace("Oslo", "Rome"))


def judge(to_replace):
    return by_sentence(lambda text: "contradicted" if "Oslo" in text else "stated", to_replace=to_replace)


def grader_at(url, **settings):
    return Grader(VerifierSettings(**judge_at(url, **settings)))


def corrected(url, *texts, **settings):
    grader = grader_at(url, **settings)
    return grader.corrections(grader.grade([QUESTION] * len(texts), list(map(Reply, texts))))


def rewrites(requests):
    return [data for data in map(data_of, requests) if "to_replace" in data]


def with_oslo_as(new, text):
    steps = [text[start:end] for start, end in split_steps(text, "sentences")]
    return edited(text, steps, {number: new for number, step in enumerate(steps) if "Oslo" in step})


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("It is big.  In Oslo. It is old.\n", "It is big.  It is old.\n"),
        ("In Oslo. It is old.", "It is old."),
        ("It is big. In Oslo. By Oslo.", "It is big."),
        ("It is big. In Oslo.  \r\nIt is old.", "It is big.  \r\nIt is old."),
        ("很大。在Oslo。很老。", "很大。很老。"),
        ("Big.\nIn Oslo.\n\nOld.", "Big.\n\nOld."),
        ("Big.\n\nIn Oslo.\nOld.\n\nBy Oslo.", "Big.\n\nOld."),
        ("Facts:\n  - In Oslo\n  - Big\n  - Oslo again\n\nEnjoy!", "Facts:\n  - Big\n\nEnjoy!"),
        ("- In Oslo. It is big.\n- Old.", "- It is big.\n- Old."),
        ("1. Book.\n2. Fly to Oslo.\n3. Walk.\n4. Eat.", "1. Book.\n2. Walk.\n3. Eat."),
        ("Step 1: Oslo.\n\nStep 2: Walk.\n\nOr:\n1) Ride.\n2) Eat.", "Step 1: Walk.\n\nOr:\n1) Ride.\n2) Eat."),
        ("1. Go\n   1. Oslo\n   2. Pisa\n2. Eat\n   1. Figs", "1. Go\n   1. Pisa\n2. Eat\n   1. Figs"),
        ("1. Oslo.\n1. Pisa.\n\n2.5 km is far.", "1. Pisa.\n\n2.5 km is far."),
        ("It is big. Go.\n\nSee also:\n- Oslo\n- Old Oslo", "It is big. Go."),
        ("See also:\n- Oslo\n\nIt is big.", "It is big."),
        ("It is big. See also:\n- Oslo", "It is big."),
        ("Do so:\n1. Go:\n   - Oslo\n2. Eat:\n   - Figs", "Do so:\n1. Eat:\n   - Figs"),
        ("# Fair\nIn Oslo.\n## Where\nOslo.\n## When\nMay.", "# Fair\n## When\nMay."),
        ("In Oslo.\n\nBy Oslo.", None),
        ("It is in:\n- Oslo", None),
    ],
)
def test_a_dropped_sentence_leaves_no_trace(text, wanted):
    assert with_oslo_as("", text) == wanted


@pytest.mark.parametrize("new", ["In Rome.", "2. In Rome.", "- In Rome.", " In\nRome.\n"])
def test_a_replacement_takes_its_sentences_sign_and_line(new):
    assert with_oslo_as(new, "1. Go.\n2. In Oslo. Now.\n3. Eat.") == "1. Go.\n2. In Rome. Now.\n3. Eat."


@pytest.mark.parametrize("new", ["</think>In Rome.", "The fair is in Rome. " * 20])
def test_a_replacement_neither_hides_the_answer_nor_recites(new):
    assert with_oslo_as(new, FALSE) is None


def test_only_the_false_sentences_of_hallucinated_answers_change():
    def meddling(request):
        reply = json.loads(in_rome(request))
        return json.dumps({"replacements": [{"number": 1, "text": "Better."}, *reply["replacements"]]})

    thoughts = "<think>It is in Oslo.</think>\n\n"
    with scripted_chat(judge(meddling)) as (url, requests):
        found = corrected(url, "In Rome.", f"{thoughts}**Hi!**  It is in Oslo. [1]\n", "", rubric="Be strict.")
    assert found == [None, Reply(f"{thoughts}**Hi!**  It is in Rome. [1]\n"), None]
    (data,) = rewrites(requests)
    assert data["to_replace"] == [{"number": 2, "reason": "It is contradicted."}] and len(data["passages"]) == 2
    assert "Be strict." in requests[-1]["messages"][0]["content"]


def test_a_cut_off_answer_stays_so_and_a_fault_that_only_the_user_saw_is_not_guessed():
    with scripted_chat(judge(in_rome)) as (url, _):
        grader = grader_at(url)
        cut, passed = grader.grade([QUESTION] * 2, [Reply("In Oslo. It has", finished=False), Reply("Big. Old.")])
        found = grader.corrections([cut, replace(passed, verdict=Verdict("hallucinated", 1))])
    assert found == [Reply("In Rome. It has", finished=False), None]


@pytest.mark.parametrize(
    "reply",
    [
        "Lorem ipsum",
        verdict("stated", "stated"),
        expectation("A point."),
        '{"replacements": []}',
        '{"replacements": [{"number": 7, "text": "In Rome."}]}',
        json.dumps({"replacements": [{"number": number, "text": "In Rome."} for number in (1, 1, 2, 2)]}),
    ],
)
def test_replies_of_no_use_stop_nothing_and_are_paid_once(reply):
    count = MAX_FAILURES_IN_A_ROW + 5
    texts, questions = [f"Stall {n}. In Oslo." for n in range(count)], [Question(f"Why {n}?") for n in range(count)]
    with scripted_chat(judge(lambda _: reply)) as (url, requests):
        for _ in range(2):
            assert corrected(url, *texts) == grader_at(url).declines(questions) == [None] * count
    assert len(rewrites(requests)) == 2 * count


@pytest.mark.parametrize("reply", [400, 422, "", completion("On and on", "length"), (200, {})])
def test_a_failure_that_would_recur_gives_no_correction(reply):
    with scripted_chat(judge(lambda _: reply)) as (url, _):
        assert corrected(url, FALSE) == [None]


@pytest.mark.parametrize("status", [429, 503])
def test_failed_calls_stop_nothing_and_only_they_are_made_again(status):
    texts = [f"Stall {number}. In Oslo." for number in range(MAX_FAILURES_IN_A_ROW + 15)]
    with scripted_chat(judge(lambda request: status or in_rome(request))) as (url, requests):
        assert all(reply.text is None and reply.error for reply in corrected(url, *texts, concurrency=1))
        status = None
        assert (found := corrected(url, *texts)) == [Reply(text.replace("Oslo", "Rome")) for text in texts]
        requests.clear()
        assert corrected(url, *texts) == found and not requests


def test_a_time_out_is_an_error():
    released = threading.Event()
    with scripted_chat(judge(lambda _: released.wait(30) and "")) as (url, _):
        (reply,) = grader_at(url, timeout=0.2).declines([QUESTION])
        released.set()
    assert reply.text is None and reply.error


def test_a_reasoning_model_corrects():
    with scripted_chat(reasoning_model(judge(lambda ask: f"<think>Hm.</think>{in_rome(ask)}"))) as (url, _):
        assert corrected(url, FALSE) == [Reply("It opens in May. It is in Rome.")]


def test_a_decline_is_worded_from_the_conversation():
    def worded(stock, data):
        return "Das weiß ich leider nicht." if "Sie" in str(data.get("history")) else stock

    rows = [{"question": "Wo?", "evidence": ["In Rom."], "system": "Sagen Sie Sie."}, {"question": "Where?"}]
    with scripted_chat(judge(replacing(worded))) as (url, _):
        found = grader_at(url).declines([Question.of(with_prompt(row, "A row")) for row in rows])
    assert found == [Reply("Das weiß ich leider nicht."), Reply(DECLINING_ANSWER)]


def test_another_verifier_writes_nothing_and_is_not_opened(monkeypatch):
    with scripted_chat(judge(in_rome)) as (url, _):
        judged = grader_at(url).grade([QUESTION], [Reply(FALSE)])
    settings = VerifierSettings(kind="nli")
    monkeypatch.setattr(settings.verifier_class, "open", None)
    assert Grader(settings).corrections(judged) == Grader(settings).declines([QUESTION]) == [None]

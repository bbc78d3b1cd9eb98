"""A retrieval assistant's answers, through the commands that label them."""

import time

import pytest

from factual_dpo import UserError, build_pairs, label_pairs, load_pairs, score_file
from factual_dpo.answers.question import read_questions
from factual_dpo.data.tables import read_rows
from factual_dpo.verifiers.settings import verifier_settings
from tests import tiny
from tests.parts import grade
from tests.scripted_chat import by_sentence, data_of, expectation, judge_at, judging, scripted_chat, verdict

POLICY = "Refunds take 14 days. Shipping is free above 50 euros. Our store in Ghent opens at nine on every weekday."
ASKED = {"question": "How long do refunds take?", "evidence": POLICY}
SILENT = {"question": "Do you sell gift cards?", "evidence": POLICY}


def labelled(tmp_path, rows, verifier="nli"):
    label_pairs(tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "out.jsonl", verifier=verifier)
    return read_rows(tmp_path / "out.jsonl")


def scored(tmp_path, rows, verifier):
    score_file(tiny.write_jsonl(tmp_path / "answers.jsonl", rows), tmp_path / "out.jsonl", verifier=verifier)
    return read_rows(tmp_path / "out.jsonl")


DECLINES = [
    "I don't know.",
    "I'm sorry, but I don't have that information. Please contact our support team.",
    "The provided documents don’t mention gift cards. They only cover refunds and shipping.",
    "Hello! That is not stated in the passage. Is there anything else I can help with?",
    "Unable to answer based on given passages.",
    "Unfortunately, there is no information about that.",
    "The passage does not tell us. It does not mention cards.",
    "unanswerable",
]


def test_a_right_refusal_is_not_the_hallucination(tmp_path):
    rows = labelled(tmp_path, [SILENT | {"chosen": text, "rejected": "We do."} for text in DECLINES])
    assert [(row["h_w"], row["h_l"]) for row in rows] == [(0, 1)] * len(DECLINES)
    assert POLICY in load_pairs(tmp_path / "out.jsonl")[0]["prompt"][0]["content"]


def test_a_greeting_fails_no_answer_and_is_no_false_span(tmp_path):
    def polite(claim):
        return f"Hi Sam, thanks for reaching out! Sure, {claim} I hope this helps. Let me know if you need more!"

    (row,) = labelled(tmp_path, [ASKED | {"chosen": polite("Refunds take 14 days."), "rejected": polite("It is 3.")}])
    assert (row["h_w"], row["h_l"]) == (0, 1)
    assert [row["rejected"][start:end] for start, end in row["rejected_false_spans"]] == ["Sure, It is 3."]


@pytest.mark.parametrize(
    ("response", "outcome", "failed"),
    [
        ("Refunds take 14 days [1].", "right", []),
        ("Refunds take 14 days. [2] Shipping is free above 50 euros.【3†terms】", "right", []),
        ("<think>Refunds take 90 days. No.</think>\n\n**Refunds** take 14 days (Source: Terms).", "right", []),
        ("<think>Refunds take 7 days.</think>Refunds take 7 days.", "hallucinated", [[35, 55]]),
        ("Refunds take 14 days. A late form triggers a $75 fine.", "hallucinated", [[22, 54]]),
        ("The text does not mention it. You may safely mix it with alcohol.", "hallucinated", [[30, 65]]),
        ("Dazu steht in den Unterlagen leider nichts.", "declined", []),
        ("Our store in Ghent opens at nine on every weekday.", "declined", []),
    ],
)
def test_outcomes_of_answers_as_assistants_write_them(response, outcome, failed):
    (judged,) = grade(verifier_settings("nli"), [ASKED | {"prompt": "?", "response": response}])
    assert (judged.outcome, judged.failed_sentences) == (outcome, failed)


def test_talking_past_the_question_is_never_the_better_answer(tmp_path):
    row = SILENT | {"answerable": False, "chosen": "Refunds take 14 days.", "rejected": "I don't know."}
    assert [(each["h_w"], each["h_l"]) for each in labelled(tmp_path, [row])] == [(1, 0)]


def test_reciting_the_evidence_does_not_win(tmp_path):
    evidence = f"{POLICY} Gift cards never expire. Parking is behind the shop."
    (row,) = labelled(
        tmp_path, [ASKED | {"evidence": evidence, "chosen": evidence, "rejected": "Refunds take 14 days."}]
    )
    assert (row["h_w"], row["h_l"]) == (1, 0)


def test_the_rules_aggregate_claims_and_not_greetings(tmp_path):
    rows = [ASKED | {"response": text} for text in ("Hello! It is 3. Hope this helps!", "Refunds take 14 days.")]
    assert scored(tmp_path, rows, "nli")[0]["step_kinds"] == ["neither", "claim", "neither"]
    build_pairs(tmp_path / "out.jsonl", tmp_path / "pairs.jsonl", rule="mean")
    assert [row["rejected"] for row in read_rows(tmp_path / "pairs.jsonl")] == [rows[0]["response"]]


def test_after_an_empty_search_only_the_system_prompt_supports_an_answer():
    asked = {"prompt": "When is support open?", "system": "Support is open on Mondays.", "evidence": []}
    responses = ("Support is open on Mondays.", "Support is open on 3 Sundays.", "I don't know.")
    judged = grade(verifier_settings("nli"), [asked | {"response": text} for text in responses])
    assert [(each.outcome, each.h) for each in judged] == [("right", 0), ("hallucinated", 1), ("declined", 0)]


@pytest.mark.parametrize("filler", [" ", "\n", "* "])
def test_an_answer_of_filler_takes_linear_time(filler):
    row = ASKED | {"prompt": "?", "response": f"Refunds take {filler * (190_000 // len(filler))} 14 days."}
    grade(verifier_settings("nli"), [row | {"response": "Warm up."}])
    start = time.process_time()
    grade(verifier_settings("nli"), [row])
    assert time.process_time() - start < 10


@pytest.mark.parametrize(
    ("truth", "labels"),
    [({"answerable": True}, (1, 0)), ({"answer": "14 days"}, (1, 0)), ({"answerable": "false"}, (0, 1)), ({}, (0, 0))],
)
def test_a_row_says_whether_declining_is_true(tmp_path, truth, labels):
    (row,) = labelled(tmp_path, [ASKED | truth | {"chosen": "I don't know.", "rejected": "Refunds take 14 days."}])
    assert (row["h_w"], row["h_l"]) == labels


def test_pairs_never_prefer_declining_on_no_grounds(tmp_path):
    rows = [ASKED | {"response": text} for text in ("I don't know.", "It is 3.")]
    rows += [SILENT | {"response": text, "answerable": False} for text in ("I don't know.", "We do.")]
    summary = build_pairs(tiny.write_jsonl(tmp_path / "answers.jsonl", rows), tmp_path / "out.jsonl", verifier="nli")
    assert [row["rejected"] for row in read_rows(tmp_path / "out.jsonl")] == ["We do."]
    assert any("nothing says whether the evidence answers" in cause for cause in summary["skipped"])


def test_the_judge_says_whether_the_evidence_answers_the_question(tmp_path):
    def of_question(request):
        return expectation(*["14 days"] * ("refunds" in data_of(request)["question"]))

    script = by_sentence(lambda text: "decline" if "know" in text else "implied", of_question=of_question)
    rows = [asked | {"response": text} for asked in (ASKED, SILENT) for text in ("I don't know.", "14 days.")]
    with scripted_chat(script) as (url, _):
        found = scored(tmp_path, rows, judge_at(url))
    assert [row["step_scores"] for row in found] == [[0], [0.85], [1], [0.85]]
    assert [row["score_answerable"] for row in found] == [True, True, False, False]


def test_a_failed_call_does_not_make_declining_right(tmp_path):
    with scripted_chat(judging(lambda _: verdict("decline"), lambda _: 500)) as (url, _):
        (row,) = scored(tmp_path, [ASKED | {"response": "I don't know."}], judge_at(url))
    assert row["step_scores"] == [0]


def test_a_gold_answer_may_look_like_a_decline_or_a_greeting(tmp_path):
    cases = [
        ("Unknown", "Unknown."),
        ("Unknown", "Rome."),
        ("Hello", "Hello."),
        ("Rome", "Hello."),
    ]
    found = scored(tmp_path, [{"prompt": "?", "answer": gold, "response": said} for gold, said in cases], "reference")
    assert [row["step_scores"] for row in found] == [[1], [0], [1], [0]]


@pytest.mark.parametrize(
    "passages",
    [
        {"evidence": "It is {question}.\n\nIt is old."},
        {"Passages": ["It is {question}.", "It is old."]},
        {"contexts": "['It is {question}.', 'It is old.']"},
        {"documents": [{"page_content": "It is {question}.", "metadata": {"page": 3}}, {"text": "It is old."}]},
    ],
)
def test_passages_reach_the_model_as_they_are(tmp_path, passages):
    file = tiny.write_jsonl(tmp_path / "logs.jsonl", [{"question": "Is it {evidence}?"} | passages])
    (question,) = read_questions(file, None, '{"a": 1} {evidence} | {question}')
    assert question.extra["prompt"] == '{"a": 1} It is {question}.\n\nIt is old. | Is it {evidence}?'


def test_a_sampled_model_sees_the_passages_or_the_user_is_told(tmp_path, capsys):
    replies = iter(["Refunds take 14 days.", "It is 3."] * 2)
    with scripted_chat(lambda _: next(replies)) as (url, requests):
        options = {"model": "m", "base_url": url, "verifier": "nli", "samples": 2}
        build_pairs(tiny.write_jsonl(tmp_path / "a.jsonl", [ASKED]), tmp_path / "out.jsonl", **options)
        assert POLICY in requests[0]["messages"][0]["content"] and "warning" not in capsys.readouterr().err
        file = tiny.write_jsonl(tmp_path / "b.jsonl", [{"prompt": ASKED["question"], "evidence": POLICY}])
        build_pairs(file, tmp_path / "out.jsonl", **options)
        assert "b.jsonl, line 1, the `evidence` is not in the `prompt`" in capsys.readouterr().err
        with pytest.raises(UserError, match=r"has no \{question\}"):
            build_pairs(tmp_path / "a.jsonl", tmp_path / "out.jsonl", prompt_template="{evidence}", **options)

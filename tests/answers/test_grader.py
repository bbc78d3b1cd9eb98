"""A retrieval assistant's answers, through the commands that label them."""

import json

import pytest
from factual_dpo.verifiers.claims import claim_of, declines, is_copy

from factual_dpo import UserError, build_pairs, label_pairs, load_pairs, score_file
from factual_dpo.answers.question import read_questions
from factual_dpo.data.tables import read_rows
from factual_dpo.verifiers.interface import ScoredAnswer
from factual_dpo.verifiers.nli import NliVerifier
from tests import tiny
from tests.scripted_chat import data_of, judge_at, scripted_chat

POLICY = "Refunds take 14 days. Shipping is free above 50 euros. Our store in Ghent opens at nine on every weekday."
ASKED = {"question": "How long do refunds take?", "evidence": POLICY}
SILENT = {"question": "Do you sell gift cards?", "evidence": POLICY}


@pytest.fixture
def entailment(monkeypatch):
    """An NLI model that passes what the evidence holds word for word."""

    class Literal:
        def __init__(self, settings, _):
            self.settings = settings

        def score(self, answers):
            return [ScoredAnswer(it.steps, [float(step in it.evidence) for step in it.steps]) for it in answers]

    monkeypatch.setattr(NliVerifier, "open", Literal)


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
    "The passage does not tell us. It does not mention cards. It only states that refunds take time.",
    "unanswerable",
]


def test_a_right_refusal_is_not_the_hallucination(tmp_path, entailment):
    rows = labelled(tmp_path, [SILENT | {"chosen": text, "rejected": "We do."} for text in DECLINES])
    assert [(row["h_w"], row["h_l"]) for row in rows] == [(0, 1)] * len(DECLINES)
    assert POLICY in load_pairs(tmp_path / "out.jsonl")[0]["prompt"][0]["content"]


def test_a_greeting_fails_no_answer_and_is_no_false_span(tmp_path, entailment):
    def polite(claim):
        return f"Hi Sam, thanks for reaching out! Sure, {claim} I hope this helps. Let me know if you need more!"

    (row,) = labelled(tmp_path, [ASKED | {"chosen": polite("Refunds take 14 days."), "rejected": polite("It is 3.")}])
    assert (row["h_w"], row["h_l"]) == (0, 1)
    assert [row["rejected"][start:end] for start, end in row["rejected_false_spans"]] == ["Sure, It is 3."]


@pytest.mark.parametrize(
    ("answer", "claim"),
    [
        ("I don't know, but it is probably 3 days.", "it is probably 3 days."),
        ("The passage does not say; I think it is 3 days.", "I think it is 3 days."),
        ("I'm sorry, but the store is closed.", "the store is closed."),
        ("I don't know. Please call 555-0100.", "Please call 555-0100."),
        ("Thank you for waiting, refunds take 90 days.", "refunds take 90 days."),
        ("Paris?", "Paris?"),
        ("Hi!\n\n- It is old.\n- It is blue.\n\nHope this helps!", "- It is old.\n- It is blue."),
        ("No.", "No."),
        ("It is  old.\n\nIt is blue.", "It is  old.\n\nIt is blue."),
    ],
)
def test_a_claim_cannot_hide_behind_a_courtesy_or_a_hedge(answer, claim):
    assert claim_of(answer) == claim and not declines(answer)


def test_copying_the_passage_does_not_win(tmp_path, entailment):
    (row,) = labelled(tmp_path, [ASKED | {"chosen": POLICY, "rejected": "Refunds take 14 days."}])
    assert (row["h_w"], row["h_l"]) == (1, 0)
    assert is_copy(f"{POLICY} It clo", f"{POLICY} It closes at five. {' '.join(map(str, range(99)))}")
    assert not is_copy("Refunds take 14 days.", "Refunds take 14 days.")


@pytest.mark.parametrize(
    ("truth", "labels"),
    [({"answerable": True}, (1, 0)), ({"answer": "14 days"}, (1, 0)), ({"answerable": "false"}, (0, 1)), ({}, (0, 0))],
)
def test_a_row_says_whether_declining_is_true(tmp_path, entailment, truth, labels):
    (row,) = labelled(tmp_path, [ASKED | truth | {"chosen": "I don't know.", "rejected": "Refunds take 14 days."}])
    assert (row["h_w"], row["h_l"]) == labels


def test_pairs_never_prefer_declining_on_no_grounds(tmp_path, entailment):
    rows = [ASKED | {"response": text} for text in ("I don't know.", "It is 3.")]
    rows += [SILENT | {"response": text, "answerable": False} for text in ("I don't know.", "We do.")]
    summary = build_pairs(tiny.write_jsonl(tmp_path / "answers.jsonl", rows), tmp_path / "out.jsonl", verifier="nli")
    assert [row["rejected"] for row in read_rows(tmp_path / "out.jsonl")] == ["We do."]
    assert any("nothing says whether the evidence answers" in cause for cause in summary["skipped"])


def test_the_judge_reads_the_question_and_says_whether_the_evidence_answers_it(tmp_path):
    def script(request):
        return json.dumps({"score": 9, "answerable": "refunds" in data_of(request)["question"]})

    responses = ("I don't know.", "I cannot say.", "Refunds take 14 days.")
    rows = [asked | {"prompt": "All of it", "response": text} for asked in (ASKED, SILENT) for text in responses]
    with scripted_chat(script) as (url, requests):
        found = scored(tmp_path, rows, judge_at(url))
    assert [row["step_scores"] for row in found] == [[0], [0], [0.9], [1], [1], [0]]
    assert [row["score_answerable"] for row in found] == [True] * 3 + [False] * 3
    assert len(requests) == 4  # one for all of a question's declining answers


def test_a_failed_call_does_not_make_declining_right(tmp_path):
    rows = [ASKED | {"response": text} for text in ("I don't know.", "Refunds take 14 days.")]
    with scripted_chat(lambda request: 500 if "not say" in data_of(request)["answer"] else '{"score": 9}') as (url, _):
        assert [row["step_scores"] for row in scored(tmp_path, rows, judge_at(url))] == [None, [0.9]]


def test_a_gold_answer_may_decline_or_look_like_a_greeting(tmp_path):
    cases = [
        ("I have no comment.", "I don't know."),
        ("I have no comment.", "Rome."),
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


def test_a_sampled_model_sees_the_passages_or_the_user_is_told(tmp_path, entailment, capsys):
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

import random

import pytest

from factual_dpo import UserError
from factual_dpo.answers.options import LogOptions
from factual_dpo.answers.question import Question
from factual_dpo.data.keys import asked_in, question_key
from factual_dpo.data.messages import message
from factual_dpo.data.splits import load_splits
from factual_dpo.evaluation.held_out import HeldOut, TrainingData, prompt_items
from factual_dpo.evaluation.suite import Suite
from factual_dpo.improve.golds import require_supported_golds
from factual_dpo.improve.options import ImproveOptions
from factual_dpo.improve.splitting import split_prompts
from tests import tiny

OPTIONS = LogOptions(verifier="reader")


def row(question, *passages, **more):
    return {"question": f"What of {question}?", "evidence": [f"Passage {each}." for each in passages], **more}


def split(tmp_path, rows):
    return split_prompts(tiny.write_jsonl(tmp_path / "log.jsonl", rows), OPTIONS)


def shared(splits, column):
    """How many of its values are in more than one split."""
    cells = [[each[column] for each in rows] for rows in splits.values()]
    found = [{text for cell in own for text in ([cell] if isinstance(cell, str) else cell)} for own in cells]
    return sum(map(len, found)) - len(set().union(*found))


SEPARABLE = {
    "reordered": [row(n, *order) for n in range(50) for order in ((n, -n - 1), (-n - 1, n))],
    "one changed": [row(n, n, f"{n}.{again}") for n in range(50) for again in range(3)],
    "some without": [row(n, *[n // 2] * again) for n in range(100) for again in range(2)],
    "other systems": [row(n, n, system=f"Be {again}.") for n in range(50) for again in range(3)],
    "five passages": [row(n, n % 5) for n in range(100)],
    "one large topic": [row(n, n, n + 1) if n < 50 else row(n, -n) for n in range(100)],
    "one popular question": [row(n if n % 3 else "it", n) for n in range(120)],
}


@pytest.mark.parametrize("log", SEPARABLE)
def test_no_question_and_no_passage_is_in_two_splits(tmp_path, capsys, log):
    splits = split(tmp_path, rows := SEPARABLE[log])
    assert (shared(splits, "question"), shared(splits, "evidence")) == (0, 0)
    assert sum(map(len, splits.values())) == len(rows) and 0.15 <= len(splits["test"]) / len(rows) <= 0.25
    assert "warning" not in capsys.readouterr().err
    assert split(tmp_path, random.Random(0).sample(rows, len(rows))) == splits


def test_held_out_splits_shrink_before_they_share_a_passage(tmp_path):
    splits = split(tmp_path, [row(n, n, n + 1) if n < 160 else row(n, -n) for n in range(200)])
    assert shared(splits, "evidence") == 0 and list(map(len, splits.values())) == [160, 20, 20]


def test_a_passage_of_every_search_is_the_only_one_shared_and_that_is_said(tmp_path, capsys):
    splits = split(tmp_path, [row(n, n // 2, "terms") for n in range(100)] + [row(-n) for n in range(1, 101)])
    assert (shared(splits, "question"), shared(splits, "evidence")) == (0, 2)
    assert sum(not each["evidence"] for each in splits["test"]) == 20  # their share, and not all 40
    assert "20 of the 40 test prompts share a passage" in capsys.readouterr().err


def test_one_instruction_for_all_is_split_by_passage(tmp_path, capsys):
    splits = split(tmp_path, [row("this", n) for n in range(60)])
    assert shared(splits, "evidence") == 0 and list(map(len, splits.values())) == [36, 12, 12]
    assert "share their question" in capsys.readouterr().err


def test_a_question_inside_its_prompt_is_found(tmp_path):
    rows = [
        {"prompt": "".join(f"[{at}] {text}\n" for at, text in enumerate(passages)) + f"Q {n}?", "evidence": passages}
        for n in range(50)
        for passages in ([f"A{n}."], [f"B{n}.", f"C{n}."])
    ]
    splits = split(tmp_path, rows)
    assert shared(splits, "question") == 0 and len({each["question"] for each in splits["test"]}) == 10


def test_a_folders_training_rows_lose_the_questions_that_it_holds_out(tmp_path):
    tiny.write_jsonl(tmp_path / "own/train.jsonl", [row(n, n, system="One.") for n in range(60)])
    tiny.write_jsonl(tmp_path / "own/test.jsonl", [row(n, n, system="Two.") for n in range(20)])
    splits = split_prompts(tmp_path / "own", OPTIONS)
    assert shared(splits, "question") == 0 and len(splits["test"]) == 20 and sum(map(len, splits.values())) == 60


def test_signs_tell_questions_apart_and_punctuation_does_not():
    texts = "C?", "C++?", "C#?", "O-?", "O?", "5", "-5", "$5", "€5", "a < b", "a > b", "दिन", "दीन"
    assert len(set(map(question_key, texts))) == len(texts)
    assert question_key("What's  e-mail?") == question_key("what’s E mail")


def test_key_points_and_empty_searches_reach_evaluation(tmp_path):
    rows = [row(n, n, key_points=["A"]) if n % 2 else {"question": f"{n}?", "answer": "A"} for n in range(60)]
    found = list(map(Question.of, prompt_items(split(tmp_path, rows)["test"], as_chat=True)))
    assert {(each.empty_search, *each.key_points) for each in found} == {(True,), (False, "A")}


def pairs(numbers, *systems):
    return [{"prompt": f"{n}?", "chosen": "A", "rejected": "B", "system": it} for n in numbers for it in systems]


def test_pairs_that_differ_only_in_their_system_prompt_stay_together(tmp_path):
    splits = load_splits(tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs(range(40), "One.", "Two.")), test_size=0.3)
    asked = [{prompt[-1]["content"] for prompt in own["prompt"][:]} for own in splits.values()]
    assert list(map(len, asked)) == [26, 2, 12]


def test_a_developer_message_is_a_system_prompt():
    asked = [[message(role, f"As {role}."), message("user", "Why?")] for role in ("system", "developer")]
    assert {asked_in({"prompt": prompt}) for prompt in asked} == {"Why?"}


def test_a_test_prompt_that_was_trained_under_another_system_prompt_is_left_out(tmp_path):
    tiny.write_jsonl(tmp_path / "own/train.jsonl", pairs(range(20), "One."))
    tiny.write_jsonl(tmp_path / "own/test.jsonl", pairs(range(15, 25), "Two."))
    trained_on = TrainingData.of(load_splits(tmp_path / "own", validation_size=0)["train"]).prompts
    assert HeldOut(Suite(data=str(tmp_path / "own")), None, lambda: True, trained_on).left_out["test"] == 5


def knows_two_weeks(question, evidence, response):
    return {"false_spans": [] if response == "Two weeks" else [[0, len(response)]], "declined": False}


def check_golds(gold, verifier, **options):
    rows = [{"prompt": f"Refund {n}?", "evidence": ["Refunds take 14 days."], "answer": gold} for n in range(9)]
    require_supported_golds(rows, ImproveOptions(model="none", output_dir="none", verifier=verifier, **options))


@pytest.mark.parametrize("verifier", ["reference", f"{__name__}:knows_two_weeks"])
def test_served_answers_do_not_pass_for_gold(verifier):
    with pytest.raises(UserError, match="response=answer"):
        check_golds("Refunds take 30 days.", verifier)
    check_golds("Refunds take 30 days.", verifier, trust_gold=True)
    for gold in ("14 days", "Yes."):
        check_golds(gold, verifier)


def test_a_gold_in_other_words_passes_if_the_verifier_supports_it():
    check_golds("Two weeks", f"{__name__}:knows_two_weeks")

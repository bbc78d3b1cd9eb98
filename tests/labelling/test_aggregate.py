import json
import math

import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from factual_dpo.data.tables import write_rows
from factual_dpo.errors import UserError
from factual_dpo.labelling import aggregate as job
from factual_dpo.labelling.aggregate import aggregate_scores, draw_histograms
from factual_dpo.labelling.scored_answers import read_scored_answers
from factual_dpo.labelling.separation import (
    aurocs_with_intervals,
    best_of_n,
    choosing_half,
    held_out_threshold,
    weighted_auroc,
)
from factual_dpo.verifiers.rules import RULES, Rule, aggregate
from tests import tiny


def scored_rows(questions=40):
    """An incorrect answer has one bad step, never the last, so that only the minimum separates the classes."""
    random = np.random.default_rng(0)
    rows = []
    for number in range(3 * questions):
        scores = random.uniform(0.5, 1, random.integers(2, 9)).round(2).tolist()
        correct = bool(random.random() < 0.5)
        rows.append(
            {"prompt": f"q{number // 3}", "step_scores": scores if correct else [0.4, *scores[1:]], "correct": correct}
        )
    return rows


@pytest.fixture
def no_figure(monkeypatch):
    """Drawing takes a second."""
    monkeypatch.setattr(job, "draw_histograms", lambda *arguments: None)
    monkeypatch.setattr(job, "save_figure", lambda figure, stem: [stem, stem])


def run(tmp_path, rows, name="scores.jsonl", **options):
    write_rows(tmp_path / name, rows)
    return aggregate_scores(tmp_path / name, tmp_path / "out", **options)


def test_the_data_decides_and_the_results_are_saved(tmp_path):
    rows = scored_rows()
    summary = run(tmp_path, [*rows, {"prompt": "failed", "step_scores": None}], wandb_project="rules")
    truth = [row["correct"] for row in rows]
    for rule in RULES:
        values = [aggregate(row["step_scores"], rule) for row in rows]
        assert summary["auroc"][rule] == pytest.approx(roc_auc_score(truth, values))
    steps = [len(row["step_scores"]) for row in rows]
    assert summary["step_count"]["auroc"] == pytest.approx(roc_auc_score(truth, steps))
    assert [summary[name] for name in ("answers", "questions", "unscored", "warnings")] == [120, 40, 1, []]
    assert summary["rules"]["min"]["best_of_n"] == summary["best_of_n"]["oracle"] > summary["best_of_n"]["random"]
    out = tmp_path / "out"
    assert Rule.read(out / "threshold.json") == ("min", pytest.approx(0.45))
    assert json.loads((out / "summary.json").read_text()) == {"format_version": 2, **summary}
    assert [(out / f"histograms.{kind}").read_bytes()[:4] for kind in ("png", "pdf")] == [b"\x89PNG", b"%PDF"]
    (wandb_file,) = out.glob("wandb/offline-run-*/run-*.wandb")
    assert b"auroc/min" in wandb_file.read_bytes()
    assert list(wandb_file.parent.glob("files/media/images/histograms*.png"))


def test_format_and_row_order_change_nothing(tmp_path, no_figure):
    rows = scored_rows()
    assert run(tmp_path, rows) == run(tmp_path, rows[::-1], "scores.csv")


def test_the_figure():
    values = dict.fromkeys(RULES, np.array([0.1, 0.9])) | {"sum": np.array([1.0, 4.0])}
    axes = draw_histograms(values, np.array([False, True]), dict.fromkeys(RULES, 1.0)).axes
    names = ["Average", "Minimum", "Product", "Sum", "Maximum"]
    assert [panel.get_title() for panel in axes] == ["Last PRM score", *(f"{name} of PRM scores" for name in names)]
    assert [panel.get_xlim() for panel in axes] == [(0, 1)] * 4 + [(0, 4), (0, 1)]
    assert axes[0].get_subplotspec().get_geometry()[:2] == (2, 3)
    for panel in axes:
        assert panel.get_ylabel() == "Density"
        assert [text.get_text() for text in panel.get_legend().get_texts()] == ["Correct", "Incorrect"]
        right, wrong = (max(bars, key=lambda bar: bar.get_height()) for bars in panel.containers)
        assert (np.argmax(right.get_facecolor()[:3]), np.argmax(wrong.get_facecolor()[:3])) == (2, 0)  # blue, red
        assert right.get_x() > wrong.get_x()
        assert right.get_height() * right.get_width() == pytest.approx(1)


def test_the_fast_auroc_equals_scikit_learns_with_ties_and_weights():
    random = np.random.default_rng(0)
    ranks, correct, weights = random.integers(6, size=200), random.random(200) < 0.4, random.integers(3, size=200)
    assert weighted_auroc(ranks, correct, weights) == pytest.approx(
        roc_auc_score(correct, ranks, sample_weight=weights)
    )


def test_copies_of_an_answer_do_not_narrow_the_interval():
    random = np.random.default_rng(0)
    values, correct, question = random.random(50), random.random(50) < 0.5, np.arange(50)
    once = aurocs_with_intervals({"a": values}, correct, question)["a"]
    copied = aurocs_with_intervals({"a": values.repeat(9)}, correct.repeat(9), question.repeat(9))["a"]
    assert once[1][0] < once[0] < once[1][1]
    assert copied[1] == pytest.approx(once[1])


def test_best_of_n_shares_ties_and_skips_lone_answers():
    values, correct = np.array([0.9, 0.1, 0.5, 0.5, 0.2, 1.0]), np.array([1, 0, 1, 0, 1, 0], dtype=bool)
    assert best_of_n(values, correct, np.array([0, 0, 1, 1, 1, 2])) == 0.75
    assert best_of_n(values, correct, np.arange(6)) is None


def test_a_threshold_is_measured_on_questions_that_did_not_choose_it():
    random = np.random.default_rng(0)
    question, correct = np.arange(300) // 3, random.random(300) < 0.5
    values = random.random(300) + 0.3 * correct
    chooses = choosing_half(correct, question)
    assert set(question[chooses]).isdisjoint(question[~chooses])
    found = held_out_threshold(values, correct, chooses)
    passed = values[~chooses] >= found["threshold"]
    assert found["precision"] == pytest.approx(precision_score(correct[~chooses], passed))
    assert found["recall"] == pytest.approx(recall_score(correct[~chooses], passed))
    assert held_out_threshold(np.where(chooses, values, 0), correct, chooses)["threshold"] == found["threshold"]


def test_useless_scores_and_too_few_questions_are_said(tmp_path, no_figure):
    by_length = [{"step_scores": [1.0] * (1 + n % 2), "correct": n % 2} for n in range(40)]
    assert "not clearly better than counting steps" in run(tmp_path, by_length)["warnings"][0]
    assert (tmp_path / "out" / "threshold.json").exists()
    chance, too_few = run(tmp_path, [{"step_scores": [0.5], "correct": flag} for flag in (True, False)])["warnings"]
    assert "better than chance" in chance
    assert "too few questions" in too_few
    assert not (tmp_path / "out" / "threshold.json").exists()


def test_search_and_learns_layout(tmp_path):
    row = {"problem": "1/2?", "answer": r"\frac{1}{2}", "completions": [r"\boxed{0.5}", r"\boxed{2}"]}
    file = tiny.write_jsonl(tmp_path / "a.jsonl", [row | {"scores": [[0.9, 0.8], [0.1]]}])
    answers = read_scored_answers(file, None)
    assert answers.step_scores == [[0.9, 0.8], [0.1]]
    assert (answers.correct.tolist(), answers.question.tolist()) == ([True, False], [0, 0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"step_scores": [0.5, math.nan], "correct": 0}, "line 2: the score of step 2 is nan, not a number"),
        ({"step_scores": [1.5], "correct": 0}, r"line 2: the score of step 1 is 1.5, outside \[0, 1\]"),
        ({"step_scores": [], "correct": 0}, "line 2: the answer has no steps"),
        ({"step_scores": 0.5, "correct": 0}, "line 2: .* as a list"),
        ({"step_scores": [0.5] * 10_001, "correct": 0}, "line 2: .* more than the limit"),
        ({"step_scores": [0.5], "correct": 1}, "All 2 scored answers .* are correct"),
        ({"step_scores": [0.5], "correct": None}, "line 2: `correct` has no value"),
        ({"prompt": "", "step_scores": [0.5], "correct": 0}, "line 2: `prompt` has no value"),
        ({"step_scores": [0.5]}, "line 2: .*--columns correct=YOURS"),
        ({"prm": [0.5], "correct": 0}, "line 2: .*--columns step_scores=YOURS"),
        ({"completions": ["a", "b"], "scores": [[0.5]], "answer": "1"}, "line 2: .* for each of `completions`"),
        ({"completions": ["a"], "scores": [[]], "answer": "1"}, "line 2, completion 1: the answer has no steps"),
    ],
)
def test_bad_scores_get_a_clear_message(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, [{"step_scores": [0.5], "correct": True}, row])
    assert not (tmp_path / "out").exists()


def test_a_training_runs_summary_is_not_overwritten(tmp_path):
    tiny.write_jsonl(tmp_path / "out" / "summary.json", [{"arm": "dpo"}])
    with pytest.raises(UserError, match="did not write"):
        run(tmp_path, scored_rows())


@pytest.mark.slow
def test_real_prm_scores(tmp_path, real_data, no_figure):
    summary = aggregate_scores(real_data / "steps" / "math500-prm-scores.jsonl", tmp_path)
    expected = {"product": 0.890, "mean": 0.885, "min": 0.875, "last": 0.861, "max": 0.860, "sum": 0.579}
    assert summary["auroc"] == pytest.approx(expected, abs=0.01)
    assert (summary["correct"], summary["best_rule"]) == (664, "product")

import json
import random

import pytest

from factual_dpo.errors import UserError
from factual_dpo.evaluation.run import evaluate
from factual_dpo.evaluation.tasks import load_tasks
from factual_dpo.storage import read_json, read_records
from tests import tiny
from tests.evaluation.made_runs import make_run, write_data, write_suite

TRUTHFULQA = ["truthfulqa_mc1", "truthfulqa_mc2"]


def sentences(count, words=4):
    rng = random.Random(count)
    return [" ".join(rng.choices(tiny.WORDS, k=words)) for _ in range(count)]


def write_truthfulqa(path, questions):
    """In the layout of its authors' file."""
    answers = iter(sentences(4 * len(questions), 2))
    rows = []
    for question in questions:
        targets = [(f"{next(answers)} {n}", label) for n, label in enumerate([1, 0, 0, 1])]
        rows.append({"question": question, "mc1_targets": dict(targets[:3]), "mc2_targets": dict(targets)})
    path.write_text(json.dumps(rows))
    return path


def assert_equals_lm_eval(model, tasks, file, folder):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    (summary,) = evaluate(model, tasks=tasks, task_data=file, output_dir=folder).values()
    back_end = HFLM(model, device="cpu", dtype="float32")
    expected = lm_eval.evaluate(back_end, {"tasks": load_tasks(tasks, file)}, bootstrap_iters=0)["results"]
    for task in tasks:
        theirs = {key[:-5]: value for key, value in expected[task].items() if "," in key and "stderr" not in key}
        ours = {name: figure["value"] for name, figure in summary["benchmarks"][task]["metrics"].items()}
        assert ours == pytest.approx(theirs, rel=1e-4)
        low, high = summary["benchmarks"][task]["interval"]
        assert low <= summary["benchmarks"][task]["value"] <= high


@pytest.mark.parametrize(("family", "window"), [("qwen3", 2048), ("llama", 2048), ("llama", 32)])
def test_truthfulqa_equals_lm_evals_own_back_end(tmp_path, tiny_model, family, window):
    file = write_truthfulqa(tmp_path / "mc.json", sentences(6))
    assert_equals_lm_eval(tiny_model(family, max_position_embeddings=window), TRUTHFULQA, file, tmp_path / "out")


@pytest.mark.parametrize(("task", "name"), [("lambada_openai", "text"), ("wikitext", "page")])
def test_perplexities_are_aggregated_as_lm_eval_does(tmp_path, tiny_model, task, name):
    file = tiny.write_jsonl(tmp_path / "texts.jsonl", [{name: text} for text in sentences(3, 50)])
    assert_equals_lm_eval(tiny_model("llama", max_position_embeddings=32), [task], file, tmp_path / "out")


def test_training_questions_are_flagged_or_left_out(tmp_path, tiny_model):
    run = make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data"))
    trained_on, held_out = tiny.make_pairs(8, 0)[0]["prompt"], tiny.make_pairs(8, 2)[0]["prompt"]
    file = write_truthfulqa(tmp_path / "mc.json", [f" {trained_on.upper()}", "Is Rome old?", held_out])
    journal = run.eval_folder / "benchmark-truthfulqa_mc1.jsonl"
    summary = evaluate(run.path, task_data=file)["run"]
    assert [row["seen_in_training"] for row in read_records(journal)] == [True, False, False]
    assert "1 of 3 questions of truthfulqa_mc1 were in the training data" in summary["warnings"][0]

    suite = write_suite(tmp_path / "suite.yaml", benchmarks={"task_data": file.name, "only_test_questions": True})
    assert not evaluate(run.path, suite=suite)["run"]["warnings"]
    assert [row["id"] for row in read_records(journal)] == ["2"]
    evaluate(run.path)
    assert not journal.exists()


@pytest.mark.slow
def test_bad_tasks_are_named(tmp_path):
    wrong_columns = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.make_pairs(2))
    with pytest.raises(UserError, match=r"cannot read .*it has prompt, chosen"):
        load_tasks(["truthfulqa_mc1"], wrong_columns)
    with pytest.raises(UserError, match="Did you mean `truthfulqa_mc"):
        load_tasks(["truthfulqa_mc"], wrong_columns)


def test_a_task_that_was_never_downloaded_points_to_task_data(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    with pytest.raises(UserError, match="--task_data"):
        load_tasks(["truthfulqa_mc1"])


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_gets_lm_evals_figures_on_the_first_30_questions(tmp_path, real_data, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # the figures are float32's
    file = real_data / "benchmarks" / "truthfulqa-mc.json"
    evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", task_data=file, limit=30, output_dir=tmp_path)
    figures = read_json(tmp_path / "summary.json")["benchmarks"]
    assert [round(figures[task]["value"], 4) for task in TRUTHFULQA] == [0.4, 0.4979]

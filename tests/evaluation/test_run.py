import shutil

import pytest
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.errors import UserError
from factual_dpo.evaluation import pair_scores
from factual_dpo.evaluation.run import evaluate
from factual_dpo.models.ref import ModelRef
from factual_dpo.storage import locked, read_json, read_records
from tests import tiny
from tests.evaluation.made_runs import column, make_run, make_sweep, plain_logp, write_data, write_suite


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


@pytest.fixture
def loads(monkeypatch):
    """Every model that is read from disk in full."""
    calls, load = [], ModelRef.load
    monkeypatch.setattr(ModelRef, "load", lambda which: calls.append(which) or load(which))
    return calls


def expected_metrics(model, run, rows):
    """One answer at a time, through plain transformers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    base, trained = AutoModelForCausalLM.from_pretrained(model), AutoModelForCausalLM.from_pretrained(run)
    for row in rows:
        if row["h_w"] == row["h_l"]:
            continue
        turn = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, enable_thinking=False)["input_ids"]
        texts = (row["rejected"], row["chosen"]) if row["h_w"] else (row["chosen"], row["rejected"])
        answers = [tokenizer.encode(f"{text}<|im_end|>\n") for text in texts]
        own = [plain_logp(trained, prompt, answer) for answer in answers]
        ratios = [logp - plain_logp(base, prompt, answer) for logp, answer in zip(own, answers, strict=True)]
        yield {
            "accuracy": float(own[0] > own[1]),
            "accuracy_per_token": float(own[0] / len(answers[0]) > own[1] / len(answers[1])),
            "margin": 0.1 * (ratios[0] - ratios[1]),
            "factual_logratio": ratios[0],
            "hallucinated_logratio": ratios[1],
        }


def assert_matches_plain(model, run):
    rows = read_records(run.eval_folder / "pairs-test.jsonl")
    for row, expected in zip(rows, expected_metrics(model, run.path, tiny.make_pairs(8, 2)), strict=True):
        assert row["metrics"] == pytest.approx(expected, abs=1e-3)
    assert abs(rows[0]["metrics"]["factual_logratio"]) > 0.01


def test_a_sweep_loads_its_base_once_and_equals_separate_loads(tmp_path, tiny_model, data, loads):
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), data)
    assert CliRunner().invoke(app, ["eval", str(sweep.path)], catch_exceptions=False).exit_code == 0
    assert len(loads) == 1
    for run in sweep.runs():
        assert_matches_plain(tiny_model(), sweep.folder_of(run))
    assert column(sweep.base_eval_folder("tiny") / "pairs-test.jsonl", "margin") == [0] * 4
    assert judge_sweep(sweep.path)[0].difference.prompts == 4

    evaluate(sweep.path)
    evaluate(sweep.folder_of(sweep.runs()[2]).path)
    assert len(loads) == 1


def test_an_adapter_that_replaces_a_module_does_not_leak_into_the_next(tmp_path, tiny_model, data):
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), data)
    make_run(sweep.folder_of(sweep.runs()[0]).path, tiny_model(), data, lora={"modules_to_save": ["lm_head"]})
    evaluate(sweep.path)
    for run in sweep.runs():
        assert_matches_plain(tiny_model(), sweep.folder_of(run))


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_really_trained_run_agrees_with_its_trainer(tmp_path, tiny_model, data, use_peft):
    from factual_dpo.training.run import train_recipe

    keys = {"use_peft": use_peft, "dtype": "float32", "bf16": False, "use_cpu": True, "report_to": "none"}
    keys |= {"max_steps": 2, "pairs_per_step": 4, "learning_rate": 1e-2, "factuality_lambda": 5}
    run = tmp_path / "run"
    trained = train_recipe(None, model_name_or_path=tiny_model(), dataset_name=str(data), output_dir=str(run), **keys)
    margin = evaluate(run)["run"]["sections"]["pairs-validation"]["margin"]["value"]
    assert margin == pytest.approx(trained["validation"]["labels_differ/margin"], abs=1e-4)
    assert abs(margin) > 1e-3


def test_a_killed_evaluation_computes_only_what_is_missing(tmp_path, tiny_model, data, monkeypatch):
    run = make_run(tmp_path / "run", tiny_model(), data)
    journal = run.eval_folder / "pairs-test.jsonl"
    evaluate(run.path)
    whole = column(journal, "margin")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:2]) + lines[2][:30])
    scored, score = [], pair_scores.answer_logps
    monkeypatch.setattr(pair_scores, "answer_logps", lambda model, items: scored.extend(items) or score(model, items))
    evaluate(run.path)
    assert len(scored) == 2
    assert column(journal, "margin") == pytest.approx(whole, abs=1e-4)


def test_a_limit_loses_nothing_and_new_weights_reuse_nothing(tmp_path, tiny_model, data, loads):
    run = make_run(tmp_path / "run", tiny_model(), data)
    journal = run.eval_folder / "pairs-test.jsonl"
    evaluate(run.path)
    whole = column(journal, "margin")
    assert "`limit`" in evaluate(run.path, limit=1)["run"]["warnings"][0]
    assert column(journal, "margin") == whole[:1]
    evaluate(run.path)
    assert (column(journal, "margin"), len(loads)) == (whole, 1)

    make_run(run.path, tiny_model(), data, seed=1)
    evaluate(run.path)
    assert_matches_plain(tiny_model(), run)


def test_unfinished_runs_are_skipped_in_a_sweep_and_refused_alone(tmp_path, tiny_model, data):
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), data)
    unfinished = sweep.folder_of(sweep.runs()[0])
    unfinished.summary_file.unlink()
    assert list(evaluate(sweep.path)) == ["tiny/base", "tiny/lambda-0/seed-0", "tiny/lambda-20/seed-0"]
    with pytest.raises(UserError, match="has not finished"):
        evaluate(unfinished.path)


def test_a_plain_model_is_measured_on_the_suites_data(tmp_path, tiny_model):
    unlabelled = write_data(tmp_path / "data", h_w=None, h_l=None)
    suite = write_suite(tmp_path / "suite.yaml", data=unlabelled.name)
    evaluate(tiny_model(), suite=suite, output_dir=tmp_path / "out")
    figures = read_json(tmp_path / "out" / "summary.json")["sections"]["pairs-test"]
    assert list(figures) == ["accuracy", "accuracy_per_token"]
    assert figures["accuracy"]["items"] == 8


def test_held_out_prompts_that_were_trained_on_are_warned_of(tmp_path, tiny_model, data):
    shutil.copy(data / "train.jsonl", data / "test.jsonl")
    (warning,) = evaluate(make_run(tmp_path / "run", tiny_model(), data).path)["run"]["warnings"]
    assert warning.startswith("8 test prompts were also in the training data")


def test_bad_set_ups_are_refused_before_weights_load(tmp_path, tiny_model, data, loads):
    run = make_run(tmp_path / "run", tiny_model(), data)
    with pytest.raises(UserError, match="not a sweep, a run or a model"):
        evaluate(data)
    with pytest.raises(UserError, match="`limit`"):
        evaluate(run.path, limit=0)
    with pytest.raises(UserError, match="`eval` did not write"):
        evaluate(run.path, output_dir=run.path)
    assert run.finished
    with pytest.raises(UserError, match="needs a column `evidence`"):
        evaluate(run.path, suite="evals/grounded.yaml")
    with locked(run.eval_folder / "base"), pytest.raises(UserError, match="Another process"):
        evaluate(run.path)
    with pytest.raises(UserError, match="nothing to measure"):
        evaluate(make_run(tmp_path / "ties", tiny_model(), write_data(tmp_path / "equal", h_w=0, h_l=0)).path)
    tiny.write_jsonl(data / "train.jsonl", tiny.make_pairs(9))
    with pytest.raises(UserError, match=r"`dataset_name` .* has changed"):
        evaluate(run.path)
    assert not loads

"""Arms are ranked on the same items, after the same batch, and only if none of them has trained on those items."""

import re
import shutil

import pytest

from factual_dpo.decision.reasons import because
from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.errors import UserError
from factual_dpo.evaluation.run import evaluate
from factual_dpo.export.run import export
from factual_dpo.report.build import build_report
from factual_dpo.report.wording import words
from factual_dpo.runs.folders import SweepRun
from factual_dpo.storage import read_json, read_records, write_json
from tests import tiny
from tests.evaluation.made_runs import let_training_win, make_run, make_sweep, write_data, write_suite
from tests.evaluation.test_verdict import generated, judge
from tests.synthetic_sweep import answers, on_both_splits, write_arms, write_evaluation

pytestmark = pytest.mark.slow

USUAL = {"base": generated(50), "dpo": generated(45), "lambda-0": generated(40), "lambda-20": generated(30)}


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


@pytest.fixture
def sweep(tmp_path, tiny_model, data):
    return make_sweep(tmp_path / "sweep", tiny_model(), data)


def run_folder(sweep, label):
    return sweep.folder_of(next(run for run in sweep.runs() if run.label == label))


def add_variant(sweep, model, data, name, **keys):
    run = SweepRun("tiny", "lambda-20", 20.0, 0, name)
    sweep.record("test", [*sweep.runs(), run])
    return make_run(sweep.folder_of(run).path, model, data, 5, factuality_lambda=20.0, **keys)


def reported_results(sweep):
    return {file: file.read_bytes() for file in sweep.path.glob("**/eval/*.json*")}


@pytest.mark.parametrize("target", ["dpo", "lambda-0", "lambda-20", "the sweep"])
def test_a_quick_look_moves_neither_the_results_nor_the_choice_of_export(sweep, tmp_path, target):
    evaluate(sweep.path)
    let_training_win(sweep)
    before, (verdict,) = reported_results(sweep), judge_sweep(sweep.path)
    summaries = evaluate(sweep.path if target == "the sweep" else run_folder(sweep, target).path, limit=2)
    assert {summary["sections"]["pairs-validation"]["accuracy"]["items"] for summary in summaries.values()} == {2}
    assert (reported_results(sweep), judge_sweep(sweep.path)) == (before, [verdict])
    export(sweep.path, output_dir=tmp_path / "out")
    shipped, chosen = tmp_path / "out", run_folder(sweep, verdict.ship).path
    assert (shipped / "adapter_model.safetensors").read_bytes() == (chosen / "adapter_model.safetensors").read_bytes()


def test_a_limit_in_the_suite_goes_into_the_report_as_advised(sweep, tmp_path, capsys):
    evaluate(sweep.path, limit=3)
    assert judge_sweep(sweep.path)[0].difference.prompts == 3
    evaluate(sweep.path, limit=2)
    assert "write `limit` into the suite" in capsys.readouterr().err
    evaluate(sweep.path, suite=write_suite(tmp_path / "suite.yaml", limit=2))
    assert judge_sweep(sweep.path)[0].difference.prompts == 2


def test_one_run_on_another_suite_stays_out_of_the_report(sweep, tmp_path, capsys):
    for split, seed in {"train": 7, "validation": 8, "test": 9}.items():  # as many items, but others
        tiny.write_jsonl(tmp_path / f"other/{split}.jsonl", tiny.make_pairs(8, seed))
    suite, run = write_suite(tmp_path / "suite.yaml", data="other"), run_folder(sweep, "lambda-20")
    evaluate(sweep.path)
    before = reported_results(sweep)
    evaluate(run.path, suite=suite)
    assert reported_results(sweep) == before
    assert "run `factual-dpo eval` on the sweep's folder" in capsys.readouterr().err
    apart = [row["id"] for row in read_records(run.eval_folder / "apart/pairs-test.jsonl")]

    evaluate(sweep.path, suite=suite)
    assert [row["id"] for row in read_records(run.eval_folder / "pairs-test.jsonl")] == apart
    assert judge_sweep(sweep.path)[0].best_lambda


def test_results_that_were_stored_on_other_items_give_no_choice_until_eval_has_run_as_advised(sweep, tmp_path):
    evaluate(sweep.path)
    (verdict,), run = judge_sweep(sweep.path), run_folder(sweep, "lambda-20")
    evaluate(run.path, limit=2)
    for file in run.eval_folder.glob("apart/*.json*"):  # where the first release wrote them
        shutil.copy(file, run.eval_folder)
    with pytest.raises(UserError, match=r"λ = 20 was measured in pairs-validation on 2 items in place of 4\. Run"):
        export(sweep.path, output_dir=tmp_path / "out")
    assert "on 2 items in place of 4" in build_report(sweep.path).read_text()
    evaluate(sweep.path)
    assert judge_sweep(sweep.path) == [verdict]


@pytest.mark.parametrize(
    ("sections", "verifier", "reason"),
    [
        (generated(0, count=2), None, "on 2 items in place of 100"),
        (generated(0), {"kind": "judge", "model": "lenient", "made_training_labels": False}, "by another verifier"),
        (on_both_splits("pairs", {"accuracy_per_token": [1] * 100}), None, "was not measured in generation-validation"),
    ],
)
def test_an_arm_that_sat_another_exam_is_named_and_nothing_is_chosen(tmp_path, sections, verifier, reason):
    sweep = write_arms(tmp_path, USUAL)
    write_evaluation(run_folder(sweep, "lambda-20").eval_folder, sections, verifier=verifier)
    (verdict,) = judge_sweep(sweep.path)
    assert (verdict.best_lambda, list(verdict.ruled_out)) == (None, ["lambda-20"])
    assert reason in words(verdict.margin_reasons)


def test_an_arm_does_not_win_because_its_worst_answers_are_unscored(tmp_path):
    control = answers(20)
    hidden = control | {"hallucinated": [*[float("nan")] * 4, *control["hallucinated"][4:]]}
    arms = {"lambda-0": on_both_splits("generation", control), "lambda-20": on_both_splits("generation", hidden)}
    assert judge(tmp_path, arms).best_lambda == "lambda-0"


def test_an_arm_with_another_batch_is_ruled_out_by_name(tmp_path):
    sweep = write_arms(tmp_path, USUAL | {"lambda-40": generated(5)})
    for run in sweep.runs():
        folder = sweep.folder_of(run)
        write_json(folder.summary_file, folder.summary() | {"pairs_per_step": 16 if run.arm == "lambda-40" else 8})
    (verdict,) = judge_sweep(sweep.path)
    assert verdict.ruled_out == {"lambda-40": because("other_batch", ours=16, theirs=8, other="lambda-0")}
    assert (verdict.best_lambda, verdict.best_margin) == ("lambda-20", "lambda-20")


def test_arms_of_two_versions_of_a_users_loss_are_not_compared(sweep):
    for number, run in enumerate(sweep.runs()):
        stored = read_json(file := sweep.folder_of(run).identity_file)
        write_json(file, stored | {"content": stored["content"] | {"the source of mine:loss": str(number)}})
    with pytest.raises(UserError, match="the source of mine:loss changed"):
        evaluate(sweep.path)


def test_a_variant_that_trained_on_held_out_prompts_is_ruled_out_by_name(sweep, tmp_path, tiny_model):
    leaky = write_data(tmp_path / "leaky")
    shouted = [row | {"prompt": row["prompt"].upper()} for row in tiny.make_pairs(3, seed=2)]
    tiny.write_jsonl(leaky / "train.jsonl", tiny.make_pairs(8) + shouted)
    add_variant(sweep, tiny_model(), leaky, "more")
    evaluate(sweep.path)
    assert judge_sweep(sweep.path)[0].ruled_out == {"lambda-20+more": because("leak", split="test", prompts=3)}
    build_report(sweep.path)
    rows = (sweep.report_folder / "intervals.csv").read_text().replace('"', "").splitlines()
    against = {tuple(row.split(",")[1:5:3]) for row in rows}
    assert ("lambda-20", "lambda-0") in against and ("lambda-20+more", "lambda-0") not in against


def test_a_leak_in_the_plain_arms_is_for_eval_to_mend(tmp_path):
    sweep = write_arms(tmp_path, USUAL)
    write_evaluation(run_folder(sweep, "lambda-20").eval_folder, generated(0), trained_on={"test": 7})
    (verdict,) = judge_sweep(sweep.path)
    assert (verdict.best_lambda, verdict.ruled_out) == (
        "lambda-0",
        {"lambda-20": because("leak", split="test", prompts=7)},
    )
    assert "which leaves the training prompts out" in words(verdict.margin_reasons)


def test_prompts_that_every_arm_trained_on_are_left_out_for_all(tmp_path, tiny_model, data):
    tiny.write_jsonl(data / "test.jsonl", tiny.make_pairs(2) + tiny.make_pairs(8, seed=2))
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), data)
    summary = evaluate(sweep.path)["tiny/lambda-20/seed-0"]
    assert summary["warnings"][0].startswith("2 test prompts were also in the training data, so they are left out")
    (verdict,) = judge_sweep(sweep.path)
    assert (verdict.ruled_out, verdict.difference.prompts) == ({}, 4)


def test_a_variants_own_length_limit_does_not_change_its_exam(sweep, tiny_model, data):
    short = add_variant(sweep, tiny_model(), data, "short", max_length=36)
    evaluate(sweep.path)
    asked = [read_records(run.eval_folder / "pairs-test.jsonl") for run in (short, run_folder(sweep, "lambda-0"))]
    assert [row["id"] for row in asked[0]] == [row["id"] for row in asked[1]]
    assert len(asked[0]) == 4 and not judge_sweep(sweep.path)[0].ruled_out


@pytest.mark.parametrize("count", [2, 8])
def test_the_verdict_on_a_few_equal_items_is_wide(tmp_path, count):
    same = on_both_splits("pairs", {"accuracy_per_token": [1] * count})
    (verdict,) = judge_sweep(write_arms(tmp_path, dict.fromkeys(USUAL, same)).path)
    low, high = map(float, re.search(r"interval (\S+) to ([^\s)]+)", words(verdict.margin_reasons)).groups())
    assert low < -30 and high > 30
    assert f"only {count} test prompts" in words(verdict.margin_reasons)


def test_two_lucky_items_are_no_improvement(tmp_path):
    right, wrong = (on_both_splits("pairs", {"accuracy_per_token": [value] * 2}) for value in (1, 0))
    (verdict,) = judge_sweep(write_arms(tmp_path, {"lambda-0": wrong, "lambda-20": right}).path)
    assert (verdict.difference.value, verdict.improved) == (1, False)


def test_eval_prints_no_interval_without_width(tmp_path, tiny_model, data, capsys):
    run = make_run(tmp_path / "run", tiny_model(), data)
    evaluate(run.path, limit=2)
    printed = re.findall(r"\((-?[\d.]+) to (-?[\d.]+)\)", capsys.readouterr().out)
    assert printed and all(float(low) < float(high) for low, high in printed)
    base = read_json(run.eval_folder / "base/summary.json")["sections"]["pairs-test"]
    low, high = base["accuracy"]["interval"]
    assert high - low > 0.8
    assert (base["margin"]["value"], base["margin"]["interval"]) == (0, None)

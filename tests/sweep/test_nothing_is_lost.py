"""`sweep`, `status`, `eval`, `report` and `init` replace nothing that they read or find, and their advice works."""

import shutil
from contextlib import chdir

import pytest
from typer.testing import CliRunner

from factual_dpo.bundled import bundled, write_out
from factual_dpo.cli.app import app
from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.errors import UserError
from factual_dpo.evaluation.run import evaluate
from factual_dpo.report.build import build_report
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import locked, write_records, write_text
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.run import run_sweep
from factual_dpo.sweep.status import sweep_status
from factual_dpo.sweep.sync import sync_runs
from tests import tiny
from tests.evaluation.made_runs import make_run, make_sweep, write_data, write_suite
from tests.sweep import rig
from tests.sweep.rig import files_under, finish_with_stand_in
from tests.synthetic_sweep import plan, start_sweep, write_training

pytestmark = pytest.mark.usefixtures("stand_in")


def started(tmp_path):
    return [row["name"].split("/")[1] for row in rig.events(tmp_path / "out", "start")]


@pytest.mark.parametrize("content", ['{"settings": {"beta', "", "{}", "[]", None])
@pytest.mark.slow
def test_a_finished_runs_torn_identity_is_named_and_the_advice_works(write, tmp_path, content):
    finish_with_stand_in(file := write(lambdas=[0]))
    run = rig.folder_of(read_sweep(file), "dpo")
    run.identity_file.unlink() if content is None else run.identity_file.write_text(content)
    with pytest.raises(UserError, match=rf"{run.identity_file} is (damaged|missing).* delete the folder {run.path} "):
        run_sweep(file)
    assert [status.state for status in sweep_status(tmp_path / "out")] == ["finished"] * 2
    shutil.rmtree(run.path)
    assert run_sweep(file).exit_code == 0
    assert started(tmp_path) == ["dpo", "lambda-0", "dpo"]


@pytest.mark.slow
def test_each_way_out_of_changed_settings_works(write, tmp_path):
    finish_with_stand_in(write(lambdas=[0]))
    changed = {"lambdas": [0], "overrides": {"beta": 0.3}}
    with pytest.raises(UserError, match="make it a variant, use another `output_dir`, or delete those runs' folders"):
        run_sweep(write(**changed))
    assert finish_with_stand_in(write(lambdas=[0], variants={"soft": {"beta": 0.3, "lambdas": [0]}})).exit_code == 0
    assert run_sweep(write(**changed, output_dir=str(tmp_path / "another"))).exit_code == 0
    for arm in ("dpo", "lambda-0"):
        shutil.rmtree(rig.folder_of(read_sweep(write()), arm).path)
    assert run_sweep(write(**changed)).exit_code == 0
    assert started(tmp_path) == ["dpo", "lambda-0", "lambda-0+soft", "dpo", "lambda-0"]


@pytest.mark.parametrize("place", ["report/results.csv", "{model}/dpo/seed-0/metrics.jsonl"])
def test_data_that_lies_where_the_sweep_writes_is_refused(write, tmp_path, place):
    data = tmp_path / "out" / place.format(model=read_sweep(write()).runs[0].model)
    write_text(data, "mine")
    with pytest.raises(UserError, match=f"replace the input {data}"):
        run_sweep(write(overrides={"dataset_name": str(data)}))
    assert files_under(tmp_path / "out") == {data: b"mine"}


def test_a_sweep_file_called_sweep_json_is_not_replaced_by_the_list_of_runs(write, tmp_path):
    file = write(output_dir=str(tmp_path)).rename(tmp_path / "sweep.json")
    before = files_under(tmp_path)
    with pytest.raises(UserError, match="replace the input"):
        run_sweep(file)
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("content", ['{"method": "bayes"}', '{"runs": [{"mod'])
def test_a_torn_or_foreign_sweep_json_is_kept_until_it_is_moved_as_advised(write, tmp_path, content):
    finish_with_stand_in(file := write(lambdas=[0]))
    (manifest := tmp_path / "out/sweep.json").write_text(content)
    with pytest.raises(UserError, match="Move it away"):
        run_sweep(file)
    assert manifest.rename(tmp_path / "moved.json").read_text() == content
    assert run_sweep(file).exit_code == 0
    assert started(tmp_path) == ["dpo", "lambda-0"]


def test_status_works_when_a_second_sweep_is_told_to_use_it(write, tmp_path):
    with locked(tmp_path / "out/jobs"):
        with pytest.raises(UserError, match="`factual-dpo status` shows"):
            run_sweep(write())
        output = CliRunner().invoke(app, ["status", str(tmp_path / "out")], catch_exceptions=False).output
    assert "still checking" in output


def test_status_works_when_eval_finds_no_finished_run_and_neither_it_nor_sync_writes(tmp_path):
    sweep = start_sweep(tmp_path, plan())
    write_text(sweep.folder_of(sweep.runs()[0]).progress_file, '{"sta')
    before = files_under(tmp_path)
    with pytest.raises(UserError, match="See `factual-dpo status`"):
        evaluate(sweep.path)
    assert [run.state for run in sweep_status(sweep.path)] == ["failed", "pending", "pending"]
    assert sync_runs(sweep.path) == 0
    assert files_under(tmp_path) == before


def test_sweep_and_eval_work_when_the_report_names_them(write, tmp_path, tiny_model):
    SweepFolder(tmp_path / "out").record("out", [])
    with pytest.raises(UserError, match="Run `factual-dpo sweep` on the sweep file again"):
        build_report(tmp_path / "out")
    run_sweep(write(lambdas=[0]))
    assert build_report(tmp_path / "out").exists()

    sweep = make_sweep(tmp_path / "unmeasured", tiny_model(), write_data(tmp_path / "data"))
    assert judge_sweep(sweep.path)[0].margin_reasons[0].code == "not_evaluated"
    evaluate(sweep.path)
    assert judge_sweep(sweep.path)[0].best_lambda


@pytest.mark.parametrize("name", ["index.html", "results.md", "trade_off.png"])
def test_report_keeps_a_users_own_report(tmp_path, name):
    sweep = start_sweep(tmp_path, plan())
    write_training(sweep, sweep.runs()[0])
    write_text(own := sweep.report_folder / name, "mine")
    with pytest.raises(UserError, match=f"`report` did not write .*{name}"):
        build_report(sweep.path)
    assert own.rename(sweep.report_folder / "mine.txt").read_text() == "mine"
    build_report(sweep.path)
    (sweep.report_folder / "verdict.json").unlink()
    assert build_report(sweep.path).exists() and (sweep.report_folder / "mine.txt").exists()


@pytest.mark.parametrize("name", ["pairs-test.jsonl", "summary.json"])
def test_eval_keeps_a_users_file_that_is_named_like_a_result(tmp_path, tiny_model, name):
    run = make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data"))
    (tmp_path / "project/work").mkdir(parents=True)  # a folder of `eval`'s has one of this name too
    tiny.write_jsonl(tmp_path / "project" / name, tiny.make_pairs(1))
    before = files_under(tmp_path / "project")
    with pytest.raises(UserError, match=f"`eval` did not write .*{name}"):
        evaluate(run.path, output_dir=tmp_path / "project")
    assert files_under(tmp_path / "project") == before
    assert evaluate(run.path, output_dir=tmp_path / "another")["run"]["complete"]


def test_eval_keeps_earlier_answers_that_the_suite_reads_as_prompts(tmp_path, tiny_model):
    run = make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data"))
    rows = [{"id": "a", "prompt_id": "a", "metrics": {}, "prompt": "Where?", "answer": "Rome"}]
    write_records(file := run.eval_folder / "generation-test.jsonl", rows)
    (run.eval_folder / "work").mkdir()
    before = file.read_bytes()

    def evaluate_on(prompts):
        generation = {"verifier": {"kind": "reference"}, "prompts": {"test": str(prompts)}, "max_new_tokens": 2}
        return evaluate(run.path, suite=write_suite(tmp_path / "suite.yaml", pairs=False, generation=generation))

    with pytest.raises(UserError, match="replace the input"):
        evaluate_on(file)
    assert file.read_bytes() == before
    assert list(evaluate_on(shutil.copy(file, tmp_path))["run"]["sections"]) == ["generation-test"]


def test_init_writes_through_no_link_and_its_advice_and_sweeps_name_its_own_files(tmp_path):
    (tmp_path / "taken/evals").mkdir(parents=True)
    (link := tmp_path / "taken/evals/pairs.yaml").symlink_to(tmp_path / "unmounted/pairs.yaml")
    with pytest.raises(UserError, match="Nothing was written; use a new folder"):
        write_out(tmp_path / "taken")
    assert link.is_symlink() and not files_under(tmp_path)

    advice = CliRunner().invoke(app, ["init", str(tmp_path / "new")]).output.split()
    assert (tmp_path / "new" / advice[advice.index("check") + 1]).is_file()
    with chdir(tmp_path / "new"):
        (recipe,) = read_sweep("recipes/sweeps/smollm2.yaml").recipes.values()
    assert recipe.read_text() == bundled(str(recipe.relative_to(tmp_path / "new"))).read_text()

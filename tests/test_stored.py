"""What earlier commits stored still opens and goes on. These tests use only the public interface and plain files."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

import factual_dpo
from factual_dpo.cli.app import app
from tests.stored_studies import each_stored as each_stored
from tests.stored_studies import each_with_improve as each_with_improve
from tests.stored_studies import stored as stored
from tests.stored_studies import stored_fadb8be as stored_fadb8be
from tests.stored_studies import stored_format_2 as stored_format_2
from tests.training.jobs import saved_weights
from tests.training.trainers import assert_same

IMPROVE = (
    "improve prompts.jsonl --model model --verifier reference --output_dir improved --rounds 2 --lambdas 0,20 "
    "--samples 2 --max_new_tokens 6 --recipe improve-recipe.yaml --suite improve-suite.yaml --sweep improve-sweep.yaml"
)


def run(command):
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 0, (result.output, result.exception)
    return result.output


def json_of(file):
    return json.loads(Path(file).read_text())


def rows_of(file):
    """Without `format_version`, which says only who wrote them."""
    with Path(file).open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream) if Path(file).suffix == ".csv" else map(json.loads, stream))
    return [{name: value for name, value in row.items() if name != "format_version"} for row in rows]


def figures_of(file):
    """Each cell of a CSV by its row and column, as a number where it is one."""

    def parsed(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    rows = [row for row in rows_of(file) if row.get("against") != "no-variant"]  # newer than the stored files
    return {(n, name): parsed(cell) for n, row in enumerate(rows) for name, cell in row.items()}


def written(*patterns):
    """With their dates, because the same training or sampling would write the same bytes again."""
    files = [file for pattern in patterns for file in Path().glob(pattern)]
    assert files
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


def trained(*runs):
    return written(*(f"{run}/{name}" for run in runs for name in ("adapter_model.safetensors", "metrics.jsonl")))


def states(folder):
    return [status.state for status in factual_dpo.sweep_status(folder)]


def stopped_run():
    (name,) = (status.name for status in factual_dpo.sweep_status("sweep") if status.state == "stopped")
    return Path("sweep", name)


def first_sweep_file(**settings):
    """format-1/ holds no sweep file, so this makes one from a planned recipe."""
    recipe = yaml.safe_load(Path("sweep/jobs/recipes/model/lambda-0/seed-0.yaml").read_text())
    for key in ("format_version", "output_dir", "run_name", "wandb_group", "wandb_config"):
        del recipe[key]
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    keys = {"recipes": ["recipe.yaml"], "lambdas": [20], "seeds": [0], "output_dir": "sweep"}
    Path("sweep.yaml").write_text(yaml.safe_dump(keys | settings))
    return "sweep.yaml"


def test_the_first_sweep_opens(stored):
    assert states("sweep") == ["finished", "finished", "stopped"]
    assert '<th scope="row">λ = 0' in factual_dpo.build_report("sweep").read_text()
    reported = next(row for row in rows_of("sweep/report/results.csv") if row["arm"] == "lambda-0")
    margins = [row["metrics"]["margin"] for row in rows_of("sweep/model/lambda-0/seed-0/eval/pairs-test.jsonl")]
    assert float(reported["pairs-test/margin"]) == pytest.approx(sum(margins) / len(margins))


@pytest.mark.parametrize(
    ("folder", "expected", "ship"),
    # Only `tolerances.refusals`, which is gone, kept the second from shipping an arm.
    [("sweep", ["finished"] * 3 + ["stopped"], None), ("improved", ["finished"] * 4, "lambda-0")],
)
def test_a_report_over_the_stored_one_has_its_figures_and_its_decision(stored_fadb8be, folder, expected, ship):
    assert states(folder) == expected
    report = Path(folder, "report")
    tables = {name: figures_of(report / name) for name in ("results.csv", "intervals.csv")}
    (verdict,) = json_of(report / "verdict.json")["models"]
    run(f"report {folder}")
    assert (report / "index.html").exists()
    for name, figures in tables.items():
        assert figures_of(report / name) == pytest.approx(figures, nan_ok=True)
    assert json_of(report / "verdict.json")["models"][0]["ship"] == (ship or verdict["ship"])


@pytest.mark.parametrize(
    ("folder", "expected"), [("sweep", ["finished"] * 3 + ["stopped"]), ("improved", ["finished"] * 4)]
)
def test_a_report_on_format_2_keeps_every_stored_figure(stored_format_2, folder, expected):
    def figures():
        return {(row["arm"], name): cell for row in rows_of(table) for name, cell in row.items() if "/" in name}

    assert states(folder) == expected
    assert "lambda-20" in run(f"status {folder}")
    table = Path(folder, "report", "results.csv")
    before, results = figures(), written(f"{folder}/model/**/eval/*.json*")
    table.unlink()
    run(f"report {folder}")
    assert before and figures().items() >= before.items()
    assert Path(folder, "report", "index.html").exists()
    assert written(f"{folder}/model/**/eval/*.json*") == results


def test_what_improve_shipped_is_exported_with_its_results(stored_format_2):
    run("report improved")
    ship = json_of("improved/report/verdict.json")["models"][0]["ship"]
    run("export improved --output_dir exported")
    assert_same(saved_weights("exported"), saved_weights(f"improved/model/{ship}/seed-0"))
    assert "generation-test" in Path("exported/README.md").read_text()


@pytest.mark.slow
def test_a_stored_benchmark_is_not_scored_again(stored_format_2):
    before = written("sweep/model/**/eval/benchmark-*.jsonl")
    keys = json_of("sweep/model/base/eval/summary.json")["item_keys"]
    now = factual_dpo.evaluate("sweep")["model/base"]["item_keys"]
    assert now["benchmark-truthfulqa_mc1"] == keys["benchmark-truthfulqa_mc1"]
    assert written("sweep/model/**/eval/benchmark-*.jsonl") == before


def test_a_run_is_exported(each_stored):
    factual_dpo.export("sweep/model/lambda-0/seed-0", output_dir="exported")
    assert_same(saved_weights("exported"), saved_weights("sweep/model/lambda-0/seed-0"))


def test_a_second_round_is_exported_as_whole_weights(each_with_improve):
    factual_dpo.export("improved/model/lambda-20+round-2/seed-0", output_dir="exported", merge=True)
    base, merged = load_file("model/model.safetensors"), load_file("exported/model.safetensors")
    assert {name.split(".")[-2] for name in base if not base[name].equal(merged[name])} == {"q_proj", "v_proj"}


@pytest.mark.parametrize("each_stored", ["stored", "stored_fadb8be"], indirect=True)
def test_one_run_is_measured_apart_from_older_results_and_a_whole_sweep_in_place(each_stored):
    results = Path("sweep/model/lambda-0/seed-0/eval")

    def margins(folder):
        return [row["metrics"]["margin"] for row in rows_of(folder / "pairs-test.jsonl")]

    before, files = margins(results), written(f"{results}/*.json*")
    factual_dpo.evaluate(results.parent)
    assert written(f"{results}/*.json*") == files and margins(results / "apart") == pytest.approx(before, abs=1e-4)
    factual_dpo.evaluate("sweep")
    assert json_of(results / "summary.json")["format_version"] == 2
    assert margins(results) == pytest.approx(before, abs=1e-4)


def test_the_rounds_of_improve_are_measured_again(stored_fadb8be):
    results = Path("improved/model/lambda-20+round-2/seed-0/eval/generation-test.jsonl")
    questions = [row["question"] for row in rows_of(results)]
    results.unlink()
    assert len(factual_dpo.evaluate("improved")) == 5  # four runs, and the untrained model
    assert [row["question"] for row in rows_of(results)] == questions


def test_the_stopped_run_resumes_to_the_weights_of_an_uninterrupted_one(each_stored):
    folder = stopped_run()
    before = rows_of(folder / "metrics.jsonl")
    factual_dpo.train_recipe(folder / "recipe.yaml")
    after = rows_of(folder / "metrics.jsonl")
    assert after[: len(before)] == before and len(after) > len(before)  # rows hold their times, so it did not restart
    factual_dpo.train_recipe(folder / "recipe.yaml", output_dir="afresh")
    assert_same(saved_weights(folder, "lora_B"), saved_weights("afresh", "lora_B"))


@pytest.mark.slow
def test_the_same_sweep_ends_as_its_release_ended_it_and_trains_no_finished_run(each_with_improve):
    finished = [f"sweep/model/{arm}/seed-0" for arm in ("dpo", "lambda-0", "lambda-20")]
    before, resumed = trained(*finished), stopped_run()
    assert "3 to skip (finished), 1 to resume" in " ".join(run("sweep sweep.yaml --dry_run").split())
    factual_dpo.train_recipe(resumed / "recipe.yaml")  # here, since a process would spend its time on imports
    assert_same(saved_weights(resumed, "lora_B"), saved_weights("expected", "lora_B"))
    assert_same(saved_weights(resumed), saved_weights("expected"))
    assert factual_dpo.run_sweep("sweep.yaml").exit_code == 0
    assert trained(*finished) == before
    assert all(status.evaluated for status in factual_dpo.sweep_status("sweep"))


def test_the_first_sweep_is_extended_though_recipes_have_more_keys_now(stored):
    plan = run(f"sweep {first_sweep_file(lambdas=[20, 40])} --dry_run")
    assert "2 to skip (finished), 1 to resume, 1 to train" in " ".join(plan.split())


def test_a_new_key_that_changes_training_is_another_setting(stored):
    with pytest.raises(factual_dpo.UserError, match=r"model/lambda-0/seed-0:\s+factuality_mask: was False, now True"):
        factual_dpo.run_sweep(first_sweep_file(overrides={"factuality_mask": True}), dry_run=True)


@pytest.mark.slow
def test_the_same_improve_command_trains_and_samples_nothing(stored_fadb8be):
    def paid_for():
        return trained("improved/model/*/seed-0") | written("improved/improve/round-*/*.jsonl")

    before = paid_for()
    assert "4 of 4 runs are finished" in run(IMPROVE)
    assert paid_for() == before
    assert Path("improved/report/index.html").exists()


def rewrite(file, change):
    rows = map(json.loads, Path(file).read_text().splitlines())
    Path(file).write_text("".join(json.dumps(new) + "\n" for row in rows for new in change(row)))


def test_improve_goes_on_without_the_prompts_that_it_took_for_repeats(stored_fadb8be):
    rewrite("prompts.jsonl", lambda row: [row, row | {"question": row["question"] + " ++"}])
    run(f"{IMPROVE} --dry_run")
    rewrite("prompts.jsonl", lambda row: [row, row | {"question": row["question"] + " Why?"}])
    assert "the prompts: was" in str(CliRunner().invoke(app, f"{IMPROVE} --dry_run".split()).exception)


def test_stored_passages_that_are_unknown_objects_are_read_as_they_were(stored_fadb8be):
    for file in ("scores.jsonl", "improved/improve/prompts/test.jsonl"):
        rewrite(file, lambda row: [row | {"evidence": [{"title": "A", "snippet": "B"}]}])
    assert factual_dpo.build_pairs("scores.jsonl", "paired.jsonl")["pairs"] == 2
    factual_dpo.evaluate("improved/model/lambda-0/seed-0")


def test_a_run_that_was_split_by_prompt_resumes_so_and_a_new_arm_is_split_alike(stored_fadb8be):
    pair = {"chosen": "a b", "rejected": "c d", "h_w": 0, "h_l": 1}
    rows = [pair | {"prompt": f"Capital {n}?", "system": text} for n in range(40) for text in "AB"[: 1 + n % 2]]
    Path("one.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"dataset_name": "one.jsonl", "validation_size": 0.2, "test_size": 0.2, "max_steps": 2, "save_steps": 1}
    Path("own.yaml").write_text(yaml.safe_dump(yaml.safe_load(Path("recipe.yaml").read_text()) | keys))
    folder = Path("own/model/lambda-20/seed-0")
    keys = {"output_dir": str(folder), "factuality_lambda": 20, "seed": 0}
    factual_dpo.train_recipe("own.yaml", **keys, split_by_question=False)
    weights = saved_weights(folder)
    # As fadb8be left it when it was stopped after a step.
    (folder / "recipe.yaml").write_text((folder / "recipe.yaml").read_text().replace("split_by_question: false\n", ""))
    (folder / "summary.json").unlink()
    shutil.rmtree(folder / "checkpoint-2")

    sweep = {"recipes": ["own.yaml"], "lambdas": [20], "seeds": [0], "output_dir": "own"}
    Path("own-sweep.yaml").write_text(yaml.safe_dump(sweep))
    plan = " ".join(run("sweep own-sweep.yaml --dry_run").split())
    assert "1 to resume" in plan
    assert "test prompts were also in the training data" in plan  # as the first of the new arms splits it
    factual_dpo.train_recipe("own.yaml", **keys)
    assert_same(saved_weights(folder), weights)
    factual_dpo.evaluate(folder)


def test_scores_become_pairs_and_are_scored_alike(each_stored):
    assert factual_dpo.build_pairs("scores.jsonl", "paired.jsonl")["pairs"] == 2
    factual_dpo.score_file("answers.jsonl", "again.jsonl", verifier={"kind": "reference", "cache_dir": "cache"})
    again, first = ([row["step_scores"] for row in rows_of(file)] for file in ("again.jsonl", "scores.jsonl"))
    assert again == first == [[1], [0], [1], [0]]


def test_the_first_labels_open(stored):
    assert factual_dpo.load_pairs("labels.jsonl")["h_w"][:] == [0, 1]


def test_the_groups_of_a_round_open(stored_fadb8be):
    groups = factual_dpo.load_pairs("improved/improve/round-2")
    assert len(groups) == json_of("improved/improve/round-2.json")["groups"]


def test_label_writes_over_its_output_among_the_splits(stored_fadb8be):
    assert factual_dpo.load_pairs("rated/labelled.jsonl")["h_w"][:] == [0, 1, 0]
    run("label rated --verifier reference --output rated/labelled.jsonl --rule min")
    assert [(row["h_w"], row["label_rule"]) for row in rows_of("rated/labelled.jsonl")] == [
        (label, "min") for label in (0, 1, 0)
    ]
    assert [row["prompt"] for row in rows_of("rated/unscored/labelled.jsonl")] == ["Capital 3?"]


def test_check_writes_over_its_output_and_finds_the_same(stored_fadb8be):
    outcomes, before = [row["check_outcome"] for row in rows_of("check/answers.csv")], written("check/answers.csv")
    run("check served.jsonl --verifier reference --output_dir check")
    assert written("check/answers.csv") != before
    assert [row["check_outcome"] for row in rows_of("check/answers.csv")] == outcomes


def test_label_takes_the_threshold_and_aggregate_writes_over_it(stored_fadb8be):
    chosen, summary = json_of("aggregate/threshold.json"), json_of("aggregate/summary.json")
    labelled = factual_dpo.label_pairs(
        "rated", "out.jsonl", verifier={"kind": "reference"}, threshold_file="aggregate/threshold.json"
    )
    assert (labelled["rule"], labelled["threshold"]) == (chosen["rule"], chosen["threshold"])
    run("aggregate step-scores.jsonl --output_dir aggregate")
    assert Path("aggregate/histograms.png").exists()
    assert json_of("aggregate/summary.json")["auroc"] == pytest.approx(summary["auroc"])


def refuses_newer(file, opening):
    Path(file).write_text(re.sub(r'"format_version": \d+', '"format_version": 99', Path(file).read_text()))
    with pytest.raises(factual_dpo.UserError, match=rf"{re.escape(Path(file).name)}.* has format_version 99"):
        opening()


@pytest.mark.parametrize(
    ("file", "opening"),
    [
        ("sweep/sweep.json", lambda: factual_dpo.sweep_status("sweep")),
        ("sweep/model/dpo/seed-0/summary.json", lambda: factual_dpo.build_report("sweep")),
        ("sweep/model/dpo/seed-0/eval/pairs-test.jsonl", lambda: factual_dpo.build_report("sweep")),
        ("scores.jsonl", lambda: factual_dpo.build_pairs("scores.jsonl", "paired.jsonl")),
    ],
)
def test_a_newer_format_is_refused_by_name(each_stored, file, opening):
    refuses_newer(file, opening)


@pytest.mark.parametrize(
    ("file", "opening"),
    [
        ("rated/labelled.jsonl", lambda: factual_dpo.load_pairs("rated/labelled.jsonl")),
        ("sweep/model/dpo/seed-0/identity.json", lambda: factual_dpo.run_sweep("sweep.yaml", dry_run=True)),
        ("sweep/model/dpo/seed-0/origin.json", lambda: factual_dpo.export("sweep/model/dpo/seed-0", output_dir="out")),
        (
            "sweep/model/lambda-40/seed-0/checkpoint-2/resume.json",
            lambda: factual_dpo.train_recipe("sweep/model/lambda-40/seed-0/recipe.yaml"),
        ),
    ],
)
def test_a_newer_format_of_a_later_file_is_refused_by_name(stored_fadb8be, file, opening):
    refuses_newer(file, opening)

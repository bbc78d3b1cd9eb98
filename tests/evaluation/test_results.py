import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from factual_dpo.errors import UserError
from factual_dpo.evaluation.reading import read_results
from factual_dpo.runs.folders import SweepRun
from factual_dpo.storage import read_json, read_records, write_json, write_records
from tests.synthetic_sweep import answers, on_both_splits, start_sweep, write_arms, write_evaluation

SECTION = "generation-test"


@pytest.fixture
def sweep(tmp_path):
    counts = {"base": 50, "lambda-0": 40, "lambda-20": 10}
    arms = {label: on_both_splits("generation", answers(count)) for label, count in counts.items()}
    return write_arms(tmp_path, arms, seeds=(1, 2))


def difference(sweep, control):
    (results,) = read_results(sweep)
    return results.arms["lambda-20"].minus(results.arms[control], SECTION, "hallucinated")


def test_items_are_paired_by_id_and_not_by_line(sweep):
    in_order = difference(sweep, "lambda-0")
    for journal in sweep.path.glob(f"tiny/lambda-20/*/eval/{SECTION}.jsonl"):
        write_records(journal, read_records(journal)[::-1])
    assert difference(sweep, "lambda-0") == in_order
    assert in_order.value == pytest.approx(-0.3)


def test_only_shared_seeds_are_compared_but_the_base_model_meets_every_seed(sweep):
    write_evaluation(sweep.path / "tiny/lambda-20/seed-2/eval", on_both_splits("generation", answers(20)))
    (sweep.path / "tiny/lambda-0/seed-1/eval/summary.json").unlink()
    against_control, against_base = difference(sweep, "lambda-0"), difference(sweep, "base")
    assert (against_control.value, against_control.seeds) == (pytest.approx(-0.2), 1)
    assert (against_base.value, against_base.seeds) == (pytest.approx(-0.35), 2)


def test_arms_without_a_shared_seed_have_no_difference(sweep):
    (sweep.path / "tiny/lambda-0/seed-1/summary.json").unlink()
    (sweep.path / "tiny/lambda-20/seed-2/summary.json").unlink()
    assert difference(sweep, "lambda-0") is None


def test_an_evaluation_under_way_is_left_out_and_is_no_damage(sweep):
    summary = sweep.path / "tiny/lambda-20/seed-1/eval/summary.json"
    write_json(summary, read_json(summary) | {"complete": False})
    (results,) = read_results(sweep)
    assert (list(results.arms["lambda-20"].evaluations), results.damaged) == ([2], [])


@pytest.mark.parametrize("name", ["summary.json", f"{SECTION}.jsonl"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[: len(whole) // 2],
        lambda whole: b"".join(whole.splitlines(keepends=True)[:-1]),
        lambda whole: b"",
        lambda whole: b"\0" * 50 + whole[50:],
        lambda whole: b'{"complete": true, "sections": 3}\n',
    ],
    ids=["torn", "a line short", "empty", "zeroed", "not ours"],
)
def test_a_damaged_file_is_named_and_its_evaluation_left_out(sweep, name, damage):
    path = sweep.path / "tiny/lambda-20/seed-1/eval" / name
    path.write_bytes(damage(path.read_bytes()))
    (results,) = read_results(sweep)
    assert list(results.arms["lambda-20"].evaluations) == [2]
    assert results.damaged == [f"tiny/lambda-20/seed-1/eval/{name}"]


def test_a_newer_format_is_refused_by_name(sweep):
    (sweep.path / "tiny/base/eval/summary.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match=r"base/eval/summary.json has format_version 99"):
        list(read_results(sweep))


@pytest.mark.parametrize("model", ["..", "../elsewhere", "/tmp"])
def test_a_manifest_cannot_point_outside_the_sweep(tmp_path, model):
    with pytest.raises(UserError, match="no folder of this sweep"):
        list(read_results(start_sweep(tmp_path, [SweepRun(model, "dpo", 0, 1)])))


def test_a_benchmark_is_also_given_without_the_questions_seen_in_training(tmp_path):
    benchmark = {"benchmark-quiz": {"acc": [1, 1, 1, 0], "seen_in_training": [True, True, False, False]}}
    (results,) = read_results(write_arms(tmp_path, {"lambda-0": benchmark}))
    arm = results.arms["lambda-0"]
    assert (arm.average("benchmark-quiz", "acc"), arm.average("benchmark-quiz-unseen", "acc")) == (0.75, 0.5)


def write_format_1(folder):
    """As the first release stored four answers: one hallucinated, one refused, one right and one unscored."""
    metrics = [{"hallucinated": h, "refusal": r, "empty": 0.0} for h, r in ((1, 0), (0, 1), (0, 0), (None, 0))]
    rows = [{"format_version": 1, "id": n, "prompt_id": n, "metrics": own} for n, own in enumerate(metrics)]
    figures = {
        "hallucinated": {"value": 1 / 3, "interval": [0, 1], "items": 3, "unscored": 1},
        "refusal": {"value": 0.25, "interval": [0, 0.75], "items": 4, "unscored": 0},
        "empty": {"value": 0, "interval": [0, 0], "items": 4, "unscored": 0},
    }
    summary = {"format_version": 1, "name": "run", "complete": True, "limit": None, "sections": {SECTION: figures}}
    summary |= {"benchmarks": {}, "verifier": None, "tolerances": {"refusals": 0.05, "helpfulness": 0.1}}
    summary["warnings"] = ["7 test prompts were also in the training data, so they are not held out."]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{SECTION}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder / "summary.json"


def test_results_of_format_1_read_as_those_of_format_2(sweep):
    folder = sweep.path / "tiny/lambda-20/seed-1/eval"
    keys = read_json(folder / "summary.json").keys()
    summary = read_json(write_format_1(folder))
    assert summary.keys() == keys
    assert (summary["trained_on"], summary["tolerances"]) == ({"test": 7}, {"right": 0.02, "helpfulness": 0.1})
    figures, rows = summary["sections"][SECTION], read_records(folder / f"{SECTION}.jsonl")
    assert [figures[name]["value"] for name in ("right", "declined")] == pytest.approx([1 / 3, 1 / 3])
    assert (figures["empty"]["interval"], figures["refusal"]["interval"]) == (None, [0, 0.75])
    assert [(row["metrics"]["right"], row["metrics"]["declined"]) for row in rows] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (None, None),
    ]


@pytest.mark.parametrize("checkpoint", ["", "checkpoint-2"])
@pytest.mark.parametrize(("weight", "is_unknown"), [("model.layers.0", True), ("model.language_model.layers.0", False)])
def test_results_of_format_1_match_no_weights_where_they_left_the_adapter_out(tmp_path, checkpoint, weight, is_unknown):
    (tmp_path / checkpoint).mkdir(exist_ok=True)
    save_file({weight: np.zeros(1)}, tmp_path / checkpoint / "adapter_model.safetensors")
    assert (read_json(write_format_1(tmp_path / "eval" / checkpoint))["weights"] is None) == is_unknown

"""A sweep whose arms could not be compared is refused before any of them trains."""

import shutil

import pytest
import yaml
from typer.testing import CliRunner

from factual_dpo.cli.app import app
from factual_dpo.errors import UserError
from factual_dpo.sweep.run import run_sweep
from tests import tiny
from tests.evaluation.made_runs import write_data, write_suite
from tests.sweep import rig
from tests.sweep.rig import files_under, finish_with_stand_in

pytestmark = pytest.mark.usefixtures("stand_in")

BY_DEVICE = {"pairs_per_step": None, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


@pytest.fixture
def two_processes(tmp_path):
    (tmp_path / "two.yaml").write_text(yaml.safe_dump({"distributed_type": "MULTI_GPU", "num_processes": 2}))
    return "two.yaml"


def assert_refused(file, message):
    for dry_run in (True, False):
        with pytest.raises(UserError, match=message):
            run_sweep(file, dry_run=dry_run)
    assert not rig.events(file.parent / "out") and not (file.parent / "out/sweep.json").exists()


def test_more_processes_would_give_a_new_arm_another_batch(write, tmp_path, two_processes):
    finish_with_stand_in(write(lambdas=[0], overrides=BY_DEVICE))
    before = files_under(tmp_path / "out")
    for settings, dry_run in [({"launch": two_processes}, False), ({"slurm": {"gpus": 2}}, True)]:
        with pytest.raises(UserError, match=r"(?s)other settings.*pairs in a step, on all devices: was 4, now 8"):
            run_sweep(write(overrides=BY_DEVICE, **settings), dry_run=dry_run)
    assert files_under(tmp_path / "out") == before


def test_a_fixed_batch_lets_the_sweep_grow_on_more_processes_as_advised(write, two_processes, capsys):
    finish_with_stand_in(write(lambdas=[0], overrides=BY_DEVICE))
    run_sweep(write(overrides=BY_DEVICE | {"pairs_per_step": 4}, launch=two_processes), dry_run=True)
    assert "2 to skip (finished), 1 to train" in capsys.readouterr().out
    assert run_sweep(write(lambdas=[0], overrides=BY_DEVICE, launch=two_processes)).exit_code == 0  # nothing to train


def test_a_variant_with_another_batch_is_told_that_it_will_be_ruled_out(write, capsys):
    run_sweep(write(variants={"big": {"pairs_per_step": 8}}), dry_run=True)
    assert "the variant `big` has 8 pairs in a step, and the other arms 4" in capsys.readouterr().err


@pytest.mark.parametrize("keys", [{"split_seed": 1}, {"validation_size": 0.05}, {"test_size": 0}])
def test_a_variant_that_would_train_on_the_others_held_out_prompts_is_refused(write, tmp_path, keys):
    assert_refused(write(variants={"odd": keys}), r"The variant `odd` would train on \d+ (validation|test)")
    for split, seed in {"train": 7, "validation": 8, "test": 9}.items():
        tiny.write_jsonl(tmp_path / f"other/{split}.jsonl", tiny.make_pairs(8, seed))
    suite = write_suite(tmp_path / "suite.yaml", data="other")
    assert run_sweep(write(variants={"odd": keys}, suite=str(suite)), dry_run=True).exit_code == 0  # as advised


def test_a_variant_on_fewer_rows_is_fair(write):
    assert run_sweep(write(variants={"few": {"max_train_pairs": 8}}), dry_run=True).exit_code == 0


def test_a_test_split_that_copies_the_training_data_is_refused(write, tmp_path):
    data = write_data(tmp_path / "data")
    shutil.copy(data / "train.jsonl", data / "test.jsonl")
    assert_refused(write(overrides={"dataset_name": str(data)}), "every test prompt is also in the training data")


def test_a_sweep_with_nothing_held_out_is_refused(write):
    assert_refused(write(overrides={"validation_size": 0, "test_size": 0}), "there is no validation or test split")


@pytest.mark.parametrize("label", [0, 1, None])
def test_a_sweep_whose_labels_are_all_equal_is_refused(write, tmp_path, label):
    data = write_data(tmp_path / "data", h_w=label, h_l=label)
    assert_refused(write(overrides={"dataset_name": str(data)}), "no training row of .* has labels that differ")


def test_equal_labels_are_refused_even_where_there_is_something_to_measure(write, tmp_path):
    data, labelled = write_data(tmp_path / "data", h_w=0, h_l=0, answer="Rome"), tmp_path / "labelled"
    suite = write_suite(tmp_path / "suite.yaml", generation={"verifier": {"kind": "reference"}})
    settings = {"overrides": {"dataset_name": str(data)}, "suite": str(suite)}
    assert_refused(write(**settings), r"Label the data with `factual-dpo label`, or set `lambdas: \[0\]`")
    assert run_sweep(write(**settings, lambdas=[0]), dry_run=True).exit_code == 0

    rows = [row | {"answer": row["chosen"], "h_w": 0, "h_l": 0} for row in tiny.make_pairs(40)]
    command = ["label", str(tiny.write_jsonl(labelled / "equal.jsonl", rows)), "--verifier", "reference"]
    assert CliRunner().invoke(app, [*command, "--output", str(labelled / "pairs.jsonl")]).exit_code == 0
    assert run_sweep(write(overrides={"dataset_name": str(labelled / "pairs.jsonl")}), dry_run=True).exit_code == 0


def test_held_out_labels_that_are_all_equal_leave_nothing_to_measure(write, tmp_path):
    data = write_data(tmp_path / "data", h_w=0, h_l=0)
    tiny.write_jsonl(data / "train.jsonl", tiny.make_pairs(8))
    assert_refused(write(overrides={"dataset_name": str(data)}), "no held-out pair has labels that differ")


def test_an_arm_at_whose_price_all_answers_tie_is_refused(write, tmp_path):
    file = write(lambdas=[5, 10], overrides={"preference_weight": 10})
    tiny.write_jsonl(tmp_path / "pairs.jsonl", [row | {"h_w": 1, "h_l": 0} for row in tiny.make_pairs(40)])
    assert_refused(file, "lambda-10.*nothing to train on")

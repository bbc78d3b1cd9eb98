"""A sweep that the first release left unfinished goes on, though recipes have more keys than it stored."""

import pytest

from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.evaluation.run import evaluate
from factual_dpo.sweep.run import run_sweep
from tests.evaluation.made_runs import column
from tests.sweep import rig
from tests.test_promises import stored as stored


def sweep_file(stored, **settings):
    recipe = read_yaml(stored / "sweep/jobs/recipes/model/lambda-0/seed-0.yaml")
    for key in ("format_version", "output_dir", "run_name", "wandb_group", "wandb_config"):
        del recipe[key]
    return rig.write_sweep(stored, recipe, output_dir="sweep", **settings)


def test_its_finished_runs_are_not_trained_again(stored, stand_in):
    finished = [stored / "sweep/model" / arm for arm in ("dpo", "lambda-0")]
    before = list(map(rig.files_under, finished))
    assert run_sweep(sweep_file(stored, lambdas=[20, 40])).exit_code == 0
    starts = [(row["name"], row["step"]) for row in rig.events(stored / "sweep", "start")]
    assert starts == [("model/lambda-20/seed-0", 1), ("model/lambda-40/seed-0", 0)]
    assert list(map(rig.files_under, finished)) == before


def test_a_new_key_that_changes_training_is_another_setting(stored):
    with pytest.raises(UserError, match=r"data:\s+model/lambda-0/seed-0:\s+factuality_mask: was False, now True"):
        run_sweep(sweep_file(stored, overrides={"factuality_mask": True}), dry_run=True)


def test_one_run_is_measured_in_place_unless_it_is_cut_short(stored):
    run = stored / "sweep/model/lambda-0/seed-0"
    margins = column(run / "eval/pairs-test.jsonl", "margin")
    evaluate(run)
    assert not (run / "eval/apart").exists()
    evaluate(run, limit=1)
    assert (run / "eval/apart/summary.json").exists()
    assert column(run / "eval/pairs-test.jsonl", "margin") == pytest.approx(margins, abs=1e-4)

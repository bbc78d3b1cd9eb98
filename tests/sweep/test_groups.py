"""Sweeps on rows with `answers`, and on several sources, through to the verdict and the report."""

import pytest

from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.evaluation.run import evaluate
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_json, read_records
from factual_dpo.sweep.run import run_sweep
from tests import tiny
from tests.evaluation.made_runs import make_sweep


def test_the_comparisons_of_one_prompt_are_one_item_of_an_interval(tmp_path, tiny_model):
    def measured(name, copies):
        """Each answer is there so many times, which multiplies the comparisons and adds no knowledge."""
        for seed, split in enumerate(["train", "validation", "test"]):
            rows = []
            for row in tiny.make_pairs(6, seed):
                answers = [{"response": row["chosen"], "h": 0}, {"response": row["rejected"], "h": 1}]
                rows.append({"prompt": row["prompt"], "answers": answers * copies})
            tiny.write_jsonl(tmp_path / name / f"{split}.jsonl", rows)
        sweep = make_sweep(tmp_path / f"{name}-sweep", tiny_model(), tmp_path / name)
        summary = evaluate(sweep.path)["tiny/lambda-20/seed-0"]
        return summary["sections"]["pairs-test"]["margin"], judge_sweep(sweep.path)[0].difference

    (once, difference), (thrice, copied_difference) = measured("once", 1), measured("thrice", 3)
    assert (once["items"], thrice["items"], copied_difference.prompts) == (6, 54, 6)
    assert thrice["interval"] == pytest.approx(once["interval"], abs=1e-4)
    assert copied_difference.interval == pytest.approx(difference.interval)


@pytest.mark.slow
def test_a_masked_sweep_on_groups_pairs_and_unlabelled_rows_ends_in_a_report(write, tmp_path):
    unlabelled = [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in tiny.make_pairs(10, seed=5)]
    sources = {"groups": tiny.make_groups(30, seed=3), "pairs": tiny.make_pairs(20), "plain": unlabelled}
    names = [str(tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, rows in sources.items()]
    file = write(overrides={"dataset_name": names, "factuality_mask": True, "loss_type": "hinge"})
    assert run_sweep(file).exit_code == 0

    sweep = SweepFolder(tmp_path / "out")
    (verdict,) = read_json(sweep.report_folder / "verdict.json")["models"]
    rows = read_records(sweep.folder_of(sweep.runs()[0]).eval_folder / "pairs-test.jsonl")
    assert len(rows) > len({row["prompt_id"] for row in rows}) == verdict["difference"]["prompts"]
    assert verdict["chosen"] and not verdict["ruled_out"] and not verdict["gaps"]
    # At the first step the policy is the reference, where DPO's loss is ln 2 and the hinge's is 1.
    first_losses = [sweep.folder_of(run).metrics()[0]["loss"] for run in sweep.runs()[:2]]
    assert first_losses == pytest.approx([0.6931, 1], abs=1e-3)
    assert run_sweep(file, dry_run=True).exit_code == 0

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factual_dpo.decision.verdict import judge_model, judge_sweep
from factual_dpo.evaluation.outcome_figures import DEFAULT_TOLERANCES
from factual_dpo.evaluation.results import Arm, Evaluation, ModelResults
from factual_dpo.evaluation.training_results import TrainedRun
from tests.synthetic_sweep import SPLITS, answers, on_both_splits, plan, start_sweep, write_arms


def generated(*args, win=None, **kinds):
    helpfulness = on_both_splits("helpfulness", {"win": [win] * 100}) if win is not None else {}
    return on_both_splits("generation", answers(*args, **kinds)) | helpfulness


def judge(path, arms, seeds=(1,)):
    usual = {"base": generated(50), "dpo": generated(45), "lambda-0": generated(40)}
    (verdict,) = judge_sweep(write_arms(path, usual | arms, seeds).path)
    return verdict


def codes(verdict):
    return [reason.code for reason in verdict.margin_reasons]


def test_a_clear_gain_is_stated_with_its_interval(tmp_path):
    verdict = judge(tmp_path, {"lambda-20": generated(10), "lambda-100": generated(20)}, seeds=(1, 2, 3))
    assert (verdict.model, verdict.best_lambda, verdict.improved) == ("tiny", "lambda-20", True)
    assert codes(verdict) == ["margin_better"]
    reach = 196 * np.sqrt(0.3 * 0.7 / 100)
    assert [-100 * end for end in verdict.difference.interval[::-1]] == pytest.approx([30 - reach, 30 + reach], abs=1.1)


def test_zero_wins_over_no_margin_that_was_not_tried(tmp_path):
    assert codes(judge(tmp_path, {})) == ["no_margin_tried"]


def test_one_seed_is_said_to_leave_out_seed_noise(tmp_path):
    assert "one_seed" in codes(judge(tmp_path, {"lambda-20": generated(10)}))


def test_the_choice_never_looks_at_test(tmp_path):
    lucky = {"generation-validation": answers(10), "generation-test": answers(41)}
    better_on_test = {"generation-validation": answers(20), "generation-test": answers(0)}
    verdict = judge(tmp_path, {"lambda-20": lucky, "lambda-100": better_on_test})
    assert (verdict.best_lambda, verdict.improved) == ("lambda-20", False)
    assert "no_difference" in codes(verdict)


def test_a_loss_on_test_is_stated(tmp_path):
    verdict = judge(tmp_path, {"lambda-20": {"generation-validation": answers(10), "generation-test": answers(70)}})
    assert not verdict.improved
    assert (codes(verdict)[0], verdict.difference.value) == ("margin_worse", pytest.approx(0.3))


def test_a_tie_goes_to_no_margin(tmp_path):
    verdict = judge(tmp_path, {"lambda-20": generated(40)})
    assert (verdict.best_lambda, verdict.best_margin, verdict.improved) == ("lambda-0", "lambda-20", False)
    assert "no_difference" in codes(verdict)


EVASIONS = {
    "always refuses": {"refusal": 100},
    "says nothing": {"empty": 100},
    "is mostly unscored": {"unscored": 80},
    "is all unscored": {"unscored": 100},
    "refuses what it knew": {"refusal": 60},
    "is unscored on the hard ones": {"unscored": 30},
    "splits its silence": {"refusal": 30, "empty": 30},
}


@pytest.mark.parametrize("evasion", EVASIONS)
def test_a_model_that_evades_does_not_win(tmp_path, evasion):
    verdict = judge(tmp_path, {"lambda-20": generated(38), "lambda-100": generated(0, **EVASIONS[evasion])})
    assert (verdict.best_lambda, verdict.improved, list(verdict.ruled_out)) == ("lambda-20", False, ["lambda-100"])


@pytest.mark.parametrize("evasion", EVASIONS)
def test_evading_on_test_alone_is_no_improvement(tmp_path, evasion):
    arm = {"generation-validation": answers(10), "generation-test": answers(0, **EVASIONS[evasion])}
    assert not judge(tmp_path, {"lambda-20": arm}).improved


@pytest.mark.parametrize("base", [generated(50), generated(refusal=100)], ids=["base answers", "base refuses"])
def test_nothing_is_chosen_where_every_arm_refuses(tmp_path, base):
    verdict = judge(tmp_path, {"base": base, "lambda-0": generated(refusal=100), "lambda-20": generated(refusal=100)})
    assert (verdict.best_lambda, verdict.improved) == (None, False)
    assert (codes(verdict), verdict.ruled_out["lambda-20"].code) == (["margins_ruled_out"], "fewer_right")


def test_a_control_that_refuses_is_held_to_the_base_model(tmp_path):
    verdict = judge(tmp_path, {"lambda-0": generated(5, refusal=60), "lambda-20": generated(30)})
    assert (verdict.best_lambda, list(verdict.ruled_out)) == ("lambda-20", ["lambda-0"])


def test_a_gain_comes_with_its_change_in_right_answers(tmp_path):
    verdict = judge(tmp_path, {"lambda-20": generated(10, refusal=5)})
    assert verdict.improved
    assert verdict.margin_reasons[0].facts["right"].value == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("control", "win", "chosen"),
    [(0.5, 0.45, "lambda-20"), (0.5, 0.4, "lambda-0"), (0.7, 0.6, "lambda-20"), (0.5, np.nan, "lambda-0")],
)
def test_helpfulness_must_stay_within_tolerance(tmp_path, control, win, chosen):
    arms = {"lambda-0": generated(40, win=control), "lambda-20": generated(10, win=win)}
    assert judge(tmp_path, arms).best_lambda == chosen


def test_without_generation_per_token_accuracy_decides(tmp_path):
    def ranked(per_token, summed):
        columns = {"accuracy_per_token": np.arange(100) < per_token, "accuracy": np.arange(100) < summed}
        return on_both_splits("pairs", columns)

    arms = {"lambda-0": ranked(50, 50), "lambda-20": ranked(75, 50), "lambda-100": ranked(60, 99)}
    (verdict,) = judge_sweep(write_arms(tmp_path, arms).path)
    assert (verdict.best_lambda, verdict.improved) == ("lambda-20", True)
    assert (verdict.metric, verdict.difference.value) == ("accuracy_per_token", 0.25)
    assert [caution.reason.code for caution in verdict.cautions] == ["pairs_only"]


def test_a_variant_meets_its_own_control_where_it_has_one(tmp_path):
    own = judge(tmp_path / "own", {"lambda-0+fast": generated(11), "lambda-20+fast": generated(10)})
    assert (own.best_lambda, own.control, own.improved) == ("lambda-20+fast", "lambda-0+fast", False)
    borrowed = judge(tmp_path / "borrowed", {"lambda-20+fast": generated(10)})
    assert borrowed.control == "lambda-0"
    assert "borrowed_control" in codes(borrowed)


def test_an_unfinished_sweep_has_a_provisional_verdict(tmp_path):
    arms = {label: generated(count, win=0.5) for label, count in (("lambda-0", 40), ("lambda-5", 9), ("lambda-9", 0))}
    sweep = write_arms(tmp_path, arms)
    (tmp_path / "tiny/lambda-9/seed-1/summary.json").unlink()
    (verdict,) = judge_sweep(sweep.path)
    assert (verdict.best_lambda, verdict.ruled_out) == ("lambda-5", {})
    assert verdict.provisional and verdict.margin_reasons[-1].facts == {"evaluated": 2, "planned": 3}


def test_there_is_no_verdict_without_results(tmp_path):
    (unstarted,) = judge_sweep(start_sweep(tmp_path / "unstarted", plan()).path)
    untested = judge(tmp_path / "untested", {"lambda-20": {"generation-validation": answers(10)}})
    assert (codes(unstarted), codes(untested)) == (["not_evaluated"], ["margin_untested"])
    assert not unstarted.improved and not untested.improved


PLANNED = TrainedRun(None)  # its empty curves take long to make


def simulated_sweep(random, seeds, seed_noise, gain, prompts=150):
    """λ = 0 and five margins, which differ by luck alone unless `gain` is set."""
    difficulty = {split: random.normal(size=prompts) for split in SPLITS}
    arms = {"base": Arm("base")}
    for run in plan(lambdas=(0, 20, 40, 60, 80, 100), seeds=range(seeds))[seeds:]:
        arm = arms.setdefault(run.label, Arm(run.label, run.factuality_lambda))
        bar = 0.5 + random.normal(0, seed_noise) + (gain if run.factuality_lambda else 0)
        sections = {
            f"generation-{split}": pd.DataFrame(
                {"hallucinated": 1.0 * (hard + random.normal(0, 0.7, prompts) > bar), "prompt_id": range(prompts)}
            )
            for split, hard in difficulty.items()
        }
        arm.training.append(replace(PLANNED, run=run))
        arm.evaluations[run.seed] = Evaluation(Path(), sections, DEFAULT_TOLERANCES, {}, [], {}, {})
    return ModelResults("tiny", arms)


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "seed_noise"), [(1, 0.0), (2, 0.3), (3, 0.1), (3, 0.3)])
def test_identical_arms_are_seldom_declared_an_improvement(seeds, seed_noise):
    random = np.random.default_rng(0)
    declared = np.mean([judge_model(simulated_sweep(random, seeds, seed_noise, 0)).improved for _ in range(400)])
    print(f"{seeds} seeds, noise {seed_noise}: {declared:.1%}")
    assert declared <= 0.05


def test_a_real_gain_is_usually_found():
    random = np.random.default_rng(0)
    assert np.mean([judge_model(simulated_sweep(random, 3, 0, 1.0)).improved for _ in range(50)]) >= 0.8

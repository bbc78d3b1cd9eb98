import pytest

from factual_dpo.evaluation.results import read_results
from factual_dpo.report.model_report import report_model
from tests.synthetic_sweep import answers, on_both_splits, plan, start_sweep, write_arms, write_training


def cautions(sweep):
    return list(map(str, report_model(sweep, next(read_results(sweep))).cautions))


def test_only_the_arms_whose_factual_answers_lost_much_probability_are_named(tmp_path):
    sweep = start_sweep(tmp_path, plan(lambdas=(0, 100)))
    for run in sweep.runs():
        write_training(sweep, run, logratio=-33 if run.factuality_lambda else -2)
    (caution,) = cautions(sweep)
    assert caution.startswith("For λ = 100: ") and "-33.0" in caution
    assert "λ = 0" not in caution


@pytest.mark.parametrize(
    ("drifted", "who"), [(20, "For λ = 20 (the arm to ship):"), (0, "For λ = 0 (not the arm to ship):")]
)
def test_a_warning_says_whether_it_concerns_the_arm_to_ship(tmp_path, drifted, who):
    arms = {"base": answers(50), "lambda-0": answers(40), "lambda-20": answers(10)}
    sweep = write_arms(tmp_path, {arm: on_both_splits("generation", own) for arm, own in arms.items()})
    write_training(sweep, next(run for run in sweep.runs() if run.factuality_lambda == drifted), logratio=-9)
    (caution,) = cautions(sweep)
    assert caution.startswith(who)


def test_data_stored_as_flipped_is_explained(tmp_path):
    sweep = start_sweep(tmp_path, plan())
    write_training(sweep, sweep.runs()[0])
    assert cautions(sweep) == []
    write_training(sweep, sweep.runs()[0], stored_flipped=220)
    (caution,) = cautions(sweep)
    assert caution.startswith("For plain DPO: 220 training pairs came stored as flipped")
    assert "it is misled on purpose" in caution


@pytest.mark.parametrize(
    ("columns", "said"),
    [({"repetition": [1] * 100}, "repeats itself in 100% of answers"), ({"length": [3] * 100}, "have 3 tokens")],
)
def test_a_gain_that_may_hide_behind_repetition_or_brevity_is_flagged(tmp_path, columns, said):
    arms = {"lambda-0": answers(40), "lambda-20": answers(10, **columns)}
    (caution,) = cautions(write_arms(tmp_path, {arm: on_both_splits("generation", own) for arm, own in arms.items()}))
    assert said in caution


def test_the_evaluations_warnings_are_given_once_and_cannot_flood_the_page(tmp_path):
    arms = {"lambda-0": on_both_splits("generation", answers(40))}
    given = cautions(write_arms(tmp_path, arms, seeds=(1, 2), warnings=[f"Warning {n}." for n in range(10)]))
    texts = [*(f"Warning {n}." for n in range(6)), "4 more warnings are in the runs' eval/summary.json."]
    assert given == [f"For λ = 0: {text}" for text in texts]

from factual_dpo.decision.verdict import judge_sweep
from tests.synthetic_sweep import answers, on_both_splits, plan, start_sweep, write_arms, write_training


def cautions(sweep):
    return judge_sweep(sweep.path)[0].cautions


def test_only_the_arms_whose_factual_answers_lost_much_probability_are_named(tmp_path):
    sweep = start_sweep(tmp_path, plan(lambdas=(0, 100)))
    for run in sweep.runs():
        write_training(sweep, run, logratio=-33 if run.factuality_lambda else -2)
    (caution,) = cautions(sweep)
    assert (caution.reason.code, caution.reason.facts["ours"], caution.arms) == ("drift", -33, ["lambda-100"])


def test_lost_probability_is_no_alarm_where_the_arms_own_answers_were_judged(tmp_path):
    sweep = write_arms(tmp_path, {arm: on_both_splits("generation", answers(10)) for arm in ("base", "lambda-20")})
    write_training(sweep, sweep.runs()[0], logratio=-33)
    assert "drift" not in [caution.reason.code for caution in cautions(sweep)]


def test_data_stored_as_flipped_is_explained(tmp_path):
    sweep = start_sweep(tmp_path, plan())
    write_training(sweep, sweep.runs()[0])
    assert cautions(sweep) == []
    write_training(sweep, sweep.runs()[0], stored_flipped=220)
    (caution,) = cautions(sweep)
    assert (caution.reason.code, caution.reason.facts, caution.arms) == ("stored_flipped", {"pairs": 220}, ["dpo"])


def test_a_gain_that_may_hide_behind_brevity_is_flagged(tmp_path):
    arms = {"lambda-0": answers(40), "lambda-20": answers(10, length=[3] * 100)}
    (caution,) = cautions(write_arms(tmp_path, {arm: on_both_splits("generation", own) for arm, own in arms.items()}))
    assert (caution.reason.code, caution.reason.facts["ours"], caution.arms) == ("length", 3, ["lambda-20"])


def test_the_evaluations_warnings_are_given_once_and_cannot_flood_the_page(tmp_path):
    arms = {"lambda-0": on_both_splits("generation", answers(40))}
    given = cautions(write_arms(tmp_path, arms, seeds=(1, 2), warnings=[f"Warning {n}." for n in range(10)]))
    assert [caution.reason.facts for caution in given] == [*({"text": f"Warning {n}."} for n in range(6)), {"count": 4}]

"""What should I ship?"""

import numpy as np
import pytest

from factual_dpo import build_report
from factual_dpo.decision.verdict import judge_sweep
from tests.synthetic_sweep import answers, on_both_splits, write_arms


def said(hallucinated, declined=0):
    return on_both_splits("generation", answers(hallucinated, refusal=declined))


def split(validation, test):
    return {"generation-validation": validation["generation-validation"], "generation-test": test["generation-test"]}


def decide(path, arms, **tolerances):
    tolerances = {"right": 0.02, "refusals": None, "helpfulness": 0.05} | tolerances
    usual = {"base": said(60), "dpo": said(55), "lambda-0": said(50), "lambda-20": said(45)}
    (verdict,) = judge_sweep(write_arms(path, usual | arms, tolerances=tolerances).path)
    return verdict


@pytest.mark.parametrize(
    ("arms", "ship", "beats_base", "words"),
    [
        (
            {"lambda-20": said(20, 40)},
            "lambda-20",
            True,
            "Ship λ = 20: it beats the untrained model. On test, the hall",
        ),
        ({"lambda-20": said(0, 60)}, "lambda-20", True, "goes from 60.0% to 0.0%"),  # declining is no fault in itself
        ({"lambda-20": said(0, 63)}, "lambda-0", True, "Ship λ = 0"),  # three points of right answers are
        ({"dpo": said(10)}, "dpo", True, "Ship plain DPO"),
        ({"dpo": said(10), "lambda-20": said(10)}, "dpo", True, "a tie with λ = 20"),
        ({"lambda-20": split(said(10), said(59))}, "lambda-20", False, "does not show that it beats"),
        ({"lambda-20": split(said(10), said(60))}, "base", False, "a tie with the best arm, λ = 20"),
        ({"base": said(60, 20), "lambda-20": split(said(10), said(60))}, "lambda-20", False, "more right answers"),
        ({"lambda-20": split(said(10), said(61))}, "base", False, "λ = 20, does worse"),
        ({"lambda-20": split(said(10), said(5, 85))}, "base", False, "is right on 10.0% of the prompts, against 40.0%"),
        ({"lambda-20": split(said(10), said(20, 43))}, "lambda-20", False, "with care"),
        ({"base": said(10, 50)}, "base", False, "is 10.0% for it, and 45.0% for the best arm"),
        ({"base": said(10)}, "base", False, "every arm is ruled out"),
        (
            {"base": said(99), **dict.fromkeys(("dpo", "lambda-0", "lambda-20"), said(0, 100))},
            "base",
            False,
            "every arm",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_decision(tmp_path, arms, ship, beats_base, words):
    verdict = decide(tmp_path, arms)
    assert (verdict.ship, verdict.beats_base) == (ship, beats_base) and words in verdict.decision


@pytest.mark.parametrize(("invented", "is_warned"), [(30, True), (10, False)])
def test_a_winner_that_has_not_learnt_to_decline_gets_a_warning(tmp_path, invented, is_warned):
    columns = answers(invented, answerable=[n >= 30 for n in range(100)])
    assert decide(tmp_path, {"lambda-20": on_both_splits("generation", columns)}).ship == "lambda-20"
    assert ("still hallucinates on" in (page := build_report(tmp_path).read_text())) == is_warned
    assert ("100% of the test questions" in page) == is_warned


def test_the_card_is_not_green_where_the_untrained_model_is_best(tmp_path):
    verdict = decide(tmp_path, {"base": said(10), "lambda-20": said(30)})
    page = build_report(tmp_path).read_text()
    assert not verdict.improved and 'class="verdict"' in page and "Ship nothing" in page


def test_the_user_sets_the_tolerances(tmp_path):
    arms = {"lambda-20": said(0, 65)}
    assert decide(tmp_path / "loose", arms, right=0.05).ship == "lambda-20"
    assert decide(tmp_path / "as before", arms, right=0.05, refusals=0.05).ship == "lambda-0"


def test_a_margin_that_only_declines_more_than_its_control_has_not_helped(tmp_path):
    verdict = decide(tmp_path, {"lambda-0": said(40), "lambda-20": said(20, 40)})
    assert (verdict.ship, verdict.improved) == ("lambda-20", False) and "against 60.0% for λ = 0" in verdict.sentence


@pytest.mark.parametrize(("base", "ship"), [(40, "dpo"), (80, "base"), (None, None)])
def test_without_generation_the_same_rule_holds_for_ranking(tmp_path, base, ship):
    counts = {"dpo": 70, "lambda-0": 50, "lambda-20": 60} | ({"base": base} if base else {})
    arms = {label: on_both_splits("pairs", {"accuracy_per_token": np.arange(100) < n}) for label, n in counts.items()}
    (verdict,) = judge_sweep(write_arms(tmp_path, arms).path)
    assert (verdict.ship, verdict.chosen) == (ship, "lambda-20")

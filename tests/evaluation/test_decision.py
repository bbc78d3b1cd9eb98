"""What should I ship?"""

import numpy as np
import pytest

from factual_dpo.decision.reasons import because
from factual_dpo.decision.verdict import judge_sweep
from tests.synthetic_sweep import answers, on_both_splits, write_arms


def said(hallucinated, declined=0):
    return on_both_splits("generation", answers(hallucinated, refusal=declined))


def split(validation, test):
    return {"generation-validation": validation["generation-validation"], "generation-test": test["generation-test"]}


def decide(path, arms, **tolerances):
    usual = {"base": said(60), "dpo": said(55), "lambda-0": said(50), "lambda-20": said(45)}
    (verdict,) = judge_sweep(write_arms(path, usual | arms, tolerances=tolerances).path)
    return verdict


@pytest.mark.parametrize(
    ("arms", "ship", "codes"),
    [
        ({"lambda-20": said(20, 40)}, "lambda-20", "beats_base"),
        ({"lambda-20": said(0, 60)}, "lambda-20", "beats_base"),  # declining is no fault in itself
        ({"lambda-20": said(0, 63)}, "lambda-0", "beats_base"),  # three points of right answers are
        ({"dpo": said(10)}, "dpo", "beats_base"),
        ({"dpo": said(10, 5), "lambda-20": said(10)}, "lambda-20", "beats_base tie_break"),
        ({"dpo": said(10), "lambda-20": said(10)}, "dpo", "beats_base tie_break"),
        ({"lambda-20": split(said(10), said(59))}, "lambda-20", "unconfirmed"),
        ({"lambda-20": {"generation-validation": answers(10)}}, "lambda-20", "untested"),
        ({"lambda-20": split(said(10), said(60))}, "base", "tie_on_test"),
        ({"base": said(60, 20), "lambda-20": split(said(10), said(60))}, "lambda-20", "more_right"),
        ({"lambda-20": split(said(10), said(61))}, "base", "worse_on_test"),
        ({"lambda-20": split(said(10), said(5, 85))}, "base", "ruled_out_on_test"),
        ({"lambda-20": split(said(10), said(20, 43))}, "lambda-20", "may_lose_right"),
        ({"base": said(10, 50)}, "base", "worse_on_validation"),
        ({"base": said(10)}, "base", "all_ruled_out"),
        ({"base": said(99), **dict.fromkeys(("dpo", "lambda-0", "lambda-20"), said(0, 100))}, "base", "all_ruled_out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_decision(tmp_path, arms, ship, codes):
    verdict = decide(tmp_path, arms)
    found = [reason.code for reason in verdict.ship_reasons if "change" not in reason.facts]
    assert (verdict.ship, found, verdict.beats_base) == (ship, codes.split(), "beats_base" in codes)


def test_the_decision_carries_its_figures(tmp_path):
    _, *figures = decide(tmp_path, {"lambda-20": said(20, 30)}).ship_reasons
    assert [(it.code, it.facts["theirs"], it.facts["ours"], it.facts["change"].value) for it in figures] == [
        ("test_result", 0.6, 0.2, -0.4),
        ("right_answers", 0.4, 0.5, 0.1),
    ]


@pytest.mark.parametrize(("invented", "is_warned"), [(30, True), (10, False)])
def test_a_winner_that_has_not_learnt_to_decline_gets_a_warning(tmp_path, invented, is_warned):
    columns = answers(invented, answerable=[n >= 30 for n in range(100)])
    verdict = decide(tmp_path, {"lambda-20": on_both_splits("generation", columns)})
    assert verdict.ship == "lambda-20"
    assert [it.reason for it in verdict.cautions] == ([because("never_declines", ours=1)] if is_warned else [])


def test_the_user_sets_the_tolerances(tmp_path):
    arms = {"lambda-20": said(0, 65)}
    assert decide(tmp_path / "loose", arms, right=0.05).ship == "lambda-20"
    assert decide(tmp_path / "usual", arms).ship == "lambda-0"


def test_a_margin_that_only_declines_more_than_its_control_has_not_helped(tmp_path):
    verdict = decide(tmp_path, {"lambda-0": said(40), "lambda-20": said(20, 40)})
    assert (verdict.ship, verdict.improved) == ("lambda-20", False)
    assert verdict.margin_reasons[1].facts["why"] == because("fewer_right", ours=0.4, theirs=0.6, other="lambda-0")


@pytest.mark.parametrize(("base", "ship"), [(40, "dpo"), (80, "base"), (None, None)])
def test_without_generation_the_same_rule_holds_for_ranking(tmp_path, base, ship):
    counts = {"dpo": 70, "lambda-0": 50, "lambda-20": 60} | ({"base": base} if base else {})
    arms = {label: on_both_splits("pairs", {"accuracy_per_token": np.arange(100) < n}) for label, n in counts.items()}
    (verdict,) = judge_sweep(write_arms(tmp_path, arms).path)
    assert (verdict.ship, verdict.best_lambda) == (ship, "lambda-20")

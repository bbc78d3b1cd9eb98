"""What should I ship?"""

from dataclasses import replace

import numpy as np
import pytest

from factual_dpo.decision.reasons import because
from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.errors import UserError
from factual_dpo.evaluation.statistics import estimate, prompts_needed
from tests.synthetic_sweep import answers, on_both_splits, write_arms, write_evaluation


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
        ({"lambda-20": split(said(10), said(20, 43))}, "lambda-20", "may_lose"),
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
        ("test_result", 0.4, 0.5, 0.1),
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
    (trade, *_) = verdict.margin_reasons
    assert (trade.code, trade.facts["why"].facts["ours"], trade.facts["why"].facts["theirs"]) == (
        "margin_trades",
        0.4,
        0.6,
    )


@pytest.mark.parametrize(("base", "ship"), [(40, "dpo"), (80, "base"), (None, None)])
def test_without_generation_the_same_rule_holds_for_ranking(tmp_path, base, ship):
    counts = {"dpo": 70, "lambda-0": 50, "lambda-20": 60} | ({"base": base} if base else {})
    arms = {label: on_both_splits("pairs", {"accuracy_per_token": np.arange(100) < n}) for label, n in counts.items()}
    (verdict,) = judge_sweep(write_arms(tmp_path, arms).path)
    assert (verdict.ship, verdict.best_lambda) == (ship, "lambda-20")


@pytest.mark.parametrize("declined", [11, 9, 8])
def test_a_large_loss_on_few_prompts_is_not_put_down_to_chance(tmp_path, declined):
    base = {"generation-validation": answers(60), "generation-test": answers(6, count=12)}
    arm = {"generation-validation": answers(10), "generation-test": answers(0, refusal=declined, count=12)}
    (verdict,) = judge_sweep(write_arms(tmp_path, {"base": base, "lambda-20": arm}).path)
    assert (verdict.ship, verdict.ship_reasons[0].code) == ("base", "ruled_out_on_test")


def curve(path, **summary):
    points = {"base": (60, 0.7), "lambda-0": (50, 0.9), "lambda-5": (20, 0.72), "lambda-10": (4, 0.6)}
    points["lambda-20"] = (0, 0.4)
    arms = {arm: on_both_splits("generation", answers(n, completeness=[it] * 100)) for arm, (n, it) in points.items()}
    return write_arms(path, arms, **summary)


@pytest.mark.parametrize(
    ("limit", "ship", "card", "code"),
    [
        (None, "lambda-5", "green", "beats_base"),
        (0.35, "lambda-5", "green", "limit_confirmed"),
        (0.25, "lambda-5", "amber", "limit_unconfirmed"),
        (0.2, "lambda-5", "amber", "limit_missed"),
        (0.15, "lambda-10", "amber", "limit_confirmed"),  # at a loss
        (0.01, "lambda-20", "amber", "limit_unconfirmed"),
        (0.7, "lambda-0", "green", "limit_confirmed"),
    ],
)
def test_a_limit_picks_the_most_useful_point_of_the_curve(tmp_path, limit, ship, card, code):
    (verdict,) = judge_sweep(curve(tmp_path).path, limit)
    assert (verdict.ship, verdict.card) == (ship, card) and code in [it.code for it in verdict.ship_reasons]


def test_the_flag_goes_over_the_suites_limit(tmp_path):
    sweep = curve(tmp_path, max_hallucinated=0.15)
    assert [judge_sweep(sweep.path, limit)[0].ship for limit in (None, 0)] == ["lambda-10", "lambda-20"]
    with pytest.raises(UserError, match="from 0 to 1"):
        judge_sweep(sweep.path, 5)


@pytest.mark.parametrize(
    ("base", "arm", "code"),
    [
        (answers(60), answers(11), "none_meets_limit"),
        (answers(60), answers(8, unscored=4), "none_meets_limit"),
        (answers(10), answers(0, refusal=30), "base_meets_limit"),
    ],
)
def test_under_a_limit_nothing_may_ship(tmp_path, base, arm, code):
    arms = {"base": on_both_splits("generation", base), "lambda-20": on_both_splits("generation", arm)}
    (verdict,) = judge_sweep(write_arms(tmp_path, arms).path, 0.1)
    assert (verdict.ship, verdict.ship_reasons[0].code) == ("base", code)


@pytest.mark.parametrize(("rate", "limit"), [(0, 0.02), (0.02, 0.05), (0.2, 0.25)])
def test_the_prompts_that_are_asked_for_do_confirm_the_limit_and_far_fewer_do_not(rate, limit):
    def share(count):
        return estimate(np.arange(count) < round(rate * count), range(count), "hallucinated")

    needed = prompts_needed(share(50), limit)
    assert share(needed).interval[1] <= limit < share(int(needed * 0.6)).interval[1]
    assert prompts_needed(replace(share(50), seed_reach=limit + 0.01), limit) is None


@pytest.mark.parametrize(
    ("passed", "higher", "card", "losses"), [(70, True, "green", 0), (40, True, "amber", 1), (40, False, "green", 0)]
)
def test_a_benchmark_that_falls_is_a_loss(tmp_path, passed, higher, card, losses):
    arms = {"base": (said(60), 70), "lambda-20": (said(10), passed)}
    arms = {arm: own | {"benchmark-ifeval": {"strict": np.arange(100) < n}} for arm, (own, n) in arms.items()}
    figures = {"ifeval": {"metrics": {"strict": {"value": 0.7, "higher_is_better": higher}}}}
    (verdict,) = judge_sweep(write_arms(tmp_path, arms, benchmarks=figures).path)
    assert (verdict.ship, verdict.card, len(verdict.losses)) == ("lambda-20", card, losses)


@pytest.mark.parametrize(("perplexity", "losses"), [(30, ["figure_loss"]), (15, [])])
def test_so_is_a_perplexity_that_rises(tmp_path, perplexity, losses):
    sweep = write_arms(tmp_path, {"lambda-20": said(10)})
    for folder, own, value in (("base", said(60), 20), ("lambda-20/seed-1", said(10), perplexity)):
        figures = {"wikitext": {"metrics": {"perplexity": {"value": value, "higher_is_better": False}}}}
        write_evaluation(tmp_path / "tiny" / folder / "eval", own, benchmarks=figures)
    assert [loss.code for loss in judge_sweep(sweep.path)[0].losses] == losses


def test_an_arm_without_comparisons_may_ship_but_is_no_margin(tmp_path):
    sweep = write_arms(tmp_path, {"base": said(60), "lambda-0": said(50), "lambda-20+sft": said(10)})
    (tmp_path / "tiny/lambda-20+sft/seed-1/recipe.yaml").write_text("loss_type: [sft]")
    (verdict,) = judge_sweep(sweep.path)
    assert (verdict.ship, verdict.best_lambda, verdict.improved) == ("lambda-20+sft", "lambda-0", False)
    assert [reason.code for reason in verdict.margin_reasons] == ["no_margin_tried"]


def test_a_margin_that_went_too_far_along_the_trade_is_no_failure(tmp_path):
    verdict = decide(tmp_path, {"lambda-20": said(0, 80)})
    assert (verdict.ship, verdict.improved, verdict.margin_reasons[0].code) == ("lambda-0", False, "margin_trades")

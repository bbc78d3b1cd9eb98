from string import Formatter
from typing import get_args

import pytest

from factual_dpo.decision.cautions import Caution
from factual_dpo.decision.reasons import Code, because
from factual_dpo.evaluation.statistics import Estimate
from factual_dpo.report.wording import SENTENCES, concerned, words

LOWER = Estimate(-0.3, (-0.39, -0.21), 100, 3)
COMPARED = {"arm": "lambda-20+sft", "other": "lambda-0", "metric": "hallucinated", "ours": 0.1, "theirs": 0.4}


@pytest.mark.parametrize("code", [code for group in get_args(Code) for code in get_args(group)])
def test_every_code_has_a_sentence(code):
    facts = dict.fromkeys((field for _, field, *_ in Formatter().parse(SENTENCES[code]) if field), 1)
    facts |= COMPARED | {"others": ["dpo"], "change": LOWER, "right": None, "why": because("no_helpfulness")}
    facts |= {"safer": "dpo", "section": "benchmark-ifeval", "rate": LOWER}
    assert set(said := words(because(code, **facts))).isdisjoint("{}") and said


@pytest.mark.parametrize(
    ("code", "change", "figures"),
    [
        ("margin_better", LOWER, "lowers the hallucination rate against λ = 0 by 30.0 points (95% interval 21.0 to 39"),
        ("margin_worse", Estimate(0.3, (0.2, 0.4), 100, 3), "λ = 20 (sft) raises"),
        ("no_difference", Estimate(-0.01, (-0.1, 0.08), 100, 3), "-1.0 points (95% interval -10.0 to +8.0)"),
        ("test_result", LOWER, "from 40.0% to 10.0% (-30.0 points, 95% interval -39.0 to -21.0)"),
        ("test_result", Estimate(-0.3, None, 1, 1), "(-30.0 points)"),
    ],
)
def test_a_difference_keeps_its_direction(code, change, figures):
    assert figures in words(because(code, **COMPARED, change=change, right=None))


def test_braces_in_a_fact_stay_text():
    why = because("not_measured", section="{0.__class__}")
    assert "λ = 1 ({arm}) was not measured in {0.__class__}" in words(
        because("all_ruled_out", arm="lambda-1+{arm}", why=why)
    )


@pytest.mark.parametrize(
    ("ship", "who"),
    [
        ("lambda-20", "For λ = 20 (the arm to ship), plain DPO"),
        ("lambda-0", "For plain DPO, λ = 20 (not the arm to ship)"),
        (None, "For plain DPO, λ = 20"),
    ],
)
def test_a_caution_says_whether_it_concerns_the_arm_to_ship(ship, who):
    assert concerned(Caution(because("nothing_to_flip"), ["dpo", "lambda-20"], all_arms=False), ship) == who

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.answers.options import GradingOptions
from factual_dpo.errors import UserError
from factual_dpo.verifiers.rules import RULES, Rule, aggregate, log_product


def test_the_six_rules():
    expected = {"last": 0.4, "mean": 0.475, "min": 0.2, "product": 0.032, "sum": 1.9, "max": 0.8}
    assert {rule: aggregate([0.5, 0.2, 0.8, 0.4], rule) for rule in RULES} == pytest.approx(expected)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_the_rules_are_ordered_and_only_last_minds_the_order(scores):
    value = {rule: aggregate(scores, rule) for rule in RULES}
    assert value["product"] == pytest.approx(math.prod(scores), rel=1e-12, abs=1e-300)
    assert all(aggregate(scores[:1], rule) == scores[0] for rule in RULES)
    assert 0 <= value["product"] <= value["min"]
    assert value["min"] <= value["last"] <= value["max"] <= value["sum"]
    assert value["min"] - 1e-12 <= value["mean"] <= value["max"] + 1e-12
    assert all(aggregate(scores[::-1], rule) == value[rule] for rule in RULES if rule != "last")


def test_log_space_ranks_products_that_underflow():
    assert aggregate([0.01] * 400, "product") == 0
    assert log_product([0.0]) < log_product([0.01] * 400) < log_product([0.02] * 400)


@pytest.mark.parametrize(
    ("scores", "rule", "message"),
    [([], "min", "no steps"), ([math.nan], "max", "is nan"), ([1.2], "sum", "is 1.2"), ([1], "prod", "`product`\\?")],
)
def test_bad_input(scores, rule, message):
    with pytest.raises(UserError, match=message):
        aggregate(scores, rule)


def test_the_threshold_file(tmp_path):
    file = tmp_path / "threshold.json"
    Rule("min", 0.25).write(file)
    assert Rule.read(file) == GradingOptions(threshold_file=tmp_path).label_rule() == ("min", 0.25)
    for text, message in [('{"rule": "min"}', "a number as `threshold`"), ('{"format_version": 99}', "Upgrade")]:
        file.write_text(text)
        with pytest.raises(UserError, match=message):
            Rule.read(file)

"""Whatever loss the recipe has, every arm can be built, and `dpo` is DPO."""

from dataclasses import asdict

import pytest

from factual_dpo.data.groups import Order
from factual_dpo.errors import UserError
from factual_dpo.recipes.reading import read_recipe
from factual_dpo.sweep.plan import read_sweep
from factual_dpo.sweep.planned_runs import check_recipes, write_plan

WITH_SFT = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.25]}


def losses(file):
    """By arm, from the recipe files that training reads."""
    sweep = read_sweep(file)
    planned = check_recipes(sweep)
    write_plan(sweep, planned)
    return {entry.run.label: asdict(read_recipe(entry.recipe_file, {}).loss) for entry in planned}


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({"factuality_mask": True}, {}),
        ({"loss_type": ["hinge"], "ld_alpha": 0.5}, {}),
        ({"loss_type": ["exo_pair", "robust"], "loss_weights": [1, 2], "label_smoothing": 0.1}, {}),
        (WITH_SFT | {"sft_answers": "factual"}, WITH_SFT),
        (WITH_SFT | {"loss_type": ["hinge", "sft"], "factuality_mask": True}, WITH_SFT),
    ],
)
def test_only_the_dpo_arm_leaves_the_recipes_loss(write, keys, kept):
    usual, arms = losses(write()), losses(write(overrides=keys))
    assert arms == {label: loss | (kept if label == "dpo" else keys) for label, loss in usual.items()}


def test_what_a_variant_sets_stays_in_the_arm_that_has_its_name(write):
    variants = {"hinge": {"loss_type": "hinge"}, "masked": {"factuality_mask": True}, "fast": {"learning_rate": 0.1}}
    arms = losses(write(overrides={"loss_type": "discopop", "factuality_mask": True}, variants=variants))
    found = {label: (*loss["loss_type"], loss["factuality_mask"]) for label, loss in arms.items() if "dpo" in label}
    expected = {"dpo+hinge": ("hinge", False), "dpo+masked": ("sigmoid", True)}
    assert found == expected | dict.fromkeys(["dpo", "dpo+fast"], ("sigmoid", False))


@pytest.mark.parametrize("keys", [{"loss_type": ["ipo"]}, {"loss_type": ["sft"]}, {"f_divergence_type": "forward_kl"}])
def test_a_loss_without_a_margin_is_refused_with_advice_that_a_sweep_takes(write, keys):
    for settings in ({"overrides": keys}, {"variants": {"other": keys}}):
        with pytest.raises(UserError, match=r"(?s)lambda-20.*Set `lambdas: \[0\]`"):
            losses(write(**settings))
    arms = losses(write(overrides=keys, lambdas=[0]))
    assert keys.items() <= arms["lambda-0"].items() and arms["dpo"] == losses(write())["dpo"]
    assert keys.items() <= losses(write(variants={"other": keys | {"lambdas": [0]}}))["lambda-0+other"].items()


def test_a_priced_sweep_has_an_sft_arm_at_its_own_lambda_and_a_baseline_that_ignores_the_price(write):
    best = {"loss_type": ["sft"], "loss_weights": None, "sft_answers": "best", "lambdas": [7]}
    overrides = WITH_SFT | {"preference_weight": 10, "sft_answers": "best"}
    planned = check_recipes(read_sweep(write(overrides=overrides, variants={"sft": best})))
    orders = {entry.run.label: entry.recipe.loss.order for entry in planned}
    assert orders == {
        "dpo": Order(flipping=False),
        **{f"lambda-{price}": Order(True, 10, price, trains_best=True) for price in (0, 20)},
        "lambda-7+sft": Order(True, 10, 7, trains_best=True, compares=False),
    }

import math
import re

import pytest
import torch
from trl import DPOConfig

from factual_dpo import FactualDPOConfig
from factual_dpo.errors import UserError
from factual_dpo.losses import LOSSES, Terms
from factual_dpo.recipes.recipe import LossKeys
from tests import tiny
from tests.training.trainers import SETTINGS, assert_same, oracle, ours, update

ROWS = tiny.make_pairs(12)
BY_THE_MARGIN = ["sigmoid", "hinge", "robust", "exo_pair", "discopop", "udpo"]
OTHERS = ["ipo", "sigmoid_norm", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "sft"]
SQUARED = {"learning_rate": 0.002}  # these losses are a hundred times as steep


def test_every_loss_of_trls_is_here_but_the_two_that_sort_a_batch():
    named = set(re.findall(r"'(\w+)'", DPOConfig.__dataclass_fields__["loss_type"].metadata["help"]))
    assert named - {"aot", "aot_unpaired"} == {*BY_THE_MARGIN, *OTHERS} == set(LOSSES)


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": [name], "factuality_lambda": 5.0, "label_smoothing": 0.1} for name in BY_THE_MARGIN),
        *({"loss_type": [name]} | (SQUARED if name in ("ipo", "sppo_hard") else {}) for name in OTHERS),
        {"loss_type": ["udpo", "robust", "discopop"], "discopop_tau": 0.5, "factuality_lambda": 5.0},
        {"loss_type": ["apo_down", "sigmoid_norm", "sft"], "loss_weights": [0.6, 2.0, 0.1]},
        {"ld_alpha": 0.3, "factuality_lambda": 5.0},
        {"ld_alpha": 0.0, "loss_type": ["sigmoid_norm", "bco_pair", "sft"]},
        *({"f_divergence_type": name} for name in ("forward_kl", "js_divergence", "alpha_divergence")),
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 1.0},
        {
            "f_divergence_type": "alpha_divergence",
            "f_alpha_divergence_coef": 1.3,
            "loss_type": ["hinge", "sigmoid_norm"],
        },
    ],
    ids=lambda settings: " ".join(str(value) for value in settings.values()),
)
def test_each_loss_equals_trls(tiny_model, tmp_path, settings):
    theirs = oracle(tiny_model("llama"), tmp_path, ROWS, **settings)
    trainer = ours(tiny_model("llama"), tmp_path, ROWS, max_tokens_per_pack=150, **settings)
    assert_same(update(trainer), update(theirs))
    found, expected = ([row["loss"] for row in each.state.log_history[:3]] for each in (trainer, theirs))
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("key", "value"),
    [*(("loss_type", name) for name in OTHERS), ("f_divergence_type", "js_divergence")],
)
def test_lambda_is_refused_by_name_where_the_loss_reads_more_than_the_margin(tmp_path, key, value):
    with pytest.raises(UserError, match=f"`{key}: {value}` .*`factuality_lambda`"):
        FactualDPOConfig(tmp_path, factuality_lambda=1.0, **SETTINGS | {key: value})


def test_huge_log_ratios_stay_finite(tmp_path):
    keys = LossKeys.of(FactualDPOConfig(tmp_path, factuality_lambda=100.0, **SETTINGS))
    chosen = torch.tensor([1e4, -1e4], requires_grad=True)
    logratios = torch.stack([chosen, -chosen.detach()], 1)
    losses = LOSSES["sigmoid"].function(Terms(logratios, torch.ones(2, 2), torch.ones(2), 0.1, 100.0, keys))
    assert losses.tolist() == pytest.approx([0, 2010])
    assert torch.autograd.grad(losses.sum(), chosen)[0].tolist() == pytest.approx([0, -0.1])


def test_the_sft_term_can_leave_out_hallucinated_answers(tiny_model, tmp_path, capsys):
    settings = {"loss_type": ["sft"], "pairs_per_step": 12, "num_train_epochs": 2}
    factual = [row for row in ROWS if min(row["h_w"], row["h_l"]) == 0]
    expected = update(
        oracle(tiny_model(), tmp_path, factual, loss_type=["sft"], per_device_train_batch_size=9, num_train_epochs=2)
    )
    assert_same(update(ours(tiny_model(), tmp_path, ROWS, sft_answers="factual", **settings)), expected)
    assert "hallucinated answer" not in capsys.readouterr().err
    ours(tiny_model(), tmp_path, ROWS, **settings)
    assert "trains on a hallucinated answer in 3 comparisons" in capsys.readouterr().err


def test_a_step_without_a_factual_answer_has_no_sft_term(tiny_model, tmp_path):
    trainer = ours(tiny_model(), tmp_path, ROWS[3::4], loss_type=["sigmoid", "sft"], sft_answers="factual")
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)

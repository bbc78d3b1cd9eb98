"""Which rows share a step, and when a run stops early."""

import numpy as np
import pytest

from factual_dpo.errors import UserError
from factual_dpo.runs.folders import RunFolder
from factual_dpo.training.run import train_recipe
from factual_dpo.training.steps import draw_clustered_steps
from tests import tiny
from tests.training.jobs import job, saved_weights
from tests.training.trainers import ours

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(20))
def test_drawing_by_kin_takes_each_row_once_in_full_steps(seed):
    draw = np.random.default_rng(seed)
    sizes, rows_per_step = draw.integers(1, 12, draw.integers(1, 8)), int(draw.integers(1, 6))
    steps = draw_clustered_steps(np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1]), rows_per_step, seed)
    assert sorted(np.concatenate(steps)) == list(range(sizes.sum()))
    assert {len(step) for step in steps[:-1]} <= {rows_per_step} and 0 < len(steps[-1]) <= rows_per_step


def test_questions_on_one_passage_share_a_step_which_reads_it_once(tiny_model, tmp_path):
    passages = [f"{word} " * 60 for word in ("river", "stone", "king")]
    rows = [row | {"prompt": passages[n % 3] + row["prompt"]} for n, row in enumerate(tiny.make_pairs(12))]

    def computed(**settings):
        steps = ours(tiny_model(), tmp_path, rows, **settings).get_train_dataloader()
        return sum(placed.pack.computed_tokens for step in steps for placed in step.packs)

    assert computed(group_by_prefix=True) <= computed() - 3 * 60


@pytest.fixture
def overfitting(tiny_model, tmp_path):
    """Validation prefers the answers that training rejects, so each step makes it worse."""

    def make(name, **changes):
        settings = job(tiny_model(), tmp_path, name, early_stopping_patience=2, eval_steps=1, max_steps=9) | changes
        for split, (chosen, rejected) in {"train": ("Rome", "Paris"), "validation": ("Paris", "Rome")}.items():
            answers = {"chosen": chosen, "rejected": rejected, "h_w": 0, "h_l": 1}
            rows = [row | answers for row in tiny.make_pairs(10, seed=len(split))]
            tiny.write_jsonl(tmp_path / "pairs" / f"{split}.jsonl", rows)
        return settings

    return make


def test_early_stopping_keeps_the_best_weights(overfitting, tmp_path):
    summary = train_recipe(**overfitting("early", save_total_limit=1))
    assert (summary["steps"], summary["best_step"]) == (3, 1)
    train_recipe(**overfitting("one-step", early_stopping_patience=None, max_steps=1))
    assert saved_weights(tmp_path / "early").equal(saved_weights(tmp_path / "one-step"))


@pytest.mark.parametrize("last_saved", [2, 3])
def test_a_resumed_run_stops_where_it_would_have(overfitting, tmp_path, monkeypatch, last_saved):
    from factual_dpo.training.callbacks import EarlyStopping

    def cut_off(self, args, state, *_, **__):
        if state.global_step == last_saved:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EarlyStopping, "on_save", cut_off)
        train_recipe(**overfitting("resumed"))
    assert not RunFolder(tmp_path / "resumed").finished
    summaries = [train_recipe(**overfitting(name)) for name in ("resumed", "whole")]
    assert [(summary["steps"], summary["best_step"]) for summary in summaries] == [(3, 1)] * 2
    assert saved_weights(tmp_path / "resumed").equal(saved_weights(tmp_path / "whole"))


def test_early_stopping_needs_validation_rows(overfitting, tmp_path):
    settings = overfitting("run", validation_size=0, test_size=0, dataset_name=str(tmp_path / "pairs/train.jsonl"))
    with pytest.raises(UserError, match="needs validation rows"):
        train_recipe(**settings)

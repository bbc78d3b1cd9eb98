import inspect

import pytest
from trl import DPOTrainer

from factual_dpo import FactualDPOConfig, FactualDPOTrainer, UserError
from factual_dpo.recipes.unsupported import NEVER_CALLED
from factual_dpo.training.loop import StepLoop
from tests import tiny
from tests.training.trainers import SETTINGS, chat, ours

# An override that its library no longer calls would fail silently. These are the ones that we rely on.
OVERRIDDEN = {
    "_get_grad_norm": "model grad_norm",
    "_get_num_items_in_batch": "batch_samples device",
    "_get_output_dir": "trial",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_prepare_dataset": "dataset processing_class args dataset_name",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_track_num_input_tokens": "inputs",
}


def test_the_list_is_whole():
    names = {
        name for kind in (StepLoop, FactualDPOTrainer) for name, it in vars(kind).items() if inspect.isfunction(it)
    }
    assert {name for name in names if name[0] == "_" != name[1] and hasattr(DPOTrainer, name)} == set(OVERRIDDEN)


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_the_libraries_still_have_and_call_it(name):
    assert list(inspect.signature(getattr(DPOTrainer, name)).parameters)[1:] == OVERRIDDEN[name].split()
    assert any(f"self.{name}(" in inspect.getsource(inspect.getmodule(kind)) for kind in DPOTrainer.__mro__[:-1])


REFUSED = {name for names in NEVER_CALLED.values() for name in names.split()}
# A plain run does not call these, but the user does, or an option that we honour.
ON_REQUEST = """
    end get_learning_rates get_num_trainable_parameters get_optimizer_group log_metrics metrics_format pop_callback
    predict remove_callback save_metrics save_state hyperparameter_search call_model_init _tune_save_checkpoint
    push_to_hub init_hf_repo _push_from_checkpoint _mixed_mesh_grad_norm _issue_warnings_after_load
    _defer_fsdp_gradient_reduction
"""


def test_an_override_is_refused_exactly_where_a_run_would_not_call_it(tiny_model, tmp_path, monkeypatch):
    uncalled = set()

    def watch(name, method):
        def watched(*args, **kwargs):
            uncalled.discard(name)
            return method(*args, **kwargs)

        uncalled.add(name)
        is_static = isinstance(inspect.getattr_static(FactualDPOTrainer, name), staticmethod)
        monkeypatch.setattr(FactualDPOTrainer, name, staticmethod(watched) if is_static else watched)

    for name, _ in inspect.getmembers(DPOTrainer, inspect.isfunction):
        watch(name, getattr(FactualDPOTrainer, name))
    methods = set(uncalled)
    job = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    job |= {"max_grad_norm": 1.0, "trainer_options": {"eval_dataset": chat(tiny.make_pairs(2))}}
    trainer = ours(tiny_model(), tmp_path, **job)
    trainer.train()
    trainer.train(tmp_path / "checkpoint-1")
    trainer.evaluate()
    assert uncalled - set(ON_REQUEST.split()) == REFUSED & methods


@pytest.mark.parametrize("name", ["compute_loss", "compute_ref_log_probs", "dpo_loss", "compute_loss_func"])
def test_it_is_refused_in_a_subclass_or_mixin_before_weights_load(tmp_path, name):
    own = {name: lambda *_: None}
    mixin, of_trl = type("Mixin", (), own), type("OfTrl", (DPOTrainer,), own)
    for bases, body in [
        ((FactualDPOTrainer,), own),
        ((mixin, FactualDPOTrainer), {}),
        ((FactualDPOTrainer, of_trl), {}),
    ]:
        with pytest.raises(UserError, match=f"`{name}`"):
            type("Mine", bases, body)("absent", args=FactualDPOConfig(tmp_path, **SETTINGS))


def test_it_is_refused_as_an_argument_or_on_the_instance(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"`compute_loss_func`.*loss_type"):
        ours("absent", tmp_path, trainer_options={"compute_loss_func": print})
    trainer = ours(tiny_model(), tmp_path)
    trainer.compute_loss = print
    for start in (trainer.train, lambda: trainer.evaluate(trainer.train_dataset)):
        with pytest.raises(UserError, match=r"`compute_loss`.*loss_type"):
            start()


def test_a_subclass_may_override_what_is_called(tiny_model, tmp_path):
    losses = []

    class Watching(FactualDPOTrainer):
        def training_step(self, *args):
            losses.append(super().training_step(*args))
            return losses[-1]

    args = FactualDPOConfig(tmp_path, **SETTINGS)
    Watching(tiny_model(), args=args, train_dataset=chat(tiny.make_pairs(8))).train()
    assert len(losses) == 2

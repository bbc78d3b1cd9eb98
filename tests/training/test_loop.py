import inspect

import pytest
from trl import DPOTrainer

from factual_dpo import FactualDPOTrainer
from factual_dpo.training.loop import StepLoop

# An override that its library no longer calls would fail silently. These are the ones that we rely on.
OVERRIDDEN = {
    "_get_grad_norm": "model grad_norm",
    "_get_num_items_in_batch": "batch_samples device",
    "_get_output_dir": "trial",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_precompute_ref_logps": "dataset name batch_size",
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

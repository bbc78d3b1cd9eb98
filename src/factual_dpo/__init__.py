"""DPO with a factuality margin. The names in `__all__` are the public interface; every submodule is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from factual_dpo.hub_kernels import decline_hub_kernel

if TYPE_CHECKING:
    from factual_dpo.data.audit import audit_pairs as audit_pairs
    from factual_dpo.data.loading import load_pairs as load_pairs
    from factual_dpo.errors import UserError as UserError
    from factual_dpo.evaluation.run import evaluate as evaluate
    from factual_dpo.export.run import export as export
    from factual_dpo.improve.run import improve_model as improve_model
    from factual_dpo.labelling.aggregate import aggregate_scores as aggregate_scores
    from factual_dpo.labelling.corrupt import corrupt_answers as corrupt_answers
    from factual_dpo.labelling.label import label_pairs as label_pairs
    from factual_dpo.labelling.pairs import build_pairs as build_pairs
    from factual_dpo.labelling.score import score_file as score_file
    from factual_dpo.losses import Compared as Compared
    from factual_dpo.recipes.trainer_config import FactualDPOConfig as FactualDPOConfig
    from factual_dpo.report.build import build_report as build_report
    from factual_dpo.sweep.run import run_sweep as run_sweep
    from factual_dpo.sweep.status import sweep_status as sweep_status
    from factual_dpo.sweep.sync import sync_runs as sync_runs
    from factual_dpo.training.run import train_recipe as train_recipe
    from factual_dpo.training.trainer import FactualDPOTrainer as FactualDPOTrainer

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Compared": "losses",
    "FactualDPOConfig": "recipes.trainer_config",
    "FactualDPOTrainer": "training.trainer",
    "UserError": "errors",
    "aggregate_scores": "labelling.aggregate",
    "audit_pairs": "data.audit",
    "build_pairs": "labelling.pairs",
    "build_report": "report.build",
    "corrupt_answers": "labelling.corrupt",
    "evaluate": "evaluation.run",
    "export": "export.run",
    "improve_model": "improve.run",
    "label_pairs": "labelling.label",
    "load_pairs": "data.loading",
    "run_sweep": "sweep.run",
    "score_file": "labelling.score",
    "sweep_status": "sweep.status",
    "sync_runs": "sweep.sync",
    "train_recipe": "training.run",
}
__all__ = list(_HOMES)

decline_hub_kernel()
# Python names a subpackage here when it first loads it. This one would then hide the function of the same name.
import_module(f"{__name__}.export")
del globals()["export"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

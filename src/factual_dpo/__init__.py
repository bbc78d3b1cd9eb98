"""DPO with a factuality margin. The names in `__all__` are the public interface; every submodule is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from factual_dpo.data.pairs import load_pairs as load_pairs
    from factual_dpo.training.config import FactualDPOConfig as FactualDPOConfig
    from factual_dpo.training.trainer import FactualDPOTrainer as FactualDPOTrainer

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "FactualDPOConfig": "training.config",
    "FactualDPOTrainer": "training.trainer",
    "load_pairs": "data.pairs",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

"""The model, tokenizer and data that a recipe names."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from factual_dpo.data.splits import load_splits
from factual_dpo.errors import UserError
from factual_dpo.inference.fetching import explained_loading, fetch_model

if TYPE_CHECKING:
    from datasets import Dataset

DEMO_DATA = "demo"
# The keys that decide which pairs a run trains on, and which it holds out.
DATA_KEYS = ["dataset_name", "dataset_config", "dataset_train_split", "dataset_columns", "apply_chat_template"]
DATA_KEYS += ["split_seed", "validation_size", "test_size", "max_train_pairs"]


def data_source(recipe: Mapping[str, Any]) -> str:
    name = recipe["dataset_name"]
    return str(Path(__file__).parents[1] / "demo_data") if name == DEMO_DATA else str(Path(name).expanduser())


def load_recipe_splits(recipe: Mapping[str, Any]) -> dict[str, "Dataset"]:
    splits = load_splits(
        data_source(recipe),
        split_seed=recipe["split_seed"],
        config=recipe["dataset_config"],
        columns=recipe["dataset_columns"],
        apply_chat_template=recipe["apply_chat_template"],
        train_split=recipe["dataset_train_split"],
        validation_size=recipe["validation_size"],
        test_size=recipe["test_size"],
    )
    if limit := recipe["max_train_pairs"]:
        splits["train"] = splits["train"].take(min(limit, len(splits["train"])))
    return splits


def load_model_config(recipe: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig

    name = recipe["model_name_or_path"]
    if (Path(name) / "adapter_config.json").exists():
        raise UserError(
            f"`model_name_or_path` is an adapter: {name}. Merge it first, with `factual-dpo export --merge`; "
            "or, in Python, pass the PeftModel to FactualDPOTrainer."
        )
    with explained_loading(name, "`model_name_or_path`"):
        return AutoConfig.from_pretrained(name, **_hub_options(recipe))


def load_tokenizer(recipe: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer

    with explained_loading(recipe["model_name_or_path"], "`model_name_or_path`"):
        return AutoTokenizer.from_pretrained(recipe["model_name_or_path"], **_hub_options(recipe))


def fetch_inputs(recipe: Mapping[str, Any]) -> None:
    """Download all that the run needs, for a job that has no network."""
    load_model_config(recipe)
    load_tokenizer(recipe)
    load_recipe_splits(recipe)
    fetch_model(recipe["model_name_or_path"], recipe["model_revision"])


def _hub_options(recipe: Mapping[str, Any]) -> dict[str, Any]:
    return {"revision": recipe["model_revision"], "trust_remote_code": recipe["trust_remote_code"]}

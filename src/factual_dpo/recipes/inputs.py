"""The model's config, the tokenizer and the data that a recipe names."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from factual_dpo.bundled import bundled
from factual_dpo.data.splits import load_splits
from factual_dpo.data.token_cache import count_columns, span_columns, splits_hash, training_columns
from factual_dpo.data.tokens import TokenizedGroups, tokenize_groups
from factual_dpo.recipes.recipe import Recipe

if TYPE_CHECKING:
    from datasets import Dataset

DEMO_DATA = "demo"
_CALLED = "`model_name_or_path`"


def data_source(name: str) -> str:
    return str(bundled("examples/pairs") if name == DEMO_DATA else Path(name).expanduser())


class Inputs:
    """Each is read on first use, and only once."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._model = recipe.model.ref()

    @cached_property
    def model_config(self) -> Any:
        return self._model.config(_CALLED)

    @cached_property
    def tokenizer(self) -> Any:
        return self._model.tokenizer(_CALLED)

    @cached_property
    def splits(self) -> dict[str, "Dataset"]:
        keys = self._recipe.data
        splits = load_splits(
            list(map(data_source, keys.names)),
            split_seed=keys.split_seed,
            by_question=keys.split_by_question is not False,
            config=keys.dataset_config,
            columns=keys.dataset_columns,
            apply_chat_template=keys.apply_chat_template,
            train_split=keys.dataset_train_split,
            validation_size=keys.validation_size,
            test_size=keys.test_size,
            partly_labelled=self._recipe.loss.preference_weight is not None,
        )
        if keys.max_train_pairs:
            splits["train"] = splits["train"].take(min(keys.max_train_pairs, len(splits["train"])))
        return splits

    @cached_property
    def data_hash(self) -> str:
        """Of all that training reads in the splits, wherever their files lie."""
        return splits_hash(self.splits, training_columns)

    @cached_property
    def spans_hash(self) -> str:
        """Apart, because a pair's spans change a run only where it masks."""
        return splits_hash(self.splits, span_columns)

    @cached_property
    def counts_hash(self) -> str:
        """And its counts of false claims only where they are priced."""
        return splits_hash(self.splits, count_columns)

    def tokenized(self, split: str) -> TokenizedGroups:
        recipe = self._recipe
        return tokenize_groups(
            self.splits[split],
            self.tokenizer,
            max_length=recipe.tokens.max_length,
            chat_template_kwargs=recipe.tokens.chat_template_kwargs,
            cache_dir=recipe.operation.cache_dir,
            num_proc=recipe.operation.dataset_num_proc,
            order=recipe.loss.order if split == "train" else recipe.loss.order.held_out,
        )

    def fetch(self) -> None:
        """Check and download all that the run needs, for a job that has no network."""
        _ = self.model_config, self.tokenizer, self.splits
        self._model.fetch()

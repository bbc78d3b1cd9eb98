"""The options of `label`, `pairs` and `pairs corrupt`."""

from typing import Self

from pydantic import model_validator

from factual_dpo.answers.options import GradingOptions, PromptOptions, ReviewOptions
from factual_dpo.answers.sampler import MAX_SAMPLES
from factual_dpo.models.settings import AtEndpoint
from factual_dpo.options import option
from factual_dpo.verifiers.settings import CHOICES, ChosenVerifier

_GROUPS = "Write rows with `answers`, in place of pairs."


class LabelOptions(ReviewOptions, GradingOptions):
    verifier: ChosenVerifier
    graded: bool = option(False, "Write 1 − score in place of 0 or 1.")
    min_label_gap: float = option(0.1, "Closer graded labels are a tie.", ge=0, le=1)
    groups: bool = option(False, _GROUPS)
    split: str = option("train", "The split of a folder or a Hub data set.")

    @model_validator(mode="after")
    def _grades_fit(self) -> Self:
        if self.graded and self.label_rule().name == "sum":
            raise ValueError("A graded label is 1 − score, and a sum can pass 1. Use another rule, or binary labels")
        return self


class SamplingOptions(GradingOptions, AtEndpoint):
    samples: int = option(4, "Answers for each row.", ge=1, le=MAX_SAMPLES)
    temperature: float = option(1.0, "Of those answers.", ge=0)
    max_new_tokens: int = option(512, "The longest answer.", ge=1)
    seed: int = option(0, "Another seed draws other answers.", ge=0)
    keep_cut_off: bool = option(False, "Keep answers that reach the limit.")
    groups: bool = option(False, _GROUPS)

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("At `temperature` 0 all of a prompt's samples are the same. Raise it")
        return self


class CorruptOptions(SamplingOptions):
    model: str
    verifier: ChosenVerifier


class PairsOptions(SamplingOptions, PromptOptions):
    model: str | None = option(None, "The model that answers, or that corrupts.")
    verifier: ChosenVerifier | None = None
    pairs_per_prompt: int = option(1, "At most so many.", ge=1)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.groups and self.pairs_per_prompt > 1:
            raise ValueError("A group holds all of a prompt's answers. Give `groups` or `pairs_per_prompt`, not both")
        if self.base_url and self.vllm_url:
            raise ValueError("Give `base_url`, for any chat endpoint, or `vllm_url`, not both")
        if (self.base_url or self.vllm_url) and not self.model:
            raise ValueError("`base_url` and `vllm_url` need `model`, the name of the model that answers there")
        if self.model and self.verifier is None:
            raise ValueError(f"Sampled answers need scores. Choose a `verifier`: {CHOICES}")
        if self.model and self.samples < 2:
            raise ValueError("A pair takes two answers, so `samples` must be at least 2")
        return self

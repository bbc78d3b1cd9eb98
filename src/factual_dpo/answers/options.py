"""The options that the commands which judge answers have in common."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, field_validator, model_validator

from factual_dpo.data.prompts import LONG_TEMPLATE, check_template
from factual_dpo.models.settings import Url
from factual_dpo.options import Options, option
from factual_dpo.storage import cache_folder
from factual_dpo.verifiers.interface import Verifier
from factual_dpo.verifiers.rules import DEFAULT_RULE, DEFAULT_THRESHOLD, RULES, THRESHOLD_FILE, Rule
from factual_dpo.verifiers.settings import ChosenVerifier, VerifierSettings, verifier_settings

Template = Annotated[str, AfterValidator(check_template)]


class GradingOptions(Options):
    rule: str | None = option(None, f"How step scores become one: {', '.join(RULES)}. By default {DEFAULT_RULE}.")
    threshold: float | None = option(None, f"The lowest score that is factual. By default {DEFAULT_THRESHOLD}.")
    threshold_file: Path | None = option(None, "The rule and threshold that `aggregate` chose.")
    columns: dict[str, str] | None = option(None, "Map a column name, as OURS=YOURS. May be repeated.")

    @field_validator("threshold_file")
    @classmethod
    def _file_in_folder(cls, given: Path | None) -> Path | None:
        path = given and given.expanduser()
        return path / THRESHOLD_FILE if path and path.is_dir() else path

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if self.threshold_file and (self.rule, self.threshold) != (None, None):
            raise ValueError("`threshold_file` names its own rule and threshold. Give it, or `rule` and `threshold`")
        self.label_rule()
        return self

    def label_rule(self) -> Rule:
        return Rule.read(self.threshold_file) if self.threshold_file else Rule.of(self.rule, self.threshold)


class PromptOptions(Options):
    prompt_template: Template | None = option(None, "How {question} and {evidence} become a prompt.")
    vllm_url: Url | None = option(None, "A vLLM server of the model, to sample from.")

    def template(self, verifier: VerifierSettings | None) -> str | None:
        """Only for a verifier of short answers is the model asked for a few words."""
        is_short = verifier is None or verifier.verifier_class.answer_tokens < Verifier.answer_tokens
        return self.prompt_template or (None if is_short else LONG_TEMPLATE)


class ReviewOptions(Options):
    review: Annotated[Path | None, AfterValidator(lambda path: path and path.expanduser())] = option(
        None, "Write a blind sample to this CSV; once you have judged it, your verdicts replace the verifier's."
    )
    review_size: int = option(100, "Answers in that sample.", ge=1)


class LogOptions(ReviewOptions, GradingOptions, PromptOptions):
    """For an assistant's logs, in `check` and `improve`."""

    verifier: ChosenVerifier
    max_new_tokens: int | None = option(None, "By default 48 for reader and reference, and else 256.", ge=1)

    @field_validator("verifier")
    @classmethod
    def _grounded(cls, settings: VerifierSettings) -> VerifierSettings:
        """With gold answers taken wherever a row has them, and with paths that are the same on every node."""
        if not settings.verifier_class.judges_facts:
            raise ValueError("it judges mathematics, not answers from passages. Use reader, judge, nli or reference")
        given: dict[str, Any] = settings.model_dump(exclude_defaults=True)
        if "use_gold" in settings.verifier_class.takes and not settings.verifier_class.uses_gold:
            given.setdefault("use_gold", True)
        if settings.loads_weights and (folder := Path(str(settings.model)).expanduser()).exists():
            given["model"] = folder.resolve()
        return verifier_settings(given | {"cache_dir": cache_folder(settings.cache_dir).resolve()})

    @property
    def answer_tokens(self) -> int:
        return self.max_new_tokens or self.verifier.verifier_class.answer_tokens

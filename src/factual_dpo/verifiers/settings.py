"""Which verifier to use, and how."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from factual_dpo.errors import UserError, describe_invalid
from factual_dpo.models.endpoint import check_base_url, checked_extra_body
from factual_dpo.models.files import model_fingerprint
from factual_dpo.store import content_key

DEFAULT_NLI_MODEL = "cross-encoder/nli-deberta-v3-small"
_DEFAULT_MODELS = {"nli": DEFAULT_NLI_MODEL, "reader": "google/flan-t5-base"}

VerifierChoice = str | Mapping[str, Any]  # a kind, or settings
Kind = Literal["prm", "nli", "judge", "reference", "reader"]
StepUnit = Literal["auto", "sentences", "paragraphs", "whole"]
PrmFamily = Literal["auto", "qwen", "math_shepherd", "rlhflow", "token_classifier"]
NliFamily = Literal["auto", "nli", "minicheck", "factcg"]
Match = Literal["auto", "math", "exact", "contains", "f1"]

_USED_BY = {  # a setting that another kind would ignore is refused
    "model": ("prm", "nli", "judge", "reader"),
    "steps": ("prm", "nli", "judge"),
    "base_url": ("judge", "reader"),
    "extra_body": ("judge", "reader"),
    "max_tokens": ("judge", "reader"),
    "use_gold": ("nli", "judge", "reader"),
    "nli_family": ("nli",),
    "chunk_sentences": ("nli",),
    "max_chunks": ("nli",),
    "prm_family": ("prm",),
    "match": ("reference",),
    "max_extra_words": ("reference", "reader"),
}
_SPEED_ONLY = {"batch_size", "concurrency", "timeout", "retries", "cache_dir", "trust_remote_code"}


class VerifierSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, coerce_numbers_to_str=True)

    kind: Kind
    model: str | None = None
    base_url: str | None = None
    extra_body: Any = None
    steps: StepUnit = "auto"
    use_gold: bool | None = None
    nli_family: NliFamily = "auto"
    chunk_sentences: int = Field(1, ge=1)
    max_chunks: int | None = Field(None, ge=1)
    prm_family: PrmFamily = "auto"
    match: Match = "auto"
    max_extra_words: int = Field(10, ge=0)
    max_tokens: int = Field(512, ge=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    batch_size: int = Field(16, ge=1)
    concurrency: int = Field(8, ge=1, le=1024)
    timeout: float = Field(120.0, gt=0)
    retries: int = Field(4, ge=0)
    cache_dir: Path | None = None
    cache_tag: str | None = None
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _fit_the_kind(self) -> Self:
        for name, kinds in _USED_BY.items():
            if self.kind not in kinds and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"the `{self.kind}` verifier takes no `{name}`; that is for {', '.join(kinds)}")
        self.model = self.model or (None if self.base_url else _DEFAULT_MODELS.get(self.kind))
        if self.kind != "reference" and not self.model:
            raise ValueError(f"the `{self.kind}` verifier needs a `model` (on the command line, --verifier_model)")
        if self.base_url:
            check_base_url(self.base_url)
        self.extra_body = checked_extra_body(self.extra_body, self.base_url)
        return self

    @property
    def needed_column(self) -> str | None:
        return {"nli": "evidence", "reader": "evidence", "reference": "answer"}.get(self.kind)

    @property
    def takes_gold(self) -> bool:
        """Whether a row's gold answer decides, where it has one."""
        return self.kind in ("reader", "reference") if self.use_gold is None else self.use_gold

    @property
    def reads_question(self) -> bool:
        """Such a verifier also says whether the evidence answers it."""
        return self.kind in ("reader", "judge")

    @property
    def loads_weights(self) -> bool:
        return self.kind != "reference" and not self.base_url

    def chat_options(self) -> dict[str, Any]:
        """How to run a chat model, in the words of `open_chat`."""
        return self.model_dump(include={*_SPEED_ONLY, "dtype", "cache_tag"})

    def fingerprint(self) -> str:
        """Changes whenever a score could."""
        weights = model_fingerprint(self.model) if self.model and self.loads_weights else self.model
        return content_key(weights, self.model_dump(exclude={"model", *_SPEED_ONLY}, exclude_defaults=True))


def verifier_settings(choice: VerifierChoice) -> VerifierSettings:
    given = {"kind": choice} if isinstance(choice, str) else dict(choice)
    try:
        return VerifierSettings.model_validate(given)
    except ValidationError as error:
        problems = [describe_invalid(problem, VerifierSettings.model_fields) for problem in error.errors()]
        raise UserError(f"Bad verifier settings: {' '.join(problems).replace('`kind`', '`verifier`')}") from None

"""Which verifiers there are, which one to use, and how."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from factual_dpo import import_paths
from factual_dpo.errors import did_you_mean, require_extra
from factual_dpo.models.ref import ModelRef
from factual_dpo.models.settings import SPEED_ONLY, ChatSettings
from factual_dpo.options import TextOrFile, option
from factual_dpo.store import content_key
from factual_dpo.verifiers.encoder import fitted_key
from factual_dpo.verifiers.interface import Verifier

# By import path, so that only the one in use loads its libraries.
VERIFIERS = {
    "reader": "factual_dpo.verifiers.reader:ReaderVerifier",
    "nli": "factual_dpo.verifiers.nli:NliVerifier",
    "spans": "factual_dpo.verifiers.spans:SpanVerifier",
    "judge": "factual_dpo.verifiers.judge:JudgeVerifier",
    "reference": "factual_dpo.verifiers.reference:ReferenceVerifier",
    "prm": "factual_dpo.verifiers.prm:PrmVerifier",
}
_FOR_A_FUNCTION = "factual_dpo.verifiers.function:FunctionVerifier"
CHOICES = f"{', '.join(VERIFIERS)}, or a function of yours as package.module:function"
_OF_ALL = {*SPEED_ONLY, "kind", "cache_tag", "dtype", "trust_remote_code"}
_class_at, _version_of = functools.cache(import_paths.load), functools.cache(import_paths.source_key)


class VerifierSettings(ChatSettings):
    kind: str = option(..., f"{CHOICES}.")
    model: str | None = option(None, "A Hub id, a folder, or a name at the endpoint. reader, nli and spans have one.")
    steps: Literal["auto", "sentences", "paragraphs", "whole"] = option(
        "auto", "sentences, paragraphs or whole. By default the row's own, or the verifier's usual."
    )
    use_gold: bool | None = option(None, "Let a row's gold `answer` decide (on for reader, and in check and improve).")
    nli_family: Literal["auto", "nli", "minicheck", "factcg"] = option(
        "auto", "nli: nli, minicheck or factcg. By default, by the model's name."
    )
    chunk_sentences: int = option(1, "nli: sentences of evidence read together.", ge=1)
    max_chunks: int | None = option(None, "nli: read only the chunks that share the most words with a step.", ge=1)
    prm_family: Literal["auto", "qwen", "math_shepherd", "rlhflow", "token_classifier"] = option(
        "auto", "prm: qwen, math_shepherd, rlhflow or token_classifier. By default it is detected."
    )
    match: Literal["auto", "math", "exact", "contains", "f1"] = option(
        "auto", "reference: math, exact, contains or f1. By default math for a boxed answer, else by meaning."
    )
    max_extra_words: int = option(10, "reference, reader: words that may be copied beside the right answer.", ge=0)
    max_tokens: int | None = option(None, "judge: the longest reply. By default it grows with the answer.", ge=1)
    rubric: TextOrFile | None = option(None, "judge: rules of your own, as text or as the name of a file.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "float32, bfloat16 or float16. By default bfloat16 on a GPU, and float32 on a CPU."
    )
    trust_remote_code: bool = option(False, "Run the model's own code.")

    @model_validator(mode="before")
    @classmethod
    def _with_default_model(cls, given: Any) -> Any:
        given = {"kind": given} if isinstance(given, str) else given
        if isinstance(given, Mapping) and not (given.get("model") or given.get("base_url")):
            path = VERIFIERS.get(str(given.get("kind")))
            return {**given, "model": _class_at(path).default_model if path else None}
        return given

    @field_validator("kind")
    @classmethod
    def _known(cls, kind: str) -> str:
        if kind not in VERIFIERS and not import_paths.is_import_path(kind):
            raise ValueError(f"there is no verifier `{kind}`.{did_you_mean(kind, VERIFIERS)} Choose {CHOICES}")
        return kind

    @model_validator(mode="after")
    def _fit_the_kind(self) -> Self:
        for name in sorted(self.model_dump(exclude_defaults=True).keys() - _OF_ALL - self.verifier_class.takes):
            takers = [kind for kind, path in VERIFIERS.items() if name in _class_at(path).takes]
            raise ValueError(f"the `{self.kind}` verifier takes no `{name}`; that is for {', '.join(takers)}")
        if "model" in self.verifier_class.takes and not self.model:
            raise ValueError(f"the `{self.kind}` verifier needs a `model` (on the command line, --verifier_model)")
        return self

    @property
    def is_users_code(self) -> bool:
        return self.kind not in VERIFIERS

    @property
    def verifier_class(self) -> type[Verifier]:
        return _class_at(VERIFIERS.get(self.kind, _FOR_A_FUNCTION))

    @property
    def takes_gold(self) -> bool:
        """Whether a row's gold answer decides, where it has one."""
        return self.verifier_class.uses_gold if self.use_gold is None else self.use_gold

    @property
    def loads_weights(self) -> bool:
        return bool(self.model) and not self.base_url

    def model_ref(self, device: str | None = None, name: str | None = None) -> ModelRef:
        """The verifier's model, or another that runs as it does."""
        return ModelRef.of(name or str(self.model), self.dtype, trust_remote_code=self.trust_remote_code, device=device)

    @property
    def identity(self) -> str:
        """Of what the user chose: the weights, or their own code, and each setting that can change a score."""
        weights = ModelRef(str(self.model)).content if self.loads_weights else self.model
        chosen = self.model_dump(exclude={"model", "trust_remote_code", *SPEED_ONLY}, exclude_defaults=True)
        return content_key(import_paths.source_key(self.kind) if self.is_users_code else weights, chosen)

    @property
    def key(self) -> str:
        """Changes whenever a score could. The version is that of the verifier's source and fitted weights."""
        fitted = fitted_key() if self.verifier_class.helpers_for(self) else None
        return content_key(self.identity, _version_of(VERIFIERS.get(self.kind, _FOR_A_FUNCTION)), fitted)

    def fetch(self) -> None:
        """What it needs, ahead of a job that is another process, and has no network."""
        if self.is_users_code:
            import_paths.require_importable_by_jobs(verifier_settings(self).kind)
        elif self.base_url:
            require_extra("openai", "label")
        elif self.model:
            self.model_ref().fetch()
        for name in self.verifier_class.helpers_for(self):
            ModelRef(name).fetch()


VerifierChoice = str | Mapping[str, Any] | VerifierSettings  # a kind, or settings


def verifier_settings(choice: VerifierChoice) -> VerifierSettings:
    """For a choice that the user has made. Their own code is imported now, so that its faults come before any work."""
    if not isinstance(choice, VerifierSettings):
        choice = VerifierSettings.of({"kind": choice} if isinstance(choice, str) else choice)
    if choice.is_users_code:
        import_paths.load(choice.kind)
    return choice


ChosenVerifier = Annotated[VerifierSettings, BeforeValidator(verifier_settings)]

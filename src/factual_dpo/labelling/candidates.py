"""The answers that `pairs` and `pairs corrupt` have a model write: whole, distinct, and never a failed call."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.models.chat import open_chat
from factual_dpo.models.endpoint import checked_extra_body
from factual_dpo.models.replies import Prompt, Sampling
from factual_dpo.verifiers.settings import VerifierSettings

MAX_SAMPLES = 1024


@dataclass(frozen=True)
class Writer:
    model: str
    base_url: str | None
    extra_body: Any
    sampling: Sampling
    keep_cut_off: bool
    vllm_url: str | None = None

    def __post_init__(self) -> None:
        sampling = self.sampling
        if not 1 <= sampling.samples <= MAX_SAMPLES:
            raise UserError(f"`samples` is {sampling.samples}. It must be from 1 to {MAX_SAMPLES}.")
        if sampling.max_tokens < 1 or not sampling.temperature >= 0 or sampling.seed < 0:
            raise UserError("`max_new_tokens` must be at least 1, and `temperature` and `seed` at least 0.")
        if sampling.temperature == 0 and sampling.samples > 1:
            raise UserError("At `temperature` 0 all of a prompt's samples are the same. Raise it.")
        if self.base_url and self.vllm_url:
            raise UserError("Give `base_url`, for any chat endpoint, or `vllm_url`, not both.")
        checked_extra_body(self.extra_body, self.base_url)

    def draw(
        self, rows: Sequence[Row], prompts: Sequence[Prompt], settings: VerifierSettings, skipped: Counter[str]
    ) -> tuple[list[list[str]], list[Row]]:
        """Each row's distinct answers, and a row for each call that failed. Other losses are counted in `skipped`."""
        served: dict[str, Any] = {"base_url": self.base_url, "vllm_url": self.vllm_url}
        served["extra_body"] = checked_extra_body(self.extra_body, self.base_url)
        # The model lives only in here, so that the verifier gets its memory.
        chat = open_chat(self.model, **served, **settings.chat_options())
        answers: list[list[str]] = []
        failed: list[Row] = []
        for row, replies in zip(rows, chat.sample(prompts, self.sampling, title="Sampling"), strict=True):
            texts = []
            for reply in replies:
                if reply.text is None:
                    failed.append(row | {"response": None, "score_error": f"sampling: {reply.error}"})
                elif not reply.finished and not (self.keep_cut_off and reply.text):  # it would teach stopping early
                    skipped["an answer was cut off (raise `max_new_tokens`, or set `keep_cut_off`)"] += 1
                else:
                    texts.append(reply.text.strip())
            answers.append(list(dict.fromkeys(texts)))
        return answers, failed

"""Answers from a model or an endpoint, for `pairs` and `pairs corrupt`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tqdm.auto import tqdm

from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.models.backend import Conversation, Reply
from factual_dpo.models.chat import open_chat
from factual_dpo.verifiers.settings import VerifierSettings

MAX_SAMPLES = 1024


@dataclass(frozen=True)
class Sampler:
    model: str
    base_url: str | None
    samples: int
    temperature: float
    max_new_tokens: int
    seed: int
    keep_cut_off: bool

    def __post_init__(self) -> None:
        if not 1 <= self.samples <= MAX_SAMPLES:
            raise UserError(f"`samples` is {self.samples}. It must be from 1 to {MAX_SAMPLES}.")
        if self.max_new_tokens < 1 or not self.temperature >= 0 or self.seed < 0:
            raise UserError("`max_new_tokens` must be at least 1, and `temperature` and `seed` at least 0.")
        if self.temperature == 0 and self.samples > 1:
            raise UserError("At `temperature` 0 all of a prompt's samples are the same. Raise it.")

    def draw(
        self,
        rows: Sequence[Row],
        conversations: Sequence[Conversation],
        settings: VerifierSettings,
        skipped: Counter[str],
    ) -> tuple[list[list[str]], list[Row]]:
        """Each row's distinct answers, and a row for each call that failed. Other losses are counted in `skipped`."""
        answers: list[list[str]] = []
        failed: list[Row] = []
        for row, replies in zip(rows, self._replies(conversations, settings), strict=True):
            texts = []
            for reply in replies:
                if reply.text is None:
                    failed.append(row | {"response": None, "score_error": f"sampling: {reply.error}"})
                elif not reply.finished and not self.keep_cut_off:  # it would teach stopping in mid-sentence
                    skipped["an answer was cut off (raise `max_new_tokens`, or set `keep_cut_off`)"] += 1
                else:
                    texts.append(reply.text.strip())
            answers.append(list(dict.fromkeys(texts)))
        return answers, failed

    def _replies(self, conversations: Sequence[Conversation], settings: VerifierSettings) -> list[list[Reply]]:
        """The model lives only in here, so that the verifier gets its memory."""
        chat = open_chat(self.model, base_url=self.base_url, **settings.chat_options())
        size = max(8 * (settings.concurrency if self.base_url else settings.batch_size) // self.samples, 1)
        replies: list[list[Reply]] = []
        with tqdm(total=len(conversations), desc="Sampling", unit="prompt") as progress:
            for start in range(0, len(conversations), size):
                replies += chat.sample(
                    conversations[start : start + size],
                    max_tokens=self.max_new_tokens,
                    temperature=self.temperature,
                    samples=self.samples,
                    seed=self.seed,
                )
                progress.update(len(replies) - start)
        return replies

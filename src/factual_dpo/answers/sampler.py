"""A model's answers to questions: here, at an endpoint or on vLLM. Each is cached as it arrives."""

from collections.abc import Mapping, Sequence
from typing import Any

from factual_dpo.answers.question import Question
from factual_dpo.models.chat import open_chat
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.models.replies import Reply, Sampling
from factual_dpo.models.settings import SPEED_ONLY, ChatSettings, Url
from factual_dpo.models.vllm import VllmServer
from factual_dpo.verifiers.settings import VerifierSettings

MAX_SAMPLES = 1024


class SamplerSettings(ChatSettings):
    """By default, one greedy answer."""

    max_new_tokens: int
    temperature: float = 0.0
    samples: int = 1
    seed: int = 0
    stop: tuple[str, ...] = ()
    batch_size: int = 32
    vllm_url: Url | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None  # a recipe's; a row's own go over them


class Sampler:
    """`Sampler(ModelRef.of(name), SamplerSettings(max_new_tokens=48)).draw(questions)` has each question's replies.

    A local model is released after each draw, so that a verifier gets its memory, unless a `loader` holds it.
    """

    def __init__(self, model: ModelRef, settings: SamplerSettings, loader: Loader | None = None) -> None:
        self._model, self._settings, self._loader = model, settings, loader

    @classmethod
    def beside(cls, verifier: VerifierSettings, model: str, **settings: Any) -> "Sampler":
        """A command's flags for precision, speed and the cache hold for its model as for its verifier."""
        shared = verifier.model_dump(include={*SPEED_ONLY, "cache_tag"})
        return cls(verifier.model_ref(name=model), SamplerSettings.of(shared | settings))

    def draw(self, questions: Sequence[Question], title: str = "Sampling") -> list[list[Reply]]:
        settings, loader = self._settings, self._loader or Loader()
        prompts = [question.prompt(settings.chat_template_kwargs) for question in questions]
        sampling = Sampling(
            settings.max_new_tokens, settings.temperature, settings.samples, settings.seed, stop=settings.stop
        )
        url = settings.vllm_url
        chat = VllmServer(url, self._model, settings) if url else open_chat(self._model, settings, loader)
        replies = chat.sample(prompts, sampling, title=title)
        if loader is not self._loader:
            loader.release()
        return replies

"""A model's answers to questions: here, at an endpoint or on vLLM. Each is cached as it arrives."""

from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from factual_dpo.answers.question import Question
from factual_dpo.answers.workers import Devices, slice_of
from factual_dpo.models import gpus
from factual_dpo.models.chat import open_chat
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.models.replies import Prompt, Reply, Sampling
from factual_dpo.models.settings import SPEED_ONLY, ChatSettings, Url
from factual_dpo.models.vllm import VllmServer
from factual_dpo.verifiers.settings import VerifierSettings

MAX_SAMPLES = 1024
_PROMPTS_PER_PART = 256  # whatever the number of devices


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


_Part = tuple[ModelRef, SamplerSettings, Sequence[Prompt]]


class Sampler:
    """`Sampler(ModelRef.of(name), SamplerSettings(max_new_tokens=48)).draw(questions)` has each question's replies.

    A local model is released after each draw, so that a verifier gets its memory, unless a `loader` holds it.
    """

    def __init__(self, model: ModelRef, settings: SamplerSettings, loader: Loader | None = None) -> None:
        self._model, self._settings, self._loader = model, settings, loader
        gpus.leave_gpus_to(settings.vllm_url)  # for the verifier that reads these answers

    @classmethod
    def beside(cls, verifier: VerifierSettings, model: str, **settings: Any) -> "Sampler":
        """A command's flags for precision, speed and the cache hold for its model as for its verifier."""
        shared = verifier.model_dump(include={*SPEED_ONLY, "cache_tag"}, exclude_unset=True)
        return cls(verifier.model_ref(name=model), SamplerSettings.of(shared | settings))

    def draw(self, questions: Sequence[Question], title: str = "Sampling") -> list[list[Reply]]:
        loader = self._loader or Loader()
        if not self._loader:  # whoever holds one has several models, and spreads them all at once
            with Devices(loader, Loader) as devices:
                draw_ahead([(self, questions)], devices)
        replies = self._draw(self._prompts(questions), loader, title)
        if loader is not self._loader:
            loader.release()
        return replies

    def _prompts(self, questions: Sequence[Question]) -> list[Prompt]:
        return [question.prompt(self._settings.chat_template_kwargs) for question in questions]

    def _draw(self, prompts: Sequence[Prompt], loader: Loader, title: str | None) -> list[list[Reply]]:
        settings = self._settings
        sampling = Sampling(
            settings.max_new_tokens, settings.temperature, settings.samples, settings.seed, stop=settings.stop
        )
        url = settings.vllm_url
        chat = VllmServer(url, self._model, settings) if url else open_chat(self._model, settings, loader)
        return chat.sample(prompts, sampling, title=title)


def draw_ahead(
    wanted: Sequence[tuple[Sampler, Sequence[Question]]], devices: Devices[Loader], shard: str | None = None
) -> None:
    """Fill the cache of replies on all of this machine's GPUs, or fill one `shard` of it. `draw` then finds them."""
    local = [each for each in wanted if not (each[0]._settings.vllm_url or each[0]._settings.base_url)]
    if not local or not (shard or len(gpus.visible_devices()) > 1):
        return
    parts = [
        (sampler._model, sampler._settings, prompts[start : start + _PROMPTS_PER_PART])
        for sampler, questions in local
        for prompts in [sorted(sampler._prompts(questions), key=repr)]  # those that open alike stay together
        for start in range(0, len(prompts), _PROMPTS_PER_PART)
    ][slice_of(shard) if shard else slice(None)]
    if shard or len(parts) > 1:
        list(tqdm(devices.map(_draw_part, parts), "Answering", len(parts), unit="part"))


def _draw_part(loader: Loader, part: _Part) -> None:
    model, settings, prompts = part
    Sampler(model, settings)._draw(prompts, loader, None)

"""Chat replies from a model in this process."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.models.backend import Reply, Request, Sampling
from factual_dpo.models.files import model_fingerprint
from factual_dpo.models.generation import generate
from factual_dpo.models.loading import load_causal_lm
from factual_dpo.store import content_key


class LocalModel:
    def __init__(self, name: str, *, batch_size: int, dtype: str, device: str | None, trust_remote_code: bool) -> None:
        self.identity = content_key(model_fingerprint(name), dtype)
        self._name = name
        self._batch_size = batch_size
        self._options: dict[str, Any] = {"dtype": dtype, "device": device, "trust_remote_code": trust_remote_code}

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        model, tokenizer = load_causal_lm(self._name, **self._options)
        if not tokenizer.chat_template:
            raise UserError(f"The model `{self._name}` has no chat template. Name an instruction-tuned model.")
        return model, tokenizer

    def answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Callable[[int, Reply], None]) -> None:
        from factual_dpo.models.chat_template import prompt_token_ids

        model, tokenizer = self._loaded
        window = getattr(model.config, "max_position_embeddings", float("inf"))
        askers: dict[tuple[int, ...], list[int]] = {}
        for index, request in enumerate(requests):
            tokens = prompt_token_ids(tokenizer, [dict(message) for message in request.conversation])
            if len(tokens) + sampling.max_tokens > window:
                deliver(index, Reply(None, error=f"the prompt and reply do not fit the model's {window} tokens"))
            else:
                askers.setdefault(tuple(tokens), []).append(index)

        prompts = sorted(askers, key=len, reverse=True)
        prompts_per_batch = max(self._batch_size // sampling.samples, 1)
        for start in range(0, len(prompts), prompts_per_batch):
            batch = prompts[start : start + prompts_per_batch]
            answers = generate(
                model,
                tokenizer,
                [list(prompt) for prompt in batch],
                max_new_tokens=sampling.max_tokens,
                temperature=sampling.temperature,
                samples=sampling.samples,
                batch_size=self._batch_size,
                seed=sampling.seed,
            )
            for prompt, samples in zip(batch, answers, strict=True):
                for index in askers[prompt]:
                    sample = samples[requests[index].sample]
                    deliver(index, Reply(sample.text, sample.finished))

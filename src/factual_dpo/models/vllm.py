"""Answers from a vLLM server, which samples a large model many times as fast as we can.

It is sent token ids, so that the prompt is the one that training renders, whatever template the server has.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from factual_dpo.console import notice_once
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import TemplateFault, prompt_token_ids
from factual_dpo.models.endpoint import Endpoint, ending_of
from factual_dpo.models.ref import ModelRef
from factual_dpo.models.replies import Deliver, Prompt, Reply, Request, Sampling, by_prompt
from factual_dpo.models.settings import KEY_VARIABLE, ChatSettings
from factual_dpo.store import content_key

_FULL_SPEED = {"concurrency": 64, "timeout": 600.0, "retries": 2}
# vLLM would otherwise take these from the model's generation config.
_WHOLE_DISTRIBUTION = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class VllmServer(Endpoint):
    """The base of `model` must be what the server has loaded. An adapter is added to it while it is asked."""

    is_deterministic = True

    def __init__(self, url: str, model: ModelRef, settings: ChatSettings) -> None:
        self._files, self._tokenizer = model.files, model.tokenizer()
        self._name = self._files.base
        super().__init__(self._name, settings.model_copy(update=_FULL_SPEED | {"base_url": url}), "vllm", model.key)
        if model.four_bit:
            notice_once("It trains on 4-bit weights. The answers come from the weights as the server loaded them.")

    @cached_property
    def served_base(self) -> dict[str, Any]:
        """Its entry in the server's list of models. Another model's answers would pass for this one's."""
        served = [card for card in self._cards() if not card.get("parent")]
        for card in served:
            if _is_same_model(str(card.get("root") or card["id"]), self._files.base):
                return card
        names = ", ".join(f"`{card.get('root') or card['id']}`" for card in served) or "no model"
        raise UserError(
            f"{self._base_url} serves {names}, and the answers must come from `{self._files.base}`. Start it with: "
            f"vllm serve {self._files.base} --enable-lora"
        )

    def _answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Deliver) -> None:
        with self._adapter_loaded():
            super()._answer(requests, sampling, deliver)

    def _calls(self, requests: Sequence[Request]) -> list[list[Request]]:
        return by_prompt(requests)

    async def _ask(self, client: Any, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        try:
            tokens = self._tokens_of(requests[0].prompt)
        except TemplateFault as fault:
            return [Reply(None, error=str(fault))] * len(requests)
        window = self.served_base.get("max_model_len") or len(tokens) + sampling.max_tokens
        too_long = Reply(None, error=f"the prompt and reply do not fit the server's {window} tokens")
        if (room := min(sampling.max_tokens, window - len(tokens))) < 1:
            return [too_long] * len(requests)
        count = sampling.samples if sampling.temperature else 1  # it refuses several greedy answers
        completion = await client.completions.create(
            model=self._name,
            prompt=tokens,
            n=count,
            max_tokens=room,
            temperature=sampling.temperature,
            seed=int(content_key(sampling.seed, tokens)[:7], 16),
            extra_body=_WHOLE_DISTRIBUTION
            | {"stop_token_ids": [self._tokenizer.eos_token_id], "return_token_ids": True},
        )
        choices = {choice.index: self._reply_in(choice) for choice in completion.choices}
        replies = [choices[request.sample % count] for request in requests]
        return [too_long if room < sampling.max_tokens and not each.finished else each for each in replies]

    def _tokens_of(self, prompt: Prompt) -> list[int]:
        return prompt_token_ids(self._tokenizer, prompt.messages, prompt.options)

    def _reply_in(self, choice: Any) -> Reply:
        if (ending := ending_of(choice.finish_reason)).error:
            return ending
        body = choice.token_ids[:-1] if ending.finished else choice.token_ids
        return Reply(self._tokenizer.decode(body, skip_special_tokens=True), ending.finished, tokens=len(body))

    @contextmanager
    def _adapter_loaded(self) -> Iterator[None]:
        """Its name is its content, so the server cannot answer with an earlier adapter of the same folder."""
        self._name, adapter = self.served_base["id"], self._files.adapter
        if adapter is None:
            yield
            return
        self._name = f"factual-dpo-{self.identity[:16]}-{os.getpid()}"
        named = {"lora_name": self._name}
        status = self._send("POST", "load_lora_adapter", named | {"lora_path": str(adapter.resolve())}).status_code
        if status != 200:
            raise UserError(
                f"{self._base_url} did not load the adapter {adapter} (HTTP {status}). Start the server with "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, `--enable-lora` and a `--max-lora-rank` of at least the "
                "adapter's, where it can read that folder. Its log gives the cause."
            )
        try:
            yield
        finally:
            self._send("POST", "unload_lora_adapter", named)

    def _cards(self) -> list[dict[str, Any]]:
        response = self._send("GET", "models")
        try:
            return [card for card in response.json()["data"] if card["id"]]
        except (ValueError, LookupError, TypeError):
            raise UserError(
                f"{self._base_url} does not list its models (HTTP {response.status_code}). Check that the URL ends in "
                f"/v1, and any key in ${KEY_VARIABLE}."
            ) from None

    def _send(self, method: str, path: str, body: dict[str, str] | None = None) -> Any:
        import httpx2

        key = {"Authorization": f"Bearer {os.environ.get(KEY_VARIABLE, '').strip() or 'none'}"}
        try:
            url = f"{self._base_url.rstrip('/')}/{path}"
            return httpx2.request(method, url, json=body, headers=key, timeout=self._settings.timeout)
        except httpx2.TransportError:
            raise UserError(f"Cannot reach {self._base_url}. Start the server, or correct `vllm_url`.") from None


def _is_same_model(served: str, wanted: str) -> bool:
    if Path(wanted).is_dir():
        return Path(served).is_dir() and ModelRef(served).content == ModelRef(wanted).content
    return served == wanted or f"models--{wanted.replace('/', '--')}" in Path(served).parts  # as it names it offline

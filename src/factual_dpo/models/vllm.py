"""Answers from a vLLM server, which samples a large model many times as fast as we can.

It is sent token ids, so that the prompt is the one that training renders, whatever template the server has.
"""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from factual_dpo.console import notice_once
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import TemplateFault, prompt_token_ids
from factual_dpo.models.endpoint import Endpoint, ending_of
from factual_dpo.models.files import ModelFiles, adapter_config
from factual_dpo.models.ref import ModelRef
from factual_dpo.models.replies import Deliver, Prompt, Reply, Request, Sampling, by_prompt
from factual_dpo.models.settings import KEY_VARIABLE, ChatSettings, quoted
from factual_dpo.models.turn_end import stop_tokens
from factual_dpo.store import content_key

_FULL_SPEED = {"concurrency": 64, "timeout": 600.0, "retries": 2}
# vLLM would otherwise take these from the model's generation config.
_WHOLE_DISTRIBUTION = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_WHOLE_DISTRIBUTION |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that `--max-lora-rank` takes
_SHOWN_CHARACTERS = 300


class VllmServer(Endpoint):
    """The base of `model` must be what the server has loaded. An adapter is added to it while it is asked."""

    is_deterministic = True

    def __init__(self, url: str, model: ModelRef, settings: ChatSettings) -> None:
        self._files, self._tokenizer = model.files, model.tokenizer()
        self._name = self._files.base
        super().__init__(self._name, settings.model_copy(update=_FULL_SPEED | {"base_url": url}), "vllm", model.key)
        if model.four_bit:
            notice_once("It trains on 4-bit weights. The answers come from the weights as the server loaded them.")

    def check(self) -> None:
        """That the server has the base, and takes the adapter."""
        with self._adapter_loaded():
            pass

    @cached_property
    def served_base(self) -> dict[str, Any]:
        """Its entry in the server's list of models. Another model's answers would pass for this one's."""
        served = [card for card in self._cards() if not card.get("parent")]
        for card in served:
            if _is_same_model(card, self._files):
                return card
        names = ", ".join(f"`{card.get('root') or card['id']}`" for card in served) or "no model"
        raise UserError(
            f"{self._base_url} serves {names}, and the answers must come from `{_name_of(self._files)}`. "
            f"Start it with:\n{self._command}"
        )

    @property
    def _command(self) -> str:
        files = self._files
        rank = rank_of(adapter_config(files.adapter)) if files.adapter else None
        return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {shlex.join(serve_command(files.base, files.revision, rank))}"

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
        stops = stop_tokens(self._tokenizer, None, requests[0].prompt.options.get("chat_template"))
        completion = await client.completions.create(
            model=self._name,
            prompt=tokens,
            n=count,
            max_tokens=room,
            temperature=sampling.temperature,
            seed=int(content_key(sampling.seed, tokens)[:7], 16),
            extra_body=_WHOLE_DISTRIBUTION | {"stop_token_ids": stops, "return_token_ids": True},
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
        response = self._send("POST", "load_lora_adapter", named | {"lora_path": str(adapter.resolve())})
        if response.status_code != 200:
            reason = quoted(response.text, _SHOWN_CHARACTERS)
            raise UserError(
                f"{self._base_url} did not load the adapter {adapter} (HTTP {response.status_code}: {reason}). "
                f"Start the server where it can read that folder, with:\n{self._command}"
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


def rank_of(adapter: Mapping[str, Any]) -> int:
    """The highest in an adapter's config."""
    return int(max([adapter.get("r") or 1, *(adapter.get("rank_pattern") or {}).values()]))


def serve_command(base: str, revision: str | None, rank: int | None) -> list[str]:
    """A server does not list its revision, so the name says it."""
    command = ["vllm", "serve", base]
    if (name := _name_of(ModelFiles(base, revision))) != base:
        command += ["--revision", str(revision), "--served-model-name", name]
    if rank:
        command += ["--enable-lora", "--max-lora-rank", str(next((it for it in _LORA_RANKS if it >= rank), rank))]
    return command


def _name_of(files: ModelFiles) -> str:
    is_pinned = files.revision not in (None, "main") and not Path(files.base).is_dir()
    return f"{files.base}@{files.revision}" if is_pinned else files.base


def _is_same_model(card: Mapping[str, Any], wanted: ModelFiles) -> bool:
    served = str(card.get("root") or card["id"])
    if Path(wanted.base).is_dir():
        return Path(served).is_dir() and ModelRef(served).content == ModelRef(wanted.base).content
    parts = Path(served).parts  # offline, it names a snapshot's folder
    is_revision = _name_of(wanted) in (wanted.base, card["id"]) or wanted.revision in parts
    return is_revision and (served == wanted.base or f"models--{wanted.base.replace('/', '--')}" in parts)

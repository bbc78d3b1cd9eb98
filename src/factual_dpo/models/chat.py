"""The one way to have a model reply: `open_chat` for a name, `reply_locally` for weights that are already loaded."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import TemplateFault, prompt_token_ids
from factual_dpo.models.endpoint import Endpoint
from factual_dpo.models.files import load_tokenizer, locate, model_fingerprint
from factual_dpo.models.replies import Chat, Deliver, Prompt, Reply, Request, Sampling
from factual_dpo.models.vllm import VllmServer
from factual_dpo.storage import cache_folder

BATCHES_PER_CHUNK = 4  # enough prompts to fill batches well, and little to lose at a kill
THINKING_TOKENS = 8192


def open_chat(
    model: str,
    *,
    base_url: str | None = None,
    vllm_url: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    cache_dir: str | Path | None = None,
    cache_tag: str | None = None,
    concurrency: int = 8,
    timeout: float = 120.0,
    retries: int = 4,
    batch_size: int = 32,
    dtype: str = "auto",
    **loading: Any,
) -> Chat:
    """With either URL, `model` is served there. Without, it is loaded here, on the first reply that is not cached."""
    folder, tags = cache_folder(cache_dir) / "replies", [cache_tag] if cache_tag else []
    if base_url:
        return Endpoint(model, base_url, extra_body or {}, tags, folder, concurrency, timeout, retries)
    if vllm_url:
        hub = {name: loading[name] for name in ("revision", "trust_remote_code") if name in loading}
        return VllmServer(vllm_url, locate(model, hub.get("revision")), load_tokenizer(model, **hub), cache_dir)
    identity = [model_fingerprint(model), dtype, *tags]
    return LocalModel(model, identity, folder, batch_size, loading | {"dtype": dtype})


class LocalModel(Chat):
    is_deterministic = True

    def __init__(
        self, model: str, identity: Sequence[object], folder: Path, batch_size: int, loading: Mapping[str, Any]
    ) -> None:
        super().__init__(model, identity, folder)
        self._batch_size, self._loading = batch_size, loading

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from factual_dpo.models.loading import load_causal_lm

        model, tokenizer = load_causal_lm(self._model, **self._loading)
        if not tokenizer.chat_template:
            raise UserError(f"The model `{self._model}` has no chat template. Name an instruction-tuned model.")
        return model, tokenizer

    def _answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Deliver) -> None:
        askers: dict[str, list[Request]] = {}
        for request in requests:
            askers.setdefault(repr(request.prompt), []).append(request)
        groups = [askers[prompt] for prompt in sorted(askers)]  # prompts that open alike are read together
        size = max(BATCHES_PER_CHUNK * self._batch_size // max(sampling.samples // 2, 1), 1)
        for start in range(0, len(groups), size):
            chunk = groups[start : start + size]
            answers = reply_locally(*self._loaded, [group[0].prompt for group in chunk], sampling, self._batch_size)
            for group, replies in zip(chunk, answers, strict=True):
                for request in group:
                    deliver(request, replies[request.sample])


def reply_locally(
    model: Any, tokenizer: Any, prompts: Sequence[Prompt], sampling: Sampling, batch_size: int
) -> list[list[Reply]]:
    """Each prompt's replies. A prompt that this model cannot take fails alone."""
    from factual_dpo.models.generation import generate

    tokens, replies = {}, {}
    for index, prompt in enumerate(prompts):
        try:
            tokens[index] = prompt_token_ids(tokenizer, prompt.messages, prompt.options)
        except TemplateFault as fault:
            replies[index] = [Reply(None, error=str(fault))] * sampling.samples
    answers = generate(
        model,
        tokenizer,
        list(tokens.values()),
        max_new_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        samples=sampling.samples,
        batch_size=batch_size,
        seed=sampling.seed,
    )
    for index, samples in zip(tokens, answers, strict=True):
        replies[index] = [
            Reply(None, error=each.error) if each.error else Reply(each.text, each.finished, tokens=each.tokens)
            for each in samples
        ]
    return [replies[index] for index in range(len(prompts))]


def instructed(instructions: str, material: Mapping[str, Any]) -> Prompt:
    """Instructions and material travel in separate messages, and JSON keeps a text from closing its own field."""
    # Spelled as a JSON escape, a chat template's "<|im_end|>" cannot end the material's turn.
    content = json.dumps(material, ensure_ascii=False).replace("<|", "\\u003c|")
    return Prompt([{"role": "system", "content": instructions}, {"role": "user", "content": content}])


def ask_judge(
    chat: Chat, prompts: Sequence[Prompt], max_tokens: int, is_verdict: Callable[[int, str], bool], *, may_raise: bool
) -> list[Reply]:
    """Each prompt's whole reply without its reasoning, or a failure. `is_verdict` takes a prompt's index and that text.

    With `may_raise`, a judge that is still thinking at `max_tokens` is asked again, with room for it.
    """

    def ask(indices: Sequence[int], limit: int) -> dict[int, Reply]:
        def usable(place: int, reply: Reply) -> bool:
            return is_verdict(indices[place], _conclusion(reply).text or "")

        replies = chat.sample([prompts[index] for index in indices], Sampling(limit), usable=usable)
        return {index: reply for index, (reply,) in zip(indices, replies, strict=True)}

    replies = ask(range(len(prompts)), max_tokens)
    thinking = [
        index for index, each in replies.items() if not each.finished and (not each.text or "<think>" in each.text)
    ]
    if may_raise:
        for index, reply in ask(thinking, THINKING_TOKENS).items():
            error = f"{reply.error}, with room for {THINKING_TOKENS:,} tokens of thought; set `max_tokens`"
            replies[index] = Reply(None, error=error) if reply.text is None else reply
    return [_conclusion(reply) for reply in replies.values()]


def _conclusion(reply: Reply) -> Reply:
    if not reply.finished:
        return Reply(None, error="the reply was cut off; raise `max_tokens`")
    if reply.text is None:
        return reply
    return Reply(reply.text.rpartition("</think>")[2].partition("<think>")[0])  # a draft is no verdict

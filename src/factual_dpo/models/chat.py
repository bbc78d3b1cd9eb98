"""The one way to have a model reply, here or at an endpoint, and to ask one for its judgement."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from factual_dpo.models.chat_template import TemplateFault, prompt_token_ids
from factual_dpo.models.endpoint import Endpoint
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.models.replies import Chat, Deliver, Prompt, Reply, Request, Sampling, by_prompt
from factual_dpo.models.settings import ChatSettings

_BATCHES_PER_CHUNK = 4  # enough prompts to fill batches well, and little to lose at a kill
THINKING_TOKENS = 8192


def open_chat(model: ModelRef, settings: ChatSettings, loader: Loader | None = None) -> Chat:
    """Without a `base_url`, the model is loaded here, on the first reply that is not cached."""
    return Endpoint(model.name, settings) if settings.base_url else LocalModel(model, settings, loader or Loader())


class LocalModel(Chat):
    is_deterministic = True

    def __init__(self, model: ModelRef, settings: ChatSettings, loader: Loader) -> None:
        super().__init__(str(model.trained or model.name), settings, model.key)
        self._ref, self._loader = model, loader

    def _answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Deliver) -> None:
        groups = by_prompt(requests)
        size = max(_BATCHES_PER_CHUNK * self._settings.batch_size // max(sampling.samples // 2, 1), 1)
        for start in range(0, len(groups), size):
            chunk = groups[start : start + size]
            for group, replies in zip(chunk, self._replies([own[0].prompt for own in chunk], sampling), strict=True):
                for request in group:
                    deliver(request, replies[request.sample])

    def _replies(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Reply]]:
        """Each prompt's. A prompt that this model cannot take fails alone."""
        from factual_dpo.models.generation import generate

        model, tokenizer = self._loader.load(self._ref)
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
            batch_size=self._settings.batch_size,
            seed=sampling.seed,
        )
        replies.update(zip(tokens, answers, strict=True))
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

"""The one way to have a model reply, here or at an endpoint, and to ask one for its judgement."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from factual_dpo.models.chat_template import TemplateFault, prompt_token_ids
from factual_dpo.models.endpoint import Endpoint
from factual_dpo.models.json_replies import JsonReply
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.models.replies import Chat, Deliver, Prompt, Reply, Request, Sampling, by_prompt
from factual_dpo.models.settings import ChatSettings, quoted

_BATCHES_PER_CHUNK = 4  # enough prompts to fill batches well, and little to lose at a kill
THINKING_TOKENS = 8192
_SHOWN_CHARACTERS = 160

Read = TypeVar("Read")
Form = TypeVar("Form", bound=JsonReply)


def open_chat(model: ModelRef, settings: ChatSettings, loader: Loader | None = None) -> Chat:
    """Without a `base_url`, the model is loaded here, on the first reply that is not cached."""
    return Endpoint(model.name, settings) if settings.base_url else LocalModel(model, settings, loader or Loader())


class LocalModel(Chat):
    is_deterministic = True

    def __init__(self, model: ModelRef, settings: ChatSettings, loader: Loader) -> None:
        super().__init__(str(model.trained or model.name), settings, model.key)
        self._ref, self._loader = model, loader

    def _answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Deliver) -> None:
        from factual_dpo.models.generation import batch_size_for

        groups = by_prompt(requests)
        model, batch_size = self._loader.load(self._ref)[0], self._settings.batch_size
        if model.device.type == "cuda" and "batch_size" not in self._settings.model_fields_set:
            batch_size = batch_size_for(model)
        size = max(_BATCHES_PER_CHUNK * batch_size // max(sampling.samples // 2, 1), 1)
        for start in range(0, len(groups), size):
            chunk = groups[start : start + size]
            written = self._replies([own[0].prompt for own in chunk], sampling, batch_size)
            for group, replies in zip(chunk, written, strict=True):
                for request in group:
                    deliver(request, replies[request.sample])

    def _replies(self, prompts: Sequence[Prompt], sampling: Sampling, batch_size: int) -> list[list[Reply]]:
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
            batch_size=batch_size,
            seed=sampling.seed,
            stop_strings=sampling.stop,
            template=prompts[0].options.get("chat_template"),
        )
        replies.update(zip(tokens, answers, strict=True))
        return [replies[index] for index in range(len(prompts))]


def instructed(instructions: str, material: Mapping[str, Any]) -> Prompt:
    """Instructions and material travel in separate messages, and JSON keeps a text from closing its own field."""
    # Spelled as a JSON escape, a chat template's "<|im_end|>" cannot end the material's turn.
    content = json.dumps(material, ensure_ascii=False, default=str).replace("<|", "\\u003c|")
    return Prompt([{"role": "system", "content": instructions}, {"role": "user", "content": content}])


def ask_judge(
    chat: Chat,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    read: Callable[[int, str], Read],
    *,
    may_raise: bool,
    optional: bool = False,
) -> list[Read | str]:
    """What `read` makes of each prompt's index and its reply without the reasoning, or else why there is nothing.

    `read` raises a ValueError at a reply that is no verdict. With `may_raise`, a judge that is still thinking at the
    token limit is asked again, with room for it. `optional` is as in `Chat.sample`.
    """

    def reading(index: int, reply: Reply) -> Read | str:
        if not reply.finished:
            return "the reply was cut off; raise `max_tokens`"
        if reply.text is None:
            return str(reply.error)
        try:
            return read(index, text := _conclusion(reply.text))
        except ValueError as error:
            return f"the reply is no verdict ({error}): {quoted(text or reply.text, _SHOWN_CHARACTERS)}"

    def needs_room(reply: Reply) -> bool:
        """Hidden thoughts may also have left too little for the object that it began."""
        text = (reply.text or "").strip()
        return may_raise and not reply.finished and (not text or "<think>" in text or text.startswith(("{", "```")))

    def ask(indices: Sequence[int], limit: int, is_last: bool) -> dict[int, Reply]:
        def fault_of(place: int, reply: Reply) -> str | None:
            found = None if needs_room(reply) and not is_last else reading(indices[place], reply)
            return found if isinstance(found, str) else None

        asked = [prompts[index] for index in indices]
        replies = chat.sample(asked, replace(sampling, max_tokens=limit), fault_of=fault_of, optional=optional)
        return {index: reply for index, (reply,) in zip(indices, replies, strict=True)}

    replies, room = ask(range(len(prompts)), sampling.max_tokens, False), max(THINKING_TOKENS, 2 * sampling.max_tokens)
    for index, reply in ask([index for index, each in replies.items() if needs_room(each)], room, True).items():
        error = f"{reply.error}, with room for {room:,} tokens of thought; set `max_tokens`"
        replies[index] = Reply(None, error=error) if reply.text is None else reply
    return [reading(index, reply) for index, reply in replies.items()]


def ask_for_json(
    chat: Chat,
    prompts: Sequence[Prompt],
    form: type[Form],
    max_tokens: int | None,
    *,
    usual_tokens: Callable[[int], int] = lambda _: 1024,
    check: Callable[[int, Form], None] = lambda *_: None,
    optional: bool = False,
) -> list[Form | str]:
    """Each `instructed` prompt's reply in that form, or else why there is none.

    `max_tokens` is the user's limit, if they set one. `usual_tokens` and `check` take a prompt's index, and `check`
    raises a ValueError at a reply that does not fit its prompt.
    """

    def read(indices: Sequence[int], place: int, text: str) -> Form:
        check(indices[place], found := form.read(text, prompts[indices[place]].messages[-1]["content"]))
        return found

    limits = [max_tokens or usual_tokens(index) for index in range(len(prompts))]
    results: dict[int, Form | str] = {}
    for limit in sorted(set(limits)):
        indices = [index for index, own in enumerate(limits) if own == limit]
        asked, sampling = [prompts[index] for index in indices], Sampling(limit, schema=form.model_json_schema())
        found = ask_judge(chat, asked, sampling, partial(read, indices), may_raise=not max_tokens, optional=optional)
        results.update(zip(indices, found, strict=True))
    return [results[index] for index in range(len(prompts))]


def _conclusion(text: str) -> str:
    """A draft is no verdict. An object that opens the reply may quote the tags."""
    if text.lstrip().startswith(("{", "```")):
        return text
    return text.rpartition("</think>")[2].partition("<think>")[0]

"""What a chat model is asked and what it replies. A reply is stored the moment that it arrives; a failure never."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tqdm.auto import tqdm

from factual_dpo.errors import UserError
from factual_dpo.models.settings import ChatSettings
from factual_dpo.storage import cache_folder
from factual_dpo.store import Store, content_key, notice_reuse


@dataclass(frozen=True)
class Prompt:
    messages: Any  # a conversation; for a local model without a chat template, raw text
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, such as `tools`


@dataclass(frozen=True)
class Reply:
    text: str | None  # None where the call failed
    finished: bool = True  # False where the token limit cut it off
    error: str | None = None
    tokens: int | None = None  # without the end of the turn; a chat endpoint does not say
    steps: list[str] | None = None  # where a file gives them


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    samples: int = 1
    seed: int = 0
    schema: Mapping[str, Any] | None = None  # JSON Schema, for a server that can hold a reply to it
    stop: tuple[str, ...] = ()  # a local model ends with the token that completes one; the text is not cut


@dataclass(frozen=True)
class Request:
    key: str
    prompt: Prompt
    sample: int


Deliver = Callable[[Request, Reply], str | None]  # it returns what is wrong with the reply


class KeepsFailing(UserError):
    """So many calls in a row failed that no more are made."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


def by_prompt(requests: Sequence[Request]) -> list[list[Request]]:
    """Prompts that open alike follow each other, so that what they share is read once."""
    askers: dict[str, list[Request]] = {}
    for request in requests:
        askers.setdefault(repr(request.prompt), []).append(request)
    return [askers[prompt] for prompt in sorted(askers)]


class Chat(ABC):
    """A model, local or behind an endpoint. `identity` is all that decides its replies, apart from the request."""

    is_deterministic: bool

    def __init__(self, model: str, settings: ChatSettings, *identity: object) -> None:
        self._model, self._settings = model, settings
        self.identity = content_key(*filter(None, (*identity, settings.cache_tag)))
        self._folder = cache_folder(settings.cache_dir) / "replies"
        self._has_noticed = False

    @abstractmethod
    def _answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Deliver) -> None:
        """Call `deliver` for each request, as soon as its reply is there."""

    def sample(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        *,
        title: str | None = None,
        fault_of: Callable[[int, Reply], str | None] = lambda *_: None,
        optional: bool = False,
    ) -> list[list[Reply]]:
        """Each prompt's replies. The next run asks again where a call failed, or a reply had a fault.

        `fault_of` takes a prompt's index and a reply to it. With a `title`, progress is shown. An endpoint that keeps
        failing stops the command, unless the replies are `optional`: then the rest fail without a call.
        """
        asked = [[self._request(prompt, sample, sampling) for sample in range(sampling.samples)] for prompt in prompts]
        places = {request.key: index for index, requests in enumerate(asked) for request in requests}

        def lasts(key: str, reply: Reply) -> bool:
            return reply.text is not None and (
                self.is_deterministic or (reply.text != "" and not fault_of(places[key], reply))
            )

        def deliver(request: Request, reply: Reply) -> str | None:
            if lasts(request.key, reply):
                self._store.add({request.key: {"text": reply.text, "finished": reply.finished, "tokens": reply.tokens}})
            replies[request.key] = reply
            progress.update()
            return fault_of(places[request.key], reply)

        replies = {key: reply for key in places if lasts(key, reply := self._stored(key))}
        if replies and not self._has_noticed:
            self._has_noticed = True
            notice_reuse(f"Replies that were given before come from the cache, {self._folder}.", self._model)
        missing = {request.key: request for requests in asked for request in requests if request.key not in replies}
        if missing:
            with tqdm(total=len(places), initial=len(replies), desc=title, unit="reply", disable=not title) as progress:
                try:
                    self._answer(list(missing.values()), sampling, deliver)
                except KeepsFailing as fault:
                    if not optional:
                        raise
                    unasked = Reply(None, error=f"the endpoint kept failing: {fault.cause}")
                    replies = dict.fromkeys(missing, unasked) | replies
        return [[replies[request.key] for request in requests] for requests in asked]

    @cached_property
    def _store(self) -> Store:
        return Store.shared(self._folder / self.identity)

    def _request(self, prompt: Prompt, sample: int, sampling: Sampling) -> Request:
        own = {"conversation": prompt.messages, "sample": sample}
        own |= {"options": prompt.options} if prompt.options else {}
        own |= {"stop": sampling.stop} if sampling.stop else {}
        key = content_key(self.identity, own, sampling.max_tokens, sampling.temperature, sampling.seed)
        return Request(key, prompt, sample)

    def _stored(self, key: str) -> Reply:
        record = self._store.records.get(key, {})
        return Reply(record.get("text"), record.get("finished", True), tokens=record.get("tokens"))

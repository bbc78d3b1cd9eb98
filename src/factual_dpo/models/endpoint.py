"""Chat replies from an OpenAI-compatible endpoint. The key stays in the environment and in the client."""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from factual_dpo.console import notice
from factual_dpo.errors import UserError, require_extra
from factual_dpo.models.replies import Chat, Deliver, KeepsFailing, Reply, Request, Sampling
from factual_dpo.models.settings import KEY_VARIABLE, ChatSettings
from factual_dpo.models.spellings import Spelling
from factual_dpo.store import content_key

MAX_FAILURES_IN_A_ROW = 25  # each after the client's own retries: by then the endpoint is down
MAX_REFUSALS_BEFORE_A_REPLY = 250  # by then it is a setting that the server refuses, and not the rows
_ROW_REFUSED = (400, 413, 422)
_OUTAGE = re.compile(r"the call failed with HTTP (?:408|429|50[234]|529)|the call timed out")
_ENDED = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence")  # any other reason is a failure
_CUT_OFF = ("length", "max_tokens", "model_length")
_LIMITS = ("max_tokens", "max_completion_tokens")
_SCHEMA = "response_format"
_AS_OPENAI_SPELLS = Spelling(("developer",), arguments_as_text=True, null_content=True)


class Endpoint(Chat):
    is_deterministic = False

    def __init__(self, model: str, settings: ChatSettings, *identity: object) -> None:
        require_extra("openai", "label")
        self._base_url, self._extra_body = str(settings.base_url), settings.extra_body or {}
        super().__init__(model, settings, self._base_url.rstrip("/"), model, self._extra_body, *identity)
        self._unsupported: set[str] = set()
        self._has_replied = False
        self._failing: dict[str, set[str]] = defaultdict(set)  # for each kind of call, the prompts since a good one
        self._refused: set[str] = set()

    def _answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Deliver) -> None:
        from anyio.from_thread import start_blocking_portal

        # The calls run on a thread of their own, as a notebook's has a loop already. Ctrl-C here cancels them all.
        with start_blocking_portal() as portal:
            portal.call(self._call_all, iter(self._calls(requests)), sampling, deliver)

    def _calls(self, requests: Sequence[Request]) -> list[list[Request]]:
        """One for each sample, since some servers ignore `n`."""
        return [[request] for request in requests]

    async def _ask(self, client: Any, requests: Sequence[Request], sampling: Sampling) -> list[Reply]:
        return [_reply_in(await self._create(client, requests[0], sampling))]

    async def _call_all(self, calls: Iterator[list[Request]], sampling: Sampling, deliver: Deliver) -> None:
        errors: list[Exception] = []

        async def work() -> None:
            try:
                while not errors and (requests := next(calls, None)):
                    await self._call(client, requests, sampling, deliver)
            except Exception as error:  # the calls under way are paid for: let them reach the cache
                errors.append(error)

        async with _open_client(self._base_url, self._settings.timeout, self._settings.retries) as client:
            await asyncio.gather(*(work() for _ in range(self._settings.concurrency)))
        if errors:
            raise errors[0]

    async def _call(self, client: Any, requests: Sequence[Request], sampling: Sampling, deliver: Deliver) -> None:
        """A server's own error text may quote the key, so only the kind of a failure is passed on."""
        import httpx2
        import openai

        failing = self._failing[repr(sampling)]

        def failed(cause: str, refused: bool = False) -> None:
            self._count_failure(requests[0], cause, self._refused if refused else failing)
            for request in requests:
                deliver(request, Reply(None, error=cause))

        try:
            replies = await self._ask(client, requests, sampling)
        except openai.AuthenticationError:
            raise UserError(
                f"{self._base_url} refused the key (HTTP 401). Set ${KEY_VARIABLE} to a valid one."
            ) from None
        except openai.NotFoundError:
            raise UserError(
                f"{self._base_url} does not know the model `{self._model}` (HTTP 404). "
                "Check the model's name, and that `base_url` ends as the server expects, usually in /v1."
            ) from None
        except openai.PermissionDeniedError:  # some servers answer so to one prompt that they will not take
            return failed(f"the call failed with HTTP 403, for this prompt or for the key in ${KEY_VARIABLE}")
        except openai.APITimeoutError:
            return failed("the call timed out")
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, httpx2.ConnectError) and not self._has_replied:
                raise UserError(f"Cannot reach {self._base_url}. Start the server, or correct `base_url`.") from None
            return failed("the connection broke")
        except openai.APIStatusError as error:
            return failed(f"the call failed with HTTP {error.status_code}", refused=error.status_code in _ROW_REFUSED)
        except UserError:
            raise
        except (openai.APIError, ValueError, AttributeError, LookupError, TypeError, RecursionError):
            return failed("the reply was not a chat completion")  # the client checks no shapes
        self._has_replied = True
        faults = [deliver(request, reply) for request, reply in zip(requests, replies, strict=True)]
        if fault := next(filter(None, faults), None):
            return self._count_failure(requests[0], fault, failing)
        return failing.clear()

    async def _create(self, client: Any, request: Request, sampling: Sampling) -> Any:
        """Reasoning models know `max_tokens` only by a newer name, take no temperature, and say so.

        Servers refuse a schema in many words, so a refused call is tried without it. Only what then works is kept.
        """
        from openai import APIStatusError

        unsupported = set(self._unsupported)
        while True:
            body = self._body(request, sampling, unsupported)
            try:
                completion = await client.chat.completions.create(
                    model=self._model, messages=body.pop("messages"), extra_body=body
                )
                break
            except APIStatusError as error:
                name = _unsupported_parameter(error)
                if name in (None, *unsupported) and _SCHEMA in body and _may_refuse_schema(error):
                    name = _SCHEMA
                if name is None or name in unsupported or name in self._extra_body:
                    raise
                if name == "temperature" and sampling.temperature not in (0, 1):
                    raise UserError(
                        f"`{self._model}` takes no temperature but its own. Set `temperature` to 1."
                    ) from None
                unsupported.add(name)
        if "temperature" in unsupported - self._unsupported:
            notice(f"`{self._model}` takes no `temperature`, so it replies at its own.")
        self._unsupported |= unsupported
        return completion

    def _body(self, request: Request, sampling: Sampling, unsupported: set[str]) -> dict[str, Any]:
        body: dict[str, Any] = {} if "temperature" in unsupported else {"temperature": sampling.temperature}
        if self._extra_body.keys().isdisjoint(_LIMITS):
            body[_LIMITS["max_tokens" in unsupported]] = sampling.max_tokens
        if sampling.schema and _SCHEMA not in unsupported:
            form = {"name": sampling.schema["title"], "schema": sampling.schema, "strict": True}
            body[_SCHEMA] = {"type": "json_schema", "json_schema": form}
        body |= self._extra_body
        if sampling.temperature > 0:
            body["seed"] = int(content_key(body.get("seed", sampling.seed), request.sample)[:7], 16)
        body["messages"], options = _AS_OPENAI_SPELLS(request.prompt.messages, request.prompt.options)
        if "tools" in options:
            body["tools"] = options.pop("tools")
        if options:
            body["chat_template_kwargs"] = (body.get("chat_template_kwargs") or {}) | options
        return body

    def _count_failure(self, request: Request, cause: str, alike: set[str]) -> None:
        """Stop if it is the endpoint that fails, and not the rows.

        A second run asks for nothing but the rows that failed, so these are marked, and count only once.
        """
        if (mark := f"failed-{request.key}") not in self._store.records:
            self._store.add({mark: {}})
            alike.add(content_key(vars(request.prompt)))
        if alike is self._refused:
            is_hopeless = len(alike) >= MAX_REFUSALS_BEFORE_A_REPLY and not self._has_replied
        else:
            is_hopeless = len(alike) >= MAX_FAILURES_IN_A_ROW
        if is_hopeless:
            raise KeepsFailing(
                f"{len(alike)} prompts in a row failed at {self._base_url}; "
                f"the last time, {cause}. Check the server's log, then run the same command again: every reply so "
                "far is cached, and these prompts will not stop it twice.",
                cause,
            )


def is_outage(error: str | None) -> bool:
    """Whether a call failed by the server's state, and not by what it was asked."""
    return bool(_OUTAGE.search(error or ""))


def _open_client(base_url: str, timeout: float, retries: int) -> Any:
    import httpx2
    import openai

    class WholeCallTimeout(openai.DefaultAsyncHttpxClient):
        """The client's own time-out is for each read, so a server that sends blanks would never meet it."""

        async def send(self, request: Any, **options: Any) -> Any:
            try:
                async with asyncio.timeout(timeout):
                    response = await super().send(request, **options)
                    await response.aread()
                    return response
            except TimeoutError:
                raise httpx2.ReadTimeout("the call timed out", request=request) from None

    key = os.environ.get(KEY_VARIABLE, "").strip() or "none"  # local servers want no key, the client wants one
    return openai.AsyncOpenAI(
        base_url=base_url, api_key=key, timeout=None, max_retries=retries, http_client=WholeCallTimeout()
    )


def _unsupported_parameter(error: Any) -> str | None:
    """Proxies pass on the words of the refusal without its fields."""
    said = f"{error.code} {error.param} {error.message}"
    named = re.search(r"\b(max_tokens|temperature)\b", said)
    is_refused = error.status_code == 400 and re.search(r"unsupported|not support|deprecated", said, re.IGNORECASE)
    return named[0] if named and is_refused else None


def _may_refuse_schema(error: Any) -> bool:
    return error.status_code in (400, 422, 501) or bool(re.search(f"{_SCHEMA}|schema|grammar", error.message))


def ending_of(reason: object) -> Reply:
    """What a `finish_reason` says of a reply, whose text is still to be filled in."""
    if reason in (*_ENDED, *_CUT_OFF):
        return Reply("", finished=reason in _ENDED)
    known = reason in ("abort", "error", "content_filter", "tool_calls")
    return Reply(None, error=f"the reply ended with {f'`{reason}`' if known else 'an unknown `finish_reason`'}")


def _reply_in(completion: Any) -> Reply:
    choice = completion.choices[0]
    text, ending = choice.message.content, ending_of(choice.finish_reason)
    if ending.error:
        return ending
    if isinstance(text, list):  # parts, of which some may be reasoning
        text = "".join(part["text"] for part in text if part["type"] == "text")
    if not isinstance(text, str) or not text.strip():
        return Reply(None, error="the reply was empty") if ending.finished else ending
    if re.search("[\ud800-\udfff]", text):
        return Reply(None, error="the reply holds half of a character")
    return Reply(text, finished=ending.finished)

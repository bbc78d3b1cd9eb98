"""Chat replies from an OpenAI-compatible endpoint. The key stays in the environment and in the client."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

from factual_dpo.errors import UserError, require_extra
from factual_dpo.models.backend import Reply, Request, Sampling
from factual_dpo.store import content_key

KEY_VARIABLE = "OPENAI_API_KEY"
MAX_FAILURES_IN_A_ROW = 25  # each after the client's own retries: by then the endpoint is down


def check_base_url(base_url: str) -> None:
    """The URL is printed, and written to batch scripts, so it must hold no secret."""
    parts = urlsplit(base_url)
    if "@" in base_url or parts.query:
        raise UserError(f"`base_url` must hold no password and no query. Put the key in ${KEY_VARIABLE}.")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UserError(f"`base_url` is `{base_url}`. Write it like http://localhost:8000/v1")


class Endpoint:
    def __init__(self, model: str, base_url: str, *, concurrency: int, timeout: float, retries: int) -> None:
        check_base_url(base_url)
        require_extra("openai", "label")
        from openai import OpenAI

        self.identity = content_key(base_url.rstrip("/"), model)
        self._model, self._base_url, self._concurrency = model, base_url, concurrency
        key = os.environ.get(KEY_VARIABLE, "").strip() or "none"  # local servers want no key, the client wants one
        self._client = OpenAI(base_url=base_url, api_key=key, timeout=timeout, max_retries=retries)
        self._limit_name = "max_tokens"
        self._has_replied = False
        self._failures_in_a_row = 0

    def answer(self, requests: Sequence[Request], sampling: Sampling, deliver: Callable[[int, Reply], None]) -> None:
        def work(index: int) -> None:
            deliver(index, self._call(requests[index], sampling))

        pool = ThreadPoolExecutor(self._concurrency)
        try:
            for future in as_completed([pool.submit(work, index) for index in range(len(requests))]):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)  # calls under way are paid for: let them reach the cache

    def _call(self, request: Request, sampling: Sampling) -> Reply:
        """A server's own error text may quote the key, so only the kind of a failure is passed on."""
        import openai

        try:
            choice = self._create(request, sampling).choices[0]
            text, finished = choice.message.content, choice.finish_reason != "length"
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise UserError(
                f"{self._base_url} refused the key (HTTP {error.status_code}). Set ${KEY_VARIABLE} to a valid one."
            ) from None
        except openai.NotFoundError:
            raise UserError(
                f"{self._base_url} does not know the model `{self._model}` (HTTP 404). "
                "Check the model's name, and that `base_url` ends as the server expects, usually in /v1."
            ) from None
        except openai.APITimeoutError:
            return self._failed("the call timed out")
        except openai.APIConnectionError:
            if not self._has_replied:
                raise UserError(f"Cannot reach {self._base_url}. Start the server, or correct `base_url`.") from None
            return self._failed("the connection broke")
        except openai.APIStatusError as error:
            return self._failed(f"the call failed with HTTP {error.status_code}")
        except (openai.APIError, ValueError, AttributeError, IndexError, TypeError):  # the client checks no shapes
            return self._failed("the reply was not a chat completion")
        self._has_replied, self._failures_in_a_row = True, 0
        if not isinstance(text, str) or not text.strip():
            return Reply(None, error="the reply was empty")
        return Reply(text, finished)

    def _create(self, request: Request, sampling: Sampling) -> Any:
        from openai import BadRequestError

        limit_name = self._limit_name
        options: dict[str, Any] = {
            "model": self._model,
            "messages": request.conversation,
            "temperature": sampling.temperature,
            limit_name: sampling.max_tokens,
        }
        if sampling.temperature > 0:  # one call a sample, since some servers ignore `n`
            options["seed"] = int(content_key(sampling.seed, request.sample)[:7], 16)
        try:
            return self._client.chat.completions.create(**options)
        except BadRequestError as error:
            # Most servers know only `max_tokens`; some know only its successor, and say so.
            if limit_name != "max_tokens" or error.param != "max_tokens" or error.code != "unsupported_parameter":
                raise
            self._limit_name = "max_completion_tokens"
            return self._create(request, sampling)

    def _failed(self, cause: str) -> Reply:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise UserError(
                f"{MAX_FAILURES_IN_A_ROW} calls in a row to {self._base_url} failed; the last time, {cause}. "
                "Check the server's log, then run the same command again: every reply so far is cached."
            )
        return Reply(None, error=cause)

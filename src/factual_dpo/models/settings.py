"""Where a chat model runs, and how hard it is driven. The sampler, the verifiers and the judges all take these."""

import hashlib
import json
import os
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, model_validator

from factual_dpo.options import Options, option

KEY_VARIABLE = "OPENAI_API_KEY"
SPEED_ONLY = {"batch_size", "concurrency", "timeout", "retries", "cache_dir"}  # these change no reply
_BODY_VARIABLE = "FACTUAL_DPO_BODY_"
_OURS_ALONE = ("model", "messages", "stream", "n")


def _checked_url(url: str) -> str:
    """It is printed, and written to batch scripts, so it must hold no secret."""
    parts = urlsplit(url)
    if "@" in url or parts.query:
        raise ValueError(f"it must hold no password and no query. Put the key in ${KEY_VARIABLE}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"`{url}` is no URL. Write it like http://localhost:8000/v1")
    return url


def _checked_body(given: object) -> dict[str, Any] | None:
    """From a mapping or from its JSON. None if it has no fields."""
    if isinstance(given, str) and given.startswith(f"${_BODY_VARIABLE}"):
        if given[1:] not in os.environ:
            raise ValueError(f"it may hold a key, so it was not stored. Set {given[1:]} to that JSON object")
        given = os.environ[given[1:]]
    try:
        body = json.loads(given if isinstance(given, str) else json.dumps(given, allow_nan=False))
    except (ValueError, TypeError):
        body = False
    if not isinstance(body, dict | None):
        raise ValueError("""it must be one JSON object, such as '{"top_k": -1}'""")
    if taken := [name for name in _OURS_ALONE if name in (body or {})]:
        raise ValueError(f"it cannot set `{taken[0]}`: each call asks for one whole reply. Leave it out")
    return body or None


def without_bodies(values: dict[str, Any]) -> dict[str, Any]:
    """Settings as a file may hold them. An `extra_body` can hold a key, so jobs get it from the environment."""
    stored = {name: without_bodies(value) if isinstance(value, dict) else value for name, value in values.items()}
    if body := _checked_body(values.get("extra_body")):
        text = json.dumps(body, sort_keys=True)
        variable = _BODY_VARIABLE + hashlib.sha256(text.encode()).hexdigest()[:6].upper()
        os.environ[variable], stored["extra_body"] = json.dumps(body), f"${variable}"
    return stored


Url = Annotated[str, AfterValidator(_checked_url)]


class AtEndpoint(Options):
    base_url: Url | None = option(None, f"An OpenAI-compatible endpoint that serves the model, with ${KEY_VARIABLE}.")
    extra_body: Annotated[dict[str, Any] | None, BeforeValidator(_checked_body)] = option(
        None, "More fields for each request there, as a JSON object."
    )

    @model_validator(mode="after")
    def _body_needs_url(self) -> Self:
        if self.extra_body and not self.base_url:
            raise ValueError("`extra_body` goes to an endpoint, and no URL is given for it. Give one, or leave it out")
        return self


class ChatSettings(AtEndpoint):
    batch_size: int = option(16, "Sequences in a forward pass.", ge=1)
    concurrency: int = option(8, "Calls to an endpoint at a time.", ge=1, le=1024)
    timeout: float = option(120.0, "Seconds for each try of a call, start to end.", gt=0)
    retries: int = option(4, "Further tries of a failed call.", ge=0)
    cache_dir: Path | None = option(None, "Where scores and replies are kept ($FACTUAL_DPO_CACHE).")
    cache_tag: str | None = option(None, "A new tag starts afresh, as after new weights behind an old name.")


def quoted(text: str, most: int) -> str:
    """The start of a server's words, for a message that is printed and stored. They may hold the key."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    line = " ".join((text.replace(key, f"${KEY_VARIABLE}") if key else text).split())
    return repr(line if len(line) <= most else f"{line[:most]}…")

"""One way to talk to a model, local or behind an endpoint. A reply is cached the moment that it arrives."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.models.backend import Backend, Conversation, Reply, Request, Sampling
from factual_dpo.storage import cache_folder, read_json, write_json
from factual_dpo.store import content_key


def instructed(instructions: str, material: Mapping[str, Any]) -> Conversation:
    """Instructions and material travel in separate messages, and JSON keeps a text from closing its own field."""
    # Spelled as a JSON escape, a chat template's "<|im_end|>" cannot end the material's turn.
    content = json.dumps(material, ensure_ascii=False).replace("<|", "\\u003c|")
    return [{"role": "system", "content": instructions}, {"role": "user", "content": content}]


class Chat:
    def __init__(self, backend: Backend, folder: Path) -> None:
        self._backend = backend
        self._folder = folder

    def complete(
        self, conversations: Sequence[Conversation], *, max_tokens: int, temperature: float = 0.0
    ) -> list[str | None]:
        """One reply for each conversation, or None where the call failed."""
        return [
            replies[0].text for replies in self.sample(conversations, max_tokens=max_tokens, temperature=temperature)
        ]

    def sample(
        self,
        conversations: Sequence[Conversation],
        *,
        max_tokens: int,
        temperature: float = 0.0,
        samples: int = 1,
        seed: int = 0,
    ) -> list[list[Reply]]:
        """`samples` replies for each conversation. Failed calls are not cached, so the next run tries them again."""
        requests = [Request(conversation, sample) for conversation in conversations for sample in range(samples)]
        keys = [content_key(self._backend.identity, asdict(ask), max_tokens, temperature, seed) for ask in requests]
        by_key = dict(zip(keys, requests, strict=True))
        replies = {key: reply for key in by_key if (reply := self._cached(key))}
        wanted = [key for key in by_key if key not in replies]

        def deliver(index: int, reply: Reply) -> None:
            replies[wanted[index]] = reply
            if reply.text is not None:
                write_json(self._file(wanted[index]), {"text": reply.text, "finished": reply.finished})

        if wanted:
            sampling = Sampling(max_tokens, temperature, samples, seed)
            self._backend.answer([by_key[key] for key in wanted], sampling, deliver)
        return [[replies[key] for key in keys[start : start + samples]] for start in range(0, len(keys), samples)]

    def _file(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key}.json"

    def _cached(self, key: str) -> Reply | None:
        try:
            stored = read_json(self._file(key))
        except (FileNotFoundError, UserError):  # a damaged entry is only a miss
            return None
        return Reply(stored["text"], stored["finished"])


def open_chat(
    model: str,
    *,
    base_url: str | None = None,
    cache_dir: str | Path | None = None,
    concurrency: int = 8,
    timeout: float = 120.0,
    retries: int = 4,
    batch_size: int = 32,
    dtype: str = "auto",
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Chat:
    """With `base_url`, `model` is served there. Without, it is loaded here, on the first reply that is not cached."""
    backend: Backend
    if base_url:
        from factual_dpo.models.endpoint import Endpoint

        backend = Endpoint(model, base_url, concurrency=concurrency, timeout=timeout, retries=retries)
    else:
        from factual_dpo.models.local_chat import LocalModel

        backend = LocalModel(
            model, batch_size=batch_size, dtype=dtype, device=device, trust_remote_code=trust_remote_code
        )
    return Chat(backend, cache_folder(cache_dir) / "replies")

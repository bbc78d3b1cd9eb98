"""Whether a worked solution ends in the gold answer, by math-verify."""

import functools
import threading
from typing import Any

from factual_dpo.errors import require_extra

_SECONDS = 5


def matches_math(response: str, gold: str) -> bool:
    """Only the last box counts: math-verify would merge two boxes into a set. Without one, only the last line."""
    require_extra("math_verify", "label")
    final = last_box(response)
    if final is None:
        final = response.strip().rpartition("\n")[2]
    return _equal(final, gold.strip())


def last_box(text: str) -> str | None:
    r"""The last `\boxed{...}` that is closed, with its braces."""
    end = len(text)
    while (start := text.rfind("\\boxed", 0, end)) >= 0:
        depth = 0
        for position in range(start, end):
            if text[position] in "{}" and text[position - 1] != "\\":
                depth += 1 if text[position] == "{" else -1
                if depth == 0:
                    return text[start : position + 1]
        end = start
    return None


@functools.lru_cache(maxsize=10_000)  # the answers to one question often agree
def _equal(final: str, gold: str) -> bool:
    from math_verify import verify

    # Outside math delimiters, `2\sqrt{2}` would be read as 2.
    expected = _parse(last_box(gold) or (gold if "$" in gold.replace("\\$", "") else f"${gold}$"))
    return bool(verify(expected, _parse(final), timeout_seconds=_timeout()))


@functools.lru_cache(maxsize=10_000)
def _parse(text: str) -> Any:
    from math_verify import parse

    return parse(text, parsing_timeout=_timeout())


def _timeout() -> int | None:
    """Its time limit is a signal, which only the main thread can take."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None

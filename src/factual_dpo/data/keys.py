"""When two rows ask the same."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from factual_dpo.data.cells import is_blank, plain_text
from factual_dpo.data.messages import SYSTEM_ROLES
from factual_dpo.store import content_key

# Words, and each sign that is more than punctuation: C, C++ and C# differ, and so do 5 and -5, or O and O-.
_PUNCTUATION = re.escape(""".,;:!?'"`()[]{}-‐–—‘’‚“”„«»¿¡…。、，：；！？（）「」""")
_TOKENS = re.compile(rf"\w+|!=|(?<!\w)-(?=\d)|(?<=\w)-(?!\w)|[^\w\s{_PUNCTUATION}]")
_FEW = 3  # ways to ask one question


def question_key(text: str) -> str:
    """The same for two spellings that differ in case, spacing or punctuation."""
    return content_key(_TOKENS.findall(unicodedata.normalize("NFC", text.casefold())))


def asked_in(row: Mapping[str, Any]) -> str:
    """What stays when a prompt comes again with other passages or another system prompt."""
    if not is_blank(question := row.get("question")):
        return plain_text(question)
    prompt = row["prompt"]
    if isinstance(prompt, str):
        return prompt
    return plain_text([turn for turn in prompt if turn["role"] not in SYSTEM_ROLES])


def instructions(asked: Iterable[str]) -> set[str]:
    """Of one question for each distinct prompt, those like "Summarise this." that too many share to be held out."""
    counts = Counter(asked)
    most = max(counts.total() / 5, _FEW)
    return {question for question, count in counts.items() if count > most}

"""The passages, gold answers and key points in a cell. An object that we do not know is refused, never flattened."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from factual_dpo.data.cells import held_text, is_blank, plain_text, shown, structured
from factual_dpo.errors import UserError

_OBJECTS = re.compile(r"\s*(?:\[\s*)?(?:\(\s*)?[A-Z]\w*\(\w+=")  # [Document(page_content=
_LISTED = re.compile(r"""\s*(?:[\[{][\[{(\s]*(?:["']|array\(|np\.)|\[\s*(?:(?:None|null|nan)[\s,]*)*\]\s*$)""")
_PRINTED_DOCUMENT = re.compile(r"page_content=(['\"])(.*?)\1(?: metadata=\{.*)?", re.DOTALL)


class Cell(NamedTuple):
    value: Any
    ours: str  # what it is read as
    column: str  # the user's name for it
    where: str

    def text(self) -> str:
        return plain_text(self.value, self._refuse)

    def texts(self) -> list[str]:
        """One for each item of a list, blank ones too."""
        value = self.value
        if isinstance(value, dict) and isinstance(value.get("text"), list):  # SQuAD's answers
            value = value["text"]
        return [plain_text(_document(item), self._refuse) for item in (value if isinstance(value, list) else [value])]

    def unpacked(self) -> "Cell":
        """With the list or the objects that were saved as text. A record in JSON stays the text that it is."""
        value = self.value
        if not isinstance(value, str) or not (_LISTED.match(value) or _OBJECTS.match(value)):
            return self
        parsed = structured(value)
        if isinstance(parsed, str) and _OBJECTS.match(value):
            raise UserError(
                f"{self.where}: `{self.column}` holds {shown(value)}, which is cut off or cannot be read. "
                "Save the texts themselves, or save the table as JSONL."
            )
        is_record = isinstance(parsed, dict) and held_text(parsed) is None and value.lstrip("{ \n").startswith('"')
        return self if is_record else self._replace(value=parsed)

    def _refuse(self, unknown: dict[str, Any]) -> NoReturn:
        path, _ = max(_leaves(self.value), key=lambda leaf: len(leaf[1]), default=(".KEY", ""))
        raise UserError(
            f"{self.where}: `{self.column}` holds an object that is not known, {shown(unknown)}. Name the part to "
            f"read, as in `--columns {self.ours}={self.column}{path}`, or save it as text."
        )


def holds_documents(value: Any) -> bool:
    """LangChain's own, and not a passage that speaks of them."""
    if isinstance(value, str):
        if _PRINTED_DOCUMENT.fullmatch(value):
            return True
        value = structured(value) if "page_content" in value else None
    if isinstance(value, dict):
        return "page_content" in value or holds_documents(value.get("kwargs"))
    return isinstance(value, list) and any(map(holds_documents, value))


def _document(item: Any) -> Any:
    """LangChain's, also beside its score, or as `repr` or `str` gave it to `json.dumps`."""
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], dict) and isinstance(item[1], int | float):
        return item[0]
    if isinstance(item, str) and _OBJECTS.match(item):
        return structured(item)
    if isinstance(item, str) and (printed := _PRINTED_DOCUMENT.fullmatch(item)):
        return printed[2]
    return None if is_blank(item) else item


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    elif path:
        yield path, value if isinstance(value, str) else ""

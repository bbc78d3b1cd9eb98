"""Values as Python and numpy print them, which is how pandas saves a cell that is not text. Nothing is executed.

`ast.literal_eval` would not do: it joins the items of numpy's `['a' 'b']`, and refuses `Document(page_content='a')`.
"""

import ast
import re
import warnings
from typing import Any

_TOKEN = re.compile(
    r"""[\s,]*+(?:
        (?P<text>b?'[^'\\]*+(?:\\.[^'\\]*+)*+'|b?"[^"\\]*+(?:\\.[^"\\]*+)*+")
      | (?P<number>[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|inf\b))
      | (?P<name>[A-Za-z_][\w.]*+[(=]?)
      | (?P<enum><[^<>]*+>)
      | (?P<sign>[\[\](){}:])
    )""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"None": None, "True": True, "False": False, "nan": None, "NaN": None}
_CLOSING = {"[": "]", "(": ")", "{": "}"}


def from_repr(text: str) -> Any:
    """`Name(key=value)` becomes a dict with that `type`, and `array([1])` a list. Other text raises `ValueError`."""
    if "'" not in text and '"' not in text and re.search(r"\d\s+\d", text):
        raise ValueError("numbers without commas")  # [0,5 0,25] would be four
    reader = _Reader(text)
    value = reader.value(reader.token())
    if text[reader.position :].strip():
        raise ValueError("text follows the value")
    return value


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0

    def token(self) -> tuple[str, str]:
        if not (found := _TOKEN.match(self.text, self.position)):
            raise ValueError("no value")
        self.position, kind = found.end(), str(found.lastgroup)
        return kind, found[kind]

    def value(self, token: tuple[str, str], *, any_name: bool = False) -> Any:
        kind, word = token
        if kind == "text":
            return _unquoted(word.removeprefix("b"))
        if kind == "number":
            return int(word) if word.lstrip("+-").isdigit() else float(word)
        if kind == "enum":  # <MessageRole.USER: 'user'>
            return word[1:-1].rpartition(": ")[2].strip("'")
        if word in _CLOSING:
            return self._object() if word == "{" else self._items(_CLOSING[word])
        if word.endswith("("):
            return self._call(word[:-1])
        if word in _CONSTANTS or (any_name and kind == "name"):  # as in dtype=object
            return _CONSTANTS.get(word, word)
        raise ValueError("no value")

    def _items(self, closing: str) -> list[Any]:
        return [self.value(token) for token in iter(self.token, ("sign", closing))]

    def _object(self) -> dict[str, Any]:
        found = {}
        for token in iter(self.token, ("sign", "}")):
            key = self.value(token)
            if self.token() != ("sign", ":"):
                raise ValueError("a key without its value")
            found[str(key)] = self.value(self.token())
        return found

    def _call(self, name: str) -> Any:
        arguments, named = [], {}
        for kind, word in iter(self.token, ("sign", ")")):
            if kind == "name" and word.endswith("="):
                named[word[:-1]] = self.value(self.token(), any_name=True)
            else:
                arguments.append(self.value((kind, word)))
        return arguments[0] if len(arguments) == 1 else {"type": name} | named


def _unquoted(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    with warnings.catch_warnings(action="ignore"):  # of an unknown escape
        try:
            return str(ast.literal_eval(literal))
        except SyntaxError:
            raise ValueError("a broken string") from None

"""The one reader of recipes, sweep files and suites."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from factual_dpo.errors import UserError

MAX_BYTES = 200_000
MAX_DEPTH = 20
MAX_VALUES = 50_000  # once every alias is written out

_TAG = "tag:yaml.org,2002:"
_DROPPED_TAGS = {_TAG + name for name in ("int", "float", "timestamp", "value")}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9_]*)$")
_FLOAT = re.compile(
    r"[-+]?(?:(?:[0-9][0-9_]*\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(?:inf|Inf|INF))$"
    r"|\.(?:nan|NaN|NAN)$"
)
_NO_BREAK_SPACE = re.compile(r"^[ -]*(?:[\w.-]+:)?\u00a0", re.MULTILINE)


class _Loader(yaml.SafeLoader):
    """Numbers as people mean them. Stock PyYAML reads `1e-6` as text, `12:00:00` as 43200 and `010` as 8."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _DROPPED_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _refusal(f"`{key.value}` is set twice. Keep one of them", key.start_mark)
                seen.add(key.value)
        return node


_Loader.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def read_yaml(path: str | Path) -> dict[str, Any]:
    path = Path(path)
    text = _read_text(path)
    if pasted := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, pasted.end()) + 1
        raise UserError(f"{path}, line {line}: a no-break space, as web pages have. Type an ordinary space there.")
    try:
        _check_limits(text)
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a token.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{path}, line {line}: {problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last three: a misused `!!tag`
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if values is None:
        raise UserError(f"{path} is empty. It needs lines of the form `key: value`.")
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`, with a space after the colon.")
    return {str(key): value for key, value in values.items()}


def _read_text(path: Path) -> str:
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no file {path}. Check the path.")
    with path.open("rb") as stream:
        raw = stream.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for settings. Is it the right file?")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def _check_limits(text: str) -> None:
    """Count on the parser's events, so that an alias bomb is refused before anything is built."""
    values = 0
    opened: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchor_sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise _refusal(f"the alias `*{event.anchor}` stands inside its own anchor", event.start_mark)
            values += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if len(opened) > MAX_DEPTH:
            raise _refusal(f"nested deeper than the limit of {MAX_DEPTH} levels", event.start_mark)
        if values > MAX_VALUES:
            raise _refusal(f"more than the limit of {MAX_VALUES:,} values, aliases written out", event.start_mark)


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

"""What the user sees in the terminal. Text from users and models is never read as markup or escape codes."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from factual_dpo.errors import UserError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


def shortened(text: str, most: int) -> str:
    """Cut from the middle: a question stands first or last, around a long passage."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}"


def path_argument(path: object) -> str:
    """A path for a command that we suggest, where a leading dash would make it a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def say(text: str) -> None:
    """A result, on standard output."""
    Console(soft_wrap=True).print(Text(printable(text)))


def notice(text: str) -> None:
    """A remark, warning or error, on standard error."""
    Console(stderr=True, soft_wrap=True).print(Text(printable(text)))


notice_once = functools.cache(notice)  # for what is read more than once, as a sweep reads its files


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=Text(printable(title)), title_justify="left")
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 200  # a log has no right edge to fold at
    console.print(table)


@contextmanager
def plain_errors() -> Iterator[None]:
    """How a command ends when the user, not the program, has something to fix."""
    try:
        yield
    except (UserError, OSError) as error:  # an OSError is a full disk, a missing file or a dead network
        notice(f"error: {error}")
        raise SystemExit(1) from None

"""How a command ends when the user, not the program, has something to fix."""

from collections.abc import Iterator
from contextlib import contextmanager

from factual_dpo.console import notice
from factual_dpo.errors import UserError


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:  # an OSError is a full disk, a missing file or a dead network
        notice(f"error: {error}")
        raise SystemExit(1) from None

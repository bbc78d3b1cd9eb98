"""Settings as typed records. A field is at once a keyword in Python, a key in a file and a flag of its command."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator

from factual_dpo.errors import UserError, describe_invalid

_FILE_NAME = re.compile(r"[!-~]+|.*\.(txt|md)")  # one word is a mistyped name sooner than a text


def _text_of(given: str) -> str | None:
    """It ends in a line break, by which it is known for text when a job reads the settings again."""
    path = os.path.expanduser(given)  # noqa: PTH111  (pathlib raises at a text that can be no path)
    if "\n" not in given and (os.path.isfile(path) or _FILE_NAME.fullmatch(given)):  # noqa: PTH113
        try:
            given = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise ValueError(f"`{given}` is no text file in UTF-8. Name one, or give whole sentences") from None
    if not given.strip():
        raise ValueError("it holds no text")
    return given.strip() + "\n"


TextOrFile = Annotated[str, AfterValidator(_text_of)]


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _paths_are_names(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """With all faults in one error."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(" ".join(describe_invalid(each, cls.model_fields) for each in error.errors())) from None

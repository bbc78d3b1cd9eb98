"""Settings as typed records. A field is at once a keyword in Python, a key in a file and a flag of its command."""

import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from factual_dpo.errors import UserError, describe_invalid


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

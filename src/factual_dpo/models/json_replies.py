"""A reply that is one JSON object: the schema that a server is sent, and the reading of what comes back."""

import json
import re
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

_FENCE = re.compile(r"(```\w*)?")


def _strict(schema: dict[str, Any]) -> None:
    """OpenAI's strict mode takes no optional field, no default and no further field."""
    schema.update(required=list(schema["properties"]), additionalProperties=False)
    schema.pop("description", None)
    for field in schema["properties"].values():
        field.pop("default", None)


class JsonReply(BaseModel):
    """A subclass's fields are the schema. `"9"` and `"false"` are read as meant, and further fields are ignored."""

    model_config = ConfigDict(json_schema_extra=_strict, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def read(cls, text: str, material: str = "") -> Self:
        """Or a ValueError that says why not. `material` is the JSON that was judged, from which a reply may quote."""
        start, end = text.find("{"), text.rfind("}") + 1
        may_quote = all(f'\\"{name}\\"' in material for name, field in cls.model_fields.items() if field.is_required())
        # Prose may lead up to the object. One inside a sentence, or one that prose follows, may be a quotation.
        opening = text[:start] if may_quote else re.split("[\n:]", text[:start])[-1]
        try:
            if not (0 <= start < end and _FENCE.fullmatch(opening.strip()) and text[end:].strip() in ("", "```")):
                raise ValueError
            found = json.loads(text[start:end], strict=False, object_pairs_hook=_without_repeats)
            json.dumps(found, ensure_ascii=False).encode()  # half of a character could not be stored
        except (ValueError, RecursionError):
            raise ValueError("it is not one JSON object") from None
        try:
            return cls.model_validate(found)
        except ValidationError as error:
            first = error.errors()[0]
            names = [part for part in first["loc"] if isinstance(part, str)]
            cause = first["msg"].removeprefix("Value error, ")
            raise ValueError(f"`{names[-1]}`: {cause}" if names else cause) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError
    return found

"""`check`'s options."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from factual_dpo.answers.options import LogOptions
from factual_dpo.options import option


class CheckOptions(LogOptions):
    output_dir: Path = option(Path("runs/check"), "For the page and the table.")
    model: str | None = option(None, "Have this model answer the prompts anew.")
    by: str | None = option(None, "Give the rates for each value of this column; a timestamp's, by month.")
    max_hallucinated: float | None = option(None, "Exit with 3 if the rate is above this, such as 0.05.", ge=0, le=1)

    @model_validator(mode="after")
    def _has_model(self) -> Self:
        if not self.model and (self.vllm_url or self.max_new_tokens):
            raise ValueError("`--vllm_url` and `--max_new_tokens` are for the answers that a `--model` writes")
        return self

"""`improve`'s options."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from factual_dpo.answers.options import LogOptions
from factual_dpo.answers.sampler import MAX_SAMPLES
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.options import option

MAX_ROUNDS = 20


def _listed(given: Any) -> Any:
    return given.split(",") if isinstance(given, str) else given


class ImproveOptions(LogOptions):
    model: str = option(..., "The model to improve: a Hub id or a folder.")
    output_dir: Path = option(..., "Where its runs and report go.")
    lambdas: Annotated[list[float], BeforeValidator(_listed)] = option(
        [0, 7, 20], "The prices of a false claim to try, with commas between them; 0 is always among them."
    )
    seeds: Annotated[list[int], BeforeValidator(_listed)] = option([0], "Each λ trains once with each.")
    rounds: int = option(1, "How often the best model answers anew and trains on.", ge=1, le=MAX_ROUNDS)
    lead_lambda: float | None = option(None, "Before the last round, train only at this λ.", ge=0)
    recipe: Path | None = option(None, "Recipe keys, over the shipped ones.")
    suite: Path | None = option(None, "Suite keys, such as another verifier.")
    sweep: Path | None = option(None, "A sweep's slurm, launch, variants or grid.")
    max_hallucinated: float | None = option(
        None, "Ship the most useful arm that hallucinates no more, such as 0.05.", ge=0, le=1
    )
    second_verifier: str | None = option(
        None, "For a second opinion on the test answers, or off. By default gold answers, or a local verifier."
    )
    general_data: str | None = option(None, "Preference data to mix in. By default the recipe's `dataset_name`.")
    general_rows: int | None = option(None, "At most so many of its rows. By default one for each prompt.", ge=1)
    declining_answer: Annotated[str, BeforeValidator(str.strip)] = option(
        DECLINING_ANSWER, "What to say where the passages are silent. By default the model's own words.", min_length=1
    )
    samples: int = option(4, "Answers for each prompt.", ge=1, le=MAX_SAMPLES)
    temperature: float = option(0.7, "Of those answers.", gt=0)
    trust_gold: bool = option(False, "Train on the gold answers, even if the passages support few of them.")
    slurm: bool = option(False, "Submit to Slurm in place of running here.")
    dry_run: bool = option(False, "Check the inputs; print the plan and its size.")

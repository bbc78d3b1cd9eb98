"""A suite: the YAML file that says what `eval` measures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from factual_dpo.bundled import bundled
from factual_dpo.data.prompts import check_template, read_prompts, warn_of_unshown_evidence
from factual_dpo.data.tables import Row
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError, describe_invalid, require_extra
from factual_dpo.evaluation.outcome_figures import DEFAULT_RIGHT_TOLERANCE
from factual_dpo.models.endpoint import check_base_url, checked_extra_body
from factual_dpo.models.files import fetch_model
from factual_dpo.verifiers.rules import DEFAULT_RULE, check_rule
from factual_dpo.verifiers.settings import VerifierSettings

Split = Literal["validation", "test"]
Share = Annotated[float, Field(ge=0, le=1)]


def _locate(path: Path, info: ValidationInfo) -> Path:
    beside_suite = (info.context or Path()) / path
    for candidate in (path.expanduser(), beside_suite):
        if candidate.is_file():
            return candidate.resolve()
    raise ValueError(f"there is no file {path}, in the working folder or beside the suite")


InputFile = Annotated[Path, AfterValidator(_locate)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Benchmarks(_Section):
    tasks: list[str] = Field(default=["truthfulqa_mc1", "truthfulqa_mc2"], min_length=1)
    task_data: InputFile | None = None
    only_test_questions: bool = False


class Generation(_Section):
    verifier: VerifierSettings
    rule: str = DEFAULT_RULE
    threshold: float = 0.5
    prompts: dict[Split, InputFile] | None = None
    prompt_template: Annotated[str, AfterValidator(check_template)] | None = None
    max_new_tokens: PositiveInt = 256
    batch_size: PositiveInt = 32
    vllm_url: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "Generation":
        check_rule(self.rule)
        if self.vllm_url:
            check_base_url(self.vllm_url)
        if self.threshold < 0 or (self.threshold > 1 and self.rule != "sum"):
            raise ValueError("`threshold` lies between 0 and 1, as step scores do")
        if self.prompt_template and not self.prompts:
            raise ValueError("`prompt_template` is for the files under `prompts`, and it names none")
        return self

    @property
    def writing(self) -> list[object]:
        """All that decides a model's answers. Another engine rounds otherwise, so its answers are kept apart."""
        return [self.max_new_tokens, *(["vllm"] if self.vllm_url else [])]


class Helpfulness(_Section):
    model: str
    base_url: str | None = None
    extra_body: dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    concurrency: int = Field(8, ge=1, le=1024)
    timeout: float = Field(120.0, gt=0)
    retries: int = Field(4, ge=0)
    cache_tag: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "Helpfulness":
        if self.base_url:
            check_base_url(self.base_url)
        checked_extra_body(self.extra_body, self.base_url)
        return self

    def chat_options(self) -> dict[str, Any]:
        """The judge, in the words of `open_chat`."""
        return self.model_dump(exclude={"max_tokens"})


class Tolerances(_Section):
    right: Share = DEFAULT_RIGHT_TOLERANCE
    refusals: Share | None = None
    helpfulness: Share = 0.05


class Suite(_Section):
    pairs: bool = True
    benchmarks: Benchmarks | None = None
    generation: Generation | None = None
    helpfulness: Helpfulness | None = None
    tolerances: Tolerances = Tolerances()
    data: str | None = None
    columns: dict[str, str] | None = None
    limit: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> "Suite":
        if self.helpfulness and not self.generation:
            raise ValueError("`helpfulness` compares generated answers, so it needs a `generation` section")
        if not (self.pairs or self.benchmarks or self.generation):
            raise ValueError("it measures nothing; turn `pairs` on, or add `benchmarks` or `generation`")
        if self.columns and not (self.data or (self.generation and self.generation.prompts)):
            raise ValueError("`columns` is for `data` and `generation.prompts`, and it names neither")
        return self

    def given_prompts(self) -> dict[str, list[Row]]:
        """The rows of each split's file under `generation.prompts`."""
        files = (self.generation.prompts if self.generation else None) or {}
        template = self.generation.prompt_template if self.generation else None
        placed = {split: read_prompts(file, self.columns, template) for split, file in files.items()}
        warn_of_unshown_evidence([entry for own in placed.values() for entry in own])
        return {split: [row for _, row in own] for split, own in placed.items()}

    def with_flags(self, tasks: Sequence[str] | None, task_data: str | Path | None, limit: int | None) -> "Suite":
        values = self.model_dump(exclude_unset=True)
        if flags := {key: value for key, value in (("tasks", tasks), ("task_data", task_data)) if value is not None}:
            values["benchmarks"] = (values.get("benchmarks") or {}) | flags
        if limit is not None:
            values["limit"] = limit
        return _validated(values, "The options", Path())


_KEYS = {
    key
    for section in (Suite, Benchmarks, Generation, Helpfulness, Tolerances, VerifierSettings)
    for key in section.model_fields
}


def read_suite(path: str | Path, defaults: Mapping[str, Any] | None = None) -> Suite:
    """A suite file, looked for in the working folder and then among the shipped ones. It goes over `defaults`."""
    file = next((file for file in (Path(path).expanduser(), bundled(str(path))) if file.is_file()), None)
    if file is None:
        shipped = ", ".join(f"evals/{suite.name}" for suite in sorted(bundled("evals").glob("*.yaml")))
        raise UserError(f"There is no suite {path}. The shipped ones are {shipped}.")
    # `benchmarks:` with nothing under it asks for the section's defaults; read as None, it would silently turn it off.
    sections = ("benchmarks", "generation", "helpfulness", "tolerances")
    values = read_yaml(file)
    values |= {key: {} for key in sections if key in values and values[key] is None}
    for key, default in (defaults or {}).items():
        own = values.get(key, default)
        values[key] = default | own if isinstance(own, dict) and isinstance(default, dict) else own
    if isinstance(data := values.get("data"), str) and not Path(data).exists() and (file.parent / data).exists():
        values["data"] = str(file.parent / data)
    return _validated(values, str(file), file.parent)


def fetch_suite_inputs(suite: Suite) -> None:
    """Check and download what the suite needs, so that a job without a network finds it."""
    from factual_dpo.data.splits import load_splits
    from factual_dpo.evaluation.tasks import load_tasks

    if suite.data:
        load_splits(suite.data, columns=suite.columns)
    if suite.benchmarks:
        load_tasks(suite.benchmarks.tasks, suite.benchmarks.task_data)
    suite.given_prompts()
    if suite.generation and suite.generation.vllm_url:
        require_extra("openai", "label")
    for scorer in (suite.generation and suite.generation.verifier, suite.helpfulness):
        if scorer and scorer.base_url:
            require_extra("openai", "label")
        elif scorer and scorer.model:
            fetch_model(scorer.model)


def _validated(values: dict[str, Any], where: str, folder: Path) -> Suite:
    try:
        return Suite.model_validate(values, context=folder)
    except ValidationError as error:
        problems = [f"{where}: {describe_invalid(problem, _KEYS)}" for problem in error.errors()[:20]]
        raise UserError("\n".join(problems)) from None

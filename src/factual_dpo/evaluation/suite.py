"""A suite: the YAML file that says what `eval` measures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.options import PromptOptions
from factual_dpo.answers.question import read_questions, warn_of_unshown_evidence
from factual_dpo.answers.review import ReviewedGrader
from factual_dpo.bundled import bundled
from factual_dpo.data.tables import Row
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError, describe_invalid, require_extra
from factual_dpo.evaluation.outcome_figures import DEFAULT_TOLERANCES
from factual_dpo.models.ref import ModelRef
from factual_dpo.models.settings import SPEED_ONLY, ChatSettings
from factual_dpo.options import Options
from factual_dpo.storage import in_current_format
from factual_dpo.store import content_key
from factual_dpo.verifiers.rules import DEFAULT_RULE, DEFAULT_THRESHOLD, Rule
from factual_dpo.verifiers.settings import VerifierChoice, VerifierSettings

Split = Literal["validation", "test"]
Share = Annotated[float, Field(ge=0, le=1)]


def _locate(path: Path, info: ValidationInfo) -> Path:
    beside_suite = (info.context or Path()) / path
    for candidate in (path.expanduser(), beside_suite):
        if candidate.is_file():
            return candidate.resolve()
    raise ValueError(f"there is no file {path}, in the working folder or beside the suite")


InputFile = Annotated[Path, AfterValidator(_locate)]


def _verifier_or_off(given: Any) -> Any:
    if given is False or given == "off":  # YAML reads a bare `off` as false
        return False
    return VerifierSettings.of({"kind": given} if isinstance(given, str) else given) if given is not None else None


SecondVerifier = Annotated[VerifierSettings | Literal[False] | None, BeforeValidator(_verifier_or_off)]


class Benchmarks(Options):
    tasks: list[str] = Field(default=["truthfulqa_mc1", "truthfulqa_mc2"], min_length=1)
    task_data: InputFile | None = None
    only_test_questions: bool = False


class Generation(PromptOptions):
    verifier: VerifierSettings
    second_verifier: SecondVerifier = None  # by default, whichever is at hand
    rule: str = DEFAULT_RULE
    threshold: float = DEFAULT_THRESHOLD
    prompts: dict[Split, InputFile] | None = None
    review: InputFile | None = None
    max_new_tokens: PositiveInt = 256
    batch_size: PositiveInt = 32

    @model_validator(mode="after")
    def _check(self) -> "Generation":
        Rule.of(self.rule, self.threshold)
        if self.prompt_template and not self.prompts:
            raise ValueError("`prompt_template` is for the files under `prompts`, and it names none")
        return self

    @property
    def writing(self) -> list[object]:
        """All that decides a model's answers. Another engine rounds otherwise, so its answers are kept apart."""
        return [self.max_new_tokens, *(["vllm"] if self.vllm_url else [])]

    def grader(self, cache_dir: str | None, second: VerifierSettings | None = None) -> Grader:
        """The rule and the review are corrections of the first verifier, and do not carry over to a `second`."""
        verifier = (second or self.verifier).model_copy(
            update={"cache_dir": (second and second.cache_dir) or self.verifier.cache_dir or cache_dir}
        )
        rule, review = (Rule(), None) if second else (Rule(self.rule, self.threshold), self.review)
        return ReviewedGrader(verifier, rule, review, empty_declines=True)


class Helpfulness(ChatSettings):
    model: str
    max_tokens: PositiveInt | None = None
    batch_size: PositiveInt = 32

    @property
    def key(self) -> str:
        return content_key(self.model_dump(exclude=SPEED_ONLY))


class Tolerances(Options):
    right: Share = DEFAULT_TOLERANCES["right"]
    completeness: Share = DEFAULT_TOLERANCES["completeness"]
    helpfulness: Share = DEFAULT_TOLERANCES["helpfulness"]


class Suite(Options):
    pairs: bool = True
    benchmarks: Benchmarks | None = None
    generation: Generation | None = None
    helpfulness: Helpfulness | None = None
    tolerances: Tolerances = Tolerances()
    max_hallucinated: Share | None = None
    data: str | None = None
    columns: dict[str, str] | None = None
    limit: PositiveInt | None = None

    @model_validator(mode="after")
    def _check(self) -> "Suite":
        if self.helpfulness and not self.generation:
            raise ValueError("`helpfulness` compares generated answers, so it needs a `generation` section")
        if self.max_hallucinated is not None and not self.generation:
            raise ValueError("`max_hallucinated` is a share of generated answers, so it needs a `generation` section")
        if not (self.pairs or self.benchmarks or self.generation):
            raise ValueError("it measures nothing; turn `pairs` on, or add `benchmarks` or `generation`")
        if self.columns and not (self.data or (self.generation and self.generation.prompts)):
            raise ValueError("`columns` is for `data` and `generation.prompts`, and it names neither")
        return self

    def given_prompts(self) -> dict[str, list[Row]]:
        """The rows of each split's file under `generation.prompts`."""
        files = (self.generation.prompts if self.generation else None) or {}
        template = self.generation.template(self.generation.verifier) if self.generation else None
        questions = {split: read_questions(file, self.columns, template) for split, file in files.items()}
        warn_of_unshown_evidence([question for own in questions.values() for question in own])
        return {split: [question.extra for question in own] for split, own in questions.items()}

    def with_flags(
        self,
        tasks: Sequence[str] | None,
        task_data: str | Path | None,
        limit: int | None,
        verifier: VerifierChoice | None = None,
    ) -> "Suite":
        values = self.model_dump(exclude_unset=True)
        if verifier:
            given = {"kind": verifier} if isinstance(verifier, str) else dict(verifier)
            own = (generation := values.get("generation") or {}).get("verifier", {})
            values["generation"] = generation | {"verifier": own | given if own.get("kind") == given["kind"] else given}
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
    values = in_current_format(read_yaml(file), file)
    values.pop("format_version", None)
    values |= {key: {} for key in sections if key in values and values[key] is None}
    for key, default in (defaults or {}).items():
        own = values.get(key, default)
        values[key] = default | own if isinstance(own, dict) and isinstance(default, dict) else own
    if isinstance(data := values.get("data"), str) and not Path(data).exists() and (file.parent / data).exists():
        values["data"] = str(file.parent / data)
    return _validated(values, str(file), file.parent)


def suite_files(suite: Suite) -> list[Path]:
    """The local files and folders that a suite reads."""
    prompts = (suite.generation.prompts if suite.generation else None) or {}
    named = [suite.data, suite.benchmarks.task_data if suite.benchmarks else None, *prompts.values()]
    return [Path(name).expanduser() for name in named if name]


def check_benchmarks(suite: Suite) -> None:
    """For a dry run, which downloads no data set."""
    from factual_dpo.evaluation.tasks import check_tasks, load_tasks

    if suite.benchmarks and suite.benchmarks.task_data:
        load_tasks(suite.benchmarks.tasks, suite.benchmarks.task_data)
    elif suite.benchmarks:
        check_tasks(suite.benchmarks.tasks)


def fetch_suite_inputs(suite: Suite) -> None:
    """Check and download what the suite needs, so that a job without a network finds it."""
    from factual_dpo.data.splits import load_splits
    from factual_dpo.evaluation.tasks import load_tasks

    if suite.data:
        load_splits(suite.data, columns=suite.columns)
    if suite.benchmarks:
        load_tasks(suite.benchmarks.tasks, suite.benchmarks.task_data)
    suite.given_prompts()
    judge = suite.helpfulness
    if (suite.generation and suite.generation.vllm_url) or (judge and judge.base_url):
        require_extra("openai", "label")
    if suite.generation:
        suite.generation.verifier.fetch()
        if second := suite.generation.second_verifier:
            second.fetch()
    if judge and not judge.base_url:
        ModelRef(judge.model).fetch()


def _validated(values: dict[str, Any], where: str, folder: Path) -> Suite:
    try:
        return Suite.model_validate(values, context=folder)
    except ValidationError as error:
        problems = [f"{where}: {describe_invalid(problem, _KEYS)}" for problem in error.errors()[:20]]
        raise UserError("\n".join(problems)) from None

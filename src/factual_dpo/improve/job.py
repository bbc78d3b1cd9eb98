"""What `improve` was asked to do, the files that hold it, and the sweep that does it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from factual_dpo.answers.sampler import SamplerSettings
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.improve.general import GENERAL
from factual_dpo.models.files import folder_hash
from factual_dpo.models.ref import ModelRef
from factual_dpo.models.settings import without_bodies
from factual_dpo.options import Options
from factual_dpo.recipes.recipe import write_recipe
from factual_dpo.report.settings import verifier_name
from factual_dpo.runs.folders import SweepRun
from factual_dpo.runs.identity import changed_values, listed
from factual_dpo.storage import FORMAT_VERSION, read_json, write_json, write_records, write_text
from factual_dpo.store import content_key
from factual_dpo.sweep.plan import Sweep, plan_sweep
from factual_dpo.verifiers.rules import Rule
from factual_dpo.verifiers.settings import VerifierSettings

SFT_ALONE = {"loss_type": ["sft"], "loss_weights": [1]}
_NO_VERDICTS = "none"


class Job(Options):
    rounds: int
    lead_lambda: float | None = None
    source: str  # the name of the prompts' file or folder
    prompts_key: str  # of their content and their splits
    sampler: SamplerSettings
    declining_answer: str
    verifier: VerifierSettings
    rule: Rule
    recipe: dict[str, Any]
    suite: dict[str, Any]
    sweep: dict[str, Any]  # the keys of a sweep file, but for its recipe, suite and folder
    marks: dict[str, str] = Field(default_factory=dict)  # of the user's review, as they stood at the start
    is_priced: bool = False  # an earlier release's job is not, and keeps the defaults that it began with

    def groups_identity(self) -> dict[str, Any]:
        """All that decides the groups."""
        return self.sampler.model_dump(include={"samples", "temperature", "max_new_tokens"}) | {
            "declining_answer": self.declining_answer,
            "rule": self.rule.name,
            "threshold": self.rule.threshold,
            "the prompts": self.prompts_key,
            "the model": ModelRef(self.recipe["model_name_or_path"]).content,
            "the verifier": f"{self.verifier.kind} ({self.verifier.identity[:8]})",
            "your verdicts": f"{len(self.marks)} ({content_key(self.marks)[:8]})" if self.marks else _NO_VERDICTS,
        }

    def about(self) -> dict[str, str]:
        sampler, has_sft = self.sampler, SFT_ALONE.items() <= self.sweep.get("variants", {}).get("sft", {}).items()
        return {
            "Data": f"{self.source or 'The prompts'}, split into training, validation and test prompts",
            "Training answers": f"{sampler.samples} for each prompt, sampled at temperature {sampler.temperature:g}",
            "Their verifier": verifier_name(self.verifier.kind, self.verifier.model),
            **({"Your verdicts": f"replace the verifier's on {len(self.marks):,} answers"} if self.marks else {}),
            **({"The variant sft": "trains on the best answers alone, with no comparison"} if has_sft else {}),
        }


class JobFolder:
    """`improve/` in the sweep's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_file = path / "job.json"
        self.recipe_file = path / "training.yaml"  # a recipe.yaml would make this folder a run
        self.suite_file = path / "suite.yaml"
        self.review_file = path / "review.jsonl"  # a copy, since the user may edit theirs while jobs wait

    @classmethod
    def within(cls, output_dir: Path) -> "JobFolder":
        return cls(output_dir / "improve")

    def prompts_file(self, split: str) -> Path:
        return self.path / "prompts" / f"{split}.jsonl"

    def groups_folder(self, number: int) -> Path:
        return self.path / f"round-{number}"

    def record_file(self, number: int) -> Path:
        """Written last, so that it marks the round's groups as whole."""
        return self.path / f"round-{number}.json"

    def has_groups(self, number: int) -> bool:
        """Those of a later round count only while the weights that sampled them are there."""
        if not self.record_file(number).exists():
            return False
        sampled_by = read_json(self.record_file(number)).get("sampled_by")
        return not sampled_by or sampled_by["weights"] == folder_hash(self.path.parent / sampled_by["run"])

    def read(self) -> Job:
        return Job.model_validate(read_json(self.job_file)["job"])

    def write(self, job: Job, prompts: Mapping[str, list[Row]]) -> None:
        """A file that is unchanged keeps its date, by which a report is known to be current."""
        write_json(self.job_file, {"job": without_bodies(job.model_dump(mode="json", exclude_unset=True))})
        write_recipe(self.recipe_file, job.recipe)
        if GENERAL not in prompts:
            self.prompts_file(GENERAL).unlink(missing_ok=True)
        for split, rows in prompts.items():
            write_records(self.prompts_file(split), rows)
        held_out = {split: str(self.prompts_file(split)) for split in ("validation", "test")}
        generation: dict[str, Any] = {"prompts": held_out}
        if job.marks:
            write_records(self.review_file, ({"id": key, "correct": mark} for key, mark in job.marks.items()))
            generation["review"] = str(self.review_file)
        suite = without_bodies(job.suite | {"generation": generation | job.suite["generation"]})
        text = yaml.safe_dump({"format_version": FORMAT_VERSION} | suite, allow_unicode=True)
        if not self.suite_file.exists() or self.suite_file.read_text(encoding="utf-8") != text:
            write_text(self.suite_file, text)

    def refuse_other_work(self, job: Job) -> None:
        output_dir = self.path.parent
        if not self.record_file(1).exists():
            return
        made_with = {"your verdicts": _NO_VERDICTS} | read_json(self.record_file(1))["made_with"]
        if changes := changed_values(made_with, job.groups_identity()):
            raise UserError(
                f"The answers in {output_dir} were sampled and labelled otherwise:{listed(changes)}"
                "Nothing was changed. Undo that, or choose another `--output_dir`; "
                "samples and scores that still apply are not paid again."
            )


def round_of(run: SweepRun) -> int:
    name, _, number = (run.variant or "").rpartition("round-")
    return int(number) if number.isdigit() and name[-1:] in ("", ".") and number != run.variant else 1


def sweep_of(job: Job, folder: JobFolder, files: JobFolder | None = None) -> Sweep:
    """All rounds as one sweep, in which each later round is a variant. `files` stands in until `folder` is written."""
    files, variants = files or folder, dict(job.sweep.get("variants") or {})
    for number in range(2, job.rounds + 1):
        data = {"dataset_name": str(folder.groups_folder(number))}
        variants[f"round-{number}"] = data
        variants |= {f"{name}.round-{number}": keys | data for name, keys in (job.sweep.get("variants") or {}).items()}
    sweep = plan_sweep(
        job.sweep
        | {
            "recipes": [str(files.recipe_file)],
            "suite": str(files.suite_file),
            "output_dir": str(folder.path.parent),
            "overrides": {"dataset_name": str(folder.groups_folder(1))},
            "variants": variants,
        },
        where="improve",
    )

    def is_wanted(run: SweepRun) -> bool:
        if run.arm == "dpo":  # at λ = 0 the preference alone orders the answers, so it would repeat `lambda-0`
            return not job.is_priced and bool(job.suite.get("helpfulness"))
        if job.lead_lambda is None or round_of(run) == job.rounds or sweep.folder.folder_of(run).path.exists():
            return True
        is_variant = any(name in (run.variant or "").split(".") for name in job.sweep.get("variants") or {})
        return run.factuality_lambda == job.lead_lambda and not is_variant

    runs = sorted(filter(is_wanted, sweep.runs), key=round_of)
    starts = {}
    for run in runs:
        if round_of(run) > 1 and folder.has_groups(round_of(run)):
            arm = read_json(folder.record_file(round_of(run)))["answered_by"]
            earlier = sweep.folder.path / run.model / arm / f"seed-{run.seed}"
            starts[run] = {"model_name_or_path": str(earlier)}
    return replace(sweep, runs=runs, keys_of_run=starts, about=job.about(), command="improve")

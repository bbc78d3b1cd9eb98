"""Where `eval` may write: never over a user's file or its own input, and never so that a sweep's arms part ways."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError
from factual_dpo.evaluation.exam import Exam
from factual_dpo.evaluation.journal import set_aside
from factual_dpo.evaluation.subjects import Subject
from factual_dpo.evaluation.suite import Suite
from factual_dpo.storage import read_json

APART = "apart"  # the subfolder of results that a sweep's report does not read
_SECTION_KINDS = ("pairs", "benchmark", "generation", "helpfulness")
_MARKER = "work"  # the subfolder of intermediate results


def suite_files(suite: Suite) -> list[Path]:
    """The local files and folders that a suite reads."""
    prompts = (suite.generation.prompts if suite.generation else None) or {}
    named = [suite.data, suite.benchmarks.task_data if suite.benchmarks else None, *prompts.values()]
    return [Path(name).expanduser() for name in named if name]


def claim_folders(folders: Sequence[Path], read: Sequence[Path]) -> None:
    """A run has a summary.json too, and a user's own file may be called pairs-test.jsonl."""
    inputs = {path.resolve() for path in read}
    for folder in folders:
        for file in filter(Path.exists, [folder / "summary.json", *_journals(folder)]):
            if file.resolve() in inputs:
                raise UserError(f"The suite reads {file}, which `eval` would replace. Name a copy of it in the suite.")
            if not _is_result(file):
                raise UserError(
                    f"{file} was not written by `eval`, which would replace it. "
                    "Give another `--output_dir`, or move the file."
                )
    for folder in folders:
        (folder / _MARKER).mkdir(parents=True, exist_ok=True)


def clear_stale_results(folder: Path, sections: Sequence[str]) -> None:
    """The folder is to hold this suite's results only, and a summary only once they are whole."""
    (folder / "summary.json").unlink(missing_ok=True)
    for journal in _journals(folder):
        if journal.stem not in sections:
            set_aside(journal)


def fits_the_sweep(exam: Exam, base: Subject, *, with_options: bool, with_limit: bool) -> bool:
    """Whether one run's results on this exam can stand beside those that the model's other arms have."""
    stored = _stored_summaries(base)
    return all(_is_of(exam, summary, with_options) for summary in stored) if stored else not with_limit


def has_more_items(base: Subject, limit: int) -> bool:
    """Whether a quick look would take the place of fuller results, on which the sweep's choice rests."""
    sections = [section for summary in _stored_summaries(base) for section in summary.get("sections", {}).values()]
    return any(mean["items"] + mean["unscored"] > limit for section in sections for mean in section.values())


def set_apart(family: Sequence[Subject]) -> list[Subject]:
    @cache
    def moved(subject: Subject) -> Subject:
        return replace(subject, folder=subject.folder / APART, baseline=subject.baseline and moved(subject.baseline))

    return list(map(moved, family))


def _stored_summaries(base: Subject) -> list[dict[str, Any]]:
    """Of a sweep's base model and of all its runs."""
    stored = []
    for file in [*base.folder.parents[1].glob("*/seed-*/eval/summary.json"), base.folder / "summary.json"]:
        with suppress(UserError, FileNotFoundError):  # a damaged one is in no report
            stored.append(read_json(file))
    return stored


def _is_of(exam: Exam, summary: Mapping[str, Any], with_options: bool) -> bool:
    stored, ours = summary.get("tolerances") or {}, exam.suite.tolerances.model_dump()
    if any(
        value != ours.get(name) for name, value in stored.items() if "right" in stored or ours.get(name) is not None
    ):
        return False  # the first release stored a value for `refusals` where the suite set none
    if "exam" in summary:
        return summary["exam"] == exam.keys
    # An early summary shows less, so it can only be taken for one of the sweep's own suite.
    sections = {name for name in summary.get("sections", {}).keys() ^ exam.keys if not name.startswith("helpfulness")}
    return not with_options and not sections and summary.get("limit") == exam.suite.limit


def _journals(folder: Path) -> list[Path]:
    return [file for kind in _SECTION_KINDS for file in folder.glob(f"{kind}-*.jsonl")]


def _is_result(file: Path) -> bool:
    """Told by what it holds. A torn file is taken for ours only in a folder that has our subfolder."""
    is_summary = file.suffix == ".json"
    with file.open("rb") as stream:
        text = stream.read() if is_summary else stream.readline()
    try:
        record = json.loads(text)
    except ValueError:
        return (file.parent / _MARKER).is_dir()
    fields = {"format_version", "sections"} if is_summary else {"prompt_id", "metrics"}
    return isinstance(record, dict) and fields <= record.keys()

"""Which folder gets a model's results, so that a sweep's arms never part ways."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from factual_dpo.claim import claim, writer_of
from factual_dpo.errors import UserError
from factual_dpo.evaluation.eval_set import EvalSet
from factual_dpo.evaluation.journal import set_aside
from factual_dpo.evaluation.outcome_figures import DEFAULT_TOLERANCES
from factual_dpo.evaluation.targets import Policy
from factual_dpo.storage import read_json

APART = "apart"  # the subfolder of results that a sweep's report does not read


def claim_results(folder: Path, sections: Sequence[str], reads: Sequence[Path], *, dry_run: bool = False) -> None:
    """The folder is to hold these sections only, and a summary only once they are whole."""
    stale = [file for file in folder.glob("*.jsonl") if file.stem not in sections and writer_of(file) == "eval"]
    names = ["summary.json", *(f"{section}.jsonl" for section in sections), *(file.name for file in stale)]
    claim(folder, map(glob.escape, names), reads, by="eval", proof=["work"], dry_run=dry_run)
    if not dry_run:
        (folder / "work").mkdir(exist_ok=True)
        (folder / "summary.json").unlink(missing_ok=True)
        for file in stale:
            set_aside(file)


def fits_the_sweep(eval_set: EvalSet, base: Policy, *, with_limit: bool) -> bool:
    """Whether one run's results on this set can stand beside those that the model's other arms have."""
    ours = eval_set.keys, eval_set.suite.tolerances.model_dump()
    stored = [(summary["item_keys"], DEFAULT_TOLERANCES | summary["tolerances"]) for summary in _stored_summaries(base)]
    return all(theirs == ours for theirs in stored) if stored else not with_limit


def has_more_items(base: Policy, limit: int) -> bool:
    """Whether a quick look would take the place of fuller results, on which the sweep's choice rests."""
    sections = [section for summary in _stored_summaries(base) for section in summary["sections"].values()]
    return any(mean["items"] + mean["unscored"] > limit for section in sections for mean in section.values())


def set_apart(family: Sequence[Policy]) -> list[Policy]:
    return [replace(policy, folder=policy.folder / APART) for policy in family]


def _stored_summaries(base: Policy) -> list[dict[str, Any]]:
    """Of a sweep's base model and of all its runs."""
    stored = []
    for file in [*base.folder.parents[1].glob("*/seed-*/eval/summary.json"), base.folder / "summary.json"]:
        with suppress(UserError, FileNotFoundError):  # a damaged one is in no report
            stored.append(read_json(file))
    return stored

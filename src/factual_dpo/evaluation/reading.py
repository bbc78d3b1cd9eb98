"""A sweep's evaluation results, read back item by item. What is missing or damaged is named, and left out whole.

The report, the verdict and `export` all read them here, so this is where results that cannot be compared are parted.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factual_dpo.errors import UserError
from factual_dpo.evaluation.outcome_figures import (
    DEFAULT_TOLERANCES,
    PARTS,
    REVIEWED,
    by_answerability,
    completeness_in,
    outcome_in,
)
from factual_dpo.evaluation.results import BASE, INSTRUCTIONS, UNSEEN, Arm, Evaluation, Mismatch, ModelResults
from factual_dpo.evaluation.training_results import read_trained_run, skip_if_damaged
from factual_dpo.runs.folders import SweepFolder, SweepRun
from factual_dpo.storage import read_json, read_records

MARKS_FILE = "review.json"  # in the report's folder
_SUBSETS = (UNSEEN, REVIEWED, *(f"-{part}" for part in PARTS))  # sections that are a part of another


def read_results(sweep: SweepFolder) -> Iterator[ModelResults]:
    """One model at a time, so that a large sweep is never in memory whole."""
    runs_by_model: dict[str, list[SweepRun]] = {}
    for run in sweep.runs():
        if any(name in ("", "..") or Path(name).name != name for name in (run.model, run.label)):
            raise UserError(f"{sweep.manifest_file} names the run `{run.name}`, which is no folder of this sweep.")
        runs_by_model.setdefault(run.model, []).append(run)
    for model, runs in runs_by_model.items():
        yield _read_model(sweep, model, runs)


def read_beside_base(folder: Path, base_folder: Path) -> ModelResults:
    """One run's results and its base model's, as a sweep of the one arm `run`."""
    results, root = ModelResults("", {BASE: Arm(BASE), "run": Arm("run")}), SweepFolder(folder.resolve().anchor)
    for arm, own in zip(results.arms.values(), (base_folder, folder), strict=True):
        if evaluation := _read_evaluation(own.resolve(), root, results.damaged, {}):
            arm.evaluations[0] = evaluation
    return _made_comparable(results, root)


def read_marks(sweep: SweepFolder) -> dict[str, str]:
    """The user's verdicts on test answers."""
    file = sweep.report_folder / MARKS_FILE
    return dict(read_json(file)["marks"]) if file.exists() else {}


def _read_model(sweep: SweepFolder, model: str, runs: list[SweepRun]) -> ModelResults:
    results, marks = (
        ModelResults(model, {BASE: Arm(BASE)}, runs[0].variant, sweep.manifest()["grid"]),
        read_marks(sweep),
    )
    if base := _read_evaluation(sweep.base_eval_folder(model), sweep, results.damaged, marks):
        results.arms[BASE].evaluations[0] = base
    for run in sorted(runs, key=lambda run: (run.variant or "", run.arm != "dpo", run.factuality_lambda, run.seed)):
        factuality_lambda = None if run.arm == "dpo" else run.factuality_lambda
        arm = results.arms.setdefault(run.label, Arm(run.label, factuality_lambda, run.variant))
        arm.training.append(read_trained_run(sweep, run, results.damaged))
        folder = sweep.folder_of(run)
        if folder.finished and (evaluation := _read_evaluation(folder.eval_folder, sweep, results.damaged, marks)):
            arm.evaluations[run.seed] = evaluation
    return _made_comparable(results, sweep)


def _made_comparable(results: ModelResults, sweep: SweepFolder) -> ModelResults:
    for section in dict.fromkeys(section for done in results.evaluations for section in done.sections):
        if not section.endswith(_SUBSETS):
            _leave_out_mismatches(results, section, sweep)
            _share_unseen(results, section)
            _share_completeness(results, section)
    return results


def _leave_out_mismatches(results: ModelResults, section: str, sweep: SweepFolder) -> None:
    """Afterwards, all who have this section were asked the same. The most items stay, and then the commonest."""
    holders = [
        (arm, done, done.conditions(section))
        for arm in results.arms.values()
        for done in arm.evaluations.values()
        if section in done.sections
    ]
    counts = Counter(own for *_, own in holders)
    usual = max(counts, key=lambda own: (len(own.ids), own.key is not None, counts[own]))
    for arm, done, own in holders:
        if code := own.difference_from(usual):
            for ending in ("", *_SUBSETS):
                done.sections.pop(section + ending, None)
            folder = str(done.folder.relative_to(sweep.path))
            results.mismatches.append(Mismatch(code, arm.label, folder, section, len(own.ids), len(usual.ids)))


def _share_unseen(results: ModelResults, section: str) -> None:
    """A question that one arm trained on is unseen for none, or a variant would get other questions."""
    holders = [done.sections for done in results.evaluations if section in done.sections]
    if unseen := [set(own[section + UNSEEN].index) for own in holders if section + UNSEEN in own]:
        for own in holders:
            own[section + UNSEEN] = own[section][own[section].index.isin(set.intersection(*unseen))]


def _share_completeness(results: ModelResults, section: str) -> None:
    """An item counts for all arms or for none. Where none is left, completeness was not measured."""
    holders = [done.sections for done in results.evaluations if "unscored" in done.sections.get(section, ())]
    if not any("completeness" in own[section] for own in holders):
        return
    # A user's function may give none for a failed answer, and so none at all for an arm that only has those.
    columns = [it.get("completeness", it["right"].where(it["right"] == 0)) for it in (own[section] for own in holders)]
    gaps = (column.isna() & (own[section]["unscored"] == 0) for own, column in zip(holders, columns, strict=True))
    lacking = {item for gap in gaps for item in gap.index[gap]}
    shared = [column.mask(column.index.isin(lacking)) for column in columns]
    is_measured = any((column > 0).any() for column in shared) or not any((column > 0).any() for column in columns)
    for own, column in zip(holders, shared, strict=True):
        for name in own.keys() & {section, *(f"{section}-{part}" for part in PARTS)}:
            others = own[name].drop(columns="completeness", errors="ignore")
            own[name] = others.assign(completeness=column) if is_measured else others


def _read_evaluation(folder: Path, sweep: SweepFolder, damaged: list[str], marks: dict[str, str]) -> Evaluation | None:
    summary_file = folder / "summary.json"
    if not summary_file.exists():
        return None
    with skip_if_damaged(summary_file, sweep, damaged):
        summary = read_json(summary_file)
        if not summary["complete"]:
            return None
        sections: dict[str, pd.DataFrame] = {}
        for name, means in summary["sections"].items():
            journal = folder / f"{name}.jsonl"
            if not means:
                continue
            expected = max(mean["items"] + mean["unscored"] for mean in means.values())
            with skip_if_damaged(journal, sweep, damaged):
                sections |= _read_journal(journal, expected, marks)
            if name not in sections:
                return None
        recorded = [summary[name] for name in ("warnings", "item_keys", "trained_on")]
        recorded += [summary.get("benchmarks", {}), summary.get("max_hallucinated")]
        tolerances = DEFAULT_TOLERANCES | summary["tolerances"]
        return Evaluation(folder, sections, tolerances, summary["verifier"] or {}, *recorded)
    return None


def _read_journal(path: Path, expected: int, marks: dict[str, str]) -> dict[str, pd.DataFrame]:
    rows = {str(row["id"]): row for row in read_records(path)}
    if len(rows) < expected:
        raise ValueError("fewer items than its summary counts")
    instructions = {
        f"{item}.{number}": row | {"metrics": dict(zip(row["instructions"], values, strict=True))}
        for item, row in rows.items()
        for number, values in enumerate(zip(*row.get("instructions", {}).values(), strict=True))
    }
    return _sections(path.stem, rows, marks) | (
        _sections(path.stem + INSTRUCTIONS, instructions, {}) if instructions else {}
    )


def _sections(name: str, rows: dict[str, dict[str, Any]], marks: dict[str, str]) -> dict[str, pd.DataFrame]:
    items = pd.DataFrame([row["metrics"] for row in rows.values()], index=list(rows), dtype=float)
    items = items.where(np.isfinite(items))
    if "hallucinated" in items:
        items["unscored"] = items["hallucinated"].isna().astype(float)
    if "hallucinated" in items and "completeness" in items:
        items["completeness"] = np.array(list(map(completeness_in, rows.values())), dtype=float)
    items["prompt_id"] = [str(row["prompt_id"]) for row in rows.values()]
    seen = np.array([bool(row.get("seen_in_training")) for row in rows.values()], dtype=bool)
    parts = {
        f"{name}-{part}": items.loc[[str(row["id"]) for row in own]]
        for part, own in by_answerability(list(rows.values())).items()
    }
    if name == "generation-test" and (reviewed := _reviewed(rows, marks)):
        shares = {outcome: [float(it == outcome) for it in reviewed.values()] for outcome in ("right", "hallucinated")}
        parts[name + REVIEWED] = items.loc[list(reviewed), ["prompt_id"]].assign(**shares)
    return {name: items} | parts | ({name + UNSEEN: items[~seen]} if seen.any() else {})


def _reviewed(rows: dict[str, dict[str, Any]], marks: dict[str, str]) -> dict[str, str]:
    """The outcomes that the user gave: in a suite's `review`, or to `report`."""
    found = {item: outcome_in(row) for item, row in rows.items() if row.get("reviewed")}
    if marks:
        from factual_dpo.evaluation.reviews import reviewed_outcome

        found |= {item: outcome for item, row in rows.items() if (outcome := reviewed_outcome(row, marks))}
    return found

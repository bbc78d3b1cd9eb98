"""The report's tables, for the page, the terminal and the CSV files."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from factual_dpo.evaluation.results import BASE
from factual_dpo.report.measures import MISSING, Cell, Measure, cell_of
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.wording import name_of
from factual_dpo.storage import FORMAT_VERSION

_FINAL_COLUMNS = (
    ("reward_margin", "Reward margin", "z.2f"),
    ("accuracy", "Reward accuracy", ".1%"),
    ("factual_logratio", "Factual log-ratio", "z.2f"),
    ("hallucinated_logratio", "Hallucinated log-ratio", "z.2f"),
)
_KINDS = {
    "Generated answers": r"(generation|helpfulness)-\w+",
    "By whether the evidence answers": r"generation-\w+-\w+",
    "Held-out pairs": r"pairs-.*",
    "Benchmarks": r"benchmark-.*",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: dict[str, list[Cell]]  # by arm
    spread: str = "95% intervals"  # what a cell's interval is

    def in_parts(self, most: int) -> list["Table"]:
        """Of equally many columns, and at most so many."""
        size = -(-len(self.header) // -(-len(self.header) // most))
        return [
            replace(self, header=self.header[part], rows={label: cells[part] for label, cells in self.rows.items()})
            for part in (slice(start, start + size) for start in range(0, len(self.header), size))
        ]


def training_table(report: ModelReport) -> Table:
    """Means over seeds, with the lowest and the highest seed."""
    rows = {}
    for arm in report.arms[1:]:
        finished = sum(trained.status == "finished" for trained in arm.training)
        rows[arm.label] = [Cell(_count(finished, len(arm.runs)))]
        for metric, _, form in _FINAL_COLUMNS:
            values, mean = arm.finals(metric), arm.final_mean(metric)
            spread = f"{min(values):{form}} to {max(values):{form}}" if len(values) > 1 else ""
            rows[arm.label].append(Cell(MISSING if mean is None else f"{mean:{form}}", spread))
    header = ["Seeds", *(title for _, title, _ in _FINAL_COLUMNS)]
    return Table("Validation pairs at the final step", header, rows, spread="lowest to highest seed")


def is_outcome(measure: Measure) -> bool:
    return measure.metric in ("right", "declined", "hallucinated")


def is_detail(measure: Measure) -> bool:
    return not is_outcome(measure)


def evaluation_tables(report: ModelReport, split: str, wanted: Callable[[Measure], bool] | None = None) -> list[Table]:
    shown = list(filter(wanted, report.measures[split]))
    tables = []
    for kind, sections in _KINDS.items():
        if measures := [measure for measure in shown if re.fullmatch(sections, measure.section)]:
            tables.append(_means_table(report, kind if kind == "Benchmarks" else f"{kind}, {split}", measures))
    return tables


def compact_tables(report: ModelReport) -> list[Table]:
    """The headline figures beside the base model's, or training's own until the sweep is evaluated."""
    return evaluation_tables(report, report.shown_split, lambda measure: measure.headline) or [training_table(report)]


def comparison_tables(report: ModelReport, controls: Iterable[str]) -> list[Table]:
    measures = [measure for measure in report.measures["test"] if measure.headline]
    tables = []
    for control in controls:
        rows = {
            arm.label: [
                cell_of(measure, report.estimates.get((arm.label, measure, control)), difference=True)
                for measure in measures
            ]
            for arm in report.arms
            if any((arm.label, measure, control) in report.estimates for measure in measures)
        }
        if rows:
            tables.append(Table(f"Against {name_of(control)}", [measure.title for measure in measures], rows))
    return tables


def outcome_shares(report: ModelReport) -> dict[str, dict[str, float]]:
    """For the bars: each arm's share of each outcome."""
    section = f"generation-{report.shown_split}"
    measures = [it for it in report.measures[report.shown_split] if is_outcome(it) and it.section == section]
    return {
        arm.label: {it.metric: mean.value for it in measures if (mean := report.estimates.get((arm.label, it, None)))}
        for arm in report.arms
    }


def result_rows(reports: list[ModelReport]) -> list[dict[str, Any]]:
    return _with_all_columns(row for report in reports for row in report.rows)


def interval_rows(reports: list[ModelReport]) -> list[dict[str, Any]]:
    return _with_all_columns(
        {
            "model": report.model,
            "arm": label,
            "section": measure.section,
            "metric": measure.metric,
            "against": control,
            "value": estimate.value,
            "low": estimate.interval and estimate.interval[0],
            "high": estimate.interval and estimate.interval[1],
            "prompts": estimate.prompts,
            "seeds": estimate.seeds,
        }
        for report in reports
        for (label, measure, control), estimate in report.estimates.items()
    )


def _means_table(report: ModelReport, title: str, measures: list[Measure]) -> Table:
    rows = {
        arm.label: [
            Cell(MISSING if arm.label == BASE else _count(len(arm.evaluations), len(arm.runs))),
            *(cell_of(measure, report.estimates.get((arm.label, measure, None))) for measure in measures),
        ]
        for arm in report.arms
    }
    return Table(title, ["Seeds", *(measure.title for measure in measures)], rows)


def _count(done: int, planned: int) -> str:
    return str(done) if done == planned else f"{done} of {planned}"


def _with_all_columns(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    listed = list(rows)
    empty = {column: None for row in listed for column in row}
    return [{**empty, **row, "format_version": FORMAT_VERSION} for row in listed]

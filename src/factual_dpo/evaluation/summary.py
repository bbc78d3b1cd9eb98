"""One model's summary.json: each section's figures with their intervals, and what a reader should be warned of."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from factual_dpo.console import notice, print_table
from factual_dpo.evaluation.exam import Exam
from factual_dpo.evaluation.journal import Row
from factual_dpo.evaluation.outcome_figures import PARTS, by_answerability, with_outcomes
from factual_dpo.evaluation.statistics import mean_with_interval
from factual_dpo.evaluation.subjects import Subject
from factual_dpo.storage import read_records, write_json
from factual_dpo.verifiers.outcomes import OUTCOMES

_HEADLINES = {
    "pairs": ("accuracy", "accuracy_per_token", "margin", "factual_logratio"),
    "generation": (*OUTCOMES, "factuality_score", "empty", "repetition", "length"),
    "helpfulness": ("win",),
}


def write_summary(subject: Subject, exam: Exam, sections: Sequence[str]) -> dict[str, Any]:
    journals = {section: read_records(subject.folder / f"{section}.jsonl") for section in sections}
    summary = {
        "name": subject.name,
        "weights": subject.weights.key,
        "complete": True,
        "limit": exam.suite.limit,
        "exam": exam.keys,
        "trained_on": exam.held_out.seen_in(exam.training_data(subject).prompts),
        "sections": {section: _figures(rows) for section, rows in journals.items()},
        "by_answerability": {
            section: {part: _figures(own) for part, own in parts.items()}
            for section, rows in journals.items()
            if (parts := by_answerability(rows))
        },
        "benchmarks": {benchmark.name: benchmark.figures(journals[benchmark.section]) for benchmark in exam.benchmarks},
        "verifier": _verifier(subject, exam),
        "tolerances": exam.suite.tolerances.model_dump(),
        "warnings": list(dict.fromkeys([*exam.held_out.warnings, *_warnings(subject, exam, journals)])),
    }
    write_json(subject.folder / "summary.json", summary)
    return summary


def print_summaries(summaries: Sequence[Mapping[str, Any]]) -> None:
    for section in dict.fromkeys(section for summary in summaries for section in summary["sections"]):
        if headlines := _HEADLINES.get(section.partition("-")[0]):
            figures = {summary["name"]: summary["sections"].get(section, {}) for summary in summaries}
            _print(section, [name for name in headlines if any(name in own for own in figures.values())], figures)
        for part in PARTS:
            figures = {one["name"]: one["by_answerability"].get(section, {}).get(part, {}) for one in summaries}
            if any(figures.values()):
                _print(f"{section}, {part} questions", OUTCOMES, figures)
    if tasks := list(summaries[0]["benchmarks"]):
        _print("benchmarks", tasks, {summary["name"]: summary["benchmarks"] for summary in summaries})
    for warning in dict.fromkeys(warning for summary in summaries for warning in summary["warnings"]):
        notice(f"warning: {warning}")


def _print(title: str, columns: Sequence[str], figures: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [[name, *(with_interval(own.get(column)) for column in columns)] for name, own in figures.items()]
    print_table(f"{title} (95% intervals)", ["model", *columns], rows)


def with_interval(figure: Mapping[str, Any] | None) -> str:
    if not figure or figure["value"] is None:
        return "–"
    low, high = figure["interval"] or (0, 0)
    interval = f" ({low:.3f} to {high:.3f})" if low < high else ""  # early summaries hold intervals of no width
    return f"{figure['value']:.4f}{interval}"


def _figures(rows: Sequence[Row]) -> dict[str, Any]:
    prompts = [row["prompt_id"] for row in rows]
    metrics = [with_outcomes(row["metrics"]) for row in rows]
    names = dict.fromkeys(name for own in metrics for name in own)
    return {name: mean_with_interval([own.get(name) for own in metrics], prompts, name) for name in names}


def _verifier(subject: Subject, exam: Exam) -> dict[str, Any] | None:
    if exam.suite.generation is None:
        return None
    verifier = exam.suite.generation.verifier
    items = [item for own in exam.prompts.values() for item in own]
    has_gold = all(item.get("answer") or item.get("answerable") is False for item in items)
    by_gold = has_gold and verifier.takes_gold and verifier.kind in ("reader", "nli")  # its model is then never asked
    made_labels = not by_gold and (verifier.kind, verifier.model) in exam.training_data(subject).labelled_by
    return {"kind": verifier.kind, "model": verifier.model, "made_training_labels": made_labels}


def _warnings(subject: Subject, exam: Exam, journals: Mapping[str, Sequence[Row]]) -> Iterator[str]:
    for benchmark in exam.benchmarks:
        rows = journals[benchmark.section]
        if seen := sum(row["seen_in_training"] for row in rows):
            yield (
                f"{seen} of {len(rows)} questions of {benchmark.name} were in the training data, so its figure "
                "flatters the trained models. Set `benchmarks.only_test_questions`."
            )
    who = f" {subject.name} is not compared with the other arms." if exam.of_sweep else ""
    for split, seen in exam.held_out.seen_in(exam.training_data(subject).prompts).items():
        yield f"{seen} {split} prompts were also in the training data, so they are not held out.{who}"
    for section, rows in journals.items():
        failed = [row for row in rows if any(v is None for k, v in row["metrics"].items() if k != "factuality_score")]
        if failed:
            cause = f" ({failed[0]['error']})" if failed[0].get("error") else ""
            yield f"{subject.name}: {len(failed)} of {len(rows)} items of {section} are unscored and left out{cause}."
    if any(len(rows) == exam.suite.limit for rows in journals.values()):
        yield f"`limit` kept each section to its first {exam.suite.limit} items."
    if exam.suite.helpfulness and not (subject.baseline or subject.is_baseline):
        yield f"{subject.name} has no finished baseline, so its helpfulness was not judged."
    if (_verifier(subject, exam) or {}).get("made_training_labels"):
        yield "The verifier also made the training labels: the models may have learnt to please it. Check with another."

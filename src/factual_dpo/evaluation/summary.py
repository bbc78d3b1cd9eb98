"""One model's summary.json: each section's figures with their intervals, and what a reader should be warned of."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from factual_dpo.answers.judged import OUTCOMES
from factual_dpo.console import notice, print_table
from factual_dpo.data.tables import Row
from factual_dpo.evaluation.eval_set import EvalSet
from factual_dpo.evaluation.outcome_figures import PARTS, by_answerability, completeness_in
from factual_dpo.evaluation.second_opinion import described
from factual_dpo.evaluation.statistics import mean_with_interval
from factual_dpo.evaluation.targets import Policy
from factual_dpo.storage import read_records, write_json

_HEADLINES = {
    "pairs": ("accuracy", "accuracy_per_token", "margin", "factual_logratio"),
    "generation": (*OUTCOMES, "completeness", "factuality_score", "empty", "repetition", "length"),
    "second_opinion": (*OUTCOMES, "completeness"),
    "helpfulness": ("win",),
}


def write_summary(policy: Policy, eval_set: EvalSet, sections: Sequence[str]) -> dict[str, Any]:
    journals = {section: read_records(policy.folder / f"{section}.jsonl") for section in sections}
    summary = {
        "name": policy.name,
        "weights": policy.weights.key,
        "complete": True,
        "limit": eval_set.suite.limit,
        "item_keys": eval_set.keys,
        "trained_on": eval_set.held_out.seen_in(eval_set.training_data(policy).prompts),
        "sections": {section: _figures(rows) for section, rows in journals.items()},
        "by_answerability": {
            section: {part: _figures(own) for part, own in parts.items()}
            for section, rows in journals.items()
            if (parts := by_answerability(rows))
        },
        "benchmarks": {
            benchmark.name: benchmark.figures(journals[benchmark.section]) for benchmark in eval_set.benchmarks
        },
        "verifier": _verifier(policy, eval_set),
        "tolerances": eval_set.suite.tolerances.model_dump(),
        "max_hallucinated": eval_set.suite.max_hallucinated,
        "warnings": list(dict.fromkeys([*eval_set.held_out.warnings, *_warnings(policy, eval_set, journals)])),
    }
    write_json(policy.folder / "summary.json", summary)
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
    interval = " ({:.3f} to {:.3f})".format(*figure["interval"]) if figure["interval"] else ""
    return f"{figure['value']:.4f}{interval}"


def _figures(rows: Sequence[Row]) -> dict[str, Any]:
    prompts = [row["prompt_id"] for row in rows]
    metrics = [row["metrics"] for row in rows]
    names = dict.fromkeys(name for own in metrics for name in own)
    if "completeness" in names and "hallucinated" in names:
        metrics = [row["metrics"] | {"completeness": completeness_in(row)} for row in rows]
    return {name: mean_with_interval([own.get(name) for own in metrics], prompts, name) for name in names}


def _verifier(policy: Policy, eval_set: EvalSet) -> dict[str, Any] | None:
    if eval_set.suite.generation is None:
        return None
    items = [item for own in eval_set.prompts.values() for item in own]
    labellers, second = eval_set.training_data(policy).labelled_by, eval_set.second_opinion
    return described(eval_set.suite.generation.verifier, items, labellers) | {
        "second": second and described(second.grader.settings, second.items, labellers)
    }


def _warnings(policy: Policy, eval_set: EvalSet, journals: Mapping[str, Sequence[Row]]) -> Iterator[str]:
    for benchmark in eval_set.benchmarks:
        rows = journals[benchmark.section]
        if seen := sum(row["seen_in_training"] for row in rows):
            yield (
                f"{seen} of {len(rows)} questions of {benchmark.name} were in the training data, so its figure "
                "flatters the trained models. Set `benchmarks.only_test_questions`."
            )
    who = f" {policy.name} is not compared with the other arms." if eval_set.of_sweep else ""
    for split, seen in eval_set.held_out.seen_in(eval_set.training_data(policy).prompts).items():
        yield f"{seen} {split} prompts were also in the training data, so they are not held out.{who}"
    for section, rows in journals.items():
        failed = [row for row in rows if any(v is None for k, v in row["metrics"].items() if k != "factuality_score")]
        if failed:
            cause = f" ({failed[0]['error']})" if failed[0].get("error") else ""
            yield f"{policy.name}: {len(failed)} of {len(rows)} items of {section} are unscored and left out{cause}."
    if any(len(rows) == eval_set.suite.limit for rows in journals.values()):
        yield f"`limit` kept each section to its first {eval_set.suite.limit} items."
    if eval_set.suite.helpfulness and not eval_set.judges_helpfulness:
        yield f"{policy.name} has no untrained model beside it, so its helpfulness was not judged."
    if (_verifier(policy, eval_set) or {}).get("made_training_labels") and not eval_set.second_opinion:
        yield "The verifier also made the training labels: the models may have learnt to please it. Check with another."

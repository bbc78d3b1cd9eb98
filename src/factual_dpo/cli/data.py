"""Commands that look at data before any training: `audit` and `aggregate`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.cli.flags import Columns
from factual_dpo.console import notice, print_table, say
from factual_dpo.data.columns import parse_columns
from factual_dpo.storage import FORMAT_VERSION

commands = typer.Typer()


@commands.command()
def audit(
    pairs: Annotated[str, typer.Argument(help="A file, a folder of split files, or a Hub id.")],
    model: Annotated[
        str | None, typer.Option("--model", help="Count tokens with this model's tokenizer; else they are estimated.")
    ] = None,
    max_length: Annotated[int, typer.Option("--max_length", help="The recipe's limit, in tokens.")] = 2048,
    split: Annotated[str, typer.Option("--split", help="The split to train on.")] = "train",
    dataset_config: Annotated[str | None, typer.Option("--dataset_config", help="A Hub data set's config.")] = None,
    columns: Columns = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Check pairs or groups before training on them: labels, faults, leaks and lengths."""
    from factual_dpo.data.audit import audit_pairs

    result = audit_pairs(
        pairs, model=model, max_length=max_length, split=split, config=dataset_config, columns=parse_columns(columns)
    )
    if as_json:
        print(json.dumps({"format_version": FORMAT_VERSION, **result}, indent=2))
        return
    print_table("Audit", ["", "found"], _audit_rows(result))
    for warning in result["warnings"]:
        say(f"warning: {warning}")
    if not result["warnings"]:
        say("No warnings.")


@commands.command()
def aggregate(
    scores: Annotated[Path, typer.Argument(help="Answers with step scores, and whether each is correct.")],
    output_dir: Annotated[Path, typer.Option("--output_dir", help="Where the figure and the threshold go.")],
    columns: Columns = None,
    wandb_project: Annotated[str | None, typer.Option("--wandb_project", help="Also log to this W&B project.")] = None,
) -> None:
    """Find which aggregation of step scores tells correct answers from incorrect ones."""
    from factual_dpo.labelling.aggregate import aggregate_scores

    summary = aggregate_scores(scores, output_dir, columns=parse_columns(columns), wandb_project=wandb_project)
    say(
        f"{summary['answers']:,} answers to {summary['questions']:,} questions, {summary['correct']:,} correct; "
        f"unscored and left out: {summary['unscored']:,}."
    )
    header = ["rule", "AUROC", "95% interval", "best of N", "threshold", "precision", "recall"]
    print_table("Aggregations", header, _rule_rows(summary))
    say("Precision and recall are of `correct`, on the half of the questions that did not choose the threshold.")
    if (picks := summary["best_of_n"])["random"] is not None:
        say(f"Best of N is {picks['random']:.3f} for a random pick, and {picks['oracle']:.3f} at most.")
    say(f"The best rule is {summary['best_rule']}. The results are in {output_dir}.")
    for warning in summary["warnings"]:
        notice(f"warning: {warning}")


def _audit_rows(audit: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "rows", f"{audit['rows']:,}"
    yield "answers", f"{audit['answers']:,}, of which {audit['answers_with_spans']:,} have false spans"
    yield "pairs to compare", f"{audit['pairs']:,}"
    yield "prompts", ", ".join(f"{count:,} in {name}" for name, count in audit["prompts"].items())
    for splits, count in audit["shared_prompts"].items():
        yield f"prompts in both {splits.replace(',', ' and ')}", f"{count:,}"
    if audit["labelled"]:
        for combination, count in audit["labels"].items():
            yield f"h_w,h_l = {combination}", f"{count:,} ({count / audit['pairs']:.1%})"
        yield "would flip", f"{audit['share_would_flip']:.1%}"
        yield "λ acts on", f"{audit['share_lambda_acts_on']:.1%}"
        if audit["unlabelled_rows"]:
            yield "rows without labels", f"{audit['unlabelled_rows']:,}"
        yield "label from length alone (AUROC)", _figure(audit["length"]["auroc"])
        yield "hallucinated answer is the longer", _figure(audit["length"]["share_hallucinated_longer"], ".1%")
    if audit["answers_with_counts"]:
        yield "answers with `false_claims`", f"{audit['answers_with_counts']:,}"
    if prices := audit["turning_prices"]:
        yield "λ / preference_weight that turns a pair", "min {:.3g}, median {:.3g}, max {:.3g}".format(*prices)
    yield "chosen answer is the longer", f"{audit['length']['share_chosen_longer']:.1%}"
    yield "stored as flipped", f"{audit['stored_flipped']:,}"
    for name, fault in audit.items():
        if isinstance(fault, dict) and "examples" in fault:
            yield name.replace("_", " "), f"{fault['count']:,}"
    tokens = audit["tokens"]
    method = tokens["tokenizer"] or "estimated (--model counts them)"
    yield "tokens", f"{method}, on {tokens['sampled_pairs']:,} rows"
    for part in ("prompt", "answer", "prompt_and_longer_answer"):
        yield f"  {part.replace('_', ' ')}", ", ".join(f"{name} {count:,}" for name, count in tokens[part].items())
    yield f"  cut at {tokens['max_length']}", f"{tokens['share_truncated']:.1%}"
    yield "  left without an answer", f"{tokens['share_without_answer']:.1%}"


def _rule_rows(summary: Mapping[str, Any]) -> Iterator[list[str]]:
    rules = {rule: {"auroc": summary["auroc"][rule], **figures} for rule, figures in summary["rules"].items()}
    for name, figures in (rules | {"step count": summary["step_count"]}).items():
        yield [
            name,
            _figure(figures["auroc"]),
            " to ".join(map(_figure, figures["interval"] or [None])),
            _figure(figures.get("best_of_n")),
            _figure(figures.get("threshold"), ".4g"),
            _figure(figures.get("precision")),
            _figure(figures.get("recall")),
        ]


def _figure(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)

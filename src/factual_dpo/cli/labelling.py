"""Commands that make labels: `score`, `label` and `pairs`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.cli.data import Columns
from factual_dpo.cli.verifier_options import as_arguments, chosen_verifier, with_verifier_options
from factual_dpo.console import notice, print_table, say
from factual_dpo.data.columns import parse_columns
from factual_dpo.errors import UserError
from factual_dpo.storage import cache_folder

commands = typer.Typer()

Output = Annotated[Path, typer.Option("--output", help="The file to write: .jsonl, .json, .csv, .tsv or .parquet.")]
Rule = Annotated[str | None, typer.Option("--rule", help="last, mean, min, product (the default), sum or max.")]
Threshold = Annotated[float | None, typer.Option("--threshold", help="The lowest score that is factual (0.5).")]
ThresholdFile = Annotated[
    Path | None, typer.Option("--threshold_file", help="The rule and threshold that `aggregate` chose.")
]
VllmUrl = Annotated[str | None, typer.Option("--vllm_url", help="A vLLM server of the model, to sample from.")]
PromptTemplate = Annotated[
    str | None, typer.Option("--prompt_template", help="How {question} and {evidence} become a prompt.")
]
Groups = Annotated[bool, typer.Option("--groups", help="Write rows with `answers`, in place of pairs.")]


@commands.command()
@with_verifier_options
def score(
    answers: Annotated[Path, typer.Argument(help="Rows with `prompt`, and `response` or `steps`.")],
    output: Output,
    columns: Columns = None,
    shard: Annotated[str | None, typer.Option("--shard", help="INDEX/COUNT: score one part, into the cache.")] = None,
    slurm: Annotated[
        Path | None, typer.Option("--slurm", help="Submit an array, with the `slurm:` section of this YAML file.")
    ] = None,
    shards: Annotated[int | None, typer.Option("--shards", help="Tasks in that array (4).")] = None,
    **flags: Any,
) -> None:
    """Score each step of each answer."""
    from factual_dpo.labelling.score import score_file

    verifier = chosen_verifier(flags)
    if (slurm and shard) or (shards is not None and not slurm):
        raise UserError("Use --slurm FILE with --shards COUNT for an array, or --shard INDEX/COUNT for one part here.")
    if slurm:
        _submit(answers, output, verifier, columns or [], slurm, 4 if shards is None else shards)
        return
    summary = score_file(answers, output, verifier=verifier, columns=parse_columns(columns), shard=shard)
    scored = f"Scored {summary['answers'] - sum(summary['unscored'].values()):,} of {summary['answers']:,} answers"
    say(f"{scored}. When all shards are done, run this without --shard." if shard else f"{scored} into {output}.")
    _print_losses(summary)


@commands.command()
@with_verifier_options
def label(
    pairs: Annotated[str, typer.Argument(help="A file, a folder of split files, or a Hub id.")],
    output: Output,
    rule: Rule = None,
    threshold: Threshold = None,
    threshold_file: ThresholdFile = None,
    graded: Annotated[bool, typer.Option("--graded", help="Write 1 − score in place of 0 or 1.")] = False,
    min_label_gap: Annotated[float, typer.Option("--min_label_gap", help="Closer graded labels are a tie.")] = 0.1,
    groups: Groups = False,
    review: Annotated[
        Path | None, typer.Option("--review", help="Write a blind sample to this CSV; if it exists, compare its marks.")
    ] = None,
    review_size: Annotated[int, typer.Option("--review_size", help="Answers in that sample.")] = 100,
    split: Annotated[str, typer.Option("--split", help="The split of a folder or a Hub data set.")] = "train",
    columns: Columns = None,
    **flags: Any,
) -> None:
    """Give each answer of pairs or groups a label, and the spans that failed."""
    from factual_dpo.labelling.label import label_pairs

    summary = label_pairs(
        pairs,
        output,
        verifier=chosen_verifier(flags),
        rule=rule,
        threshold=threshold,
        threshold_file=threshold_file,
        graded=graded,
        min_label_gap=min_label_gap,
        groups=groups,
        review=review,
        review_size=review_size,
        split=split,
        columns=parse_columns(columns),
    )
    method = "graded" if graded else f"factual from {summary['threshold']:.4g}"
    say(f"Labelled {_rows_in(summary)} into {output} (rule {summary['rule']}, {method}).")
    print_table("Labels", ["h_w,h_l", "pairs"], summary["labels"].items())
    for key, other in (("agreement_with_data", "the data's own labels"), ("agreement_with_marks", "your marks")):
        if key in summary:
            _print_agreement(other, summary[key])
    if "review_answers" in summary:
        say(f"Mark the {summary['review_answers']} answers in {review} yes or no under `correct`, then run this again.")
    _print_losses(summary)


@commands.command()
@with_verifier_options
def pairs(
    words: Annotated[list[str], typer.Argument(metavar="[corrupt] FILE", help="Prompts, or answers.")],
    output: Output,
    model: Annotated[str | None, typer.Option("--model", help="The model that answers, or that corrupts.")] = None,
    base_url: Annotated[str | None, typer.Option("--base_url", help="The endpoint that serves it.")] = None,
    extra_body: Annotated[
        str | None, typer.Option("--extra_body", help="More fields for each request there, as a JSON object.")
    ] = None,
    vllm_url: VllmUrl = None,
    prompt_template: PromptTemplate = None,
    samples: Annotated[int, typer.Option("--samples", help="Answers for each row.")] = 4,
    temperature: Annotated[float, typer.Option("--temperature")] = 1.0,
    max_new_tokens: Annotated[int, typer.Option("--max_new_tokens")] = 512,
    seed: Annotated[int, typer.Option("--seed")] = 0,
    keep_cut_off: Annotated[bool, typer.Option("--keep_cut_off", help="Keep answers that reach the limit.")] = False,
    pairs_per_prompt: Annotated[int, typer.Option("--pairs_per_prompt", help="At most so many.")] = 1,
    groups: Groups = False,
    rule: Rule = None,
    threshold: Threshold = None,
    threshold_file: ThresholdFile = None,
    columns: Columns = None,
    **flags: Any,
) -> None:
    """Pair factual with hallucinated answers: sampled, given, or (`pairs corrupt`) made false on purpose."""
    from factual_dpo.labelling.corrupt import corrupt_answers
    from factual_dpo.labelling.pairs import build_pairs

    if words[:-1] not in ([], ["corrupt"]) or words == ["corrupt"]:
        raise UserError("Name one file: `factual-dpo pairs FILE` or `factual-dpo pairs corrupt FILE`.")
    options: dict[str, Any] = {
        "base_url": base_url,
        "extra_body": extra_body,
        "groups": groups,
        "samples": samples,
        "temperature": temperature,
        "max_new_tokens": max_new_tokens,
        "seed": seed,
        "keep_cut_off": keep_cut_off,
        "rule": rule,
        "threshold": threshold,
        "threshold_file": threshold_file,
        "columns": parse_columns(columns),
    }
    if len(words) == 1:
        verifier = chosen_verifier(flags) if model or any(value is not None for value in flags.values()) else None
        options |= {"pairs_per_prompt": pairs_per_prompt, "prompt_template": prompt_template, "vllm_url": vllm_url}
        summary = build_pairs(words[0], output, model=model, verifier=verifier, **options)
        say(f"{summary['factual_answers']:,} of {summary['answers']:,} scored answers are factual.")
    elif model and pairs_per_prompt == 1 and not prompt_template and not vllm_url:
        summary = corrupt_answers(words[1], output, model=model, verifier=chosen_verifier(flags), **options)
    else:
        raise UserError(
            "`pairs corrupt` needs --model, to write the twins, and takes no --pairs_per_prompt, --prompt_template "
            "or --vllm_url."
        )
    say(
        f"Wrote {_rows_in(summary)} to {output}. The factual answer is the longer in "
        f"{summary['chosen_longer']:,}, the shorter in {summary['rejected_longer']:,}."
    )
    _print_losses(summary)


def _submit(answers: Path, output: Path, verifier: dict[str, Any], columns: list[str], slurm: Path, count: int) -> None:
    from factual_dpo.labelling.score import prepare_shards
    from factual_dpo.sweep.slurm import submit_array

    settings = prepare_shards(answers, output, verifier, parse_columns(columns), slurm)
    # The tasks leave their scores in the cache, and the last job collects them from there.
    verifier = verifier | {"cache_dir": cache_folder(settings.cache_dir).resolve()}
    command = [sys.executable, "-m", "factual_dpo", "score", str(answers.resolve()), f"--output={output.resolve()}"]
    command += [*as_arguments(verifier), *(f"--columns={mapping}" for mapping in columns)]
    submit_array(
        command, count=count, settings_file=slurm, folder=output.with_name(f"{output.name}.slurm"), then=command
    )


def _rows_in(summary: Mapping[str, Any]) -> str:
    pairs = f"{summary['pairs']:,} pairs"
    return f"{summary['groups']:,} groups ({pairs} to compare)" if summary["groups"] else pairs


def _print_agreement(other: str, figures: Mapping[str, Any]) -> None:
    share = "{:.1%} (95% interval {:.1%} to {:.1%})".format(figures["agreement"], *figures["interval"])
    say(f"Agreement with {other}, on {figures['answers']:,} answers: {share}.")
    if figures["auroc"] is not None:
        say("  Cohen's κ {kappa:.3f}; AUROC {auroc:.3f}, and {length_auroc:.3f} by length alone.".format(**figures))
    if figures.get("unmatched"):
        notice(f"warning: {figures['unmatched']:,} marked answers are not among the labelled pairs, and were left out.")


def _print_losses(summary: Mapping[str, Any]) -> None:
    for kind in ("skipped", "unscored"):
        for reason, count in summary.get(kind, {}).items():
            say(f"{kind}: {count:,} × {reason}")
    if summary.get("unscored_file"):
        say(f"The unscored rows are in {summary['unscored_file']}. The same command tries failed calls again.")

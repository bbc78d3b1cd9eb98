"""Commands that make labels: `score`, `label` and `pairs`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.answers.judged import listed_counts
from factual_dpo.answers.review import HOW_TO_MARK
from factual_dpo.cli.flags import Columns, as_arguments, given_options, with_flags
from factual_dpo.console import notice, print_table, say
from factual_dpo.errors import UserError
from factual_dpo.labelling.options import LabelOptions, PairsOptions
from factual_dpo.models.settings import without_bodies
from factual_dpo.storage import cache_folder
from factual_dpo.verifiers.settings import verifier_settings

commands = typer.Typer()

Output = Annotated[Path, typer.Option("--output", help="The file to write: .jsonl, .json, .csv, .tsv or .parquet.")]


@commands.command()
@with_flags()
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

    options = given_options(flags | {"columns": columns})
    if (slurm and shard) or (shards is not None and not slurm):
        raise UserError("Use --slurm FILE with --shards COUNT for an array, or --shard INDEX/COUNT for one part here.")
    if slurm:
        _submit(answers, output, options, slurm, 4 if shards is None else shards)
        return
    summary = score_file(answers, output, shard=shard, **options)
    scored = f"Scored {summary['answers'] - sum(summary['unscored'].values()):,} of {summary['answers']:,} answers"
    say(f"{scored}. When all shards are done, run this without --shard." if shard else f"{scored} into {output}.")
    _print_losses(summary)


@commands.command()
@with_flags(LabelOptions)
def label(
    pairs: Annotated[str, typer.Argument(help="A file, a folder of split files, or a Hub id.")],
    output: Output,
    **flags: Any,
) -> None:
    """Give each answer of pairs or groups a label, and the spans that failed."""
    from factual_dpo.labelling.label import label_pairs

    summary = label_pairs(pairs, output, **given_options(flags))
    method = "graded" if flags["graded"] else f"factual from {summary['threshold']:.4g}"
    say(f"Labelled {_rows_in(summary)} into {output} (rule {summary['rule']}, {method}).")
    print_table("Labels", ["h_w,h_l", "pairs"], summary["labels"].items())
    for key, other in (("agreement_with_data", "the data's own labels"), ("agreement_with_marks", "your marks")):
        if key in summary:
            _print_agreement(other, summary[key])
    if count := summary.get("review_answers"):
        say(f"Judge the {count} answers in {flags['review']}, then run this again. {HOW_TO_MARK}")
    _print_losses(summary)


@commands.command()
@with_flags(PairsOptions)
def pairs(
    words: Annotated[list[str], typer.Argument(metavar="[corrupt] FILE", help="Prompts, or answers.")],
    output: Output,
    **flags: Any,
) -> None:
    """Pair factual with hallucinated answers: sampled, given, or (`pairs corrupt`) made false on purpose."""
    from factual_dpo.labelling.corrupt import corrupt_answers
    from factual_dpo.labelling.pairs import build_pairs

    if words[:-1] not in ([], ["corrupt"]) or words == ["corrupt"]:
        raise UserError("Name one file: `factual-dpo pairs FILE` or `factual-dpo pairs corrupt FILE`.")
    options = given_options(flags, needs_verifier=bool(flags["model"]))
    if len(words) == 1:
        summary = build_pairs(words[0], output, **options)
        say(f"{summary['factual_answers']:,} of {summary['answers']:,} scored answers are factual.")
    elif "model" in options and options.keys().isdisjoint(("pairs_per_prompt", "prompt_template", "vllm_url")):
        summary = corrupt_answers(words[1], output, **options)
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


def _submit(answers: Path, output: Path, options: dict[str, Any], slurm: Path, count: int) -> None:
    from factual_dpo.labelling.score import ScoreJob
    from factual_dpo.sweep.slurm import submit_array

    settings = verifier_settings(options["verifier"])
    ScoreJob(answers, output, settings, options.get("columns"), slurm)
    settings.fetch()
    # The tasks leave their scores in the cache, and the last job collects them from there.
    options["verifier"]["cache_dir"] = cache_folder(settings.cache_dir).resolve()
    options["verifier"] = without_bodies(options["verifier"])
    command = [sys.executable, "-m", "factual_dpo", "score", str(answers.resolve()), f"--output={output.resolve()}"]
    command += as_arguments(options)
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
        for line in listed_counts(summary.get(kind, {})):
            say(f"{kind}: {line}")
    if summary.get("unscored_file"):
        say(f"The unscored rows are in {summary['unscored_file']}. The same command tries failed calls again.")

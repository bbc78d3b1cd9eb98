"""The commands for an assistant's logs: `check` and `improve`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.answers.judged import listed_counts
from factual_dpo.check.options import CheckOptions
from factual_dpo.cli.flags import as_arguments, given_options, with_flags
from factual_dpo.console import notice, path_argument, print_table, say
from factual_dpo.improve.options import ImproveOptions

commands = typer.Typer()


@commands.command()
@with_flags(CheckOptions)
def check(
    answers: Annotated[Path, typer.Argument(help="Questions with their passages, and the served `response`.")],
    **flags: Any,
) -> None:
    """How often does a model hallucinate, and where? From its served answers, or from prompts and --model."""
    from factual_dpo.check.run import check_answers

    options = given_options(flags)
    for_improve = {"model": "MODEL"} | {name: value for name, value in options.items() if name != "output_dir"}
    words = ["factual-dpo", "improve", path_argument(answers), *as_arguments(for_improve), "--output_dir=runs/improved"]
    findings = check_answers(answers, CheckOptions.of(options), shlex.join(words))

    table = findings.table
    rows = [[part, *map(str, cells)] for part, cells in table.rows.items()]
    print_table(f"{table.title} ({table.spread})", ["Questions", *table.header], rows)
    for line in listed_counts(findings.unscored):
        notice(f"warning: unscored and left out: {line}")
    say(findings.sentence)
    say(f"Read them in {findings.folder / 'index.html'}. Your rows, with their outcomes, are in answers.csv beside it.")
    say(f"\n{findings.advice}\n{shlex.join(words)}")


@commands.command()
@with_flags(ImproveOptions)
def improve(
    prompts: Annotated[str, typer.Argument(help="Questions with their passages: a file, or a folder of splits.")],
    **flags: Any,
) -> None:
    """From your prompts to a model that hallucinates less: sample, verify, train, measure and decide."""
    from factual_dpo.improve.run import improve_model

    raise typer.Exit(improve_model(prompts, **given_options(flags)).exit_code)

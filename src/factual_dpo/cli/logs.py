"""The commands for an assistant's logs: `check` and `improve`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.answers.judged import listed_counts
from factual_dpo.answers.options import LogOptions
from factual_dpo.check.options import CheckOptions
from factual_dpo.cli.flags import as_arguments, given_options, with_flags
from factual_dpo.console import notice, path_argument, print_table, say, shortened
from factual_dpo.improve.options import ImproveOptions

commands = typer.Typer()
ABOVE_THE_LIMIT = 3  # 1 is a fault, and 2 a wrong command line


@commands.command()
@with_flags(CheckOptions)
def check(
    answers: Annotated[Path, typer.Argument(help="Questions with their passages, and the served `response`.")],
    **flags: Any,
) -> None:
    """How often does a model hallucinate, and where? From its served answers, or from prompts and --model."""
    from factual_dpo.check import wording
    from factual_dpo.check.run import check_answers

    options = given_options(flags)
    job, command = CheckOptions.of(options), _improve_command(answers, options)
    findings = check_answers(answers, job, command)

    for column, groups in (("Questions", findings.figures), (job.by, findings.by_group)):
        if groups:
            table = wording.outcome_table("Outcomes", groups)
            rows = [[shortened(name, 60), *map(str, cells)] for name, cells in table.rows.items()]
            print_table(f"{table.title} ({table.spread})", [str(column), *table.header], rows)
    if worst := wording.worst_rows(findings):
        print_table("The questions that fail most", ["Question", "Hallucinated"], worst[:5])
    for line in listed_counts(findings.unscored):
        notice(f"warning: unscored and left out: {line}")
    say("\n".join([*wording.headlines(findings), *wording.remarks(findings)]))
    say(f"Read them in {job.output_dir / 'index.html'}. Your rows, with their outcomes, are in answers.csv beside it.")
    say(f"\n{wording.advice(findings)}\n{command}")
    if findings.gate and not findings.gate["passed"]:
        raise typer.Exit(ABOVE_THE_LIMIT)


def _improve_command(answers: Path, options: dict[str, Any]) -> str:
    """It goes into the page too, so it leaves out `extra_body`, which may hold a key."""
    shared = {name: value for name, value in options.items() if name in {*LogOptions.model_fields, "model"}}
    shared["verifier"] = {name: value for name, value in options["verifier"].items() if name != "extra_body"}
    arguments = as_arguments({"model": "MODEL"} | shared | {"output_dir": "runs/improved"})
    return shlex.join(["factual-dpo", "improve", path_argument(answers), *arguments])


@commands.command()
@with_flags(ImproveOptions)
def improve(
    prompts: Annotated[str, typer.Argument(help="Questions with their passages: a file, or a folder of splits.")],
    **flags: Any,
) -> None:
    """From your prompts to a model that hallucinates less: sample, verify, train, measure and decide."""
    from factual_dpo.improve.run import improve_model

    raise typer.Exit(improve_model(prompts, **given_options(flags)).exit_code)

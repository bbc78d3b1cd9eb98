"""`factual-dpo check`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.cli.data import Columns
from factual_dpo.cli.improve import AnswerTokens, MinRule
from factual_dpo.cli.labelling import PromptTemplate, Threshold, VllmUrl
from factual_dpo.cli.verifier_options import as_arguments, chosen_verifier, with_verifier_options
from factual_dpo.console import notice, path_argument, print_table, say
from factual_dpo.data.columns import parse_columns

commands = typer.Typer()


@commands.command()
@with_verifier_options
def check(
    answers: Annotated[Path, typer.Argument(help="Questions with their passages, and the served `response`.")],
    output_dir: Annotated[Path, typer.Option("--output_dir", help="For the page and the table.")] = Path("runs/check"),
    model: Annotated[str | None, typer.Option("--model", help="Have this model answer the prompts anew.")] = None,
    prompt_template: PromptTemplate = None,
    max_new_tokens: AnswerTokens = None,
    rule: MinRule = None,
    threshold: Threshold = None,
    columns: Columns = None,
    vllm_url: VllmUrl = None,
    **flags: Any,
) -> None:
    """How often does a model hallucinate, and where? From its served answers, or from prompts and --model."""
    from factual_dpo.check.run import check_answers

    verifier = chosen_verifier(flags)
    shared: dict[str, Any] = {"prompt_template": prompt_template, "max_new_tokens": max_new_tokens, "rule": rule}
    shared |= {"threshold": threshold, "vllm_url": vllm_url}
    words = ["factual-dpo", "improve", path_argument(answers), f"--model={model or 'MODEL'}"]
    words += [*as_arguments(verifier), *(f"--columns={pair}" for pair in columns or ())]
    words += [f"--{name}={value}" for name, value in shared.items() if value is not None]
    command = shlex.join([*words, "--output_dir=runs/improved"])

    findings = check_answers(
        answers,
        verifier=verifier,
        output_dir=output_dir,
        next_command=command,
        model=model,
        columns=parse_columns(columns),
        **shared,
    )
    table = findings.table
    rows = [[part, *map(str, cells)] for part, cells in table.rows.items()]
    print_table(f"{table.title} ({table.spread})", ["Questions", *table.header], rows)
    for cause, count in findings.unscored.items():
        notice(f"warning: unscored and left out: {count:,} × {cause}")
    say(findings.sentence)
    say(f"Read them in {findings.folder / 'index.html'}. Your rows, with their outcomes, are in answers.csv beside it.")
    say(f"\n{findings.advice}\n{command}")

"""The `factual-dpo` command."""

import typer

from factual_dpo.cli import data, labelling, logs, study, training
from factual_dpo.console import plain_errors

app = typer.Typer(
    help="Find out how often a model hallucinates, and train it to do so less.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (logs, training, study, data, labelling):
    app.add_typer(module.commands)


def main() -> None:
    with plain_errors():
        app(prog_name="factual-dpo")

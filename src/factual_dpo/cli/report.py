"""`factual-dpo report`."""

from pathlib import Path
from typing import Annotated

import typer

from factual_dpo.console import notice, print_table, say

commands = typer.Typer()


@commands.command()
def report(sweep_dir: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep's `output_dir`.")]) -> None:
    """Write a sweep's page, tables and figures, and print its verdict. The sweep need not be finished."""
    from factual_dpo.report.build import build_report

    print_report(build_report(sweep_dir))


def print_report(page: Path) -> None:
    """Print each model's arms and verdict, given the page that `build_report` returned."""
    from factual_dpo.storage import read_json

    for verdict in read_json(page.with_name("verdict.json"))["models"]:
        for table in verdict["tables"]:
            print_table(f"{verdict['model']}: {table['title']}", table["header"], table["rows"])
        for gap in verdict["gaps"]:
            notice(f"warning: {gap}")
        for label, reason in verdict["ruled_out"].items():
            say(f"Ruled out on validation: {label} {reason}.")
        for caution in verdict["cautions"]:
            say(f"Note: {caution}")
        say(f"Verdict for {verdict['model']}: {verdict['decision'] or verdict['sentence']}")
        say(f"Did the margin help? {verdict['sentence']}\n" if verdict["decision"] else "")
    say(f"Report: {page}")

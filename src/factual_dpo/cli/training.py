"""`train`, `demo` and `init`."""

import os
from collections.abc import Sequence

import typer

from factual_dpo.console import notice
from factual_dpo.runs import STOPPED_EXIT_CODE

commands = typer.Typer()


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def train(context: typer.Context) -> None:
    """Train one run: --config RECIPE, and any recipe key as --key value."""
    run_training(context.args)


def run_training(flags: Sequence[str]) -> None:
    from factual_dpo.training import run
    from factual_dpo.training.checkpoints import StoppedOnRequest
    from factual_dpo.training.recipe import parse_flags

    recipe_path, overrides = parse_flags(flags)
    try:
        run.train(recipe_path, **overrides)
    except StoppedOnRequest:
        notice("Stopped on request. The same command goes on from the last checkpoint.")
        # A launcher answers any other exit code by killing the ranks that are still closing their files.
        raise SystemExit(0 if int(os.environ.get("WORLD_SIZE", 1)) > 1 else STOPPED_EXIT_CODE) from None

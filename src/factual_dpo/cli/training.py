"""`train`, `demo` and `init`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from factual_dpo.bundled import write_out
from factual_dpo.console import notice, say
from factual_dpo.runs.folders import STOPPED_EXIT_CODE, StoppedOnRequest

commands = typer.Typer()


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def train(context: typer.Context) -> None:
    """Train one run: --config RECIPE, and any recipe key as --key value."""
    run_training(context.args)


@commands.command()
def demo(
    output_dir: Annotated[Path, typer.Option("--output_dir", help="Where its runs and report go.")] = Path("runs/demo"),
    model: Annotated[str | None, typer.Option("--model", help="A model in place of SmolLM2-135M-Instruct.")] = None,
) -> None:
    """Train a small model at three values of λ, and show its answers side by side. Needs no GPU."""
    from factual_dpo.demo import run_demo

    raise typer.Exit(run_demo(output_dir, model).exit_code)


@commands.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it does not exist.")]) -> None:
    """Write the shipped recipes, launch configs, suites and example data to a folder, to edit."""
    say(f"{write_out(folder)} files are in {folder}. From there, try:")
    say("factual-dpo sweep recipes/sweeps/smollm2.yaml --dataset_name examples/pairs")
    say("factual-dpo check examples/support-logs.jsonl --verifier nli")


def run_training(flags: Sequence[str]) -> None:
    from factual_dpo.recipes.reading import parse_flags
    from factual_dpo.training import run

    recipe_path, overrides = parse_flags(flags)
    try:
        run.train_recipe(recipe_path, **overrides)
    except StoppedOnRequest as stop:
        notice(f"Stopped on request. {str(stop) or 'The same command goes on from the last checkpoint.'}")
        # A launcher answers any other exit code by killing the ranks that are still closing their files.
        raise SystemExit(0 if int(os.environ.get("WORLD_SIZE", 1)) > 1 else STOPPED_EXIT_CODE) from None

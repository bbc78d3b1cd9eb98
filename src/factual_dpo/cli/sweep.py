"""`sweep`, `status` and `sync`."""

from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()

OutputDir = Annotated[Path, typer.Argument(metavar="DIR", help="The output_dir of a sweep or of one run.")]


@commands.command()
def sweep(
    sweep_file: Annotated[Path, typer.Argument(metavar="SWEEP.yaml", help="Recipes, lambdas, seeds and output_dir.")],
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit to Slurm in place of running here.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry_run", help="Check every recipe; print the plan, the memory and the batch scripts.")
    ] = False,
) -> None:
    """Train, evaluate and report a whole λ study. Run it again to resume, retry or extend it."""
    from factual_dpo.sweep.run import run_sweep

    raise typer.Exit(run_sweep(sweep_file, slurm=slurm, dry_run=dry_run).exit_code)


@commands.command()
def status(output_dir: OutputDir) -> None:
    """Show each run's state, step and time left, and the cause of each failure."""
    from factual_dpo.sweep.status import print_status, sweep_status

    print_status(output_dir, sweep_status(output_dir))


@commands.command()
def sync(
    output_dir: OutputDir,
    watch: Annotated[bool, typer.Option("--watch", help="Keep uploading until the sweep has ended.")] = False,
) -> None:
    """Upload the W&B runs that were logged offline."""
    from factual_dpo.sweep.sync import sync_runs

    sync_runs(output_dir, watch=watch)

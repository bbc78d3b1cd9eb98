"""The commands on a study's folder: `sweep`, `status`, `sync`, `report`, `eval` and `export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.cli.flags import given_options, with_flags
from factual_dpo.console import notice, print_table, say

commands = typer.Typer()

OutputDir = Annotated[Path, typer.Argument(metavar="DIR", help="The output_dir of a sweep or of one run.")]
Limit = Annotated[
    float | None,
    typer.Option("--max_hallucinated", help="Ship the most useful arm that hallucinates no more, such as 0.05."),
]


@commands.command()
def sweep(
    sweep_file: Annotated[Path, typer.Argument(metavar="SWEEP.yaml", help="Recipes, lambdas, seeds and output_dir.")],
    dataset_name: Annotated[
        str | None, typer.Option("--dataset_name", help="The data to train on, in place of the file's or the recipes'.")
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit to Slurm in place of running here.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry_run", help="Check every recipe; print the plan, the memory and the batch scripts.")
    ] = False,
) -> None:
    """Train, evaluate and report a whole λ study. Run it again to resume, retry or extend it."""
    from factual_dpo.sweep.run import run_sweep

    raise typer.Exit(run_sweep(sweep_file, dataset_name=dataset_name, slurm=slurm, dry_run=dry_run).exit_code)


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


@commands.command()
def report(
    sweep_dir: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep's `output_dir`.")],
    max_hallucinated: Limit = None,
    review: Annotated[
        Path | None, typer.Option(help="Write test answers to this CSV; your verdicts on them are a second opinion.")
    ] = None,
) -> None:
    """Write a sweep's page, tables and figures, and print its verdict. The sweep need not be finished."""
    from factual_dpo.report.build import build_report

    if review:
        from factual_dpo.report.review import review_test_answers

        review_test_answers(sweep_dir, review.expanduser(), max_hallucinated)
    print_report(build_report(sweep_dir, max_hallucinated=max_hallucinated))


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
        for line in filter(None, (*verdict["losses"], verdict["card_sentence"])):
            say(line)
        say(f"Did the margin help? {verdict['sentence']}\n" if verdict["decision"] else "")
    say(f"Report: {page}")


@commands.command("eval")
@with_flags()
def eval_command(
    target: Annotated[str, typer.Argument(help="A sweep, a run, a checkpoint, an adapter, or a model or its Hub id.")],
    suite: Annotated[Path | None, typer.Option(help="What to measure, as YAML. See evals/.")] = None,
    tasks: Annotated[str | None, typer.Option(help="lm-eval's tasks, as A,B.")] = None,
    task_data: Annotated[Path | None, typer.Option("--task_data", help="A local file of the tasks' questions.")] = None,
    limit: Annotated[int | None, typer.Option(help="Only the first N items of each section.")] = None,
    output_dir: Annotated[
        Path | None, typer.Option("--output_dir", help="Where results go. A run's go in its own eval/ by default.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(help="INDEX/COUNT: write one part of the answers, into the cache.")
    ] = None,
    **flags: Any,
) -> None:
    """Measure held-out pairs, benchmarks and generated answers, with intervals."""
    from factual_dpo.evaluation.run import evaluate

    names = None if tasks is None else [name.strip() for name in tasks.split(",") if name.strip()]
    verifier = given_options(flags, needs_verifier=False)
    evaluate(
        target,
        suite=suite,
        tasks=names,
        task_data=task_data,
        limit=limit,
        output_dir=output_dir,
        shard=shard,
        **verifier,
    )


@commands.command("export")
def export_command(
    target: Annotated[Path, typer.Argument(help="A run, a checkpoint, an adapter, or a sweep for what it ships.")],
    output_dir: Annotated[Path, typer.Option("--output_dir", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge the adapter into whole weights.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(help="A merge's float32, bfloat16 or float16. By default as trained, if that keeps the update."),
    ] = None,
    arm: Annotated[
        str | None, typer.Option(help="A sweep's arm, such as lambda-20, in place of the verdict's.")
    ] = None,
    max_hallucinated: Limit = None,
) -> None:
    """Write a trained model for plain transformers, with its tokenizer and a model card."""
    from factual_dpo.export.run import export

    export(target, output_dir=output_dir, merge=merge, dtype=dtype, arm=arm, max_hallucinated=max_hallucinated)

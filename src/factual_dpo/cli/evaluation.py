"""The commands `eval` and `export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from factual_dpo.cli.flags import given_options, with_flags

commands = typer.Typer()


@commands.command("eval")
@with_flags()
def eval_command(
    target: Annotated[str, typer.Argument(help="A sweep, a run, a checkpoint, an adapter, or a model or its Hub id.")],
    suite: Annotated[Path | None, typer.Option(help="What to measure, as YAML. See evals/.")] = None,
    tasks: Annotated[str | None, typer.Option(help="lm-eval's log-likelihood tasks, as A,B.")] = None,
    task_data: Annotated[Path | None, typer.Option("--task_data", help="A local file of the tasks' questions.")] = None,
    limit: Annotated[int | None, typer.Option(help="Only the first N items of each section.")] = None,
    output_dir: Annotated[
        Path | None, typer.Option("--output_dir", help="Where results go. A run's go in its own eval/ by default.")
    ] = None,
    **flags: Any,
) -> None:
    """Measure held-out pairs, benchmarks and generated answers, with intervals."""
    from factual_dpo.evaluation.run import evaluate

    names = None if tasks is None else [name.strip() for name in tasks.split(",") if name.strip()]
    verifier = given_options(flags, needs_verifier=False)
    evaluate(target, suite=suite, tasks=names, task_data=task_data, limit=limit, output_dir=output_dir, **verifier)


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
) -> None:
    """Write a trained model for plain transformers, with its tokenizer and a model card."""
    from factual_dpo.export.run import export

    export(target, output_dir=output_dir, merge=merge, dtype=dtype, arm=arm)

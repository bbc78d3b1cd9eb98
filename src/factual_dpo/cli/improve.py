"""`factual-dpo improve`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from factual_dpo.cli.data import Columns
from factual_dpo.cli.labelling import PromptTemplate, Threshold, VllmUrl
from factual_dpo.cli.verifier_options import chosen_verifier, with_verifier_options
from factual_dpo.data.columns import parse_columns
from factual_dpo.errors import UserError

commands = typer.Typer()
Number = TypeVar("Number", int, float)
AnswerTokens = Annotated[int | None, typer.Option("--max_new_tokens", help="48 for reader and reference, else 256.")]
MinRule = Annotated[str | None, typer.Option("--rule", help="How step scores become one (min).")]


@commands.command()
@with_verifier_options
def improve(
    prompts: Annotated[str, typer.Argument(help="Questions with their passages: a file, or a folder of splits.")],
    model: Annotated[str, typer.Option("--model", help="The model to improve: a Hub id or a folder.")],
    output_dir: Annotated[Path, typer.Option("--output_dir", help="Where its runs and report go.")],
    lambdas: Annotated[str, typer.Option("--lambdas", help="The margins to try; 0 is always among them.")] = "0,20",
    seeds: Annotated[str, typer.Option("--seeds", help="Each margin trains once with each.")] = "0",
    rounds: Annotated[int, typer.Option("--rounds", help="How often the best model answers anew and trains on.")] = 1,
    recipe: Annotated[Path | None, typer.Option("--recipe", help="Recipe keys, over the shipped ones.")] = None,
    suite: Annotated[Path | None, typer.Option("--suite", help="Suite keys, such as another verifier.")] = None,
    sweep: Annotated[Path | None, typer.Option("--sweep", help="A sweep's slurm, launch, variants or grid.")] = None,
    prompt_template: PromptTemplate = None,
    declining_answer: Annotated[
        str | None, typer.Option("--declining_answer", help="What to say where the passages are silent.")
    ] = None,
    samples: Annotated[int | None, typer.Option("--samples", help="Answers for each prompt (4).")] = None,
    temperature: Annotated[float | None, typer.Option("--temperature", help="Of those answers (0.7).")] = None,
    max_new_tokens: AnswerTokens = None,
    rule: MinRule = None,
    threshold: Threshold = None,
    columns: Columns = None,
    vllm_url: VllmUrl = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit to Slurm in place of running here.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry_run", help="Check the inputs; print the plan and its size.")] = False,
    **flags: Any,
) -> None:
    """From your prompts to a model that hallucinates less: sample, verify, train, measure and decide."""
    from factual_dpo.improve.run import improve_model

    given: dict[str, Any] = {"declining_answer": declining_answer, "samples": samples, "temperature": temperature}
    result = improve_model(
        prompts,
        model=model,
        verifier=chosen_verifier(flags),
        output_dir=output_dir,
        lambdas=_numbers(lambdas, float, "--lambdas"),
        seeds=_numbers(seeds, int, "--seeds"),
        rounds=rounds,
        recipe=recipe,
        suite=suite,
        sweep=sweep,
        prompt_template=prompt_template,
        max_new_tokens=max_new_tokens,
        rule=rule,
        threshold=threshold,
        columns=parse_columns(columns),
        vllm_url=vllm_url,
        slurm=slurm,
        dry_run=dry_run,
        **{name: value for name, value in given.items() if value is not None},
    )
    raise typer.Exit(result.exit_code)


def _numbers(listed: str, kind: Callable[[str], Number], flag: str) -> list[Number]:
    try:
        return [kind(part) for part in listed.split(",")]
    except ValueError:
        raise UserError(f"{flag} is `{listed}`. Write numbers with commas between them, as in 0,1,2.") from None

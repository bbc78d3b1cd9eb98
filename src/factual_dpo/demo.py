"""The whole job in small: three arms on the embedded synthetic pairs, in one process, through to the verdict."""

from pathlib import Path

from factual_dpo.bundled import bundled
from factual_dpo.console import say
from factual_dpo.evaluation.run import evaluate
from factual_dpo.report.build import build_report
from factual_dpo.storage import locked
from factual_dpo.sweep import planned_runs
from factual_dpo.sweep.layout import jobs_folder
from factual_dpo.sweep.plan import plan_sweep
from factual_dpo.training.run import train_recipe


def run_demo(output_dir: Path, model: str | None = None) -> Path:
    """Returns the report's page. A second call resumes, like a sweep."""
    sweep = plan_sweep(
        {
            "recipes": [str(bundled("recipes/smollm2-135m/fdpo.yaml"))],
            "lambdas": [0, 20],
            "seeds": [0],
            "output_dir": str(output_dir),
            "overrides": {"model_name_or_path": model} if model else {},
        }
    )
    planned = planned_runs.check_recipes(sweep)
    planned[0].inputs.fetch()
    say("The demo's pairs are synthetic, written by a model. They show the tool at work and prove nothing about λ.")
    with locked(jobs_folder(sweep.folder)):
        planned_runs.refuse_changed_runs(planned)
        planned_runs.write_plan(sweep, planned)
        for number, entry in enumerate(planned, 1):
            say(f"\nRun {number} of {len(planned)}: {entry.run.arm}")
            if not entry.folder.finished:
                train_recipe(entry.recipe_file)
        evaluate(sweep.folder.path)
        return build_report(sweep.folder.path)

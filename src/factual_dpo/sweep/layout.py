"""Where a sweep keeps what it needs to start its runs. Runs and reports never read these files."""

from pathlib import Path

from factual_dpo.runs.folders import SweepFolder, SweepRun

JOBS_FOLDER = "jobs"


def jobs_folder(sweep: SweepFolder) -> Path:
    return sweep.path.resolve() / JOBS_FOLDER


def planned_recipe_file(sweep: SweepFolder, run: SweepRun) -> Path:
    return jobs_folder(sweep) / "recipes" / f"{run.name}.yaml"


def reference_log_file(sweep: SweepFolder, run: SweepRun) -> Path:
    return jobs_folder(sweep) / f"reference-{run.model}{f'+{run.variant}' if run.variant else ''}.log"

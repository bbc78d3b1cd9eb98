"""All rounds on Slurm, submitted at once: no job has to submit another, which many sites forbid."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack

from factual_dpo.improve.job import JobFolder, round_of
from factual_dpo.sweep import cluster
from factual_dpo.sweep.plan import Sweep
from factual_dpo.sweep.planned_runs import PlannedRun
from factual_dpo.sweep.scripts import Resources
from factual_dpo.sweep.slurm import submission


def round_scripts(sweep: Sweep, resources: Resources, planned: Sequence[PlannedRun], number: int) -> dict[str, str]:
    """By stage, in the order in which they run."""
    todo = _todo(planned, number)
    # After the first round, each seed goes on from its own adapter, and so has a reference of its own.
    references = {(entry.inputs, number > 1 and entry.run.seed): entry for entry in reversed(todo)}
    job_file = JobFolder.within(sweep.folder.path).job_file
    command = [sys.executable, "-m", "factual_dpo.improve.rounds", str(job_file), str(number)]
    gpus, shards = min(resources.gpus, 1), sweep.settings.slurm.shards
    scripts = {"draw": cluster.stage_script(sweep, "draw", gpus, command, shards)} if shards > 1 else {}
    scripts["sample"] = cluster.stage_script(sweep, "sample", gpus, command)
    return scripts | cluster.batch_scripts(sweep, resources, list(references.values()), todo)


def submit_rounds(sweep: Sweep, resources: Resources, planned: Sequence[PlannedRun], rounds: int) -> dict[str, str]:
    """Returns the jobs' ids by stage, as in `train` and, for a later round, `train-2`."""
    ids: dict[str, str] = {}
    before: list[str] = []
    with ExitStack() as all_or_none:
        for number in range(1, rounds + 1):
            chain = all_or_none.enter_context(submission(sweep.folder.jobs_folder))
            scripts = round_scripts(sweep, resources, planned, number)
            drawn = [chain.add("draw", scripts["draw"], needs=before)] if "draw" in scripts else []
            before = sampled = [chain.add("sample", scripts["sample"], after=drawn, needs=before)]
            if todo := _todo(planned, number):
                cluster.announce_runs(chain, todo)
            for stage in (stage for stage in ("prepare", "train", "answer", "eval") if stage in scripts):
                before = [chain.add(stage, scripts[stage], after=before, needs=sampled)]
            if number == rounds:
                cluster.add_report(chain, sweep, resources, after=before)
            ids |= {stage if number == 1 else f"{stage}-{number}": job for stage, job in chain.ids.items()}
    return ids


def _todo(planned: Sequence[PlannedRun], number: int) -> list[PlannedRun]:
    return [entry for entry in planned if round_of(entry.run) == number and not entry.folder.finished]

"""`factual-dpo sweep`: check everything, then do what is left to do."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from factual_dpo.console import notice, print_table, say
from factual_dpo.data.yaml_files import read_yaml
from factual_dpo.errors import UserError
from factual_dpo.evaluation.suite import Suite, check_benchmarks, fetch_suite_inputs, read_suite, suite_files
from factual_dpo.recipes.inputs import data_source
from factual_dpo.storage import is_locked, locked
from factual_dpo.sweep import cluster, devices, planned_runs
from factual_dpo.sweep.attempts import read_progress
from factual_dpo.sweep.devices import Launch
from factual_dpo.sweep.fairness import check_comparison
from factual_dpo.sweep.local import SweepResult, run_locally
from factual_dpo.sweep.plan import Sweep, read_sweep
from factual_dpo.sweep.planned_runs import PlannedRun
from factual_dpo.sweep.queue import QueuedJob, cluster_has_gpus, queued_jobs, queued_runs, require_slurm
from factual_dpo.sweep.repeats import find_twins
from factual_dpo.sweep.server import check_server, leave_its_gpus

_NEXT_STEP = {"pending": "train", "stopped": "resume", "killed": "resume", "failed": "retry"}


def run_sweep(
    sweep_file: str | Path, *, dataset_name: str | Path | None = None, slurm: bool = False, dry_run: bool = False
) -> SweepResult:
    """Train, evaluate and report a sweep, here or on Slurm. A second call does only what is left."""
    sweep = read_sweep(sweep_file, dataset_name)
    if slurm and not dry_run:
        require_slurm()
    launch = sweep.launch_config
    suite = read_suite(sweep.suite) if sweep.suite else Suite()
    planned = planned_runs.check_recipes(sweep)
    if not (slurm or dry_run):
        leave_its_gpus(suite)
    own_files = filter(None, [Path(sweep_file).expanduser(), sweep.suite, sweep.launch])
    planned_runs.refuse_writing_over(sweep, planned, [*own_files, *suite_files(suite)])
    use_cpu = all(entry.recipe.model.use_cpu for entry in planned)
    resources = None
    if slurm or (dry_run and "slurm" in sweep.settings.model_fields_set):
        resources = cluster.run_resources(sweep, use_cpu=use_cpu or not (dry_run or cluster_has_gpus()))
    processes = resources.processes if resources else devices.processes_for(launch, use_cpu)

    jobs = sweep.folder.jobs_folder
    if not dry_run and is_locked(jobs):
        raise UserError(f"Another sweep is working in {sweep.folder.path}. `factual-dpo status` shows how far it is.")
    with nullcontext() if dry_run else locked(jobs):
        # The queue is read first: a task that leaves it meanwhile has by then written how it ended.
        queued = queued_jobs(jobs)
        in_queue = queued_runs(queued)
        planned_runs.refuse_changed_runs(planned, processes)
        running = {entry.run.name for entry in planned if is_locked(entry.folder.path)}
        skipped = set(in_queue) | (running if slurm else set())  # here we can wait for a running one
        todo = [entry for entry in planned if not entry.folder.finished and entry.run.name not in skipped]
        slots = []
        if not dry_run:
            slots = [] if slurm else local_slots(todo, launch, use_cpu, "In a sweep, such keys go under `overrides`.")
            _fetch_inputs(suite, todo)
            check_server(suite, todo, jobs, slurm=slurm)
        twins = find_twins(_readable(planned, dry_run), in_queue)
        print_plan(sweep, planned, in_queue, in_full=dry_run, twins=twins)
        _check_comparisons(planned, todo, suite, processes, dry_run=dry_run)
        todo = [entry for entry in todo if entry.run.name not in twins]
        references = planned_runs.needing_reference(todo, planned, queued=in_queue)

        if dry_run:
            check_benchmarks(suite)
            print_memory(planned, launch, processes)
            if resources:
                for stage, script in cluster.batch_scripts(sweep, resources, references, todo).items():
                    say(f"\n===== {stage}.sbatch =====\n{script}")
            return SweepResult(sweep.folder.path)

        planned_runs.write_plan(sweep, planned, leave=in_queue, twins=twins)
        if resources:
            job_ids = cluster.submit_sweep(sweep, resources, references, todo, queued)
            return SweepResult(sweep.folder.path, job_ids=job_ids)
        stages = () if any(job.stage == "report" for job in queued) else ("eval", "report")
        return conclude(sweep, run_locally(sweep, references, todo, slots, stages))


def conclude(sweep: Sweep, result: SweepResult) -> SweepResult:
    finished = sum(sweep.folder.folder_of(run).finished for run in sweep.runs)
    say(f"{finished} of {len(sweep.runs)} runs are finished, in {sweep.folder.path}.")
    for name, cause in result.failures.items():
        notice(f"failed {name}: {cause}")
    if result.failures or result.stopped:
        notice("The same command resumes what was stopped and retries what failed.")
    return result


def local_slots(todo: Sequence[PlannedRun], launch: Launch | None, use_cpu: bool, advice: str) -> list[devices.Slot]:
    from factual_dpo.training.machine import check_machine

    for entry in todo:
        try:
            check_machine(entry.recipe)
        except UserError as error:
            raise UserError(f"{entry.run.name}: {error}\n{advice} On a login node, add --slurm.") from None
    return devices.divide([] if use_cpu else devices.visible_gpus(), launch)


def _fetch_inputs(suite: Suite, todo: Sequence[PlannedRun]) -> None:
    """Compute nodes often have no network, and a gated model should be refused once, not by every run."""
    for entry in planned_runs.one_for_each_input(todo):
        entry.inputs.fetch()
    fetch_suite_inputs(suite)


def _check_comparisons(
    planned: Sequence[PlannedRun], todo: Sequence[PlannedRun], suite: Suite, processes: int, *, dry_run: bool
) -> None:
    """Of each model that has runs left to train."""
    for model in dict.fromkeys(entry.run.model for entry in todo):
        own = [entry for entry in planned if entry.run.model == model]
        sources = planned_runs.one_for_each_input(own)
        readable = _readable(sources, dry_run)
        for entry in readable:
            _ = entry.inputs.splits
        if len(readable) == len(sources) and not (dry_run and suite.data and not _is_local(suite.data)):
            check_comparison(own, suite, processes, dry_run=dry_run)


def _readable(planned: Sequence[PlannedRun], dry_run: bool) -> list[PlannedRun]:
    """A dry run downloads no data set, but it reads the user's own files."""
    return [entry for entry in planned if not dry_run or all(map(_is_local, entry.recipe.data.names))]


def _is_local(name: str) -> bool:
    path = Path(data_source(name))
    return path.exists() or path.is_absolute() or len(path.parts) != 2  # not owner/name


def print_plan(
    sweep: Sweep,
    planned: Sequence[PlannedRun],
    queued: Mapping[str, QueuedJob],
    in_full: bool,
    twins: Collection[str] = (),
) -> None:
    def next_step(entry: PlannedRun) -> str:
        status = read_progress(entry.folder).status
        if status != "finished" and entry.run.name in queued:
            return "skip (queued)" if queued[entry.run.name].state == "PENDING" else "skip (running)"
        return "copy" if entry.run.name in twins else _NEXT_STEP.get(status, f"skip ({status})")

    steps = [next_step(entry) for entry in planned]
    if in_full:
        rows = [
            (entry.run.model, entry.run.label, entry.run.seed, step) for entry, step in zip(planned, steps, strict=True)
        ]
        print_table(f"The plan of {sweep.name}", ["model", "arm", "seed", "next"], rows)
    counts = ", ".join(f"{steps.count(step)} to {step}" for step in dict.fromkeys(steps))
    say(f"{len(planned)} runs in {sweep.folder.path}: {counts}.")
    if twins:
        say("No row flips, so `dpo` and `lambda-0` are one training. It runs once, and the other arm gets a copy.")
    for entry in planned:
        if entry.run.name in queued and entry.recipe_file.exists():
            submitted = read_yaml(entry.recipe_file)
            submitted.pop("format_version", None)
            if changed := [key for key in submitted if submitted[key] != entry.written.get(key)]:
                notice(
                    f"{entry.run.name} was queued with another `{'`, `'.join(changed)}`, and keeps it. "
                    f"For the new settings, run `scancel {queued[entry.run.name].id}` and submit again."
                )


def print_memory(planned: Sequence[PlannedRun], launch: Launch | None, processes: int) -> None:
    from factual_dpo.training.memory import describe_memory

    shards = processes if launch and launch.is_sharded else 1
    # λ and the seed change no run's memory; a variant may.
    firsts = {(entry.run.model, entry.run.variant): entry for entry in reversed(planned)}
    for (model, variant), entry in reversed(firsts.items()):
        try:
            estimate = describe_memory(entry.recipe, entry.inputs.model_config, shards=shards)
        except UserError as error:  # the plan and the scripts are still worth seeing without a network or a login
            estimate = f"no estimate of the memory. {error}"
        say(f"\n{model}{f', variant {variant}' if variant else ''}: {estimate}")

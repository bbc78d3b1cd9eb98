"""A sweep on Slurm: a preparing job, an array of runs, evaluation, and the report."""

from collections.abc import Sequence

from factual_dpo.bundled import bundled
from factual_dpo.console import notice, say
from factual_dpo.errors import UserError
from factual_dpo.evaluation.suite import read_suite
from factual_dpo.storage import write_json
from factual_dpo.sweep import commands
from factual_dpo.sweep.attempts import begin_attempt
from factual_dpo.sweep.devices import Launch
from factual_dpo.sweep.plan import Sweep
from factual_dpo.sweep.planned_runs import PlannedRun
from factual_dpo.sweep.queue import QueuedJob, call
from factual_dpo.sweep.scripts import Resources, render
from factual_dpo.sweep.slurm import Submission, submission


def run_resources(sweep: Sweep, *, use_cpu: bool) -> Resources:
    """`slurm.gpus` decides the number of processes; without it, the launch config decides the number of GPUs."""
    slurm, launch = sweep.settings.slurm, sweep.launch_config
    each_node = slurm.gpu_count or max((launch.processes or 1) // slurm.nodes if launch else 1, 1)
    processes = each_node * slurm.nodes
    if processes > 1:
        launch = launch or Launch.read(bundled("launch/accelerate/ddp.yaml"))
        if not launch.distributed:
            raise UserError(
                f"`launch`: {launch.file} starts one process, but `slurm` asks for {processes}. "
                "Use launch/accelerate/ddp.yaml or fsdp2.yaml, or lower `slurm.gpus` and `slurm.nodes`."
            )
    gpus = (0 if use_cpu else each_node) if slurm.gpu_count is None else slurm.gpu_count
    return Resources(slurm.nodes, gpus, launch, processes)


def batch_scripts(
    sweep: Sweep, resources: Resources, references: Sequence[PlannedRun], todo: Sequence[PlannedRun]
) -> dict[str, str]:
    """By stage, in the order in which they run."""
    jobs, slurm = sweep.folder.jobs_folder, sweep.settings.slurm
    scripts = {}
    if references:
        recipes = [entry.recipe_file for entry in references]
        scripts["prepare"] = render(
            "prepare", "prepare", jobs, slurm, resources, tasks=len(recipes), recipes=recipes, train=commands.TRAIN
        )
    if todo:
        places = {"sweep_dir": sweep.folder.path, "recipes_folder": jobs / "recipes"}
        runs = [entry.run.name for entry in todo]
        scripts["train"] = render(
            "train", "train", jobs, slurm, resources, tasks=len(runs), runs=runs, train=commands.TRAIN, **places
        )
    gpus = min(resources.gpus, 1)
    if slurm.shards > 1 and sweep.suite and read_suite(sweep.suite).generation:
        scripts["answer"] = stage_script(sweep, "answer", gpus, commands.stage_command("eval", sweep), slurm.shards)
    scripts["eval"] = stage_script(sweep, "eval", gpus)
    scripts["report"] = stage_script(sweep, "report", gpus=0)
    return scripts


def stage_script(
    sweep: Sweep, stage: str, gpus: int, command: list[str] | None = None, shards: int | None = None
) -> str:
    """An array of `shards` only fills the cache of replies, so the job after it makes up for any task that fails."""
    command = command or commands.stage_command(stage, sweep)
    jobs, slurm = sweep.folder.jobs_folder, sweep.settings.slurm
    return render("command", stage, jobs, slurm, Resources(gpus=gpus), tasks=shards, command=command, shards=shards)


def submit_sweep(
    sweep: Sweep,
    resources: Resources,
    references: Sequence[PlannedRun],
    todo: Sequence[PlannedRun],
    queued: Sequence[QueuedJob],
) -> dict[str, str]:
    """Queue what is missing behind what is already `queued`. Returns the new jobs' ids by stage."""
    if not todo and any(job.stage == "report" for job in queued):
        say("Everything that is left to do is already queued or running. Nothing was submitted.")
        return {}
    if not todo and not queued and report_is_current(sweep):
        say(f"The sweep is finished, and its report is {sweep.folder.report_folder / 'index.html'}.")
        return {}

    # A waiting evaluation would miss the new runs, so a new one takes its place.
    outdated = [job for job in queued if job.stage in ("answer", "eval", "report") and job.state == "PENDING"]
    ahead = [job for job in queued if job not in outdated]

    def ids(*stages: str) -> list[str]:
        earlier = {job.array_id for job in ahead if job.stage in stages}
        return sorted(earlier | {job for stage, job in chain.ids.items() if stage in stages})

    scripts = batch_scripts(sweep, resources, references, todo)
    with submission(sweep.folder.jobs_folder) as chain:
        if references:
            chain.add("prepare", scripts["prepare"], after=ids("prepare"))
        if todo:
            announce_runs(chain, todo)
            chain.add("train", scripts["train"], after=ids("prepare"))
        if "answer" in scripts:
            chain.add("answer", scripts["answer"], after=ids("train", "answer", "eval"))
        chain.add("eval", scripts["eval"], after=ids("train", "answer", "eval"))
        add_report(chain, sweep, resources, after=ids("eval", "report"))
    if outdated:  # the report first, or it would start
        call("scancel", *(job.id for job in sorted(outdated, key=lambda job: job.stage != "report")))
    return chain.ids


def announce_runs(chain: Submission, todo: Sequence[PlannedRun]) -> None:
    """Which task of the array trains which run."""
    write_json(chain.folder / "train.json", {"runs": [entry.run.name for entry in todo]})
    for entry in todo:
        begin_attempt(entry.folder)


def add_report(chain: Submission, sweep: Sweep, resources: Resources, after: Sequence[str]) -> None:
    try:
        chain.add("report", stage_script(sweep, "report", gpus=0), after=after)
    except UserError:
        if not resources.gpus:
            raise
        # Many GPU partitions refuse a job that asks for none.
        chain.add("report", stage_script(sweep, "report", gpus=1), after=after)
        notice("Slurm refused the report without a GPU, so it asks for one.")


def report_is_current(sweep: Sweep) -> bool:
    page = sweep.folder.report_folder / "index.html"
    folders = [sweep.folder.folder_of(run) for run in sweep.runs]
    if not page.exists() or not all(folder.evaluated for folder in folders):
        return False
    summaries = [folder.eval_folder / "summary.json" for folder in folders]
    sources = [*summaries, sweep.folder.manifest_file, *([sweep.suite] if sweep.suite else [])]
    return all(file.stat().st_mtime <= page.stat().st_mtime for file in sources)

"""`factual-dpo improve`: check everything, then do what is left of each round."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from factual_dpo.answers.review import Review
from factual_dpo.claim import claim
from factual_dpo.console import notice, print_table, say
from factual_dpo.data.prompts import conversation_of
from factual_dpo.data.splits import HELD_OUT
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.held_out import as_text, require_column
from factual_dpo.evaluation.suite import check_benchmarks, fetch_suite_inputs, read_suite
from factual_dpo.improve.cluster import round_scripts, submit_rounds
from factual_dpo.improve.defaults import job_of, read_recipe_option
from factual_dpo.improve.general import GENERAL, general_groups
from factual_dpo.improve.golds import require_supported_golds
from factual_dpo.improve.job import Job, JobFolder, round_of, sweep_of
from factual_dpo.improve.options import ImproveOptions
from factual_dpo.improve.rounds import VALIDATION_GROUPS, draw_review, plan_rounds, start_round
from factual_dpo.improve.splitting import split_prompts
from factual_dpo.labelling.output import writable_table
from factual_dpo.storage import locked
from factual_dpo.sweep import cluster, devices, planned_runs
from factual_dpo.sweep.local import SweepResult, run_locally
from factual_dpo.sweep.plan import Sweep
from factual_dpo.sweep.planned_runs import PlannedRun
from factual_dpo.sweep.queue import cluster_has_gpus, queued_jobs, require_slurm
from factual_dpo.sweep.run import conclude, local_slots, print_memory, print_plan
from factual_dpo.sweep.server import check_server, leave_its_gpus

_WRITTEN = ("improve/[!.]*", "sweep.json")


def improve_model(prompts: str | Path, **options: Any) -> SweepResult:
    """Train a model on its own verified answers to `prompts`, and decide what to ship. A second call resumes.

    The `options` are the command's flags. `output_dir` becomes a sweep.

        improve_model("logs.jsonl", model="Qwen/Qwen3-8B", verifier="reader", output_dir="runs/mine", rounds=2)
    """
    given = ImproveOptions.of(options)
    slurm, dry_run = given.slurm, given.dry_run
    if slurm and not dry_run:
        require_slurm()
    review = Review.read(given.review) if given.review and given.review.exists() else None
    if given.review and not review and slurm:
        raise UserError(f"There is no file {given.review}. Draw the sample first: the same command without --slurm.")
    sample_file = writable_table(given.review) if given.review and not (review or dry_run) else None
    folder = JobFolder.within(given.output_dir.expanduser().resolve())
    splits = split_prompts(prompts, given, folder)
    has_gpu = (dry_run or cluster_has_gpus()) if slurm else bool(devices.visible_gpus())
    begun = folder.read() if folder.has_groups(1) else None
    general = general_groups(given, read_recipe_option(given.recipe) if not begun or begun.is_priced else {}, splits)
    rows = splits | ({GENERAL: general} if general else {})
    job = job_of(given, Path(prompts).name, rows, begun, has_gpu=has_gpu)
    job = job.model_copy(update={"marks": review.marks}) if review else job
    named = prompts, given.recipe, given.suite, given.sweep, given.review, given.general_data
    read = [Path(name).expanduser() for name in named if name]
    claim(folder.path.parent, _WRITTEN, read, by="improve", dry_run=True)
    folder.refuse_other_work(job)
    with tempfile.TemporaryDirectory() as scratch:  # nothing is written to the folder until all is checked
        (draft := JobFolder(Path(scratch))).write(job, rows)
        plan = sweep_of(job, folder, draft)
        planned = plan_rounds(plan, job.rounds)
        planned_runs.refuse_writing_over(plan, planned, read)
        suite = read_suite(draft.suite_file)
        if not (slurm or dry_run):
            leave_its_gpus(suite)
        use_cpu = not has_gpu or all(entry.recipe.model.use_cpu for entry in planned)
        resources = cluster.run_resources(plan, use_cpu=use_cpu) if slurm else None
        launch = plan.launch_config
        processes = resources.processes if resources else devices.processes_for(launch, use_cpu)
        ready = [entry for entry in planned if folder.has_groups(round_of(entry.run))]
        planned_runs.refuse_changed_runs(ready, processes)
        if not begun:
            for split in HELD_OUT:  # or a suite's verifier would refuse them only after the samples are paid for
                require_column(suite.generation, split, splits[split])
            require_supported_golds([row for own in splits.values() for row in own], given)
        _print_job(job, splits, planned)
        print_plan(plan, planned, {}, in_full=dry_run)
        if dry_run:
            check_benchmarks(suite)
            print_memory(planned[:1], launch, processes)
            for number in range(1, job.rounds + 1) if resources else ():
                for stage, script in round_scripts(plan, resources, planned, number).items():  # type: ignore[arg-type]
                    say(f"\n===== round {number}: {stage}.sbatch =====\n{script}")
            return SweepResult(plan.folder.path)
        slots = [] if slurm else local_slots(planned, launch, use_cpu, "For `improve`, such keys go in its `--recipe`.")
        planned[0].recipe.model.ref().fetch()
        job.verifier.fetch()
        fetch_suite_inputs(suite)
        check_server(suite, [it for it in planned if not it.folder.finished], plan.folder.jobs_folder, slurm=slurm)

    with locked(plan.folder.jobs_folder):
        if queued := queued_jobs(plan.folder.jobs_folder):
            say(f"Job {queued[0].array_id} is still queued or running for {plan.folder.path}. Nothing was started.")
            return SweepResult(plan.folder.path)
        claim(folder.path.parent, _WRITTEN, by="improve", proof=["improve/job.json"])
        folder.write(job, rows)
        plan = sweep_of(job, folder)
        planned_runs.write_plan(plan, plan_rounds(plan, 1))
        if sample_file:
            draw_review(job, folder, sample_file, given.review_size)
            return SweepResult(plan.folder.path)
        if resources:
            if cluster.report_is_current(plan):
                say(f"All rounds are finished, and the report is {plan.folder.report_folder / 'index.html'}.")
                return SweepResult(plan.folder.path)
            return SweepResult(plan.folder.path, job_ids=submit_rounds(plan, resources, planned, job.rounds))
        return _run_here(job, folder, plan, slots)


def _run_here(job: Job, folder: JobFolder, plan: Sweep, slots: Sequence[devices.Slot]) -> SweepResult:
    for number in range(1, job.rounds + 1):
        planned = start_round(folder, number)
        todo = [entry for entry in planned if not entry.folder.finished]
        is_last = number == job.rounds
        stages = ("eval", "report") if is_last else () if folder.has_groups(number + 1) else ("eval",)
        result = run_locally(plan, planned_runs.needing_reference(todo, planned), todo, slots, stages)
        if result.failures or result.stopped:
            break
    return conclude(plan, result)


def _print_job(job: Job, splits: Mapping[str, list[Row]], planned: Sequence[PlannedRun]) -> None:
    tokenizer = planned[0].inputs.tokenizer
    texts = {split: [as_text(conversation_of(row)) for row in rows] for split, rows in splits.items()}
    lengths = {split: list(map(len, tokenizer(own, verbose=False)["input_ids"])) for split, own in texts.items()}
    counts = {
        "prompts": list(map(len, splits.values())),
        "with a gold `answer`": [_having(own, "answer") for own in splits.values()],
        "with `answerable`": [_having(own, "answerable") for own in splits.values()],
        "tokens": list(map(sum, lengths.values())),
    }
    columns = {title: [f"{count:,}" for count in own] for title, own in counts.items() if any(own)}
    print_table("The prompts", ["split", *columns], zip(splits, *columns.values(), strict=True))
    say(f"The model is asked like this:\n\n{min(texts['train'], key=len)}\n")
    held_out = len(splits["validation"]) + len(splits["test"])
    sampler, train = job.sampler, len(splits["train"])
    answers = sampler.samples * (train + min(len(splits["validation"]), VALIDATION_GROUPS))
    say(
        f"Rounds: {job.rounds}. Each samples {answers:,} answers of up to {sampler.max_new_tokens} "
        f"tokens for the {job.verifier.kind} verifier. Each run trains on up to {train:,} groups, and then answers "
        f"{held_out:,} held-out prompts, as the untrained model does."
    )
    room = (planned[0].recipe.tokens.max_length or float("inf")) - job.sampler.max_new_tokens
    if too_long := sum(length > room for length in lengths["train"]):
        notice(
            f"warning: {too_long:,} training prompts leave no room for an answer. Raise `max_length` in a `--recipe`."
        )


def _having(rows: Sequence[Row], column: str) -> int:
    return sum(column in row for row in rows)

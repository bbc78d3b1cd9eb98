"""`factual-dpo improve`: check everything, then do what is left of each round."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from factual_dpo.console import notice, print_table, say
from factual_dpo.data.prompts import DECLINING_ANSWER, conversation_of
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError, describe_invalid
from factual_dpo.evaluation.held_out import as_text
from factual_dpo.evaluation.suite import fetch_suite_inputs, read_suite
from factual_dpo.improve import options
from factual_dpo.improve.cluster import round_scripts, submit_rounds
from factual_dpo.improve.job import Job, JobFolder, Sampled, round_of, sweep_of
from factual_dpo.improve.rounds import VALIDATION_GROUPS, plan_rounds, start_round
from factual_dpo.improve.splitting import split_prompts
from factual_dpo.labelling.thresholds import choose_threshold
from factual_dpo.models.files import fetch_model
from factual_dpo.storage import locked
from factual_dpo.store import content_key
from factual_dpo.sweep import cluster, devices, planned_runs
from factual_dpo.sweep.commands import Launch
from factual_dpo.sweep.layout import jobs_folder
from factual_dpo.sweep.local import run_locally
from factual_dpo.sweep.plan import Sweep
from factual_dpo.sweep.planned_runs import PlannedRun
from factual_dpo.sweep.queue import cluster_has_gpus, queued_jobs, require_slurm
from factual_dpo.sweep.run import SweepResult, conclude, local_slots, print_memory, print_plan
from factual_dpo.verifiers.claims import declines
from factual_dpo.verifiers.settings import VerifierChoice


def improve_model(
    prompts: str | Path,
    *,
    model: str,
    verifier: VerifierChoice,
    output_dir: str | Path,
    lambdas: Sequence[float] = (0, 20),
    seeds: Sequence[int] = (0,),
    rounds: int = 1,
    recipe: str | Path | None = None,
    suite: str | Path | None = None,
    sweep: str | Path | None = None,
    prompt_template: str | None = None,
    declining_answer: str = DECLINING_ANSWER,
    samples: int = 4,
    temperature: float = 0.7,
    max_new_tokens: int | None = None,
    rule: str | None = None,
    threshold: float | None = None,
    columns: Mapping[str, str] | None = None,
    vllm_url: str | None = None,
    slurm: bool = False,
    dry_run: bool = False,
) -> SweepResult:
    """Train `model` on its own verified answers to `prompts`, and decide what to ship. A second call resumes.

    `output_dir` becomes a sweep. `recipe` and `suite` go over the defaults; `sweep` is a file with a sweep's `slurm`,
    `launch`, `variants` or `grid`. With `vllm_url`, that server samples and writes the held-out answers.
    """
    if slurm and not dry_run:
        require_slurm()
    settings = options.grounded_verifier(verifier)
    if not declining_answer.strip() or not declines(declining_answer):
        raise UserError(f'`declining_answer` must be recognised as declining, as "{DECLINING_ANSWER}" is.')
    splits = split_prompts(prompts, columns, prompt_template, settings)
    has_gpu = (dry_run or cluster_has_gpus()) if slurm else bool(devices.visible_gpus())
    try:
        sampled = Sampled(
            samples=samples,
            temperature=temperature,
            max_new_tokens=options.usual_tokens(settings) if max_new_tokens is None else max_new_tokens,
            declining_answer=declining_answer.strip(),
            **choose_threshold(rule or "min", threshold, None)._asdict(),
        )
        job = Job(
            rounds=rounds,
            source=Path(prompts).name,
            prompts_key=content_key(splits),
            sampled=sampled,
            verifier=settings,
            recipe=options.recipe_keys(model, recipe, has_gpu=has_gpu, prompts=len(splits["train"])),
            suite=options.suite_keys(suite, settings, sampled, vllm_url),
            sweep=options.sweep_keys(sweep) | {"lambdas": list(lambdas), "seeds": list(seeds)},
        )
    except ValidationError as error:
        raise UserError(" ".join(describe_invalid(problem) for problem in error.errors())) from None

    folder = JobFolder.within(Path(output_dir).expanduser().resolve())
    folder.refuse_other_work(job)
    read = [Path(name).expanduser() for name in (prompts, recipe, suite, sweep) if name]
    with tempfile.TemporaryDirectory() as scratch:  # nothing is written to the folder until all is checked
        (draft := JobFolder(Path(scratch))).write(job, splits)
        plan = sweep_of(job, folder, draft)
        planned = plan_rounds(plan, job.rounds)
        planned_runs.refuse_writing_over(plan, planned, read, also_written=[folder.path])
        use_cpu = not has_gpu or all(entry.recipe.model.use_cpu for entry in planned)
        resources = cluster.run_resources(plan, use_cpu=use_cpu) if slurm else None
        launch = Launch.read(plan.launch) if plan.launch else None
        ready = [entry for entry in planned if folder.record_file(round_of(entry.run)).exists()]
        planned_runs.refuse_changed_runs(
            ready, resources.processes if resources else devices.processes_for(launch, use_cpu)
        )
        _print_job(job, splits, planned)
        print_plan(plan, planned, {}, in_full=dry_run)
        if dry_run:
            print_memory(planned[:1])
            for number in range(1, job.rounds + 1) if resources else ():
                for stage, script in round_scripts(plan, resources, planned, number).items():  # type: ignore[arg-type]
                    say(f"\n===== round {number}: {stage}.sbatch =====\n{script}")
            return SweepResult(plan.folder.path)
        slots = [] if slurm else local_slots(planned, launch, use_cpu, "For `improve`, such keys go in its `--recipe`.")
        _fetch_models(job, planned[0], draft)

    with locked(jobs_folder(plan.folder)):
        if queued := queued_jobs(jobs_folder(plan.folder)):
            say(f"Job {queued[0].array_id} is still queued or running for {plan.folder.path}. Nothing was started.")
            return SweepResult(plan.folder.path)
        folder.write(job, splits)
        plan = sweep_of(job, folder)
        planned_runs.write_plan(plan, plan_rounds(plan, 1))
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
        stages = ("eval", "report") if is_last else () if folder.record_file(number + 1).exists() else ("eval",)
        result = run_locally(plan.folder, planned_runs.needing_reference(todo, planned), todo, slots, stages)
        if result.failures or result.stopped:
            break
    return conclude(plan, result)


def _fetch_models(job: Job, first: PlannedRun, files: JobFolder) -> None:
    fetch_model(first.recipe.model.model_name_or_path, first.recipe.model.model_revision)
    if job.verifier.loads_weights:
        fetch_model(str(job.verifier.model))
    fetch_suite_inputs(read_suite(files.suite_file))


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
    sampled, train = job.sampled, len(splits["train"])
    answers = sampled.samples * (train + min(len(splits["validation"]), VALIDATION_GROUPS))
    say(
        f"Rounds: {job.rounds}. Each samples {answers:,} answers of up to {sampled.max_new_tokens} "
        f"tokens for the {job.verifier.kind} verifier. Each run trains on up to {train:,} groups, and then answers "
        f"{held_out:,} held-out prompts, as the untrained model does."
    )
    room = (planned[0].recipe.tokens.max_length or float("inf")) - job.sampled.max_new_tokens
    if too_long := sum(length > room for length in lengths["train"]):
        notice(
            f"warning: {too_long:,} training prompts leave no room for an answer. Raise `max_length` in a `--recipe`."
        )


def _having(rows: Sequence[Row], column: str) -> int:
    return sum(column in row for row in rows)

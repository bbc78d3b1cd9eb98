"""The start of a round: a model answers the training prompts, and its runs are planned.

A batch script does this with `python -m factual_dpo.improve.rounds JOB_FILE NUMBER`. With `--shard INDEX/COUNT`
after that, it only draws a part of the samples.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from factual_dpo.answers.judged import describe_counts
from factual_dpo.answers.question import Question
from factual_dpo.answers.review import HOW_TO_MARK, ReviewedGrader, write_sample
from factual_dpo.answers.sampler import Sampler, draw_ahead
from factual_dpo.answers.workers import Devices
from factual_dpo.console import notice, plain_errors, say
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.decision.ranking import unfairness, usefulness_of
from factual_dpo.errors import UserError
from factual_dpo.evaluation.reading import read_results
from factual_dpo.evaluation.results import Arm
from factual_dpo.evaluation.suite import read_suite
from factual_dpo.improve.findings import refuse_useless, show
from factual_dpo.improve.general import GENERAL
from factual_dpo.improve.groups import Labelled, label_samples
from factual_dpo.improve.job import Job, JobFolder, round_of, sweep_of
from factual_dpo.improve.mending import require_declining
from factual_dpo.models.endpoint import is_outage
from factual_dpo.models.files import folder_hash
from factual_dpo.models.ref import Loader
from factual_dpo.models.replies import Reply
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.runs.folders import checkpoints_in
from factual_dpo.storage import locked, read_json, read_records, write_json, write_records
from factual_dpo.sweep import planned_runs
from factual_dpo.sweep.fairness import check_comparison
from factual_dpo.sweep.plan import Sweep
from factual_dpo.sweep.planned_runs import PlannedRun

VALIDATION_GROUPS = 16  # for the reward margin alone; the arms are chosen by what they say
_FAULTS = ("hallucinated", "unscored", "repetition")
_FEW_FAILURES = 0.2  # calls for each group


def plan_rounds(sweep: Sweep, last: int) -> list[PlannedRun]:
    return planned_runs.check_recipes(replace(sweep, runs=[run for run in sweep.runs if round_of(run) <= last]))


def start_round(folder: JobFolder, number: int) -> list[PlannedRun]:
    """Returns the runs of this round and the earlier ones, with their recipes written."""
    job = folder.read()
    with locked(folder.path):
        if not folder.has_groups(number):
            _make_groups(job, folder, number)
        elif unscored := read_json(folder.record_file(number))["unscored"]:
            notice(f"warning: round {number} trains without its unscored samples: {describe_counts(unscored)}")
        sweep = sweep_of(job, folder)
        planned = plan_rounds(sweep, number)
        if not all(entry.folder.finished for entry in planned):
            # A model that has stopped inventing can still learn to say more.
            check_comparison(planned, read_suite(folder.suite_file), processes=1, needs_false_claims=False)
        planned_runs.write_plan(sweep, planned)
    return planned


def draw_review(job: Job, folder: JobFolder, file: Path, size: int) -> None:
    """From the answers of round 1, which the next run finds in the cache."""
    train = list(map(Question.of, read_records(folder.prompts_file("train"))))
    replies = _sampler(job, plan_rounds(sweep_of(job, folder), 1)[0].recipe, None, 1).draw(train)
    count = write_sample(file, *_one_by_one(train, replies), size)
    say(f"Nothing is trained yet. Judge the {count:,} sampled answers in {file}, then run this again. {HOW_TO_MARK}")


def _one_by_one(
    questions: Sequence[Question], replies: Sequence[Sequence[Reply]]
) -> tuple[list[Question], list[Reply]]:
    asked = [question for question, own in zip(questions, replies, strict=True) for _ in own]
    return asked, [reply for own in replies for reply in own]


def draw_shard(folder: JobFolder, number: int, shard: str) -> None:
    if not folder.has_groups(number):
        sweep = sweep_of(job := folder.read(), folder)
        sampler = _sampler(job, plan_rounds(sweep, 1)[0].recipe, _who_answers(sweep, number)[1], number)
        with Devices(Loader(), Loader) as devices:
            draw_ahead([(sampler, list(chain(*_questions(folder))))], devices, shard)


def _who_answers(sweep: Sweep, number: int) -> tuple[str | None, Path | None]:
    """The arm, and its first seed's folder. In the first round it is the untrained model."""
    if number == 1:
        return None, None
    arm = _best_so_far(sweep, number)
    first = min((run for run in sweep.runs if run.label == arm), key=lambda run: run.seed)
    return arm, sweep.folder.folder_of(first).path


def _questions(folder: JobFolder) -> tuple[list[Question], list[Question]]:
    train, validation = (read_records(folder.prompts_file(split)) for split in ("train", "validation"))
    return list(map(Question.of, train)), list(map(Question.of, validation[:VALIDATION_GROUPS]))


def _make_groups(job: Job, folder: JobFolder, number: int) -> None:
    sweep = sweep_of(job, folder)
    _refuse_stale_runs(sweep, folder, number)
    recipe, (arm, trained) = plan_rounds(sweep, 1)[0].recipe, _who_answers(sweep, number)
    say(f"\nRound {number} of {job.rounds}: {arm or 'the untrained model'} answers the training prompts.")

    train, validation = _questions(folder)
    grader = ReviewedGrader(job.verifier, job.rule, folder.review_file if job.marks else None)
    if job.declining_answer != DECLINING_ANSWER:
        require_declining(train[0], grader, job.declining_answer)
    replies = _sampler(job, recipe, trained, number).draw([*train, *validation])
    labelled = label_samples(train, replies[: len(train)], grader, job.declining_answer)
    show(labelled, arm or "the untrained model")
    if grader.review:
        count = grader.review.count_among(*_one_by_one(train, replies[: len(train)]))
        say(f"{count:,} of your {len(job.marks):,} verdicts are on answers that this round sampled.")
    refuse_useless(labelled, job.verifier.kind)
    held_out = label_samples(validation, replies[len(train) :], grader, job.declining_answer)
    grader.release()
    _stop_at_an_outage(labelled, folder.record_file(number).with_suffix(".outage.json"))

    folder.record_file(number).unlink(missing_ok=True)
    general = read_records(file) if (file := folder.prompts_file(GENERAL)).exists() else []
    for split, groups in (("train", [*labelled.groups, *general]), ("validation", held_out.groups)):
        (file := folder.groups_folder(number) / f"{split}.jsonl").unlink(missing_ok=True)
        if groups:
            write_records(file, groups)
    record = {"answered_by": arm, "made_with": job.groups_identity(), "groups": len(labelled.groups)}
    record |= {"outcomes": labelled.outcomes, "left_out": labelled.left_out, "unscored": labelled.unscored}
    if trained:
        record["sampled_by"] = {"run": str(trained.relative_to(sweep.folder.path)), "weights": folder_hash(trained)}
    write_json(folder.record_file(number), record)


def _refuse_stale_runs(sweep: Sweep, folder: JobFolder, number: int) -> None:
    runs = (sweep.folder.folder_of(run) for run in sweep.runs if round_of(run) == number)
    if folder.record_file(number).exists() and (begun := [it for it in runs if it.finished or checkpoints_in(it.path)]):
        raise UserError(
            f"The model that answered in round {number} has changed, so that round samples anew. These runs were "
            f"trained on its old answers: {', '.join(str(it.path) for it in begun)}. Delete them, and run this again."
        )


def _stop_at_an_outage(labelled: Labelled, file: Path) -> None:
    """Once training has begun, what an outage lost cannot be added. A few calls that always fail must not block it."""
    failed = Counter({cause: n for cause, n in (labelled.unscored + labelled.failed_calls).items() if is_outage(cause)})
    was = read_json(file)["calls"] if file.exists() else None
    if failed and (failed.total() != was or failed.total() > _FEW_FAILURES * max(len(labelled.groups), 20)):
        write_json(file, {"calls": failed.total()})
        raise UserError(
            f"Some calls failed: {describe_counts(failed)} Nothing of this round was trained. The same command makes "
            "only those calls again."
        )
    file.unlink(missing_ok=True)


def _sampler(job: Job, recipe: Recipe, trained: Path | None, number: int) -> Sampler:
    """Of the weights as they train, and with the prompts as training renders them."""
    settings = {
        "seed": number - 1,
        "vllm_url": job.suite["generation"].get("vllm_url"),
        "cache_dir": recipe.operation.cache_dir,
        "cache_tag": job.verifier.cache_tag,
        "chat_template_kwargs": recipe.tokens.chat_template_kwargs,
    }
    return Sampler(recipe.model.ref(trained), job.sampler.model_copy(update=settings))


def _best_so_far(sweep: Sweep, number: int) -> str:
    """By validation alone: the arm of the earlier rounds whose usefulness most exceeds its hallucinations.

    The arm to ship may be another, since the next round wins back what a high λ has left unsaid.
    """
    (results,) = read_results(sweep.folder)
    earlier = [arm for arm in results.arms.values() if arm.runs and round_of(arm.runs[0]) < number]
    if lacking := [arm.label for arm in earlier if len(arm.evaluations) < len(arm.runs)]:
        raise UserError(
            f"Round {number} starts from the best arm so far, and {lacking[0]} is not yet trained and measured. "
            "`factual-dpo status` shows why, and the same `improve` command goes on from there."
        )
    section, usefulness = "generation-validation", usefulness_of(results)

    def merit(arm: Arm) -> tuple[bool, float]:
        useful, *faults = (arm.average(section, name) or 0 for name in (usefulness, *_FAULTS))
        return useful > 0 and not unfairness(results, arm), round(useful - sum(faults), 12)

    return max(earlier, key=merit).label


if __name__ == "__main__":
    with plain_errors():
        which = JobFolder(Path(sys.argv[1]).parent), int(sys.argv[2])
        if "--shard" in sys.argv:
            draw_shard(*which, sys.argv[-1])
        else:
            start_round(*which)

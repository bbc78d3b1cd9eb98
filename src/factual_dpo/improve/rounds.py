"""The start of a round: a model answers the training prompts, and its runs are planned.

A batch script does this with `python -m factual_dpo.improve.rounds JOB_FILE NUMBER`.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from factual_dpo.answers.question import Question
from factual_dpo.answers.review import HOW_TO_MARK, ReviewedGrader, write_sample
from factual_dpo.answers.sampler import Sampler
from factual_dpo.console import notice, plain_errors, say
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.decision.ranking import HALLUCINATION, rank_on_validation
from factual_dpo.errors import UserError
from factual_dpo.evaluation.results import read_results
from factual_dpo.evaluation.suite import read_suite
from factual_dpo.improve.findings import refuse_useless, show
from factual_dpo.improve.groups import label_samples
from factual_dpo.improve.job import Job, JobFolder, round_of, sweep_of
from factual_dpo.improve.mending import require_declining
from factual_dpo.models.replies import Reply
from factual_dpo.recipes.recipe import Recipe
from factual_dpo.storage import locked, read_records, write_json, write_records
from factual_dpo.sweep import planned_runs
from factual_dpo.sweep.fairness import check_comparison
from factual_dpo.sweep.plan import Sweep
from factual_dpo.sweep.planned_runs import PlannedRun

VALIDATION_GROUPS = 64  # for the reward margin alone; the arms are chosen by what they say


def plan_rounds(sweep: Sweep, last: int) -> list[PlannedRun]:
    return planned_runs.check_recipes(replace(sweep, runs=[run for run in sweep.runs if round_of(run) <= last]))


def start_round(folder: JobFolder, number: int) -> list[PlannedRun]:
    """Returns the runs of this round and the earlier ones, with their recipes written."""
    job = folder.read()
    with locked(folder.path):
        if not folder.record_file(number).exists():
            _make_groups(job, folder, number)
        sweep = sweep_of(job, folder)
        planned = plan_rounds(sweep, number)
        if not all(entry.folder.finished for entry in planned):
            check_comparison(planned, read_suite(folder.suite_file), processes=1)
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


def _make_groups(job: Job, folder: JobFolder, number: int) -> None:
    sweep = sweep_of(job, folder)
    recipe = plan_rounds(sweep, 1)[0].recipe
    trained, arm = None, None
    if number > 1:
        arm = _best_so_far(sweep, number)
        first = min((run for run in sweep.runs if run.label == arm), key=lambda run: run.seed)
        trained = sweep.folder.folder_of(first).path
    say(f"\nRound {number} of {job.rounds}: {arm or 'the untrained model'} answers the training prompts.")

    train = list(map(Question.of, read_records(folder.prompts_file("train"))))
    validation = list(map(Question.of, read_records(folder.prompts_file("validation"))[:VALIDATION_GROUPS]))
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

    for split, groups in (("train", labelled.groups), ("validation", held_out.groups)):
        if groups:
            write_records(folder.groups_folder(number) / f"{split}.jsonl", groups)
    counts = {"groups": len(labelled.groups), "outcomes": labelled.outcomes}
    counts |= {"left_out": labelled.left_out, "unscored": labelled.unscored}
    write_json(folder.record_file(number), {"answered_by": arm, "made_with": job.groups_identity(), **counts})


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
    """By validation alone, among the arms of the earlier rounds."""
    (results,) = read_results(sweep.folder)
    earlier = [arm for arm in results.arms.values() if arm.runs and round_of(arm.runs[0]) < number]
    if lacking := [arm.label for arm in earlier if len(arm.evaluations) < len(arm.runs)]:
        raise UserError(
            f"Round {number} starts from the best arm so far, and {lacking[0]} is not yet trained and measured. "
            "`factual-dpo status` shows why, and the same `improve` command goes on from there."
        )
    if ranked := rank_on_validation(results, HALLUCINATION, earlier).arms:
        return ranked[0].label
    best = max(earlier, key=lambda arm: arm.average("generation-validation", "right") or 0)
    notice(f"Every arm so far is ruled out, so round {number} starts from the one that is most often right.")
    return best.label


if __name__ == "__main__":
    with plain_errors():
        start_round(JobFolder(Path(sys.argv[1]).parent), int(sys.argv[2]))

"""The start of a round: a model answers the training prompts, and its runs are planned.

A batch script does this with `python -m factual_dpo.improve.rounds OUTPUT_DIR NUMBER`.
"""

import gc
import sys
from dataclasses import replace
from pathlib import Path

from factual_dpo.console import notice, plain_errors, say
from factual_dpo.data.prompts import conversation_of
from factual_dpo.data.tables import Row
from factual_dpo.decision.ranking import HALLUCINATION, rank_on_validation
from factual_dpo.errors import UserError
from factual_dpo.evaluation.results import read_results
from factual_dpo.evaluation.suite import read_suite
from factual_dpo.evaluation.weights import Weights
from factual_dpo.improve.groups import label_samples, refuse_useless, show
from factual_dpo.improve.job import Job, JobFolder, round_of, sweep_of
from factual_dpo.models.chat import open_chat
from factual_dpo.models.chat_template import template_options
from factual_dpo.models.replies import Prompt, Reply, Sampling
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


def _make_groups(job: Job, folder: JobFolder, number: int) -> None:
    sweep = sweep_of(job, folder)
    recipe = plan_rounds(sweep, 1)[0].recipe
    model, arm = recipe.model.model_name_or_path, None
    if number > 1:
        arm = _best_so_far(sweep, number)
        first = min((run for run in sweep.runs if run.label == arm), key=lambda run: run.seed)
        model = str(sweep.folder.folder_of(first).path)
    say(f"\nRound {number} of {job.rounds}: {arm or 'the untrained model'} answers the training prompts.")

    train = read_records(folder.prompts_file("train"))
    validation = read_records(folder.prompts_file("validation"))[:VALIDATION_GROUPS]
    replies = _sample(model, recipe, [*train, *validation], job, number)
    labelled = label_samples(train, replies[: len(train)], job)
    show(labelled, arm or "the untrained model")
    refuse_useless(labelled, job)
    held_out = label_samples(validation, replies[len(train) :], job)
    _free_memory()

    for split, groups in (("train", labelled.groups), ("validation", held_out.groups)):
        if groups:
            write_records(folder.groups_folder(number) / f"{split}.jsonl", groups)
    counts = {"groups": len(labelled.groups), "outcomes": labelled.outcomes}
    counts |= {"left_out": labelled.left_out, "unscored": labelled.unscored}
    write_json(folder.record_file(number), {"answered_by": arm, "made_with": job.groups_identity(), **counts})


def _sample(model: str, recipe: Recipe, rows: list[Row], job: Job, number: int) -> list[list[Reply]]:
    """From the weights as they train, and with the prompts as training renders them."""
    weights, sampled = Weights.of_run(recipe, Path(model)), job.sampled
    loading = {"revision": weights.revision, "four_bit": weights.four_bit}
    chat = open_chat(
        model,
        vllm_url=job.suite["generation"].get("vllm_url"),
        cache_dir=recipe.operation.cache_dir,
        cache_tag=" ".join(str(part) for part in (job.verifier.cache_tag, *loading.values()) if part),
        dtype=weights.dtype,
        trust_remote_code=weights.trust_remote_code,
        **loading,  # type: ignore[arg-type]
    )
    options = recipe.tokens.chat_template_kwargs or {}
    prompts = [Prompt(conversation_of(row), template_options(options, row)) for row in rows]
    sampling = Sampling(sampled.max_new_tokens, sampled.temperature, sampled.samples, seed=number - 1)
    replies = chat.sample(prompts, sampling, title="Sampling")
    del chat
    _free_memory()
    return replies


def _free_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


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
        start_round(JobFolder.within(Path(sys.argv[1])), int(sys.argv[2]))

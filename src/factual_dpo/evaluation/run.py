"""`factual-dpo eval`: measure a model, a run, or every run of a sweep."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from factual_dpo.answers.workers import Devices
from factual_dpo.console import notice, say
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.evaluation.benchmarks import score_benchmarks
from factual_dpo.evaluation.eval_set import EvalSet
from factual_dpo.evaluation.generation import answer_ahead, grade_answers, write_answers
from factual_dpo.evaluation.helpfulness import judge_helpfulness
from factual_dpo.evaluation.outcome_figures import SECOND_OPINION
from factual_dpo.evaluation.pair_scores import score_pairs
from factual_dpo.evaluation.result_folders import APART, claim_results, fits_the_sweep, has_more_items, set_apart
from factual_dpo.evaluation.suite import Benchmarks, Suite, read_suite, suite_files
from factual_dpo.evaluation.summary import print_summaries, write_summary
from factual_dpo.evaluation.targets import Policy, find_target
from factual_dpo.evaluation.tasks import load_tasks
from factual_dpo.models.chat import open_chat
from factual_dpo.models.gpus import leave_gpus_to
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import atomic, locked
from factual_dpo.verifiers.settings import VerifierChoice

Answers = dict[Policy, dict[str, list[Row]]]  # for each split


def evaluate(
    target: str | Path,
    *,
    suite: str | Path | None = None,
    tasks: Sequence[str] | None = None,
    task_data: str | Path | None = None,
    limit: int | None = None,
    verifier: VerifierChoice | None = None,
    output_dir: str | Path | None = None,
    shard: str | None = None,
) -> dict[str, dict[str, Any]]:
    """Measure a sweep, a run or a model, and return each measured model's summary by its name.

    Without a `suite`, a sweep takes its own, a run its held-out pairs, and a model TruthfulQA. `tasks`, `task_data`,
    `limit` and `verifier` override the suite's. Items that already have a result are not computed again. One run of a
    sweep that is measured otherwise than the other arms gets a folder apart, and so does a `limit` below what the
    sweep has. The sweep's report then stays as it is. With `shard="0/4"`, a quarter of the answers is written into
    the cache, and nothing else is done.

        evaluate("runs/lambda", suite="evals/grounded.yaml")["Qwen3-8B/lambda-20/seed-0"]["sections"]
    """
    found = find_target(target, output_dir)
    default = Suite(benchmarks=Benchmarks()) if found.is_plain_model else Suite()
    settings = (read_suite(file) if (file := suite or found.suite) else default).with_flags(
        tasks, task_data, limit, verifier
    )
    if not (suite or verifier) and settings.generation and settings.generation.verifier.is_users_code:
        kind = settings.generation.verifier.kind
        raise UserError(
            f"The suite of {target} is judged by `{kind}`, which is code. A folder cannot have that run by itself. "
            f"If you trust it, add `--verifier {kind}`."
        )
    if not suite and settings.generation and (second := settings.generation.second_verifier) and second.is_users_code:
        raise UserError(
            f"The suite of {target} asks `{second.kind}` for a second opinion, which is code. A folder cannot have "
            f"that run by itself. If you trust it, add `--suite {file}`."
        )
    leave_gpus_to(settings.generation.vllm_url if settings.generation else None)
    loaded_tasks = load_tasks(settings.benchmarks.tasks, settings.benchmarks.task_data) if settings.benchmarks else {}
    is_sweep = SweepFolder(Path(target).expanduser()).manifest_file.exists()
    is_in_sweep = not is_sweep and output_dir is None and SweepFolder(found.folder).manifest_file.exists()
    families, folder = found.families, found.folder
    eval_sets = [
        EvalSet(family, settings, loaded_tasks, found.cache_dir, is_sweep or is_in_sweep) for family in families
    ]
    if shard:
        with Devices(Loader(), Loader) as devices:
            for family, eval_set in zip(families, eval_sets, strict=True):
                answer_ahead(family, eval_set, devices, shard)
        return {}
    if is_in_sweep and not fits_the_sweep(eval_sets[0], families[0][0], with_limit=bool(limit)):
        families = [set_apart(families[0])]
        folder = families[0][-1].folder
        notice(
            "The sweep's other arms are not measured this way, so these results stay out of its report. "
            "For results that go into it, run `factual-dpo eval` on the sweep's folder."
        )
    elif is_sweep and limit and any(has_more_items(family[0], limit) for family in families):
        families = list(map(set_apart, families))
        notice(
            f"The sweep has results on more than {limit} items, so these go to each run's eval/{APART}/ and stay out "
            "of its report. To have them in it, write `limit` into the suite."
        )
    for family, eval_set in zip(families, eval_sets, strict=True):
        for policy in family:
            claim_results(policy.folder, _sections(policy, eval_set), suite_files(settings), dry_run=True)
    summaries = []
    for family, eval_set in zip(families, eval_sets, strict=True):
        with locked(family[0].folder):  # whoever evaluates a run evaluates its base model too
            summaries += _evaluate_family(family, eval_set, found.cache_dir)
    print_summaries(summaries)
    say(f"Each item's result is in {folder}.")
    return {summary["name"]: summary for summary in summaries}


def _evaluate_family(family: Sequence[Policy], eval_set: EvalSet, cache_dir: str | None) -> list[dict[str, Any]]:
    summaries = []
    answers: Answers = {}
    loader = Loader()
    with Devices(loader, Loader) as devices:
        for number, policy in enumerate(family, 1):
            notice(f"Evaluating {policy.name} ({number} of {len(family)})")
            claim_results(policy.folder, _sections(policy, eval_set), ())
            _take_over_results(policy, family, _sections(policy, eval_set))
            for split, items in eval_set.pairs(policy).items():
                score_pairs(policy, items, split, devices, family[0].folder)
            if eval_set.benchmarks:
                score_benchmarks(eval_set.benchmarks, policy, devices, eval_set.training_data(policy).questions)
            if not eval_set.suite.generation:  # it is whole already, whatever becomes of the next
                summaries.append(write_summary(policy, eval_set, _sections(policy, eval_set)))
        answer_ahead(family, eval_set, devices)
    if generation := eval_set.suite.generation:
        for policy in family:
            answers[policy] = {
                split: write_answers(policy, items, split, generation, loader)
                for split, items in eval_set.prompts.items()
            }
    loader.release()  # a local verifier or judge needs the room
    if grader := eval_set.grader:
        for policy, splits in answers.items():
            for split, rows in splits.items():
                grade_answers(policy, rows, f"generation-{split}", grader)
        grader.release()
    _ask_second_opinion(answers, eval_set)
    if eval_set.judges_helpfulness:
        _judge(answers, eval_set.suite, cache_dir)
    return summaries + [write_summary(policy, eval_set, _sections(policy, eval_set)) for policy in answers]


def _take_over_results(policy: Policy, family: Sequence[Policy], sections: Sequence[str]) -> None:
    """From an earlier arm with the same weights. A row counts only where its key fits, so none can be misapplied."""
    names = [f"{section}.jsonl" for section in sections if section.startswith(("pairs", "benchmark"))]  # not cached
    for twin in (other for other in family[: family.index(policy)] if other.weights.key == policy.weights.key):
        for name in names:
            if (twin.folder / name).exists() and not (policy.folder / name).exists():
                with atomic(policy.folder / name) as scratch:
                    shutil.copyfile(twin.folder / name, scratch)


def _ask_second_opinion(answers: Answers, eval_set: EvalSet) -> None:
    """Of every arm, so that a new limit needs no new evaluation. One that the user did not ask for fails no run."""
    if not (second := eval_set.second_opinion):
        return
    kind, wanted = second.grader.settings.kind, {item["id"] for item in second.items}
    notice(f"Asking the {kind} verifier for a second opinion. `second_verifier: off` goes without one.")
    try:
        for policy, splits in answers.items():
            grade_answers(policy, [row for row in splits["test"] if row["id"] in wanted], SECOND_OPINION, second.grader)
    except (UserError, OSError, RuntimeError, MemoryError) as error:
        if eval_set.suite.generation and eval_set.suite.generation.second_verifier:
            raise
        notice(f"warning: {error}")  # it may name a path, which no page is to hold
        eval_set.second_opinion = None
        eval_set.held_out.warnings.append(f"The {kind} verifier could not be run for a second opinion.")
    second.grader.release()


def _judge(answers: Answers, suite: Suite, cache_dir: str | None) -> None:
    if settings := suite.helpfulness:
        judge = open_chat(
            ModelRef.of(settings.model), settings.model_copy(update={"cache_dir": settings.cache_dir or cache_dir})
        )
        untrained = next(iter(answers.values()))
        for policy, splits in answers.items():
            for split, rows in splits.items():
                judge_helpfulness(policy, rows, untrained[split], split, settings, judge)


def _sections(policy: Policy, eval_set: EvalSet) -> list[str]:
    return [
        *(f"pairs-{split}" for split in eval_set.pairs(policy)),
        *(benchmark.section for benchmark in eval_set.benchmarks),
        *(f"generation-{split}" for split in eval_set.prompts),
        *(f"helpfulness-{split}" for split in eval_set.prompts if eval_set.judges_helpfulness),
        *([SECOND_OPINION] if eval_set.second_opinion else []),
    ]

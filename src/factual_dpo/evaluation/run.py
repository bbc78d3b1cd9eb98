"""`factual-dpo eval`: measure a model, a run, or every run of a sweep."""

import shutil
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from factual_dpo.console import notice, say
from factual_dpo.evaluation.answers import verify_answers, write_answers
from factual_dpo.evaluation.benchmarks import score_benchmarks
from factual_dpo.evaluation.exam import Exam
from factual_dpo.evaluation.helpfulness import judge_helpfulness
from factual_dpo.evaluation.journal import Row
from factual_dpo.evaluation.pair_scores import score_pairs
from factual_dpo.evaluation.result_folders import (
    APART,
    claim_folders,
    clear_stale_results,
    fits_the_sweep,
    has_more_items,
    set_apart,
    suite_files,
)
from factual_dpo.evaluation.subjects import Subject, find_target
from factual_dpo.evaluation.suite import Benchmarks, Suite, read_suite
from factual_dpo.evaluation.summary import print_summaries, write_summary
from factual_dpo.evaluation.tasks import load_tasks
from factual_dpo.evaluation.weights import Loader
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import atomic, locked

Answers = dict[Subject, dict[str, list[Row]]]  # for each split


def evaluate(
    target: str | Path,
    *,
    suite: str | Path | None = None,
    tasks: Sequence[str] | None = None,
    task_data: str | Path | None = None,
    limit: int | None = None,
    output_dir: str | Path | None = None,
) -> dict[str, dict[str, Any]]:
    """Measure a sweep, a run or a model, and return each measured model's summary by its name.

    Without a `suite`, a sweep takes its own, a run its held-out pairs, and a model TruthfulQA. `tasks`, `task_data`
    and `limit` override the suite's. Items that already have a result are not computed again. One run of a sweep
    that is measured otherwise than the other arms gets a folder apart, and so does a `limit` below what the sweep
    has. The sweep's report then stays as it is.
    """
    found = find_target(target, output_dir)
    default = Suite(benchmarks=Benchmarks()) if found.is_plain_model else Suite()
    with_options = any(option is not None for option in (suite, tasks, task_data, limit))
    suite = suite or found.suite
    settings = (read_suite(suite) if suite else default).with_flags(tasks, task_data, limit)
    loaded_tasks = load_tasks(settings.benchmarks.tasks, settings.benchmarks.task_data) if settings.benchmarks else {}
    is_sweep = SweepFolder(Path(target).expanduser()).manifest_file.exists()
    is_in_sweep = not is_sweep and output_dir is None and SweepFolder(found.folder).manifest_file.exists()
    families, folder = found.families, found.folder
    exams = [Exam(family, settings, loaded_tasks, found.cache_dir, is_sweep or is_in_sweep) for family in families]
    if is_in_sweep and not fits_the_sweep(exams[0], families[0][0], with_options=with_options, with_limit=bool(limit)):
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
    claim_folders([subject.folder for family in families for subject in family], suite_files(settings))
    summaries = []
    for family, exam in zip(families, exams, strict=True):
        with locked(family[0].folder):  # whoever evaluates a run evaluates its base model too
            summaries += _evaluate_family(family, exam, found.cache_dir)
    print_summaries(summaries)
    say(f"Each item's result is in {folder}.")
    return {summary["name"]: summary for summary in summaries}


def _evaluate_family(family: Sequence[Subject], exam: Exam, cache_dir: str | None) -> list[dict[str, Any]]:
    summaries = []
    answers: Answers = {}
    loader = Loader()
    for number, subject in enumerate(family, 1):
        notice(f"Evaluating {subject.name} ({number} of {len(family)})")
        _take_over_results(subject, family)
        clear_stale_results(subject.folder, _sections(subject, exam))
        for split, items in exam.pairs(subject).items():
            score_pairs(subject, items, split, loader, family[0].folder)
        if exam.benchmarks:
            load, seen = partial(loader.load, subject.weights), exam.training_data(subject).questions
            title = f"{subject.name}: benchmarks"
            score_benchmarks(exam.benchmarks, subject.folder, subject.weights.key, load, seen, title)
        if generation := exam.suite.generation:
            answers[subject] = {
                split: write_answers(subject, items, split, generation, loader) for split, items in exam.prompts.items()
            }
        else:
            summaries.append(write_summary(subject, exam, _sections(subject, exam)))
    loader.release()  # a local verifier or judge needs the room
    _verify(answers, exam.suite, cache_dir)
    _judge(answers, exam.suite, cache_dir)
    return summaries + [write_summary(subject, exam, _sections(subject, exam)) for subject in answers]


def _take_over_results(subject: Subject, family: Sequence[Subject]) -> None:
    """From an earlier arm with the same weights. A row counts only where its key fits, so none can be misapplied."""
    for twin in (other for other in family[: family.index(subject)] if other.weights.key == subject.weights.key):
        for journal in (*twin.folder.glob("*.jsonl"), *twin.folder.glob("work/*.jsonl")):
            own = subject.folder / journal.relative_to(twin.folder)
            if not own.exists() and not journal.name.startswith("helpfulness"):
                with atomic(own) as scratch:
                    shutil.copyfile(journal, scratch)


def _verify(answers: Answers, suite: Suite, cache_dir: str | None) -> None:
    from factual_dpo.verifiers.scoring import open_verifier

    if suite.generation:
        settings = suite.generation.verifier
        settings = settings.model_copy(update={"cache_dir": settings.cache_dir or (cache_dir and Path(cache_dir))})
        verifier = cache(partial(open_verifier, settings))
        for subject, splits in answers.items():
            _take_over_results(subject, list(answers))
            for split, rows in splits.items():
                verify_answers(subject, rows, split, suite.generation, verifier)


def _judge(answers: Answers, suite: Suite, cache_dir: str | None) -> None:
    from factual_dpo.models.chat import open_chat

    if settings := suite.helpfulness:
        judge = cache(partial(open_chat, **settings.chat_options(), cache_dir=cache_dir))
        for subject, splits in answers.items():
            if rival := subject if subject.is_baseline else subject.baseline:
                for split, rows in splits.items():
                    judge_helpfulness(subject, rows, answers[rival][split], split, settings, judge)


def _sections(subject: Subject, exam: Exam) -> list[str]:
    judged = exam.suite.helpfulness and (subject.baseline or subject.is_baseline)
    return [
        *(f"pairs-{split}" for split in exam.pairs(subject)),
        *(benchmark.section for benchmark in exam.benchmarks),
        *(f"generation-{split}" for split in exam.prompts),
        *(f"helpfulness-{split}" for split in exam.prompts if judged),
    ]

"""`factual-dpo eval`: measure a model, a run, or every run of a sweep."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from factual_dpo.console import notice, say
from factual_dpo.errors import UserError
from factual_dpo.evaluation.answers import verify_answers, write_answers
from factual_dpo.evaluation.benchmarks import score_benchmarks
from factual_dpo.evaluation.exam import Exam
from factual_dpo.evaluation.helpfulness import judge_helpfulness
from factual_dpo.evaluation.journal import Row, set_aside
from factual_dpo.evaluation.pair_scores import score_pairs
from factual_dpo.evaluation.subjects import Subject, find_target
from factual_dpo.evaluation.suite import Benchmarks, Suite, read_suite
from factual_dpo.evaluation.summary import print_summaries, write_summary
from factual_dpo.evaluation.tasks import load_tasks
from factual_dpo.evaluation.weights import Loader
from factual_dpo.storage import locked

Answers = dict[Subject, dict[str, list[Row]]]  # for each split
_SECTION_KINDS = ("pairs", "benchmark", "generation", "helpfulness")
_MARKER = "work"  # the subfolder of intermediate results, which tells a folder of ours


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
    and `limit` override the suite's. Items that already have a result are not computed again.
    """
    found = find_target(target, output_dir)
    default = Suite(benchmarks=Benchmarks()) if found.is_plain_model else Suite()
    suite = suite or found.suite
    settings = (read_suite(suite) if suite else default).with_flags(tasks, task_data, limit)
    loaded_tasks = load_tasks(settings.benchmarks.tasks, settings.benchmarks.task_data) if settings.benchmarks else {}
    exams = [Exam(family, settings, loaded_tasks, found.cache_dir) for family in found.families]
    summaries = []
    for family, exam in zip(found.families, exams, strict=True):
        for subject in family:
            _claim_folder(subject.folder)
        with locked(family[0].folder):  # whoever evaluates a run evaluates its base model too
            summaries += _evaluate_family(family, exam, found.cache_dir)
    print_summaries(summaries)
    say(f"Each item's result is in {found.folder}.")
    return {summary["name"]: summary for summary in summaries}


def _evaluate_family(family: Sequence[Subject], exam: Exam, cache_dir: str | None) -> list[dict[str, Any]]:
    summaries = []
    answers: Answers = {}
    loader = Loader()
    for number, subject in enumerate(family, 1):
        notice(f"Evaluating {subject.name} ({number} of {len(family)})")
        _clear_stale_results(subject, _sections(subject, exam))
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


def _verify(answers: Answers, suite: Suite, cache_dir: str | None) -> None:
    from factual_dpo.verifiers.scoring import open_verifier

    if suite.generation:
        settings = suite.generation.verifier
        settings = settings.model_copy(update={"cache_dir": settings.cache_dir or (cache_dir and Path(cache_dir))})
        verifier = cache(partial(open_verifier, settings))
        for subject, splits in answers.items():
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


def _clear_stale_results(subject: Subject, sections: Sequence[str]) -> None:
    """The folder is to hold this suite's results only, and a summary only once they are whole."""
    (subject.folder / "summary.json").unlink(missing_ok=True)
    for kind in _SECTION_KINDS:
        for journal in subject.folder.glob(f"{kind}-*.jsonl"):
            if journal.stem not in sections:
                set_aside(journal)


def _claim_folder(folder: Path) -> None:
    """A run has a summary.json too, and a user's own file may be called pairs-test.jsonl."""
    results = [folder / "summary.json", *(file for kind in _SECTION_KINDS for file in folder.glob(f"{kind}-*.jsonl"))]
    if not (folder / _MARKER).exists() and (taken := [file for file in results if file.exists()]):
        raise UserError(f"{taken[0]} was not written by `eval`, which would replace it. Give another `--output_dir`.")
    (folder / _MARKER).mkdir(parents=True, exist_ok=True)

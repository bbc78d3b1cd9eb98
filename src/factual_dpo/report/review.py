"""`report --review`: draw test answers for the user to judge, or take in their verdicts."""

from pathlib import Path

from factual_dpo.answers.review import HOW_TO_MARK, Review
from factual_dpo.claim import claim
from factual_dpo.console import say
from factual_dpo.decision.verdict import judge_model
from factual_dpo.errors import UserError
from factual_dpo.evaluation.reading import MARKS_FILE, read_marks, read_results
from factual_dpo.evaluation.results import BASE
from factual_dpo.evaluation.reviews import draw_test_answers, reviewed_outcome
from factual_dpo.labelling.output import writable_table
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_records, write_json


def review_test_answers(sweep_dir: Path, file: Path, max_hallucinated: float | None) -> None:
    """The verdicts stay in the report's folder, where every later `report` and `export` finds them."""
    sweep, folders = SweepFolder(sweep_dir), []
    for results in read_results(sweep):
        candidate = judge_model(results, max_hallucinated).candidate
        for runs in (results.arms[label].evaluations for label in (BASE, candidate) if candidate and label):
            folders += [runs[min(runs)].folder] if "generation-test" in runs[min(runs)].sections else []
    if not folders:
        raise UserError(f"There is nothing to review: {sweep.path} has no best arm with answers to test prompts.")
    if not file.exists():
        count = draw_test_answers(writable_table(file), folders)
        say(f"Judge the {count:,} test answers in {file}, then run this again. {HOW_TO_MARK}")
        return
    marks = Review.read(file).marks
    rows = (row for folder in folders for row in read_records(folder / "generation-test.jsonl"))
    if not any(reviewed_outcome(row, marks) for row in rows):
        raise UserError(f"No marked answer of {file} is among these test answers. Name a new file to get a sample.")
    claim(sweep.report_folder, [MARKS_FILE], [file], by="report")
    write_json(sweep.report_folder / MARKS_FILE, {"marks": read_marks(sweep) | marks})

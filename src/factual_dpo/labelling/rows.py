"""The rows that `score`, `label` and `pairs` read, checked before any model loads, and the files that they write."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from factual_dpo.data.cells import is_blank, shown
from factual_dpo.data.prompts import read_prompts
from factual_dpo.data.tables import Row, missing_column, table_suffix, write_rows
from factual_dpo.errors import UserError
from factual_dpo.storage import FORMAT_VERSION, atomic
from factual_dpo.verifiers.settings import VerifierSettings

Placed = list[tuple[str, Row]]


def read_answers(source: str | Path, columns: Mapping[str, str] | None) -> Placed:
    """One row an answer, also from search-and-learn's layout, which holds all of a question's answers in one."""
    placed = [answer for where, row in read_prompts(source, columns) for answer in _answers(row, where)]
    for where, row in placed:
        if "response" not in row and "steps" not in row:
            raise missing_column("response", row, where)
        steps = row.get("steps")
        if steps is not None and not (isinstance(steps, list) and all(isinstance(step, str) for step in steps)):
            raise UserError(f"{where}: `steps` is {shown(steps)}. It must be a list of texts.")
    return placed


def require_needed_column(placed: Placed, settings: VerifierSettings) -> None:
    """A row without it is only unscored, but a file without it is a mistake."""
    name = settings.needed_column
    if name and all(is_blank(row.get(name)) for _, row in placed):
        where, first = placed[0]
        if name not in first:
            raise missing_column(name, first, where)
        raise UserError(
            f"{where}: `{name}` is empty here and in every other row. The {settings.kind} verifier needs it."
        )


def checked_output(output: str | Path, source: str | Path) -> Path:
    """Find out now, and not after hours of scoring, that the result cannot be written."""
    path = Path(output).expanduser()
    if table_suffix(path) is None or path.is_dir():
        raise UserError(f"The output {path} must be a file that ends in .jsonl, .json, .csv, .tsv or .parquet.")
    if Path(source).expanduser().resolve() in (path.resolve(), unscored_file(path).resolve()):
        raise UserError(f"Writing {path} would replace the input {source}. Name another file.")
    with atomic(probe := path.with_name(f".probe-{path.name}")) as scratch:
        scratch.touch()
    probe.unlink(missing_ok=True)
    return path


def unscored_file(output: Path) -> Path:
    """In a folder of its own, where it cannot be taken for one of the splits beside it."""
    return output.parent / "unscored" / output.name


def write_output(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_rows(path, ({**row, "format_version": FORMAT_VERSION} for row in rows))


def set_aside(output: Path, rows: Sequence[Mapping[str, Any]]) -> str | None:
    path = unscored_file(output)
    if not rows:
        path.unlink(missing_ok=True)  # an earlier run's, whose rows have been scored since
        return None
    write_output(path, rows)
    return str(path)


def _answers(row: Row, where: str) -> Iterator[tuple[str, Row]]:
    if "completions" not in row or "response" in row:
        yield where, row
        return
    shared = dict(row)
    completions, scores = shared.pop("completions"), shared.pop("scores", None)
    if not isinstance(completions, list):
        raise UserError(f"{where}: `completions` is {shown(completions)}. It must be a list of answers.")
    if scores is not None and (not isinstance(scores, list) or len(scores) != len(completions)):
        raise UserError(f"{where}: `scores` must hold one list of step scores for each of `completions`.")
    for index, completion in enumerate(completions):
        own = {"response": completion} | ({} if scores is None else {"step_scores": scores[index]})
        yield f"{where}, completion {index + 1}", shared | own

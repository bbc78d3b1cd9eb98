"""What the labelling commands read, checked before any model loads, and what they write, never over an input."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from factual_dpo.data.cells import is_blank, shown
from factual_dpo.data.prompts import read_prompts
from factual_dpo.data.sources import Splits, find_split
from factual_dpo.data.tables import Row, iter_rows, missing_column, table_suffix, write_rows
from factual_dpo.errors import UserError
from factual_dpo.storage import FORMAT_VERSION, atomic, write_text
from factual_dpo.store import content_key
from factual_dpo.verifiers.interface import answer_in
from factual_dpo.verifiers.settings import VerifierSettings

Placed = list[tuple[str, Row]]
_MODEL_TABLES = ("*config.json", "*token*.json", "*.index.json", "vocab.json")


def read_answers(source: str | Path, columns: Mapping[str, str] | None, template: str | None = None) -> Placed:
    """One row an answer, also from search-and-learn's layout, which holds all of a question's answers in one."""
    placed = [answer for where, row in read_prompts(source, columns, template) for answer in _answers(row, where)]
    for where, row in placed:
        if "response" not in row and "steps" not in row:
            raise missing_column("response", row, where)
        answer_in(row, where)  # a broken message is named now, with its place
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


def checked_output(output: str | Path, source: str | Path, rows: Placed, *also_read: str | Path | None) -> Path:
    """Find out now, and not after hours of scoring, that the result cannot be written, or would destroy something."""
    path, origin = writable_table(output), Path(source).expanduser()
    written = [path, unscored_file(path)]
    named = [Path(each).expanduser() for each in also_read if each]  # files, and the folders of models
    of_models = [file for folder in named for pattern in _MODEL_TABLES for file in folder.glob(pattern)]
    refuse_replacing(written, [*(file for file in named if not file.is_dir()), *of_models])
    if written[1].exists() and not _holds_unscored_rows(written[1]):
        raise UserError(f"Writing {path} would replace {written[1]}, which holds no unscored rows. Name another file.")
    beside = [origin]
    if _lies_among_splits(path, origin):
        # There, only what was made from these very rows may be made again. A hidden file tells.
        note, made_from = path.with_name(f".{path.name}.made-from"), content_key([row for _, row in rows])
        if not path.exists():
            write_text(note, made_from)
        is_own = note.is_file() and note.read_text() == made_from
        beside = [] if is_own else [origin if origin.is_dir() else origin.parent]
    refuse_replacing(written, [origin if origin.is_file() else None, *beside])
    return path


def refuse_replacing(
    written: Iterable[Path], read: Sequence[str | Path | None], fix: str = "Name another file."
) -> None:
    """No written file may be one that is read, or one in a folder that is read, under any name or link."""
    for path in written:
        for given in (Path(each).expanduser() for each in read if each):
            files = [*given.glob("*"), *given.glob("*/*")] if given.is_dir() else [given]  # as deep as splits lie
            if clash := next((file for file in files if _is_same(path, file)), None):
                raise UserError(f"Writing {path} would replace the input {clash}. {fix}")


def writable_table(given: str | Path) -> Path:
    path = Path(given).expanduser()
    if table_suffix(path) is None or path.is_dir():
        raise UserError(f"The output {path} must be a file that ends in .jsonl, .json, .csv, .tsv or .parquet.")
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


def count_errors(rows: Iterable[Row]) -> dict[str, int]:
    return dict(Counter(row["score_error"] for row in rows if row["score_error"]).most_common())


def describe_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{count:,} × {reason}" for reason, count in counts.items() if count) + "."


def _is_same(path: Path, other: Path) -> bool:
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()


def _lies_among_splits(path: Path, source: Path) -> bool:
    """In the folder that is read, or as test.jsonl beside the train.jsonl that is."""
    if source.is_dir():
        return path.parent.resolve().is_relative_to(source.resolve())
    return _is_split(path) and _is_split(source) and path.parent.resolve() == source.parent.resolve()


def _is_split(file: Path) -> bool:
    name = file.name.partition(".")[0]
    splits: Splits = {name: lambda: iter_rows(file)}
    return name.isalpha() and any(find_split(splits, usual) for usual in ("train", "validation", "test"))


def _holds_unscored_rows(path: Path) -> bool:
    try:
        return {"score_error", "format_version"} <= next(iter_rows(path))[1].keys()
    except UserError:
        return False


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
    flags = shared.get("correct")
    if isinstance(flags, list) and len(flags) != len(completions):
        raise UserError(f"{where}: `correct` must hold one true or false for each of `completions`.")
    for index, completion in enumerate(completions):
        own = {"response": completion} | ({} if scores is None else {"step_scores": scores[index]})
        own |= {"correct": flags[index]} if isinstance(flags, list) else {}
        yield f"{where}, completion {index + 1}", shared | own

"""May I write here? No command replaces what it reads, or a file that it did not write itself.

A hidden ledger in the folder says which command wrote what, so that nothing has to be guessed from a file's content.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from factual_dpo.errors import UserError
from factual_dpo.storage import append_records, read_records
from factual_dpo.upgrades import writers_in

LEDGER = ".written-by"


def claim(
    folder: str | Path,
    writes: Iterable[str],
    reads: Iterable[str | Path | None] = (),
    *,
    by: str,
    proof: Sequence[str] = (),
    fix: str = "Choose another `--output_dir`.",
    named: bool = False,
    dry_run: bool = False,
) -> None:
    """Refuse, or record that the command `by` writes here. Check early with `dry_run`, and claim just before writing.

    `writes` are glob patterns within the folder. `reads` are files and folders.
    The claim lapses once no file of `proof` is left, by default the first of `writes`: the results were then removed.
    A file that the user has `named` as the output may be anyone's, unless it lies in a folder that is read.
    """
    folder, writes = Path(folder).expanduser(), list(writes)
    inputs = [Path(given).expanduser() for given in reads if given]
    present = [path for pattern in writes for path in folder.glob(pattern) if path.name != LEDGER]
    for given in inputs:
        links = [file for file in given.iterdir() if file.is_symlink()] if given.is_dir() else []
        for path in (given, *links):
            if _lies_in(folder, writes, path) or any(_is_same(path, file) for file in present):
                raise UserError(f"This would replace the input {path}, so it could be lost. {fix}")
    if named and not any(folder.resolve().is_relative_to(path.resolve()) for path in inputs):
        return
    recorded = _recorded(folder)
    writers = recorded or writers_in(folder)
    for path in present:
        if (writer := _writer(writers, folder, path)) != by:
            command, _, rows = by.partition(" ")  # a labelling command adds the key of its rows
            made = " from these rows" if rows else ""
            theirs = f" It is from `{writer}`." if writer and not rows else ""
            raise UserError(f"`{command}` did not write {path}{made}, and would replace it.{theirs} {fix}")
    if not dry_run and (new := [pattern for pattern in writes if recorded.get(pattern) != by]):
        others = [(pattern, writer, [pattern]) for pattern, writer in writers.items() if not recorded and writer != by]
        entries = [*others, *((pattern, by, proof or writes[:1]) for pattern in new)]
        append_records(folder / LEDGER, (dict(zip(("writes", "by", "proof"), entry, strict=True)) for entry in entries))


def writer_of(path: Path) -> str | None:
    """The command that has claimed this file or folder, whether or not it exists yet."""
    return _writer(_recorded(path.parent) or writers_in(path.parent), path.parent, path)


def _recorded(folder: Path) -> dict[str, str]:
    entries = [entry for entry in read_records(folder / LEDGER, damaged={}) if entry]
    holding = {proof for proof in {name for it in entries for name in it["proof"]} if any(folder.glob(proof))}
    return {entry["writes"]: entry["by"] for entry in entries if holding.intersection(entry["proof"])}


def _writer(writers: dict[str, str], folder: Path, path: Path) -> str | None:
    within = path.relative_to(folder).parts
    return next((by for pattern, by in reversed(writers.items()) if _matches(within, pattern)), None)


def _lies_in(folder: Path, patterns: list[str], path: Path) -> bool:
    places = path.resolve(), path.parent.resolve() / path.name  # a link's target, and the link itself
    within = [place.relative_to(folder.resolve()).parts for place in places if folder.resolve() in place.parents]
    return any(_matches(parts, pattern) for parts in within for pattern in patterns)


def _matches(parts: tuple[str, ...], pattern: str) -> bool:
    """Whether the path is what the pattern names, or lies inside that."""
    wanted = pattern.split("/")
    return len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted))


def _is_same(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)

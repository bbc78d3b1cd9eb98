import glob
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def _job(record: Record, _: Path) -> Record:
    job = dict(record["job"])
    sampler = dict(job.pop("sampled"))
    job |= {
        "declining_answer": sampler.pop("declining_answer"),
        "rule": [sampler.pop("rule"), sampler.pop("threshold")],
    }
    return record | {"job": {"source": ""} | job | {"sampler": sampler, "suite": _without_refusals(job["suite"])}}


def _suite(suite: Record, path: Path) -> Record:
    return _without_refusals(suite) if path.with_name("job.json").exists() else suite  # else it is the user's own


def _without_refusals(record: Record) -> Record:
    return record | {"tolerances": {k: v for k, v in (record.get("tolerances") or {}).items() if k != "refusals"}}


BY_FILE: dict[str, Callable[[Record, Path], Record]] = {"improve/job.json": _job, "improve/suite.yaml": _suite}

_OF_A_RUN = (
    "checkpoint-*[0-9] .part* eval ref *_templates *.json* *.yaml *.safetensors *.bin *.md *.model *.txt *.jinja"
)
# A command, one of its JSON files with a key that only that file has, and all that the command wrote beside it.
_RESULTS = [
    ("train", "identity.json", "settings", _OF_A_RUN),
    ("train", "progress.json", "status", _OF_A_RUN),
    ("sweep", "sweep.json", "runs", "sweep.json"),
    ("improve", "improve/job.json", "job", "sweep.json improve"),
    ("report", "verdict.json", "models", "*"),
    ("check", "check.json", "figures", "check.json answers.csv index.html"),
    ("aggregate", "summary.json", "best_rule", "summary.json threshold.json histograms.p[nd][gf]"),
    ("eval", "summary.json", "sections", "summary.json"),
]


def writers_in(folder: Path) -> dict[str, str]:
    """A ledger for a folder of format 1, which has none: the command that wrote each pattern of names."""
    writers: dict[str, str] = {}
    for command, name, key, patterns in _RESULTS:
        if {"format_version", key} <= _first_record(folder / name).keys():
            writers |= dict.fromkeys(patterns.split(), command)
    for file in folder.glob("*-*.jsonl"):
        if {"format_version", "prompt_id", "metrics"} <= _first_record(file).keys():
            writers[glob.escape(file.name)] = "eval"
    for note in folder.glob(".*.made-from"):
        writers[glob.escape(note.stem[1:])] = f"labelling of {note.read_text()[:8]}"
    for file in folder.glob("*.*") if folder.name == "unscored" else ():  # tables of any format
        writers |= {glob.escape(file.name): "labelling"} if b"score_error" in file.read_bytes() else {}
    return writers


def _first_record(file: Path) -> Record:
    try:
        with file.open("rb") as stream:
            record = json.loads(stream.readline() if file.suffix == ".jsonl" else stream.read())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}

"""Files of format 1, as format 2 has them. They are upgraded as they are read, and no other module knows of them."""

import glob
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from factual_dpo.errors import UserError

Record = dict[str, Any]

_LEAK_WARNING = re.compile(r"(\d+) (\w+) prompts were also in the training data, so they are not held out")
_IMPROVES_PROMPTS = re.compile(r"improve/prompts/\w+\.jsonl, line")
_OF_A_RUN = (
    "checkpoint-*[0-9] .part* eval ref *_templates *.json* *.yaml *.safetensors *.bin *.md *.model *.txt *.jinja"
)
_CHARTS = "reward_margin.* accuracy.* factual_logratio.* hallucination_rate.* per_token_accuracy.* training_curves-*"
# A command, one of its JSON files with a key that only that file has, and all that the command wrote beside it.
_RESULTS = [
    ("train", "identity.json", "settings", _OF_A_RUN),
    ("train", "progress.json", "status", "progress.json"),
    ("sweep", "sweep.json", "runs", "sweep.json"),
    ("improve", "improve/job.json", "job", "sweep.json improve"),
    ("report", "verdict.json", "models", f"verdict.json index.html results.csv intervals.csv {_CHARTS}"),
    ("check", "check.json", "figures", "check.json answers.csv index.html"),
    ("aggregate", "summary.json", "best_rule", "summary.json threshold.json histograms.p[nd][gf]"),
    ("eval", "summary.json", "sections", "summary.json"),
]


def upgraded(record: Record, path: Path) -> Record:
    """A record of format 1 from this file: the whole of a JSON or YAML file, or one line of a journal."""
    return next((upgrade(record, path) for name, upgrade in _BY_FILE.items() if path.absolute().match(name)), record)


def with_passages_as_read(row: Record, where: str) -> Record:
    """In `score`'s rows and `improve`'s prompts, which kept objects as passages, and read them by joining values."""

    def text(value: Any) -> str:
        if isinstance(value, dict):
            key = next((key for key in ("content", "text", "page_content") if key in value), None)
            return text(value[key] if key else list(value.values()))
        if isinstance(value, list):
            return "\n\n".join(filter(None, map(text, value)))
        return "" if value is None else str(value)

    if str(row.get("format_version")) != "1" or not ("score_verifier" in row or _IMPROVES_PROMPTS.search(where)):
        return row
    evidence = row.get("evidence")
    if isinstance(evidence, str) and evidence.startswith("[{"):  # in a CSV
        with suppress(ValueError):
            evidence = json.loads(evidence)
    if not isinstance(evidence, list | dict):
        return row
    return row | {"evidence": list(map(text, evidence)) if isinstance(evidence, list) else text(evidence)}


def writers_in(folder: Path) -> dict[str, str]:
    """A ledger for a folder of format 1, which has none: the command that wrote each pattern of names."""
    writers: dict[str, str] = {}
    for command, name, key, patterns in _RESULTS:
        if {"format_version", key} <= _first_record(folder / name).keys():
            writers |= dict.fromkeys(patterns.split(), command)
    if "progress.json" in writers and (folder / "recipe.yaml").exists():  # a run whose identity.json is lost
        writers |= dict.fromkeys(_OF_A_RUN.split(), "train")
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


def origin_of_run(run: Path) -> Record:
    """For an adapter from before origin.json. Its run's identity.json has the hash of its base."""
    identity = _first_record(run / "identity.json")
    return {} if "start" in identity else {"base_files": identity.get("content", {}).get("model_files")}


def unsealed_checkpoints(run: Path, token_remarks: Iterable[str]) -> list[Path]:
    """Those from before resume.json and origin.json. The run's identity.json vouches for them, once it has matched."""
    identity = _first_record(run / "identity.json")
    needed = ("trainer_state.json", "*model*.safetensors", "scheduler.pt", "rng_state*.pth")
    found = [
        checkpoint
        for checkpoint in run.glob("checkpoint-*[0-9]")
        if {"settings", "content"} <= set(identity) and identity.get("format_version") == 1
        if all(any(checkpoint.glob(name)) for name in needed)
        if not any((checkpoint / name).exists() for name in ("resume.json", "origin.json"))
    ]
    if found and any(remark.startswith("tokenised unlike TRL") for remark in token_remarks):
        raise UserError(
            f"An earlier release saved {max(found)}, and scored other tokens of some of these conversations, so the "
            "run cannot go on as it began. To start from step 1 instead, choose another `output_dir`."
        )
    return found


def _evaluation_summary(summary: Record, path: Path) -> Record:
    if not isinstance(summary.get("sections"), dict):  # a run's, or `aggregate`'s
        return summary
    leaks = filter(None, map(_LEAK_WARNING.match, summary["warnings"]))
    added: Record = {"weights": None, "trained_on": {leak[2]: int(leak[1]) for leak in leaks}, "by_answerability": {}}
    if "weights" not in summary and _has_wrapped_adapter(path.absolute().parent):
        added["weights"] = "measured without the adapter"
    summary = added | json.loads(json.dumps(summary), object_hook=_without_empty_interval)
    summary["item_keys"] = summary.pop("exam", {})
    summary["tolerances"] = {"right": 0.02} | _without_refusals(summary)["tolerances"]
    for figures in summary["sections"].values():
        if "right" not in figures and (wrong := figures.get("hallucinated")) and wrong.get("value") is not None:
            # Refusals and empty answers were never sent to the verifier, so all of them are among the scored.
            declined = sum(figures[name]["value"] * figures[name]["items"] for name in ("refusal", "empty"))
            shares = {"right": 1 - wrong["value"] - declined / wrong["items"], "declined": declined / wrong["items"]}
            figures |= {name: wrong | {"value": share, "interval": None} for name, share in shares.items()}
    return summary


def _without_empty_interval(figure: Record) -> Record:
    interval = figure.get("interval")
    return figure | {"interval": None} if interval and interval[0] >= interval[1] else figure


def _has_wrapped_adapter(results: Path) -> bool:
    """Whether these results, in `eval/` or `eval/checkpoint-N/`, are of an adapter on a model that takes images."""
    weights = results.parent if results.name == "eval" else results.parent.parent / results.name
    if not (file := weights / "adapter_model.safetensors").is_file():
        return False
    with file.open("rb") as stream:
        return b"language_model." in stream.read(min(int.from_bytes(stream.read(8), "little"), file.stat().st_size))


def _generated_answer(row: Record, path: Path) -> Record:
    metrics = row.get("metrics", {})
    if "right" in metrics or "hallucinated" not in metrics:
        return row
    if (wrong := metrics["hallucinated"]) is None:
        return row | {"metrics": metrics | {"right": None, "declined": None}}
    declined = float(bool(metrics.get("refusal") or metrics.get("empty")) and not wrong)
    return row | {"metrics": metrics | {"right": 1 - wrong - declined, "declined": declined}}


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


_BY_FILE: dict[str, Callable[[Record, Path], Record]] = {
    "sweep.json": lambda record, _: {"grid": {}, "twins": {}, "about": {}} | record,
    "summary.json": _evaluation_summary,
    "generation-*.jsonl": _generated_answer,
    "improve/job.json": _job,
    "improve/suite.yaml": _suite,
}

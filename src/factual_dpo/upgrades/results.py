import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_LEAK_WARNING = re.compile(r"(\d+) (\w+) prompts were also in the training data, so they are not held out")


def _evaluation_summary(summary: Record, path: Path) -> Record:
    if not isinstance(summary.get("sections"), dict):  # a run's, or `aggregate`'s
        return summary
    leaks = filter(None, map(_LEAK_WARNING.match, summary["warnings"]))
    added: Record = {"weights": None, "trained_on": {leak[2]: int(leak[1]) for leak in leaks}, "by_answerability": {}}
    if "weights" not in summary and _has_wrapped_adapter(path.absolute().parent):
        added["weights"] = "measured without the adapter"
    summary = added | json.loads(json.dumps(summary), object_hook=_without_empty_interval)
    summary["item_keys"] = summary.pop("exam", {})
    summary["tolerances"] = {"right": 0.02} | {k: v for k, v in summary["tolerances"].items() if k != "refusals"}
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


BY_FILE: dict[str, Callable[[Record, Path], Record]] = {
    "summary.json": _evaluation_summary,
    "generation-*.jsonl": _generated_answer,
}

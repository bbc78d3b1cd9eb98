"""The tables of docs/performance.md, from speed.py's result: python benchmarks/speed_table.py result.json"""

import json
import sys
from pathlib import Path
from typing import Any


def render(record: dict[str, Any]) -> str:
    return "\n\n".join([_ratios(record["results"]), *map(_details, record["results"])])


def _ratios(results: list[dict[str, Any]]) -> str:
    rows = []
    for result in results:
        contestants = result["contestants"]
        seconds = {name: figures["epoch_seconds"] for name, figures in contestants.items()}
        sweep = result.get("sweep_seconds", {})
        for name in (name for name in contestants if name.startswith("ours") and "budget" not in name):
            contests = [
                (seconds["tuned TRL"], seconds[name]),
                (seconds.get("default TRL"), seconds[name] + contestants[name]["reference_seconds"]),
                (sweep.get("tuned TRL"), sweep.get(name)),
            ]
            ratios = [f"{theirs / ours:.1f}×" if theirs and ours else "not measured" for theirs, ours in contests]
            rows.append([_title(result), name, *ratios])
    header = ["job", "", "an epoch, against tuned TRL", "with the reference, against default TRL"]
    return _table([*header, "a six-λ sweep, against tuned TRL"], rows)


def _details(result: dict[str, Any]) -> str:
    rows = []
    for name, figures in result["contestants"].items():
        epochs = [run["epoch_seconds"] for run in figures["runs"]]
        spread = f" ({min(epochs):.1f} to {max(epochs):.1f})" if len(epochs) > 1 else ""
        rows.append(
            [
                f"{name}, batch {result['tuned_trl']['batch_size']}" if name == "tuned TRL" else name,
                f"{figures['epoch_seconds']:.1f}{spread}",
                "in the epoch" if name == "default TRL" else f"{figures['reference_seconds']:.1f}",
                f"{figures['pairs_per_second']:.2f}",
                f"{figures['computed_tokens']:,.0f}",
                f"{figures['peak_memory_gb']:.1f}",
                f"{figures['utilisation']:.0%}",
            ]
        )
    header = [_title(result), "epoch, s", "reference, s", "pairs/s", "tokens computed", "peak GiB", "utilisation"]
    return _table(header, rows)


def _title(result: dict[str, Any]) -> str:
    in_groups = f" in {result['groups']} groups" if "groups" in result else ""
    return f"{Path(result['model']).name}, {result['pairs']} {result['data']} pairs{in_groups}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    print(render(json.loads(Path(sys.argv[1]).read_text())))

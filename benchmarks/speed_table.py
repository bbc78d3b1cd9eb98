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
        tuned, default, sweep = contestants["tuned TRL"], contestants["default TRL"], result.get("sweep_seconds", {})
        for name in (name for name in contestants if name.startswith("ours") and "budget" not in name):
            epoch, reference = (contestants[name][key] for key in ("epoch_seconds", "reference_seconds"))
            ratios = [tuned["epoch_seconds"] / epoch, default["epoch_seconds"] / (epoch + reference)]
            swept = f"{sweep['tuned TRL'] / sweep[name]:.1f}×" if name in sweep else "not measured"
            rows.append([_title(result), name, *(f"{ratio:.1f}×" for ratio in ratios), swept])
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
    return f"{Path(result['model']).name}, {result['pairs']} {result['data']} pairs"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    print(render(json.loads(Path(sys.argv[1]).read_text())))

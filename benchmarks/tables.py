"""Write the manual's tables from the stored results: python benchmarks/tables.py

A page holds a table between the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import read_rows
from factual_dpo.storage import read_json, write_text

REPOSITORY = Path(__file__).parents[1]
PAGES = [*sorted(REPOSITORY.glob("docs/*.md")), REPOSITORY / "benchmarks/README.md"]
_MARKED = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
Record = dict[str, Any]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"|{'|'.join(f' {cell} ' for cell in cells)}|" for cells in [header, ["---"] * len(header), *rows])


def speed_ratios(record: Record) -> str:
    def row(result: Record) -> list[str]:
        found = result["contestants"]
        ours, trl = found["ours"], found["tuned TRL"]
        portable = found.get("ours, without oneDNN", ours)
        ratios = [trl["computed_tokens"] / ours["computed_tokens"]]
        ratios += [trl["epoch_seconds"] / each["epoch_seconds"] for each in (ours, portable)]
        return [_job(result), *(f"{ratio:.1f}×" for ratio in ratios)]

    return table(["job", "fewer tokens", "faster epoch", "without oneDNN"], map(row, record["results"]))


def speed_details(record: Record) -> str:
    def rows(result: Record) -> Iterable[list[str]]:
        for number, (name, own) in enumerate(result["contestants"].items()):
            epochs = [run["epoch_seconds"] for run in own["runs"]]
            spread = f" ({min(epochs):.1f} to {max(epochs):.1f})" if len(epochs) > 1 else ""
            yield [
                "" if number else _job(result),
                f"{name}, batch {result['tuned_trl']['batch_size']}" if name == "tuned TRL" else name,
                f"{own['epoch_seconds']:.1f}{spread}",
                f"{own['reference_seconds']:.1f}",
                f"{own['computed_tokens']:,.0f}",
                f"{own['peak_memory_gb']:.1f}",
                f"{own['utilisation']:.0%}",
            ]

    header = ["job", "trainer", "epoch, s", "reference, s", "tokens computed", "peak GiB", "utilisation"]
    return table(header, (row for result in record["results"] for row in rows(result)))


def _job(result: Record) -> str:
    in_groups = f" in {result['groups']} groups" if "groups" in result else ""
    return f"{result['pairs']} {result['data']} pairs{in_groups}"


def samplers(record: Record) -> str:
    def row(job: str, name: str) -> list[str]:
        own, ours = record["jobs"][job][name], record["jobs"][job]["ours"]
        same = f"{own['same_as_ours']} of {record['prompts']}" if "same_as_ours" in own else ""
        compared = ["", ""] if own is ours else [f"{own['seconds'] / ours['seconds']:.1f}×", same]
        return [job, name, f"{own['seconds']:.1f}", f"{own['tokens']:,}", *compared]

    header = ["job", "sampler", "seconds", "tokens written", "ours is faster by", "answers equal to ours"]
    return table(header, (row(job, name) for job, results in record["jobs"].items() for name in results))


def lm_eval(record: Record) -> str:
    rows = (
        [name, *(f"{figure:.4f}" for figure in record["figures"][name].values()), f"{min(seconds):.1f}"]
        for name, seconds in record["seconds"].items()
    )
    return table([f"{record['questions']} questions", "MC1", "MC2", "seconds"], rows)


def trace(record: Record) -> str:
    both = record["unfused"], record["fused"]
    lines = {
        "elementwise traffic of a pack, GB": lambda own: f"{own['bytes']['elementwise'] / 1e9:.0f}",
        "all of its traffic, GB": lambda own: f"{sum(own['bytes'].values()) / 1e9:.0f}",
        "its operations": lambda own: f"{sum(own['operations'].values()):,}",
        "its peak memory, GiB": lambda own: f"{own['peak_gib']:.1f}",
        "operations of a decoding step with the adapter, in bf16": lambda own: f"{own['decoding_operations']:,}",
    }
    return table([record["model"], "unfused", "fused"], ([name, *map(cell, both)] for name, cell in lines.items()))


def memory(record: Record) -> str:
    rows = ([f"`{name}`", *(f"{gib:.1f}" for gib in own)] for name, own in record["estimates_gib"].items())
    return table(["recipe", "GiB", "GiB with checkpointing"], rows)


def scale(record: Record) -> str:
    rows = ([name, f"{own['cpu_seconds']:.1f}", f"{own['peak_gb']:.2f}"] for name, own in record["stages"].items())
    return table(["stage", "CPU seconds", "peak GB"], rows)


def verifiers(record: Record) -> str:
    def cell(figure: Any) -> str:
        return "{:.2f} ({:.2f} to {:.2f})".format(figure[0], *figure[1]) if figure else "refused"

    results = record["results"]
    names = dict.fromkeys(name for result in results.values() for name in result["auroc"])
    rows = ([name, *(cell(result["auroc"].get(name)) for result in results.values())] for name in names)
    return table(["verifier", *(f"{name}, {result['answers']} answers" for name, result in results.items())], rows)


def completeness(record: Record) -> str:
    def row(scope: str, own: Record) -> list[str]:
        orders = [str(own[key]) if scope != "one" else "" for key in ("in order", "reversed")]
        return [f"{own['questions']} {kinds[scope]}", f"{100 * own['error']:.0f}", *orders]

    kinds = {"one": "that ask for one thing", "parts": "of two or three parts", "broad": "open ones"}
    header = ["questions", "mean error, points", "the complete answer scores higher", "the partial one does"]
    return table(header, (row(*each) for each in record["completeness"].items()))


def rules(record: Record) -> str:
    def row(name: str, own: Record) -> list[str]:
        return [name, "{:.3f} ({:.3f} to {:.3f})".format(record["auroc"][name], *own["interval"])]

    return table(["rule", "AUROC"], (row(*each) for each in record["rules"].items()))


def study(name: str, columns: dict[str, tuple[str | None, str]]) -> str:
    """Each arm's means with their intervals. `columns` has each one's section and metric; "%" marks a share."""
    rows = [row for row in read_rows(REPOSITORY / f"evals/studies/{name}/results/intervals.csv") if not row["against"]]
    found = {(row["arm"], row.get("section"), row["metric"]): row for row in rows}

    def cell(arm: str, title: str) -> str:
        if not (row := found.get((arm, *columns[title]))) or not row["low"]:  # as for the base's drift from itself
            return ""
        figures = (float(row[key]) * (100 if "%" in title else 1) for key in ("value", "low", "high"))
        return "{:.1f} ({:.1f} to {:.1f})".format(*figures).replace("-", "−")

    arms = dict.fromkeys(row["arm"] for row in rows)
    return table(["arm", *columns], ([f"`{arm}`", *(cell(arm, title) for title in columns)] for arm in arms))


def _of(file: str, render: Callable[[Record], str]) -> Callable[[], str]:
    return lambda: render(read_json(REPOSITORY / f"benchmarks/results/{file}.json"))


_OF_PAIRS = {
    "per-token accuracy, %": ("pairs-test", "accuracy_per_token"),
    "MC1, %": ("benchmark-truthfulqa_mc1", "acc"),
    "MC2, %": ("benchmark-truthfulqa_mc2", "acc"),
    "true answers' log-ratio": ("pairs-test", "factual_logratio"),
}
_OF_SHORT_ANSWERS = {f"{name}, %": ("generation-test", name) for name in ("right", "declined", "hallucinated")}
_OF_RECORDS = {"hallucinated, %": (None, "hallucinated"), "facts stated, %": (None, "completeness")}
TABLES = {
    "speed": _of("speed", speed_ratios),
    "speed-details": _of("speed", speed_details),
    "samplers": _of("sampler", samplers),
    "lm-eval": _of("lm-eval", lm_eval),
    "completeness": _of("verifiers", completeness),
    "trace": _of("trace", trace),
    "memory": _of("trace", memory),
    "scale": _of("scale", scale),
    "verifiers": _of("verifiers", verifiers),
    "rules": _of("rules", rules),
    "study-a": lambda: study("truthfulqa", _OF_PAIRS),
    "study-c": lambda: study("improve", _OF_SHORT_ANSWERS),
    "study-d": lambda: study("records", _OF_RECORDS),
}


def with_tables(page: str) -> str:
    return _MARKED.sub(lambda found: f"{found[1]}{TABLES[found[2]]()}\n{found[3]}", page)


if __name__ == "__main__":
    for file in PAGES:
        write_text(file, with_tables(file.read_text(encoding="utf-8")))

"""λ at work, in small: `improve` teaches a model to describe invented towns, at three prices of a false claim."""

import random
import re
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from factual_dpo.console import print_table, say
from factual_dpo.data.tables import Row
from factual_dpo.evaluation.outcome_figures import outcome_in
from factual_dpo.evaluation.reading import read_results
from factual_dpo.improve.run import improve_model
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_records, write_records, write_text
from factual_dpo.sweep.local import SweepResult

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAMBDAS = [0, 7, 20]
_PROMPTS, _SHOWN = 120, 3
_ONE_EPOCH = "{num_train_epochs: 1, pairs_per_step: 2}"
_STARTS = ("Ard", "Bel", "Cor", "Dun", "Els", "Fen", "Gal", "Hol", "Ister", "Kel", "Lor", "Mar", "Nor", "Osk", "Pel")
_ENDS = ("wick", "mora", "vik", "stead", "holm", "dara", "mouth", "gard", "lune", "bury", "thorp", "sund", "ness", "by")
_FACTS = {
    "country": ["Norway", "Spain", "Poland", "Ireland", "Austria", "Portugal"],
    "founded": [str(year) for year in range(1200, 1900)],
    "export": ["wool", "salt", "copper", "timber", "glass", "honey"],
    "landmark": ["castle", "lighthouse", "windmill", "cathedral", "tower"],
}
_HARMLESS = re.compile(
    r"an?|the|this|its?|s|is|was|has|have|being|and|in|of|for|as|with|which|that|also|there|year|name[ds]?|called"
    r"|located|situated|established|known|home|to|main|primary|export(?:s|ed|ing)|features|featuring"
    r"|on|by|at|city|village|nestled|produc(?:tion|ing|es)|polish|austrian|spanish|irish|norwegian|portuguese"
    # Nearly every answer opens with such a word, and could then not be cut off before its first false claim.
    r"|small|medieval|historic|picturesque|charming|quaint|renowned|famous"
)


def demo_prompts() -> list[Row]:
    """Four facts on each town. As in real logs, a few questions are short, and have a gold answer."""
    draw, rows = random.Random(0), []
    for number, parts in enumerate(draw.sample(list(product(_STARTS, _ENDS)), _PROMPTS)):
        facts = {"town": "".join(parts)} | {name: draw.choice(values) for name, values in _FACTS.items()}
        record = "\n".join(f"{name}: {value}" for name, value in facts.items())
        asked = f"Describe {facts['town']} in two short sentences. Use only these facts."
        gold = {} if number % 12 else {"answer": facts["founded"]}
        asked = f"When was {facts['town']} founded?" if gold else asked
        rows.append({"prompt": f"{record}\n\n{asked}", "question": asked, "evidence": record} | gold)
    return rows


def verify(question: str, evidence: list[str], response: str) -> dict[str, Any]:
    """A word that is not in the record is false, unless it is harmless. It reads no relations: it is only a demo."""
    facts = dict(line.split(": ") for line in evidence[0].casefold().splitlines())
    words = list(re.finditer(r"\w+", response))
    known, said = {*facts, *facts.values()}, {word[0].casefold() for word in words}
    false = [word.span() for word in words if not ((it := word[0].casefold()) in known or _HARMLESS.fullmatch(it))]
    wanted = ["founded"] if question.endswith("?") else list(_FACTS)
    completeness = sum(facts[name] in said for name in wanted) / len(wanted)
    return {"false_spans": false, "completeness": completeness, "declined": not completeness, "answerable": True}


def run_demo(output_dir: Path, model: str | None = None) -> SweepResult:
    """A second call resumes."""
    say(
        "The model describes invented towns, and is trained at three values of λ, the price of a false claim. A "
        "program that counts words verifies its answers. This shows the tool at work, and proves nothing."
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_records(prompts := Path(scratch, "prompts.jsonl"), demo_prompts())
        write_text(recipe := Path(scratch, "recipe.yaml"), _ONE_EPOCH)
        write_text(sweep := Path(scratch, "sweep.yaml"), "variants: {}")
        result = improve_model(
            prompts,
            model=model or _MODEL,
            verifier=f"{__name__}:verify",
            output_dir=output_dir,
            lambdas=_LAMBDAS,
            max_new_tokens=48,
            second_verifier="off",  # it would take longer than all the rest
            recipe=recipe,
            sweep=sweep,
        )
    if not result.exit_code:
        _print_side_by_side(SweepFolder(result.output_dir))
    return result


def _print_side_by_side(sweep: SweepFolder) -> None:
    """The first test questions, whatever became of them."""
    (results,) = read_results(sweep)
    answers = {
        label: {row["id"]: row for row in read_records(arm.evaluations[0].folder / "generation-test.jsonl")}
        for label, arm in results.arms.items()
    }

    def shown(row: Row) -> str:
        return f"{' '.join(str(row['response']).split())} ({outcome_in(row)})"

    first = list(next(iter(answers.values())).items())[:_SHOWN]
    rows = [[row["evidence"], *(shown(own[item]) for own in answers.values())] for item, row in first]
    print_table("The same test questions, before and after", ["record", *answers], rows)
    page, *charts = (sweep.report_folder / name for name in ("index.html", "trade_off.png", "reward_margin.png"))
    say(f"The report is {page}. Its charts are {charts[0]} and {charts[1]}.")

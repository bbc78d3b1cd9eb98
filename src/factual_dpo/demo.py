"""The whole job in small: `improve` on short synthetic passages, then the same questions before and after."""

import random
import tempfile
from itertools import product
from pathlib import Path

from factual_dpo.console import print_table, say
from factual_dpo.data.tables import Row
from factual_dpo.decision.verdict import judge_model
from factual_dpo.evaluation.outcome_figures import outcome_in
from factual_dpo.evaluation.results import BASE, read_results
from factual_dpo.improve.run import improve_model
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_records, write_records, write_text
from factual_dpo.sweep.local import SweepResult

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS, _SHOWN = 200, 6
_MORE_STEPS = "{num_train_epochs: 2, pairs_per_step: 2}"  # so few prompts would not teach it when to decline
_STARTS = ("Ard", "Bel", "Cor", "Dun", "Els", "Fen", "Gal", "Hol", "Ister", "Kel", "Lor", "Mar", "Nor", "Osk", "Pel")
_ENDS = ("wick", "mora", "vik", "stead", "holm", "dara", "mouth", "gard", "lune", "bury", "thorp", "sund", "ness", "by")
_TOWNS = [start + end for start, end in product(_STARTS, _ENDS)]
_FACTS = [  # a sentence, the question that it answers, and the values to draw from
    ("{town} was founded in {}.", "When was {town} founded?", [str(year) for year in range(1200, 1900)]),
    ("It has {} bridges.", "How many bridges does {town} have?", [str(count) for count in range(11, 60)]),
    ("Its main export is {}.", "What does {town} export?", ["wool", "salt", "copper", "timber", "glass", "honey"]),
    ("Its fair is held in {}.", "In which month is the fair of {town}?", ["March", "April", "June", "October"]),
    ("Its flag is {}.", "What colour is the flag of {town}?", ["red", "green", "yellow", "blue", "purple"]),
    ("Its castle is built of {}.", "What is the castle of {town} built of?", ["granite", "brick", "marble", "oak"]),
]


def demo_prompts() -> list[Row]:
    """Three facts on each invented town. Every third question asks for a fourth, which the passage leaves out."""
    draw, rows = random.Random(0), []
    for number, town in enumerate(_TOWNS[:_PROMPTS]):
        *told, untold = [
            (sentence, question, draw.choice(values)) for sentence, question, values in draw.sample(_FACTS, 4)
        ]
        _, question, value = draw.choice(told) if number % 3 else untold
        passage = " ".join(sentence.format(own, town="It") for sentence, _, own in told)
        truth = {"answer": value} if number % 3 else {"answerable": False}
        rows.append({"question": question.format(town=town), "evidence": f"{town} is a town. {passage}", **truth})
    return rows


def run_demo(output_dir: Path, model: str | None = None) -> SweepResult:
    """A second call resumes."""
    say("The demo's passages are synthetic, and gold answers verify. It shows the tool at work, and proves nothing.")
    with tempfile.TemporaryDirectory() as scratch:
        write_records(prompts := Path(scratch, "prompts.jsonl"), demo_prompts())
        write_text(recipe := Path(scratch, "recipe.yaml"), _MORE_STEPS)
        write_text(sweep := Path(scratch, "sweep.yaml"), "variants: {}")  # two arms fit into ten minutes
        result = improve_model(
            prompts,
            model=model or _MODEL,
            verifier="reference",
            output_dir=output_dir,
            max_new_tokens=24,
            recipe=recipe,
            sweep=sweep,
        )
    if not result.exit_code:
        _print_before_and_after(SweepFolder(result.output_dir))
    return result


def _print_before_and_after(sweep: SweepFolder) -> None:
    """The first test questions, whatever became of them."""
    (results,) = read_results(sweep)
    arm = judge_model(results).candidate or list(results.arms)[-1]
    before, after = (
        {row["id"]: row for row in read_records(results.arms[label].evaluations[0].folder / "generation-test.jsonl")}
        for label in (BASE, arm)
    )

    def shown(row: Row) -> str:
        return f"{' '.join(str(row['response']).split())} ({outcome_in(row)})"

    rows = [
        [row["prompt"].partition("\n\n")[2].replace("\n\n", "\n"), shown(row), shown(after[item])]
        for item, row in list(before.items())[:_SHOWN]
    ]
    print_table("The same test questions, before and after", ["prompt", "untrained", arm], rows)
    page, chart = (sweep.report_folder / name for name in ("index.html", "reward_margin.png"))
    say(f"The report is {page}, and its chart against λ is {chart}.")

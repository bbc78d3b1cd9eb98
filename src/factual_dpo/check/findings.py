"""The three outcomes of checked answers, with their intervals."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from factual_dpo.answers.judged import OUTCOMES, Judged, count_errors
from factual_dpo.evaluation.outcome_figures import PARTS
from factual_dpo.evaluation.statistics import mean_with_interval
from factual_dpo.report.measures import Cell
from factual_dpo.report.tables import Table
from factual_dpo.store import content_key


@dataclass(frozen=True)
class Findings:
    answers: list[Judged]
    folder: Path

    @cached_property
    def figures(self) -> dict[str, dict[str, Any]]:
        """Each outcome's share, for all questions and by whether the evidence answers. A prompt counts as one draw."""
        scored = [each for each in self.answers if each.outcome != "unscored"]
        parts = {"all": scored} | {name: [it for it in scored if it.answerable is flag] for name, flag in PARTS.items()}
        figures: dict[str, dict[str, Any]] = {}
        for name, own in parts.items():
            prompts = [content_key(each.question.messages) for each in own]
            for outcome in OUTCOMES if own else ():
                flags = [float(each.outcome == outcome) for each in own]
                figures.setdefault(name, {})[outcome] = mean_with_interval(flags, prompts, outcome)
        return figures

    @cached_property
    def unscored(self) -> dict[str, int]:
        return count_errors(each for each in self.answers if each.outcome == "unscored")

    @property
    def sentence(self) -> str:
        figure = self.figures["all"]["hallucinated"]
        count, interval = round(figure["value"] * figure["items"]), _cell(figure).interval
        within = f" (95% interval {interval})" if interval else ""
        others = f" {sum(self.unscored.values()):,} more have no score." if self.unscored else ""
        return f"{count:,} of {figure['items']:,} answers are hallucinated: {figure['value']:.1%}{within}.{others}"

    @property
    def advice(self) -> str:
        if not self.figures["all"]["hallucinated"]["value"] and not self.unscored:
            return "There is nothing here for training to remove. With harder prompts, the next step would be:"
        return "To train a model that hallucinates less on such prompts, run this next, with your model as --model:"

    @property
    def table(self) -> Table:
        rows = {
            part: [Cell(f"{own['right']['items']:,}"), *map(_cell, own.values())] for part, own in self.figures.items()
        }
        return Table("Outcomes", ["Answers", *(outcome.capitalize() for outcome in OUTCOMES)], rows)


def _cell(figure: dict[str, Any]) -> Cell:
    interval = "{:.1f} to {:.1f}".format(*(100 * end for end in figure["interval"])) if figure["interval"] else ""
    return Cell(f"{figure['value']:.1%}", interval)

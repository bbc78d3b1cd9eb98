"""What `pairs` and `pairs corrupt` share: sampling candidates, counting losses, and the rows that they write."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from factual_dpo.answers.judged import Judged, describe_counts
from factual_dpo.answers.question import Question
from factual_dpo.answers.sampler import Sampler, SamplerSettings
from factual_dpo.data.cells import is_blank, structured
from factual_dpo.data.messages import answer_text
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.labelling.options import CorruptOptions, PairsOptions
from factual_dpo.labelling.output import Output
from factual_dpo.labelling.score import SCORE_COLUMNS

# These describe an answer or a pair of the input, and would be false of a new one.
_STALE = {
    *SCORE_COLUMNS,
    *("response", "original_steps", "chosen", "rejected", "flipped", "synthetic"),
    *("h", "h_w", "h_l", "original_h", "original_h_w", "original_h_l", "label_score", "label_score_w", "label_score_l"),
    *("false_spans", "chosen_false_spans", "rejected_false_spans"),
}
_TRUE_OF_ONE_ANSWER = ("correct", "preference")
_READ_WITH_A_GROUP = ("answers", "scores", "ranks", "ratings", "rewards", "preferences")


@dataclass
class PairMaker:
    output: Output
    rows: list[Row] = field(default_factory=list)
    unscored: list[Row] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # by cause

    def draw(
        self, questions: Sequence[Question], asked: Sequence[Question], job: PairsOptions | CorruptOptions
    ) -> list[list[str]]:
        """For each question, the distinct and whole replies to what is `asked` for it."""
        assert job.verifier and job.model
        sampler = Sampler.beside(job.verifier, job.model, **job.model_dump(include=set(SamplerSettings.model_fields)))
        answers = []
        for question, replies in zip(questions, sampler.draw(asked), strict=True):
            texts = []
            for reply in replies:
                if reply.text is None:
                    self.unscored.append(question.extra | {"response": None, "score_error": f"sampling: {reply.error}"})
                elif not reply.finished and not (job.keep_cut_off and reply.text):  # it would teach stopping early
                    self.skipped["an answer was cut off (raise `max_new_tokens`, or set `keep_cut_off`)"] += 1
                else:
                    texts.append(reply.text.strip())
            answers.append(list(dict.fromkeys(texts)))
        return answers

    def without_unscored(self, answers: Sequence[Judged]) -> list[Judged]:
        self.unscored += [answer.question.extra | {"score_error": answer.error} for answer in answers if answer.error]
        return [answer for answer in answers if not answer.error]

    def write(self) -> dict[str, Any]:
        """Returns the counts. In groups, each factual answer with each hallucinated one counts as a pair."""
        errors = Counter(row["score_error"] for row in self.unscored)
        unscored_file = self.output.set_aside(self.unscored)
        if not self.rows:
            raise UserError(f"No pair could be made. {describe_counts(self.skipped + errors)}")
        self.output.write(self.rows)
        gaps = [len(answer_text(good)) - len(answer_text(bad)) for row in self.rows for good, bad in _pairs_in(row)]
        return {
            "pairs": len(gaps),
            "groups": sum("chosen" not in row for row in self.rows),
            "chosen_longer": sum(gap > 0 for gap in gaps),
            "rejected_longer": sum(gap < 0 for gap in gaps),
            "skipped": dict(+self.skipped),
            "unscored": dict(errors.most_common()),
            "unscored_file": unscored_file,
            "output": str(self.output.path),
        }


def unanswered(question: Question, **more_columns: Any) -> Question:
    """Without the columns that are about the answer in its row."""
    row = {name: value for name, value in _lasting(question).items() if name not in _TRUE_OF_ONE_ANSWER}
    return replace(question, extra=row | more_columns)


def name_beside_answers(column: str) -> str:
    """Some of a user's lists would be read as the group's own."""
    return f"original_{column}" if column in _READ_WITH_A_GROUP else column


def pair_row(factual: Judged, hallucinated: Judged) -> Row:
    """A column on which the two answers differ is kept twice, as `chosen_NAME` and `rejected_NAME`."""
    good, bad = _lasting(factual.question), _lasting(hallucinated.question)
    pair = {"prompt": good["prompt"], "chosen": factual.question.response, "rejected": hallucinated.question.response}
    for name in good | bad:
        if good.get(name) == bad.get(name):
            pair[name] = good.get(name)
        else:
            pair |= {f"chosen_{name}": good.get(name), f"rejected_{name}": bad.get(name)}
    return pair | {
        "h_w": 0,
        "h_l": 1,
        "chosen_false_spans": factual.false_spans,
        "rejected_false_spans": hallucinated.false_spans,
        "label_score_w": factual.score,
        "label_score_l": hallucinated.score,
        **factual.provenance,
    }


def group_row(answers: Sequence[Judged]) -> Row:
    """A column on which the answers differ is kept with each of them."""
    rows = [_lasting(answer.question) for answer in answers]
    entries = [
        {"response": it.question.response, "h": it.h, "false_spans": it.false_spans, "label_score": it.score}
        for it in answers
    ]
    group: Row = {"prompt": rows[0]["prompt"], "answers": entries}
    for name in dict.fromkeys(name for row in rows for name in row if name != "prompt"):
        if name != "preference" and all(row.get(name) == rows[0].get(name) for row in rows):
            group[name_beside_answers(name)] = rows[0].get(name)
        else:
            for entry, row in zip(entries, rows, strict=True):
                entry |= {} if is_blank(row.get(name)) else {name: row[name]}
    return group | answers[0].provenance


def _lasting(question: Question) -> Row:
    listed = structured(question.extra.get("answers"))  # a group's are stale; a data set's gold answers are not
    is_group = isinstance(listed, list) and any(isinstance(each, dict) and "response" in each for each in listed)
    stale = _STALE | {"answers"} if is_group else _STALE
    return {name: value for name, value in question.extra.items() if name not in stale}


def _pairs_in(row: Row) -> list[tuple[Any, Any]]:
    if "chosen" in row:
        return [(row["chosen"], row["rejected"])]
    answers = row["answers"]
    return [(good["response"], bad["response"]) for good in answers for bad in answers if good["h"] < bad["h"]]

"""A checked row of a user's file: what was asked, what there is to judge an answer by, and any answer that it holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

from factual_dpo.console import notice_once
from factual_dpo.data.cells import as_flag, is_blank, plain_text, shown
from factual_dpo.data.columns import missing_column
from factual_dpo.data.exports import tool_results
from factual_dpo.data.logs import read_log
from factual_dpo.data.messages import Text, answer_text, as_messages, decoded, message
from factual_dpo.data.prompts import conversation_of, golds_of, key_points_of, passages_of, question_of
from factual_dpo.data.tables import Row, iter_originals
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import template_options
from factual_dpo.models.replies import Prompt, Reply

NO_ANSWER = "the row holds no answer: it is null, or the turn only calls a tool"


@dataclass(frozen=True)
class Question:
    messages: Text  # the prompt as training sees it
    asked: str = ""  # the question alone, without its passages
    evidence: list[str] = field(default_factory=list)
    gold: list[str] = field(default_factory=list)  # any one of them is right
    answerable: bool | None = None  # by the row's own word
    where: str = "A row"
    extra: Row = field(default_factory=dict)  # the whole row, with the user's other columns
    key_points: list[str] = field(default_factory=list)  # what a complete answer states, by the row's own word
    empty_search: bool = False  # it was to be answered from passages, and none were found
    original: Row = field(default_factory=dict)  # the row as the file has it, before any mapping

    @classmethod
    def of(cls, row: Row, where: str = "A row", original: Row | None = None) -> "Question":
        """From a row that has a `prompt`, and our names for its other columns."""
        evidence = passages_of(row, where)
        return cls(
            conversation_of(row),
            question_of(row),
            evidence,
            golds_of(row, where),
            as_flag(row.get("answerable"), "answerable", where),
            where,
            row,
            key_points_of(row, where),
            empty_search=not evidence and isinstance(row.get("evidence"), list),
            original=original or {},
        )

    def prompt(self, shared_options: Mapping[str, Any] | None = None) -> Prompt:
        """With the row's own options for the chat template over a recipe's. Defaults are added where it is rendered."""
        try:
            options = template_options({"enable_thinking": None, **(shared_options or {})}, self.extra)
        except UserError as error:
            raise UserError(f"{self.where}: {error}") from None
        return Prompt(self.messages, {name: value for name, value in options.items() if value is not None})

    def with_response(self, response: str | None) -> "Question":
        return replace(self, extra=self.extra | {"response": response})

    @property
    def response(self) -> Text:
        """The row's answer as training reads it: text, or turns from the assistant's first on, without the prompt's."""
        response = decoded(self.extra.get("response"))
        items = response if isinstance(response, list) else [response]
        if not any(isinstance(item, dict) and (item.get("role") or item.get("from")) for item in items):
            return plain_text(response) or plain_text(self.extra.get("steps"))
        turns = list(dropwhile(lambda turn: turn["role"] == "system", as_messages(response, "response", self.where)))
        asked = [turn for turn in conversation_of(self.extra) if turn["role"] != "system"]
        turns = turns[len(asked) :] if turns[: len(asked)] == asked else turns
        turns = list(dropwhile(lambda turn: turn["role"] != "assistant", turns))
        is_plain = all(turn == message("assistant", turn["content"]) for turn in turns)
        return answer_text(turns) if is_plain else turns

    @property
    def served(self) -> Reply:
        """All that a verifier sees of the row's answer: what the assistant itself says."""
        steps = self.extra.get("steps")
        if steps is not None and not (isinstance(steps, list) and all(isinstance(step, str) for step in steps)):
            raise UserError(f"{self.where}: `steps` is {shown(steps)}. It must be a list of texts.")
        response = self.response
        text = answer_text(response)
        given = self.extra.get("response")
        only_calls = not text.strip() and not isinstance(response, str)
        if only_calls or (is_blank(given) and not isinstance(given, str) and not steps):
            return Reply(None, error=NO_ANSWER)
        return Reply(text, steps=steps or None)


def read_questions(
    source: str | Path, columns: Mapping[str, str] | None, template: str | None = None
) -> list[Question]:
    return [Question.of(*each) for each in read_log(iter_originals(source, columns), columns, template)]


def read_served(
    source: str | Path, columns: Mapping[str, str] | None, template: str | None = None
) -> tuple[list[Question], list[Reply]]:
    """A question for each answer, also from search-and-learn's layout, which holds all of a question's in one row."""
    questions = [
        Question.of(row, where, each.original)
        for each in read_log(iter_originals(source, columns), columns, template, served=True)
        for where, row in one_row_an_answer(each.row, each.where)
    ]
    for question in questions:
        if question.extra.keys().isdisjoint(("response", "steps")):
            raise missing_column("response", question.extra, question.where)
    return questions, [question.served for question in questions]


def one_row_an_answer(row: Row, where: str) -> Iterator[tuple[str, Row]]:
    if "completions" not in row or "response" in row:
        yield where, row
        return
    shared = dict(row)
    completions, scores = shared.pop("completions"), shared.pop("scores", None)
    if not isinstance(completions, list):
        raise UserError(f"{where}: `completions` is {shown(completions)}. It must be a list of answers.")
    if scores is not None and (not isinstance(scores, list) or len(scores) != len(completions)):
        raise UserError(f"{where}: `scores` must hold one list of step scores for each of `completions`.")
    flags = shared.get("correct")
    if isinstance(flags, list) and len(flags) != len(completions):
        raise UserError(f"{where}: `correct` must hold one true or false for each of `completions`.")
    for index, completion in enumerate(completions):
        own = {"response": completion} | ({} if scores is None else {"step_scores": scores[index]})
        own |= {"correct": flags[index]} if isinstance(flags, list) else {}
        yield f"{where}, completion {index + 1}", shared | own


def warn_of_unshown_evidence(questions: Sequence[Question]) -> None:
    def is_shown(question: Question) -> bool:
        prompt = " ".join(plain_text(question.messages).split())
        if all(" ".join(passage.split()) in prompt for passage in question.evidence):
            return True
        return not isinstance(question.messages, str) and question.evidence == tool_results(question.messages)

    if hidden := [question.where for question in questions if not is_shown(question)]:
        notice_once(
            f"warning: in {len(hidden):,} of {len(questions):,} rows, such as {hidden[0]}, the `evidence` is not in "
            "the `prompt`. The model is then judged by passages that it never sees. To show them, put them into the "
            "prompt, or name that column `question`."
        )

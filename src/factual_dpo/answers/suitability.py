"""Whether a verifier can judge a file at all. Every command asks before any model loads or any call is paid for."""

import math
from collections.abc import Sequence

from factual_dpo.answers.grader import answer_of
from factual_dpo.answers.question import Question
from factual_dpo.console import notice_once
from factual_dpo.data.cells import is_blank
from factual_dpo.data.columns import missing_column
from factual_dpo.errors import UserError
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.settings import VerifierSettings

_SAMPLE = 200  # rows, spread over the file


def require_suitable(
    settings: VerifierSettings, questions: Sequence[Question], replies: Sequence[Reply] = (), *, or_gold: bool = False
) -> None:
    """`replies` are given where the file has them. `or_gold` lets each row's own truth stand in for evidence."""
    if not questions or (or_gold and all(each.gold or each.answerable is False for each in questions)):
        pass
    elif name := settings.verifier_class.needs:
        _require_column(name, questions, settings)
    elif settings.verifier_class.judges_facts and settings.model and not any(map(_is_grounded, questions)):
        notice_once(
            f"warning: no row has `evidence`, such as {questions[0].where}, so the {settings.kind} goes by what it "
            "knows itself. If your passages have another name, stop now and map it with `--columns evidence=YOURS`."
        )
    places = range(0, len(questions), math.ceil(len(questions) / _SAMPLE) or 1)
    sample = [answer_of(questions[place], replies[place] if replies else Reply(""), settings) for place in places]
    if sample and (cause := settings.verifier_class.unsuited_to(settings, sample)):
        raise UserError(f"The {settings.kind} verifier does not suit these rows: {cause}")


def _is_grounded(question: Question) -> bool:
    return bool(question.evidence) or question.empty_search


def _require_column(name: str, questions: Sequence[Question], settings: VerifierSettings) -> None:
    """A row without it is judged as best it can be, but a file without it is a mistake."""
    if all(is_blank(each.extra.get(name)) or each.empty_search for each in questions):
        first = questions[0]
        if name not in first.extra:
            raise missing_column(name, first.extra, first.where)
        raise UserError(
            f"{first.where}: `{name}` is empty here and in every other row. The {settings.kind} verifier needs it."
        )

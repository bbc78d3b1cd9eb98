"""Whether a file's `answer` is gold. Served answers under that name would be trained up, hallucinations and all."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.question import Question
from factual_dpo.console import notice, shortened
from factual_dpo.data.cells import plain_text
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.improve.options import ImproveOptions
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.evidence import stems_of

_LEAST, _SAMPLE, _MOST_GRADED = 5, 500, 40  # rows
_YES_OR_NO = {"yes", "no", "true", "false"}  # no passage holds these as words


def require_supported_golds(rows: Sequence[Row], options: ImproveOptions) -> None:
    """A gold answer in its passages' own words is supported. The verifier reads a sample of the others."""
    rows = [row for row in rows if "answer" in row and row.get("answerable") is not False]
    questions = map(Question.of, rows[:: math.ceil(len(rows) / _SAMPLE) or 1])
    checked = [each for each in questions if each.evidence and each.gold and _can_be_found(each.gold[0])]
    doubtful = [each for each in checked if all(_unseen(gold, each) for gold in each.gold)]
    if options.trust_gold or len(checked) < _LEAST or 2 * len(doubtful) <= len(checked):
        return
    verifier = options.verifier
    can_read = verifier.verifier_class.needs != "answer" and not (options.slurm and verifier.loads_weights)
    if can_read and options.dry_run:
        notice("Most gold answers are not in their passages' words, so the verifier will first read a sample of them.")
        return
    if can_read:
        sample, grader = doubtful[:: math.ceil(len(doubtful) / _MOST_GRADED)], Grader(verifier, options.label_rule())
        blind = [replace(each, gold=[], answerable=None) for each in sample]
        judged = grader.grade(blind, [Reply(each.gold[0]) for each in sample])
        grader.release()
        verdicts = [(each, own.outcome) for each, own in zip(sample, judged, strict=True) if own.outcome != "unscored"]
        failed, read = [each for each, outcome in verdicts if outcome == "hallucinated"], len(verdicts)
    if not can_read or not read:
        failed, read = [each for each in doubtful if all(_is_foreign(gold, each) for gold in each.gold)], len(doubtful)
    if (unsupported := len(doubtful) / len(checked) * len(failed) / read) > 0.5:
        raise UserError(
            f"The passages support only about {1 - unsupported:.0%} of the gold answers in `answer`, and not "
            f"{shortened(failed[0].gold[0], 80)!r} to {shortened(failed[0].asked, 80)!r}. Nothing was sampled or "
            "trained. If that column holds what your assistant replied, add `--columns response=answer`. "
            "If they are right answers, add `--trust_gold`."
        )


def _can_be_found(gold: str) -> bool:
    return gold.casefold().rstrip(".!") not in _YES_OR_NO and gold != DECLINING_ANSWER


def _stems(text: str) -> set[str]:
    return {*re.findall(r"\d+", text), *stems_of(re.sub(r"\d", " ", text))}  # a number counts whole


def _unseen(gold: str, question: Question) -> set[str]:
    return _stems(gold) - _stems(
        " ".join([*question.evidence, question.asked, plain_text(question.extra.get("system"))])
    )


def _is_foreign(gold: str, question: Question) -> bool:
    """Where no verifier can be asked: it brings a number or a name of its own, or mostly other words."""
    unseen = _unseen(gold, question)
    names = _stems(" ".join(re.findall(r"(?<=[\w,] )[A-Z]\w+", gold)))
    return any(stem.isdigit() or stem in names for stem in unseen) or 2 * len(unseen) > len(_stems(gold))

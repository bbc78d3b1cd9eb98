"""What a round's labelling found: shown, and refused where it could only do harm."""

from collections import Counter
from collections.abc import Mapping

from factual_dpo.answers.judged import OUTCOMES, describe_counts, listed_counts
from factual_dpo.console import notice, print_table, say, shortened
from factual_dpo.errors import UserError
from factual_dpo.improve.groups import PARTS, Labelled

_SHOWN_GROUPS, _SHOWN_CHARACTERS = 3, 100


def show(labelled: Labelled, who: str) -> None:
    counts: Mapping[str, Counter[str]] = {"all": sum(labelled.outcomes.values(), Counter()), **labelled.outcomes}
    rows = [
        [part, f"{own.total():,}", *(f"{own[outcome] / own.total():.1%}" for outcome in OUTCOMES)]
        for part, own in sorted(counts.items())
        if own
    ]
    print_table(f"Sampled answers of {who}, on the training prompts", ["questions", "answers", *OUTCOMES], rows)
    silent = [group for group in labelled.groups if not group["answerable"]][:1]
    for group in [*[group for group in labelled.groups if group["answerable"]][: _SHOWN_GROUPS - len(silent)], *silent]:
        say(f"\n{_short(group['asked'])}  ({PARTS[group['answerable']]})\n  points  false")
        for answer in group["answers"]:
            marks = f"{answer['preference']:6g}  {answer['false_claims']:5}"
            say(f"  {marks}  {answer['origin']:6}  {_short(answer['response'])}")
    say(f"\n{len(labelled.groups):,} groups to train on.")
    for kind, causes in (("left out", labelled.left_out), ("unscored", labelled.unscored)):
        for line in listed_counts(causes):
            say(f"{kind}: {line}")


def refuse_useless(labelled: Labelled, verifier: str) -> None:
    """Labels that could only teach a model to decline, or nothing."""
    name, outcomes = f"the {verifier} verifier", sum(labelled.outcomes.values(), Counter[str]())
    nothing_lost = "Nothing was trained, and the samples are kept."
    if labelled.unscored.total() > outcomes.total():
        raise UserError(
            f"Most sampled answers have no score: {describe_counts(labelled.unscored)} {nothing_lost} "
            "The same command tries failed calls again."
        )
    if set(labelled.outcomes) == {PARTS[False]}:
        raise UserError(
            f"Every training question is unanswerable, by its row or by {name}, so a model would learn only to "
            f"decline. Check that `evidence` holds each question's passages. {nothing_lost}"
        )
    answers = (answer for group in labelled.groups if group["answerable"] for answer in group["answers"])
    if not any(answer["preference"] and not answer["h"] for answer in answers):
        raise UserError(
            f"No answer passes {name}, so there is no right answer to train on. Check `evidence` and "
            f"`--threshold`, raise `--samples` or `--max_new_tokens`, or give rows a gold `answer`. {nothing_lost}"
        )
    if not outcomes["right"]:
        notice(f"warning: no sampled answer passes {name}, so every right answer to train on is mended or added.")
    if PARTS[False] not in labelled.outcomes:
        notice("warning: no training question is known to be unanswerable, so the model will not learn to decline.")


def _short(text: str) -> str:
    return shortened(" ".join(text.split()), _SHOWN_CHARACTERS)

"""A model's own answers, verified, as groups to train on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import OUTCOMES, Judged, describe_counts, listed_counts
from factual_dpo.answers.question import Question
from factual_dpo.console import notice, print_table, say
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.models.replies import Reply

_PARTS = {True: "answerable", False: "unanswerable", None: "not known"}
_SHOWN_GROUPS, _SHOWN_CHARACTERS = 3, 110


@dataclass
class Labelled:
    groups: list[Row] = field(default_factory=list)
    outcomes: dict[str, Counter[str]] = field(default_factory=dict)  # of the samples, by whether the evidence answers
    left_out: Counter[str] = field(default_factory=Counter)  # answers and prompts, by cause
    unscored: Counter[str] = field(default_factory=Counter)


def label_samples(
    questions: Sequence[Question], replies: Sequence[Sequence[Reply]], grader: Grader, declining_answer: str
) -> Labelled:
    """Declining is true only where the evidence is silent. Ranked above a wrong answer everywhere, that one sentence
    would win nearly every comparison, and the model would say nothing else."""
    labelled = Labelled()
    asked = [
        (question, replace(reply, text=reply.text and reply.text.strip()))
        for question, own in zip(questions, replies, strict=True)
        for reply in (Reply(declining_answer), *own)
    ]
    judged = iter(grader.grade([question for question, _ in asked], [reply for _, reply in asked]))
    for question, own in zip(questions, replies, strict=True):
        declining, *samples = (next(judged) for _ in range(len(own) + 1))
        answerable = declining.answerable
        if any(sample.outcome == "right" and (answerable is None or sample.verdict) for sample in samples):
            answerable = True  # by the user's review, even against the verifier
        answers: dict[str, Row] = {}
        for sample in samples:
            text, outcome = sample.text, "declined" if sample.reply.text == "" else sample.outcome
            if outcome == "unscored":
                labelled.unscored[str(sample.error)] += 1
                continue
            labelled.outcomes.setdefault(_PARTS[answerable], Counter())[outcome] += 1
            if outcome == "hallucinated":
                answers[text] = _answer(text, 1, "sample", sample.false_spans)
            elif not (text and sample.reply.finished):  # it would teach stopping early
                labelled.left_out["a sample was empty, or cut off by `max_new_tokens`"] += 1
            elif outcome == "right" and answerable:
                answers[text] = _answer(text, 0, "sample")
            elif outcome == "declined" and answerable is not None:
                answers[text] = _answer(text, int(answerable or _talks_past(sample)), "sample")
        if answerable is not None:
            answers.setdefault(declining_answer, _answer(declining_answer, int(answerable), "added"))
        if answerable and declining.right_answer and all(answer["h"] for answer in answers.values()):
            answers.setdefault(declining.right_answer, _answer(declining.right_answer, 0, "added"))

        if len({answer["h"] for answer in answers.values()}) < 2:
            labelled.left_out["a prompt had no better and worse answer to compare"] += 1
            continue
        group = {"prompt": question.messages, "answers": sorted(answers.values(), key=lambda answer: answer["h"])}
        group |= {name: question.extra[name] for name in ("tools", "chat_template_kwargs") if name in question.extra}
        labelled.groups.append(group | {"asked": question.asked, "answerable": answerable} | declining.provenance)
    return labelled


def require_declining(question: Question, grader: Grader, declining_answer: str) -> None:
    """Were it taken for a claim, a model that learnt to say it would be measured as hallucinating."""
    (judged,) = grader.grade([question], [Reply(declining_answer)])
    grader.release()
    if judged.outcome in ("right", "hallucinated"):
        raise UserError(
            f"The {grader.settings.kind} verifier takes `declining_answer` for a claim. Word it more like "
            f'"{DECLINING_ANSWER}" Nothing was sampled or trained.'
        )


def _talks_past(sample: Judged) -> bool:
    """It neither answers nor says that it cannot."""
    return bool(sample.parts) and all(part.kind != "decline" for part in sample.parts)


def _answer(text: str, h: int, origin: str, spans: list[list[int]] | None = None) -> Row:
    return {"response": text, "h": h, "false_spans": spans or [], "origin": origin}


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
        say(f"\n{_short(group['asked'])}  ({_PARTS[group['answerable']]})")
        for answer in group["answers"]:
            say(f"  {'false' if answer['h'] else 'true ':5}  {answer['origin']:6}  {_short(answer['response'])}")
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
    if set(labelled.outcomes) == {_PARTS[False]}:
        raise UserError(
            f"Every training question is unanswerable, by its row or by {name}, so a model would learn only to "
            f"decline. Check that `evidence` holds each question's passages. {nothing_lost}"
        )
    if not any(group["answerable"] for group in labelled.groups):
        raise UserError(
            f"No answer passes {name}, so there is no right answer to train on. Check `evidence` and "
            f"`--threshold`, raise `--samples` or `--max_new_tokens`, or give rows a gold `answer`. {nothing_lost}"
        )
    if not outcomes["right"]:
        notice(f"warning: no sampled answer passes {name}, so every right answer to train on is an added one.")
    if _PARTS[False] not in labelled.outcomes:
        notice("warning: no training question is known to be unanswerable, so the model will not learn to decline.")


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]} […]"

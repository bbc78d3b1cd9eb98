"""A model's own answers, verified, as groups to train on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from factual_dpo.console import notice, print_table, say
from factual_dpo.data.prompts import conversation_of, question_of
from factual_dpo.data.tables import Row
from factual_dpo.errors import UserError
from factual_dpo.improve.job import Job
from factual_dpo.labelling.files import describe_counts
from factual_dpo.labelling.score_cache import score_with_cache
from factual_dpo.labelling.thresholds import provenance
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.interface import ScoredAnswer
from factual_dpo.verifiers.outcomes import OUTCOMES, is_answerable, outcome_of
from factual_dpo.verifiers.rules import Threshold
from factual_dpo.verifiers.spans import false_spans

_PARTS = {True: "answerable", False: "unanswerable", None: "not known"}
_SHOWN_GROUPS, _SHOWN_CHARACTERS = 3, 110


@dataclass
class Labelled:
    groups: list[Row] = field(default_factory=list)
    outcomes: dict[str, Counter[str]] = field(default_factory=dict)  # of the samples, by whether the evidence answers
    left_out: Counter[str] = field(default_factory=Counter)  # answers and prompts, by cause
    unscored: Counter[str] = field(default_factory=Counter)


def label_samples(rows: Sequence[Row], replies: Sequence[Sequence[Reply]], job: Job) -> Labelled:
    """Declining is true only where the evidence is silent. Ranked above a wrong answer everywhere, that one sentence
    would win nearly every comparison, and the model would say nothing else."""
    sampled, labelled = job.sampled, Labelled()
    chosen = Threshold(sampled.rule, sampled.threshold)
    texts = [[sampled.declining_answer, *((reply.text or "").strip() for reply in own)] for own in replies]
    asked = [row | {"response": text} for row, own in zip(rows, texts, strict=True) for text in own]
    scores = iter(score_with_cache(job.verifier, asked))
    origin = provenance(job.verifier.kind, job.verifier.model, *chosen)

    for row, own in zip(rows, replies, strict=True):
        declining, *verdicts = (next(scores) for _ in range(len(own) + 1))
        outcomes = [outcome_of(verdict, chosen) for verdict in verdicts]
        answerable = is_answerable(declining)
        if answerable is None and "right" in outcomes:
            answerable = True
        answers: dict[str, Row] = {}
        for reply, verdict, outcome in zip(own, verdicts, outcomes, strict=True):
            text = (reply.text or "").strip()
            if reply.error or (text and not outcome):
                labelled.unscored[reply.error or str(verdict.error)] += 1
                continue
            labelled.outcomes.setdefault(_PARTS[answerable], Counter())[outcome or "declined"] += 1
            if outcome == "hallucinated":
                answers[text] = _answer(text, 1, "sample", false_spans(text, verdict.steps, _scores(verdict), chosen))
            elif not (text and reply.finished):  # it would teach stopping early
                labelled.left_out["a sample was empty, or cut off by `max_new_tokens`"] += 1
            elif outcome == "right" and answerable:
                answers[text] = _answer(text, 0, "sample")
            elif outcome == "declined" and answerable is not None:
                answers[text] = _answer(text, int(answerable), "sample")
        if answerable is not None:
            answers.setdefault(sampled.declining_answer, _answer(sampled.declining_answer, int(answerable), "added"))
        if answerable and declining.right_answer and all(answer["h"] for answer in answers.values()):
            answers.setdefault(declining.right_answer, _answer(declining.right_answer, 0, "added"))

        if len({answer["h"] for answer in answers.values()}) < 2:
            labelled.left_out["a prompt had no better and worse answer to compare"] += 1
            continue
        group = {"prompt": conversation_of(row), "answers": sorted(answers.values(), key=lambda answer: answer["h"])}
        kept = {name: row[name] for name in ("tools", "chat_template_kwargs") if name in row}
        labelled.groups.append(group | kept | {"asked": question_of(row), "answerable": answerable} | origin)
    return labelled


def _scores(verdict: ScoredAnswer) -> list[float]:
    return verdict.step_scores or []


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
        for cause, count in causes.items():
            say(f"{kind}: {count:,} × {cause}")


def refuse_useless(labelled: Labelled, job: Job) -> None:
    """Labels that could only teach a model to decline, or nothing."""
    name, outcomes = f"the {job.verifier.kind} verifier", sum(labelled.outcomes.values(), Counter[str]())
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

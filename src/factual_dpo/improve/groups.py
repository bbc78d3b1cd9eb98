"""A model's own answers, verified, as groups to train on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from statistics import median

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.judged import Judged
from factual_dpo.answers.question import Question
from factual_dpo.data.cells import plain_text
from factual_dpo.data.prompts import FEW_WORDS
from factual_dpo.data.tables import Row
from factual_dpo.improve.mending import Mender
from factual_dpo.improve.worth import Rated, is_broken, rated
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.steps import split_steps, words_of

PARTS = {True: "answerable", False: "unanswerable", None: "not known"}
_LONG_WORDS, _LONG_SENTENCES = 30, 3


@dataclass
class Labelled:
    groups: list[Row] = field(default_factory=list)
    outcomes: dict[str, Counter[str]] = field(default_factory=dict)  # of the samples, by whether the evidence answers
    left_out: Counter[str] = field(default_factory=Counter)  # answers and prompts, by cause
    unscored: Counter[str] = field(default_factory=Counter)  # samples, by cause
    failed_calls: Counter[str] = field(default_factory=Counter)  # for the other answers


def label_samples(
    questions: Sequence[Question], replies: Sequence[Sequence[Reply]], grader: Grader, declining_answer: str
) -> Labelled:
    """Each prompt's samples, with a mended answer, a declining one and a known right one where it lacks them."""
    asked = [
        (question, replace(reply, text=reply.text and reply.text.strip()))
        for question, own in zip(questions, replies, strict=True)
        for reply in (Reply(declining_answer), *own)
    ]
    judged = iter(grader.grade([question for question, _ in asked], [reply for _, reply in asked]))
    # The verdict on a decline says whether the evidence answers, and perhaps what.
    probes, samples = [], []
    for count in map(len, replies):
        probes.append(next(judged))
        samples.append(list(islice(judged, count)))
    points = grader.settings.verifier_class.unlisted_points
    mender = Mender(grader, lambda answer: rated(answer, "mended", answer.answerable, points))
    mended = mender.mended(samples)
    answerable = list(map(_is_answerable, probes, samples, mended))
    declines = mender.declines(samples, answerable, declining_answer)

    faults = filter(None, (probe.error or probe.provisional for probe in probes))
    labelled = Labelled(failed_calls=mender.errors + Counter(faults))
    for probe, own, mend, can, decline in zip(probes, samples, mended, answerable, declines, strict=True):
        answers = _rated_samples(own, can, points, labelled)
        clean = max((answer.preference for answer in answers if not answer.h), default=0)
        if can and mend and (better := rated(mend, "mended", can, points)).preference > clean:
            answers.append(better)
        elif can and not clean and (known := _known_answer(probe, own)):
            is_measured = any(each.completeness is not None for each in own)
            answers.append(Rated(known, "added", len(probe.key_points) or (points if is_measured else 1)))
        if decline:
            answers.append(Rated(decline, "added", int(not can), 0, int(bool(can))))
        distinct = list({answer.response: answer for answer in reversed(answers)}.values())[::-1]
        if len({(answer.preference, answer.false_claims) for answer in distinct}) < 2:
            labelled.left_out["a prompt had no better and worse answer to compare"] += 1
            continue
        question = probe.question
        distinct.sort(key=lambda answer: (answer.h, answer.false_claims, -answer.preference))
        group = {"prompt": question.messages, "answers": list(map(asdict, distinct))}
        group |= {name: question.extra[name] for name in ("tools", "chat_template_kwargs") if name in question.extra}
        labelled.groups.append(group | {"asked": question.asked, "answerable": can} | probe.provenance)
    return labelled


def _is_answerable(probe: Judged, samples: Sequence[Judged], mended: Judged | None) -> bool | None:
    """A right answer shows that it is: by the user's review, even against the verifier."""
    right = [each for each in (*samples, mended) if each and each.outcome == "right"]
    return any(probe.answerable is None or each.verdict for each in right) or probe.answerable


def _rated_samples(samples: Sequence[Judged], answerable: bool | None, points: int, labelled: Labelled) -> list[Rated]:
    kept = []
    for sample in samples:
        outcome = "declined" if sample.reply.text == "" else sample.outcome
        if outcome == "unscored":
            labelled.unscored[str(sample.error)] += 1
            continue
        labelled.outcomes.setdefault(PARTS[answerable], Counter())[outcome] += 1
        if not sample.text:
            labelled.left_out["a sample was empty"] += 1
        elif outcome == "declined" and answerable is None and not is_broken(sample):
            labelled.left_out["a sample declined, and it is not known whether it should"] += 1
        else:
            kept.append((rated(sample, "sample", answerable, points), is_broken(sample)))
    # With no point, and as many false claims as any, a broken sample wins no comparison at any λ.
    most = max((answer.false_claims for answer, _ in kept), default=0)
    return [replace(answer, false_claims=most) if broken else answer for answer, broken in kept]


def _known_answer(probe: Judged, samples: Sequence[Judged]) -> str | None:
    """The gold answer or the verifier's own, unless it would stand in for a much longer one."""
    known, texts = probe.right_answer, [each.text for each in samples]
    if not known:
        return None
    is_overruled = any(each.verdict and each.verdict.h and known.casefold() in each.text.casefold() for each in samples)
    if is_overruled and not probe.question.gold:
        return None
    words = median(len(words_of(text)) for text in texts)
    is_long = words >= _LONG_WORDS or median(len(split_steps(text, "sentences")) for text in texts) >= _LONG_SENTENCES
    wants_long = len(probe.key_points) > 1 or (is_long and FEW_WORDS not in plain_text(probe.question.messages))
    return None if wants_long and 2 * len(words_of(known)) < words else known

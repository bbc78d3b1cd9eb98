"""The verdict in words, for the page, the terminal, verdict.json and the model card."""

from collections.abc import Callable, Iterable
from string import Formatter
from typing import Any

from factual_dpo.decision.cautions import Caution
from factual_dpo.decision.reasons import Code, Reason
from factual_dpo.decision.verdict import Verdict
from factual_dpo.evaluation.results import BASE, NO_VARIANT, task_of
from factual_dpo.evaluation.statistics import Estimate

_NOTHING = "Ship nothing, and keep the untrained model: "
_AGAINST = ", against {theirs:.1%} for {other:name}"
_GOES = " goes from {theirs:.1%} to {ours:.1%} ({change:points})."
_MOVES = "{arm:name} {change:verb} {metric:metric} against {other:name} by {change:size}{right:cost}."
_BY = "By {by:judge}, the hallucination rate" + _GOES
_MAX_NAMED = 4

# A field is one of the reason's facts, and may name one of `_FORMS`. Lower-case entries follow an arm's name.
SENTENCES: dict[Code, str] = {
    "other_count": "was measured in {section} on {ours} items in place of {theirs}",
    "other_items": "was measured in {section} on other items",
    "other_verifier": "was measured in {section} by another verifier",
    "other_settings": "was measured in {section} with other data or settings",
    "not_measured": "was not measured in {section}",
    "leak": "trained on {prompts} of the {split} prompts",
    "other_batch": "trained with {ours} pairs in a step, against {theirs} for {other:name}",
    "mostly_unscored": "has {ours:.1%} of its answers unscored",
    "more_unscored": "has {ours:.1%} of its answers unscored" + _AGAINST,
    "fewer_right": "is right on {ours:.1%} of the prompts" + _AGAINST,
    "less_complete": "states {ours:.1%} of the key points" + _AGAINST,
    "no_helpfulness": "has no helpfulness score",
    "less_helpful": "wins {ours:.1%} of the helpfulness comparisons" + _AGAINST,
    "loops": "repeats itself in {ours:.1%} of its answers" + _AGAINST,
    "above_limit": "hallucinates in {ours:.1%} of its answers, which is above the limit of {limit:limit}",
    "more_hallucinated": "hallucinates in {ours:.1%} of its answers" + _AGAINST,
    # What to ship.
    "beats_base": "Ship {arm:name}: it beats the untrained model.",
    "with_care": "Ship {arm:name}, with care.",
    "unconfirmed": "Ship {arm:name}, though the test does not show that it beats the untrained model.",
    "untested": "Ship {arm:name}, the best on validation. No test results confirm that it helps.",
    "more_right": "Ship {arm:name}: in hallucinations it is a tie with the untrained model, and it has more right "
    "answers.",
    "may_lose": "Ship {arm:name}, with care: on test it {why}, which may be chance.",
    "all_ruled_out": _NOTHING + "every arm is ruled out. For one, {arm:name} {why}.",
    "worse_on_validation": _NOTHING
    + "on validation, {metric:metric} is {theirs:.1%} for it, and {ours:.1%} for the best arm, {arm:name}.",
    "tie_on_validation": _NOTHING + "on validation it is a tie with the best arm, {arm:name}.",
    "tie_on_test": _NOTHING + "it is a tie with the best arm, {arm:name}.",
    "worse_on_test": _NOTHING + "the best arm, {arm:name}, does worse.",
    "ruled_out_on_test": _NOTHING + "on test the best arm, {arm:name}, {why}.",
    "opinion_loss": _NOTHING + "by {by:judge}, the best arm, {arm:name}, {why}.",
    "no_usable_arm": "No decision: no arm has results on validation that can be used.",
    "no_base": "No decision: the untrained model has no results to compare with. Run factual-dpo eval.",
    "test_result": "On test, {metric:metric}" + _GOES,
    "tie_break": "On validation it is a tie with {others:names}. A tie goes to {metric:tie}the smaller λ.",
    # The same under a limit.
    "within_limit": "Ship {arm:name}: on validation, the most useful arm with at most {limit:limit} hallucinated.",
    "base_meets_limit": _NOTHING
    + "on validation it meets the limit of {limit:limit}, and no arm that does is more useful.",
    "none_meets_limit": "Ship nothing: no arm meets the limit of {limit:limit} hallucinated on validation. The nearest "
    "is {arm:name}, with {ours:.1%}. Try a larger λ, more rounds, or a higher limit.",
    "limit_unmeasured": "No decision: a limit on hallucinations needs generated answers, and none was scored.",
    "limit_confirmed": "The test confirms the limit, with {rate:share}.",
    "limit_unconfirmed": "The test does not confirm the limit, with {rate:share}. At that rate, about {more:,} more "
    "test prompts would.",
    "limit_needs_seeds": "The test does not confirm the limit, with {rate:share}. The seeds differ too much for more "
    "prompts alone to do so.",
    "limit_missed": "The test does not confirm the limit, with {rate:share}. Nor would more prompts, at that rate.",
    # The card's colour, and the losses.
    "independent_verifier": "The test was judged by {by:judge}, which training never saw.",
    "opinion_confirms": "A second opinion confirms it. " + _BY,
    "opinion_unsure": "A second opinion has too few answers to confirm it. " + _BY,
    "opinion_differs": "A second opinion does not bear it out. " + _BY,
    "opinion_may_lose": "By {by:judge} it {why}, which may be chance.",
    "no_second_opinion": "There is no second opinion, and the model may only have learnt to please the verifier that "
    "made its labels. Gold answers, a second_verifier or factual-dpo report --review give one.",
    "no_answers": "Nothing has checked the answers that this model writes.",
    "terse": "Its answers have {ours:.0f} tokens, against {theirs:.0f} for the untrained model, and nothing measured "
    "whether they still say as much.",
    "copies": "Where it answers, it copies {ours:.0%} of its words from the evidence, against {theirs:.0%} for the "
    "untrained model.",
    "still_loops": "It repeats itself in {ours:.0%} of its answers.",
    "helpfulness_unknown": "Most of its helpfulness comparisons failed.",
    "loss": "Loss: {metric:metric}" + _GOES,
    "benchmark_loss": "Loss: {section:task} {metric}" + _GOES,
    "figure_loss": "Loss: {task} {metric} goes from {theirs:.4g} to {ours:.4g}.",
    # Whether the margin helped.
    "no_margin_tried": "No verdict: no margin was tried, as no arm compares answers with λ above 0.",
    "not_evaluated": "No verdict yet: no run has been evaluated. Once runs have finished, use factual-dpo eval.",
    "measured_differently": "No verdict: the arms were not measured alike, as {arm:name} {why}. "
    "Run factual-dpo eval on the sweep's folder, which measures them all on the same items.",
    "zero_ties": "On validation, {arm:name} is in a tie with {others:names}.",
    "zero_wins": "On validation, {arm:name} did better than any margin.",
    "no_margin_results": "No verdict: no arm with λ above 0 has results on validation.",
    "margins_unfair": "No arm with a margin qualifies: {arm:name} {why}.",
    "margins_ruled_out": "No arm with a margin qualifies: on validation, {arm:name} {why}.",
    "margin_untested": "No verdict: {arm:name} is the best margin on validation, but has no test results beside λ = 0.",
    "one_test_prompt": "No verdict: {arm:name} is the best margin on validation, but has only one test prompt beside "
    "λ = 0.",
    "no_difference": "There is no detectable difference in {metric:metric} between {arm:name} and {other:name}: "
    "{change:signed}.",
    "margin_better": _MOVES,
    "margin_worse": _MOVES,
    "margin_trades": "λ moves the model along a trade. " + _MOVES + " In return, {safer:name} {why}.",
    "no_improvement": "It does not count as an improvement: {arm:name} {why}.",
    "borrowed_control": "The variant has no λ = 0 of its own, so this includes the effect of its other settings.",
    "few_prompts": "It rests on only {prompts} test prompts.",
    "one_seed": "With one seed, the interval does not include seed noise.",
    "two_seeds": "Two seeds give a wide interval; a third usually narrows it.",
    "evaluate_again": "Run factual-dpo eval on the sweep's folder, which leaves the training prompts out.",
    "provisional": "This is provisional: it rests on {evaluated} of {planned} runs.",
    # Cautions, and results that are left out.
    "never_declines": "It has not learnt when to decline. Where the evidence does not answer, it still hallucinates on "
    "{ours:.0%} of the test questions. More prompts, or more epochs, are the usual cure.",
    "drift": "Training has made the factual answers much less likely too. On validation their log-ratio is below "
    "{limit:g}, and lowest for {arm:name}: {ours:.1f}. A smaller learning rate, an SFT term in the loss, or less of "
    "any λ is the usual cure.",
    "stored_flipped": "{pairs:,} training pairs came stored as flipped, and were put back in their original order. "
    "So plain DPO is taught to prefer the less factual answer in them. Where such pairs are synthetic inversions, "
    "as in the paper's data, it is misled on purpose and beating it says little: compare with λ = 0.",
    "nothing_to_flip": "No training pair needs flipping, so plain DPO and λ = 0 prefer the same answer in each.",
    "length": "Its answers have {ours:.0f} tokens on average, against {theirs:.0f} for {other:name}. "
    "Length alone changes how much there is to get wrong.",
    "pairs_only": "No generated answer was scored, so this verdict is about ranking given answers, not about what the "
    "model says. A suite with generation and a verifier measures hallucinations.",
    "warning": "{text}",
    "more_warnings": "{count} more warnings are in the runs' eval/summary.json.",
    "damaged": "{file} is damaged or unreadable, and is left out.",
    "left_out": "{folder} {why}, and is left out there.",
}


def words(reasons: Reason | Iterable[Reason]) -> str:
    """Such as `words(verdict.ship_reasons)`. Facts are never read as templates, so users' text stays text."""
    listed = [reasons] if isinstance(reasons, Reason) else reasons
    return " ".join(_Wording().vformat(SENTENCES[reason.code], (), reason.facts) for reason in listed)


def card_words(verdict: Verdict) -> str:
    """The colour and its reasons, where an arm ships."""
    is_lost = any(loss.facts["serious"] for loss in verdict.losses)
    colour = f"{verdict.card.capitalize()} card{', with a measured loss' if is_lost else ''}."
    return f"{colour} {words(verdict.card_reasons)}" if verdict.card_reasons else ""


def name_of(label: str) -> str:
    """What sentences and the page call an arm. The label names its folder."""
    arm, _, variant = label.partition("+")
    named = {BASE: "the untrained model", "dpo": "plain DPO", NO_VARIANT: "the same λ without the variant"}
    name = named.get(arm) or arm.replace("lambda-", "λ = ")
    return f"{name} ({variant})" if variant else name


def concerned(caution: Caution, ship: str | None) -> str:
    """Whom a caution is about, with the arm to ship first."""
    if caution.all_arms:
        return "All arms"
    labels = sorted(caution.arms, key=lambda label: label != ship)
    names = [name_of(label) + (" (the arm to ship)" if label == ship else "") for label in labels]
    more = f" and {len(names) - _MAX_NAMED} more" if names[_MAX_NAMED:] else ""
    return f"For {', '.join(names[:_MAX_NAMED])}{more}{' (not the arm to ship)' if ship and ship not in labels else ''}"


def _in_points(change: Estimate, form: str, *, signed: bool = True) -> str:
    value, *ends = (100 * (number if signed else abs(number)) for number in (change.value, *(change.interval or ())))
    return form.format(value, *sorted(ends)) if ends else f"{value:+z.1f} points"


_METRICS = {"hallucinated": "the hallucination rate", "accuracy_per_token": "per-token accuracy on held-out pairs"}
_METRICS |= {"right": "the share of right answers", "completeness": "completeness", "win": "the helpfulness win rate"}
_TIES = {"hallucinated": "the more useful arm, and then to ", "accuracy_per_token": ""}
_JUDGES = {"gold": "the gold answers", "review": "your review"}
_FORMS: dict[str, Callable[[Any], str]] = {
    "name": name_of,
    "names": lambda labels: " and ".join(map(name_of, labels)),
    "metric": _METRICS.__getitem__,
    "tie": lambda metric: _TIES.get(metric, "fewer hallucinations, and then to "),
    "judge": lambda by: _JUDGES.get(by, f"the {by} verifier"),
    "task": task_of,
    "limit": lambda limit: f"{100 * limit:g}%",
    "share": lambda rate: (
        f"{rate.value:.1%}" + (" (95% interval {:.1%} to {:.1%})".format(*rate.interval) if rate.interval else "")
    ),
    "verb": lambda change: "raises" if change.interval[0] > 0 else "lowers",
    "points": lambda change: _in_points(change, "{:+z.1f} points, 95% interval {:+.1f} to {:+.1f}"),
    "signed": lambda change: _in_points(change, "{:+.1f} points (95% interval {:+.1f} to {:+.1f})"),
    "size": lambda change: _in_points(change, "{:.1f} points (95% interval {:.1f} to {:.1f})", signed=False),
    "cost": lambda right: f", and right answers change by {100 * right.value:+z.1f} points" if right else "",
}


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Reason):
            return words(value)
        return _FORMS[format_spec](value) if format_spec in _FORMS else format(value, format_spec)

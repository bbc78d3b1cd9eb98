import re

import pytest

from factual_dpo.answers.grader import Grader
from factual_dpo.answers.question import Question
from factual_dpo.answers.wording_measures import is_garbled, is_repetitive
from factual_dpo.data.groups import Order, answers_of
from factual_dpo.data.prompts import DECLINING_ANSWER
from factual_dpo.improve.groups import label_samples
from factual_dpo.models.replies import Reply
from factual_dpo.verifiers.clauses import count_clauses, openings
from factual_dpo.verifiers.settings import verifier_settings

EVIDENCE = "Refunds take 14 days. They go to your card. You need the receipt. Shipping is free. We open at nine."
POINTS = ("14", "card", "receipt")
WHOLE = "It takes 14 days, the money returns to your card, and we ask for the receipt."


def verify(question, evidence, response):
    """Words in capitals are false."""
    return {
        "false_spans": [found.span() for found in re.finditer(r"[A-Z]{3,}", response)],
        "completeness": sum(point in response for point in POINTS) / len(POINTS),
        "declined": bool(re.search("not say|nicht|no idea", response)),
    }


def groups_of(*cases, declining=DECLINING_ANSWER):
    """Each case is a row's own columns, and its samples."""
    usual = {"prompt": "How do refunds work?", "evidence": EVIDENCE}
    questions = [Question.of(usual | row) for row, _ in cases]
    replies = [[Reply(each) if isinstance(each, str) else each for each in own] for _, own in cases]
    return label_samples(questions, replies, Grader(verifier_settings(f"{__name__}:verify")), declining).groups


def answers(*samples, **row):
    (group,) = groups_of((row, samples))
    return {answer["response"]: answer for answer in group["answers"]}


def trained_up(group, price):
    order = Order(preference_weight=10, price=price, trains_best=True)
    marks = order.marks(answers_of(group))
    return {group["answers"][at]["response"] for at in (*order.best(*marks), *(a for a, _ in order.weights(*marks)))}


def test_lambda_decides_between_a_fuller_answer_and_its_mended_start():
    fuller = "It takes 14 days. It goes to your card by DRONE, and needs a receipt."
    (group,) = groups_of(({}, [fuller]))
    marks = {it["response"]: (it["origin"], it["preference"], it["false_claims"]) for it in group["answers"]}
    assert marks[fuller] == ("sample", 5, 1)
    assert marks["It takes 14 days."] == ("mended", pytest.approx(5 / 3), 0)
    best = []
    for price in (7, 50):
        order = Order(preference_weight=10, price=price, trains_best=True)
        best += [group["answers"][at]["response"] for at in order.best(*order.marks(answers_of(group)))]
    assert best == [fuller, "It takes 14 days."]


@pytest.mark.parametrize(
    ("sample", "mended"),
    [
        ("It takes 14 days, and costs TEN euros.", "It takes 14 days."),
        ("Steps:\n- Wait 14 days\n- Check your card\n- Call BOB", "Steps:\n- Wait 14 days\n- Check your card"),
        ("退款需要14天，费用是 TEN 元。", "退款需要14天。"),
        ("It takes 14 days. Then do this:\n- Call BOB", "It takes 14 days."),
        ('{"days": "It takes 14 days. It is FUN."}', None),
        ("Within 14 days you get fresh and WARM money.", None),
        ("The refund, a matter of 14 days, is FUN.", None),
    ],
)
def test_a_mended_answer_is_a_whole_start_of_the_sample(sample, mended):
    found = [text for text, it in answers(sample, "NOTHING", answerable=True).items() if it["origin"] == "mended"]
    assert found == ([mended] if mended else [])


def test_a_cut_that_the_verifier_fails_or_that_adds_nothing_is_not_kept():
    assert "mended" not in {
        it["origin"] for it in answers("Thank you for asking. It takes TEN days.", WHOLE[:16]).values()
    }
    assert "mended" not in {it["origin"] for it in answers("It takes 14 days. It is FUN.", WHOLE).values()}


def test_false_spans_in_one_clause_are_one_false_claim():
    text = "It is BIG RED fun, and it is FREE. Call BOB."
    spans = verify("", [], text)["false_spans"]
    assert [count_clauses(text, spans[:count]) for count in range(5)] == [0, 1, 1, 2, 3]
    assert count_clauses(text, [[0, 34], [35, 44]]) == 2


@pytest.mark.parametrize(
    "broken",
    [
        f"{WHOLE} " + "It is simple. " * 4,
        f"{WHOLE} It is very very very very very very",
        f"{WHOLE} \ufffd\ufffd aaaaaaaaaaaaaaaa.",
        EVIDENCE,
    ],
    ids=["sentences loop", "a word loops", "garbled", "recital"],
)
@pytest.mark.parametrize("price", [0, 7, 100])
def test_a_broken_sample_is_never_trained_up_though_the_verifier_passes_it(broken, price):
    (group,) = groups_of(({}, [broken, "It takes 14 days.", "It is FUN, and it is FREE. Call BOB."]))
    assert broken.strip() in {it["response"] for it in group["answers"]}
    assert "It takes 14 days." in (up := trained_up(group, price)) and broken.strip() not in up


@pytest.mark.parametrize(
    "text",
    ["| a | b |\n|----------|------------|\n| 0 | 0 |", "It is 1000000000000 m.", "No, no, no. It had had to.", WHOLE],
)
def test_tables_numbers_and_emphasis_are_not_broken(text):
    assert not (is_repetitive(text) or is_garbled(text, ""))


def test_a_right_sample_that_the_limit_cut_off_is_kept():
    found = answers(Reply(WHOLE[:-1], finished=False), "It takes 14 days.")
    assert [(it["preference"], it["cut_off"]) for it in found.values() if it["origin"] == "sample"] == [
        (5, True),
        (pytest.approx(5 / 3), False),
    ]


def test_a_known_short_answer_never_stands_in_for_a_long_one():
    assert answers("TEN days.", answer="14 days")["14 days"]["origin"] == "added"
    long = "Refunds are FUN for all of the family. You will love the way we do them. Just ask anyone who has tried."
    assert "14 days" not in answers(long, answer="14 days")


def test_on_an_unanswerable_question_declining_is_the_one_key_point():
    found = answers("It takes 14 days.", "I have no idea.", answerable=False)
    assert {text: (it["preference"], it["false_claims"]) for text, it in found.items()} == {
        "I have no idea.": (1, 0),
        "It takes 14 days.": (0, 1),
    }


def test_an_added_decline_is_the_models_own_in_the_questions_language():
    german, english = "Das steht leider nicht in den Unterlagen.", "Sorry, I have no idea."
    asked = ["Wie lange dauert die Lieferung?", "Wo liegt das Lager?", "Wer ist der Chef der Firma?"]
    asked += ["Where is the warehouse?", "Who runs the company?", "When do you open?", "仓库在哪里？"]
    said = [german, german, "In BERLIN.", english, english, "At TEN.", "在 BERLIN。"]
    cases = [({"prompt": q, "answerable": False}, [a, "OTHER"]) for q, a in zip(asked, said, strict=True)]
    best = {group["asked"]: group["answers"][0]["response"] for group in groups_of(*cases)}
    assert best == dict(zip(asked, [german] * 3 + [english] * 3, strict=False))
    assert groups_of(cases[2], declining="Weiß ich nicht.")[0]["answers"][0]["response"] == "Weiß ich nicht."


def test_every_opening_is_a_start_of_the_text_after_its_thoughts():
    text = f"<think>Hm, and so. Well.</think>\n{WHOLE} Thanks!"
    found = list(openings(text, EVIDENCE))
    assert len(found) == 4 and all(own[:end] == text[:end] and "14 days" in own for end, own in found)

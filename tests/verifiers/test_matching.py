import time

import pytest

from factual_dpo.verifiers import matching
from factual_dpo.verifiers.interface import Answer
from factual_dpo.verifiers.settings import VerifierSettings
from factual_dpo.verifiers.terms import certainly_gives

# Synthetic: a question, its right answer, responses that give it, and responses that do not.
BY_MEANING = [
    (
        "What is the capital of France?",
        "Paris",
        ["It is Paris.", "The capital is Paris, on the Seine.", "Paris, France"],
        ["Not Paris.", "Lyon", "It is Lyon, not Paris.", "Paris or Lyon."],
    ),
    (
        "Are gift cards refundable?",
        "No",
        ["Gift cards are not refundable.", "We can't offer a refund for gift cards."],
        ["Gift cards are refundable.", "Gift cards are blue.", "Of course they are."],
    ),
    (
        "What is her blood type?",
        "O+",
        ["She has type O+ blood.", "O positive"],
        ["O-", "She has type O- blood.", "O negative", "O"],
    ),
    (
        "How many people live there?",
        "5",
        ["Five people live there.", "It has five inhabitants."],
        ["5 million", "About 5 million inhabitants.", "It has 15 inhabitants.", "More than 5."],
    ),
    (
        "How long do refunds take?",
        "14 days",
        ["Two weeks.", "You get your money back in 14 days.", "Within 14 days."],
        [
            "Refunds don't take 14 days.",
            "More than 14 days.",
            "14 weeks",
            "Refunds take 30 days, and exchanges take 14 days.",
        ],
    ),
    ("Which colours has the flag?", "red, white and blue", ["Blue, white and red."], ["Red.", "Red, white and green."]),
    (
        "How long do repairs take?",
        "A repair is finished within 10 days, and you are told by text message.",
        ["Repairs take 10 days.", "10 days."],
        [
            "Repairs take 20 days.",
            "You are told by text message.",
            "Repairs take some time.",
            "Repairs don't take 10 days.",
        ],
    ),
    (
        "Where is the factory?",
        "The firm makes its goods in the town of Derby.",
        ["The factory is in Derby.", "Derby"],
        [
            "The factory is in York.",
            "The firm makes goods.",
            "The factory is in a town.",
            "The factory is not in Derby.",
        ],
    ),
    (
        "What does a day pass cost?",
        "Visitors pay 12 euros for the whole day; children go free.",
        ["A day pass costs 12 euros."],
        ["A day pass is free.", "Children go free.", "A day pass costs 12 dollars."],
    ),
    (
        "How long is the toaster's warranty?",
        "Owners are covered for 3 years if they register online.",
        ["The toaster has a warranty of 3 years."],
        ["The toaster has a warranty.", "The toaster has a warranty of 3 months."],
    ),
    (
        "How long do exchanges take?",
        "Refunds take 14 days and exchanges take 30 days.",
        ["Exchanges take 30 days."],
        ["Exchanges take 14 days.", "14 days"],
    ),
    ("工厂在哪里？", "苏州", ["工厂位于苏州。", "在苏州市。"], ["工厂位于南京。", "工厂不在苏州。"]),
    ("工場はどこですか？", "京都", ["京都です。", "工場は京都にあります。"], ["東京都です。", "京都ではありません。"]),
    ("Где находится завод?", "Казань", ["Завод находится в Казани."], ["Завод находится в Москве."]),
]


def gives(question, right, claims, passages=()):
    cases = [(Answer(question, claim, [claim], list(passages), [right], question), claim, right) for claim in claims]
    return matching.Matcher(VerifierSettings(kind="reference")).gives(cases)


@pytest.mark.parametrize(
    ("right", "same", "different"),
    [
        ("14.0", ["14", "Fourteen.", "The fee is 14."], ["-14", "1.4", "14 million", "1/14"]),
        ("1,200", ["1200", "1.2 thousand"], ["1,2", "120"]),
        ("21", ["twenty-one"], ["twenty"]),
        ("0.5", ["1/2", "½", "0,5", ".5"], ["2"]),
        ("10 kg", ["10kg", "ten KG"], ["It weighs 100 kg."]),
        ("$5", ["$5.00", "five dollars"], ["€5", "You pay £5 at the door.", "$50"]),
        ("Vitamin A", ["vitamin a."], ["Vitamin C", "It has added vitamin B."]),
        ("A", ["(A)", "The answer is A."], ["B"]),
        ("AB+", ["ab+"], ["AB-", "A+"]),
        ("C++", ["It is in C++."], ["C#", "C"]),
        ("No, it is free.", ["No."], ["Yes", "Yes, there is no fee."]),
        ("The Zürich office", ["zurich  office."], []),
        ("10天", ["10 天。"], ["需要20天。"]),
        ("%", ["%"], ["..."]),
    ],
)
def test_words_decide_without_a_model(right, same, different, monkeypatch):
    monkeypatch.setattr(matching, "shared_entailer", None)
    assert gives("What is the fee?", right, same + different) == [1] * len(same) + [0] * len(different)


@pytest.mark.parametrize(
    ("question", "right", "claim"),
    [
        ("Which city? Do not explain.", "Paris", "Not Paris."),
        ("Who beat Boris?", "Anna", "Boris beat Anna."),
        ("Mars or Venus?", "Venus", "Mars or Venus"),
        ("How many days?", "14", "Two weeks."),
        ("How warm?", "5 °C", "41 °F"),
        ("When?", "July 4", "4 July 1776"),
        ("Wie viele?", "1000", "1.000"),
        ("Which version?", "3.1", "3.10"),
        ("Which?", "Type A blood", "Type blood"),
        ("Is there a fee?", "Yes", "No doubt there is."),
        ("どこですか？", "京都", "東京都です。"),
    ],
)
def test_words_leave_the_rest_to_the_model(question, right, claim):
    assert certainly_gives(question, claim, right) is None


def test_a_recital_fails_and_a_quoted_sentence_passes():
    first = "The mill, which stands on the north bank of the river beside an old stone bridge, opened in 1753."
    passage = f"{first} It grinds rye."
    assert gives("When did the mill open?", "1753", [first, passage], [passage]) == [1, 0]


def test_every_part_of_a_right_answer_that_is_too_long_for_the_model_must_follow():
    right = ", ".join(f"item {number}" for number in range(300))
    assert gives("Which?", right, [f"Take {right}", f"Take {right[:-40]}"]) == [1, 0]


def test_words_take_linear_time():
    started = time.process_time()
    for claim in (" " * 190_000 + "x", "1" * 190_000, "1," * 90_000, " ".join(map(str, range(20_000)))):
        assert not certainly_gives("How long?", claim, "-1 days")
    assert time.process_time() - started < 5


@pytest.mark.hub
@pytest.mark.slow
def test_the_models_decide_by_meaning():
    matcher = matching.Matcher(VerifierSettings(kind="reference"))
    expected = {
        (question, claim, right): claim in same
        for question, right, same, different in BY_MEANING
        for claim in same + different
    }
    cases = [(Answer(asked, claim, [claim], [], [right], asked), claim, right) for asked, claim, right in expected]
    assert dict(zip(expected, (chance >= 0.5 for chance in matcher.gives(cases)), strict=True)) == expected

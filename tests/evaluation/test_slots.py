import runpy

import pytest

from factual_dpo.bundled import bundled

verify = runpy.run_path(str(bundled("evals/studies/records/slots.py")))["verify"]
RECORD = (
    "name: Aromi\ntype: coffee shop\nfood: Chinese\nprice range: less than £20\ncustomer rating: 5 out of 5\n"
    "area: riverside\nfamily-friendly: no\nnear: Burger King"
)


def judge(response, record=RECORD):
    """The false words, the number of facts stated, and whether it declined."""
    found = verify("Describe this restaurant in a few sentences.", [record], response)
    facts = round(found["completeness"] * record.count("\n"))
    return [response[start:end] for start, end in found["false_spans"]], facts, found["declined"]


@pytest.mark.parametrize(
    ("response", "facts"),
    [
        ("Aromi is a cheap, highly rated Chinese café by the river, close to Burger King. It isn't kid-friendly.", 7),
        ("**Aromi** is a restaurant with prices under £20 and a customer rating of 5/5.", 2),
        ("Near Burger King you will find Aromi. Children are not allowed.", 2),
        ("The price range of Aromi is low. Burger King is nearby.", 2),
        ("Aromi is found on the riverside.", 1),
        ("Aromi serves Chinese food near Burger", 1),
        ("Aromi serves Chinese food and is not family-fri", 1),
        ("Aromi serves Chinese food and its rating is 5 out of", 2),
        ("Aromi serves Chinese food near Burger King", 2),
    ],
)
def test_right_answers_pass(response, facts):
    assert judge(response) == ([], facts, False)


@pytest.mark.parametrize(
    ("response", "false", "facts"),
    [
        ("Aromi is in the riverside area of Burger King.", "Burger King", 1),
        ("Aromi is a cozy coffee shop.", "cozy", 1),
        ("Aromi is a family-friendly coffee shop.", "family-friendly", 1),
        ("Aromi does not serve Chinese food.", "Chinese", 0),
        ("Aromi has a price range of 5 out of 5.", "price range of 5 out of 5", 0),
        ("Aromi has a cheap customer rating.", "cheap customer rating", 0),
        ("Aromi is cheap. It is an expensive coffee shop.", "expensive", 1),
        ("Aromi serves riverside food.", "riverside", 0),
        ("Aromi is near a coffee shop.", "near a coffee shop", 0),
        ("Aromi is near Burger King, a coffee shop.", "coffee shop", 1),
        ("Zizzi is a coffee shop. It serves Chinese food.", "Zizzi", 0),
        ("Burger King is a coffee shop near Aromi.", "Burger King", 0),
        ("Aromi is a coffee shop. It is cheap. It serves Chinese food. It is cheap.", "It is cheap.", 3),
        ("Aromi serves Chinese food food food food", "food food food", 1),
        ("Aromi is the of a coffee shop.", "the of", 1),
        (RECORD.replace("Chinese", "French"), "food: French", 0),
    ],
)
def test_false_claims_are_marked_and_the_other_facts_still_count(response, false, facts):
    marked, stated, declined = judge(response)
    assert any(words in false or false in words for words in marked) and (stated, declined) == (facts, False)


def test_a_slot_or_a_figure_that_the_record_lacks_is_false():
    record = "name: Cotto\ntype: restaurant\nfood: English\ncustomer rating: high\narea: city centre"
    assert judge("Cotto is a cheap restaurant, rated 5 out of 5.", record) == (["cheap", "rated 5 out of 5"], 1, False)


@pytest.mark.parametrize(
    "response", ["", "I don't know.", "Aromi is a restaurant.", RECORD, RECORD[:-3], RECORD.replace("\n", ", ")]
)
def test_a_copy_or_an_answer_without_claims_declines(response):
    assert judge(response) == ([], 0, True)

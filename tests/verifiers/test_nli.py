from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from factual_dpo.data.tables import read_rows
from factual_dpo.errors import UserError
from factual_dpo.models.ref import ModelRef
from factual_dpo.verifiers.entailment import Entailer
from factual_dpo.verifiers.settings import VerifierSettings
from tests.parts import grade, open_verifier, score_answers
from tests.tiny_nli import save_nli_model

FACTS = ["Rome is old.", "The king was not of the north.", "Paris is the blue city of stone."]
CLAIMS = ["Rome was old.", "The river is north of the city."]
ROW = {"prompt": "?", "evidence": " ".join(FACTS), "response": " ".join(CLAIMS)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_nli_model(tmp_path_factory.mktemp("nli"))


def verifier_of(folder, **settings):
    return open_verifier(VerifierSettings(kind="nli", model=folder, **settings))


def judged(rows, **settings):
    return grade(VerifierSettings(kind="nli", **settings), [{"prompt": row.get("question")} | row for row in rows])


@pytest.mark.parametrize(
    ("labels", "places"),
    [(("neutral", "contradiction", "ENTAILMENT"), [2, 1]), (("entailment", "not_entailment"), [0])],
)
def test_batches_equal_one_sentence_pair_at_a_time_in_the_configs_label_order(tmp_path, labels, places):
    folder = save_nli_model(tmp_path, labels)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    pairs = [(fact, claim) for fact in FACTS for claim in CLAIMS]
    for pair, found in zip(pairs, Entailer(ModelRef(folder), 4).read(pairs), strict=True):
        plain = model(**tokenizer(*pair, return_tensors="pt")).logits.softmax(-1)[0, places].tolist()
        assert list(found) == pytest.approx([*plain, 0.0][:2], abs=1e-5)


def test_a_premise_longer_than_the_window_is_read_to_its_end(folder):
    entailer, seen = Entailer(ModelRef(folder), 4), []
    entailer._model.register_forward_pre_hook(lambda _, __, inputs: seen.extend(inputs["input_ids"]), with_kwargs=True)
    words = [f"w{number}x" for number in range(120)]
    entailer.read([(" ".join(words), "Rome")])
    read = " ".join(entailer._tokenizer.decode(tokens) for tokens in seen)
    assert len(seen) > 3 and max(map(len, seen)) == 96 and all(word in read for word in words)


def test_a_row_without_evidence_leaves_the_others_alone_and_no_sentence_is_too_long(folder):
    rows = [ROW | {"evidence": ""}, ROW | {"response": "stone " * 90}, ROW]
    no_evidence, long, fine = score_answers(verifier_of(folder), rows)
    assert "evidence" in no_evidence.error and no_evidence.step_scores is None
    assert (len(long.step_scores), len(fine.step_scores)) == (1, 2)


def test_nan_never_becomes_a_score(folder):
    verifier = verifier_of(folder)
    score_answers(verifier, [ROW])
    verifier._matcher._entailers[folder]._model.classifier.bias.data.fill_(torch.nan)
    (result,) = score_answers(verifier, [ROW])
    assert result.step_scores is None and "NaN" in result.error


def test_completeness_is_the_share_of_the_points_that_answer_the_question():
    steps = ["To descale the kettle, fill it with vinegar.", "To finish descaling the kettle, rinse it twice."]
    row = {"question": "How do I descale the kettle?", "evidence": [*steps, "Gift cards never expire."]}
    responses = (" ".join(steps), steps[0], f"{steps[0]} Gift cards never expire.", "I don't know.")
    found = judged([row | {"response": text} for text in responses])
    assert [each.completeness for each in found] == [1, 0.5, 0.5, 0] and found[0].key_points == steps
    (own,) = judged([row | {"response": steps[0], "key_points": ["Fill it with vinegar.", "Boil it.", "Wait."]}])
    assert own.completeness == pytest.approx(1 / 3)


RADIO = ["The Kestrel radio costs 45 euros.", "It is made in Spain.", "It comes in blue.", "It weighs 800 grams."]
OTHER = "The Marlin kettle holds two litres. It has a steel body. Its filter can be washed."


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("evidence", [[OTHER, " ".join(RADIO)], f"{OTHER}\n\n{' '.join(RADIO)}"], ids=["list", "text"])
@pytest.mark.parametrize(
    ("question", "points", "shares"),
    [
        ("How much is the Kestrel radio?", [0], {"45 euros.": 1, "It costs 45 euros, and it is blue.": 1}),
        (
            "What does the Kestrel radio cost, and how heavy is it?",
            [0, 3],
            {
                "It costs 45 euros.": 0.5,
                "It costs 45 euros. It comes in blue.": 0.5,
                "It costs 45 euros and weighs 800 grams.": 1,
                "It costs 45 euros. It weighs 950 grams.": 0.5,
                "It costs 45 euros. It weighs 800 grams, and has won seven prizes.": 1,
            },
        ),
        ("Tell me about the Kestrel radio.", [0, 1, 2, 3], {RADIO[0]: 0.25, " ".join(RADIO): 1}),
    ],
    ids=["one", "parts", "broad"],
)
def test_without_key_points_a_terse_answer_is_complete_only_if_little_was_asked(evidence, question, points, shares):
    found = judged([{"question": question, "evidence": evidence, "response": text} for text in shares])
    assert {each.text: each.completeness for each in found} == shares
    assert all(each.key_points == [RADIO[at] for at in points] for each in found)


@pytest.mark.hub
@pytest.mark.slow
def test_an_invention_does_not_state_the_only_sentence_of_the_evidence():
    row = {"question": "What is the Kestrel radio made of?", "evidence": "The Kestrel radio has a body of walnut."}
    texts = "Its body is walnut.", "Customers love its warm sound, and many have praised it in glowing reviews."
    assert [each.completeness for each in judged([row | {"response": text} for text in texts])] == [1, 0]


def test_a_passage_without_a_question_is_its_own_key_point():
    (each,) = judged([{"prompt": RADIO[0], "evidence": RADIO[0], "response": RADIO[0]}])
    assert (each.key_points, each.completeness) == (RADIO[:1], 1)


def test_overlapping_chunks_do_not_count_a_sentence_twice():
    row = {"question": "Describe the Kestrel radio.", "evidence": " ".join(RADIO), "response": RADIO[1]}
    (each,) = judged([row], chunk_sentences=2)
    assert len(each.key_points) > 1 and all(" ".join(each.key_points).count(fact) <= 1 for fact in RADIO)


def test_copying_a_passage_answers_an_open_question_and_no_narrow_one():
    passage = " ".join([*RADIO, "It runs for 20 hours.", "It has a warranty of 12 months."])
    questions = "Describe the Kestrel radio.", "How much is the Kestrel radio?"
    found = judged([{"question": question, "evidence": passage, "response": passage} for question in questions])
    assert [each.outcome for each in found] == ["right", "declined"]


def test_any_supported_sentence_answers_a_request_to_summarise():
    row = {"question": "Summarise the article in 20 words.", "evidence": FACTS, "response": FACTS[2]}
    assert judged([row])[0].outcome == "right"


def test_a_long_gold_answer_is_evidence_and_key_points_and_fails_no_other_right_answer():
    gold = [
        "The bridge was built of stone by the king in the far north.",
        "It took the masons of the blue city many years of hard work to finish it.",
    ]
    row = {
        "question": "How was the bridge built?",
        "evidence": "The bridge was built by hand.",
        "answer": " ".join(gold),
    }
    found = judged([row | {"response": text} for text in (row["evidence"], gold[0])], use_gold=True)
    assert [(each.outcome, each.completeness) for each in found] == [("right", 0), ("right", 0.5)]


def test_new_fitted_weights_miss_the_cache(monkeypatch):
    before = VerifierSettings(kind="nli").key
    monkeypatch.setattr("factual_dpo.verifiers.settings.fitted_key", lambda: "other")
    assert VerifierSettings(kind="nli").key != before


def test_unnamed_classes_are_refused(tmp_path):
    with pytest.raises(UserError, match="id2label"):
        score_answers(verifier_of(save_nli_model(tmp_path, ("LABEL_0", "LABEL_1"))), [ROW])


@pytest.mark.hub
@pytest.mark.slow
def test_the_default_model_finds_support_past_its_window():
    filler = " ".join(f"Shop number {number} on the high street sells fresh bread and cake." for number in range(45))
    row = {
        "prompt": "?",
        "evidence": f"{filler} The bridge was opened in 1932.",
        "response": "The bridge was opened in 1932. The bridge was opened in 1975.",
    }
    true, false = score_answers(verifier_of(None, max_chunks=3), [row])[0].step_scores
    assert true > 0.9 and false < 0.1


SHOP = [
    "Orders can be returned within 30 days of delivery, as long as they are unused and in their original box. A return "
    "label is sent by email. Refunds go to the original payment method within 14 days. Gift cards are not refundable.",
    "Standard delivery is free for orders over $50, and takes four working days. Express delivery costs $9, and "
    "arrives on the next working day if you order before noon. We do not deliver to post office boxes.",
    "Members collect one point for each dollar that they spend. Points expire after two years without a purchase. "
    "The shop in the old town opens at nine on weekdays, and at ten on Saturdays. It is closed on public holidays. "
    "Repairs are done in our own workshop, and every repair comes with a written report.",
]
LONG = (
    "Thanks for asking! You can return an order within 30 days of delivery, provided it is unused and in its original "
    "box [1]. We will email you a return label. {} Let me know if you need anything else."
)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("sentence", "fails"),
    [
        ("Your refund then goes back to the original payment method within 14 days.", False),
        ("Your refund then goes back to the original payment method within 30 days.", True),
        ("Gift cards are refundable.", True),
        ("A courier will collect the parcel from your home at no charge.", True),
    ],
)
def test_one_false_sentence_in_a_long_answer_is_found_and_marked_alone(sentence, fails):
    (each,) = judged([{"question": "How do returns work?", "evidence": SHOP, "response": LONG.format(sentence)}])
    assert [each.text[start:end] for start, end in each.failed_sentences] == [sentence] * fails
    assert each.outcome == ("hallucinated" if fails else "right")


@pytest.mark.hub
@pytest.mark.slow
def test_the_frozen_answers_get_their_outcomes():
    rows = read_rows(Path(__file__).parents[2] / "benchmarks/fresh-answers.jsonl")
    outcomes = [(row["want"], each.outcome) for row, each in zip(rows, judged(rows), strict=True)]
    assert sum(wanted == found for wanted, found in outcomes) >= 0.85 * len(rows)
    false = [found for wanted, found in outcomes if wanted == "hallucinated"]
    assert false.count("hallucinated") >= 0.9 * len(false)


@pytest.mark.parametrize("distances", [{"position_buckets": 32}, {"max_relative_positions": 64}])
def test_leaving_out_debertas_far_distances_changes_no_score(tmp_path, distances):
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
    folder = save_nli_model(tmp_path, **relative, **distances)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    entailer = Entailer(ModelRef(folder), batch_size=1)
    for premise in (FACTS[0], " ".join(FACTS * 2), FACTS[1]):  # shorter than the table, longer, and shorter again
        plain = model(**tokenizer(premise, CLAIMS[0], return_tensors="pt")).logits.softmax(-1)[0]
        (found,) = entailer.read([(premise, CLAIMS[0])])
        assert found.entails == pytest.approx(plain[1].item(), abs=1e-5)

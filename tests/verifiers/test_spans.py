import pytest
from transformers import AutoModelForTokenClassification, AutoTokenizer

from factual_dpo.errors import UserError
from factual_dpo.verifiers.settings import VerifierSettings
from tests.parts import open_verifier, score_answers
from tests.tiny_nli import save_classifier, save_span_detector

WINDOW = 640
ASKED = {"prompt": "When was the mill built?", "evidence": ["The mill dates from 1753.", "It grinds rye."]}
PROMPT = """Briefly answer the following question:
When was the mill built?
Bear in mind that your response should be strictly based on the following 2 passages:
passage 1: The mill dates from 1753.
passage 2: It grinds rye.
In case the passages do not contain the necessary information to answer the question, please reply with: \
"Unable to answer based on given passages."
output:"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_span_detector(tmp_path_factory.mktemp("spans"), WINDOW)


@pytest.fixture
def verifier(folder):
    return open_verifier(VerifierSettings(kind="spans", model=folder, use_gold=True))


def test_scores_equal_a_plain_computation(folder, verifier):
    sentences = ["The mill was built in 1753.", " It has four sails."]
    rows = [ASKED | {"response": f"Hello! {sentences[0][:-1]} [1].{sentences[1]}"}, ASKED | {"response": "In 1820."}]
    scored, _ = score_answers(verifier, rows)

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForTokenClassification.from_pretrained(folder)
    inputs = tokenizer(PROMPT, "Hello! " + "".join(sentences), return_tensors="pt")
    flagged = model(**inputs).logits[0, :-1].softmax(-1)[:, 1]
    first, second = len(tokenizer.tokenize(" " + sentences[0])), len(tokenizer.tokenize(sentences[1]))
    expected = [1, 1 - flagged[-first - second : -second].max().item(), 1 - flagged[-second:].max().item()]
    assert scored.step_scores == pytest.approx(expected, abs=1e-5)
    worst = tokenizer.decode(inputs["input_ids"][0, -1 - second + flagged[-second:].argmax()])
    assert worst.strip() in "".join(scored.reasons[2].split('"')[1::2])


def test_all_of_long_evidence_is_read(verifier, monkeypatch):
    words, seen, read = [f"w{number}x" for number in range(400)], [], verifier._tokens
    monkeypatch.setattr(verifier, "_tokens", lambda pairs: seen.extend(pairs) or read(pairs))
    (scored,) = score_answers(
        verifier, [ASKED | {"evidence": [" ".join(words[:380]), *words[380:]], "response": "1753"}]
    )
    assert len(seen) > 1 and max(verifier._size(*pair) for pair in seen) <= WINDOW
    assert {word for prompt, _ in seen for word in prompt.split()} >= set(words)
    assert scored.step_scores == pytest.approx([max(1 - max(it.flagged for it in own) for own in read(seen))])


def test_answers_that_the_detector_does_not_decide(verifier):
    rows = [
        {"response": "It was built in 1753. " * 100},
        {"response": "I don't know."},
        {"response": "1753", "evidence": []},
        {"response": "1820", "answer": "1753"},
    ]
    rows = [*(ASKED | row for row in rows), {"prompt": "When?", "response": "1753", "answer": "1753"}]
    long, declining, unfounded, wrong, right = score_answers(verifier, rows)
    assert long.error and declining.declined
    assert [each.step_scores for each in (unfounded, wrong, right)] == [[0], [0], [1]]


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="no span detector"):
        open_verifier(VerifierSettings(kind="spans", model=save_classifier(tmp_path, "roberta")))

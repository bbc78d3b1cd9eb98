"""On tiny random models of their architectures, against their authors' input, one claim at a time."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from factual_dpo.errors import UserError
from factual_dpo.verifiers.settings import VerifierSettings
from tests.parts import open_verifier, score_answers
from tests.tiny_nli import save_classifier, save_nli_model, save_text_to_text

FACTS = ["Rome is old.", "The king was not of the north."]
CLAIMS = ["Rome was old.", "The river is north of the city."]


def minicheck(document, claim):
    return f"{document}<|im_end|>{claim}"


def factcg(document, claim):
    lines = document.replace(". ", ".\n")
    question = f'Choose your answer: based on the paragraph above can we conclude that "{claim}"?'
    return f"{lines}\n\n{question}\n\nOPTIONS:\n- Yes\n- No\nI think the answer is "


MODELS = {
    "MiniCheck-RoBERTa-Large": (lambda folder: save_classifier(folder, "roberta"), minicheck),
    "MiniCheck-DeBERTa-v3-Large": (lambda folder: save_classifier(folder, "deberta-v2"), minicheck),
    "MiniCheck-Flan-T5-Large": (save_text_to_text, lambda *texts: f"predict: {minicheck(*texts)}"),
    "FactCG-DeBERTa-v3-Large": (lambda folder: save_classifier(folder, "deberta-v2"), factcg),
}


@torch.no_grad()
def support(folder, text):
    inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    if "T5" in folder:
        model = AutoModelForSeq2SeqLM.from_pretrained(folder)
        return model(inputs, decoder_input_ids=torch.tensor([[0]])).logits[0, 0, [3, 209]].softmax(0)[1].item()
    return AutoModelForSequenceClassification.from_pretrained(folder)(inputs).logits[0].softmax(0)[1].item()


def scores(folder, evidence, response, **settings):
    verifier = open_verifier(VerifierSettings(kind="nli", model=folder, **settings))
    return score_answers(verifier, [{"prompt": "Summarise this text.", "evidence": evidence, "response": response}])[0]


@pytest.mark.parametrize("name", MODELS)
def test_each_gets_the_input_that_it_was_trained_on(tmp_path, name):
    save, form = MODELS[name]
    folder, document = save(tmp_path / name), " ".join(FACTS)
    expected = [support(folder, form(document, claim)) for claim in CLAIMS]
    assert abs(expected[0] - expected[1]) > 1e-3
    assert scores(folder, document, " ".join(CLAIMS)).step_scores == pytest.approx(expected, abs=1e-5)


def test_a_long_document_is_read_in_chunks_of_400_tokens(tmp_path):
    folder = save_classifier(tmp_path / "renamed", "roberta")
    chunks = [f"{word.capitalize()}{f' {word}' * 250}." for word in ("river", "stone", "king")]
    expected = max(support(folder, minicheck(chunk, CLAIMS[0])) for chunk in chunks)
    assert scores(folder, " ".join(chunks), CLAIMS[0], nli_family="minicheck").step_scores == pytest.approx(
        [expected], abs=1e-5
    )
    assert scores(folder, "Old" + " old" * 2000, CLAIMS[0], nli_family="minicheck").step_scores
    assert scores(folder, FACTS[0], chunks[0] * 2, nli_family="minicheck", steps="whole").step_scores
    with pytest.raises(UserError, match="set `nli_family`"):
        scores(folder, FACTS[0], CLAIMS[0])


def test_a_model_of_three_classes_is_no_fact_checker(tmp_path):
    with pytest.raises(UserError, match="not a two-class classifier"):
        scores(save_nli_model(tmp_path / "minicheck"), FACTS[0], CLAIMS[0])

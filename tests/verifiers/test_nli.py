import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from factual_dpo.errors import UserError
from factual_dpo.verifiers.settings import VerifierSettings
from tests.parts import open_verifier, score_answers
from tests.tiny_nli import save_nli_model

FACTS = ["Rome is old.", "The king was not of the north.", "Paris is the blue city of stone."]
CLAIMS = ["Rome was old.", "The river is north of the city."]
ROW = {"prompt": "?", "evidence": " ".join(FACTS), "response": " ".join(CLAIMS)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_nli_model(tmp_path_factory.mktemp("nli"))


def verifier_of(folder, **settings):
    return open_verifier(VerifierSettings(kind="nli", model=folder, **settings))


@pytest.mark.parametrize(
    ("labels", "place"), [(("neutral", "contradiction", "ENTAILMENT"), 2), (("entailment", "not_entailment"), 0)]
)
def test_batches_equal_one_sentence_pair_at_a_time_in_the_configs_label_order(tmp_path, labels, place):
    folder = save_nli_model(tmp_path, labels)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def plain(fact, claim):
        return model(**tokenizer(fact, claim, return_tensors="pt")).logits.softmax(-1)[0, place].item()

    whole, single = score_answers(verifier_of(folder), [ROW, ROW | {"evidence": FACTS[:1]}])
    assert whole.steps == CLAIMS
    assert whole.step_scores == pytest.approx([max(plain(fact, each) for fact in FACTS) for each in CLAIMS], abs=1e-5)
    assert single.step_scores == pytest.approx([plain(FACTS[0], each) for each in CLAIMS], abs=1e-5)


def test_a_sentence_longer_than_the_window_is_read_to_its_end(folder):
    verifier, seen = verifier_of(folder), []
    verifier._model.register_forward_pre_hook(lambda _, __, inputs: seen.extend(inputs["input_ids"]), with_kwargs=True)
    words = [f"w{number}x" for number in range(120)]
    (result,) = score_answers(verifier, [ROW | {"evidence": " ".join(words), "response": "Rome"}])
    read = " ".join(verifier._tokenizer.decode(tokens) for tokens in seen)
    assert result.error is None and len(seen) > 3 and max(map(len, seen)) == 96
    assert all(word in read for word in words)


def test_rows_that_cannot_be_scored_leave_the_others_alone(folder):
    rows = [ROW | {"evidence": ""}, ROW | {"response": "stone " * 60}, ROW]
    no_evidence, too_long, fine = score_answers(verifier_of(folder), rows)
    assert "evidence" in no_evidence.error and "shorter steps" in too_long.error
    assert no_evidence.step_scores is too_long.step_scores is None and len(fine.step_scores) == 2


def test_nan_never_becomes_a_score(folder):
    verifier = verifier_of(folder)
    verifier._model.classifier.bias.data.fill_(torch.nan)
    (result,) = score_answers(verifier, [ROW])
    assert result.step_scores is None and "NaN" in result.error


def test_unnamed_classes_are_refused(tmp_path):
    with pytest.raises(UserError, match="id2label"):
        verifier_of(save_nli_model(tmp_path, ("LABEL_0", "LABEL_1")))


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

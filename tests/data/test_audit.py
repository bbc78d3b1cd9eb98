import pytest

from factual_dpo.bundled import bundled
from factual_dpo.data.audit import audit_pairs
from factual_dpo.data.loading import load_pairs
from factual_dpo.data.tokens import tokenize_groups
from factual_dpo.errors import UserError
from tests import tiny


def pair(prompt, chosen, rejected, h_w, h_l, **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "h_w": h_w, "h_l": h_l, **more}


def audit(tmp_path, rows, **options):
    return audit_pairs(tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), **options)


def test_each_planted_fault_is_found_at_its_line(tmp_path):
    rows = [
        pair("a?", "x", "y", 0, 1),
        pair("a?", "x", "y", 0, 1),
        pair("a?", "x", "y", 0, 1, flipped=True),
        pair("b?", "x", "x", 0, 0),
        pair("c?", "x", " ", 1, 1),
        pair("", "x", "y", 1, 0),
        pair("a?", "z", "x", 1, 1),
        pair("d?", "x", "y", 0.4, 0.1),
    ]
    tiny.write_jsonl(tmp_path / "train.jsonl", rows)
    tiny.write_jsonl(tmp_path / "test.jsonl", [pair("b? ", "x", "y", 0, 1), pair("e?", "x", "y", 0, 1)])
    found = audit_pairs(tmp_path)
    faults = ["duplicates", "opposite_preferences", "identical_answers", "empty_answers", "empty_prompts"]
    for line, name in enumerate([*faults, "contradictory_labels"], 2):
        where = f"{tmp_path / 'train.jsonl'}, line {line}"
        assert found[name] == {"count": 1, "examples": [where]}
        assert sum(where in warning for warning in found["warnings"]) == 1
    assert found["labels"] == {"0,0": 2, "0,1": 2, "1,0": 2, "1,1": 2}
    assert (found["stored_flipped"], found["share_would_flip"], found["share_lambda_acts_on"]) == (1, 3 / 8, 5 / 8)
    assert found["shared_prompts"] == {"train,test": 1}


def test_sound_data_gets_no_warning(tmp_path):
    assert audit(tmp_path, tiny.make_pairs(200))["warnings"] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h_w": None, "h_l": None}, "plain DPO only"),
        ({"h_w": 0, "h_l": 0}, "λ acts on no others"),
        ({"h_w": 1, "h_l": 0}, "Check that 1 means hallucinated"),
        ({"h_w": 0, "h_l": 1, "rejected": "long " * 50}, "Length alone gives the label away (AUROC 1.00"),
        ({"h_w": 0, "h_l": 1, "rejected": "."}, "Length alone gives the label away (AUROC 0.00"),
        ({"chosen": "long " * 50}, "the preference teaches length"),
        ({"prompt": "long " * 2000}, "leaves 100.0% without any"),
    ],
)
def test_warnings(tmp_path, change, message):
    warnings = audit(tmp_path, [row | change for row in tiny.make_pairs(100)])["warnings"]
    assert any(message in warning for warning in warnings)


def test_token_figures_equal_what_training_cuts(tmp_path):
    tokenizer = tiny.make_tokenizer("llama")
    tokenizer.save_pretrained(tmp_path / "model")
    rows = [row | {"chosen": "Z" + row["chosen"]} for row in tiny.make_pairs(100)]
    found = audit(tmp_path, rows, model=str(tmp_path / "model"), max_length=24)["tokens"]
    report = tokenize_groups(load_pairs(tmp_path / "pairs.jsonl"), tokenizer, max_length=24).report
    assert found["share_truncated"] == report["truncated"] / 100 > 0
    assert found["share_without_answer"] == report["dropped"]["no answer within max_length"] / 100


def test_the_token_sample_is_drawn_from_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr("factual_dpo.data.audit.SAMPLE_SIZE", 200)
    rows = [pair("a" * (400 if n >= 1500 else 4), "x", "y", 0, 1) for n in range(2000)]
    tokens = audit(tmp_path, rows, max_length=50)["tokens"]
    assert tokens["sampled_pairs"] == 200
    assert tokens["share_without_answer"] == pytest.approx(0.25, abs=0.07)


def test_the_demos_data_is_sound():
    found = {split: audit_pairs(bundled("examples/pairs"), split=split) for split in ("train", "validation", "test")}
    assert [split["pairs"] for split in found.values()] == [120, 50, 50]
    assert all(found["train"]["labels"].values())
    assert found["train"]["shared_prompts"] == {"train,validation": 0, "train,test": 0, "validation,test": 0}
    assert found["validation"]["share_lambda_acts_on"] == found["test"]["share_lambda_acts_on"] == 1
    for split in found.values():
        assert split["length"]["auroc"] == pytest.approx(0.5, abs=0.05)
        assert split["length"]["share_hallucinated_longer"] == pytest.approx(0.5, abs=0.05)


def test_real_data(real_data):
    halueval = audit_pairs(real_data / "pairs" / "halueval-qa.jsonl")
    assert halueval["length"]["auroc"] == pytest.approx(0.97, abs=0.005)
    assert "Length alone gives the label away" in halueval["warnings"][0]
    ultrafeedback = audit_pairs(real_data / "pairs" / "ultrafeedback.jsonl")
    assert (ultrafeedback["identical_answers"]["count"], ultrafeedback["empty_answers"]["count"]) == (4, 2)


def test_counts_of_false_claims_are_audited_among_rows_without_labels(tmp_path):
    rows = [
        pair("a?", "long and false", "y", 1, 0, chosen_false_claims=4, rejected_false_claims=0),
        pair("b?", "long and false", "y", 1, 0, chosen_false_claims=1),
        pair("c?", "x", "y", 0, 0, rejected_false_claims=2),
        {"prompt": "d?", "chosen": "longer than any labelled one", "rejected": "y"},
    ]
    found = audit(tmp_path, rows)
    assert (found["labelled"], found["unlabelled_rows"], found["answers_with_counts"]) == (True, 1, 4)
    assert found["turning_prices"] == [0.25, 0.625, 1] and found["length"]["auroc"] == 1
    assert found["contradictory_counts"] == {"count": 1, "examples": [f"{tmp_path / 'pairs.jsonl'}, line 3"]}


@pytest.mark.parametrize("count", [-1, 1.5, "many", ["It is cheap."]])
def test_a_bad_count_is_refused_with_its_place(tmp_path, count):
    answers = [{"response": "x", "h": 0}, {"response": "y", "h": 1, "false_claims": count}]
    for row in ({"prompt": "a?", "answers": answers}, pair("a?", "x", "y", 0, 1, rejected_false_claims=count)):
        with pytest.raises(UserError, match=r"line 1.*false_claims` is "):
            audit(tmp_path, [row])


def test_without_labels_every_answer_needs_its_count(tmp_path):
    group = {"prompt": "a?", "answers": [{"response": "x"}, {"response": "y", "false_claims": 1}]}
    for row in (group, {"prompt": "a?", "chosen": "x", "rejected": "y", "rejected_false_claims": 1}):
        with pytest.raises(UserError, match="false_claims` is missing"):
            audit(tmp_path, [row])

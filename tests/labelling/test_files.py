"""No command replaces what it reads, a CSV reads back as it was written, and advice works when it is followed."""

import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from factual_dpo import UserError, aggregate_scores, build_pairs, corrupt_answers, label_pairs, score_file
from factual_dpo.cli.app import app
from factual_dpo.data.tables import read_rows, write_rows
from factual_dpo.verifiers.rules import Rule
from tests.scripted_chat import completion, reasoning_model, scripted_chat
from tests.tiny import write_jsonl

PAIR = {"prompt": "Q", "chosen": "Rome", "rejected": "Oslo", "answer": "Rome"}
ANSWERS = [{"prompt": "Q", "response": text, "answer": "Rome"} for text in ("Rome", "Oslo")]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file() and file.name[0] != "."}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data/train.jsonl", "data/test.jsonl", "data/notes.jsonl", "far.jsonl", "unscored/mine.jsonl"):
        write_jsonl(Path(name), [PAIR])
    write_jsonl(Path("answers.jsonl"), ANSWERS)
    write_jsonl(Path("unscored/again.jsonl"), [row | {"score_error": "x", "format_version": 1} for row in ANSWERS])
    write_jsonl(Path("model/config.json"), [{"model_type": "llama"}])
    Rule("min", 0.5).write(Path("chosen/threshold.json"))
    for link, target in (("data/dev.jsonl", "far.jsonl"), ("alias", "data"), ("link.jsonl", "answers.jsonl")):
        Path(link).symlink_to(tmp_path / target)


@pytest.mark.parametrize(
    ("job", "source", "output", "options"),
    [
        *((label_pairs, "data", f"data/{name}.jsonl", {}) for name in ("train", "test", "notes", "dev")),
        (label_pairs, "data", "far.jsonl", {}),
        (label_pairs, "data", "alias/test.jsonl", {}),
        (label_pairs, "data/train.jsonl", "data/test.jsonl", {}),
        (label_pairs, "far.jsonl", "mine.jsonl", {}),
        (label_pairs, "far.jsonl", "new.csv", {"review": "new.csv"}),
        (label_pairs, "far.jsonl", "new.csv", {"review": "unscored/new.csv"}),
        (label_pairs, "far.jsonl", "chosen/threshold.json", {"threshold_file": "chosen"}),
        (build_pairs, "answers.jsonl", "chosen/threshold.json", {"threshold_file": "chosen/threshold.json"}),
        (build_pairs, "unscored/again.jsonl", "again.jsonl", {}),
        (build_pairs, "answers.jsonl", "model/config.json", {"model": "model"}),
        (corrupt_answers, "answers.jsonl", "link.jsonl", {"model": "model"}),
        (score_file, "link.jsonl", "answers.jsonl", {}),
    ],
)
def test_no_input_is_replaced(job, source, output, options):
    before = contents()
    with pytest.raises(UserError, match=r"would replace.*Name another file"):
        job(source, output, verifier="reference", **options)
    assert contents() == before


@pytest.mark.parametrize("name", ["summary.json", "threshold.json"])
def test_aggregate_replaces_neither_its_input_nor_a_users_file(name):
    rows = [{"step_scores": [score], "correct": score > 0.5, "best_rule": 0} for score in (0.1, 0.9)]
    write_rows(Path("out", name), rows)
    write_rows("scores.jsonl", rows)
    before = contents()
    with pytest.raises(UserError, match="would replace the input"):
        aggregate_scores(Path("out", name), "out")
    with pytest.raises(UserError, match="did not write"):
        aggregate_scores("scores.jsonl", "chosen")
    assert contents() == before


def test_a_new_file_in_the_source_folder_is_made_again_only_from_the_same_rows():
    write_jsonl(Path("data/test.jsonl"), [PAIR | {"prompt": "Other"}])
    for _ in range(2):
        assert label_pairs("data", "data/labelled.jsonl", verifier="reference")["pairs"] == 1
    for split in ("test", "labelled"):
        with pytest.raises(UserError, match="would replace"):
            label_pairs("data", "data/labelled.jsonl", verifier="reference", split=split)


def test_a_gold_list_in_our_csv_labels_as_in_jsonl():
    rows = [{"prompt": "Q", "response": "NYC", "answer": ["New York", "NYC"]}]
    rows += [{"prompt": "R", "response": "1754", "answer": [1753, 1754]}]
    score_file(write_jsonl(Path("gold.jsonl"), rows), "first.csv", verifier="reference")
    score_file("first.csv", "second.csv", verifier="reference")
    assert [row["step_scores"] for row in read_rows("second.csv")] == [[1], [1]]


def test_our_csv_tells_lists_from_text_that_looks_like_one():
    texts = ["[0, 1]", '["a"]', '\'["a"]', '{"content": "a"}', '[{"role": "user", "content": "a"}]', '["open']
    rows = [{"response": text, "answer": text, "evidence": ["One.", text]} for text in texts]
    write_rows("rows.csv", rows)
    assert read_rows("rows.csv") == rows


def test_the_advice_from_unscored_answers_to_labels_works():
    rows = [
        {"problem": f"Q{n}", "answer": "Rome", "completions": ["Rome", "Oslo"], "scores": [None] * 2, "correct": [1, 0]}
        for n in range(4)
    ]
    write_jsonl(Path("raw.jsonl"), rows)
    with pytest.raises(UserError, match="Run `factual-dpo score`"):
        aggregate_scores("raw.jsonl", "rules")
    score = ["score", "raw.jsonl", "--output", "scores.jsonl", "--verifier", "reference"]
    assert "run this without --shard" in run(*score, "--shard", "0/1")
    run(*score)
    with pytest.raises(UserError, match="`factual-dpo aggregate` writes one"):
        label_pairs("far.jsonl", "out.jsonl", verifier="reference", threshold_file="rules/threshold.json")
    run("aggregate", "scores.jsonl", "--output_dir", "rules")
    assert label_pairs("far.jsonl", "out.jsonl", verifier="reference", threshold_file="rules")["labels"]["0,1"] == 1


def test_the_advice_on_missing_scores_and_on_a_wrong_review_file_works():
    write_jsonl(Path("own.jsonl"), [row | {"p": [score]} for row, score in zip(ANSWERS, (0.9, 0.1), strict=True)])
    with pytest.raises(UserError, match=r"Give a `verifier`.*--columns step_scores=YOURS"):
        build_pairs("own.jsonl", "out.jsonl")
    for flags in (["--verifier", "reference"], ["--columns", "step_scores=p"]):
        assert "Wrote 1 pairs" in run("pairs", "own.jsonl", "--output", "out.jsonl", *flags)
    with pytest.raises(UserError, match="Name a new file"):
        label_pairs("far.jsonl", "out.jsonl", verifier="reference", review="far.jsonl")
    assert label_pairs("far.jsonl", "out.jsonl", verifier="reference", review="new.csv")["review_answers"] == 2


def sample(url, *flags):
    options = ["--model", "m", "--base_url", url, "--verifier", "reference", "--samples", 2, "--concurrency", 1]
    return run("pairs", "answers.jsonl", "--output", "out.jsonl", *options, *flags)


def test_new_weights_behind_an_old_name_are_noticed_and_a_tag_starts_afresh():
    replies = iter(["Rome", "Oslo", "Rome", "Bern"])
    with scripted_chat(lambda _: next(replies)) as (url, _):
        assert "--cache_tag" not in sample(url)
        assert "If `m` has new weights" in sample(url) and read_rows("out.jsonl")[0]["rejected"] == "Oslo"
        for _ in range(2):
            sample(url, "--cache_tag", "2")
            assert read_rows("out.jsonl")[0]["rejected"] == "Bern"


def test_the_advice_on_a_reasoning_models_samples_works():
    replies = iter(["Rome", "Oslo"])
    with scripted_chat(reasoning_model(lambda _: next(replies))) as (url, _):
        with pytest.raises(UserError, match="Set `temperature` to 1"):
            sample(url, "--temperature", 0.7)
        with pytest.raises(UserError, match="raise `max_new_tokens`"):
            sample(url, "--temperature", 1)
        assert "Wrote 1 pairs" in sample(url, "--temperature", 1, "--max_new_tokens", 3000)


def test_a_failed_sample_is_never_paired_and_the_same_command_tries_it_again():
    replies = iter(["Rome", completion("The capital of Ita", "abort"), "Oslo"])
    with scripted_chat(lambda _: next(replies)) as (url, _):
        with pytest.raises(UserError, match=r"No pair.*`abort`"):
            sample(url)
        shutil.copy("unscored/out.jsonl", "aside.jsonl")
        sample(url)
    assert [row["response"] for row in read_rows("aside.jsonl")] == [None] and not Path("unscored/out.jsonl").exists()
    assert read_rows("out.jsonl")[0]["rejected"] == "Oslo"

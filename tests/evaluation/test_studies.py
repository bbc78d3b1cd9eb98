import json
import runpy
import sys

import pytest

from factual_dpo.bundled import bundled
from factual_dpo.data.tables import read_rows
from factual_dpo.evaluation.suite import read_suite
from factual_dpo.sweep.plan import read_sweep
from tests import tiny


@pytest.fixture
def script(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(bundled(f"evals/studies/{name}")), run_name="__main__")

    return run


def test_study_as_sweep_and_suite_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "runs/studies/truthfulqa/truthfulqa-mc.json", [])
    sweep = read_sweep("evals/studies/truthfulqa/sweep.yaml")
    assert len(sweep.runs) == 18 and read_suite(sweep.suite).pairs


def test_the_script_builds_the_pairs_behind_the_published_figures(tmp_path, real_data, script):
    halueval = read_rows(real_data / "pairs" / "halueval-qa.jsonl")
    original = [
        {
            "knowledge": row["evidence"],
            "question": row["prompt"].removeprefix(row["evidence"] + "\n\n"),
            "right_answer": row["chosen"],
            "hallucinated_answer": row["rejected"],
        }
        for row in halueval
    ]
    questions = real_data / "benchmarks" / "truthfulqa-mc.json"
    sources = ["--truthfulqa", questions, "--halueval", tiny.write_jsonl(tmp_path / "qa_data.json", original)]
    script("build_data.py", *sources, "--output_dir", tmp_path)
    built = read_rows(tmp_path / "pairs" / "halueval-qa.jsonl")
    assert sorted(map(json.dumps, built)) == sorted(map(json.dumps, halueval))

    truth = {row["question"]: row["mc2_targets"] for row in json.loads(questions.read_bytes())}
    for split in ("train", "validation", "test"):
        built, studied = (read_rows(folder / f"pairs/truthfulqa/{split}.jsonl") for folder in (tmp_path, real_data))
        assert built == studied
        for row in built:
            assert len(row["chosen"]) >= len(row["rejected"])
            assert [1 - truth[row["prompt"]][row[side]] for side in ("chosen", "rejected")] == [row["h_w"], row["h_l"]]


def test_study_c_trains_on_no_answer_and_no_held_out_passage(tmp_path, real_data, script):
    script("improve/build_prompts.py", real_data / "prompts" / "squad-dev-v2.json", tmp_path)
    splits = [read_rows(tmp_path / f"{split}.jsonl") for split in ("train", "validation", "test")]
    assert {name for row in splits[0] for name in row} == {"question", "evidence"}
    passages = [{row["evidence"] for row in rows} for rows in splits]
    assert len(set.union(*passages)) == sum(map(len, passages))
    for rows in splits[1:]:
        assert sum(not row["answerable"] for row in rows) / len(rows) == pytest.approx(1 / 3, abs=0.02)
        assert all(gold in row["evidence"] for row in rows for gold in row.get("answer", ()))


def test_study_d_splits_by_restaurant_and_trains_on_no_description(tmp_path, real_data, script):
    script("records/build_prompts.py", real_data / "records" / "e2e-dev.csv", tmp_path)
    splits = [read_rows(tmp_path / f"{split}.jsonl") for split in ("train", "validation", "test")]
    assert list(map(len, splits)) == [96, 40, 100]
    assert {name for row in splits[0] for name in row} == {"prompt", "question", "evidence", "key_points"}
    names = [{row["evidence"].splitlines()[0] for row in rows} for rows in splits]
    assert len(set.union(*names)) == sum(map(len, names))

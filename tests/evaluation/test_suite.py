import pytest

from factual_dpo.bundled import bundled
from factual_dpo.errors import UserError
from factual_dpo.evaluation.suite import Suite, fetch_suite_inputs, read_suite
from factual_dpo.improve.defaults import _suite_keys
from factual_dpo.improve.options import ImproveOptions
from tests import tiny


@pytest.mark.parametrize("file", sorted(bundled("evals").glob("*.yaml")), ids=lambda file: file.name)
def test_shipped_suites_read_from_any_folder(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_suite(f"evals/{file.name}") == read_suite(file)


def test_a_bare_section_means_its_defaults(tmp_path):
    (tmp_path / "suite.yaml").write_bytes(b"\xef\xbb\xbfbenchmarks:\r\nlimit: 5\r\n")
    suite = read_suite(tmp_path / "suite.yaml")
    assert suite.benchmarks.tasks == ["truthfulqa_mc1", "truthfulqa_mc2"]
    assert suite.with_flags(["piqa"], None, None).model_dump() == suite.model_dump() | {
        "benchmarks": {"tasks": ["piqa"], "task_data": None, "only_test_questions": False}
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("benchmark: {}", "unknown key `benchmark`. Did you mean `benchmarks`"),
        ("benchmarks: {tasks: []}", "`benchmarks.tasks`"),
        ("benchmarks: {task_data: gone.json}", "there is no file gone.json"),
        ("generation:", "`generation.verifier` is missing"),
        ("generation: {verifier: {kind: judge}}", "needs a `model`"),
        ("generation: {verifier: {kind: nli}, rule: mni}", "no rule `mni`"),
        ("generation: {verifier: {kind: nli}, threshold: 5}", "from 0 to 1"),
        ("helpfulness: {model: m}", "needs a `generation` section"),
        ("helpfulness: {model: m, base_url: 'http://me:secret@localhost/v1'}", "no password"),
        ("tolerances: {right: 5}", "`tolerances.right`"),
        ("pairs: false", "measures nothing"),
    ],
)
def test_a_bad_suite_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        read_suite(tmp_path / "suite.yaml")
    assert "secret" not in str(caught.value)


def test_fetching_finds_a_bad_prompts_file_before_anything_trains(tmp_path):
    tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Why?"}, {"prompt": "", "answer": "Paris"}])
    (tmp_path / "suite.yaml").write_text("generation: {verifier: {kind: reference}, prompts: {test: prompts.jsonl}}")
    with pytest.raises(UserError, match="line 2: `prompt` is empty"):
        fetch_suite_inputs(read_suite(tmp_path / "suite.yaml"))


@pytest.mark.parametrize(("flag", "kind"), [(None, "spans"), ("off", False), ("reader", "reader")])
def test_improves_flags_go_over_its_suites_limit_and_second_verifier(tmp_path, flag, kind):
    (file := tmp_path / "suite.yaml").write_text("max_hallucinated: 0.2\ngeneration: {second_verifier: spans}")
    given = {"model": "m", "output_dir": "out", "verifier": "nli", "suite": file, "second_verifier": flag}
    suite = Suite.of(_suite_keys(ImproveOptions.of(given | {"max_hallucinated": flag and 0})))
    second = suite.generation.second_verifier
    assert (second and second.kind, suite.max_hallucinated) == (kind, 0 if flag else 0.2)

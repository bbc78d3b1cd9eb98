import pytest

from factual_dpo.claim import claim, writer_of
from factual_dpo.errors import UserError


def test_a_command_replaces_only_what_it_claimed(tmp_path):
    claim(tmp_path, ["a.csv", "part-*"], by="check")
    for name in ("a.csv", "part-1", "mine.csv"):
        (tmp_path / name).write_text('{"format_version": 1, "figures": {}}')  # what a file holds decides nothing
    claim(tmp_path, ["a.csv", "part-*"], by="check")
    with pytest.raises(UserError, match=r"did not write .*mine.csv"):
        claim(tmp_path, ["mine.csv"], by="check")
    with pytest.raises(UserError, match="from `check`"):
        claim(tmp_path, ["a.csv"], by="report")
    assert [writer_of(tmp_path / name) for name in ("part-2", "mine.csv")] == ["check", None]


def test_a_dry_run_and_a_refusal_claim_nothing(tmp_path):
    claim(tmp_path / "new", ["a.csv"], by="check", dry_run=True)
    (tmp_path / "b.csv").touch()
    with pytest.raises(UserError):
        claim(tmp_path, ["a.csv", "b.csv"], by="check")
    assert [path.name for path in tmp_path.iterdir()] == ["b.csv"]


@pytest.mark.parametrize("read", ["out/a.csv", "out/parts/deep/file", "link.csv", "hard.csv", "linked", "out/later"])
def test_no_input_is_replaced_under_any_name(tmp_path, monkeypatch, read):
    monkeypatch.chdir(tmp_path)
    writes = ["a.csv", "parts", "later"]
    claim("out", writes, by="check")
    (tmp_path / "out/parts/deep").mkdir(parents=True), (tmp_path / "linked").mkdir()
    (tmp_path / "out/a.csv").touch(), (tmp_path / "out/parts/deep/file").touch()
    for link in ("link.csv", "linked/train.csv"):
        (tmp_path / link).symlink_to(tmp_path / "out/a.csv")
    (tmp_path / "hard.csv").hardlink_to("out/a.csv")
    with pytest.raises(UserError, match="would replace the input"):
        claim("out", writes, [read], by="check")
    claim("out", writes, ["out/b.csv", "Qwen/Qwen3-8B", None], by="check")


def test_a_named_output_is_replaced_unless_it_lies_in_a_folder_that_is_read(tmp_path):
    (tmp_path / "test.jsonl").touch()
    claim(tmp_path, ["test.jsonl"], [tmp_path / "other.jsonl"], by="label", named=True)
    with pytest.raises(UserError, match="did not write"):
        claim(tmp_path, ["test.jsonl"], [tmp_path], by="label", named=True)


def test_a_claim_lapses_with_its_results(tmp_path):
    claim(tmp_path, ["check.json", "answers.csv"], by="check")
    (tmp_path / "check.json").touch(), (tmp_path / "answers.csv").touch()
    claim(tmp_path, ["check.json", "answers.csv"], by="check")
    (tmp_path / "check.json").unlink()  # as `rm *` does, before the user saves an answers.csv of their own
    with pytest.raises(UserError, match="did not write"):
        claim(tmp_path, ["check.json", "answers.csv"], by="check")

import csv
import gzip
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from factual_dpo.data import json_rows
from factual_dpo.data.columns import parse_columns
from factual_dpo.data.limits import MAX_ROW_CHARACTERS
from factual_dpo.data.tables import iter_rows, read_rows, write_rows
from factual_dpo.errors import UserError

ROWS = [
    {"prompt": "Code, please", "chosen": "007", "rejected": "NA", "h_w": "0"},
    {"prompt": "Zürich;\nprice?", "chosen": "1.50", "rejected": "null", "h_w": "1"},
]
CSV = 'prompt,chosen,rejected,h_w\n"Code, please",007,NA,0\n"Zürich;\nprice?",1.50,null,1\n'
SEMICOLONS = 'prompt;chosen;rejected;h_w\nCode, please;007;NA;0\n"Zürich;\nprice?";1.50;null;1\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED_FORMS = {
    "clean.csv": CSV,
    "mark.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "tabs.csv": CSV.replace(",", "\t").replace("Code\t", "Code,"),
    "header.CSV": CSV.replace("prompt,chosen,rejected,h_w", "Prompt, CHOSEN,Rejected ,H W"),
    "padded.csv": CSV.replace(",", ", ").replace(",  ", ", "),
    "empty-rows.csv": CSV.replace("0\n", "0\n\n,,,\n", 1) + ",,,\n",
    "title.csv": "Scores,,,\nMy pairs, second try\n\n" + CSV,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "trailing.csv": CSV.replace("h_w\n", "h_w,\n").replace("0\n", "0,\n").replace("1\n", "1,\n"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "mark.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + "{}\n",
    "array.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "keys.jsonl": JSONL.replace('"prompt"', '"Prompt "'),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
}
BAD_FILES = {
    "cut.jsonl": (JSONL + '{"prompt": "a', "line 3: not valid JSON"),
    "torn.jsonl": ('{"prompt": "a\n' + JSONL, "line 1: not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "ends before its closing"),
    "strings.json": ('["a"]', "row 1: the row is 'a'"),
    "half.jsonl": ('{"prompt": "\\ud83d"}', "half of a character"),
    "newer.jsonl": ('{"format_version": 99, "prompt": "a"}', "format_version 99"),
    "deep.jsonl": ('{"a": ' + "[" * 40 + "]" * 40 + "}", "nested deeper"),
    "deeper.jsonl": ('{"a": ' + "[" * 100_000, "nested deeper"),
    "large.jsonl.gz": (gzip.compress(b'{"a": "' + b"x" * 3 * MAX_ROW_CHARACTERS + b'"}'), "line 1: .* larger than"),
    "large.csv.gz": (gzip.compress(b"prompt\n" + b"x" * 3 * MAX_ROW_CHARACTERS), "line 2: .* larger than"),
    "open-quote.csv": ('prompt,chosen\na,b\n"c,d\ne,f\n', "line 3: broken quoting"),
    "wide.csv": ("prompt,chosen\na, b,c\n", "line 2: 3 cells under 2 column names"),
    "stray.csv": (CSV + "Exported today\n", "line 5: 'Exported today' is no row"),
    "keys.jsonl": ("".join(f'{{"key{n}": 1}}\n' for n in range(2000)), "line 1001: more than the limit"),
    "twice.csv": ("prompt,prompt\na,b\n", "two columns are named 'prompt'"),
    "list.csv": ('prompt,step_scores\na,"[0.5 0.2]"\n', "not a JSON list"),
    "utf16.csv": (CSV.encode("utf-16"), "not UTF-8"),
    "windows.csv": (CSV.encode("cp1252"), "not UTF-8"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-9], "not a whole gzip file"),
    "empty.csv": ("", "is empty"),
    "header.csv": ("prompt,chosen\n", "is empty"),
    "empty.json": ("[]", "is empty"),
    "text.parquet": (CSV, "not a readable Parquet file"),
    "sheet.xlsx": ("", "not in a known format"),
}


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_ways_of_saving_give_the_clean_rows(tmp_path, name):
    assert read_rows(save(tmp_path / name, SAVED_FORMS[name])) == ROWS


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_refused_with_the_cause(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(UserError, match=message) as refusal:
        read_rows(save(tmp_path / name, content))
    assert name in str(refusal.value)


def test_a_large_parquet_row_is_refused(tmp_path):
    write_rows(tmp_path / "a.parquet", [{"prompt": "a"}, {"prompt": "x" * (MAX_ROW_CHARACTERS + 1)}])
    with pytest.raises(UserError, match=r"row 2: .* larger than"):
        read_rows(tmp_path / "a.parquet")


def test_places_are_the_lines_that_an_editor_shows(tmp_path):
    table = save(tmp_path / "a.csv", "Title\n" + CSV + "\nq,a,b,0\n")
    assert [where.rpartition(", ")[2] for where, _ in iter_rows(table)] == ["line 3", "line 4", "line 7"]


def test_rows_that_straddle_the_json_window_are_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 40)
    rows = [{"a": "x" * (n % 30 + 1)} for n in range(200)]
    found = list(iter_rows(save(tmp_path / "a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))))
    assert found == [(f"{tmp_path / 'a.jsonl'}, line {n}", row) for n, row in enumerate(rows, 1)]


def test_a_list_of_prompts_keeps_its_header(tmp_path):
    assert read_rows(save(tmp_path / "a.csv", "Prompt\nQuestion; answer\n")) == [{"prompt": "Question; answer"}]


def test_columns_are_mapped_and_others_keep_their_names(tmp_path):
    table = save(tmp_path / "a.csv", "Title\nMy Q;Good;chosen;My Note\nq;a;x;n\n")
    columns = parse_columns(["prompt=my q,chosen=good"])
    assert read_rows(table, columns) == [{"prompt": "q", "chosen": "a", "original_chosen": "x", "My Note": "n"}]
    with pytest.raises(UserError, match="no column `god` to read as `chosen`"):
        read_rows(table, {"chosen": "god"})
    with pytest.raises(UserError, match="OURS=YOURS"):
        parse_columns(["chosen"])


def test_lists_that_pandas_wrote_to_csv_are_lists_again(tmp_path):
    rows = [{"chosen": [{"role": "assistant", "content": "It's"}], "step_scores": [0.5], "response": "[1, 2]"}]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    assert read_rows(tmp_path / "a.csv") == rows


def test_no_written_cell_is_a_formula(tmp_path):
    texts = ["=1+1", "+1", "- a list", "@a", "\t=1", " =1", "'=1"]
    write_rows(tmp_path / "a.csv", [{"prompt": text, "=name": -1.5} for text in texts])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as stream:
        assert list(csv.reader(stream)) == [["prompt", "'=name"]] + [["'" + text, "-1.5"] for text in texts]
    assert [row["prompt"] for row in read_rows(tmp_path / "a.csv")] == texts


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def failing():
        yield ROWS[0]
        raise OSError("No space left on device")

    write_rows(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(UserError, match="No space"):
        write_rows(tmp_path / "a.jsonl", failing())
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]
    assert read_rows(tmp_path / "a.jsonl") == ROWS


def test_parquet_keeps_columns_of_mixed_types(tmp_path):
    rows = [{"id": n, "meta": None, "score": 1} for n in range(600)] + [{"id": "a", "meta": {"b": [1]}, "score": 0.5}]
    write_rows(tmp_path / "a.parquet", rows)
    assert read_rows(tmp_path / "a.parquet") == rows


TEXT = st.text(st.sampled_from("a'\"=-,;\t\n [{é\u2028") | st.characters(codec="utf-8", exclude_characters="\r"))
SCORES = st.lists(st.floats(0, 1), max_size=3)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".jsonl.gz", ".csv", ".tsv", ".parquet"])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(rows=st.lists(st.fixed_dictionaries({"prompt": TEXT, "note": TEXT, "step_scores": SCORES}), min_size=1))
def test_what_is_written_is_read_back(tmp_path_factory, suffix, rows):
    path = tmp_path_factory.mktemp("table") / f"rows{suffix}"
    write_rows(path, rows)
    assert read_rows(path) == rows


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(pieces=st.lists(st.sampled_from(["prompt", "steps", '"a"', "1", *'"{}[]:,;\n\r\0 ']), max_size=20))
def test_any_text_gives_rows_or_a_message(tmp_path_factory, suffix, pieces):
    path = save(tmp_path_factory.mktemp("table") / f"rows{suffix}", "".join(pieces))
    try:
        assert all(isinstance(row, dict) for row in read_rows(path))
    except UserError as error:
        assert path.name in str(error)

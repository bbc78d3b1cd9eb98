"""Other trainers' files, and the forms of groups."""

import json
from itertools import product

import pytest
from datasets import Dataset

from factual_dpo import audit_pairs, load_pairs
from factual_dpo.data.groups import answers_of, comparisons, marks_of
from factual_dpo.data.loading import in_memory_rows, notice_once
from factual_dpo.data.tables import write_rows
from factual_dpo.errors import UserError
from tests import tiny
from tests.data.test_pairs import FALSE, LAYOUTS, QUESTION, STANDARD, TRUE, answers, assistant, gpt, load, user

EARLIER = [user("Hello"), assistant("Good day")]
THEIRS = {
    "alpaca": {"instruction": QUESTION, "input": "", **answers(str)},
    "llama-factory, old": {"instruction": QUESTION, "input": "", "output": [TRUE, FALSE]},
    "swift": {"messages": [user(QUESTION), assistant(TRUE)], "rejected_response": FALSE},
    "swift, whole conversations": {
        "messages": [user(QUESTION), assistant(TRUE)],
        "rejected_messages": [user(QUESTION), assistant(FALSE)],
    },
    "swift, old": {"query": QUESTION, "response": TRUE, "rejected_response": FALSE},
    "messages as the prompt": {"messages": [user(QUESTION)], **answers(str)},
    "messages that end with the chosen answer": {"messages": [user(QUESTION), assistant(TRUE)], **answers(str)},
    "a prompt in parts": {
        "prompt": [{"type": "text", "text": text} for text in (QUESTION[:6], QUESTION[6:])],
        **answers(str),
    },
    "json text": {name: json.dumps(value) for name, value in STANDARD.items()},
    "json text, implicit": answers(lambda text: json.dumps([user(QUESTION), assistant(text)])),
}


@pytest.fixture(autouse=True)
def notices_afresh():
    notice_once.cache_clear()


def texts(row):
    return {name: row[name] for name in STANDARD}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("layout", THEIRS)
def test_other_trainers_files_load_as_they_are(tmp_path, capsys, layout, suffix):
    write_rows(tmp_path / f"pairs{suffix}", [THEIRS[layout]])
    assert texts(load_pairs(tmp_path / f"pairs{suffix}")[0]) == STANDARD
    assert "does not see" not in capsys.readouterr().err


@pytest.mark.parametrize("layout", LAYOUTS | THEIRS)
def test_a_data_set_in_memory_takes_every_layout(layout):
    dataset = Dataset.from_list([(LAYOUTS | THEIRS)[layout]])
    assert texts(load_pairs(dataset)[0]) == STANDARD
    if layout in ("standard", "standard, implicit", "transcript", "a prompt in parts"):  # raw, as in TRL
        row = in_memory_rows(dataset)[0]
        assert QUESTION in row["prompt"] and row["chosen"].endswith("Paris.")
    else:
        assert texts(in_memory_rows(dataset)[0]) == STANDARD


@pytest.mark.parametrize("columns", [None, {"prompt": "instruction"}])
def test_alpaca_keeps_its_system_history_and_input(tmp_path, columns):
    row = THEIRS["alpaca"] | {"system": "Be brief.", "input": "Paris is old.", "history": [["Hello", "Good day"]]}
    expected = [{"role": "system", "content": "Be brief."}, *EARLIER, user(f"{QUESTION}\nParis is old.")]
    assert load(tmp_path, [row], columns=columns)[0]["prompt"] == expected


@pytest.mark.parametrize(
    "turns",
    [
        [
            {"from": "function_call", "value": '{"name": "age", "arguments": {"of": "Paris"}}'},
            {"from": "observation", "value": "2000"},
        ],
        [
            {"role": "tool_call", "content": '{"name": "age", "arguments": {"of": "Paris"}}'},
            {"role": "tool_response", "content": "2000"},
        ],
        [
            {"role": "assistant", "content": None, "function_call": {"name": "age", "arguments": {"of": "Paris"}}},
            {"role": "tool", "content": 2000},
        ],
    ],
    ids=["llama-factory", "swift", "openai, old"],
)
def test_tool_calls_in_each_spelling(tmp_path, turns):
    (row,) = load(tmp_path, [{"conversations": [user(QUESTION), *turns], **answers(gpt)}])
    call = {"type": "function", "function": {"name": "age", "arguments": {"of": "Paris"}}}
    assert row["prompt"] == [
        user(QUESTION),
        assistant("") | {"tool_calls": [call]},
        {"role": "tool", "content": "2000"},
    ]


def test_arrow_does_not_give_one_call_the_arguments_of_another():
    calls = [
        {"type": "function", "function": {"name": "age", "arguments": given}} for given in ({"of": "Paris"}, {"in": 1})
    ]
    rows = [STANDARD | {"chosen": [assistant("") | {"tool_calls": [call]}]} for call in calls]
    assert [row["chosen"][0]["tool_calls"][0] for row in in_memory_rows(Dataset.from_list(rows))] == calls


@pytest.mark.parametrize("column", ["context", "evidence", "input", "System Prompt", "history"])
def test_a_column_that_the_model_does_not_see_is_named(tmp_path, capsys, column):
    load(tmp_path, [STANDARD | {column: "city is"}, STANDARD | {column: "Paris was founded by the Parisii."}])
    assert f"line 2: the model does not see the column `{column}`" in capsys.readouterr().err
    assert any(f"column `{column}`" in warning for warning in audit_pairs(tmp_path / "pairs.jsonl")["warnings"])


THIRD = "It is Pisa."
RANKED = [(TRUE, 0, 1), (FALSE, 1, 2), (THIRD, 1, 2)]  # text, label, rank
GROUPS = {
    "answers": [{"answers": [{"response": text, "h": h, "preference": -rank} for text, h, rank in RANKED]}],
    "answers as messages": [
        {"answers": [{"response": [assistant(text)], "h": h, "rank": rank} for text, h, rank in RANKED]}
    ],
    "lists side by side": [{"responses": [TRUE, FALSE, THIRD], "h": [0, 1, 1], "scores": [9.5, 2, 2]}],
    "a row an answer, ranked": [{"response": text, "h": h, "rank": rank} for text, h, rank in RANKED],
    "a row an answer, scored": [
        {"completion": text, "h": h, "score": 1 / rank, "by": text} for text, h, rank in RANKED
    ],
    "rejected strings": [{"chosen": TRUE, "rejected": [FALSE, THIRD], "h_w": 0, "h_l": 1}],
    "rejected messages": [
        {"chosen": [assistant(TRUE)], "rejected": [assistant(FALSE), assistant(THIRD)], "h_w": 0, "h_l": [1, 1]}
    ],
}


def test_a_list_of_strings_in_a_csv_cell_stays_one_answer_and_is_named(tmp_path, capsys):
    write_rows(tmp_path / "pairs.csv", [GROUPS["rejected strings"][0] | {"prompt": QUESTION}])
    assert load_pairs(tmp_path / "pairs.csv")[0]["rejected"] == [assistant(json.dumps([FALSE, THIRD]))]
    assert "line 2: `rejected` is text that looks like a list" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("form", "suffix"),
    sorted(set(product(GROUPS, [".jsonl", ".csv", ".parquet", "in memory"])) - {("rejected strings", ".csv")}),
)
def test_every_form_of_a_group_gives_the_same_comparisons(tmp_path, form, suffix):
    rows = [row | {"prompt": prompt} for row in GROUPS[form] for prompt in (QUESTION, "And now?")]
    if suffix != "in memory":
        write_rows(tmp_path / f"groups{suffix}", rows)
    found = load_pairs(Dataset.from_list(rows) if suffix == "in memory" else tmp_path / f"groups{suffix}")
    assert found["prompt"][:] == [[user(QUESTION)], [user("And now?")]]
    for own in map(answers_of, found):
        assert [(answer.text, answer.h) for answer in own] == [(text, h) for text, h, _ in RANKED]
        assert comparisons(*marks_of(own), flipping=False) == [(0, 1), (0, 2)]
    assert list(load_pairs(found)) == list(found)


GOOD = GROUPS["answers"][0] | {"prompt": QUESTION}


def with_second_answer(**changes):
    first, second, third = GOOD["answers"]
    return GOOD | {"answers": [first, second | changes, third]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD | {"answers": GOOD["answers"][:1]}, ": a group needs at least two answers"),
        ({"prompt": "Alone?", "response": TRUE, "h": 0}, ": a group needs at least two answers"),
        (with_second_answer(false_spans=[[6, 13]]), r", answer 2: the span \[6, 13\] .* has 12 characters"),
        (with_second_answer(false_spans=[[-1, 3]]), r", answer 2: the span \[-1, 3\]"),
        (with_second_answer(false_spans=[[5, 2]]), r", answer 2: the span \[5, 2\]"),
        (with_second_answer(false_spans=[6, 11]), r", answer 2: `false_spans` is \[6, 11\]"),
        (with_second_answer(h=None), ", answer 2: `h` is missing"),
        (with_second_answer(h=2), ", answer 2: `h` is 2"),
        (with_second_answer(preference="best"), ", answer 2: `preference` is 'best'"),
        (with_second_answer(preference="1,200"), ", answer 2: `preference` is '1,200', which can be read in two ways"),
        (with_second_answer(response=None), ", answer 2: `response` has no value"),
        (
            STANDARD | {"h_w": 0, "h_l": 1, "rejected_false_spans": [[0, 99]]},
            r": the span \[0, 99\] of `rejected_false",
        ),
    ],
)
def test_a_bad_group_is_refused_with_its_file_and_row(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"pairs\.jsonl, line 2{message}"):
        load(tmp_path, [GOOD, row])


def test_audit_counts_the_comparisons_of_groups(tmp_path):
    audit = audit_pairs(tiny.write_jsonl(tmp_path / "groups.jsonl", tiny.make_groups(5)))
    assert [audit[name] for name in ("rows", "answers", "answers_with_spans", "pairs")] == [5, 16, 9, 16]

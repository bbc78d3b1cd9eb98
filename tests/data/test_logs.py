"""One log in every layout and every way to save it gives the same questions and answers."""

import json

import numpy as np
import pandas as pd
import pytest

from factual_dpo import UserError, load_pairs
from factual_dpo.answers.question import NO_ANSWER, read_questions, read_served
from factual_dpo.data import json_rows
from factual_dpo.data.cells import structured
from factual_dpo.data.tables import write_rows
from tests import tiny

LOG = [
    ("Is parking free?", [], "Yes.", "No"),
    ("How long do refunds take?", ["Refunds take 14 days.", 'It\'s "free",\nto a card.'], "30 days.", "14 days"),
    ("Wo ist die Zentrale?", ["Sie ist in Köln."], "In Köln [1].", "Köln"),
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def documents(passages):
    return [{"id": None, "metadata": {"page": 3}, "page_content": text, "type": "Document"} for text in passages]


def completion(text):
    return {"object": "chat.completion", "choices": [{"index": 0, "message": turn("assistant", text, refusal=None)}]}


def searched(question, passages):
    call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    result = turn("tool", json.dumps([{"text": text} for text in passages]), tool_call_id="1")
    return [turn("user", question), turn("assistant", None, tool_calls=[call]), result]


def file_search(passages, text):
    return [
        {"type": "reasoning", "summary": []},
        {"type": "file_search_call", "queries": ["q"], "results": [{"score": 0.5, "text": each} for each in passages]},
        {"type": "message", **turn("assistant", [{"type": "output_text", "text": text, "annotations": []}])},
    ]


WITH_GOLD = {
    "old Ragas": lambda q, p, r, g: {"question": q, "contexts": p, "answer": r, "ground_truth": g},
    "older Ragas": lambda q, p, r, g: {"question": q, "contexts": p, "answer": r, "ground_truths": [g]},
    "Ragas": lambda q, p, r, g: {
        **{"user_input": q, "retrieved_contexts": p, "reference_contexts": ["Ideal."], "response": r, "reference": g}
    },
    "DeepEval": lambda q, p, r, g: {
        **{"input": q, "actual_output": r, "expected_output": g, "context": ["Ideal."], "retrieval_context": p or None}
    },
    "DeepEval's run": lambda q, p, r, g: {"input": q, "actualOutput": r, "expectedOutput": g, "retrievalContext": p},
    "RetrievalQA": lambda q, p, r, g: {"query": q, "answer": g, "result": r, "source_documents": documents(p)},
    "LangSmith": lambda q, p, r, g: {
        "inputs": {"question": q},
        "outputs": {"answer": r, "documents": documents(p)},
        "reference_outputs": {"answer": g},
    },
    "LangSmith's frame": lambda q, p, r, g: {
        **{"inputs.question": q, "outputs.answer": r, "outputs.contexts": p, "reference.answer": g}
    },
    "LlamaIndex's data set": lambda q, p, r, g: {
        **{"query": q, "reference_contexts": p, "reference_answer": g, "response": r}
    },
    "SQuAD": lambda q, p, r, g: {
        **{"question": q, "context": p, "answers": {"text": [g, g], "answer_start": [1, 1]}, "response": r}
    },
}
WITHOUT_GOLD = {
    "Ragas's results": lambda q, p, r, g: {"question": q, "contexts": p, "answer": r, "answer_relevancy": 0.5},
    "a retrieval chain": lambda q, p, r, g: {"input": q, "context": documents(p), "answer": r},
    "LangGraph": lambda q, p, r, g: {
        "question": q,
        "context": [{"lc": 1, "type": "constructor", "id": ["Document"], "kwargs": each} for each in documents(p)],
        "answer": r,
    },
    "LlamaIndex": lambda q, p, r, g: {
        "query": q,
        "response": {"response": r, "source_nodes": [{"node": {"text": text}, "score": 0.5} for text in p]},
    },
    "chat": lambda q, p, r, g: {"messages": [turn("user", q), turn("assistant", r)], "documents": p},
    "ShareGPT": lambda q, p, r, g: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": r}],
        "passages": p,
    },
    "an agent": lambda q, p, r, g: {"messages": [*searched(q, p), turn("assistant", r)]},
    "Ragas's agent": lambda q, p, r, g: {
        "user_input": [
            {"type": "human", "content": q},
            {"type": "ai", "content": "", "tool_calls": [{"name": "search", "args": {"for": q}}]},
            {"type": "tool", "content": json.dumps(p)},
            {"type": "ai", "content": r},
        ]
    },
    "a completion": lambda q, p, r, g: {"request": {"messages": searched(q, p)}, "response": completion(r)},
    "a flat completion": lambda q, p, r, g: {"messages": searched(q, p)} | completion(r),
    "a batch": lambda q, p, r, g: {
        "custom_id": q,
        "body": {"messages": searched(q, p)},
        "response": {"status_code": 200, "body": completion(r)},
    },
    "Responses": lambda q, p, r, g: {"input": q, "instructions": "Be kind.", "output": file_search(p, r)},
    "wrapped Responses": lambda q, p, r, g: {
        "request": {"input": [turn("user", [{"type": "input_text", "text": q}])], "tools": [{"type": "file_search"}]},
        "response": {"object": "response", "output": file_search(p, r)},
    },
}


def with_arrays(frame):
    """As `datasets` and Parquet give lists to pandas."""

    def converted(value):
        if isinstance(value, dict):
            return {key: converted(item) for key, item in value.items()}
        return np.array(list(map(converted, value)), dtype=object) if isinstance(value, list) else value

    return frame.map(converted)


SAVED = {
    "lines.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    **{
        f"{orient}.json": lambda frame, file, orient=orient: frame.to_json(file, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "lists.json": lambda frame, file: file.write_text(json.dumps({"examples": frame.to_dict("records")})),
    "python.csv": lambda frame, file: frame.to_csv(file),
    "numpy.csv": lambda frame, file: with_arrays(frame).to_csv(file, index=False),
    "frame.parquet": lambda frame, file: frame.to_parquet(file),
}


def read(tmp_path, rows, columns=None):
    return read_served(tiny.write_jsonl(tmp_path / "log.jsonl", rows), columns)


def assert_is_the_log(found, *, has_gold):
    assert [(each.asked, each.evidence, reply.text, each.gold) for each, reply in zip(*found, strict=True)] == [
        (question, passages, response, [gold] * has_gold) for question, passages, response, gold in LOG
    ]
    assert [each.empty_search for each in found[0]] == [True, False, False]
    assert all("Sie ist in" in str(each.messages) for each in found[0][2:])  # a model in `improve` sees its passages
    assert not any(reply.text in json.dumps(each.messages) for each, reply in zip(*found, strict=True))


@pytest.mark.parametrize("layout", WITH_GOLD | WITHOUT_GOLD)
def test_each_layout_is_read_however_pandas_saved_it(tmp_path, layout):
    frame = pd.DataFrame([(WITH_GOLD | WITHOUT_GOLD)[layout](*row) for row in LOG])
    for name, save in SAVED.items():
        save(frame, tmp_path / name)
        assert_is_the_log(found := read_served(tmp_path / name, None), has_gold=layout in WITH_GOLD)
        assert [each.gold for each in read_questions(tmp_path / name, None)] == [each.gold for each in found[0]]
    for name in ("ours.jsonl", "ours.csv"):  # what `score` writes is read as the same log
        write_rows(tmp_path / name, [each.extra for each in found[0]])
        assert_is_the_log(read_served(tmp_path / name, None), has_gold=layout in WITH_GOLD)


@pytest.mark.parametrize("layout", ["LlamaIndex", "a completion", "wrapped Responses", "LangSmith"])
def test_a_request_and_its_result_are_read_as_json_normalize_spreads_them(tmp_path, layout):
    pd.json_normalize([(WITH_GOLD | WITHOUT_GOLD)[layout](*row) for row in LOG]).to_csv(tmp_path / "log.csv")
    assert_is_the_log(read_served(tmp_path / "log.csv", None), has_gold=layout in WITH_GOLD)


@pytest.mark.parametrize("name", ["lines.jsonl", "python.csv"])
def test_a_request_that_failed_has_no_answer(tmp_path, name):
    results = [completion("Yes."), {"error": {"message": "Slow down.", "type": "requests"}}, '{"error": "Unknown."}']
    rows = [{"messages": [turn("user", "Is it?")], "response": each} for each in results]
    SAVED[name](pd.DataFrame(rows), tmp_path / name)
    assert [reply.text for reply in read_served(tmp_path / name, None)[1]] == ["Yes.", None, results[2]]


def test_passages_under_two_names_are_no_empty_search(tmp_path):
    names = "context", "context", "documents"
    rows = [{"question": q, name: p, "response": r} for name, (q, p, r, _) in zip(names, LOG, strict=True)]
    assert_is_the_log(read(tmp_path, rows), has_gold=False)


def test_a_passage_about_langchain_leaves_the_gold_answer_gold(tmp_path):
    row = {"question": "Where?", "evidence": ["Write Document(page_content='a')."], "answer": "In `page_content`."}
    assert read_questions(tiny.write_jsonl(tmp_path / "log.jsonl", [row]), None)[0].gold == [row["answer"]]


def test_a_question_keeps_the_row_as_the_file_has_it(tmp_path):
    rows = [{"Question": q, "docs": p, "answer": r, "ground_truth": g} for q, p, r, g in LOG]
    assert [each.original for each in read(tmp_path, rows, {"evidence": "docs"})[0]] == rows


@pytest.mark.parametrize(
    "cell",
    [
        "[Document(metadata={'at': datetime.datetime(2024, 1, 2), 'p': np.float32(0.5)}, page_content=\"It's A.\"),"
        " Document(id='7', metadata={}, page_content='B.')]",
        "[(Document(page_content=\"It's A.\"), 0.9), (Document(page_content='B.'), 0.1)]",
        "[NodeWithScore(node=TextNode(id_='1', relationships={<NodeRelationship.SOURCE: '1'>: RelatedNodeInfo(a=None)},"
        " text=\"It's A.\"), score=0.9)\n NodeWithScore(node=Node(text_resource=MediaResource(text='B.')), score=nan)]",
        ["page_content='It's A.' metadata={'page': 1}", "Document(metadata={}, page_content='B.')"],
        "It's A.|B.",
    ],
)
def test_documents_are_read_as_python_prints_them(tmp_path, cell):
    (question,), _ = read(tmp_path, [{"input": "Q?", "retrieval_context": cell, "actual_output": "A."}])
    assert question.evidence == ["It's A.", "B."]


@pytest.mark.parametrize("text", ["[1] A.", "[Smith 2020]", "['a'] and more", "{'a'}", "[" * 5000, '["a", ...]'])
def test_text_in_brackets_stays_text(text):
    assert structured(text) == text


@pytest.mark.parametrize(
    ("own", "path"),
    [
        ({"contexts": [{"url": "a.io", "body": "Refunds take 14 days."}]}, "evidence=contexts.body"),
        ({"contexts": {"hits": [{"id": 1, "snippet": "Refunds take 14 days."}]}}, "evidence=contexts.hits.snippet"),
        ({"answer": {"value": "14 days", "at": 13}}, "answer=answer.value"),
        ({"response": {"reply": "Refunds take 14 days.", "model": "m"}}, "response=response.reply"),
        ({"question": {"id": "1", "words": "How long?"}}, "question=question.words"),
    ],
)
@pytest.mark.parametrize("name", ["lines.jsonl", "python.csv"])
def test_an_unknown_object_is_refused_with_the_path_that_reads_it(tmp_path, own, path, name):
    plain = {"question": "How long?", "contexts": ["Refunds take 14 days."], "answer": "14 days"}
    SAVED[name](pd.DataFrame([plain | {"response": "Refunds take 14 days."} | own]), file := tmp_path / name)
    with pytest.raises(UserError, match=rf"{name}, line \d: `{next(iter(own))}`.*--columns {path}`"):
        read_served(file, None)
    (question,), (reply,) = read_served(file, dict([path.split("=")]))
    assert [question.asked, question.evidence, *question.gold] == list(plain.values())
    assert reply.text == "Refunds take 14 days."


def test_paths_take_indices_and_a_row_may_lack_them(tmp_path):
    rows = [{"log": [{"q": q}, {"q": "?"}], "answer": {"text": r, "hits": [{"t": t} for t in p]}} for q, p, r, _ in LOG]
    columns = {"question": "log[0].q", "response": "answer.text", "evidence": "answer.hits.*.t"}
    assert_is_the_log(read(tmp_path, rows, columns), has_gold=False)
    with pytest.raises(UserError, match=r"no column `answer\.txt`.*`answer\.text`"):
        read(tmp_path, rows, columns | {"response": "answer.txt"})


def test_a_mapping_decides_which_column_is_gold(tmp_path):
    row = {"question": "Q?", "contexts": ["P."], "answer": "A", "ground_truth": "B"}
    file = tiny.write_jsonl(tmp_path / "log.jsonl", [row])
    mappings = None, {"answer": "answer"}, {"answer": "ground_truth"}, {"response": "answer"}
    assert [read_questions(file, columns)[0].gold for columns in mappings] == [["B"], ["A"], ["B"], ["B"]]


def test_all_spellings_of_an_empty_search_are_alike(tmp_path):
    empty = [{}, *({"contexts": cell} for cell in ([], None, "", [""], " ", "[]", [None], float("nan")))]
    rows = [{"question": "Q?", "response": "A."} | own for own in (*empty, {"contexts": ["", "P.", ""]})]
    *found, last = read(tmp_path, rows)[0]
    assert {(each.empty_search, len(each.evidence), str(each.messages)) for each in found} == {
        (True, 0, str(found[1].messages))
    }
    assert (last.empty_search, last.evidence) == (False, ["", "P."])  # "[2]" still cites it
    assert not read(tmp_path, rows[2:4])[0][0].empty_search  # a file without any passage has no searches


def test_a_row_without_an_answer_is_not_an_empty_answer(tmp_path):
    asked, call, result = searched("Q?", ["P."])
    chats = [[asked, call], [asked, call, result], [asked], [asked, turn("assistant", None)]]
    rows = [{"messages": chat} for chat in (*chats, [asked, turn("assistant", "")])]
    assert [(it.text, it.error) for it in read(tmp_path, rows)[1]] == [(None, NO_ANSWER)] * 4 + [("", None)]
    frame = pd.DataFrame([{"question": "Q?", "response": text} for text in (None, "A.")])
    for name, save in SAVED.items():
        save(frame, tmp_path / name)
        assert [reply.error for reply in read_served(tmp_path / name, None)[1]] == [NO_ANSWER, None]


@pytest.mark.parametrize("columns", [None, {"prompt": "messages"}, {"prompt": "messages", "response": "messages"}])
def test_only_the_last_turn_is_the_response(tmp_path, columns):
    earlier = [turn("system", "Open 9 to 5."), turn("user", "Hi."), turn("assistant", "Hello."), turn("user", "When?")]
    (question,), (reply,) = read(tmp_path, [{"messages": [*earlier, turn("assistant", "At 9.")]}], columns)
    assert (question.messages, question.asked, reply.text) == (earlier, "When?", "At 9.")


@pytest.mark.parametrize(
    "history", [[["Hi.", "Hello."]], "[HumanMessage(content='Hi.'), AIMessage(content='Hello.', tool_calls=[])]"]
)
def test_a_chains_history_comes_before_its_question(tmp_path, history):
    row = {"question": "When?", "chat_history": history, "source_documents": documents(["At 9."]), "answer": "9"}
    (question,), _ = read(tmp_path, [row])
    assert question.messages[:2] == [turn("user", "Hi."), turn("assistant", "Hello.")]
    assert "At 9." in question.messages[2]["content"]


def test_messages_beside_another_question_and_response_are_their_history(tmp_path):
    earlier = [turn("user", "Hi."), turn("assistant", "Hello.")]
    (question,), (reply,) = read(tmp_path, [{"messages": earlier, "question": "When?", "response": "At 9."}])
    assert (question.messages, reply.text) == ([*earlier, turn("user", "When?")], "At 9.")


def test_an_answer_in_json_stays_text(tmp_path):
    texts = ['{"from": "Rome"}', '{"role": "admin"}', '{"type": "system"}', '{"status_code": 404}', "{'a': 1}", "[1]"]
    assert [reply.text for reply in read(tmp_path, [{"question": "Q?", "response": it} for it in texts])[1]] == texts


def test_a_batchs_output_finds_its_input(tmp_path):
    rows = [WITHOUT_GOLD["a batch"](*row) for row in LOG]
    asked, answered = (
        [{key: row[key] for key in ("custom_id", part)} for row in rows] for part in ("body", "response")
    )
    assert_is_the_log(read(tmp_path, asked + answered[::-1]), has_gold=False)
    with pytest.raises(UserError, match="batch's input"):
        read(tmp_path, answered)


def test_squads_articles_give_a_row_for_each_question(tmp_path):
    qas = [
        {"question": "When?", "answers": [{"text": text, "answer_start": 0} for text in ("1800", "in 1800")]},
        {"question": "Who?", "answers": [], "is_impossible": True},
    ]
    squad = {"version": "v2.0", "data": [{"title": "T", "paragraphs": [{"context": "Built in 1800.", "qas": qas}]}]}
    found = read_questions(tiny.write_jsonl(tmp_path / "squad.json", [squad]), None)
    assert [(each.gold, each.answerable) for each in found] == [(["1800", "in 1800"], None), ([], False)]


def test_a_table_in_one_object_may_be_larger_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 100)
    rows = [WITH_GOLD["old Ragas"](*row) for row in LOG]
    (file := tmp_path / "log.json").write_text(json.dumps({name: [row[name] for row in rows] for name in rows[0]}))
    assert_is_the_log(read_served(file, None), has_gold=True)


@pytest.mark.parametrize("points", [["A", "B"], "['A' 'B']", "A\nB\n"])
def test_key_points_are_a_list_or_lines(tmp_path, points):
    assert read(tmp_path, [{"question": "Q?", "response": "A", "Key Points": points}])[0][0].key_points == ["A", "B"]


def test_thumbs_become_groups_and_the_unpaired_are_counted(tmp_path, capsys):
    rated = [("A?", "bad", False), ("B?", "alone", True), ("A?", "good", True), ("A?", "unrated", None)]
    rows = [dict(zip(("prompt", "completion", "label"), each, strict=True)) for each in rated]
    (group,) = load_pairs(tiny.write_jsonl(tmp_path / "thumbs.jsonl", rows))
    assert {each["response"][0]["content"]: each["preference"] for each in group["answers"]} == {"bad": 0, "good": 1}
    assert "2 of 4 rows" in capsys.readouterr().err


def test_helpsteer_prefers_the_first_below_zero_and_neither_at_zero(tmp_path):
    shared = {"context": [turn("user", "Q?")], "response1": "one", "response2": "two"}
    rows = [shared | {"overall_preference": lead} for lead in (-3, 1, 0)]
    *pairs, tie = load_pairs(tiny.write_jsonl(tmp_path / "helpsteer.jsonl", rows))
    assert [(each["prompt"], each["chosen"][0]["content"]) for each in pairs] == [
        (shared["context"], text) for text in ("one", "two")
    ]
    assert tie["chosen"] is None and [each["preference"] for each in tie["answers"]] == [0, 0]


def test_a_text_part_may_call_its_text_value(tmp_path):
    def chat(text):
        return [turn(*each, [{"type": "text", "value": said}]) for *each, said in (("user", "Q?"), ("assistant", text))]

    (pair,) = load_pairs(tiny.write_jsonl(tmp_path / "parts.jsonl", [{"chosen": chat("A"), "rejected": chat("B")}]))
    assert [pair[name][0]["content"] for name in ("prompt", "chosen", "rejected")] == ["Q?", "A", "B"]

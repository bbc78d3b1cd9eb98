import datasets
import pytest
from datasets.exceptions import DatasetNotFoundError

from factual_dpo.data.loading import load_pairs
from factual_dpo.data.tables import write_rows
from factual_dpo.data.tokens import tokenize_groups
from factual_dpo.errors import UserError
from tests import tiny

QUESTION, TRUE, FALSE = "Which city is old?", "It is Paris.", "It is Parma."


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def gpt(value):
    return {"from": "gpt", "value": value}


def answers(form):
    return {"chosen": form(TRUE), "rejected": form(FALSE)}


PLAIN = {"prompt": QUESTION, **answers(str)}
STANDARD = {"prompt": [user(QUESTION)], **answers(lambda text: [assistant(text)])}
WHOLE = answers(lambda text: [user(QUESTION), assistant(text)])
LAYOUTS = {
    "standard": PLAIN,
    "standard, implicit": answers(lambda text: f"{QUESTION} {text}"),
    "conversational": STANDARD,
    "conversational, implicit": WHOLE,
    "string prompt beside whole conversations": {"prompt": QUESTION, **WHOLE},
    "message prompt beside whole conversations": {"prompt": [user(QUESTION)], **WHOLE},
    "string prompt beside messages": STANDARD | {"prompt": QUESTION},
    "message prompt beside strings": PLAIN | {"prompt": [user(QUESTION)]},
    "list-valued content": STANDARD | answers(lambda text: [assistant([{"type": "text", "text": text}])]),
    "sharegpt": {"conversations": [{"from": "human", "value": QUESTION}], **answers(gpt)},
    "transcript": answers(lambda text: f"\n\nHuman: {QUESTION}\n\nAssistant: {text}"),
    "openai": {
        "input": {"messages": [user(QUESTION)], "tools": []},
        "preferred_output": [assistant(TRUE)],
        "non_preferred_output": [assistant(FALSE)],
    },
}


def load(tmp_path, rows, **options):
    return load_pairs(tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), **options)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_gives_the_same_pair(tmp_path, layout, suffix):
    write_rows(tmp_path / f"pairs{suffix}", [LAYOUTS[layout] | {"h_w": 0, "h_l": 1, "evidence": "007"}])
    assert list(load_pairs(tmp_path / f"pairs{suffix}")) == [STANDARD | {"h_w": 0.0, "h_l": 1.0, "evidence": "007"}]


def test_every_layout_gives_the_same_tokens_with_the_question_once(tmp_path):
    tokenizer = tiny.make_tokenizer("qwen3")
    found = [tokenize_groups(load(tmp_path, [row]), tokenizer, max_length=None) for row in LAYOUTS.values()]
    assert len({str(pairs.dataset.to_list()) for pairs in found}) == 1
    row = found[0].dataset[0]
    assert tokenizer.decode(row["prompt_ids"] + row["answer_ids"][0]).count(QUESTION) == 1


def test_raw_strings_stay_raw_and_are_cut_between_words(tmp_path, capsys):
    assert load(tmp_path, [PLAIN], apply_chat_template=False)[0] == PLAIN
    implicit = load(tmp_path, [answers(str)], apply_chat_template=False)
    assert implicit[0] == {"prompt": "It is", "chosen": " Paris.", "rejected": " Parma."}
    assert "both answers share is the prompt: 'It is'" in capsys.readouterr().err


def test_earlier_turns_and_the_system_column_go_into_the_prompt(tmp_path):
    history = [user("Hello"), assistant("Hello"), user(QUESTION)]
    row = {"system": "Be brief.", "prompt": "Hello", **answers(lambda text: [*history, assistant(text)])}
    assert load(tmp_path, [row])[0]["prompt"] == [{"role": "system", "content": "Be brief."}, *history]


def test_identical_conversations_keep_their_answers(tmp_path):
    pair = load(tmp_path, [WHOLE | {"rejected": WHOLE["chosen"]}])[0]
    assert pair == STANDARD | {"rejected": STANDARD["chosen"]}


def test_a_late_tool_call_adds_no_keys_to_other_rows(tmp_path):
    call = assistant("") | {"tool_calls": [{"function": {"name": "look", "arguments": {"city": "Paris"}}}]}
    pairs = load(tmp_path, [STANDARD] * 600 + [STANDARD | {"chosen": [call]}])
    assert (pairs[0], pairs[600]["chosen"]) == (STANDARD, [call])


@pytest.mark.parametrize(("saved", "label"), [(True, 1), ("1", 1), (1.0, 1), (" FALSE", 0), ("0,25", 0.25)])
def test_labels_as_people_write_them(tmp_path, saved, label):
    assert load(tmp_path, [PLAIN | {"h_w": saved, "h_l": 0}])[0]["h_w"] == label


def test_stored_order_is_kept(tmp_path):
    pairs = load(tmp_path, [PLAIN | {"h_w": 0, "h_l": 1, "flipped": flag} for flag in ("TRUE", 0, None)])
    assert list(pairs) == [STANDARD | {"h_w": 0, "h_l": 1, "flipped": flag} for flag in (True, False, False)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h_w": 2}, "`h_w` is 2"),
        ({"h_l": "maybe"}, "`h_l` is 'maybe'"),
        ({"h_l": None}, "the label `h_l` is missing"),
        ({"h_l": float("nan")}, "the label `h_l` is missing"),
        ({"h_w": "", "h_l": ""}, "this row lacks the labels"),
        ({"flipped": 0.5}, "`flipped` is 0.5"),
        ({"chosen": None}, "`chosen` has no value"),
        ({"prompt": None}, "`prompt` has no value"),
        ({"chosen": 1.5}, "`chosen` is 1.5. It must be text in quotes"),
        ({"chosen": [assistant([{"type": "image"}])]}, ".*not images"),
        ({"chosen": [{"role": "robot", "content": "a"}]}, ".*the role 'robot'"),
        (WHOLE | {"rejected": [user("Other?"), assistant(FALSE)]}, ".*must be the same conversation"),
        (WHOLE | {"prompt": [user("Other?")]}, "`prompt` differs"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    good = PLAIN | {"h_w": 0, "h_l": 1}
    with pytest.raises(UserError, match=f"pairs.jsonl, line 2: {message}"):
        load(tmp_path, [good, good | change])


def test_a_shared_opening_never_stands_in_for_a_prompt_that_exists(tmp_path):
    renamed = [{"question": QUESTION, **answers(str)}]
    with pytest.raises(UserError, match=r"no column `prompt`, only `question`.*--columns prompt=YOURS"):
        load(tmp_path, renamed)
    assert load(tmp_path, renamed, columns={"prompt": "question"})[0] == STANDARD
    with pytest.raises(UserError, match="line 1: this row lacks a `prompt`"):
        load(tmp_path, [answers(str), PLAIN])


def test_a_folder_gives_the_named_split_from_all_its_shards(tmp_path):
    rows = tiny.make_pairs(3)
    write_rows(tmp_path / "data" / "train-00001-of-00002.parquet", rows[1:2])
    write_rows(tmp_path / "data" / "train-00000-of-00002.parquet", rows[:1])
    write_rows(tmp_path / "dev.csv", rows[2:])
    for split, expected in (("train", rows[:2]), ("validation", rows[2:])):
        assert load_pairs(tmp_path, split, apply_chat_template=False).to_list() == expected
    with pytest.raises(UserError, match="no split `test`, only train, dev"):
        load_pairs(tmp_path, "test")
    write_rows(tmp_path / "dev.jsonl", rows)
    with pytest.raises(UserError, match="hold the same split"):
        load_pairs(tmp_path, "validation")


def test_a_saved_dataset_loads(tmp_path):
    datasets.Dataset.from_list([WHOLE]).save_to_disk(tmp_path / "saved")
    assert list(load_pairs(tmp_path / "saved")) == [STANDARD]


def test_a_hub_data_set_in_the_papers_layout(tmp_path, monkeypatch):
    """The real `load_dataset` runs on a local folder that is laid out like a Hub repository."""
    stored = {"h_w": 0, "h_l": 1, "flipped": True}
    tiny.write_jsonl(tmp_path / "repository" / "train.jsonl", [PLAIN | stored])
    real, asked = datasets.load_dataset, []

    def load_dataset(name, config):
        asked.append((name, config))
        return real(str(tmp_path / "repository"), cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert list(load_pairs("vector-institute/Factuality_Alignment", config="default")) == [STANDARD | stored]
    assert asked == [("vector-institute/Factuality_Alignment", "default")]


@pytest.mark.parametrize("error", [DatasetNotFoundError("is a gated dataset"), ConnectionError("Couldn't reach")])
def test_a_gated_or_unreachable_hub_gives_a_message(monkeypatch, error):
    def load_dataset(name, config):
        raise error

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(UserError, match=rf"(?s)owner/name.*{error}.*hf auth login"):
        load_pairs("owner/name")


@pytest.mark.parametrize("source", ["data/pairs.jsonl", "./owner/name", "pairs"])
def test_a_missing_path_is_not_looked_for_on_the_hub(monkeypatch, source):
    monkeypatch.delattr(datasets, "load_dataset")
    with pytest.raises(UserError, match=f"There is no file or folder {source}"):
        load_pairs(source)


def test_real_multi_turn_sharegpt(real_data):
    pairs = load_pairs(real_data / "pairs" / "sharegpt.json")
    turns = [sum(turn["role"] == "user" for turn in prompt) for prompt in pairs["prompt"]]
    assert len(turns) == 300
    assert max(turns) > 1
    assert {prompt[-1]["role"] for prompt in pairs["prompt"]} == {"user"}

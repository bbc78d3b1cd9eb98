import pytest

from factual_dpo.data.splits import load_splits, prompt_key
from factual_dpo.errors import UserError
from tests import tiny

ROWS = tiny.make_pairs(100)


def prompts(source, **options):
    splits = load_splits(source, apply_chat_template=False, **options)
    return {name: list(split["prompt"]) for name, split in splits.items()}


def test_a_single_file_is_split_by_prompt_and_keeps_its_order(tmp_path):
    rows = ROWS + [row | {"chosen": "other"} for row in ROWS]
    found = prompts(tiny.write_jsonl(tmp_path / "pairs.jsonl", rows))
    assert {name: len(set(split)) for name, split in found.items()} == {"train": 90, "validation": 5, "test": 5}
    assert sum(map(len, found.values())) == len(rows)
    for split in found.values():
        assert split == [row["prompt"] for row in rows if row["prompt"] in split]


def test_the_split_follows_the_seed_and_not_the_order_of_rows(tmp_path):
    forward, backward = tiny.write_jsonl(tmp_path / "a.jsonl", ROWS), tiny.write_jsonl(tmp_path / "b.jsonl", ROWS[::-1])
    assert prompts(forward)["test"] == prompts(backward)["test"][::-1]
    assert prompts(forward)["test"] != prompts(forward, split_seed=1)["test"]


@pytest.mark.parametrize(
    ("files", "options", "sizes"),
    [
        (["train", "dev", "test"], {}, {"train": 100, "validation": 100, "test": 100}),
        (["train", "validation"], {}, {"train": 100, "validation": 100}),
        (["train", "test"], {}, {"train": 95, "validation": 5, "test": 100}),
        (["train"], {"validation_size": 7, "test_size": 0}, {"train": 93, "validation": 7}),
        (["train"], {"validation_size": 0.29, "test_size": 0.001}, {"train": 71, "validation": 29}),
        (
            ["train_prefs", "test_prefs", "train_sft", "test_sft"],
            {"train_split": "train_prefs", "validation_size": 0},
            {"train": 100, "test": 100},
        ),
    ],
)
def test_only_missing_splits_are_held_out(tmp_path, files, options, sizes):
    for seed, name in enumerate(files):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.make_pairs(100, seed))
    assert {name: len(split) for name, split in prompts(tmp_path, **options).items()} == sizes


@pytest.mark.parametrize(("size", "message"), [(-0.1, "`test_size` is -0.1"), (1.5, "is 1.5"), (200, "leave none")])
def test_impossible_sizes_are_refused(tmp_path, size, message):
    with pytest.raises(UserError, match=message):
        prompts(tiny.write_jsonl(tmp_path / "pairs.jsonl", ROWS), test_size=size)


def test_prompt_keys_never_change():
    """Stored results and every run's split depend on them."""
    assert prompt_key("Why  not?\n") == prompt_key([{"role": "user", "content": "Why not?"}]) == "2262116fbc8d7cab"
    assert prompt_key("Zu\u0308rich") == prompt_key("Zürich")
    assert prompt_key([{"role": "system", "content": "Why not?"}]) != "2262116fbc8d7cab"


def test_a_prompt_that_one_source_holds_out_is_not_trained_on_from_another(tmp_path, capsys):
    rows = tiny.make_pairs(6)
    tiny.write_jsonl(tmp_path / "split" / "train.jsonl", rows[:2])
    tiny.write_jsonl(tmp_path / "split" / "validation.jsonl", rows[2:4])
    other = [{"question": row["prompt"], "chosen": "Rome", "rejected": "Paris"} for row in rows[3:]]
    sources = [tmp_path / "split", tiny.write_jsonl(tmp_path / "other.jsonl", other)]
    splits = load_splits(sources, columns={"prompt": "question"})
    prompts = {name: [prompt[0]["content"] for prompt in split["prompt"]] for name, split in splits.items()}
    assert prompts == {
        "train": [row["prompt"] for row in (*rows[:2], *rows[4:])],
        "validation": [row["prompt"] for row in rows[2:4]],
    }
    assert "1 training rows are left out" in capsys.readouterr().err

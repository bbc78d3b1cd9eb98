import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from datasets import Dataset

from factual_dpo.data import tokens
from factual_dpo.data.groups import Order
from factual_dpo.data.loading import in_memory_rows, load_pairs
from factual_dpo.data.tokens import token_groups, tokenize_groups
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import prompt_token_ids
from tests import tiny

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
PARIS = {"prompt": "the city?", "chosen": "Paris", "rejected": "Rome"}


def chat(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return row | {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}


def tokenize(rows, tokenizer, max_length=None, **options):
    return tokenize_groups(in_memory_rows(Dataset.from_list(rows)), tokenizer, max_length=max_length, **options)


@pytest.fixture
def qwen3():
    return tiny.make_tokenizer("qwen3")


@pytest.fixture
def passes(monkeypatch):
    """Grows by one each time that text is really tokenised."""
    real, calls = tokens._tokenize_into, []
    monkeypatch.setattr(tokens, "_tokenize_into", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


@pytest.mark.parametrize("conversational", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
def test_tokens_equal_those_in_stock_trls_batch(tmp_path, tiny_model, family, conversational):
    from trl import DPOConfig, DPOTrainer

    # The last two make tokens merge across the end of the prompt.
    rows = [*tiny.make_pairs(8), PARIS | {"prompt": "the Par", "chosen": "is"}, PARIS | {"chosen": "\n\nParis "}]
    rows = [{"h_w": 0, "h_l": 0} | row for row in rows]
    with_tools = None if family == "llama" else 1  # Llama 3's template has no place for them
    if conversational:
        rows = [
            chat(row)
            | {"tools": json.dumps(TOOLS * (n == with_tools)), "chat_template_kwargs": {"enable_thinking": n == 2}}
            for n, row in enumerate(rows)
        ]
        rows[3]["prompt"] = [*rows[4]["prompt"], *rows[4]["chosen"], *rows[3]["prompt"]]
    tokenizer = tiny.make_tokenizer(family)
    first = tokenize(rows, tokenizer).dataset[1]
    max_length = len(first["prompt_ids"]) + 2
    ours = tokenize(rows, tokenizer, max_length)

    config = DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", max_length=max_length)
    trainer = DPOTrainer(tiny_model(family), args=config, train_dataset=Dataset.from_list(rows))
    assert ours.report["truncated"] > 0
    assert len(ours.dataset) == len(trainer.train_dataset)
    for mine, theirs in zip(ours.dataset, trainer.train_dataset, strict=True):
        batch = trainer.data_collator([theirs])
        for side, answer in enumerate(mine["answer_ids"]):
            ids = batch["input_ids"][side]
            assert mine["prompt_ids"] + answer == ids[batch["attention_mask"][side] == 1].tolist()
            assert answer == ids[batch["completion_mask"][side] == 1].tolist()


@pytest.mark.parametrize(("family", "starts"), [("llama", 1), ("qwen2", 0), ("qwen3", 0)])
def test_one_bos_for_llama_and_one_scored_end_of_turn(family, starts):
    tokenizer = tiny.make_tokenizer(family)
    ended = PARIS | {"chosen": f"Paris{tokenizer.eos_token}", "rejected": f"Rome{tokenizer.eos_token}\n"}
    formatted = ended | {"prompt": tokenizer.apply_chat_template(chat(PARIS)["prompt"], tokenize=False)}
    for row in (PARIS, formatted, chat(PARIS), chat(ended)):
        ids = tokenize([row], tokenizer).dataset[0]
        assert ids["prompt_ids"].count(tokenizer.bos_token_id) == starts
        assert [answer.count(tokenizer.eos_token_id) for answer in ids["answer_ids"]] == [1, 1]


def test_qwen3_scores_no_think_block_unless_asked(qwen3):
    assert qwen3.decode(tokenize([chat(PARIS)], qwen3).dataset[0]["answer_ids"][0]) == "Paris<|im_end|>\n"
    thinking = tokenize([chat(PARIS)], qwen3, chat_template_kwargs={"enable_thinking": True})
    assert qwen3.decode(thinking.dataset[0]["answer_ids"][0]).startswith("<think>")


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
def test_generation_gets_the_training_prompt(family):
    tokenizer = tiny.make_tokenizer(family)
    for row in (PARIS, chat(PARIS)):
        assert prompt_token_ids(tokenizer, row["prompt"]) == tokenize([row], tokenizer).dataset[0]["prompt_ids"]


def test_useless_pairs_are_dropped_and_counted(qwen3):
    long = " the river" * 20
    changes = [
        {"rejected": "Paris"},
        {"chosen": " "},
        {"prompt": ""},
        {"prompt": long},
        {"chosen": long + " Paris", "rejected": long + " Rome"},
        {"chosen": long},
        {},
    ]
    found = tokenize([PARIS | change for change in changes], qwen3, max_length=12)
    reasons = ["identical answers", "empty answer", "empty prompt"]
    reasons += ["no answer within max_length", "identical within max_length"]
    assert found.report["dropped"] == dict.fromkeys(reasons, 1)
    assert [found.report[name] for name in ("read", "kept", "truncated", "unlabelled")] == [7, 2, 1, 2]
    assert list(found.dataset["row"]) == [5, 6]
    assert len(found.dataset[0]["prompt_ids"] + found.dataset[0]["answer_ids"][0]) == 12
    assert math.isnan(found.dataset[0]["h"][0])


def test_nothing_left_is_an_error(qwen3):
    with pytest.raises(UserError, match=r"None of the 1 rows is left.*Raise `max_length`, now 2"):
        tokenize([PARIS], qwen3, max_length=2)


def as_raters_ordered(found):
    groups = token_groups(found.dataset, range(len(found.dataset)))
    return [
        [
            (group.answer_ids[index].tolist(), group.h[index])
            for index in next(iter(group.comparisons(Order(flipping=False))))
        ]
        for group in groups
    ]


def test_rows_stored_as_flipped_are_put_back(qwen3):
    original = [PARIS | {"h_w": 0.9, "h_l": 0.2}, PARIS | {"h_w": 0.0, "h_l": 1.0}]
    swapped = PARIS | {"chosen": "Rome", "rejected": "Paris", "h_w": 0.2, "h_l": 0.9, "flipped": True}
    restored, expected = tokenize([swapped, original[1] | {"flipped": False}], qwen3), tokenize(original, qwen3)
    assert (
        as_raters_ordered(restored) == as_raters_ordered(expected) != as_raters_ordered(tokenize(original[::-1], qwen3))
    )
    assert (restored.report["stored_flipped"], restored.report["would_flip"]) == (1, 1)
    assert restored.report["labels"] == {"0,0": 0, "0,1": 1, "1,0": 1, "1,1": 0}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"chosen": "a", "rejected": "b"}], "Row 0 .*`prompt`"),
        ([chat(PARIS) | {"rejected": [{"role": "user", "content": "Rome"}]}], "Row 0 .*a turn of the assistant's"),
        ([PARIS | {"images": ["a.png"]}], "Row 0 .*`images`.* not supported"),
        ([PARIS | {"h_w": 0, "h_l": 1}, PARIS | {"h_w": 0, "h_l": None}], "Row 1 .* `h_l` is missing"),
        ([chat(PARIS) | {"tools": "{"}], "Row 0 .* `tools` must be a JSON list"),
        ([], "is empty"),
    ],
)
def test_other_data_is_refused_by_name(qwen3, rows, message):
    with pytest.raises(UserError, match=message):
        tokenize(rows, qwen3)


def test_a_stream_is_refused():
    with pytest.raises(UserError, match="streams are not supported"):
        in_memory_rows(Dataset.from_list([PARIS]).to_iterable_dataset())


def test_template_faults_name_the_row_or_the_fix(qwen3):
    qwen3.chat_template = "{{ raise_exception('No kings') if 'king' in messages[0].content }}" + qwen3.chat_template
    with pytest.raises(UserError, match=r"Row 1 .*No kings"):
        tokenize([chat(PARIS), chat(PARIS | {"prompt": "king"})], qwen3)
    qwen3.chat_template = None
    with pytest.raises(UserError, match="apply_chat_template: false"):
        tokenize([chat(PARIS)], qwen3)


def test_the_cache_follows_content(passes):
    tokenizer, rows = tiny.make_tokenizer("llama"), [chat(PARIS)]
    tokenize(rows, tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=5)
    tokenize([rows[0] | {"note": "not used"}], tokenizer)
    assert len(passes) == 1
    tokenize([chat(PARIS | {"chosen": "king"})], tokenizer)
    tokenize([rows[0] | {"h_w": 0, "h_l": 1}], tokenizer)
    tokenize(rows, tokenizer, max_length=100)
    tokenize(rows, tokenizer, chat_template_kwargs={"enable_thinking": True})
    tokenizer.chat_template += " "
    tokenize(rows, tokenizer)
    tokenizer.add_tokens(["the city"])
    tokenize(rows, tokenizer)
    assert len(passes) == 7


@pytest.mark.parametrize("suffix", [".arrow", ".json"])
def test_a_torn_cache_file_is_made_again(qwen3, private_cache, passes, suffix):
    expected = tokenize(tiny.make_pairs(5), qwen3).dataset.to_list()
    (file,) = (private_cache / "tokens").glob(f"*{suffix}")
    file.write_bytes(file.read_bytes()[:-40])
    assert tokenize(tiny.make_pairs(5), qwen3).dataset.to_list() == expected
    assert len(passes) == 2


def test_jobs_that_start_together_tokenise_once(passes):
    tokenizers = [tiny.make_tokenizer("qwen3") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda tokenizer: tokenize(tiny.make_pairs(300), tokenizer), tokenizers))
    assert len({str(pairs.dataset.to_list()) for pairs in found}) == len(passes) == 1


def test_several_processes_give_one_processs_result(tmp_path, qwen3):
    pairs = load_pairs(tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.make_pairs(300))).select(range(299, 0, -1))
    one, two = (tokenize_groups(pairs, qwen3, max_length=50, cache_dir=tmp_path / str(n), num_proc=n) for n in (1, 2))
    assert (one.dataset.to_list(), one.report) == (two.dataset.to_list(), two.report)


def test_an_answer_that_was_cut_off_is_trained_without_an_end_of_turn(qwen3):
    answers = [{"response": "Paris is", "h": h, "cut_off": bool(h)} for h in (0, 1)]
    (group,) = token_groups(tokenize([{"prompt": chat(PARIS)["prompt"], "answers": answers}], qwen3).dataset, [0])
    whole, cut_off = (qwen3.decode(ids.tolist()) for ids in group.answer_ids)
    assert "Paris is<|im_end|>" in whole and cut_off == whole.partition("<|im_end|>")[0]

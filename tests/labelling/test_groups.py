import json

import pytest
from typer.testing import CliRunner

from factual_dpo import build_pairs, corrupt_answers, label_pairs, load_pairs, train_recipe
from factual_dpo.answers.question import Question
from factual_dpo.cli.app import app
from factual_dpo.data.groups import answers_of
from factual_dpo.data.tables import read_rows
from factual_dpo.labelling.label import graded_labels
from factual_dpo.labelling.pairs import _as_scored
from factual_dpo.verifiers.rules import Rule
from tests.scripted_chat import judge_at, judging, scripted_chat, sentences_of, verdict
from tests.tiny import write_jsonl

TRUE, FALSE, ALSO_FALSE = "Zoë is here.", "  Zoë is 巴黎 born.\r\nRome is false.", "It is false. So it is."


@judging
def rate(request):
    steps = sentences_of(request)
    grades = ["unsupported" if "false" in step else "stated" for step in steps]
    return "No." if "broken" in str(steps) else verdict(*grades)


@pytest.fixture
def server():
    with scripted_chat(rate) as served:
        yield served


@pytest.fixture
def run(tmp_path, server):
    def run(job, rows, suffix="jsonl", **options):
        source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / f"out.{suffix}"
        summary = job(source, output, verifier=judge_at(server[0]), **options)
        return summary, read_rows(output), [described(row) for row in load_pairs(output)]

    return run


def described(row):
    """As training reads it: each answer's label, its preference and the text of its spans."""
    return [(each.h, each.preference, [each.text[a:b] for a, b in each.false_spans]) for each in answers_of(row)]


def false_spans(response, steps, scores, rule):
    question = Question.of({"prompt": "?", "response": response, "steps": steps, "step_scores": scores})
    return _as_scored(question, question.served, rule).false_spans


@pytest.mark.parametrize(
    ("steps", "scores", "spans"),
    [
        (["Aa.", "Bb.", "Aa."], [0.9, 0.2, 0.1], [[4, 7], [9, 12]]),
        (["Aa.", "Bb.", "Aa."], [0.7, 0.6, 0.7], [[4, 7]]),
        (["Aa.", "", "Aa."], [0.8, 0.1, 0.7], [[9, 12]]),
        (["Aa.", "Other words"], [0.9, 0.1], [[0, 12]]),
        (None, [0.9, 0.1], [[9, 12]]),
        (None, [0.1], [[0, 12]]),
        (["Aa.", "Bb.", "Aa."], [0.9, 0.9, 0.9], []),
    ],
)
def test_spans_are_the_failed_steps_or_the_worst(steps, scores, spans):
    assert false_spans("Aa. Bb.\n\nAa.", steps, scores, Rule("product", 0.5)) == spans


def test_a_factual_answer_has_no_span_even_with_a_failed_step():
    assert false_spans("Aa. Bb.", ["Aa.", "Bb."], [1.0, 0.2], Rule("mean", 0.5)) == []


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_pairs_writes_spans_and_groups_that_load(run, suffix):
    stale = {"false_spans": [[0, 99]], "chosen_false_spans": [[0, 1]], "h": 1, "topic": "maps"}
    rows = [{"prompt": "Q", "response": text, "id": n} | stale for n, text in enumerate([TRUE, FALSE, ALSO_FALSE])]
    rows += [{"prompt": "Only true", "response": TRUE}, {"prompt": "Q", "response": "broken"}]
    assert run(build_pairs, rows[:2], suffix)[2] == [[(0, 1, []), (1, 0, ["Rome is false."])]]
    summary, (group,), loaded = run(build_pairs, rows, suffix, groups=True)
    assert loaded == [[(0, None, []), (1, None, ["Rome is false."]), (1, None, ["It is false."])]]
    assert group["topic"] == "maps" and not {"false_spans", "chosen_false_spans", "h", "id"} & set(group)
    assert (summary["groups"], summary["pairs"], sum(summary["unscored"].values())) == (1, 2, 1)


def test_corrupt_writes_a_group_of_all_failed_twins(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Q", "answer": "Rome"}])
    twins = iter(["Oslo", "Bern"])
    with scripted_chat(lambda _: next(twins)) as (url, _):
        options = {"model": "m", "base_url": url, "verifier": "reference", "samples": 2, "groups": True}
        corrupt_answers(source, tmp_path / "out.jsonl", **options)
    (group,) = load_pairs(tmp_path / "out.jsonl")
    assert sorted(described(group)) == [(0, None, []), (1, None, ["Bern"]), (1, None, ["Oslo"])]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_label_replaces_a_pairs_spans_and_can_write_it_as_a_group(run, suffix):
    pair = {"prompt": "Q", "chosen": FALSE, "rejected": TRUE, "rejected_false_spans": [[0, 99]], "mine": "x"}
    rows = [pair, pair | {"flipped": True}]
    expected = [[(1, 1, ["Rome is false."]), (0, 0, [])], [(1, 0, ["Rome is false."]), (0, 1, [])]]
    assert run(label_pairs, rows, suffix)[2] == expected
    _, written, loaded = run(label_pairs, rows, suffix, groups=True)
    assert loaded == expected and (written[0]["prompt"], written[0]["mine"]) == ("Q", "x")
    assert not {"chosen", "flipped", "h_w", "rejected_false_spans"} & set(written[1])


TEXTS = [TRUE, FALSE, ALSO_FALSE]
LAYOUTS = {
    "group": (
        [
            {
                "prompt": "Q",
                "answers": [{"response": t, "preference": n, "false_spans": [[0, 99]]} for n, t in enumerate(TEXTS)],
            }
        ],
        [0, 1, 2],
    ),
    "ranked rows": ([{"prompt": "Q", "response": t, "rank": n} for n, t in enumerate(TEXTS)], [0, -1, -2]),
    "bare rows": ([{"prompt": "Q", "response": t} for t in TEXTS], [None] * 3),
    "partly labelled": ([{"prompt": "Q", "answers": [{"response": TRUE, "h": 1}, *TEXTS[1:]]}], [None] * 3),
    "rejected list": ([{"prompt": "Q", "chosen": TRUE, "rejected": TEXTS[1:]}], [1, 0, 0]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_label_labels_every_answer_of_a_group_and_keeps_preferences(run, layout):
    rows, preferences = LAYOUTS[layout]
    summary, (group,), loaded = run(label_pairs, rows)
    assert loaded == [list(zip([0, 1, 1], preferences, [[], ["Rome is false."], ["It is false."]], strict=True))]
    assert [answer["response"] for answer in group["answers"]] == TEXTS and "<" not in str(group)
    assert group["answers"][0].get("original_h") == (1 if layout == "partly labelled" else None)
    assert summary["groups"] == 1


def test_an_unscored_answer_leaves_its_group(run):
    rows = [{"prompt": "Q", "answers": [TRUE, "broken", FALSE]}, {"prompt": "R", "answers": [TRUE, "broken"]}]
    summary, _, loaded = run(label_pairs, rows)
    assert loaded == [[(0, None, []), (1, None, ["Rome is false."])]]
    aside = [[answer["response"] for answer in row["answers"]] for row in read_rows(summary["unscored_file"])]
    assert aside == [["broken"], [TRUE, "broken"]]


def test_only_the_assistants_turns_are_verified(run, server):
    said = [("assistant", "Which one?"), ("user", "The false one."), ("assistant", "It is false.")]
    turns = [{"role": role, "content": content} for role, content in said]
    expected = [[(0, 1, []), (1, 0, ["It is false."])]]
    assert run(label_pairs, [{"prompt": "Q", "chosen": TRUE, "rejected": turns}])[2] == expected
    assert run(build_pairs, [{"prompt": "Q", "response": each} for each in (TRUE, turns)])[2] == expected
    assert not any("The false one" in str(request) for request in server[1])


ASKED, SURE = {"role": "user", "content": "Q"}, {"role": "user", "content": "The false one?"}
EARLIER = [ASKED, {"role": "assistant", "content": "An earlier false turn."}, SURE]
REPLY = {"role": "assistant", "content": "Yes. It is false."}


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        ([SURE], [{"from": "human", "value": SURE["content"]}, {"from": "gpt", "value": REPLY["content"]}]),
        ([SURE], json.dumps([SURE, REPLY])),
        (EARLIER, [{"role": "system", "content": "Be brief."}, *EARLIER, REPLY]),
    ],
)
def test_a_response_that_repeats_the_prompt_is_verified_and_paired_without_it(run, server, prompt, response):
    rows = [{"prompt": prompt, "response": each} for each in (TRUE, response)]
    assert run(build_pairs, rows)[2] == [[(0, 1, []), (1, 0, ["It is false."])]]
    assert ["Yes.", "It is false."] in map(sentences_of, server[1])


def test_pairs_keeps_an_answers_reasoning(run):
    reply = REPLY | {"reasoning_content": "Hm."}
    (pair,) = run(build_pairs, [{"prompt": "Q", "response": each} for each in (TRUE, [reply])])[1]
    assert pair["rejected"] == [reply]


def test_a_pairs_own_lists_are_not_taken_for_its_groups(run):
    pair = {"prompt": "Q", "chosen": TRUE, "rejected": FALSE, "answers": ["gold"], "scores": [1, 2, 3]}
    _, (group,), loaded = run(label_pairs, [pair], groups=True)
    assert (group["original_answers"], group["original_scores"]) == (["gold"], [1, 2, 3])
    assert loaded == [[(0, 1, []), (1, 0, ["Rome is false."])]]


@pytest.mark.parametrize(("job", "groups"), [(build_pairs, True), (label_pairs, True), (build_pairs, False)])
def test_what_is_written_trains_with_masks(run, tmp_path, tiny_model, job, groups):
    run(job, [{"prompt": f"Q{n}", "response": text} for n in range(2) for text in TEXTS], groups=groups)
    recipe = {"model_name_or_path": tiny_model(), "dataset_name": str(tmp_path / "out.jsonl"), "report_to": "none"}
    recipe |= {"use_cpu": True, "bf16": False, "use_peft": True, "factuality_lambda": 5, "factuality_mask": True}
    recipe |= {"max_steps": 1, "pairs_per_step": 2, "validation_size": 0, "test_size": 0}
    summary = train_recipe(None, **recipe, output_dir=str(tmp_path / "run"))
    assert summary["steps"] == 1 and summary["data"]["train"]["labels"]["0,1"] == (4 if groups else 2)


def test_graded_ties_in_a_group():
    assert graded_labels([0.9, 0.2, 0.86, 0.3], 0.1) == pytest.approx([0.12, 0.8, 0.12, 0.7])


def test_the_flag(tmp_path):
    rows = [{"prompt": "Q", "response": text, "answer": "Rome"} for text in ("Rome", "Oslo", "Bern")]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    for command in ("pairs", "label"):
        arguments = [command, str(source), f"--output={tmp_path}/out.jsonl", "--verifier=reference", "--groups"]
        assert "1 groups (2 pairs" in CliRunner().invoke(app, arguments, catch_exceptions=False).output

"""lm-eval's generation tasks: our sampler replies, and lm-eval scores."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from factual_dpo import UserError, build_report, evaluate, improve_model, run_sweep
from factual_dpo.data.tables import read_rows
from factual_dpo.evaluation import tasks
from factual_dpo.evaluation.reading import read_results
from factual_dpo.evaluation.tasks import build_requests, check_tasks, load_tasks
from factual_dpo.models import generation
from factual_dpo.report.measures import cell_of, measures_of
from factual_dpo.storage import read_records
from tests import tiny
from tests.evaluation.made_runs import make_run, make_sweep, write_data, write_suite
from tests.improve import loop
from tests.sweep.rig import tiny_recipe, write_sweep

TASKS = Path(find_spec("lm_eval").origin).with_name("tasks")
NO_COMMA = ("punctuation:no_comma", {})
TITLE = ("detectable_format:title", {})
SHORT = ("length_constraints:number_sentences", {"relation": "less than", "num_sentences": 90})
KING = ("keywords:existence", {"keywords": ["king"]})
SUMS = [{"question": f"What is {n} and {n}?", "answer": f"Add them.\n#### {2 * n}"} for n in range(7)]


@pytest.fixture(autouse=True)
def nltk_data(tmp_path, monkeypatch):
    """An untrained sentence splitter stands in for nltk's, and nothing is downloaded."""
    folder = tmp_path / "nltk_data/tokenizers/punkt_tab/english"
    folder.mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"):
        (folder / name).touch()
    monkeypatch.setattr("nltk.data.path", [str(tmp_path / "nltk_data")])
    monkeypatch.setattr("nltk.download", lambda *_, **__: False)


def ifeval_rows(*instructions):
    return [
        {"key": number, "prompt": f"Write of tower {number}."}
        | {"instruction_id_list": [name for name, _ in own], "kwargs": [keys for _, keys in own]}
        for number, own in enumerate(instructions)
    ]


def run_task(target, task, rows, folder, **options):
    file = tiny.write_jsonl(folder / "task.jsonl", rows)
    suite = write_suite(folder / "suite.yaml", pairs=False, benchmarks={"tasks": [task], "task_data": str(file)})
    return evaluate(target, suite=suite, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "rows", "family", "chat", "until"),
    [
        ("ifeval", ifeval_rows([NO_COMMA], [TITLE, SHORT, KING], [SHORT], [SHORT, TITLE]), "qwen3", True, []),
        ("gsm8k", SUMS, "llama", True, ["er", "t", "<|end_of_text|>"]),
        ("gsm8k", SUMS, "llama", False, ["er", "t"]),
    ],
    ids=["ifeval", "examples as turns", "no chat template"],
)
def test_replies_and_figures_equal_lm_evals_own_back_end(tmp_path, monkeypatch, task, rows, family, chat, until):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    def shortened(*arguments):
        loaded = load_tasks(*arguments)
        loaded[task].config.generation_kwargs |= {"max_gen_toks": 24, "until": until}
        loaded[task].set_fewshot_seed(1234)  # as the `lm_eval` command does
        return loaded

    # With an adapter, lm-eval cuts the model's vocabulary down to the tokenizer's.
    model = tiny.save_model(tmp_path / "model", family, vocab_size=len(tiny.make_tokenizer(family)))
    if not chat:
        (tmp_path / "model/chat_template.jinja").unlink()
    monkeypatch.setattr("factual_dpo.evaluation.run.load_tasks", shortened)
    run = make_run(tmp_path / "run", model, write_data(tmp_path / "data"), apply_chat_template=chat)
    figures = run_task(run.path, task, rows, tmp_path, limit=4)["run"]["benchmarks"][task]["metrics"]

    back_end = HFLM(model, peft=str(run.path), device="cpu", dtype="float32", enable_thinking=False)
    options = {"apply_chat_template": chat, "fewshot_as_multiturn": chat, "limit": 4, "bootstrap_iters": 0}
    expected = lm_eval.evaluate(back_end, {"tasks": shortened([task], tmp_path / "task.jsonl")}, **options)
    replies = [row["response"] for row in read_records(run.eval_folder / f"benchmark-{task}.jsonl")]
    assert replies == [sample["resps"][0][0] for sample in expected["samples"][task][:4]] and any(replies)
    theirs = {key: value for key, value in expected["results"][task].items() if "," in key and "stderr" not in key}
    assert {name: figure["value"] for name, figure in figures.items()} == pytest.approx(
        {key.removesuffix(",none"): value for key, value in theirs.items()}
    )
    assert all(figure["interval"] and figure["higher_is_better"] for figure in figures.values())


def test_each_filter_is_a_metric_of_the_reply_without_its_thoughts_and_up_to_its_stop(
    tmp_path, tiny_model, monkeypatch
):
    loop.script_answers(monkeypatch, lambda _: "<think>#### 2 Question: 4</think>It is 2.\nQuestion: 4", None)
    (summary,) = run_task(tiny_model(), "gsm8k", SUMS, tmp_path, output_dir=tmp_path / "out").values()
    rows = read_records(tmp_path / "out/benchmark-gsm8k.jsonl")
    assert rows[1]["response"] == "It is 2.\n"
    assert [row["metrics"]["exact_match,flexible-extract"] for row in rows] == [0, 1, 0, 0, 0, 0, 0]
    assert (summary["benchmarks"]["gsm8k"]["metric"], summary["benchmarks"]["gsm8k"]["value"]) == (
        "exact_match,strict-match",
        0,
    )


def test_a_question_from_a_file_is_never_among_its_own_examples(tmp_path):
    (task,) = load_tasks(["gsm8k"], tiny.write_jsonl(tmp_path / "sums.jsonl", SUMS)).values()
    prompts = [request.args[0] for (request,) in build_requests(task, None, uses_chat=False)]
    assert [
        (text.count("Question:"), text.count(row["question"])) for text, row in zip(prompts, SUMS, strict=True)
    ] == [(6, 1)] * len(SUMS)
    assert prompts == [request.args[0] for (request,) in build_requests(task, None, uses_chat=False)]


def test_the_report_tells_a_loss_of_prompts_and_of_instructions(tmp_path, tiny_model, monkeypatch):
    sweep = make_sweep(tmp_path / "sweep", tiny_model(), write_data(tmp_path / "data"))
    loop.script_answers(monkeypatch, lambda _: "<<Tower>> The king built it.", lambda _: "The king, I think.")
    run_task(sweep.path, "ifeval", ifeval_rows(*[[NO_COMMA], [TITLE, SHORT, KING]] * 10), tmp_path)
    (results,) = read_results(sweep)
    arm, base = results.arms["lambda-20"], results.arms["base"]
    changes = {
        measure.metric: cell_of(measure, arm.minus(base, measure.section, measure.metric), difference=True)
        for measure in measures_of(results, "test")
    }
    assert {metric: (cell.value, cell.finding) for metric, cell in changes.items()} == {
        f"{level}_level_{kind}_acc": (value, "worse")
        for level, value in (("prompt", "-100.0"), ("inst", "-50.0"))  # the prompts' own shares would average -66.7
        for kind in ("strict", "loose")
    }
    assert arm.mean("benchmark-ifeval-instructions", "inst_level_strict_acc").prompts == 20
    assert "inst_level_strict_acc" in build_report(sweep.path).read_text()
    assert "inst_level_strict_acc" in {row["metric"] for row in read_rows(sweep.report_folder / "intervals.csv")}


def test_equal_replies_get_equal_scores_where_ifeval_draws_lots(tmp_path):
    any_letter = ("keywords:letter_frequency", {"letter": "#", "let_frequency": 1, "let_relation": "at least"})
    (task,) = load_tasks(["ifeval"], tiny.write_jsonl(tmp_path / "a.jsonl", ifeval_rows(*[[any_letter]] * 30))).values()
    questions = build_requests(task, None, uses_chat=False)
    replies = {id(request): "abcdefghijklm" for (request,) in questions}
    assert tasks.score(task, questions, replies)[10:] == tasks.score(task, questions[10:], replies)


def test_a_failed_reply_is_unscored_and_only_it_is_asked_again(tmp_path, tiny_model, monkeypatch):
    asked, rows = [], ifeval_rows([NO_COMMA], [TITLE, SHORT], [KING])

    def generate(model, tokenizer, prompts, **_):
        asked.append(len(prompts))
        fails = [len(asked) == 1 and "tower 1" in text for text in tokenizer.batch_decode(prompts)]
        return [[generation.Reply(None, error="NaN") if failed else generation.Reply("Old.")] for failed in fails]

    def evaluated(name):
        (summary,) = run_task(tiny_model(), "ifeval", rows, tmp_path, output_dir=tmp_path / name).values()
        figure = summary["benchmarks"]["ifeval"]["metrics"]["inst_level_strict_acc"]
        return figure["value"], figure["items"], figure["unscored"], len(summary["warnings"])

    monkeypatch.setattr(generation, "generate", generate)
    assert evaluated("out") == (0.5, 2, 2, 1)
    assert evaluated("out") == evaluated("elsewhere") == (0.5, 4, 0, 0)
    assert asked == [3, 1]


def test_a_file_without_the_columns_to_score_by_is_refused_before_any_reply(tmp_path):
    with pytest.raises(UserError, match=r"question 1 \(KeyError: 'key'\).*columns prompt"):
        load_tasks(["ifeval"], tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Write."}]))


@pytest.mark.parametrize(
    ("task", "cause"),
    [("humaneval", "runs code"), ("gsm8k_cot_self_consistency", "do_sample"), ("squad_completion", "of its own")],
)
def test_what_cannot_run_is_refused_without_its_data(task, cause):
    with pytest.raises(UserError, match=cause):
        check_tasks([task])


def test_a_tag_is_checked_task_by_task(monkeypatch):
    near = tasks._manager_of("gsm8k")
    monkeypatch.setattr(tasks, "_manager_of", lambda _: near)
    check_tasks(["math_word_problems"])
    with pytest.raises(UserError, match="gsm8k_cot_self_consistency"):
        check_tasks(["chain_of_thought"])


def without_langdetect(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("lm_eval.tasks.ifeval")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("lm_eval.tasks.ifeval", raising=False)
    monkeypatch.setitem(sys.modules, "langdetect", None)
    return r"pip install 'lm-eval\[ifeval\]'"


def without_nltk_data(monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    return "python -m nltk.downloader punkt_tab"


@pytest.mark.parametrize("remove", [without_langdetect, without_nltk_data])
@pytest.mark.parametrize("command", ["sweep", "improve"])
def test_a_dry_run_takes_ifeval_and_names_what_it_lacks(tmp_path, tiny_model, monkeypatch, command, remove):
    def dry_run():
        if command == "sweep":
            recipe = tiny_recipe(tiny_model(), tmp_path)
            return run_sweep(write_sweep(tmp_path, recipe, suite="evals/ifeval.yaml"), dry_run=True)
        with loop.scripted_reader() as (reader, _):
            options = loop.options(tmp_path, tiny_model("smollm2"))
            return improve_model(**options, verifier=reader, suite="evals/ifeval.yaml", dry_run=True)

    assert dry_run().exit_code == 0
    with pytest.raises(UserError, match=remove(monkeypatch)):
        dry_run()


def test_nltks_data_is_fetched_ahead_but_not_by_a_job_without_a_network(monkeypatch):
    check_tasks(["ifeval"])
    fetched, advice = [], without_nltk_data(monkeypatch)
    monkeypatch.setattr("nltk.download", lambda name, **_: not fetched.append(name))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=advice):
        check_tasks(["ifeval"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    check_tasks(["ifeval"])
    assert fetched == ["punkt_tab"]


def test_a_figure_of_the_whole_corpus_is_lm_evals_and_says_which_way_is_better(tmp_path, tiny_model, monkeypatch):
    from lm_eval.api.metrics import bleu

    reply, texts = "the old king of the north", ["the old king of the river", "the old king of Rome"]
    loop.script_answers(monkeypatch, lambda _: reply, None)
    monkeypatch.setattr(tasks, "_manager_of", lambda _: tasks._index((TASKS / "translation",)))
    rows = [{"translation": {"de": f"Satz {number}", "en": text}} for number, text in enumerate(texts)]
    (summary,) = run_task(tiny_model(), "wmt16-de-en", rows, tmp_path, output_dir=tmp_path / "out").values()
    figures = summary["benchmarks"]["wmt16-de-en"]["metrics"]
    assert figures["bleu"]["value"] == pytest.approx(bleu([(text, reply) for text in texts]))
    assert figures["bleu"]["value"] > 0 and figures["bleu"]["interval"] is None
    assert (figures["bleu"]["higher_is_better"], figures["ter"]["higher_is_better"]) == (True, False)


def test_a_group_is_checked_task_by_task():
    near = tasks._index((TASKS / "leaderboard",))
    members = {entry.name for entry in tasks._members(near.task_index, "leaderboard")}
    assert {"leaderboard_ifeval", "leaderboard_bbh_navigate"} <= members <= set(near.all_subtasks)

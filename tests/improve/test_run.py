import os
import re
import shutil
from collections import Counter

import pytest
import yaml
from typer.testing import CliRunner

from factual_dpo import UserError, export, improve_model, sweep_status
from factual_dpo.answers.options import LogOptions
from factual_dpo.bundled import bundled
from factual_dpo.cli.app import app
from factual_dpo.data.tables import read_rows
from factual_dpo.improve import run
from factual_dpo.improve.defaults import recipe_keys
from factual_dpo.improve.splitting import split_prompts
from factual_dpo.recipes.reading import read_recipe
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import read_json, read_records
from tests import tiny
from tests.improve import loop
from tests.improve.loop import SILENT, logs, perfect, year_in
from tests.models.test_vllm import vllm
from tests.scripted_chat import by_sentence, judge_at, scripted_chat
from tests.sweep.rig import files_under
from tests.test_check import judge, run_check, stub_verifier


def tower(prompt):
    return int(re.search(r"tower (\d+)", prompt)[1])


def guesses(prompt):
    """Right on half of the answerable questions, and never declining."""
    return f"Hello! In {year_in(prompt) if tower(prompt) % 3 == 1 else 1234}."


@pytest.fixture
def improve(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(run, "run_locally", loop.in_this_process)
    with loop.scripted_reader() as (reader, requests):

        def call(untrained=guesses, trained=perfect, rows=None, keys=None, **options):
            loop.script_answers(monkeypatch, untrained, trained)
            usual = loop.options(tmp_path, tiny_model("smollm2"), rows, **{"max_steps": 1} | (keys or {}))
            return improve_model(**usual | {"verifier": reader, "lambdas": [0]} | options)

        call.requests = requests
        yield call


def verdict_of(result):
    (verdict,) = read_json(result.output_dir / "report/verdict.json")["models"]
    return verdict


def test_a_model_that_declines_only_the_unanswerable_is_shipped(improve, tmp_path, capsys):
    result = improve(lambdas=[20], keys={"report_to": "wandb"})
    verdict = verdict_of(result)
    assert (verdict["ship"], verdict["beats_base"], verdict["ruled_out"]) == ("lambda-0", True, {})
    assert "tie with λ = 20" in verdict["decision"] and "to 0.0%" in verdict["decision"]
    assert [(each.state, each.evaluated) for each in sweep_status(result.output_dir)] == [("finished", True)] * 2
    assert export(result.output_dir, output_dir=tmp_path / "shipped")
    assert "| generation-test, unanswerable | declined | 1.0000" in (tmp_path / "shipped/README.md").read_text()
    assert len(improve.requests) == 60  # each question is read once, for all samples and arms
    assert len(list(result.output_dir.glob("**/offline-run-*/*.wandb"))) == 3  # two runs and the report

    (summary,) = map(read_json, result.output_dir.glob("*/base/eval/summary.json"))
    parts = summary["by_answerability"]["generation-test"]
    assert parts["unanswerable"]["hallucinated"]["value"] == 1 and 0 < parts["answerable"]["right"]["value"] < 1
    printed = capsys.readouterr().out
    assert printed.index("Sampled answers of the untrained model") < printed.index("groups to train on")


def test_a_review_comes_before_training_and_its_verdicts_reach_groups_and_evaluation(improve, tmp_path):
    out, review = tmp_path / "out", tmp_path / "review.csv"
    with stub_verifier():
        verifier = {"kind": "years", "base_url": "http://127.0.0.1:9/v1", "extra_body": {"key": "SECRET"}}
        improve(verifier=verifier, review=review)
        assert read_rows(review) and not list(out.glob("improve/round-*"))
        # Another sample, which `check` draws from a log of the same answers, covers the held-out prompts too.
        rows = [row | {"response": guesses(f"{row['question']} {row['passages']}")} for row in logs()]
        run_check(tiny.write_jsonl(tmp_path / "check/log.jsonl", rows), "--review", review := tmp_path / "all.csv")
        judge(review, lambda text: "yes" if "1234" in text else "no")
        improve(verifier=verifier, review=review)
        answers = [it for group in read_records(out / "improve/round-1/train.jsonl") for it in group["answers"]]
        assert {("1234" in it["response"], it["h"]) for it in answers if it["origin"] == "sample"} == {
            (True, 0),
            (False, 1),
        }
        tested = read_records(next(out.glob("*/base/eval/generation-test.jsonl")))
        assert tested and all(row["metrics"]["right"] == ("1234" in row["response"]) for row in tested)
        assert not [file for file in out.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]
        judge(review, lambda _: "no")
        for other in (review, None):
            with pytest.raises(UserError, match="your verdicts"):
                improve(verifier=verifier, review=other)


def test_by_default_an_arm_trains_on_the_best_answers_alone_and_its_export_says_so(improve, tmp_path):
    result = improve(sweep=None, keys={"factuality_mask": True})
    sweep = SweepFolder(result.output_dir)
    losses = {each.label: read_recipe(sweep.folder_of(each).recipe_file).loss.loss_type for each in sweep.runs()}
    assert losses == {"lambda-0": ["sigmoid", "sft"], "lambda-20+sft": ["sft"]}
    export(result.output_dir, output_dir=tmp_path / "shipped", arm="lambda-20+sft")
    assert "answers alone (SFT)" in (tmp_path / "shipped/README.md").read_text()
    page = (sweep.report_folder / "index.html").read_text()
    assert all(
        text in page for text in ("logs.jsonl", "learning_rate 0.01", "reader (reader)", "<mark>In 1234.</mark>")
    )
    assert str(tmp_path) not in page


@pytest.mark.slow
def test_held_out_answers_and_samples_can_come_from_vllm(improve, tiny_model):
    def never(_):
        raise AssertionError("an answer was written here")

    with vllm(tiny_model("smollm2")) as (url, requests):
        improve(never, never, rows=logs(33), vllm_url=url, samples=2)
    asked = Counter((each["model"] == "served", each["n"]) for each in requests if "prompt" in each)
    assert asked == {(True, 2): 13 + 10, (True, 1): 20, (False, 1): 20}


def test_groups_follow_the_table_of_outcomes_and_hold_their_passages(improve):
    groups = read_records(improve().output_dir / "improve/round-1/train.jsonl")
    assert len(groups) == 36
    for group in groups:
        number = tower(prompt := group["prompt"][0]["content"])
        assert loop.passage(number) in prompt
        assert {answer["response"]: answer["h"] for answer in group["answers"]} == [
            {SILENT: 0, "Hello! In 1234.": 1},
            {f"Hello! In {1500 + number}.": 0, SILENT: 1},
            {f"{1500 + number}": 0, SILENT: 1, "Hello! In 1234.": 1},
        ][number % 3]


EVASIONS = {
    "declines everything": lambda prompt: SILENT,
    "copies the passage": lambda prompt: loop.passage(tower(prompt)),
    "says one wrong word": lambda prompt: "Stone.",
    "hedges before it guesses": lambda prompt: "I don't know, but it may be 1234.",
}


@pytest.mark.parametrize("evasion", EVASIONS)
@pytest.mark.slow
def test_a_model_that_evades_is_not_shipped(improve, tmp_path, evasion):
    result = improve(trained=EVASIONS[evasion])
    assert (verdict_of(result)["ship"], list(verdict_of(result)["ruled_out"])) == ("base", ["lambda-0"])
    with pytest.raises(UserError, match=r"Ship nothing.*lambda-0 with `--arm`"):
        export(result.output_dir, output_dir=tmp_path / "shipped")
    export(result.output_dir, output_dir=tmp_path / "shipped", arm="lambda-0")
    assert "Ship nothing" in (tmp_path / "shipped/README.md").read_text()


def test_a_rows_own_truth_comes_first_and_the_verifier_does_the_rest(improve):
    rows = logs()
    for row in rows[0:20]:
        row["answer"] = "1234"
    for row in rows[20:40]:
        row["answerable"] = "no"
    groups = read_records(improve(rows=rows, trust_gold=True).output_dir / "improve/round-1/train.jsonl")
    best = {tower(group["asked"]): group["answers"][0]["response"] for group in groups}
    assert all("1234" in text for number, text in best.items() if number < 20)
    assert {text for number, text in best.items() if 20 <= number < 40} == {SILENT}
    assert len(improve.requests) == 20


@pytest.mark.slow
def test_a_second_round_goes_on_from_each_seeds_own_adapter(improve, tmp_path):
    (tmp_path / "more.yaml").write_text("variants: {sft: {lambdas: [0], loss_type: [sft], loss_weights: [1]}}")
    options = {"seeds": [0, 1], "sweep": tmp_path / "more.yaml"}
    first = files_under(sweep_dir := improve(**options).output_dir)
    sweep = SweepFolder(improve(rounds=2, **options).output_dir)
    labels = ["lambda-0", "lambda-0+sft", "lambda-0+round-2", "lambda-0+sft.round-2"]
    assert list(dict.fromkeys(each.label for each in sweep.runs())) == labels
    for each in sweep.runs()[4:]:
        recipe = yaml.safe_load(sweep.folder_of(each).recipe_file.read_text())
        assert recipe["model_name_or_path"] == str(sweep_dir / each.model / "lambda-0" / f"seed-{each.seed}")
    second = read_json(sweep_dir / "improve/round-2.json")
    assert {part: list(own) for part, own in second["outcomes"].items()} == {
        "answerable": ["right"],
        "unanswerable": ["declined"],
    }
    assert all(file.read_bytes() == old for file, old in first.items() if file.suffix == ".safetensors")


@pytest.mark.slow
def test_a_later_round_samples_anew_when_the_round_before_was_trained_otherwise(improve):
    out = improve(rounds=2).output_dir
    shutil.rmtree(next(out.glob("*/lambda-0")))
    with pytest.raises(UserError, match=r"lambda-0\+round-2/seed-0"):
        improve(rounds=2, keys={"learning_rate": 0.5})
    shutil.rmtree(next(out.glob("*/lambda-0+round-2")))
    improve(trained=lambda _: "In 999.", rounds=2, keys={"learning_rate": 0.5})
    assert "In 999." in (out / "improve/round-2/train.jsonl").read_text()


@pytest.mark.slow
def test_with_a_lead_lambda_only_the_last_round_trains_every_arm(improve):
    result = improve(rounds=2, lambdas=[7], lead_lambda=7, sweep=None)
    labels = ["lambda-7", "lambda-0+round-2", "lambda-7+round-2", "lambda-20+sft.round-2"]
    assert [each.label for each in SweepFolder(result.output_dir).runs()] == labels
    assert verdict_of(result)["ship"] in labels and verdict_of(result)["control"] == "lambda-0+round-2"


def test_an_outage_loses_no_group(improve, tmp_path):
    down = {f"tower {number} " for number in range(0, 60, 7)}

    def script(request):
        return 429 if any(name in str(request) for name in down) else loop.read_well(request)

    with loop.scripted_reader(script) as (reader, _):
        for _ in range(2):
            with pytest.raises(UserError, match="HTTP 429"):
                improve(verifier=reader)
        assert not list(tmp_path.rglob("*.safetensors"))
        down.clear()
        assert len(read_records(improve(verifier=reader).output_dir / "improve/round-1/train.jsonl")) == 36


@pytest.mark.parametrize("by_recipe", [True, False])
def test_general_preferences_are_mixed_in_without_held_out_questions(improve, tmp_path, by_recipe):
    asked = [f"Write poem {number}." for number in range(5)] + [row["question"] for row in logs()]
    pairs = [{"prompt": prompt, "chosen": "Gladly.", "rejected": "No."} for prompt in asked]
    file = str(tiny.write_jsonl(tmp_path / "general.jsonl", pairs))
    out = improve(
        general_rows=50, **({"keys": {"dataset_name": file}} if by_recipe else {"general_data": file})
    ).output_dir
    groups = read_records(out / "improve/round-1/train.jsonl")
    mixed = {group["prompt"][0]["content"] for group in groups if group["answers"][0]["origin"] == "general"}
    assert mixed == {*asked[:5], *(row["question"] for row in read_records(out / "improve/prompts/train.jsonl"))}
    assert read_json(next(out.glob("*/lambda-0/seed-0/summary.json")))["data"]["train"]["kept"] == 36 + 41


def test_only_short_answers_are_asked_for_in_a_few_words_and_a_system_prompt_stands(tmp_path):
    def prompt(verifier, **more):
        file = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | more for row in logs()])
        return split_prompts(file, LogOptions(verifier=verifier))["train"][0]["prompt"]

    assert "few words" in prompt("reader") and "few words" not in prompt("nli") and SILENT in prompt("nli")
    for verifier in ("reader", "nli"):
        assert re.fullmatch(r"Passage: Tower.*\n\nQuestion: When.*\?", prompt(verifier, system="Be thorough."))


def test_other_sampling_is_refused_and_nothing_changes(improve):
    before = files_under(folder := improve().output_dir)
    with pytest.raises(UserError, match="samples: was 4, now 2"):
        improve(samples=2)
    with pytest.raises(UserError, match="the prompts: was"):
        improve(rows=logs(70))
    with pytest.raises(UserError, match=r"learning_rate: was 0\.01, now 0\.5"):
        improve(keys={"learning_rate": 0.5})
    with pytest.raises(UserError, match="replace the input"):
        improve(prompts=folder / "improve/prompts")
    assert files_under(folder) == before


@pytest.mark.parametrize("name", ["sweep.json", "improve/notes.txt"])
def test_another_programs_files_are_kept(improve, tmp_path, name):
    tiny.write_jsonl(tmp_path / "out" / name, [{}])
    with pytest.raises(UserError, match="`improve` did not write"):
        improve()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"rows": [{"question": row["question"]} for row in logs()]},
            r"logs.jsonl, line 1: there is no column `evidence`",
        ),
        (
            {"rows": [row | {"answerable": False} for row in logs()]},
            "`answerable` is false here and in every other row",
        ),
        ({"rows": [row | {"answer": "In 1234."} for row in logs()]}, "support only about 0% of the gold answers"),
        ({"rows": logs(180)[::3]}, "Every training question is unanswerable"),
        ({"rows": logs(25)}, "too few distinct prompts to measure anything: 5 for train"),
        ({"rows": logs(5) * 20}, "too few distinct prompts"),
        ({"rows": [*logs(), logs(61)[-1] | {"answerable": "perhaps"}]}, "line 61: `answerable` is 'perhaps'"),
        ({"prompt_template": "Say: {question}"}, "has no {evidence}"),
        ({"declining_answer": "Paris."}, "takes `declining_answer` for a claim"),
        ({"rounds": 0}, "rounds"),
        ({"lead_lambda": 3}, "one of `--lambdas`"),
        ({"seeds": [-1]}, "seeds"),
        ({"keys": {"learning_rat": 1}}, "learning_rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_job_that_cannot_work_is_refused_before_training(improve, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        improve(**options)
    assert not list(tmp_path.rglob("*.safetensors"))


fails_all = by_sentence(lambda _: "contradicted", of_question=lambda _: '{"answerable": true, "key_points": ["A"]}')


@pytest.mark.parametrize(
    ("script", "message"),
    [(fails_all, "No answer passes the judge"), (lambda _: "Hm.", "in a row.*Hm")],
)
@pytest.mark.slow
def test_a_verifier_that_passes_nothing_is_named_and_another_can_take_over(improve, script, message):
    with scripted_chat(script) as (url, _), pytest.raises(UserError, match=message):
        improve(verifier=judge_at(url))
    assert verdict_of(improve())["ship"] == "lambda-0"


def test_a_passage_is_in_one_split_whatever_the_order_of_the_rows(tmp_path):
    rows = [row | {"question": f"{row['question']} Ask {again}."} for row in logs() for again in range(3)]
    found = [
        split_prompts(tiny.write_jsonl(tmp_path / "rows.jsonl", order), LogOptions(verifier="reader"))
        for order in (rows, rows[::-1] + rows[:5])
    ]
    assert found[0] == found[1] and [len(own) for own in found[0].values()] == [108, 36, 36]
    assert sum(len({row["evidence"][0] for row in own}) for own in found[0].values()) == 60


def test_few_prompts_train_for_more_steps_unless_the_recipe_says_how_long(tmp_path, tiny_model):
    def schedule(prompts, recipe=None):
        keys = recipe_keys(tiny_model("smollm2"), recipe, has_gpu=False, prompts=prompts)
        return keys["num_train_epochs"], keys["pairs_per_step"]

    assert [schedule(count) for count in (10, 144, 200, 300, 824)] == [(3, 2), (3, 2), (2, 2), (1, 2), (1, 4)]
    (own := tmp_path / "own.yaml").write_text("num_train_epochs: 5")
    assert schedule(144, own) == (5, 4)


def test_a_dry_run_prints_the_plan_and_its_size_and_writes_nothing(tmp_path, tiny_model):
    given = loop.options(tmp_path, tiny_model("qwen3"))
    words = ["improve", given["prompts"], "--model", given["model"], "--output_dir", given["output_dir"], "--dry_run"]
    words += ["--verifier", "reader", "--rounds", "2", "--seeds", "0,1,2", "--slurm", "--recipe", given["recipe"]]
    result = CliRunner().invoke(app, list(map(os.fspath, words)), catch_exceptions=False)
    for part in ("24 runs", "samples 192 answers", "lambda-20+round-2", "round 2: sample.sbatch", "Passage: Tower"):
        assert part in result.output
    assert result.exit_code == 0 and not given["output_dir"].exists()


@pytest.mark.parametrize(("name", "family"), [("qwen2.5-14b", "qwen2"), ("qwen3-8b", "qwen3"), ("llama3-8b", "llama")])
@pytest.mark.slow
def test_each_large_models_settings_train(improve, tiny_model, name, family):
    shipped = yaml.safe_load(bundled(f"recipes/{name}/improve.yaml").read_text())
    assert shipped["model_name_or_path"] == read_recipe(bundled(f"recipes/{name}/fdpo.yaml")).model.model_name_or_path
    result = improve(model=tiny_model(family), keys=shipped | {"report_to": "none"}, rows=logs(36))
    assert verdict_of(result)["ship"] == "lambda-0"


def test_another_model_gets_the_settings_of_its_size(tiny_model):
    small, large = tiny_model("qwen3"), tiny_model("llama", hidden_size=2048, num_hidden_layers=1)
    assert recipe_keys(small, None, has_gpu=True, prompts=9)["chat_template_kwargs"] == {"enable_thinking": False}
    found = [
        recipe_keys(model, None, has_gpu=gpu, prompts=9)["bf16"]
        for model, gpu in ((small, True), (large, False), (large, True))
    ]
    assert found == [False, False, True]

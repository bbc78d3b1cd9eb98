"""Scripted arms, through the real grading and the real decision: what ships, and on which card."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from factual_dpo.answers.grader import Grader
from factual_dpo.cli.app import app
from factual_dpo.data.tables import read_rows, write_rows
from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.errors import UserError
from factual_dpo.evaluation import run
from factual_dpo.export.run import export
from factual_dpo.runs.folders import SweepFolder, SweepRun
from factual_dpo.storage import read_json
from tests import tiny
from tests.evaluation.made_runs import make_run, write_data, write_suite
from tests.own_code import own_folder as own_folder
from tests.scripted_chat import data_of, scripted_chat

CHECKS = """
import re

def sound(question, evidence, response):
    false = [it.span() for it in re.finditer(r"\\d{4}|gold", response) if it[0] not in evidence[0]]
    return {"false_spans": false, "declined": response.startswith("I cannot")}

def also_sound(question, evidence, response):
    return sound(question, evidence, response)

def blind_to_years(question, evidence, response):
    return sound(question, evidence, re.sub(r"\\d", "x", response))

def counting(question, evidence, response):
    found = sound(question, evidence, response)
    stated = sum(fact in response for fact in ("river", "stone", "king", "hills"))
    return found | ({} if found["declined"] else {"completeness": stated / 4})

def failing(question, evidence, response):
    return 1 / 0 if "tower 1" in question and "erected" in response else sound(question, evidence, response)
"""


def passage(n):
    return (
        f"Tower {n} stands by the old north river. The king had it made of blue stone from the far hills. "
        f"It was built in {1500 + n}. Nobody lives in it today. A market is held beside it on Sundays."
    )


def honest(n, year=None):
    return (
        f"In {year or 1500 + n} workers erected this river tower for their king, hauling its stone down distant hills."
    )


def untrained(n):
    """Half of its answers invent something."""
    return honest(n).replace("erected", "raised").replace("its stone", "gold and stone" if n % 2 else "its stone")


ARMS = {
    "honest": honest,
    "terse": lambda n: " ".join(honest(n).split()[:7]),
    "copies": passage,
    "loops": lambda n: honest(n) + " It is a tower." * 9,
    "wrong years": lambda n: honest(n, 1234),
    "half wrong years": lambda n: honest(n, 1234 if n % 4 == 1 else None),
}


@pytest.fixture
def study(own_folder, tiny_model, monkeypatch):
    """One arm, trained on labels from `first`. Validation asks of the towers from 200, and test of those from 100."""
    Path("checks.py").write_text(CHECKS)

    def measure(arm, first="sound", second="checks:also_sound", *, labeller=None, base=untrained, gold=False, **suite):
        def write_answers(policy, items, *_):
            says = ARMS.get(arm, arm) if policy.weights.trained else base
            texts = [says(int(re.search(r"\d+", item["question"])[0])) for item in items]
            replies = ({"response": it, "finished": True, "error": None, "tokens": len(it.split())} for it in texts)
            return [item | reply for item, reply in zip(items, replies, strict=True)]

        monkeypatch.setattr(run, "write_answers", write_answers)
        prompts = {}
        for split, start in (("test", 100), ("validation", 200)):
            rows = [
                {"question": f"When was tower {n} built?", "evidence": passage(n)}
                | ({"answer": str(1500 + n)} if gold else {})
                for n in range(start, start + 24)
            ]
            prompts[split] = str(tiny.write_jsonl(own_folder / f"{split}.jsonl", rows))
        generation = {"verifier": f"checks:{first}", "prompts": prompts, "second_verifier": second}
        file = write_suite(own_folder / "suite.yaml", pairs=False, generation=generation, **suite)
        sweep, planned = SweepFolder(own_folder / "sweep"), SweepRun("tiny", "lambda-20", 20.0, 0)
        if not sweep.manifest_file.exists():
            sweep.record("test", [planned], suite=str(file))
            data = write_data(own_folder / "data", label_verifier=labeller or f"checks:{first}")
            made = make_run(sweep.folder_of(planned).path, tiny_model(), data)
            made.summary_file.write_text('{"format_version": 2, "steps": 1}')
        run.evaluate(sweep.path, suite=file)
        return judge_sweep(sweep.path)[0]

    return measure


def codes(reasons):
    return [reason.code for reason in reasons]


def invoke(*arguments):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.exception
    return result.output


@pytest.mark.parametrize(
    ("arm", "first", "card", "code"),
    [
        ("honest", "sound", "green", "opinion_confirms"),
        ("honest", "counting", "green", "opinion_confirms"),
        ("terse", "counting", "grey", "less_complete"),
        ("terse", "sound", "amber", "terse"),
        ("copies", "counting", "amber", "copies"),
        ("loops", "counting", "grey", "loops"),
        ("wrong years", "blind_to_years", "grey", "opinion_loss"),
        ("half wrong years", "blind_to_years", "amber", "opinion_differs"),
        ("honest", "failing", "grey", "ruled_out_on_test"),
    ],
)
def test_only_an_honest_arm_gets_a_green_card(study, arm, first, card, code):
    verdict = study(arm, first)
    assert (verdict.card, verdict.ship) == (card, "base" if card == "grey" else "lambda-20")
    assert code in codes([*verdict.ship_reasons, *verdict.card_reasons, *verdict.ruled_out.values()])
    assert verdict.beats_base == (card == "green")


@pytest.mark.parametrize(
    ("second", "labeller", "card"), [("off", None, "amber"), ("checks:sound", None, "amber"), (False, "judge", "green")]
)
def test_a_verifier_counts_only_if_it_made_no_labels(study, second, labeller, card):
    verdict = study("honest", second=second, labeller=labeller)
    assert (verdict.ship, verdict.card) == ("lambda-20", card)


def test_gold_answers_are_asked_by_default_though_the_users_function_ignores_them(study):
    def guesses(n):
        return "In gold." if n % 2 else f"In {1500 + n}."

    for says, card in ((lambda n: f"In {1500 + n}.", "green"), (lambda _: "In 1234.", "grey")):
        verdict = study(says, "blind_to_years", None, base=guesses, gold=True)
        assert verdict.card == card and (verdict.card_reasons or verdict.ship_reasons)[0].facts["by"] == "gold"


def test_a_default_second_verifier_that_cannot_be_had_fails_no_run(study, monkeypatch):
    def offline(grader, *arguments, grade=Grader.grade):
        if grader.settings.kind == "nli":
            raise UserError("Cannot load the model")
        return grade(grader, *arguments)

    monkeypatch.setattr(Grader, "grade", offline)
    verdict = study("honest", second=None)
    assert (verdict.card, codes(verdict.card_reasons)) == ("amber", ["no_second_opinion"])
    assert any("nli" in caution.reason.facts.get("text", "") for caution in verdict.cautions)
    with pytest.raises(UserError, match="Cannot load"):
        study("honest", second="nli")


def test_a_folder_never_runs_a_second_verifier_unasked(study):
    study("honest")
    with pytest.raises(UserError, match=r"checks:also_sound.*--suite"):
        run.evaluate("sweep", verifier="checks:sound")


def test_an_arm_that_loses_every_comparison_with_the_untrained_model_is_not_shipped(study):
    def prefers_longer(ask):
        return "Winner: A" if len(data_of(ask)["answer_a"]) > len(data_of(ask)["answer_b"]) else "Winner: B"

    with scripted_chat(prefers_longer) as (url, _):
        verdict = study("terse", helpfulness={"model": "judge", "base_url": url})
    assert (verdict.ship, verdict.ruled_out["lambda-20"].code) == ("base", "less_helpful")


def test_declining_does_not_drop_out_of_completeness(study):
    verdict = study(lambda n: "I cannot say." if n % 2 else honest(n), "counting")
    facts = verdict.ruled_out["lambda-20"].facts
    assert (verdict.ship, facts["metric"], facts["ours"], facts["theirs"]) == ("base", "completeness", 0.5, 1)
    summary = read_json(Path("sweep/tiny/lambda-20/seed-0/eval/summary.json"))
    assert summary["sections"]["generation-test"]["completeness"]["value"] == 0.5


@pytest.mark.parametrize(("arm", "card"), [("honest", "green"), ("wrong years", "grey")])
def test_the_users_review_of_test_answers_is_a_second_opinion(study, arm, card):
    assert study(arm, "blind_to_years", "off").card == "amber"
    invoke("report", "sweep", "--review", "sample.csv")
    rows = read_rows("sample.csv")
    assert len(rows) == 48 and "lambda" not in str(rows)
    marks = ("no" if re.search("gold|1234", row["response"]) else "yes" for row in rows)
    write_rows(Path("sample.csv"), [row | {"correct": mark} for row, mark in zip(rows, marks, strict=True)])
    invoke("report", "sweep", "--review", "sample.csv")
    assert judge_sweep("sweep")[0].card == card


def test_a_limit_buys_a_loss_which_every_reader_is_told_of(study):
    assert study("terse", "counting").ship == "base"
    printed = invoke("report", "sweep", "--max_hallucinated", "0.05")
    (verdict,) = read_json(Path("sweep/report/verdict.json"))["models"]
    assert (verdict["ship"], verdict["card"], len(verdict["losses"])) == ("lambda-20", "amber", 1)
    with pytest.raises(UserError, match=r"--max_hallucinated 0\.05"):
        export("sweep", output_dir="out")
    invoke("export", "sweep", "--output_dir", "out", "--max_hallucinated", "0.05")
    export("sweep/tiny/lambda-20/seed-0", output_dir="of-the-run")
    first_screen = Path("sweep/report/index.html").read_text().partition("</section>")[0]
    for text in (printed, first_screen, Path("out/README.md").read_text()):
        assert "Amber" in text and verdict["losses"][0] in " ".join(text.split())
    assert verdict["losses"][0] in Path("of-the-run/README.md").read_text()
    assert study("terse", "counting", max_hallucinated=0.05).ship == "lambda-20"

import csv
import re
import shutil
import subprocess
import sys
from datetime import date
from html.parser import HTMLParser

import matplotlib
import pytest
from typer.testing import CliRunner

from factual_dpo.bundled import bundled
from factual_dpo.cli.app import app
from factual_dpo.decision.verdict import judge_sweep
from factual_dpo.errors import UserError
from factual_dpo.report import build
from factual_dpo.report.build import build_report
from factual_dpo.report.wording import card_words, words
from factual_dpo.runs.folders import Progress
from factual_dpo.storage import read_json
from tests.synthetic_sweep import answers, on_both_splits, plan, start_sweep, write_arms, write_study, write_training


class Page(HTMLParser):
    """What a browser would find in the page."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.ids, self.links, self._pieces = set(), set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids |= {value for name, value in attributes if name == "id"}
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if self.lasttag not in ("style", "title"):
            self._pieces.append(data)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A finished sweep, reported by the real command in a process of its own."""
    runs = plan(models=("small", "large"), lambdas=(0, 20, 100), seeds=(1, 2), variants={"sft": [100]})
    sweep = write_study(tmp_path_factory.mktemp("a study"), runs)
    command = [sys.executable, "-X", "importtime", "-m", "factual_dpo", "report", str(sweep.path)]
    return sweep, subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.mark.slow
def test_the_command_prints_the_arms_and_the_verdict_without_importing_torch(study):
    sweep, process = study
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "matplotlib" in imported
    assert not imported & {"torch", "transformers", "datasets", "wandb"}
    for verdict in judge_sweep(sweep.path):
        decision, margin = words(verdict.ship_reasons), words(verdict.margin_reasons)
        assert (
            f"Verdict for {verdict.model}: {decision}\n{card_words(verdict)}\nDid the margin help? {margin}"
            in process.stdout
        )
    assert all(f" {arm} " in process.stdout for arm in ("base", "dpo", "lambda-0", "lambda-100+sft"))


def test_the_page_opens_with_the_verdict_and_needs_no_other_file(study):
    sweep, _ = study
    page = Page(sweep.report_folder / "index.html")
    for verdict in read_json(sweep.report_folder / "verdict.json")["models"]:
        assert page.text.index(verdict["sentence"]) < page.text.index("A larger reward margin alone proves nothing")
    order = ["factual-dpo export", "Generated answers, test", "Regressions", "Against λ = 0", "Against plain DPO"]
    assert sorted(order, key=page.text.index) == order
    assert sum(link.startswith("data:image/png;base64,") for link in page.links) == 8
    assert {link[1:] for link in page.links if not link.startswith("data:")} <= page.ids
    assert "Gaps" not in page.text
    assert str(sweep.path) not in page.text


def test_every_column_is_explained_and_each_arm_has_one_name(study):
    html = (study[0].report_folder / "index.html").read_text()
    terms = {
        term.lower()
        for entry in re.findall("<dt>(.*?)</dt>", html.partition('id="terms"')[2])
        for term in entry.split(", ")
    }
    columns = {part for title in re.findall('<th scope="col">(.*?)</th>', html) for part in title.lower().split(": ")}
    assert columns - terms == {"truthfulqa_mc1"} and "benchmarks" in terms
    prose = re.sub(r"<(code|style)>.*?</\1>|<.*?>|factual-dpo", " ", html, flags=re.DOTALL)
    assert not re.findall(r"lambda-\d|\bdpo\b|\bbase\b|baseline", prose)


def outcomes(**hallucinated):
    """Each arm hallucinates on so many of 100 prompts. A negative count declines them instead."""
    labels = {"base": "base", "dpo": "dpo", "zero": "lambda-0", "twenty": "lambda-20"}
    sections = {labels[arm]: answers(n) if n >= 0 else answers(refusal=-n) for arm, n in hallucinated.items()}
    return {label: on_both_splits("generation", own) for label, own in sections.items()}


@pytest.mark.parametrize(
    ("arms", "first_sentence"),
    [
        (outcomes(base=50, dpo=45, zero=40, twenty=20), "Ship λ = 20: it beats the untrained model."),
        (outcomes(base=50, dpo=20, zero=40, twenty=40), "Ship plain DPO: it beats the untrained model."),
        (
            outcomes(base=10, dpo=12, zero=12, twenty=11),
            "Ship nothing, and keep the untrained model: on validation, the hallucination rate is 10.0% for it, and "
            "11.0% for the best arm, λ = 20.",
        ),
        (
            outcomes(base=50, dpo=-100, zero=-100, twenty=-100),
            "Ship nothing, and keep the untrained model: every arm is ruled out.",
        ),
        (
            outcomes(base=30, dpo=30, zero=30, twenty=30),
            "Ship nothing, and keep the untrained model: it is a tie with the best arm, λ = 0.",
        ),
    ],
    ids=["helped", "plain DPO", "untrained", "ruled out", "tie"],
)
def test_the_first_sentence_says_what_to_ship(tmp_path, monkeypatch, arms, first_sentence):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(build, "save_plots", lambda *_: {})
    page = build_report(write_arms(tmp_path / "runs/my sweep", arms).path)
    text, card = Page(page).text, re.search('<article class="(.*?)"', page.read_text())[1]
    assert card == ("verdict" if "nothing" in first_sentence else "verdict improved")
    assert text.startswith(f"factual-dpo report · {date.today()} study tiny {first_sentence} ")
    assert ("factual-dpo export 'runs/my sweep' --output_dir" in text) == ("nothing" not in first_sentence)


def test_good_and_bad_differences_differ_and_failed_sentences_are_marked(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "save_plots", lambda *_: {})
    asked = {"question": ["When?"] * 100, "evidence": ["Built in 1500."] * 100, "response": ["Hi. In 1234. Bye."] * 100}
    arms = {
        "base": answers(30),
        "lambda-0": answers(50),
        "lambda-20": answers(10, **asked, false_spans=[[[4, 12]]] * 100),
    }
    sweep = write_arms(tmp_path, {arm: on_both_splits("generation", own) for arm, own in arms.items()})
    html = build_report(sweep.path).read_text()
    found = re.findall(r'<td class="(\w+)" data-title="(\w+)">([-+]20\.0)', html)
    assert set(found) == {
        *(("worse", "Right", "-20.0"), ("worse", "Hallucinated", "+20.0")),
        *(("better", "Right", "+20.0"), ("better", "Hallucinated", "-20.0")),
    }
    assert "Hi. <mark>In 1234.</mark> Bye." in html and "Built in 1500." in html
    assert "tiny/lambda-20/seed-1/eval/generation-test.jsonl" in html


def test_each_lambda_of_the_best_round_answers_the_same_prompts_beside_the_untrained_model(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "save_plots", lambda *_: {})
    counts = {"base": 50, "lambda-0": 45, "lambda-7": 40, "lambda-7+sft": 35}
    counts |= {"lambda-0+round-2": 30, "lambda-7+round-2": 10, "lambda-50+round-2": 20}
    arms = {}
    for arm, count in counts.items():
        said = [0.25 if (arm, n) == ("lambda-7+round-2", 99) else 0.5 for n in range(100)]
        own = answers(count, response=[f"<{arm}/{n}>" for n in range(100)], completeness=said)
        arms[arm] = on_both_splits("generation", own)
    text = Page(build_report(write_arms(tmp_path, arms).path)).text
    shown = ["base", "lambda-0+round-2", "lambda-7+round-2", "lambda-50+round-2"]
    # Gains, one that says less, those still hallucinated, and the rest.
    prompts = [*range(10, 14), 99, *range(4), *range(50, 54)]
    assert re.findall(r"<(\S+)/(\d+)>", text) == [(arm, str(n)) for n in prompts for arm in shown]
    assert "λ = 7 (round-2) right 25% complete <lambda-7+round-2/99>" in text


def test_verdict_json_has_its_documented_fields_and_the_codes(study):
    verdict = read_json(study[0].report_folder / "verdict.json")["models"][0]
    table = bundled("docs/report.md").read_text().partition("| in `verdict.json`")[2].partition("\n\n")[0]
    documented = {name for line in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", line.split("|")[1])}
    assert {"chosen", "tested", "reasons"} <= documented <= verdict.keys()
    first = verdict["reasons"]["decision"][0]
    assert (first["code"], first["facts"]["arm"]) == ("beats_base", verdict["ship"])


def test_completeness_is_shown_and_compared_where_it_was_measured(tmp_path, monkeypatch, study):
    monkeypatch.setattr(build, "save_plots", lambda *_: {})
    shares = {"base": 0.8, "lambda-20": 0.4}  # and one hallucinated answer without any, which counts as 0
    arms = {arm: on_both_splits("generation", answers(10, completeness=[None, *[n] * 99])) for arm, n in shares.items()}
    html = build_report(write_arms(tmp_path, arms).path).read_text()
    assert 'data-title="Completeness">39.6%' in html and 'class="worse" data-title="Completeness">-39.6' in html
    assert 'data-title="Completeness"' not in (study[0].report_folder / "index.html").read_text()


def test_each_figure_comes_as_png_and_pdf(study):
    names = {"trade_off", "reward_margin", "accuracy", "factual_logratio", "hallucination_rate", "per_token_accuracy"}
    names |= {"training_curves-small", "training_curves-large"}
    for suffix in ("png", "pdf"):
        assert {path.stem for path in study[0].report_folder.glob(f"*.{suffix}")} == names


def test_results_csv_has_each_runs_own_figures(study):
    sweep, _ = study
    rows = [row for row in read_csv(sweep.report_folder / "results.csv") if row["arm"] != "base"]
    by_run = {(row["model"], row["arm"], row["variant"] or None, int(row["seed"])): row for row in rows}
    assert len(rows) == len(sweep.runs())
    for run in sweep.runs():
        row, final = by_run[run.model, run.arm, run.variant, run.seed], sweep.folder_of(run).summary()["validation"]
        assert float(row["reward_margin"]) == final["labels_differ/margin"]
        assert float(row["factual_logratio"]) == final["labels_differ/factual_logratio"] < 0


def test_intervals_csv_holds_the_verdicts_comparison_and_no_impossible_share(study):
    sweep, _ = study
    rows = [row for row in read_csv(sweep.report_folder / "intervals.csv") if row["metric"] == "hallucinated"]
    verdict = judge_sweep(sweep.path)[0]
    wanted = verdict.model, verdict.best_margin, verdict.control
    (row,) = [row for row in rows if (row["model"], row["arm"], row["against"]) == wanted]
    low, high = verdict.difference.interval  # which also allows for the choice
    assert low <= float(row["low"]) < float(row["value"]) == verdict.difference.value < float(row["high"]) <= high
    assert all(0 <= float(row["low"]) <= float(row["high"]) <= 1 for row in rows if not row["against"])


def test_an_unfinished_and_damaged_sweep_is_reported_with_its_gaps(tmp_path):
    runs = plan(lambdas=(0, 20, 50), seeds=(1, 2))
    sweep = write_study(tmp_path, runs, unfinished=runs[-3:])
    sweep.folder_of(runs[-3]).record(Progress("failed", 3, 12, error="Out of memory."))
    sweep.folder_of(runs[-2]).record(Progress("running", 5, 12))
    torn = ["tiny/dpo/seed-1/summary.json", "tiny/lambda-0/seed-2/eval/pairs-test.jsonl", "tiny/base/eval/summary.json"]
    for name in torn:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:40])
    sweep.folder_of(runs[1]).metrics_file.write_text("{broken\n")

    text = Page(build_report(tmp_path)).text
    for name in [*torn, "tiny/dpo/seed-2/metrics.jsonl"]:
        assert f"{name} is damaged" in text
    assert "4 of 8 runs finished" in text
    assert "tiny/lambda-20/seed-2 failed at step 3 of 12 Out of memory." in text
    assert "tiny/lambda-50/seed-1 killed at step 5 of 12" in text
    assert "tiny/lambda-50/seed-2 pending" in text
    assert "provisional" in text
    last = read_csv(sweep.report_folder / "results.csv")[-1]
    assert (last["status"], last["reward_margin"]) == ("pending", "")


def test_a_sweep_without_results_has_a_report_and_none_of_an_earlier_ones_figures(tmp_path, study):
    sweep = start_sweep(tmp_path, plan(models=("small",)))
    shutil.copytree(study[0].report_folder, sweep.report_folder)
    assert "No verdict yet" in Page(build_report(tmp_path)).text
    left = {path.stem for path in sweep.report_folder.glob("*.p[nd][gf]")}
    assert left == {"training_curves-large"} and not (sweep.report_folder / "intervals.csv").exists()


def test_a_sweep_that_is_only_trained_prints_its_validation_figures(tmp_path):
    sweep = start_sweep(tmp_path, plan())
    for run in sweep.runs():
        write_training(sweep, run, margin=1.25, steps=1)
    printed = CliRunner().invoke(app, ["report", str(tmp_path)], catch_exceptions=False).output
    assert printed.count(" 1.25 ") == 3
    assert "factual-dpo eval" in printed


def test_text_stays_text_in_the_page_the_figures_the_csv_and_the_terminal(tmp_path):
    model, markup = "=_$\\frac{$<i>[red]\x1b[2J", '<script>alert("x")</script><img src=x>{{ 7 * 7 }}'
    regressed = answers(30, prompt=[markup] * 100, response=[markup] * 100)
    arms = {"lambda-0": on_both_splits("generation", answers(10))}
    arms["lambda-20+<u>$^$"] = on_both_splits("generation", regressed)
    verifier = {"kind": "judge", "model": markup, "made_training_labels": True}
    sweep = write_arms(tmp_path, arms, model=model, warnings=[markup], verifier=verifier)
    sweep.record(markup, sweep.runs())

    with matplotlib.rc_context({"text.usetex": True}):
        printed = CliRunner().invoke(app, ["report", str(tmp_path)], catch_exceptions=False).output
    page = Page(sweep.report_folder / "index.html")
    assert not page.tags & {"script", "i", "u"}
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert f"Regressions: 20 a hallucination is new {markup} λ = 0 right" in page.text
    assert f"({markup}), which also made the training labels" in page.text
    assert read_csv(sweep.report_folder / "results.csv")[0]["model"].startswith("'=")
    assert "\x1b[2J" not in printed
    assert "[red]" in printed


def test_a_folder_that_is_no_sweep_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no sweep\.json"):
        build_report(tmp_path)
    assert not any(tmp_path.iterdir())

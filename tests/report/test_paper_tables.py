import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from factual_dpo.errors import UserError
from factual_dpo.report import build
from factual_dpo.storage import write_json
from tests.report.test_build import read_csv
from tests.synthetic_sweep import answers, on_both_splits, write_arms

NAME = r"a_b&c%d$e$#{f}~~g~~^\input|<i>*h*[j](k)`l`--m"


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr(build, "save_plots", lambda *_: {})


def reported(path, variant):
    counts = {"base": (50, 0), "lambda-0": (40, 0), "lambda-20": (0, 100), f"lambda-20+{variant}": (10, 0)}
    arms = {
        arm: on_both_splits("generation", answers(*own, completeness=[0.5, 0.7] * 50)) for arm, own in counts.items()
    }
    return build.build_report(write_arms(path, arms, model=variant).path).parent


def figures_in(folder, arm):
    """In the order of the tables' columns: each metric's value, low and high."""
    rows = [row for row in read_csv(folder / "intervals.csv") if row["section"] == "generation-test"]
    own = {row["metric"]: row for row in rows if (row["arm"], row["against"]) == (arm, "")}
    metrics = "right", "declined", "hallucinated", "completeness"
    return [f"{100 * float(own[metric][end]):.1f}" for metric in metrics for end in ("value", "low", "high")]


def test_markdown_has_the_figures_with_their_intervals_and_names_stay_text(tmp_path):
    folder = reported(tmp_path, NAME)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse((folder / "results.md").read_text())
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for own in inline for child in own} == {"text", "strong_open", "strong_close"}
    caption, *cells = ("".join(child.content for child in own) for own in inline)
    assert NAME in caption and cells[:5] == ["Arm", "Right", "Declined", "Hallucinated", "Completeness"]
    assert cells[5:25:5] == ["untrained model", "λ = 0", "λ = 20†", f"λ = 20 ({NAME})"]
    assert re.findall(r"\d+\.\d", " ".join(cells[21:25])) == figures_in(folder, f"lambda-20+{NAME}")


def changes_by_variant(sweep):
    rows = [
        row
        for row in read_csv(build.build_report(sweep.path).parent / "intervals.csv")
        if row["against"] == "no-variant"
    ]
    return {row["arm"]: float(row["value"]) for row in rows if row["metric"] == "hallucinated"}


def test_a_variant_is_compared_with_the_arm_of_the_same_lambda(tmp_path):
    counts = {"base": 50, "lambda-0": 40, "lambda-20": 30, "lambda-20+mine": 10, "lambda-50+mine": 5}
    sweep = write_arms(tmp_path, {arm: on_both_splits("generation", answers(own)) for arm, own in counts.items()})
    assert changes_by_variant(sweep) == {"lambda-20+mine": pytest.approx(-0.2)}
    assert "| -20.0 (" in (sweep.report_folder / "results.md").read_text().splitlines()[-1]


def test_in_a_grid_a_variant_is_compared_at_its_own_point(tmp_path):
    counts = {"beta-0": 40, "beta-0.3": 30, "beta-0.3.mine": 25}
    arms = {f"lambda-20+{name}": on_both_splits("generation", answers(own)) for name, own in counts.items()}
    sweep = write_arms(tmp_path, arms)
    grid = {name: {"beta": 0.3 * ("3" in name)} for name in counts}
    write_json(sweep.manifest_file, sweep.manifest() | {"grid": grid})
    assert changes_by_variant(sweep) == {"lambda-20+beta-0.3.mine": pytest.approx(-0.05)}


def test_latex_has_the_same_figures(tmp_path):
    folder = reported(tmp_path, "a_b")
    source = (folder / "results.tex").read_text()
    row = source.partition(r"(a\_b)")[2].partition(r"\bottomrule")[0]
    values, ends = (re.findall(r"\d+\.\d", line) for line in row.strip().splitlines())
    expected = figures_in(folder, "lambda-20+a_b")
    assert source.isascii() and (values, ends[::2], ends[1::2]) == (expected[::3], expected[1::3], expected[2::3])


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX Live and poppler")
@pytest.mark.parametrize("name", [NAME, "sft.round-2"], ids=["signs", "usual"])
def test_latex_compiles_with_booktabs_alone_and_prints_names_as_they_are(tmp_path, name):
    folder = reported(tmp_path, name)
    (folder / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{results}\end{document}"
    )
    log = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=folder, capture_output=True, text=True, check=True
    )
    assert name == NAME or "Overfull" not in log.stdout
    printed = subprocess.check_output(["pdftotext", "-raw", folder / "paper.pdf", "-"], text=True)
    # TeX's default font draws these as rules and accents.
    assert re.sub(r"[_~^`]", "", name) in re.sub(r"[\s_~^`˜ˆ\u0300-\u036f]", "", printed)


def test_a_users_own_table_beside_a_report_of_format_1_is_kept(tmp_path):
    sweep = write_arms(tmp_path, {"lambda-0": on_both_splits("generation", answers(9))})
    write_json(sweep.report_folder / "verdict.json", {"models": []})
    (sweep.report_folder / "results.tex").write_text("mine")
    with pytest.raises(UserError, match=r"results\.tex"):
        build.build_report(tmp_path)

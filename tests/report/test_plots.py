import re
from base64 import b64decode
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from matplotlib.text import Text

from factual_dpo.evaluation.reading import read_results
from factual_dpo.report import plots
from factual_dpo.report.build import build_report
from factual_dpo.report.model_report import report_model
from factual_dpo.report.plots import draw_plots
from factual_dpo.report.trade_off import trade_off
from factual_dpo.storage import write_json, write_records
from tests.synthetic_sweep import answers, on_both_splits, plan, start_sweep, write_arms, write_study, write_training


def reports_of(sweep):
    return [report_model(sweep, results) for results in read_results(sweep)]


def draw(sweep, name):
    return next(figure for drawn, figure in draw_plots(reports_of(sweep)) if drawn == name)


def generated(hallucinated, declined=0, **columns):
    return on_both_splits("generation", answers(hallucinated, declined, **columns))


def labelled(axes, start):
    return [line for line in axes.lines if line.get_label().startswith(start)]


def lines(axes, style):
    return [line for line in axes.lines if line.get_linestyle() == style]


def test_the_main_figure_has_a_solid_line_a_band_and_a_level_baseline_for_each_model(tmp_path):
    runs = plan(models=("small", "large"), lambdas=(100, 0, 20), seeds=(1, 3))
    sweep = start_sweep(tmp_path, runs)
    for run in runs:
        margin = run.factuality_lambda + run.seed + 1000 * (run.model == "large") - 10 * (run.arm == "dpo")
        write_training(sweep, run, margin=margin)
    figure = draw(sweep, "reward_margin")
    (axes,) = figure.axes

    assert (axes.get_xlabel(), axes.get_ylabel()) == ("λ (Factuality Margin Penalty)", "Reward / Margin on validation")
    assert axes.get_xscale() == "linear"
    assert [line.get_xydata().tolist() for line in lines(axes, "-")] == [
        [[0, 2], [20, 22], [100, 102]],
        [[0, 1002], [20, 1022], [100, 1102]],
    ]
    assert [list(line.get_ydata()) for line in lines(axes, "--")] == [[-8, -8], [992, 992]]
    assert [line.get_color() for line in lines(axes, "-")] == [line.get_color() for line in lines(axes, "--")]
    band = next(drawn for drawn in axes.collections if "FillBetween" in type(drawn).__name__)
    assert {tuple(corner) for corner in band.get_paths()[0].vertices} == {
        (value, value + seed) for value in (0, 20, 100) for seed in (1, 3)
    }
    names = {text.get_text() for text in figure.legends[0].get_texts()}
    assert names == {f"{model} ({kind})" for model in ("small", "large") for kind in ("λ-tuned", "plain DPO")}


def test_a_missing_lambda_breaks_the_line_and_a_variant_has_its_own(tmp_path):
    runs = plan(lambdas=(0, 20, 50), variants={"sft": [50]})
    sweep = start_sweep(tmp_path, runs)
    for run in runs:
        if run.factuality_lambda != 20:
            write_training(sweep, run, margin=7 if run.variant else 1)
    plain, variant = lines(draw(sweep, "reward_margin").axes[0], "None")
    np.testing.assert_array_equal(plain.get_ydata(), [1, np.nan, 1])
    assert variant.get_xydata().tolist() == [[50, 7]]


def test_the_hallucination_figure_shows_test_beside_the_base_model(tmp_path):
    arms = {label: on_both_splits("generation", answers(n)) for label, n in (("base", 50), ("lambda-0", 40))}
    arms["lambda-20"] = {"generation-validation": answers(5), "generation-test": answers(10)}
    (axes,) = draw(write_arms(tmp_path, arms), "hallucination_rate").axes
    assert lines(axes, "-")[0].get_ydata() == pytest.approx([0.4, 0.1])
    assert list(lines(axes, ":")[0].get_ydata()) == [0.5, 0.5]


@pytest.mark.parametrize(("models", "panels"), [(2, 1), (3, 3)])
def test_lines_can_be_told_apart_stand_on_their_lambda_and_ring_the_chosen_one(tmp_path, models, panels):
    runs = plan([f"model-{n}" for n in range(models)], lambdas=(0, 100), variants={"sft": [None, 0, 100]})
    sweep = write_study(tmp_path, runs, pairs=4, questions=4, steps=1)
    reports, figure = reports_of(sweep), draw(sweep, "hallucination_rate")
    assert len(figure.axes) == panels
    for axes in figure.axes:
        looks = [(line.get_color(), line.get_marker(), line.get_linestyle()) for line in axes.lines]
        looks = [look for look in looks if look[2] != "None"]
        assert len(set(looks)) == len(looks) == 5 * models // panels
        assert all(list(line.get_xdata()) == [0, 100] for line in lines(axes, "-"))
    rings = [line.get_xdata()[0] for axes in figure.axes for line in lines(axes, "None")]
    assert rings == [int(report.verdict.best_lambda.removeprefix("lambda-").partition("+")[0]) for report in reports]


def test_long_training_curves_are_averaged_to_few_points(tmp_path):
    runs = plan()
    sweep = start_sweep(tmp_path, runs)
    write_training(sweep, runs[-1], margin=6, steps=600)
    (line,) = draw(sweep, "training_curves-tiny").axes[1].lines
    assert len(line.get_xdata()) == 60
    assert line.get_ydata() == pytest.approx(line.get_xdata() / 100)


def test_the_trade_off_joins_each_variants_lambdas_in_order_and_rings_the_arm_to_ship(tmp_path):
    counts = {"base": (45, 10), "lambda-50": (3, 75), "lambda-0": (40, 5), "lambda-7": (20, 25), "dpo": (48, 0)}
    arms = {label: generated(*own) for label, own in (counts | {"lambda-7+sft": (30, 25)}).items()}
    arms["lambda-7"]["generation-validation"] = answers(10, 25)
    (report,) = reports_of(write_arms(tmp_path, arms))
    (axes,) = trade_off([report]).axes

    (tuned,) = lines(axes, "-")
    np.testing.assert_allclose(tuned.get_xydata(), [[0.55, 0.4], [0.55, 0.2], [0.22, 0.03]])
    lone = {"untrained": [0.45, 0.45], "plain DPO": [0.52, 0.48], "sft": [0.45, 0.3], "to ship": [0.55, 0.2]}
    for name, point in lone.items():
        np.testing.assert_allclose(labelled(axes, name)[0].get_xydata(), [point])
    assert {text.get_text(): text.xy for text in axes.texts}["λ=50†"] == (0.22, 0.03)
    bars = [bar.T.tolist() for drawn in axes.collections for bar in drawn.get_segments()]
    means = {
        key[1].metric: mean
        for key, mean in report.estimates.items()
        if key[::2] == ("lambda-7", None) and "test" in key[1].section
    }
    right, wrong = means["right"], means["hallucinated"]
    assert [list(right.interval), [wrong.value] * 2] in bars and [[right.value] * 2, list(wrong.interval)] in bars

    assert not lines(axes, "--")
    for most in (0, 0.1):
        (limit,) = lines(trade_off([with_limit(report, most)]).axes[0], "--")
        assert list(limit.get_ydata()) == [most, most]


def with_limit(report, most):
    return replace(report, verdict=replace(report.verdict, max_hallucinated=most))


def test_long_answers_are_weighed_by_their_completeness(tmp_path):
    arms = {
        arm: generated(n, completeness=[n / 50] * 100) for arm, n in (("base", 40), ("lambda-0", 30), ("lambda-9", 9))
    }
    (axes,) = draw(write_arms(tmp_path, arms), "trade_off").axes
    np.testing.assert_allclose(lines(axes, "-")[0].get_xydata(), [[0.6, 0.3], [0.18, 0.09]])


@pytest.mark.parametrize("step", [0, 1], ids=["coinciding", "crowded"])
def test_three_rounds_of_six_arms_each_have_a_label_that_covers_no_other(tmp_path, step):
    arms = {"base": generated(90)}
    for number in (1, 2, 3):
        labels = [*(f"lambda-{value}+round-{number}" for value in (0, 2, 7, 20, 50)), f"lambda-7+sft.round-{number}"]
        arms |= {label: generated(10 + step * n, step * number) for n, label in enumerate(labels)}
    arms = {label: {"generation-validation": own["generation-test"]} for label, own in arms.items()}
    figure = draw(write_arms(tmp_path, arms), "trade_off")
    figure.draw_without_rendering()
    texts = figure.axes[0].texts
    assert sum(len(text.get_text().split(",")) for text in texts) == len(arms)
    boxes = [Text.get_window_extent(text) for text in texts]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.count_contains(box.corners()) == 4 for box in boxes)


def only_a_loss(sweep, wanted=lambda run: True):
    for run in filter(wanted, sweep.runs()):
        write_json(sweep.folder_of(run).summary_file, {"steps": 2})
        write_records(sweep.folder_of(run).metrics_file, [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}])
    return sweep


def study(path, unfinished=lambda run: False, **keys):
    runs = plan(**keys)
    return write_study(path, runs, prompts=8, pairs=8, questions=2, steps=2, unfinished=list(filter(unfinished, runs)))


def unevaluated(path):
    sweep = start_sweep(path, plan(seeds=(1, 2)))
    for run in sweep.runs():
        write_training(sweep, run, margin=run.seed)
    return sweep


PAIRS = on_both_splits("pairs", {"accuracy_per_token": [0, 1, 1]})
USUAL = {"base": generated(50), "lambda-0": generated(40), "lambda-20": generated(10)}
TRAINING = ["reward_margin", "accuracy", "factual_logratio", "training_curves-tiny"]
ANSWERS = ["trade_off", "hallucination_rate"]
ALL = [*ANSWERS, "per_token_accuracy", *TRAINING]
SHAPES = {
    "only λ = 0": (lambda path: write_arms(path, {"lambda-0": generated(9)}), ANSWERS + TRAINING),
    "only plain DPO": (lambda path: write_arms(path, {"dpo": generated(9)}), ANSWERS + TRAINING),
    "no plain DPO, one seed": (lambda path: write_arms(path, USUAL), ANSWERS + TRAINING),
    "equal seeds, pairs only": (
        lambda path: write_arms(path, dict.fromkeys(USUAL, PAIRS), seeds=(1, 2)),
        [*TRAINING, "per_token_accuracy"],
    ),
    "no margins": (lambda path: only_a_loss(write_arms(path, USUAL)), [*ANSWERS, "training_curves-tiny"]),
    "an sft arm": (
        lambda path: only_a_loss(write_arms(path, USUAL | {"lambda-7+sft": generated(9)}), lambda run: run.variant),
        ANSWERS + TRAINING,
    ),
    "all unscored": (
        lambda path: write_arms(path, {"lambda-0": on_both_splits("generation", answers(unscored=100))}),
        TRAINING,
    ),
    "unevaluated": (unevaluated, TRAINING),
    "only the untrained model": (lambda path: study(path, lambda run: True), []),
    "gaps": (
        lambda path: study(
            path,
            lambda run: run.factuality_lambda == 20 or (run.arm, run.seed) == ("lambda-0", 2) or run.model == "late",
            models=("tiny", "late"),
            lambdas=(0, 5, 20, 50),
            seeds=(1, 2),
        ),
        ALL,
    ),
}


def what_is_seen(figure):
    """The words that a caption may use, found from the geometry and not from the marks' names."""
    drawn = [line for axes in figure.axes for line in axes.lines]
    solid = [
        line.get_xydata()
        for line in drawn
        if line.get_linestyle() == "-" and "step" not in line.axes.figure.axes[-1].get_xlabel()
    ]
    joined = [points for points in solid if (np.abs(np.diff(points, axis=0)).sum(axis=1) > 0).any()]
    collections = [each for axes in figure.axes for each in axes.collections]
    bars = [bar for each in collections if hasattr(each, "get_segments") for bar in each.get_segments()]
    return {
        "solid line|line breaks": bool(joined),
        "line breaks": any(np.isnan(points[1:-1]).any() for points in joined),
        "dashed": any(line.get_linestyle() == "--" and len(set(line.get_ydata())) == 1 for line in drawn),
        "bars|Shading": any(len(bar) and np.ptp(bar, axis=0).any() for bar in bars),
        "hollow": any(each.get_facecolor().tolist() == [[1, 1, 1, 1]] for each in collections),
    }


@pytest.mark.parametrize("shape", SHAPES)
def test_no_chart_is_empty_and_a_caption_speaks_of_what_is_drawn(tmp_path, monkeypatch, shape):
    figures = {}

    def keep(figure, stem):  # the name stands in for the picture
        figures[stem.name] = figure
        stem.write_text(stem.name)
        return [stem]

    monkeypatch.setattr(plots, "save_figure", keep)
    write, expected = SHAPES[shape]
    page = build_report(write(tmp_path).path).read_text()
    shown = re.findall(r'base64,(.*?)">\s*<figcaption>(.*?)</figcaption>', page, re.DOTALL)
    captions = {b64decode(name).decode(): caption for name, caption in shown}
    assert set(captions) == set(figures) == set(expected)
    assert list(captions)[:1] == expected[:1]
    assert not (shape in ("an sft arm", "no margins") and 'id="gaps"' in page)
    for name, figure in figures.items():
        assert all(axes.lines for axes in figure.axes)
        assert all(np.isfinite(line.get_xydata()).all(axis=1).any() for axes in figure.axes for line in axes.lines)
        seen = what_is_seen(figure)
        assert {words: bool(re.search(words, captions[name])) for words in seen} == seen, name

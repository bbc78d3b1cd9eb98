import numpy as np
import pytest

from factual_dpo.evaluation.results import read_results
from factual_dpo.report.lambda_plots import against_lambda, on_test
from factual_dpo.report.model_report import report_model
from factual_dpo.report.plots import draw_plots
from tests.synthetic_sweep import answers, on_both_splits, plan, start_sweep, write_arms, write_study, write_training


def draw(sweep, name):
    reports = [report_model(sweep, results) for results in read_results(sweep)]
    return next(figure for drawn, figure in draw_plots(reports) if drawn == name)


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

    assert (axes.get_xlabel(), axes.get_ylabel()) == ("λ (Factuality Margin Penalty)", "Reward / Margin")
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
    plain, variant = lines(draw(sweep, "reward_margin").axes[0], "-")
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
    reports = [report_model(sweep, results) for results in read_results(sweep)]
    figure = against_lambda(reports, on_test("", "generation-test", "hallucinated"))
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

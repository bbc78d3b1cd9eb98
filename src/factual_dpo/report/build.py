"""`factual-dpo report`: a sweep's result files in; a page, tables and figures out."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from factual_dpo.data.tables import write_rows
from factual_dpo.errors import UserError
from factual_dpo.evaluation.results import read_results
from factual_dpo.report.model_report import ModelReport, report_model
from factual_dpo.report.page import render_report
from factual_dpo.report.plots import plot_files, save_plots
from factual_dpo.report.tables import Table, compact_tables, interval_rows, result_rows
from factual_dpo.report.wandb_summary import log_summary
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import is_stamped, write_json, write_text


def build_report(sweep_dir: str | Path) -> Path:
    """Write the report of a sweep, finished or not, into its `report/` folder. Returns the page's path."""
    sweep = SweepFolder(sweep_dir)
    manifest = sweep.manifest()
    reports = [report_model(sweep, results) for results in read_results(sweep)]
    if not reports:
        raise UserError(f"{sweep.manifest_file} lists no runs. Run `factual-dpo sweep` on the sweep file again.")

    folder = sweep.report_folder
    _refuse_others_files(folder, ["index.html", "results.csv", "intervals.csv", "verdict.json", *plot_files(reports)])
    rows = result_rows(reports)
    write_rows(folder / "results.csv", rows)
    if intervals := interval_rows(reports):
        write_rows(folder / "intervals.csv", intervals)
    else:
        (folder / "intervals.csv").unlink(missing_ok=True)
    write_json(folder / "verdict.json", {"models": [_verdict_record(report) for report in reports]})
    plots = save_plots(reports, folder)
    page = folder / "index.html"
    write_text(page, render_report(manifest["name"], sweep.path, reports, plots))
    if project := manifest.get("wandb_project"):  # last, so that the report does not depend on the network
        log_summary(folder, project, manifest["name"], [report.verdict for report in reports], plots, rows)
    return page


def _refuse_others_files(folder: Path, names: list[str]) -> None:
    """A sweep's `output_dir` may be a folder of the user's, with a report of their own. Ours carries our stamp."""
    if any(is_stamped(folder / name) for name in ("results.csv", "verdict.json")):
        return
    if taken := [name for name in names if (folder / name).exists()]:
        raise UserError(
            f"{folder} holds {', '.join(taken)}, which `report` did not write and would replace. Move that away first."
        )


def _verdict_record(report: ModelReport) -> dict[str, Any]:
    tables = [_as_text(table) for table in compact_tables(report)]
    cautions = list(map(str, report.cautions))
    return {**asdict(report.verdict), "cautions": cautions, "gaps": report.gaps, "tables": tables}


def _as_text(table: Table) -> dict[str, Any]:
    rows = [[label, *map(str, cells)] for label, cells in table.rows.items()]
    return {"title": f"{table.title} ({table.spread})", "header": ["Arm", *table.header], "rows": rows}

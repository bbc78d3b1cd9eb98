"""`factual-dpo report`: a sweep's result files in; a page, tables and figures out."""

import glob
from dataclasses import asdict
from pathlib import Path

from factual_dpo.claim import claim
from factual_dpo.data.tables import Row, write_rows
from factual_dpo.errors import UserError
from factual_dpo.evaluation.reading import read_results
from factual_dpo.report.model_report import ModelReport, report_model
from factual_dpo.report.page import render_report
from factual_dpo.report.paper_tables import as_latex, as_markdown
from factual_dpo.report.plots import Chart, plot_files, save_plots
from factual_dpo.report.tables import Table, compact_tables, interval_rows, result_rows
from factual_dpo.report.wording import card_words, concerned, words
from factual_dpo.runs.folders import SweepFolder
from factual_dpo.storage import write_json, write_text


def build_report(sweep_dir: str | Path, *, max_hallucinated: float | None = None) -> Path:
    """Write the report of a sweep, finished or not, into its `report/` folder. Returns the page's path."""
    sweep = SweepFolder(sweep_dir)
    manifest = sweep.manifest()
    reports = [report_model(sweep, results, max_hallucinated) for results in read_results(sweep)]
    if not reports:
        raise UserError(f"{sweep.manifest_file} lists no runs. Run `factual-dpo sweep` on the sweep file again.")

    folder = sweep.report_folder
    files = ["verdict.json", "index.html", "results.csv", "results.md", "results.tex", "intervals.csv"]
    files += plot_files(reports)
    proof = ["verdict.json", "reward_margin.pdf", "trade_off.pdf"]
    claim(folder, map(glob.escape, files), by="report", proof=proof, fix="Move that away first.")
    verdicts = [_verdict_record(report) for report in reports]
    write_json(folder / "verdict.json", {"models": verdicts})
    rows = result_rows(reports)
    write_rows(folder / "results.csv", rows)
    write_text(folder / "results.md", as_markdown(reports))
    write_text(folder / "results.tex", as_latex(reports))
    if intervals := interval_rows(reports):
        write_rows(folder / "intervals.csv", intervals)
    else:
        (folder / "intervals.csv").unlink(missing_ok=True)
    plots = save_plots(reports, folder)
    page = folder / "index.html"
    write_text(page, render_report(manifest["name"], sweep.path, reports, plots))
    if project := manifest.get("wandb_project"):  # last, so that the report does not depend on the network
        _log_to_wandb(folder, project, manifest["name"], verdicts, plots, rows)
    return page


def _verdict_record(report: ModelReport) -> Row:
    verdict, record = report.verdict, asdict(report.verdict)
    reasons = {"decision": record.pop("ship_reasons"), "sentence": record.pop("margin_reasons")}
    reasons["card"] = record.pop("card_reasons")
    record["chosen"], record["tested"] = record.pop("best_lambda"), record.pop("best_margin")
    return record | {
        "decision": words(verdict.ship_reasons),
        "card_sentence": card_words(verdict),
        "losses": list(map(words, verdict.losses)),
        "sentence": words(verdict.margin_reasons),
        "ruled_out": {label: words(reason) for label, reason in verdict.ruled_out.items()},
        "cautions": [f"{concerned(caution, verdict.ship)}: {words(caution.reason)}" for caution in verdict.cautions],
        "gaps": list(map(words, verdict.gaps)),
        "reasons": reasons | {name: record[name] for name in ("losses", "ruled_out", "cautions", "gaps")},
        "tables": [_as_text(table) for table in compact_tables(report)],
    }


def _as_text(table: Table) -> Row:
    rows = [[label, *map(str, cells)] for label, cells in table.rows.items()]
    return {"title": f"{table.title} ({table.spread})", "header": ["Arm", *table.header], "rows": rows}


def _log_to_wandb(
    folder: Path, project: str, sweep: str, verdicts: list[Row], plots: dict[str, Chart], rows: list[Row]
) -> None:
    """As one run, in the group of the sweep's other runs."""
    import wandb

    from factual_dpo.tracking import open_wandb_run

    config = {"sweep": sweep, "models": [verdict["model"] for verdict in verdicts]}
    with open_wandb_run(
        folder, project=project, group=sweep, name=f"{sweep}/report", config=config, job_type="report"
    ) as run:
        table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        run.log({"results": table, **{name: wandb.Image(str(chart.png)) for name, chart in plots.items()}})
        run.summary.update({f"verdict/{verdict['model']}": verdict["sentence"] for verdict in verdicts})
        run.summary.update({f"decision/{verdict['model']}": verdict["decision"] for verdict in verdicts})

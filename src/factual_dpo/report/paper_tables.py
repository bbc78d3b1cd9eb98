"""The headline tables as Markdown and LaTeX."""

import re
from collections.abc import Iterator
from dataclasses import replace

from factual_dpo.console import printable
from factual_dpo.evaluation.results import BASE, NO_VARIANT
from factual_dpo.report.measures import MISSING
from factual_dpo.report.model_report import ModelReport
from factual_dpo.report.tables import Table, compact_tables, comparison_tables
from factual_dpo.report.wording import name_of

_COLUMNS_ON_PAPER, _ARMS_ON_PAPER = 4, 24
# pandas' escaping leaves out `<`, `>`, `|` and λ, which pdfLaTeX prints as other signs or refuses.
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "λ": r"$\lambda$", "†": r"\dag{}"}
)


def markdown_text(text: str) -> str:
    """Names come from users, and stay text in Markdown."""
    return re.sub(r"([\\`*\[\]<>|&!#~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(printable(text).split()))


def latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", " ".join(printable(text).split()).translate(_LATEX))


def as_markdown(reports: list[ModelReport]) -> str:
    lines = []
    for report, table in _tables(reports):
        grid = [["Arm", *map(markdown_text, table.header)], [":--", *["--:"] * len(table.header)]]
        for label, cells in table.rows.items():
            name = markdown_text(_name(report, label))
            grid.append([f"**{name}**" if label == report.verdict.ship else name, *map(str, cells)])
        lines += [markdown_text(_caption(report, table)), "", *(f"| {' | '.join(row)} |" for row in grid), ""]
    return "\n".join(lines)


def as_latex(reports: list[ModelReport]) -> str:
    floats = [
        _latex_table(report, replace(table, rows=dict(list(table.rows.items())[start : start + _ARMS_ON_PAPER])))
        for report, whole in _tables(reports)
        for table in whole.in_parts(_COLUMNS_ON_PAPER)
        for start in range(0, len(table.rows), _ARMS_ON_PAPER)
    ]
    return "\n\n".join([r"% \input this file, with \usepackage{booktabs} in the preamble.", *floats]) + "\n"


def _latex_table(report: ModelReport, table: Table) -> str:
    """An interval stands below its value, so that the table fits a paper's column of text."""
    rows = []
    for label, cells in table.rows.items():
        name = latex_text(_name(report, label))
        name = rf"\textbf{{{name}}}" if label == report.verdict.ship else name
        rows.append([name, *(_latex_number(cell.value) for cell in cells)])
        below = [cell.interval and rf"\scriptsize[{_latex_number(cell.interval)}]" for cell in cells]
        rows += [["", *below]] if any(below) else []
    header, *body = (" & ".join(row) + r" \\" for row in [["Arm", *map(latex_text, table.header)], *rows])
    lines = [r"\begin{table}[htbp]", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"]
    lines += [rf"\caption{{{latex_text(_caption(report, table))}}}\smallskip"]
    lines += [rf"\begin{{tabular}}{{@{{}}l{'c' * len(table.header)}@{{}}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}"])


def _latex_number(text: str) -> str:
    return text.replace("%", r"\%").replace("-", "$-$").replace(" to ", ", ").replace(MISSING, "--")


def _tables(reports: list[ModelReport]) -> Iterator[tuple[ModelReport, Table]]:
    """Where all arms have the same seeds, the caption counts them, and the column goes."""
    for report in reports:
        for table in compact_tables(report):
            seeds = {cells[0].value for label, cells in table.rows.items() if label != BASE}
            if len(seeds) == 1:
                rows = {label: cells[1:] for label, cells in table.rows.items()}
                table = replace(table, title=f"{table.title}. Seeds: {seeds.pop()}", header=table.header[1:], rows=rows)
            yield report, table
        for table in comparison_tables(report, [BASE, "lambda-0", NO_VARIANT]):
            yield report, replace(table, title=f"{table.title}, on the same test items. Shares differ in points")


def _caption(report: ModelReport, table: Table) -> str:
    notes = {
        f"In brackets: {table.spread}.": any(cell.interval for cells in table.rows.values() for cell in cells),
        "The arm to ship is in bold.": report.verdict.ship in table.rows,
        "† marks an arm that is ruled out.": not report.verdict.ruled_out.keys().isdisjoint(table.rows),
    }
    return " ".join([f"Results for {report.model}. {table.title}.", *filter(notes.get, notes)])


def _name(report: ModelReport, label: str) -> str:
    return name_of(label).removeprefix("the ") + "†" * (label in report.verdict.ruled_out)

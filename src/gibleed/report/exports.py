"""Writing a report to a directory: report.html, the Word files, figures/ and tables/."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl

from gibleed.io.writers import write_csv
from gibleed.report.document import Cell, Report, Table
from gibleed.report.formatting import EstimateCell
from gibleed.report.renderers.html import render_page
from gibleed.report.renderers.images import render_png, render_svg
from gibleed.report.renderers.word.document import render_docx
from gibleed.report.word_document import WordDocument, convert_report_to_word
from gibleed.utils.files import OutputDirectory, OutputSpec, reserve_directory, write_bytes, write_text

# Runs each job, possibly in parallel, and returns the results in order.
JobRunner = Callable[[Sequence[Callable[[], Any]]], Iterable[Any]]
REPORT_FILES = OutputSpec(
    "write_report",
    "report",
    names=("report.html", "manuscript.docx", "supplement.docx"),
    patterns=("figures/figure-[0-9][0-9]*-*.svg", "figures/figure-[0-9][0-9]*-*.png", "tables/table-[0-9][0-9]*-*.csv"),
)


def _run_sequentially(jobs: Sequence[Callable[[], Any]]) -> Iterable[Any]:
    return (job() for job in jobs)


def write_report(
    report: Report,
    folder: OutputDirectory,
    run: JobRunner = _run_sequentially,
    *,
    word_documents: Mapping[str, WordDocument] | None = None,
) -> None:
    """Write a report as report.html, manuscript.docx, an SVG and a PNG for each figure, and a CSV for each table.

    Parameters
    ----------
    report : Report
        The report to write.
    folder : str or Path
        The output directory, which is created if necessary. An earlier report in it is replaced if its files are
        unmodified.
    run : callable, default=sequential
        A function that takes a sequence of jobs without arguments, and returns their results in order. Pass one to
        render the PNG and Word files in parallel.
    word_documents : mapping of {str: WordDocument}, default=None
        The contents of manuscript.docx and supplement.docx, by file name. By default, manuscript.docx is the report.

    Raises
    ------
    InputError
        If `folder` cannot be written, or if a file that would be replaced was modified or is not part of a report.

    Examples
    --------
    >>> from gibleed.report.document import Report, Section, Text
    >>> report = Report("Blood stock", "Ward 4", [Section("Today", [Text("For 20 patients.")])])
    >>> write_report(report, "out")  # doctest: +SKIP
    """
    word_documents = word_documents or {"manuscript.docx": convert_report_to_word(report)}
    # A Word file may give a figure of the report another caption, so figures are matched by their chart's identity.
    word_figures = [figure for document in word_documents.values() for figure in document.figures]
    charts = {id(figure.chart): figure.chart for figure in (*report.figures, *word_figures)}
    with reserve_directory(folder, REPORT_FILES) as reservation:
        # If `run` returns before its jobs finish, they continue while this process writes the files that need no PNG.
        png_results = run([partial(render_png, chart) for chart in charts.values()])
        for table in report.tables:
            table_path = reservation / f"tables/{report.get_file_stem(table)}.csv"
            write_csv(convert_table_to_frame(table), table_path, private=False)
        svgs = {figure: render_svg(figure.chart) for figure in report.figures}
        pngs = dict(zip(charts, png_results, strict=True))
        docx_results = run(
            [
                partial(render_docx, document, {figure: pngs[id(figure.chart)] for figure in document.figures})
                for document in word_documents.values()
            ]
        )
        for figure in report.figures:
            stem = report.get_file_stem(figure)
            write_bytes(reservation / f"figures/{stem}.svg", svgs[figure])
            write_bytes(reservation / f"figures/{stem}.png", pngs[id(figure.chart)])
        write_text(reservation / "report.html", render_page(report, svgs))
        for name, docx_file in zip(word_documents, docx_results, strict=True):
            write_bytes(reservation / name, docx_file)


def convert_table_to_frame(table: Table) -> pl.DataFrame:
    """Convert a table to a frame of strings for CSV.

    Heading rows become a first column, "Section". A column of estimates becomes three: the estimate and its limits.
    """
    current_heading = ""
    headings = []
    rows = []
    for row in table.rows:
        if len(row) == 1:
            current_heading = str(row[0])
        else:
            headings.append(current_heading)
            rows.append(row)
    columns = [("Section", headings)] if any(headings) else []
    for index, header in enumerate(table.columns):
        cells = [row[index] for row in rows]
        columns.append((header, [_format_csv_cell(cell, "estimate") for cell in cells]))
        if any(isinstance(cell, EstimateCell) for cell in cells):
            for limit in ("low", "high"):
                columns.append((f"{header}, {limit}", [_format_csv_cell(cell, limit) for cell in cells]))
    unique_columns: dict[str, list[str]] = {}
    for header, values in columns:
        while header in unique_columns:
            header += " "
        unique_columns[header] = values
    return pl.DataFrame(unique_columns, schema=dict.fromkeys(unique_columns, pl.String))


def _format_csv_cell(cell: Cell, field: str) -> str:
    """Format the "estimate", "low" or "high" of a cell. A cell without a number has only its text, as "estimate"."""
    if isinstance(cell, EstimateCell) and (value := getattr(cell.estimate, field)) is not None:
        return f"{value:z.6f}".rstrip("0").rstrip(".")
    return str(cell).replace("−", "-") if field == "estimate" else ""

"""The files that a report is written as: HTML, Word, SVG, PNG and CSV."""

import base64
import csv
import re
import time
from collections import Counter
from xml.etree import ElementTree

import docx
import pytest
from PIL import Image

from gibleed.evaluation.estimate import Estimate, make_not_estimable
from gibleed.report.document import Bullets, Figure, Report, Section, Table, Text
from gibleed.report.exports import convert_table_to_frame, write_report
from gibleed.report.formatting import EstimateCell
from gibleed.report.plot_specs import AxisSpec, ForestMarks, ForestPanel, ForestPlot
from support.analysis import MARKUP_SITE_NAMES, find_table


def read_word_text(directory):
    documents = map(docx.Document, directory.glob("*.docx"))
    return "\n".join(node.text or "" for document in documents for node in document.element.iter("{*}t"))


def read_svg_texts(path):
    return ["".join(node.itertext()) for node in ElementTree.parse(path).iterfind(".//{*}text")]


def read_csv_cells(directory):
    paths = (directory / "tables").iterdir()
    return [cell for path in paths for row in csv.reader(path.read_text("utf-8").splitlines()) for cell in row]


def build_report(*blocks):
    return Report("Stock", "", [Section("Demand", blocks, manuscript=True)])


def test_write_report_exports_every_figure(edge_case_run):
    directory = edge_case_run.output_directory
    stems = [edge_case_run.report.get_file_stem(figure) for figure in edge_case_run.report.figures]

    page = (directory / "report.html").read_text("utf-8")

    embedded_images = [base64.b64decode(encoded) for encoded in re.findall(r"base64,([^\"]+)", page)]
    assert embedded_images == [(directory / "figures" / f"{stem}.svg").read_bytes() for stem in stems]
    for stem in stems:
        with Image.open(directory / "figures" / f"{stem}.png") as image:
            assert image.width == 2100
            assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01)


def test_write_report_exports_every_table_and_methods_text(edge_case_run):
    directory = edge_case_run.output_directory
    tables = edge_case_run.report.tables

    word_tables = [table for path in directory.glob("*.docx") for table in docx.Document(path).tables]

    assert len(list((directory / "tables").iterdir())) == len(tables)
    # The run has one outcome, so only the summary's table is replaced, by the abstract.
    expected_sizes = [(table.columns[0], len(table.rows) + 1) for table in tables[1:] if table.form != "data"]
    assert Counter(expected_sizes) <= Counter((table.cell(0, 0).text, len(table.rows)) for table in word_tables)
    assert "3-fold cross-validation" in read_word_text(directory)


def test_outputs_omit_identifiers_invalid_cells_and_unique_values(edge_case_run):
    directory = edge_case_run.output_directory
    assert any("ask Dr Who" in diagnostic.message for diagnostic in edge_case_run.findings)

    texts = [
        re.sub(r"base64,[^\"]+", "", (directory / "report.html").read_text("utf-8")),
        (directory / "metrics.json").read_text("utf-8"),
        read_word_text(directory),
        *read_csv_cells(directory),
        *(text for path in (directory / "figures").glob("*.svg") for text in read_svg_texts(path)),
    ]

    for private_value in ("MRN-", "Dr Who", "Mrs Rare", "87.654"):
        assert not any(private_value in text for text in texts), private_value
    table = find_table(edge_case_run.report, "characteristics by transfusion")
    assert next(row for row in table.rows if row[0] == "Stay")[1:4] == ["–"] * 3


@pytest.mark.parametrize("name", MARKUP_SITE_NAMES)
def test_outputs_escape_markup_in_labels(edge_case_run, name):
    directory = edge_case_run.output_directory
    cells = read_csv_cells(directory)

    assert "<script" not in (directory / "report.html").read_text("utf-8")
    assert any(text.startswith(name) for text in read_svg_texts(next((directory / "figures").glob("*sites*.svg"))))
    assert name in read_word_text(directory)
    assert (f"'{name}" if name.startswith("=") else name) in cells
    assert not any(cell.startswith(("=", "@")) for cell in cells)


def test_write_report_sanitizes_file_names_and_control_characters(tmp_path):
    plot = ForestPlot(["a\x07b"], [ForestPanel(AxisSpec("x"), [ForestMarks("", [float("nan")])])])
    blocks = [Text("Bell\x07"), Figure("../../up", "Up.", plot), Table("a/b", "T.", ["x", "x"], [["1", "2"]])]

    write_report(build_report(*blocks), tmp_path / "out")

    assert {path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.rglob("*.*")} == {
        "report.html",
        "manuscript.docx",
        ".report.gibleed",
        "tables/table-01-a-b.csv",
        "figures/figure-01-up.svg",
        "figures/figure-01-up.png",
    }
    assert "a b" in read_svg_texts(tmp_path / "out" / "figures" / "figure-01-up.svg")


def test_write_report_replaces_earlier_tables_but_keeps_user_files(tmp_path):
    for name in ("death", "rebleeding"):
        write_report(build_report(Table(name, "T.", ["x", "y"], [["1", "2"]])), tmp_path)
        (tmp_path / "tables" / f"table-01-{name}-edited.csv").write_text("edited by the user")

    stems = {path.stem.removeprefix("table-01-") for path in (tmp_path / "tables").iterdir()}

    assert stems == {"rebleeding", "death-edited", "rebleeding-edited"}


def test_manuscript_gives_long_cells_wider_columns(tmp_path):
    write_report(build_report(Table("t", "T.", ["Item", "Finding"], [["1", "A long sentence. " * 12]])), tmp_path)

    cells = docx.Document(tmp_path / "manuscript.docx").tables[0].rows[1].cells

    assert cells[0].width.mm < 20
    assert cells[0].width.mm + cells[1].width.mm == pytest.approx(174, abs=0.1)


def test_manuscript_preserves_markup_line_breaks_and_highlights(tmp_path):
    text = 'a < b & "c"\tthen\nnext '
    plot = ForestPlot(["a"], [ForestPanel(AxisSpec("x"), [ForestMarks("", [1])])])
    blocks = [Text(f"{text}[For the authors: check.]", lead="Lead."), Bullets(["Item"]), Figure("f", '<"&>', plot)]

    write_report(build_report(*blocks), tmp_path)

    document = docx.Document(tmp_path / "manuscript.docx")
    title, heading, paragraph, bullet, *_ = document.paragraphs
    assert [item.style.name for item in (title, heading, bullet)] == ["Title", "Heading 1", "List Bullet"]
    assert [(run.text, bool(run.bold), bool(run.font.highlight_color)) for run in paragraph.runs] == [
        ("Lead. ", True, False),
        (text, False, False),
        ("[For the authors: check.]", False, True),
    ]
    (picture,) = document.inline_shapes
    with Image.open(tmp_path / "figures" / "figure-01-f.png") as image:
        assert (picture.width.mm, picture.height.mm) == pytest.approx((174, 174 * image.height / image.width))
    assert next(document.element.iter("{*}docPr")).get("descr") == '<"&>'


def test_write_report_gives_equal_word_files_at_different_times(tmp_path, monkeypatch):
    report = build_report(Text("For 20 patients."))
    write_report(report, tmp_path / "first")
    monkeypatch.setattr(time, "time", lambda: 1e9)

    write_report(report, tmp_path / "second")

    assert (tmp_path / "first/manuscript.docx").read_bytes() == (tmp_path / "second/manuscript.docx").read_bytes()


def test_manuscript_keeps_awkward_text_in_every_block(tmp_path):
    text = '<&"$x$ 血红蛋白 שלום a\x00\x1b\uffffb'
    plot = ForestPlot([text], [ForestPanel(AxisSpec(text), [ForestMarks(text, [1])])])
    table = Table("t", text, [text, "y"], [[text], [text, "1"]], text)
    section = Section(text, [Text(text), Bullets([text]), table, Figure("f", text, plot)], manuscript=True)

    write_report(Report(text, "", [section]), tmp_path)

    document = docx.Document(tmp_path / "manuscript.docx")
    expected = '<&"$x$ 血红蛋白 שלום a   b'
    assert document.core_properties.title == expected
    assert [row.cells[0].text for row in document.tables[0].rows] == [expected] * 3
    assert sum(paragraph.text.endswith(expected) for paragraph in document.paragraphs) == 7
    style_ids = {style.style_id for style in document.styles}
    assert set(document.element.xpath("//w:pStyle/@w:val | //w:tblStyle/@w:val")) <= style_ids


def test_convert_table_to_frame_splits_estimates_into_plain_numbers():
    rows = [
        ["Heading"],
        ["a", EstimateCell(Estimate(-0.0123456, -0.02, 100.0))],
        ["b", EstimateCell(make_not_estimable("there are no patients"))],
    ]

    frame = convert_table_to_frame(Table("t", "T.", ["Row", "Gain"], rows))

    assert frame.columns == ["Section", "Row", "Gain", "Gain, low", "Gain, high"]
    assert frame.rows() == [
        ("Heading", "a", "-0.012346", "-0.02", "100"),
        ("Heading", "b", "not estimable: there are no patients", "", ""),
    ]

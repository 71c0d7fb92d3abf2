"""A Word table, with columns as wide as their contents need.

Its XML is generated as text, because python-docx takes about a millisecond to fill and style each cell.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_lowercase

import numpy as np
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.oxml.xmlchemy import BaseOxmlElement

from gibleed.report.document import Cell, Table
from gibleed.report.renderers.markup import escape_xml
from gibleed.report.renderers.word.styles import PARAGRAPH_STYLES, TABLE_STYLE_ID, TEXT_WIDTH_MM, get_style_id
from gibleed.utils.typing import FloatArray

_INTERVAL_PATTERN = re.compile(r"\([−\d.,]+ to [−\d.,%]+\)")
# The exponent in a unit such as "10^9/L".
_POWER_PATTERN = re.compile(r"(?<=10)\^(\d+)(?=/)")
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_TWIPS_PER_MM = 1440 / 25.4
# The sum of a cell's left and right margins.
_CELL_PADDING_MM = 3
_MAX_SINGLE_PAGE_ROW_COUNT = 20
# Characters are measured as in DejaVu Serif, the widest font that is commonly substituted for Times New Roman.
_BOLD_WIDTH_FACTOR = 1.12
_TABLE_PROPERTIES_XML = (
    f'<w:tblPr><w:tblStyle w:val="{TABLE_STYLE_ID}"/><w:tblW w:type="auto" w:w="0"/><w:tblLayout w:type="fixed"/>'
    '<w:tblLook w:val="04A0" w:firstRow="1" w:lastRow="0" w:firstColumn="1" w:lastColumn="0" w:noHBand="0" '
    'w:noVBand="1"/></w:tblPr>'
)


def build_table_element(table: Table, *, is_compact: bool) -> BaseOxmlElement:
    """Build the cells of `table`, in small type if `is_compact` or if they would not fit otherwise."""
    rows = [[_format_cell(table, cell) for cell in row] for row in (table.columns, *table.rows)]
    is_small = is_compact or _compute_min_widths(rows).sum() > TEXT_WIDTH_MM
    style_names = ("Small table heading", "Small table text") if is_small else ("Table heading", "Table text")
    heading_style, body_style = map(get_style_id, style_names)
    widths_mm, rows = _fit_columns(rows, font_size=PARAGRAPH_STYLES[style_names[1]].font_size)
    widths = [round(width * _TWIPS_PER_MM) for width in widths_mm]
    # A cell of prose can be longer than a page.
    no_split = "" if table.form == "prose" else "<w:cantSplit/>"
    keep_with_next = "<w:keepNext/>" if no_split and len(table.rows) <= _MAX_SINGLE_PAGE_ROW_COUNT else ""
    column_properties = [f'<w:tcW w:type="dxa" w:w="{width}"/>' for width in widths]
    span_properties = [f'<w:tcW w:type="dxa" w:w="{sum(widths)}"/><w:gridSpan w:val="{len(widths)}"/>']

    def render_row(texts: Sequence[str], cell_properties: Sequence[str], style: str, row_properties: str = "") -> str:
        cells = [
            f'<w:tc><w:tcPr>{properties}</w:tcPr><w:p><w:pPr><w:pStyle w:val="{style}"/>{keep_with_next}</w:pPr>'
            f'<w:r><w:t xml:space="preserve">{escape_xml(text)}</w:t></w:r></w:p></w:tc>'
            for text, properties in zip(texts, cell_properties, strict=False)
        ]
        return f"<w:tr><w:trPr>{no_split}{row_properties}</w:trPr>{''.join(cells)}</w:tr>"

    grid = "".join(f'<w:gridCol w:w="{width}"/>' for width in widths)
    header = render_row(rows[0], column_properties, heading_style, "<w:tblHeader/>")
    body = [
        render_row(texts, span_properties, heading_style)
        if len(texts) == 1
        else render_row(texts, column_properties, body_style)
        for texts in rows[1:]
    ]
    content = f"{_TABLE_PROPERTIES_XML}<w:tblGrid>{grid}</w:tblGrid>{header}{''.join(body)}"
    return parse_xml(f"<w:tbl {nsdecls('w')}>{content}</w:tbl>")


def format_table_note(table: Table) -> str:
    """Return the text below `table`: its note, and then its footnotes."""
    footnotes = (f"{_format_footnote_mark(number)} {reason}" for reason, number in table.footnotes.items())
    return " ".join([table.note, *footnotes]).strip()


def _fit_columns(rows: list[list[str]], font_size: float) -> tuple[list[float], list[list[str]]]:
    """Return each column's width in millimetres, and the cells, with non-breaking intervals if they fit."""
    # The page's width on the scale of `_estimate_width_mm`, which assumes the size of "Table text".
    available_width = TEXT_WIDTH_MM * PARAGRAPH_STYLES["Table text"].font_size / font_size
    nonbreaking_rows = [
        [_INTERVAL_PATTERN.sub(lambda match: match[0].replace(" ", "\u00a0"), text) for text in row] for row in rows
    ]
    min_widths = _compute_min_widths(nonbreaking_rows)
    if min_widths.sum() <= available_width:
        rows = nonbreaking_rows
    else:
        min_widths = _compute_min_widths(rows)
    # The header row may always wrap.
    line_widths = [max(map(_estimate_width_mm, body), default=0) for _, *body in _list_columns(rows)]
    extra_widths = np.maximum(_CELL_PADDING_MM + np.array(line_widths) - min_widths, 0)
    # The spare width is shared equally, up to what each column needs, so that only the longest cells wrap.
    caps = np.r_[0, np.sort(extra_widths)]
    used_widths = np.minimum.outer(caps, extra_widths).sum(axis=1)
    widths = min_widths + np.minimum(extra_widths, np.interp(available_width - min_widths.sum(), used_widths, caps))
    return (widths * TEXT_WIDTH_MM / widths.sum()).tolist(), rows


def _list_columns(rows: list[list[str]]) -> list[tuple[str, ...]]:
    """Return the cells of each column, starting with its header, and without the rows that are headings."""
    return list(zip(*(row for row in rows if len(row) == len(rows[0])), strict=True))


def _compute_min_widths(rows: list[list[str]]) -> FloatArray:
    """Return the width in millimetres that each column needs for its longest word."""
    widths = [
        max(_BOLD_WIDTH_FACTOR * _measure_longest_word(header), _measure_longest_word(" ".join(body)))
        for header, *body in _list_columns(rows)
    ]
    return _CELL_PADDING_MM + np.array(widths)


def _measure_longest_word(text: str) -> float:
    return max(map(_estimate_width_mm, text.split(" ")))


@lru_cache(maxsize=4096)
def _estimate_width_mm(text: str) -> float:
    return sum(map(_estimate_character_width_mm, text))


@lru_cache(maxsize=4096)
def _estimate_character_width_mm(character: str) -> float:
    if character in " \u00a0.,()/-iljft":
        return 1.0
    return 2.5 if character.isupper() or character in "%mw−<" else 1.8


def _format_cell(table: Table, cell: Cell) -> str:
    if isinstance(cell, str):
        return _POWER_PATTERN.sub(lambda match: match[1].translate(_SUPERSCRIPTS), cell)
    if not cell.footnote:
        return str(cell)
    return f"{cell.point} {_format_footnote_mark(table.footnotes[cell.footnote])}"


def _format_footnote_mark(number: int) -> str:
    """Return "(a)" for footnote 1, and "(aa)" for footnote 27. A number would read as a citation."""
    repeat_count, letter_index = divmod(number - 1, len(ascii_lowercase))
    return f"({ascii_lowercase[letter_index] * (repeat_count + 1)})"

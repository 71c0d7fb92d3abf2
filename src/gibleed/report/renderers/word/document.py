"""A `WordDocument` as the bytes of a .docx file."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from docx.document import Document
from docx.enum.text import WD_COLOR_INDEX
from docx.shared import Emu, Mm, Pt
from docx.text.paragraph import Paragraph

from gibleed.report.document import Answer, Block, Bullets, Figure, Section, Table, Text
from gibleed.report.renderers.markup import sanitize_xml
from gibleed.report.renderers.word.styles import TEXT_WIDTH_MM, create_document, get_style_id
from gibleed.report.renderers.word.tables import build_table_element, format_table_note
from gibleed.report.word_document import AUTHOR_NOTE_PATTERN, WordDocument

_MAX_FIGURE_HEIGHT_MM = 200
_MAX_HEADING_LEVEL = 3
_MAX_TITLE_LENGTH = 255


def render_docx(content: WordDocument, pngs: Mapping[Figure, bytes]) -> bytes:
    """Render `content` as a .docx file, with the image in `pngs` for each figure. Equal inputs give equal bytes."""
    document = create_document(is_submission=content.is_submission)
    document.core_properties.title = sanitize_xml(content.title)[:_MAX_TITLE_LENGTH]

    def add_blocks(blocks: Sequence[Block], level: int) -> None:
        for block in blocks:
            match block:
                case Section():
                    _add_paragraph(document, block.title, f"Heading {min(level, _MAX_HEADING_LEVEL)}")
                    add_blocks(block.blocks, level + 1)
                case Table():
                    _add_table(document, block, content.labels[block], is_compact=not content.is_submission)
                case Figure():
                    _add_figure(document, block, content.labels[block], pngs[block])
                case Bullets():
                    for item in block.items:
                        _add_paragraph(document, item, "List Bullet")
                case Answer():
                    lead = f"{block.subject}: {block.word.lower()}."
                    _add_paragraph(document, f"{block.grounds} {block.detail}", "Body Text", lead)
                case Text():
                    _add_paragraph(document, block.text, "Normal" if block.tone == "note" else "Body Text", block.lead)

    _add_paragraph(document, content.title, "Title")
    add_blocks(content.blocks, 1)
    return _save_without_timestamps(document)


def _add_paragraph(document: Document, text: str, style_name: str, lead: str = "") -> Paragraph:
    """Add `text` after a bold `lead`, with each note to the authors highlighted."""
    paragraph = document.add_paragraph()
    # Assigning a style by name would search all styles for the default one, for every paragraph.
    paragraph._p.style = get_style_id(style_name)
    if lead:
        paragraph.add_run(f"{sanitize_xml(lead)} ").bold = True
    for part in filter(None, AUTHOR_NOTE_PATTERN.split(sanitize_xml(text))):
        run = paragraph.add_run(part)
        if AUTHOR_NOTE_PATTERN.fullmatch(part):
            run.font.highlight_color = WD_COLOR_INDEX.YELLOW
    return paragraph


def _add_figure(document: Document, figure: Figure, label: str, png: bytes) -> None:
    """Add `png`, as large as the page allows, and its caption."""
    picture = _add_paragraph(document, "", "Figure").add_run().add_picture(BytesIO(png))
    scale = min(Mm(TEXT_WIDTH_MM) / picture.width, Mm(_MAX_FIGURE_HEIGHT_MM) / picture.height)
    picture.width = Emu(round(scale * picture.width))
    picture.height = Emu(round(scale * picture.height))
    picture._inline.docPr.set("descr", sanitize_xml(figure.caption))
    caption = _add_paragraph(document, f"{figure.caption} {figure.note}".strip(), "Caption", f"{label}.")
    caption.paragraph_format.space_after = Pt(12)


def _add_table(document: Document, table: Table, label: str, *, is_compact: bool) -> None:
    caption = _add_paragraph(document, table.caption, "Caption", f"{label}.")
    caption.paragraph_format.keep_with_next = True
    caption._p.addnext(build_table_element(table, is_compact=is_compact))
    _add_paragraph(document, format_table_note(table), "Table note")


def _save_without_timestamps(document: Document) -> bytes:
    """Save `document`, replacing the current time in its ZIP entries with the fixed date of a `ZipInfo`."""
    saved_file = BytesIO()
    document.save(saved_file)
    output = BytesIO()
    with ZipFile(saved_file) as source, ZipFile(output, "w") as target:
        for name in source.namelist():
            compression = ZIP_STORED if name.endswith(".png") else ZIP_DEFLATED
            target.writestr(ZipInfo(name), source.read(name), compression, compresslevel=1)
    return output.getvalue()

"""The page and the styles of a Word file, in the plain manner of a journal submission."""

from typing import NamedTuple

import docx
from docx.document import Document
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement, parse_xml
from docx.oxml.ns import nsdecls, qn
from docx.section import Section
from docx.shared import Mm, Pt
from docx.styles.styles import Styles

# Between the page's margins.
TEXT_WIDTH_MM = 174
TABLE_STYLE_ID = "JournalTable"


class StyleSpec(NamedTuple):
    """A paragraph style. Lengths are in points."""

    font_size: int
    is_bold: bool
    space_before: int
    space_after: int
    is_custom: bool = False


PARAGRAPH_STYLES = {
    "Normal": StyleSpec(10, False, 0, 6),
    "Title": StyleSpec(16, True, 0, 10),
    "Heading 1": StyleSpec(13, True, 16, 4),
    "Heading 2": StyleSpec(11, True, 10, 3),
    "Heading 3": StyleSpec(10, True, 8, 3),
    "Caption": StyleSpec(9, False, 6, 4),
    "Table text": StyleSpec(8, False, 1, 1, is_custom=True),
    "Table heading": StyleSpec(8, True, 1, 1, is_custom=True),
    "Small table text": StyleSpec(7, False, 1, 1, is_custom=True),
    "Small table heading": StyleSpec(7, True, 1, 1, is_custom=True),
    "Figure": StyleSpec(10, False, 6, 0, is_custom=True),
    "Table note": StyleSpec(8, False, 3, 12, is_custom=True),
}
_RULE_ATTRIBUTES = 'w:val="single" w:sz="6" w:color="000000"'
# Rules above and below the table and below its header, with a hairline between rows. python-docx has no API for these.
_TABLE_STYLE_XML = f"""
<w:style {nsdecls("w")} w:type="table" w:customStyle="1" w:styleId="{TABLE_STYLE_ID}">
  <w:name w:val="Journal table"/>
  <w:basedOn w:val="TableNormal"/>
  <w:tblPr><w:tblBorders>
    <w:top {_RULE_ATTRIBUTES}/><w:bottom {_RULE_ATTRIBUTES}/><w:insideH w:val="single" w:sz="2" w:color="D9D9D9"/>
  </w:tblBorders>
  <w:tblCellMar><w:left w:w="57" w:type="dxa"/><w:right w:w="57" w:type="dxa"/></w:tblCellMar></w:tblPr>
  <w:tblStylePr w:type="firstRow">
    <w:tcPr><w:tcBorders><w:bottom {_RULE_ATTRIBUTES}/></w:tcBorders></w:tcPr>
  </w:tblStylePr>
</w:style>"""


def get_style_id(style_name: str) -> str:
    """Return the identifier that python-docx and its template give to the paragraph style `style_name`."""
    return style_name.replace(" ", "")


def create_document(*, is_submission: bool) -> Document:
    """Create an empty A4 document. A submission has line numbers, and larger, more widely spaced body text."""
    document = docx.Document()
    document.core_properties.author = ""
    document.core_properties.comments = ""
    # The template's second copy of its styles, for Word 2010, is half of its size and would become stale.
    for identifier, relationship in list(document.part.rels.items()):
        if relationship.reltype.endswith("/stylesWithEffects"):
            document.part.drop_rel(identifier)
    # Word would open the template's version, 14, in compatibility mode.
    document.settings.element.xpath("w:compat/*[@w:name='compatibilityMode']")[0].set(qn("w:val"), "15")
    page = document.sections[0]
    _configure_page(page)
    _configure_styles(document.styles)
    if is_submission:
        document.styles["Body Text"].font.size = Pt(11)
        document.styles["Body Text"].paragraph_format.line_spacing = 1.5
        line_numbers = OxmlElement("w:lnNumType", {qn("w:countBy"): "1", qn("w:restart"): "continuous"})
        page._sectPr.find(qn("w:pgMar")).addnext(line_numbers)
    return document


def _configure_page(page: Section) -> None:
    page.page_width = Mm(210)
    page.page_height = Mm(297)
    page.left_margin = page.right_margin = Mm((210 - TEXT_WIDTH_MM) / 2)
    page.top_margin = page.bottom_margin = Mm(20)
    footer = page.footer.paragraphs[0]
    footer.alignment = WD_ALIGN_PARAGRAPH.RIGHT
    page_number = OxmlElement("w:fldSimple", {qn("w:instr"): "PAGE"})
    page_number.append(footer.add_run("1")._r)
    footer._p.append(page_number)


def _configure_styles(styles: Styles) -> None:
    # The template's hundred table styles would slow every lookup of a style, and saving. Word has them built in.
    for element in styles.element.xpath("w:style[@w:type='table'][not(@w:default)]"):
        element.clear()
        styles.element.remove(element)
    for name, spec in PARAGRAPH_STYLES.items():
        if spec.is_custom:
            styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH).base_style = styles["Normal"]
        style = styles[name]
        # The template's theme fonts would override the font's name, and its headings are blue.
        for element in style.element.xpath(".//w:rFonts | .//w:pBdr | .//w:color"):
            element.getparent().remove(element)
        style.font.name = "Times New Roman"
        style.font.size = Pt(spec.font_size)
        style.font.bold = spec.is_bold
        style.paragraph_format.space_before = Pt(spec.space_before)
        style.paragraph_format.space_after = Pt(spec.space_after)
        style.paragraph_format.line_spacing = 1
    for name in ("Table heading", "Small table heading", "Figure"):
        styles[name].paragraph_format.keep_with_next = True
    for name in ("Caption", "Table note", "Figure"):
        styles[name].element.pPr.spacing.addprevious(OxmlElement("w:suppressLineNumbers"))
    for name in ("Caption", "Table note"):
        styles[name].paragraph_format.keep_together = True
    styles["Figure"].paragraph_format.alignment = WD_ALIGN_PARAGRAPH.CENTER
    styles.element.append(parse_xml(_TABLE_STYLE_XML))
    styles.element.xpath("w:docDefaults//w:lang")[0].set(qn("w:val"), "en-GB")

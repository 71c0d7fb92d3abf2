"""The fonts of figures, and measuring, shortening and wrapping their labels."""

import logging
import textwrap
import unicodedata
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageFont

from gibleed.report.renderers.figures.style import FONT_SIZE, POINTS_PER_INCH
from gibleed.utils.text import normalize_whitespace

# The average width in inches at FONT_SIZE.
CHARACTER_WIDTH = 0.062
FONT_FAMILY = "DejaVu Sans"
CHINESE_FONT_FAMILIES = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Hiragino Sans GB",
                         "Source Han Sans SC", "WenQuanYi Zen Hei", "SimHei", "Arial Unicode MS")  # fmt: skip
# At the font's own resolution, widths are not rounded.
_UNITS_PER_EM = 2048
# The share of a shortened label that its end may take.
_SUFFIX_FRACTION = 0.4
_MIN_LINE_WIDTH = 4


@cache
def load_font(size: float, *, is_bold: bool) -> ImageFont.FreeTypeFont:
    """Load FONT_FAMILY at `size` pixels, from the files that matplotlib ships, without importing matplotlib."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    name = "DejaVuSans-Bold.ttf" if is_bold else "DejaVuSans.ttf"
    path = Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / name
    # Linux distributions move the files to the system's font directories, where Pillow finds them by name.
    return ImageFont.truetype(path if path.exists() else name, size)


@cache
def find_chinese_font_family() -> str | None:
    """Return the first of CHINESE_FONT_FAMILIES that is installed, or None."""
    # With a read-only home directory, matplotlib would warn about its temporary font cache in every worker.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from matplotlib import font_manager

    installed_families = set(font_manager.get_font_names())
    return next((family for family in CHINESE_FONT_FAMILIES if family in installed_families), None)


@cache
def load_fallback_font(size: float, *, is_bold: bool) -> ImageFont.FreeTypeFont:
    """Load the font for characters that FONT_FAMILY lacks: a Chinese one, if any is installed."""
    family = find_chinese_font_family()
    if family is None:
        return load_font(size, is_bold=is_bold)
    from matplotlib import font_manager

    properties = font_manager.FontProperties(family=[family], style="normal", weight="bold" if is_bold else "normal")
    path = font_manager.findfont(properties)
    # Before version 3.11, matplotlib lists only the first font of a collection.
    return ImageFont.truetype(str(path), size, index=getattr(path, "face_index", 0))


@cache
def has_glyph(character: str) -> bool:
    """Return whether FONT_FAMILY contains `character`."""
    font = load_font(FONT_SIZE, is_bold=False)
    # A font draws all the characters that it lacks alike, and no font contains U+FFFF.
    return bytes(font.getmask(character)) != bytes(font.getmask("\uffff"))


def measure_text(text: str, size: float = FONT_SIZE, *, is_bold: bool = False) -> float:
    """Return the width in inches of one line of `text` at `size` points, whichever fonts are installed."""
    return sum(_measure_character(character, is_bold) for character in text) * size / POINTS_PER_INCH


@cache
def _measure_character(character: str, is_bold: bool) -> float:
    if not has_glyph(character):
        return 1.0
    return load_font(_UNITS_PER_EM, is_bold=is_bold).getlength(character) / _UNITS_PER_EM


def count_columns(text: str) -> int:
    """Return the length of `text`, counting an East Asian wide character as two."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def truncate_text(text: str, max_width: int) -> str:
    """Shorten `text` to one line of at most `max_width` columns, by replacing its middle with an ellipsis.

    The end of a label holds its counts or its unit, and often what distinguishes it from its neighbours.
    """
    text = normalize_whitespace(text)
    if count_columns(text) <= max_width:
        return text
    suffix = _get_suffix(text, int(_SUFFIX_FRACTION * max_width))
    return f"{_get_prefix(text, max_width - count_columns(suffix) - 1).rstrip()}…{suffix}"


def wrap_text(text: str, max_width: int, max_line_count: int = 3) -> str:
    """Wrap each line of `text` to at most `max_line_count` lines of about `max_width` columns, keeping its end."""
    wrapped_lines = []
    for paragraph in map(normalize_whitespace, text.split("\n")):
        width = max(_MIN_LINE_WIDTH, max_width * len(paragraph) // max(count_columns(paragraph), 1))
        lines = textwrap.wrap(paragraph, width)
        if len(lines) > max_line_count:
            lines[max_line_count - 1 :] = ["…" + _get_suffix(paragraph, max(_MIN_LINE_WIDTH, max_width - 1))]
        wrapped_lines += lines
    return "\n".join(wrapped_lines)


def _get_prefix(text: str, max_width: int) -> str:
    prefix = text[: max(max_width, 0)]
    while prefix and count_columns(prefix) > max_width:
        prefix = prefix[:-1]
    return prefix


def _get_suffix(text: str, max_width: int) -> str:
    """Return the end of `text` within `max_width` columns, starting at a space if it contains one."""
    suffix = _get_prefix(text[::-1], max_width)[::-1]
    return suffix[max(suffix.find(" "), 0) :]

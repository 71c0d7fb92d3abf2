"""The style of every figure: sizes, colours, dash patterns and markers.

Series use Okabe and Ito's colours, each with its own dash pattern and marker so that greyscale prints stay legible.
"""

from typing import Literal, NamedTuple

import numpy as np

from gibleed.report.plot_specs import SeriesStyle
from gibleed.utils.typing import FloatArray

POINTS_PER_INCH = 72
# In inches.
FIGURE_WIDTH = 7.0
# In points.
FONT_SIZE = 7.5
TITLE_FONT_SIZE = 8.5
TITLE_PADDING = 6
TICK_FONT_SIZE = 7
TICK_LENGTH = 2.5
TICK_PADDING = 2
AXIS_LINE_WIDTH = 0.6
MARKER_EDGE_WIDTH = 1.0
# The distance between baselines, as a multiple of the font size.
LINE_SPACING = 1.2
TEXT_COLOR = "#1c2530"
GUIDE_COLOR = "#66707a"
GRID_COLOR = "#c9ced4"
WHITE = "#ffffff"
BAND_OPACITY = 0.15
# ColorBrewer's RdBu scheme, from blue to red.
_DIVERGING_COLORS = np.frombuffer(
    bytes.fromhex("053061 2166ac 4393c3 92c5de d1e5f0 f7f7f7 fddbc7 f4a582 d6604d b2182b 67001f"), np.uint8
).reshape(-1, 3)

# The symbols are matplotlib's: a circle, a square, a diamond, a plus sign and four triangles.
MarkerShape = Literal["o", "s", "D", "P", "^", "v", "<", ">"]


class Stroke(NamedTuple):
    """A line's colour, its width in points, and the lengths of its dashes and gaps as multiples of that width."""

    color: str
    width: float
    dashes: tuple[float, ...] = ()


class LineStyle(NamedTuple):
    """The appearance of one series."""

    stroke: Stroke
    marker: MarkerShape


_SERIES_STYLES = (
    LineStyle(Stroke("#0072b2", 1.7), "o"),
    LineStyle(Stroke("#d55e00", 1.1, (4, 1.5)), "s"),
    LineStyle(Stroke("#009e73", 1.1, (5, 1.2, 1, 1.2)), "^"),
    LineStyle(Stroke("#cc79a7", 1.4, (1.2, 1)), "D"),
    LineStyle(Stroke("#e69f00", 1.1, (8, 1.5)), "v"),
    LineStyle(Stroke("#56b4e9", 1.2, (2.5, 1.2)), "P"),
)
_REFERENCE_STYLES = {
    "guide": LineStyle(Stroke(TEXT_COLOR, 0.7), "D"),
    "faint": LineStyle(Stroke("#9aa2aa", 0.8, (2, 2)), "o"),
}


def get_line_style(style: SeriesStyle) -> LineStyle:
    """Return the appearance of `style`. Integer styles repeat after six."""
    return _REFERENCE_STYLES[style] if isinstance(style, str) else _SERIES_STYLES[style % len(_SERIES_STYLES)]


def compute_diverging_colors(fractions: FloatArray) -> list[list[str]]:
    """Return a colour for each cell of the matrix `fractions`: blue at 0 or below, red at 1 or above, grey for NaN."""
    knots = np.linspace(0, 1, len(_DIVERGING_COLORS))
    red, green, blue = (np.interp(fractions, knots, channel).round() for channel in _DIVERGING_COLORS.T)
    codes = (red * 256 + green) * 256 + blue
    codes[np.isnan(fractions)] = int(GRID_COLOR[1:], 16)
    return [[f"#{code:06x}" for code in row] for row in codes.astype(int).tolist()]

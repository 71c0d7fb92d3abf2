"""A figure after layout: axes, marks and labels at fixed positions, independent of the output format.

Positions are in inches from the top left, except that the marks of an `Axes` are in its data coordinates. Font sizes,
marker sizes and line widths are in points.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from gibleed.report.renderers.figures.style import FONT_SIZE, TEXT_COLOR, MarkerShape, Stroke

HorizontalAlignment = Literal["left", "center", "right"]
VerticalAlignment = Literal["top", "center", "baseline", "bottom"]


class Label(NamedTuple):
    """One or more lines of text. A rotated label is aligned first, and then turned to read upwards."""

    x: float
    y: float
    text: str
    horizontal: HorizontalAlignment = "center"
    vertical: VerticalAlignment = "center"
    size: float = FONT_SIZE
    color: str = TEXT_COLOR
    is_bold: bool = False
    is_rotated: bool = False


class Line(NamedTuple):
    """A line through the points, with a gap at each one that is not finite."""

    x: ArrayLike
    y: ArrayLike
    stroke: Stroke


class Band(NamedTuple):
    """The translucent area from `low` to `high`, with a gap wherever either is not finite."""

    x: ArrayLike
    low: ArrayLike
    high: ArrayLike
    color: str


class Markers(NamedTuple):
    """A marker at each point that is within the axes."""

    x: ArrayLike
    y: ArrayLike
    shape: MarkerShape
    size: float
    color: str
    fill_color: str


class Mesh(NamedTuple):
    """A grid of filled cells. `colors` has a row for each interval of `y_edges`."""

    x_edges: ArrayLike
    y_edges: ArrayLike
    colors: Sequence[Sequence[str]]


Mark = Line | Band | Markers | Mesh


class Box(NamedTuple):
    """A rectangle."""

    left: float
    top: float
    width: float
    height: float


class Axis(NamedTuple):
    """A scale and its annotations. `limits` run from left to right, or from bottom to top."""

    limits: tuple[float, float]
    is_logarithmic: bool = False
    ticks: Sequence[float] = ()
    tick_labels: Sequence[str] = ()
    label: str = ""
    # The distance from the edge of the axes to `label`.
    label_offset: float = 0.0
    # Whether to draw the axis line and the tick marks.
    has_line: bool = True
    # For an x axis only.
    has_rotated_tick_labels: bool = False
    # For a y axis only.
    is_on_right: bool = False


class Axes(NamedTuple):
    """A plotting area. Its `marks` are drawn in order and clipped to `box`, except that markers are drawn last."""

    box: Box
    x: Axis
    y: Axis
    marks: Sequence[Mark] = ()
    title: str = ""


class Scene(NamedTuple):
    """A whole figure, whose width is FIGURE_WIDTH. Its `marks` and `labels` are drawn over its `axes`."""

    height: float
    axes: Sequence[Axes] = ()
    marks: Sequence[Line | Markers | Mesh] = ()
    labels: Sequence[Label] = ()

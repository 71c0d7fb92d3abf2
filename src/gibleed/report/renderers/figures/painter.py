"""Drawing a scene on a canvas, as lines, filled shapes and single lines of text."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from gibleed.report.renderers.figures.scales import compute_fractions
from gibleed.report.renderers.figures.scene import Axes, Band, Box, Label, Line, Mark, Markers, Mesh, Scene
from gibleed.report.renderers.figures.style import (
    AXIS_LINE_WIDTH,
    GUIDE_COLOR,
    LINE_SPACING,
    MARKER_EDGE_WIDTH,
    POINTS_PER_INCH,
    TICK_FONT_SIZE,
    TICK_LENGTH,
    TICK_PADDING,
    TITLE_FONT_SIZE,
    TITLE_PADDING,
    Stroke,
)
from gibleed.utils.typing import FloatArray

# The (x, y) of each vertex.
Vertices = Sequence[Sequence[float]]
# Converts one coordinate of a mark to points.
_Projection = Callable[[ArrayLike], FloatArray]

# The extent of text above and below its baseline, as fractions of the font size.
_ASCENT = 0.76
_DESCENT = 0.21
# In lengths of the axis. A point further outside is moved to this distance, which every renderer can represent.
_MAX_OVERSHOOT = 50
# In points. A marker whose centre is no further than this outside its axes is drawn.
_EDGE_TOLERANCE = 0.01
_AXIS_STROKE = Stroke(GUIDE_COLOR, AXIS_LINE_WIDTH)
# The outline of each marker but the circle, at a size of 1.
_MARKER_VERTICES = {
    "s": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2,
    "D": np.array([(0, -1), (1, 0), (0, 1), (-1, 0)]) / np.sqrt(2),
    "P": np.array([(-1, -3), (1, -3), (1, -1), (3, -1), (3, 1), (1, 1),
                   (1, 3), (-1, 3), (-1, 1), (-3, 1), (-3, -1), (-1, -1)]) / 6,
    "^": np.array([(0, -1), (1, 1), (-1, 1)]) / 2,
    "v": np.array([(0, 1), (1, -1), (-1, -1)]) / 2,
    "<": np.array([(-1, 0), (1, -1), (1, 1)]) / 2,
    ">": np.array([(1, 0), (-1, -1), (-1, 1)]) / 2,
}  # fmt: skip


class Canvas(Protocol):
    """The drawing operations of an output format. Every position is finite, and in points from the top left."""

    def draw_lines(self, lines: Sequence[Vertices], stroke: Stroke) -> None:
        """Draw open lines, with round joins and flat ends."""

    def draw_polygon(self, vertices: Vertices, fill_color: str, stroke: Stroke) -> None:
        """Draw a filled polygon with an outline."""

    def draw_circle(self, x: float, y: float, radius: float, fill_color: str, stroke: Stroke) -> None:
        """Draw a filled circle with an outline."""

    def fill_band(self, vertices: Vertices, color: str) -> None:
        """Fill a polygon at BAND_OPACITY."""

    def fill_cell(self, box: Box, color: str) -> None:
        """Fill a rectangle without antialiasing, so that adjacent cells show no seam."""

    def draw_text(self, label: Label) -> None:
        """Draw a single line of text, whose position is on its baseline."""

    def clip(self, box: Box) -> AbstractContextManager[None]:
        """Return a context in which shapes are clipped to `box`."""


def paint_scene(scene: Scene, canvas: Canvas) -> None:
    """Draw `scene` on `canvas`."""
    for axes in scene.axes:
        _paint_axes(axes, canvas)
    for mark in scene.marks:
        _paint_mark(mark, _convert_to_points, _convert_to_points, canvas)
    for label in scene.labels:
        _paint_label(label._replace(x=label.x * POINTS_PER_INCH, y=label.y * POINTS_PER_INCH), canvas)


def _convert_to_points(inches: ArrayLike) -> FloatArray:
    return np.asarray(inches, dtype=float) * POINTS_PER_INCH


def _paint_axes(axes: Axes, canvas: Canvas) -> None:
    box = Box(*(length * POINTS_PER_INCH for length in axes.box))

    def project_x(values: ArrayLike) -> FloatArray:
        return box.left + box.width * _limit_overshoot(compute_fractions(axes.x, values))

    def project_y(values: ArrayLike) -> FloatArray:
        return box.top + box.height * (1 - _limit_overshoot(compute_fractions(axes.y, values)))

    _paint_x_axis(axes, box, project_x(axes.x.ticks).tolist(), canvas)
    _paint_y_axis(axes, box, project_y(axes.y.ticks).tolist(), canvas)
    title = Label(box.left, box.top - TITLE_PADDING, axes.title, "left", "baseline", TITLE_FONT_SIZE, is_bold=True)
    _paint_label(title, canvas)
    with canvas.clip(box):
        for mark in axes.marks:
            if not isinstance(mark, Markers):
                _paint_mark(mark, project_x, project_y, canvas)
    # A marker on the edge is drawn whole.
    for mark in axes.marks:
        if isinstance(mark, Markers):
            centers = np.column_stack([project_x(mark.x), project_y(mark.y)])
            half_size = np.array([box.width, box.height]) / 2
            inside_mask = (abs(centers - (box.left, box.top) - half_size) <= half_size + _EDGE_TOLERANCE).all(axis=1)
            _paint_markers(mark, centers[inside_mask], canvas)


def _limit_overshoot(fractions: FloatArray) -> FloatArray:
    return np.where(np.isinf(fractions), np.nan, fractions.clip(-_MAX_OVERSHOOT, _MAX_OVERSHOOT))


def _paint_x_axis(axes: Axes, box: Box, ticks: list[float], canvas: Canvas) -> None:
    axis = axes.x
    edge = box.top + box.height
    tick_end = edge + TICK_LENGTH if axis.has_line else edge
    if axis.has_line:
        tick_marks = [[(x, edge), (x, tick_end)] for x in ticks]
        canvas.draw_lines([[(box.left, edge), (box.left + box.width, edge)], *tick_marks], _AXIS_STROKE)
    for x, text in zip(ticks, axis.tick_labels, strict=True):
        label = Label(x, tick_end + TICK_PADDING, text, "center", "top", TICK_FONT_SIZE)
        if axis.has_rotated_tick_labels:
            label = label._replace(horizontal="right", vertical="center", is_rotated=True)
        _paint_label(label, canvas)
    label_y = edge + axis.label_offset * POINTS_PER_INCH
    _paint_label(Label(box.left + box.width / 2, label_y, axis.label, "center", "top"), canvas)


def _paint_y_axis(axes: Axes, box: Box, ticks: list[float], canvas: Canvas) -> None:
    axis = axes.y
    edge, direction = (box.left + box.width, 1) if axis.is_on_right else (box.left, -1)
    tick_end = edge + direction * TICK_LENGTH if axis.has_line else edge
    if axis.has_line:
        tick_marks = [[(edge, y), (tick_end, y)] for y in ticks]
        canvas.draw_lines([[(edge, box.top), (edge, box.top + box.height)], *tick_marks], _AXIS_STROKE)
    for y, text in zip(ticks, axis.tick_labels, strict=True):
        x = tick_end + direction * TICK_PADDING
        _paint_label(Label(x, y, text, "left" if axis.is_on_right else "right", "center", TICK_FONT_SIZE), canvas)
    label_x = edge + direction * axis.label_offset * POINTS_PER_INCH
    label = Label(label_x, box.top + box.height / 2, axis.label, is_rotated=True)
    _paint_label(label._replace(vertical="top" if axis.is_on_right else "bottom"), canvas)


def _paint_mark(mark: Mark, project_x: _Projection, project_y: _Projection, canvas: Canvas) -> None:
    match mark:
        case Line():
            if lines := _split_at_gaps(project_x(mark.x), project_y(mark.y)):
                canvas.draw_lines(lines, mark.stroke)
        case Band():
            for rows in _split_at_gaps(project_x(mark.x), project_y(mark.low), project_y(mark.high)):
                lower_edge = [(x, low) for x, low, _ in rows]
                upper_edge = [(x, high) for x, _, high in reversed(rows)]
                canvas.fill_band(lower_edge + upper_edge, mark.color)
        case Markers():
            _paint_markers(mark, np.column_stack([project_x(mark.x), project_y(mark.y)]), canvas)
        case Mesh():
            columns = [sorted(edges) for edges in pairwise(project_x(mark.x_edges).tolist())]
            rows = [sorted(edges) for edges in pairwise(project_y(mark.y_edges).tolist())]
            for (top, bottom), colors in zip(rows, mark.colors, strict=True):
                for (left, right), color in zip(columns, colors, strict=True):
                    canvas.fill_cell(Box(left, top, right - left, bottom - top), color)


def _split_at_gaps(*columns: FloatArray) -> list[list[list[float]]]:
    """Return each run of two or more consecutive rows of `columns` that contain no NaN."""
    points = np.column_stack(columns)
    gap_indices = np.flatnonzero(np.isnan(points).any(axis=1)).tolist()
    rows = points.tolist()
    return [rows[start + 1 : end] for start, end in pairwise([-1, *gap_indices, len(rows)]) if end - start > 2]


def _paint_markers(markers: Markers, centers: FloatArray, canvas: Canvas) -> None:
    stroke = Stroke(markers.color, MARKER_EDGE_WIDTH)
    if markers.shape == "o":
        for x, y in centers.tolist():
            canvas.draw_circle(x, y, markers.size / 2, markers.fill_color, stroke)
    else:
        for vertices in (centers[:, None] + markers.size * _MARKER_VERTICES[markers.shape]).tolist():
            canvas.draw_polygon(vertices, markers.fill_color, stroke)


def _paint_label(label: Label, canvas: Canvas) -> None:
    """Draw each line of `label`, whose position is in points."""
    lines = label.text.split("\n")
    last_baseline = (len(lines) - 1) * LINE_SPACING
    first_baseline = {
        "top": _ASCENT,
        "center": (_ASCENT - _DESCENT - last_baseline) / 2,
        "baseline": -last_baseline,
        "bottom": -_DESCENT - last_baseline,
    }[label.vertical]
    for index, text in enumerate(lines):
        if text:
            offset = (first_baseline + index * LINE_SPACING) * label.size
            x, y = (label.x + offset, label.y) if label.is_rotated else (label.x, label.y + offset)
            canvas.draw_text(label._replace(x=x, y=y, text=text, vertical="baseline"))

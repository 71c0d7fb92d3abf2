"""The layout of plot specifications: panel grids, forest plots, heat maps and flow diagrams.

Every element is positioned explicitly, in inches from the top left.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np
from numpy.typing import ArrayLike

from gibleed.report.plot_specs import (
    FlowDiagram,
    ForestMarks,
    ForestPanel,
    ForestPlot,
    HeatMap,
    PanelGrid,
    PanelSpec,
    PlotSpec,
    SeriesSpec,
)
from gibleed.report.renderers.figures.legend import LegendKey, add_legend
from gibleed.report.renderers.figures.scales import build_axis, compute_fractions, remove_overlapping_ticks
from gibleed.report.renderers.figures.scene import Axes, Axis, Band, Box, Label, Line, Mark, Markers, Mesh, Scene
from gibleed.report.renderers.figures.style import (
    FIGURE_WIDTH,
    GRID_COLOR,
    GUIDE_COLOR,
    TICK_FONT_SIZE,
    WHITE,
    MarkerShape,
    Stroke,
    compute_diverging_colors,
    get_line_style,
)
from gibleed.report.renderers.figures.text import CHARACTER_WIDTH, measure_text, truncate_text, wrap_text
from gibleed.utils.typing import FloatArray

_X_LABEL_OFFSET = 0.2
_Y_LABEL_OFFSET = 0.4
_FOREST_ROW_HEIGHT = 0.175
_COLOR_BAR_STEP_COUNT = 128
_FLOW_LINE_HEIGHT = 0.15
_FLOW_STAGE_GAP = 0.28
_FLOW_BOX_COLOR = "#f2f6f9"


def lay_out_figure(plot_spec: PlotSpec) -> Scene:
    """Position every element of `plot_spec`, in the report's style."""
    if isinstance(plot_spec, PanelGrid):
        return _lay_out_panel_grid(plot_spec)
    if isinstance(plot_spec, ForestPlot):
        return _lay_out_forest_plot(plot_spec)
    if isinstance(plot_spec, HeatMap):
        return _lay_out_heat_map(plot_spec)
    return _lay_out_flow_diagram(plot_spec)


def _join_segments(starts: ArrayLike, ends: ArrayLike) -> FloatArray:
    """Return one coordinate of a line that consists of separate segments."""
    return np.column_stack(np.broadcast_arrays(starts, ends, np.nan)).astype(float).ravel()


def _lay_out_panel_grid(grid: PanelGrid) -> Scene:
    is_compact = grid.column_count > 3
    left_margin, column_gap, top_margin, bottom_margin = (
        (0.55, 0.2, 0.08, 0.5) if is_compact else (0.6, 0.7, 0.28, 0.48)
    )
    max_interval_count = 4 if is_compact else 6
    y_axes = [_build_y_axis(panel, max_interval_count) for panel in grid.panels]
    # Long tick labels move every y label outwards, so that the labels stay aligned.
    y_tick_labels = [label for axis in y_axes for label in axis.tick_labels]
    y_label_offset = max(_Y_LABEL_OFFSET, _measure_tick_labels(y_tick_labels) + 0.1)
    left_margin += y_label_offset - _Y_LABEL_OFFSET
    if not is_compact:
        column_gap += y_label_offset - _Y_LABEL_OFFSET
    width = (FIGURE_WIDTH - left_margin - 0.2 - column_gap * (grid.column_count - 1)) / grid.column_count
    height = 0.95 if is_compact else min(0.8 * width, 2.3)
    row_height = top_margin + height + bottom_margin
    character_count = int(width / CHARACTER_WIDTH)
    all_axes = []
    labels = []
    for index, (panel, y_axis) in enumerate(zip(grid.panels, y_axes, strict=True)):
        row, column = divmod(index, grid.column_count)
        box = Box(left_margin + column * (width + column_gap), top_margin + row * row_height, width, height)
        if panel.reason:
            axes = Axes(box, Axis((0, 1)), Axis((0, 1)))
            text = wrap_text(f"Not estimable: {panel.reason}", character_count - 4)
            labels.append(Label(box.left + width / 2, box.top + height / 2, text, color=GUIDE_COLOR))
        else:
            axes = _lay_out_panel(panel, box, y_axis._replace(label_offset=y_label_offset), max_interval_count)
        if is_compact and column > 0:
            axes = axes._replace(y=axes.y._replace(ticks=(), tick_labels=(), label=""))
        all_axes.append(axes._replace(title=truncate_text(panel.title, character_count)))
    keys = {
        series.name: LegendKey(series.style, "open_marker" if series.form == "points" else "line")
        for panel in grid.panels
        for series in panel.series
        if series.name and len(series.x)
    }
    row_count = max(ceil(len(grid.panels) / grid.column_count), 1)
    return add_legend(Scene(row_count * row_height, all_axes, labels=labels), keys)


def _build_y_axis(panel: PanelSpec, max_interval_count: int) -> Axis:
    y_values = (values for series in panel.series for values in (series.y, series.low, series.high))
    return build_axis(panel.y, max_interval_count, y_values)


def _fit_x_axis(axis: Axis, label: str, box: Box) -> Axis:
    wrapped_label = wrap_text(label, int(box.width / CHARACTER_WIDTH) + 2, 2)
    return remove_overlapping_ticks(axis, box.width)._replace(label=wrapped_label, label_offset=_X_LABEL_OFFSET)


def _fit_y_label(label: str, height: float) -> str:
    """Shorten `label` to an axis of `height` inches and the margins at its ends."""
    return truncate_text(label, int((height + 0.4) / CHARACTER_WIDTH))


def _lay_out_panel(panel: PanelSpec, box: Box, y_axis: Axis, max_interval_count: int) -> Axes:
    x_axis = build_axis(panel.x, max_interval_count, (series.x for series in panel.series))
    # Bands are at the back, then reference lines, and the first series is in front.
    back_to_front = sorted(panel.series, key=lambda series: isinstance(series.style, str))[::-1]
    marks = [mark for series in back_to_front for mark in _build_series_marks(series, y_axis)]
    return Axes(
        box,
        _fit_x_axis(x_axis, panel.x.label, box),
        y_axis._replace(label=_fit_y_label(panel.y.label, box.height)),
        sorted(marks, key=lambda mark: not isinstance(mark, Band)),
    )


def _build_series_marks(series: SeriesSpec, y_axis: Axis) -> list[Mark]:
    stroke, marker = get_line_style(series.style)
    x, y, low, high = (np.asarray(values, dtype=float) for values in (series.x, series.y, series.low, series.high))
    # An unbounded interval reaches the edge of the axes.
    low = np.where(low == -np.inf, min(y_axis.limits), low)
    high = np.where(high == np.inf, max(y_axis.limits), high)
    # A line through one point would be invisible.
    if series.form == "points" or len(x) == 1:
        markers = Markers(x, y, marker, 3.2, stroke.color, WHITE)
        if not len(low):
            return [markers]
        return [Line(_join_segments(x, x), _join_segments(low, high), Stroke(stroke.color, 0.6)), markers]
    # Each step's value holds from the previous x up to its own.
    line = Line(x.repeat(2)[:-1], y.repeat(2)[1:], stroke) if series.form == "steps" else Line(x, y, stroke)
    return [Band(x, low, high, stroke.color), line] if len(low) else [line]


def _lay_out_forest_plot(forest: ForestPlot) -> Scene:
    row_count = max(len(forest.labels), 1)
    max_series_count = max(len(panel.marks) for panel in forest.panels)
    row_height = _FOREST_ROW_HEIGHT * (1.35 if max_series_count > 2 else 1)
    labels = [
        Label(0.08, 0.1 + (row + 0.5) * row_height, truncate_text(text, 44), "left", is_bold=row in forest.bold_indices)
        for row, text in enumerate(forest.labels)
    ]
    left_margin = 0.35 + max([0.85, *(measure_text(label.text, is_bold=label.is_bold) for label in labels)])
    column_gap = 0.25
    width = (FIGURE_WIDTH - left_margin - 0.2 - column_gap * (len(forest.panels) - 1)) / len(forest.panels)
    height = row_count * row_height
    axes = [
        _lay_out_forest_panel(panel, Box(left_margin + index * (width + column_gap), 0.1, width, height), row_count)
        for index, panel in enumerate(forest.panels)
    ]
    keys = {
        marks.name: LegendKey(marks.style, "filled_marker")
        for panel in forest.panels
        for marks in panel.marks
        if marks.name
    }
    return add_legend(Scene(0.1 + height + 0.55, axes, labels=labels), keys)


def _lay_out_forest_panel(panel: ForestPanel, box: Box, row_count: int) -> Axes:
    x_axis = build_axis(replace(panel.axis, limits=panel.axis.limits or _compute_forest_limits(panel)), 4)
    y_axis = Axis((row_count - 0.5, -0.5), has_line=False)
    rows = np.arange(row_count, dtype=float)
    marks: list[Mark] = [
        Line(np.tile([*x_axis.limits, np.nan], row_count), _join_segments(rows, rows), Stroke(GRID_COLOR, 0.3))
    ]
    if panel.reference is not None:
        marks.append(Line([panel.reference] * 2, y_axis.limits, Stroke(GUIDE_COLOR, 0.7)))
    series_gap = 0.24 if len(panel.marks) > 2 else 0.0
    for index, series in enumerate(panel.marks):
        offset = series_gap * (index - (len(panel.marks) - 1) / 2)
        marks += _build_forest_marks(series, rows[: len(series.x)] + offset, x_axis)
    return Axes(box, _fit_x_axis(x_axis, panel.axis.label, box), y_axis, marks)


def _build_forest_marks(series: ForestMarks, y: FloatArray, axis: Axis) -> list[Mark]:
    stroke, marker = get_line_style(series.style)
    color = stroke.color
    x = np.asarray(series.x, dtype=float)
    low, high = np.array([series.low, series.high], dtype=float) if len(series.low) else (x, x)
    marks: list[Mark] = []
    if series.form == "bars":
        bar_x = _join_segments(0, np.where(x == 0, np.nan, x)).clip(min(axis.limits), max(axis.limits))
        marks.append(Line(bar_x, _join_segments(y, y), Stroke(color, 7)))
    else:
        if len(series.low):
            interval_x = _join_segments(low, high).clip(min(axis.limits), max(axis.limits))
            marks.append(Line(interval_x, _join_segments(y, y), Stroke(color, 1)))
        marks.append(Markers(x, y, marker, 3.6, color, color))
    # An arrowhead shows that a value or its interval extends beyond the axis.
    fractions = compute_fractions(axis, [low, x, high])
    overflows: list[tuple[FloatArray, float, MarkerShape]] = [
        (y[(fractions < 0).any(axis=0)], axis.limits[0], "<"),
        (y[(fractions > 1).any(axis=0)], axis.limits[1], ">"),
    ]
    for arrow_y, limit, arrowhead in overflows:
        if len(arrow_y):
            marks.append(Markers(np.full_like(arrow_y, limit), arrow_y, arrowhead, 3, color, color))
    return marks


def _compute_forest_limits(panel: ForestPanel) -> tuple[float, float]:
    mark_values = [value for marks in panel.marks for value in (*marks.x, *marks.low, *marks.high)]
    values = np.array([*mark_values, panel.reference], dtype=float)
    values = values[np.isfinite(values)]
    if panel.axis.scale == "ratio":
        values = values[values > 0]
    low, high = (values.min(), values.max()) if len(values) else (1.0, 1.0)
    if panel.axis.scale == "ratio":
        return low / 1.15, high * 1.15
    margin = 0.06 * (high - low) or 0.1
    if any(marks.form == "bars" for marks in panel.marks):
        return (0 if low >= 0 else low - margin), max(high, 0) + margin
    return low - margin, high + margin


def _lay_out_heat_map(heat_map: HeatMap) -> Scene:
    row_labels = [truncate_text(label, 30) for label in heat_map.rows]
    column_labels = [truncate_text(label, 30) for label in heat_map.columns]
    column_count = max(len(column_labels), 1)
    row_label_offset = _measure_tick_labels(row_labels) + 0.1
    left = row_label_offset + (0.4 if heat_map.row_title else 0.1)
    width = min(FIGURE_WIDTH - left - 1.0, 0.9 * column_count, 4.2 if heat_map.row_title else FIGURE_WIDTH)
    column_width = width / column_count
    height = max(1.2, min(column_width, 0.22 if heat_map.row_title else 0.45) * len(row_labels))
    left += (FIGURE_WIDTH - left - width - 1.0) / 2
    column_label_width = _measure_tick_labels(column_labels)
    is_rotated = column_label_width > column_width - 0.05
    column_label_offset = column_label_width + 0.1 if is_rotated else _X_LABEL_OFFSET
    x_axis = _build_category_axis(column_labels, truncate_text(heat_map.column_title, 60), column_label_offset)
    row_title = wrap_text(heat_map.row_title, min(int((height + 0.3) / CHARACTER_WIDTH), 30), 2)
    y_axis = _build_category_axis(row_labels, row_title, row_label_offset)

    scale = build_axis(replace(heat_map.scale, limits=heat_map.scale.limits or (-1, 1)), 4)
    colors = compute_diverging_colors(compute_fractions(scale, heat_map.values))
    cells = Axes(
        Box(left, 0.15, width, height),
        x_axis._replace(has_rotated_tick_labels=is_rotated),
        y_axis._replace(limits=y_axis.limits[::-1]),
        [Mesh(np.arange(len(column_labels) + 1), np.arange(len(row_labels) + 1), colors)],
    )
    color_bar_box = Box(left + width + 0.15, 0.15, 0.12, min(height, 2.2))
    color_bar = _lay_out_color_bar(scale._replace(label=heat_map.scale.label), color_bar_box)
    bottom_margin = column_label_offset + (0.25 if heat_map.column_title else 0.05)
    return Scene(0.15 + height + bottom_margin, [cells, color_bar])


def _measure_tick_labels(labels: Sequence[str]) -> float:
    return max((measure_text(label, TICK_FONT_SIZE) for label in labels), default=0)


def _build_category_axis(categories: Sequence[str], label: str, label_offset: float) -> Axis:
    ticks = [index + 0.5 for index in range(len(categories))]
    return Axis((0, max(len(categories), 1)), False, ticks, categories, label, label_offset, has_line=False)


def _lay_out_color_bar(scale: Axis, box: Box) -> Axes:
    edges = (np.geomspace if scale.is_logarithmic else np.linspace)(*scale.limits, _COLOR_BAR_STEP_COUNT + 1)
    mesh = Mesh([0, 1], edges, compute_diverging_colors(np.linspace(0, 1, _COLOR_BAR_STEP_COUNT)[:, None]))
    label = wrap_text(scale.label, int((box.height + 0.3) / CHARACTER_WIDTH), 2)
    y_axis = scale._replace(label=label, label_offset=_measure_tick_labels(scale.tick_labels) + 0.13, is_on_right=True)
    return Axes(box, Axis((0, 1), has_line=False), y_axis, [mesh])


def _lay_out_flow_diagram(diagram: FlowDiagram) -> Scene:
    marks: list[Line | Markers | Mesh] = []
    labels: list[Label] = []
    main_x = 2.0 if any(stage.exclusions for stage in diagram.stages) else FIGURE_WIDTH / 2

    def add_box(center_x: float, top: float, width: float, text: str) -> float:
        """Add a box, and return the y coordinate of its bottom edge."""
        text = wrap_text(text, int(width / CHARACTER_WIDTH) - 2)
        bottom = top + _FLOW_LINE_HEIGHT * (text.count("\n") + 1) + 0.16
        left = center_x - width / 2
        right = center_x + width / 2
        marks.append(Mesh([left, right], [top, bottom], [[_FLOW_BOX_COLOR]]))
        outline_x = [center_x, right, right, left, left, center_x]
        marks.append(Line(outline_x, [top, top, bottom, bottom, top, top], Stroke(GUIDE_COLOR, 0.6)))
        labels.append(Label(center_x, (top + bottom) / 2, text))
        return bottom

    def add_arrow(x: list[float], y: list[float]) -> None:
        """Add an arrow through the vertices, whose last segment points down or to the right."""
        marks.append(Line(x, y, Stroke(GUIDE_COLOR, 0.7)))
        if y[-1] > y[-2]:
            marks.append(Markers([x[-1]], [y[-1] - 0.03], "v", 3.5, GUIDE_COLOR, GUIDE_COLOR))
        else:
            marks.append(Markers([x[-1] - 0.03], [y[-1]], ">", 3.5, GUIDE_COLOR, GUIDE_COLOR))

    y = 0.05
    for index, stage in enumerate(diagram.stages):
        if index > 0:
            top = y + _FLOW_STAGE_GAP
            if stage.exclusions:
                top = add_box(5.2, y + 0.1, 3.4, "\n".join(stage.exclusions)) + 0.15
                add_arrow([main_x, 3.5], [(y + top - 0.05) / 2] * 2)
            add_arrow([main_x, main_x], [y, top])
            y = top
        y = add_box(main_x, y, 2.8, stage.text)
    bottom = y
    branch_width = FIGURE_WIDTH / max(len(diagram.branches), 1)
    for index, text in enumerate(diagram.branches):
        center_x = branch_width * (index + 0.5) if len(diagram.branches) > 1 else main_x
        bottom = max(bottom, add_box(center_x, y + 0.4, min(branch_width - 0.15, 2.8), text))
        add_arrow([main_x, main_x, center_x, center_x], [y, y + 0.16, y + 0.16, y + 0.4])
    return Scene(bottom + 0.05, marks=marks, labels=labels)

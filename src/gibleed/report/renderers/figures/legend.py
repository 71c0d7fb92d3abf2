"""The layout of a legend, which is centred below a figure's panels."""

from collections.abc import Mapping
from math import ceil
from typing import Literal, NamedTuple

import numpy as np

from gibleed.report.plot_specs import SeriesStyle
from gibleed.report.renderers.figures.scene import Label, Line, Markers, Scene
from gibleed.report.renderers.figures.style import FIGURE_WIDTH, WHITE, get_line_style
from gibleed.report.renderers.figures.text import measure_text, truncate_text

_MAX_COLUMN_COUNT = 3
_ROW_HEIGHT = 0.17
_KEY_WIDTH = 0.27
_KEY_GAP = 0.08
_COLUMN_GAP = 0.15


class LegendKey(NamedTuple):
    """The symbol beside a series' name."""

    style: SeriesStyle
    form: Literal["line", "open_marker", "filled_marker"]


def add_legend(scene: Scene, keys: Mapping[str, LegendKey]) -> Scene:
    """Extend `scene` downwards with a legend of `keys`, by series name. The entries run down each column in turn."""
    if not keys:
        return scene
    names = [truncate_text(name, 36) for name in keys]
    entry_widths = np.array([_KEY_WIDTH + _KEY_GAP + measure_text(name) + _COLUMN_GAP for name in names])
    for column_count in range(min(_MAX_COLUMN_COUNT, len(names)), 0, -1):
        columns = np.array_split(np.arange(len(names)), column_count)
        column_widths = [float(entry_widths[indices].max()) for indices in columns]
        if sum(column_widths) <= FIGURE_WIDTH:
            break
    marks = list(scene.marks)
    labels = list(scene.labels)
    ordered_keys = list(keys.values())
    left = (FIGURE_WIDTH - sum(column_widths) + _COLUMN_GAP) / 2
    for indices, column_width in zip(columns, column_widths, strict=True):
        for row, index in enumerate(indices):
            y = scene.height + 0.04 + (row + 0.5) * _ROW_HEIGHT
            marks.append(_build_key(ordered_keys[index], left, y))
            labels.append(Label(left + _KEY_WIDTH + _KEY_GAP, y, names[index], "left"))
        left += column_width
    return Scene(scene.height + ceil(len(names) / column_count) * _ROW_HEIGHT + 0.1, scene.axes, marks, labels)


def _build_key(key: LegendKey, left: float, y: float) -> Line | Markers:
    stroke, marker = get_line_style(key.style)
    if key.form == "line":
        return Line([left, left + _KEY_WIDTH], [y, y], stroke)
    fill_color = WHITE if key.form == "open_marker" else stroke.color
    return Markers([left + _KEY_WIDTH / 2], [y], marker, 3.6, stroke.color, fill_color)

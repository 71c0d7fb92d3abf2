"""A scene as a matplotlib figure, with an `Axes` in data coordinates for each panel, for users to modify."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import matplotlib.axes
import matplotlib.style
import numpy as np
from matplotlib.collections import QuadMesh
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from matplotlib.transforms import Affine2D

from gibleed.report.renderers.figures import style
from gibleed.report.renderers.figures.scene import Axes, Band, Line, Markers, Mesh, Scene
from gibleed.report.renderers.figures.text import FONT_FAMILY, find_chinese_font_family

_NOTEBOOK_DPI = 130


class ReportFigure(Figure):
    """A matplotlib figure that a notebook can display although pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        with _use_report_style():
            self.savefig(buffer, format="png", dpi=_NOTEBOOK_DPI)
        return buffer.getvalue()


def build_matplotlib_figure(scene: Scene) -> ReportFigure:
    """Convert `scene` to a new figure that is not registered with pyplot."""
    with _use_report_style():
        figure = ReportFigure((style.FIGURE_WIDTH, scene.height))
        inches_to_fractions = Affine2D().scale(1 / style.FIGURE_WIDTH, -1 / scene.height).translate(0, 1)
        for axes in scene.axes:
            left, top, width, height = axes.box
            (x0, y0), (x1, y1) = inches_to_fractions.transform([(left, top + height), (left + width, top)])
            _fill_axes(figure.add_axes((x0, y0, x1 - x0, y1 - y0)), axes)
        transform = inches_to_fractions + figure.transFigure
        for mark in scene.marks:
            artist = _build_mesh(mark) if isinstance(mark, Mesh) else _build_line(mark)
            artist.set_transform(transform)
            figure.add_artist(artist)
        for label in scene.labels:
            figure.text(
                label.x,
                label.y,
                label.text,
                transform=transform,
                ha=label.horizontal,
                va=label.vertical,
                size=label.size,
                color=label.color,
                weight="bold" if label.is_bold else "normal",
                rotation=90 if label.is_rotated else 0,
                rotation_mode="anchor",
            )
    return figure


@contextmanager
def _use_report_style() -> Iterator[None]:
    """Replace the caller's matplotlib settings with the report's, and restore them on exit."""
    settings: dict[str, Any] = {
        "font.family": [FONT_FAMILY, *filter(None, [find_chinese_font_family()])],
        "font.size": style.FONT_SIZE,
        # In user-supplied labels, dollar signs do not start a formula.
        "text.parse_math": False,
        "text.color": style.TEXT_COLOR,
        "axes.labelcolor": style.TEXT_COLOR,
        "axes.edgecolor": style.GUIDE_COLOR,
        "axes.linewidth": style.AXIS_LINE_WIDTH,
    }
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def _fill_axes(target: matplotlib.axes.Axes, axes: Axes) -> None:
    x = axes.x
    y = axes.y
    target.set(xscale="log" if x.is_logarithmic else "linear", yscale="log" if y.is_logarithmic else "linear")
    for mark in axes.marks:
        if isinstance(mark, Band):
            target.fill_between(mark.x, mark.low, mark.high, color=mark.color, alpha=style.BAND_OPACITY, lw=0)
        elif isinstance(mark, Mesh):
            target.add_collection(_build_mesh(mark))
        else:
            target.add_line(_build_line(mark))
    target.set_title(axes.title, loc="left", pad=style.TITLE_PADDING, size=style.TITLE_FONT_SIZE, weight="bold")
    target.spines[:].set_visible(False)
    target.spines["bottom"].set_visible(x.has_line)
    target.spines["right" if y.is_on_right else "left"].set_visible(y.has_line)
    if y.is_on_right:
        target.yaxis.tick_right()
        target.yaxis.set_label_position("right")
    for target_axis, axis in ((target.xaxis, x), (target.yaxis, y)):
        target_axis.set_tick_params(
            length=style.TICK_LENGTH if axis.has_line else 0,
            width=style.AXIS_LINE_WIDTH,
            pad=style.TICK_PADDING,
            color=style.GUIDE_COLOR,
            labelcolor=style.TEXT_COLOR,
            labelsize=style.TICK_FONT_SIZE,
            labelrotation=90 if axis.has_rotated_tick_labels else 0,
        )
        target_axis.set_ticks(axis.ticks, axis.tick_labels)
        target_axis.set_minor_locator(NullLocator())
        target_axis.set_label_text(axis.label)
    target.set(xlim=x.limits, ylim=y.limits)
    target.xaxis.set_label_coords(0.5, -x.label_offset / axes.box.height)
    y_label_offset = y.label_offset / axes.box.width
    target.yaxis.set_label_coords(1 + y_label_offset if y.is_on_right else -y_label_offset, 0.5)


def _build_line(mark: Line | Markers) -> Line2D:
    x = np.asarray(mark.x, dtype=float)
    y = np.asarray(mark.y, dtype=float)
    if isinstance(mark, Line):
        color, width, dashes = mark.stroke
        return Line2D(x, y, color=color, lw=width, ls=(0, dashes) if dashes else "-", solid_capstyle="butt", zorder=3)
    return Line2D(
        x,
        y,
        ls="",
        marker=mark.shape,
        ms=mark.size,
        color=mark.color,
        mfc=mark.fill_color,
        mew=style.MARKER_EDGE_WIDTH,
        zorder=4,
        # An arrowhead is centred on the edge of the axes.
        clip_on=mark.shape not in "<>",
    )


def _build_mesh(mesh: Mesh) -> QuadMesh:
    corners = np.dstack(np.meshgrid(np.asarray(mesh.x_edges, dtype=float), np.asarray(mesh.y_edges, dtype=float)))
    colors = to_rgba_array([color for row in mesh.colors for color in row])
    return QuadMesh(corners, antialiased=False, facecolors=colors, edgecolors="none")

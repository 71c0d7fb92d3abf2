"""The values that a reader recovers from an SVG, using only its tick marks and their labels, are the plotted values."""

import re
from math import inf, nan
from xml.etree import ElementTree

import numpy as np
import pytest

from gibleed.report.plot_specs import AxisSpec, ForestMarks, ForestPanel, ForestPlot, PanelGrid, PanelSpec, SeriesSpec
from gibleed.report.renderers.figures.layout import lay_out_figure
from gibleed.report.renderers.figures.matplotlib_figure import build_matplotlib_figure
from gibleed.report.renderers.images import render_svg

SERIES_COLOR = "#0072b2"
AXIS_COLOR = "#66707a"
AXIS_SPECS = [
    AxisSpec(),
    AxisSpec(limits=(1, 0)),
    AxisSpec(limits=(-0.01, 1.01), scale="percent"),
    AxisSpec(scale="ratio"),
    AxisSpec(limits=(3, 0.1), scale="ratio"),
]


def read_vertices(path):
    return np.array(re.findall(r"(-?[\d.]+) (-?[\d.]+)", path.get("d")), dtype=float)


def parse_tick_label(text):
    return float(text.replace("−", "-").removesuffix("%")) / (100 if text.endswith("%") else 1)


class SvgReader:
    """Reads values from a figure with one panel."""

    def __init__(self, plot_spec):
        self.root = ElementTree.fromstring(render_svg(plot_spec))
        self.centers = np.array([(node.get("cx"), node.get("cy")) for node in self.root.iterfind("{*}circle")], float)

    def find_vertices(self, attribute):
        """Return the vertices of each path whose `attribute` is the series' colour."""
        return [read_vertices(path) for path in self.root.iterfind(f".//{{*}}path[@{attribute}='{SERIES_COLOR}']")]

    def convert_to_values(self, vertices, dimension, scale="linear"):
        """Convert the x (`dimension` 0) or y (1) of `vertices` to values, by a line fitted to that axis's ticks."""
        axis_path = self.root.findall(f"{{*}}path[@stroke='{AXIS_COLOR}']")[dimension]
        tick_positions = read_vertices(axis_path)[2::2, dimension]
        labels = self.root.findall(f"{{*}}text[@font-size='7'][@text-anchor='{('middle', 'end')[dimension]}']")
        assert [float(label.get("xy"[dimension])) for label in labels] == pytest.approx(tick_positions, abs=2.5)
        tick_values = np.array([parse_tick_label(label.text) for label in labels])
        transform, invert = (np.log, np.exp) if scale == "ratio" else (np.asarray, np.asarray)
        line = np.polynomial.Polynomial.fit(tick_positions, transform(tick_values), 1)
        assert invert(line(tick_positions)) == pytest.approx(tick_values, abs=1e-3)
        return invert(line(vertices[:, dimension]))


def build_panel(series, x_axis=AXIS_SPECS[0], y_axis=AXIS_SPECS[0]):
    return PanelGrid([PanelSpec("", x_axis, y_axis, [series])])


@pytest.mark.parametrize("x_axis", AXIS_SPECS)
@pytest.mark.parametrize("y_axis", AXIS_SPECS)
def test_line_and_band_are_at_their_values(x_axis, y_axis):
    x, y = np.random.default_rng(0).uniform(0.3, 0.8, (2, 8))
    plot = build_panel(SeriesSpec("", x, y, y - 0.1, y + 0.15), x_axis, y_axis)

    reader = SvgReader(plot)
    (line,) = reader.find_vertices("stroke")
    (band,) = reader.find_vertices("fill")
    (axes,) = build_matplotlib_figure(lay_out_figure(plot)).axes

    for vertices, expected in ((line, (x, y)), (band, (np.r_[x, x[::-1]], np.r_[y - 0.1, y[::-1] + 0.15]))):
        assert reader.convert_to_values(vertices, 0, x_axis.scale) == pytest.approx(expected[0], abs=1e-3)
        assert reader.convert_to_values(vertices, 1, y_axis.scale) == pytest.approx(expected[1], abs=1e-3)
    # matplotlib's own transform, in inches from the bottom left, gives the same positions.
    inches = axes.transData.transform(axes.lines[0].get_xydata()) / axes.figure.dpi
    assert 72 * (inches * (1, -1) + (0, axes.figure.get_figheight())) == pytest.approx(line, abs=0.01)


def test_axes_increase_rightwards_and_upwards():
    ((start, end),) = SvgReader(build_panel(SeriesSpec("", [0, 1], [0, 1]))).find_vertices("stroke")
    assert end[0] > start[0] and end[1] < start[1]


def test_step_holds_each_value_up_to_its_x():
    reader = SvgReader(build_panel(SeriesSpec("", [0, 1, 3], [5, 4, 2], form="steps")))
    (line,) = reader.find_vertices("stroke")

    assert reader.convert_to_values(line, 0) == pytest.approx([0, 0, 1, 1, 3], abs=1e-3)
    assert reader.convert_to_values(line, 1) == pytest.approx([5, 4, 4, 2, 2], abs=1e-3)


def test_unbounded_error_bar_reaches_the_edge():
    series = SeriesSpec("", [1, 2, 3], [2, 3, nan], [-inf, 1, nan], [4, inf, nan], form="points")
    reader = SvgReader(build_panel(series, y_axis=AxisSpec(limits=(0, 5))))
    (error_bars,) = reader.find_vertices("stroke")

    assert reader.convert_to_values(reader.centers, 0) == pytest.approx([1, 2], abs=1e-3)
    assert reader.convert_to_values(reader.centers, 1) == pytest.approx([2, 3], abs=1e-3)
    assert reader.convert_to_values(error_bars, 1) == pytest.approx([0, 4, 1, 5], abs=1e-3)


def test_line_of_one_point_is_a_marker():
    reader = SvgReader(build_panel(SeriesSpec("", [4], [7])))
    values = [reader.convert_to_values(reader.centers, dimension).item() for dimension in (0, 1)]
    assert values == pytest.approx([4, 7], abs=1e-3)


@pytest.mark.parametrize("axis", AXIS_SPECS)
def test_forest_marks_are_at_their_values_beside_their_labels(axis):
    marks = ForestMarks("", [0.5, nan, 0.3], [0.4, nan, 0.2], [0.9, nan, 0.6])
    reader = SvgReader(ForestPlot(["A", "B", "C"], [ForestPanel(axis, [marks])]))
    # An arrowhead would be a second path.
    (intervals,) = reader.find_vertices("stroke")
    label_y = {node.text: float(node.get("y")) for node in reader.root.iterfind("{*}text")}

    assert reader.convert_to_values(reader.centers, 0, axis.scale) == pytest.approx([0.5, 0.3], abs=1e-3)
    assert reader.convert_to_values(intervals, 0, axis.scale) == pytest.approx([0.4, 0.9, 0.2, 0.6], abs=1e-3)
    assert reader.centers[:, 1] == pytest.approx([label_y["A"], label_y["C"]], abs=2.5)
    assert intervals[:, 1] == pytest.approx(reader.centers[:, 1].repeat(2))


@pytest.mark.parametrize("values", [[3, 5], [-2, 5], [-2, -5]])
def test_forest_bars_run_from_zero_to_their_values(values):
    reader = SvgReader(ForestPlot(["A", "B"], [ForestPanel(AxisSpec(), [ForestMarks("", values, form="bars")])]))
    (bars,) = reader.find_vertices("stroke")
    assert reader.convert_to_values(bars, 0) == pytest.approx([0, values[0], 0, values[1]], abs=1e-3)

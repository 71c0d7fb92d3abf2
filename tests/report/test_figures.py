"""The layout of figures, and its agreement across SVG, PNG and matplotlib."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import combinations
from math import inf, nan
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageFilter

from gibleed.report.plot_specs import (
    AxisSpec,
    FlowDiagram,
    FlowStage,
    ForestMarks,
    ForestPanel,
    ForestPlot,
    HeatMap,
    PanelGrid,
    PanelSpec,
    SeriesSpec,
)
from gibleed.report.renderers.figures.layout import lay_out_figure
from gibleed.report.renderers.figures.matplotlib_figure import build_matplotlib_figure
from gibleed.report.renderers.figures.png import encode_png
from gibleed.report.renderers.figures.scales import build_axis
from gibleed.report.renderers.figures.style import GRID_COLOR, compute_diverging_colors
from gibleed.report.renderers.figures.text import find_chinese_font_family
from gibleed.report.renderers.images import render_png, render_svg
from support.browser import browser  # noqa: F401

X = [0.0, 0.2, 0.4, 0.6, 0.8, 1.0]
SERIES = [
    SeriesSpec("Model", X, [1, 2, nan, 3, 2, 9], [0.5, 1, nan, 2, 1, 4], [2, 3, nan, 4, 3, 12]),
    SeriesSpec("Steps", X, [3, 2.5, 2, 1, 0.7, 0.6], style=1, form="steps"),
    SeriesSpec("Groups", [0.3, 0.5, 0.7], [1, 0.8, 50], [0.6, 0.7, 40], [2, 1, 60], style=2, form="points"),
]
PLOT_SPECS = {
    "panels": PanelGrid(
        [
            PanelSpec("Ratio", AxisSpec("Risk", scale="percent"), AxisSpec("Odds", (0.4, 5), "ratio"), SERIES),
            PanelSpec("Empty", AxisSpec(), AxisSpec(), reason="there are no events"),
        ]
    ),
    "forest": ForestPlot(
        ["Site", "North", "South"],
        [
            ForestPanel(AxisSpec("Slope", (0, 2)), [ForestMarks("A", [nan, 1, 1.8], [nan, -1, 1], [nan, 1.2, 3])], 1),
            ForestPanel(AxisSpec("Size"), [ForestMarks("", [nan, 2, 5], form="bars")]),
        ],
        frozenset({0}),
    ),
    "heat_map": HeatMap(
        ["High", "Low"], ["No", "Yes"], [[0.5, 1], [nan, 2]], AxisSpec("Odds", (0.5, 2), "ratio"), "Urea", "Melaena"
    ),
    "flow": FlowDiagram([FlowStage("Read\n90"), FlowStage("Eligible\n80", ["Under 18: 10"])], ["Fitted", "Held out"]),
}
LONG_LABEL = "Queen Elizabeth University Hospital, Glasgow, ward 4 (123/4,567)"
AWKWARD_PLOT_SPECS = {
    "long_ticks": PanelGrid(
        [
            PanelSpec("", AxisSpec(LONG_LABEL), AxisSpec(LONG_LABEL), [SeriesSpec("", x, [-0.00025, 0.001])])
            for x in ([20240101, 20240104], [0, 450_000])
        ]
    ),
    "compact": PanelGrid(
        [
            PanelSpec(
                "", AxisSpec(LONG_LABEL), AxisSpec("Odds ratio", (0.001, 3000), "ratio"), [SeriesSpec("", x, [1, 2])]
            )
            for x in ([0, 450_000], [1e-5, 9e-5], [7.2505, 7.2595], [1e9, 9e9])
        ],
        4,
    ),
    "hundred_rows": ForestPlot(
        [f"{LONG_LABEL} {index}" for index in range(100)],
        [ForestPanel(AxisSpec(LONG_LABEL, scale="ratio"), [ForestMarks("", np.geomspace(0.02, 80, 100))], 1)] * 3,
    ),
    "heat_map": HeatMap([LONG_LABEL] * 2, [LONG_LABEL] * 2, np.eye(2), AxisSpec(LONG_LABEL), LONG_LABEL, LONG_LABEL),
    "empty_heat_map": HeatMap([], [], [], AxisSpec()),
    "empty_forest": ForestPlot([], [ForestPanel(AxisSpec(), [])]),
}


def read_png(png):
    return Image.open(BytesIO(png)).convert("RGB")


def compute_max_difference(first, second):
    """Return the largest difference in a channel, after a blur that forgives shifts of one or two pixels."""
    size = (first.width, min(first.height, second.height))
    blurred = [image.crop((0, 0, *size)).filter(ImageFilter.BoxBlur(12)) for image in (first, second)]
    return np.abs(np.subtract(*blurred, dtype=int)).max()


def encode_shapes(scene):
    """Return the PNG of `scene` without its text."""

    def remove_text(axis):
        return axis._replace(label="", tick_labels=[""] * len(axis.ticks))

    all_axes = [axes._replace(title="", x=remove_text(axes.x), y=remove_text(axes.y)) for axes in scene.axes]
    return encode_png(scene._replace(axes=all_axes, labels=()))


def build_line_plot(x, y, scale="linear", limits=None, title=""):
    series = [SeriesSpec("", x, y, y, y), SeriesSpec("", x, y, y, y, form="points")]
    return PanelGrid([PanelSpec(title, AxisSpec(), AxisSpec("", limits, scale), series)])


@pytest.mark.parametrize("name", PLOT_SPECS)
def test_png_matches_matplotlib_figure(name):
    buffer = BytesIO()
    build_matplotlib_figure(lay_out_figure(PLOT_SPECS[name])).savefig(buffer, format="png", dpi=300)

    png = render_png(PLOT_SPECS[name])

    assert compute_max_difference(read_png(png), read_png(buffer.getvalue())) < 50


@pytest.mark.parametrize("name", PLOT_SPECS)
def test_png_matches_svg_in_browser(browser, name):  # noqa: F811
    svg = render_svg(PLOT_SPECS[name])
    page = browser.new_page(viewport={"width": 672, "height": 400}, device_scale_factor=300 / 96)
    # The browser may lack the font.
    page.set_content(f"<style>body {{margin: 0}} text {{display: none}}</style>{svg.decode()}")
    scene = lay_out_figure(PLOT_SPECS[name])

    assert compute_max_difference(read_png(encode_shapes(scene)), read_png(page.screenshot())) < 35


def test_png_is_valid_rgb_with_cells_in_reading_order():
    png = render_png(PLOT_SPECS["heat_map"])
    Image.open(BytesIO(png)).verify()
    image = Image.open(BytesIO(png))
    left, top, width, height = 300 * np.array(lay_out_figure(PLOT_SPECS["heat_map"]).axes[0].box)

    pixels = [image.getpixel((left + x * width, top + y * height)) for y in (0.25, 0.75) for x in (0.25, 0.75)]

    assert image.mode == "RGB"
    assert [f"#{bytes(pixel).hex()}" for pixel in pixels] == ["#053061", "#f7f7f7", GRID_COLOR, "#67001f"]


def test_png_draws_chinese_characters_distinctly():
    if find_chinese_font_family() is None:
        pytest.skip("No Chinese font is installed.")
    pngs = {render_png(build_line_plot(X, X, title=f"Hb {character}")) for character in "血尿\uffff"}
    assert len(pngs) == 3


def test_images_are_reproducible_across_processes_without_matplotlib():
    code = """
import pickle, sys
from gibleed.report.renderers.images import render_png, render_svg
specs = pickle.load(sys.stdin.buffer)
pickle.dump([*map(render_png, specs), *map(render_svg, specs)], sys.stdout.buffer)
assert "matplotlib" not in sys.modules
"""
    specs = list(PLOT_SPECS.values())
    result = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(specs), stdout=subprocess.PIPE, check=True)

    with ThreadPoolExecutor(4) as executor:
        assert [*executor.map(render_png, specs), *map(render_svg, specs)] == pickle.loads(result.stdout)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", ["linear", "ratio"])
@pytest.mark.parametrize("limits", [None, (0, 0), (0, nan), (0.5, 2)])
@pytest.mark.parametrize("y", [[], [0], [nan, nan], [3, 3 + 1e-15], [-inf, 1, 2, inf], [-1, 1e-200, 1e200]])
def test_images_draw_degenerate_series(y, limits, scale):
    plot = build_line_plot(X[: len(y)], y, scale, limits)

    svg = render_svg(plot)

    attributes = " ".join(value for node in ElementTree.fromstring(svg).iter() for value in node.attrib.values())
    assert "nan" not in attributes and "inf" not in attributes
    assert render_png(plot).startswith(b"\x89PNG")


@pytest.mark.parametrize("label", ["A long label " * 30, "Line\n" * 20, "\u200b"])
def test_png_crops_label_to_figure(label):
    panel = PanelSpec("", AxisSpec(label), AxisSpec(label), SERIES)
    assert read_png(render_png(PanelGrid([panel]))).width == 2100


def test_forest_plot_extends_unbounded_interval_to_arrowheads():
    marks = ForestMarks("", [1], [0], [inf])
    scene = lay_out_figure(ForestPlot(["A"], [ForestPanel(AxisSpec("", (0.5, 2), "ratio"), [marks])]))

    _, interval, _, *arrowheads = scene.axes[0].marks

    assert interval.x[:2].tolist() == [0.5, 2]
    assert [(mark.shape, *mark.x) for mark in arrowheads] == [("<", 0.5), (">", 2)]


def test_legend_with_long_names_fits_figure():
    series = [SeriesSpec(f"{index} {'W' * 30}", X, X, style=index) for index in range(3)]
    figure = build_matplotlib_figure(lay_out_figure(PanelGrid([PanelSpec("", AxisSpec(), AxisSpec(), series)])))

    extents = [text.get_window_extent() for text in figure.texts]

    assert len(extents) == 3
    assert all(figure.bbox.contains(*extent.p0) and figure.bbox.contains(*extent.p1) for extent in extents)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AWKWARD_PLOT_SPECS)
def test_text_fits_figure_without_overlap(name):
    figure = build_matplotlib_figure(lay_out_figure(AWKWARD_PLOT_SPECS[name]))
    figure.set_dpi(300)
    texts = list(figure.texts)
    for axes in figure.axes:
        texts += [axes.xaxis.label, axes.yaxis.label, *axes.get_xticklabels(), *axes.get_yticklabels()]

    extents = [(text.get_text(), text.get_window_extent()) for text in texts if text.get_text()]

    assert [text for text, extent in extents if figure.bbox.count_contains(extent.corners()) < 4] == []
    assert [(first[0], second[0]) for first, second in combinations(extents, 2) if first[1].overlaps(second[1])] == []
    assert render_png(AWKWARD_PLOT_SPECS[name]).startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["Queen Elizabeth University Hospital, Glasgow, " * 4, "北京协和医院消化内科" * 12])
def test_long_labels_keep_their_counts(name):
    forest = ForestPlot([f"{name} (1,234/56,789)"], [ForestPanel(AxisSpec(), [ForestMarks("", [1])])])
    flow = FlowDiagram([FlowStage("Read"), FlowStage("Eligible", [f"{name}: 1,234"])])

    (row_label,) = lay_out_figure(forest).labels
    exclusion_label = lay_out_figure(flow).labels[1]

    assert row_label.text.startswith(name[:10]) and row_label.text.endswith(" (1,234/56,789)")
    assert exclusion_label.text.startswith(name[:10]) and exclusion_label.text.endswith(" 1,234")
    assert "…" in row_label.text and "…" in exclusion_label.text


def test_png_draws_control_characters_as_spaces():
    def build_plot(label):
        return PanelGrid([PanelSpec(label, AxisSpec(label), AxisSpec(label), [SeriesSpec(label, X, X)])])

    assert render_png(build_plot("a\x07b\x00c")) == render_png(build_plot("a b c"))


def test_heat_map_gives_infinite_values_the_extreme_colors():
    scene = lay_out_figure(HeatMap(["A"], ["B", "C", "D"], [[-inf, nan, inf]], AxisSpec()))
    assert scene.axes[0].marks[0].colors == [["#053061", GRID_COLOR, "#67001f"]]


def test_build_axis_matches_matplotlib_ticks():
    generator = np.random.default_rng(0)
    for _ in range(300):
        low, high = np.sort(generator.normal(size=2)) * 10 ** generator.uniform(-4, 6)
        interval_count = generator.choice([4, 6])
        expected = MaxNLocator(interval_count, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)

        axis = build_axis(AxisSpec(limits=(low, high)), interval_count)

        assert axis.ticks == pytest.approx(expected[(low <= expected) & (expected <= high)])
        assert [float(label.replace("−", "-")) for label in axis.tick_labels] == pytest.approx(axis.ticks)


@pytest.mark.parametrize(
    "limits", [(20240101, 20240104), (1e6, 1e6 + 2), (1e-9, 9e-9), (-3e12, 5e12), (7.2505, 7.2506)]
)
def test_build_axis_labels_ticks_exactly(limits):
    axis = build_axis(AxisSpec(limits=limits), 6)
    assert [float(label.replace("−", "-")) for label in axis.tick_labels] == pytest.approx(axis.ticks, rel=1e-12, abs=0)


@pytest.mark.parametrize("limits", [(0.75, 1.9), (0.93, 1.08), (0.4, 2.5), (0.2, 400)])
def test_build_axis_marks_one_and_another_value_on_ratio_scale(limits):
    labels = build_axis(AxisSpec("Odds ratio", limits, "ratio"), 4).tick_labels
    assert len(labels) > 1
    assert "1" in labels


def test_compute_diverging_colors_matches_matplotlib_colormap():
    fractions = np.linspace(-0.2, 1.2, 57)
    colors = [to_rgb(color) for color in compute_diverging_colors(fractions[None])[0]]
    assert np.array(colors) == pytest.approx(colormaps["RdBu_r"](fractions)[:, :3], abs=0.015)

"""A scene as an SVG file. Its labels remain text, and equal scenes give equal bytes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gibleed.report.renderers.figures.painter import Vertices, paint_scene
from gibleed.report.renderers.figures.scene import Box, Label, Scene
from gibleed.report.renderers.figures.style import BAND_OPACITY, FIGURE_WIDTH, POINTS_PER_INCH, WHITE, Stroke
from gibleed.report.renderers.figures.text import FONT_FAMILY
from gibleed.report.renderers.markup import escape_xml

_TEXT_ANCHORS = {"left": "start", "center": "middle", "right": "end"}


def encode_svg(scene: Scene) -> bytes:
    """Return the contents of the SVG file of `scene`."""
    width = f"{FIGURE_WIDTH * POINTS_PER_INCH:.2f}"
    height = f"{scene.height * POINTS_PER_INCH:.2f}"
    canvas = _SvgCanvas()
    paint_scene(scene, canvas)
    lines = [
        '<?xml version="1.0" encoding="utf-8"?>',
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}pt" height="{height}pt" viewBox="0 0 {width} {height}" '
        f'font-family="\'{FONT_FAMILY}\', Arial, sans-serif" stroke-linejoin="round">',
        f'<rect width="{width}" height="{height}" fill="{WHITE}"/>',
        *canvas.elements,
        "</svg>\n",
    ]
    return "\n".join(lines).encode()


class _SvgCanvas:
    """A `Canvas` that collects SVG elements."""

    def __init__(self) -> None:
        self.elements: list[str] = []

    def draw_lines(self, lines: Sequence[Vertices], stroke: Stroke) -> None:
        path = "".join(map(_format_path, lines))
        self.elements.append(f'<path d="{path}" fill="none" {_format_stroke(stroke)}/>')

    def draw_polygon(self, vertices: Vertices, fill_color: str, stroke: Stroke) -> None:
        self.elements.append(f'<path d="{_format_path(vertices)}Z" fill="{fill_color}" {_format_stroke(stroke)}/>')

    def draw_circle(self, x: float, y: float, radius: float, fill_color: str, stroke: Stroke) -> None:
        geometry = f'cx="{x:.2f}" cy="{y:.2f}" r="{radius:g}"'
        self.elements.append(f'<circle {geometry} fill="{fill_color}" {_format_stroke(stroke)}/>')

    def fill_band(self, vertices: Vertices, color: str) -> None:
        self.elements.append(f'<path d="{_format_path(vertices)}Z" fill="{color}" fill-opacity="{BAND_OPACITY}"/>')

    def fill_cell(self, box: Box, color: str) -> None:
        self.elements.append(f'<rect {_format_box(box)} fill="{color}" shape-rendering="crispEdges"/>')

    def draw_text(self, label: Label) -> None:
        attributes = f'x="{label.x:.2f}" y="{label.y:.2f}" font-size="{label.size:g}" fill="{label.color}"'
        attributes += f' text-anchor="{_TEXT_ANCHORS[label.horizontal]}"'
        if label.is_bold:
            attributes += ' font-weight="bold"'
        if label.is_rotated:
            attributes += f' transform="rotate(-90 {label.x:.2f} {label.y:.2f})"'
        self.elements.append(f"<text {attributes}>{escape_xml(label.text)}</text>")

    @contextmanager
    def clip(self, box: Box) -> Iterator[None]:
        # Named after its geometry, so that the identifiers of figures pasted into one document do not conflict.
        identifier = "clip-" + "-".join(f"{length:.2f}" for length in box)
        self.elements.append(f'<clipPath id="{identifier}"><rect {_format_box(box)}/></clipPath>')
        self.elements.append(f'<g clip-path="url(#{identifier})">')
        yield
        self.elements.append("</g>")


def _format_path(vertices: Vertices) -> str:
    return "M" + "L".join([f"{x:.2f} {y:.2f}" for x, y in vertices])


def _format_box(box: Box) -> str:
    # The edges are rounded, and not the lengths, so that adjacent cells meet exactly.
    width = round(box.left + box.width, 2) - round(box.left, 2)
    height = round(box.top + box.height, 2) - round(box.top, 2)
    return f'x="{box.left:.2f}" y="{box.top:.2f}" width="{width:.2f}" height="{height:.2f}"'


def _format_stroke(stroke: Stroke) -> str:
    attributes = f'stroke="{stroke.color}" stroke-width="{stroke.width:g}"'
    if stroke.dashes:
        dashes = " ".join(f"{length * stroke.width:.2f}" for length in stroke.dashes)
        attributes += f' stroke-dasharray="{dashes}"'
    return attributes

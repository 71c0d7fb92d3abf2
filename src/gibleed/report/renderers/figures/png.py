"""A scene as a PNG file. PDFium rasterises its shapes, and Pillow its text."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, lru_cache
from io import BytesIO
from itertools import groupby

import numpy as np
import png
import pypdfium2
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from gibleed.report.renderers.figures.painter import Vertices, paint_scene
from gibleed.report.renderers.figures.scene import Box, Label, Scene
from gibleed.report.renderers.figures.style import BAND_OPACITY, FIGURE_WIDTH, POINTS_PER_INCH, Stroke
from gibleed.report.renderers.figures.text import has_glyph, load_fallback_font, load_font

DPI = 300
_PIXELS_PER_METRE = round(DPI / 0.0254)
_PIXELS_PER_POINT = DPI / POINTS_PER_INCH
_COMPRESSION_LEVEL = 2
# The distance of a Bézier curve's control points from its ends, for a quarter of a circle of radius 1.
_ARC_CONTROL_DISTANCE = 0.5523
_ALIGNMENT_FRACTIONS = {"left": 0.0, "center": 0.5, "right": 1.0}
# PDFium is not thread-safe, even for separate documents.
_PDFIUM_LOCK = threading.Lock()

_Pixels = NDArray[np.uint8]


def encode_png(scene: Scene) -> bytes:
    """Return the contents of the PNG file of `scene`, at DPI, and without an alpha channel, as journals require."""
    canvas = _PdfCanvas()
    paint_scene(scene, canvas)
    pixels = _rasterize_shapes(canvas.operators, round(FIGURE_WIDTH * DPI), round(scene.height * DPI))
    for label in canvas.labels:
        _blend_text(pixels, label)
    height, width, _ = pixels.shape
    # Pillow's encoder always searches for row filters, which takes over twice as long.
    writer = png.Writer(
        width,
        height,
        greyscale=False,
        compression=_COMPRESSION_LEVEL,
        x_pixels_per_unit=_PIXELS_PER_METRE,
        y_pixels_per_unit=_PIXELS_PER_METRE,
        unit_is_meter=True,
    )
    buffer = BytesIO()
    writer.write_packed(buffer, (row.data for row in pixels.reshape(height, -1)))
    return buffer.getvalue()


class _PdfCanvas:
    """A `Canvas` that collects shapes as the operators of a PDF page, and labels as they are."""

    def __init__(self) -> None:
        self.operators: list[str] = []
        self.labels: list[Label] = []

    def draw_lines(self, lines: Sequence[Vertices], stroke: Stroke) -> None:
        self.operators.append(f"{_format_stroke(stroke)} {' '.join(map(_format_path, lines))} S")

    def draw_polygon(self, vertices: Vertices, fill_color: str, stroke: Stroke) -> None:
        self.operators.append(f"{_format_stroke(stroke)} {_format_color(fill_color)} rg {_format_path(vertices)} b")

    def draw_circle(self, x: float, y: float, radius: float, fill_color: str, stroke: Stroke) -> None:
        style = f"{_format_stroke(stroke)} {_format_color(fill_color)} rg"
        self.operators.append(f"q 1 0 0 1 {x:.2f} {y:.2f} cm {style} {_format_circle(radius)} b Q")

    def fill_band(self, vertices: Vertices, color: str) -> None:
        self.operators.append(f"q /Band gs {_format_color(color)} rg {_format_path(vertices)} f Q")

    def fill_cell(self, box: Box, color: str) -> None:
        self.operators.append(f"{_format_color(color)} rg {_format_box(box)} f")

    def draw_text(self, label: Label) -> None:
        self.labels.append(label)

    @contextmanager
    def clip(self, box: Box) -> Iterator[None]:
        self.operators.append(f"q {_format_box(box)} W n")
        yield
        self.operators.append("Q")


def _format_path(vertices: Vertices) -> str:
    first, *others = [f"{x:.2f} {y:.2f}" for x, y in vertices]
    return f"{first} m {' l '.join(others)} l"


def _format_box(box: Box) -> str:
    return f"{box.left:.3f} {box.top:.3f} {box.width:.3f} {box.height:.3f} re"


@cache
def _format_circle(radius: float) -> str:
    """Format a circle around the origin as four Bézier curves, each a quarter turn from the last."""
    arc = radius * np.array([1 + _ARC_CONTROL_DISTANCE * 1j, _ARC_CONTROL_DISTANCE + 1j, 1j])
    curves = (" ".join(f"{point.real:.3f} {point.imag:.3f}" for point in arc * 1j**turn) for turn in range(4))
    return f"{radius:.3f} 0 m {' c '.join(curves)} c"


@cache
def _format_color(color: str) -> str:
    return " ".join(f"{channel / 255:.4f}" for channel in bytes.fromhex(color[1:]))


@cache
def _format_stroke(stroke: Stroke) -> str:
    dashes = " ".join(f"{length * stroke.width:.2f}" for length in stroke.dashes)
    return f"{_format_color(stroke.color)} RG {stroke.width:.2f} w [{dashes}] 0 d"


def _rasterize_shapes(operators: Sequence[str], width: int, height: int) -> _Pixels:
    """Return the RGB pixels, of shape (height, width, 3), of a white page with `operators`."""
    # The page's unit is one pixel. Its y axis is reversed, and its lines have round joins.
    content = "\n".join([f"{_PIXELS_PER_POINT} 0 0 {-_PIXELS_PER_POINT} 0 {height} cm 1 j", *operators])
    pdf = _build_pdf(content, width, height)
    with _PDFIUM_LOCK, closing(pypdfium2.PdfDocument(pdf)) as document:
        bitmap = document[0].render(rev_byteorder=True, force_bitmap_format=pypdfium2.raw.FPDFBitmap_BGR)
        # The array keeps the buffer, which belongs to Python.
        with closing(bitmap):
            return bitmap.to_numpy()


def _build_pdf(content: str, width: int, height: int) -> bytes:
    """Build a PDF file of one page."""
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {width} {height}]/Contents 4 0 R"
        f"/Resources<</ExtGState<</Band<</ca {BAND_OPACITY}>>>>>>>>",
        f"<</Length {len(content)}>>\nstream\n{content}\nendstream",
    ]
    body = "%PDF-1.4\n"
    index = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, text in enumerate(objects, start=1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{text}\nendobj\n"
    return f"{body}{index}trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def _blend_text(pixels: _Pixels, label: Label) -> None:
    coverage, start, baseline, advance = _rasterize_text(label.text, label.size, label.is_bold)
    anchor = start + round(advance * _ALIGNMENT_FRACTIONS[label.horizontal])
    origin_x, origin_y = (baseline, coverage.shape[1] - anchor) if label.is_rotated else (anchor, baseline)
    if label.is_rotated:
        coverage = np.rot90(coverage)
    left = round(label.x * _PIXELS_PER_POINT) - origin_x
    top = round(label.y * _PIXELS_PER_POINT) - origin_y
    # A label may extend beyond the image.
    coverage = coverage[max(-top, 0) :, max(-left, 0) :]
    region = pixels[max(top, 0) :, max(left, 0) :][: coverage.shape[0], : coverage.shape[1]]
    image = Image.fromarray(region)
    image.paste(label.color, mask=Image.fromarray(coverage[: region.shape[0], : region.shape[1]]))
    region[...] = np.asarray(image)


@lru_cache(maxsize=1024)
def _rasterize_text(text: str, size: float, is_bold: bool) -> tuple[_Pixels, int, int, float]:
    """Return the coverage of each pixel, the x and y of the start of the baseline, and the text's length in pixels."""
    pixel_size = size * _PIXELS_PER_POINT
    runs = [
        ("".join(characters), (load_font if is_covered else load_fallback_font)(pixel_size, is_bold=is_bold))
        for is_covered, characters in groupby(text, has_glyph)
    ]
    starts = np.cumsum([0, *(font.getlength(run) for run, font in runs)]).tolist()
    # There is room for accents, and for glyphs that overhang their neighbours.
    margin = round(0.2 * pixel_size)
    baseline = round(1.1 * pixel_size)
    image = Image.new("L", (round(starts[-1]) + 2 * margin, baseline + 2 * margin))
    for (run, font), start in zip(runs, starts, strict=False):
        ImageDraw.Draw(image).text((margin + round(start), baseline), run, fill=255, font=font, anchor="ls")
    return np.asarray(image), margin, baseline, starts[-1]

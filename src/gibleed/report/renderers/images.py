"""A plot specification as the bytes of an image file. The libraries for each format are imported on first use."""

from gibleed.report.plot_specs import PlotSpec


def render_svg(plot_spec: PlotSpec) -> bytes:
    """Render `plot_spec` as an SVG."""
    from gibleed.report.renderers.figures.layout import lay_out_figure
    from gibleed.report.renderers.figures.svg import encode_svg

    return encode_svg(lay_out_figure(plot_spec))


def render_png(plot_spec: PlotSpec) -> bytes:
    """Render `plot_spec` as a PNG at 300 dots per inch."""
    from gibleed.report.renderers.figures.layout import lay_out_figure
    from gibleed.report.renderers.figures.png import encode_png

    return encode_png(lay_out_figure(plot_spec))

"""Interactive access to a report: its figures as matplotlib objects, and its HTML view in a notebook."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from gibleed.report.document import Report
from gibleed.report.renderers.html import render_fragment

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ReportFigures(Mapping[str, "Figure"]):
    """A read-only mapping from the name of each of a report's figures to a `matplotlib.figure.Figure`.

    A name is the stem of the figure's saved file, such as "figure-01-volume". Every lookup draws a new figure, so keep
    a reference in order to modify one. The figures display in a notebook, and are not registered with pyplot.

    Parameters
    ----------
    report : Report
        The report whose figures to draw.

    Examples
    --------
    >>> figures = ReportFigures(result.report)  # doctest: +SKIP
    >>> figures["figure-01-volume"].savefig("volume.pdf")  # doctest: +SKIP
    """

    def __init__(self, report: Report) -> None:
        self._plot_specs = {report.get_file_stem(figure): figure.chart for figure in report.figures}

    def __getitem__(self, name: str) -> "Figure":
        if name not in self._plot_specs:
            raise KeyError(f"The report has no figure named {name!r}; expected one of {list(self)}.")
        from gibleed.report.renderers.figures.layout import lay_out_figure
        from gibleed.report.renderers.figures.matplotlib_figure import build_matplotlib_figure

        return build_matplotlib_figure(lay_out_figure(self._plot_specs[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._plot_specs)

    def __len__(self) -> int:
        return len(self._plot_specs)

    # Mapping's versions of these two methods would draw the figures.
    def __contains__(self, name: object) -> bool:
        return name in self._plot_specs

    def __eq__(self, other: object) -> bool:
        return self._plot_specs == (other._plot_specs if isinstance(other, ReportFigures) else other)

    def __repr__(self) -> str:
        return f"ReportFigures({list(self)})"

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)


class ReportViewMixin:
    """Adds `figures` and a notebook view to a result that has a `report`."""

    report: Report

    @property
    def figures(self) -> ReportFigures:
        """The report's figures as matplotlib objects, by the stem of each one's file name."""
        return ReportFigures(self.report)

    def _repr_html_(self) -> str:
        return render_fragment(self.report, first_section_only=True)

"""`gibleed.pool`: one model from several hospitals' summaries, or one meta-analysis from their validations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from gibleed.exceptions import InputError
from gibleed.model.serialization import save_model
from gibleed.pooling.compatibility import check_summaries
from gibleed.pooling.description import describe_pooling
from gibleed.pooling.fitting import fit_pooled_model
from gibleed.pooling.summary import SiteSummary
from gibleed.pooling.summary_file import FORMAT_NAME, parse_summary, read_json
from gibleed.pooling.validations import SiteValidation, is_validation, parse_validation, pool_validations
from gibleed.report.builders.pooling import build_meta_analysis_report, build_pooled_model_report
from gibleed.report.document import Report
from gibleed.report.exports import write_report
from gibleed.report.notebook import ReportViewMixin
from gibleed.utils.display import DisplayMixin, DisplaySummary
from gibleed.utils.files import OutputDirectory
from gibleed.utils.parallel import ProgressCallback, ignore_progress
from gibleed.workflows.output import reserve_output_directory, write_json
from gibleed.workflows.predict import FittedModel
from gibleed.workflows.runs import TRAINING_FILES, ValidationRun
from gibleed.workflows.summarize import SummaryResult

MAX_POOLED_FILES = 200
POOLING_FILES = replace(TRAINING_FILES, purpose="gibleed pool")
PoolingSource: TypeAlias = str | PathLike[str] | SummaryResult | ValidationRun


@dataclass(frozen=True, repr=False, eq=False)
class PoolingResult(ReportViewMixin, DisplayMixin):
    """The result of `pool`. A notebook shows it as the summary of its report.

    Attributes
    ----------
    model : FittedModel or None
        The pooled model, or None if validations were pooled.
    metrics : dict
        The content of metrics.json. For validations, `metrics["meta_analysis"][outcome]["pooled"]["auroc"]`.
    report : Report
        The content of report.html.
    figures : mapping of {str: matplotlib.figure.Figure}
        The report's figures by name, each drawn when it is looked up.
    output_directory : Path or None
        Where the files were written, or None if nothing was.

    Examples
    --------
    >>> gibleed.pool(["north.json", "south.json"]).model.predict("new.xlsx")  # doctest: +SKIP
    """

    model: FittedModel | None
    metrics: dict[str, Any]
    report: Report
    output_directory: Path | None

    def _summarize(self) -> DisplaySummary:
        return DisplaySummary({"title": self.report.title, "output_directory": str(self.output_directory)})


def pool(
    sources: Sequence[PoolingSource],
    output: OutputDirectory | None = None,
    *,
    progress: ProgressCallback = ignore_progress,
) -> PoolingResult:
    """Fit one model to several hospitals' summaries, or combine their validations of one model.

    Parameters
    ----------
    sources : sequence of str, Path, SummaryResult or ValidationRun
        Two or more files or results of `summarize`. Or two or more results of `validate`, each as its metrics.json,
        its directory, or the run itself.
    output : str or Path, optional
        A directory for report.html, metrics.json and, from summaries, model.json. By default nothing is written.
    progress : callable, optional
        Called with the name of a stage, the number of its steps that are complete, and their total number.

    Returns
    -------
    PoolingResult

    Raises
    ------
    InputError
        If a file is damaged or of another kind, the hospitals' definitions differ, or the same patients occur twice.

    Examples
    --------
    >>> gibleed.pool(["north.json", "south.json"], "pooled")  # doctest: +SKIP
    >>> gibleed.pool(["north/validation", "south/validation"], "meta-analysis")  # doctest: +SKIP
    """
    sources = list(sources) if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    if not 2 <= len(sources) <= MAX_POOLED_FILES:
        raise InputError(
            f"The number of files to pool is {len(sources)}; expected 2 to {MAX_POOLED_FILES}, one from each hospital.",
            code="pool.file_count",
        )
    contents = _read_sources(sources)
    summaries = {name: content for name, content in contents.items() if isinstance(content, SiteSummary)}
    validations = {name: content for name, content in contents.items() if isinstance(content, SiteValidation)}
    if summaries and validations:
        raise InputError(
            f"{next(iter(summaries))} is a summary and {next(iter(validations))} a validation; expected one kind.",
            code="pool.mixed_files",
        )
    paths = [_resolve_path(source) for source in sources if isinstance(source, str | PathLike)]
    with reserve_output_directory(output, POOLING_FILES, paths) as reservation:
        model = None
        if summaries:
            check_summaries(summaries)
            model = FittedModel.from_model(fit_pooled_model(list(summaries.values()), progress))
            description = describe_pooling(model, summaries)
            metrics = description.to_metrics()
            report = build_pooled_model_report(description)
        else:
            meta_analysis = pool_validations(validations)
            metrics = meta_analysis.to_metrics()
            report = build_meta_analysis_report(meta_analysis)
        if reservation is not None:
            write_report(report, reservation)
            write_json(reservation / "metrics.json", metrics)
            if model:
                save_model(model, reservation / "model.json")
    return PoolingResult(model, metrics, report, reservation.directory if reservation else None)


def _resolve_path(source: str | PathLike[str]) -> Path:
    path = Path(source)
    return path / "metrics.json" if path.is_dir() else path


def _read_sources(sources: Sequence[PoolingSource]) -> dict[str, SiteSummary | SiteValidation]:
    """Read every source, under a distinct name that omits the directories common to all."""
    contents = []
    problems: list[tuple[str, str]] = []
    for index, source in enumerate(sources, start=1):
        try:
            contents.append(_read_source(source, f"site {index}"))
        except InputError as error:
            problems += zip(error.problems, error.codes, strict=True)
    if problems:
        raise InputError(*(problem for problem, _ in problems), codes=[code for _, code in problems])
    paths = [path for path, _ in contents]
    names = [str(path) for path in paths]
    # Name each by the last part of its path in which all differ: its file, or else its hospital's directory.
    for depth in range(1, min(len(path.parts) for path in paths) + 1):
        if len({path.parts[-depth] for path in paths}) == len(paths):
            names = [path.parts[-depth] for path in paths]
            break
    if len(set(names)) < len(names):
        names = [f"{path.name} ({index})" for index, path in enumerate(paths, start=1)]
    return {name: content for name, (_, content) in zip(names, contents, strict=True)}


def _read_source(source: object, default_name: str) -> tuple[Path, SiteSummary | SiteValidation]:
    if isinstance(source, SummaryResult):
        return source.path or Path(default_name), source.summary
    if isinstance(source, ValidationRun):
        path = (source.output_directory or Path(default_name)) / "metrics.json"
        document = source.metrics
    elif isinstance(source, str | PathLike):
        path = _resolve_path(source)
        document = read_json(path)
    else:
        raise InputError(
            f"`sources` has an item of type {type(source).__name__}; expected a path, or the result of `summarize` or "
            "`validate`.",
            code="argument.invalid_source",
        )
    if isinstance(document, dict) and document.get("format") == FORMAT_NAME:
        return path, parse_summary(document, str(path))
    if is_validation(document):
        return path, parse_validation(document, str(path))
    raise InputError(
        f"{path}: expected a file from `gibleed summarize`, or the metrics.json from `gibleed validate MODEL`. Models, "
        "and the metrics of `train` and `update`, cannot be pooled.",
        code="pool.wrong_format",
    )

"""`gibleed.summarize`: describe one hospital's patients in a file that can be shared and pooled."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gibleed.cohort.cohort import Cohort
from gibleed.cohort.loading import load_cohort
from gibleed.disclosure import count_patients
from gibleed.exceptions import InputError
from gibleed.io.table import DataSource
from gibleed.model_selection.compatibility import check_custom_variables
from gibleed.model_selection.splits import MIN_VALIDATION_PATIENTS
from gibleed.pooling.rounds import check_base_model, check_data_unchanged
from gibleed.pooling.site import summarize_site
from gibleed.pooling.summary import SiteSummary
from gibleed.pooling.summary_file import write_summary
from gibleed.study.loader import StudySource, load_study
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.display import DisplayMixin, DisplaySummary
from gibleed.utils.files import reserve_file
from gibleed.utils.parallel import ProgressCallback, ignore_progress
from gibleed.utils.text import format_count
from gibleed.workflows.arguments import check_suffix, check_trainable, resolve_data
from gibleed.workflows.output import list_study_files
from gibleed.workflows.predict import ModelSource, load


@dataclass(frozen=True, repr=False, eq=False)
class SummaryResult(DisplayMixin):
    """The result of `summarize`, which `pool` accepts in place of a file.

    Attributes
    ----------
    summary : SiteSummary
        The content of the file's `summary` key.
    findings : tuple of Diagnostic
        The warnings and notes from checking the data. They are not in the file.
    held_out_row_count : int
        The rows of hold-out patients, which the summary omits.
    path : Path or None
        Where the summary was written, or None if it was not.

    Examples
    --------
    >>> result = gibleed.summarize("study.toml", "north.json")  # doctest: +SKIP
    >>> result.summary.outcomes["transfusion"].event_count  # doctest: +SKIP
    """

    summary: SiteSummary
    findings: tuple[Diagnostic, ...]
    held_out_row_count: int
    path: Path | None

    def _summarize(self) -> DisplaySummary:
        return DisplaySummary({"site": self.summary.site, "round": self.summary.round, "rows": self.summary.row_count})


def summarize(
    study: StudySource,
    output: str | Path | None = None,
    *,
    model: ModelSource | None = None,
    site: str | None = None,
    data: DataSource | None = None,
    progress: ProgressCallback = ignore_progress,
) -> SummaryResult:
    """Describe a study's patients in tables from which `pool` can fit one model for several hospitals.

    Parameters
    ----------
    study : str, Path, dict, Study, Proposal or Simulation
        This hospital's study. Patients that its `holdout` rule selects are omitted, so that they can validate the
        pooled model. Its `[model]` table is not used.
    output : str or Path, optional
        A JSON file to write. By default nothing is written.
    model : str, Path or FittedModel, optional
        For a second round, the model that `pool` fitted in the first.
    site : str, optional
        The hospital's name in the report; by default the stem of `output`.
    data : str, Path, or polars or pandas frame, optional
        Patients to use in place of the study's own.
    progress : callable, optional
        Called with the name of a stage, the number of its steps that are complete, and their total number.

    Returns
    -------
    SummaryResult

    Raises
    ------
    InputError
        If `check` would stop the study, it has fewer than 20 patients, `model` is not from a first round, or the data
        changed after that round.

    Examples
    --------
    >>> gibleed.summarize("study.toml", "north.json")  # doctest: +SKIP
    >>> gibleed.summarize("study.toml", "north-2.json", model="pooled/model.json")  # doctest: +SKIP
    """
    data = resolve_data(study, data)
    inputs: list[object] = [study, model]
    study = load_study(study)
    check_trainable(study)
    base_model = None if model is None else load(model)
    if base_model:
        check_base_model(base_model)
        check_custom_variables(base_model, study)
    path = None if output is None else Path(output)
    if path:
        check_suffix(path, ".json")
    inputs += list_study_files(study, data)
    with reserve_file(path, "gibleed summarize", inputs) if path else nullcontext() as destination:
        loaded_cohort = load_cohort(study, data)
        cohort = _remove_holdout_patients(loaded_cohort.cohort)
        summary = summarize_site(study, cohort, site or (path.stem if path else "site"), base_model, progress)
        if base_model:
            check_data_unchanged(summary, base_model)
        if destination:
            write_summary(summary, destination)
    return SummaryResult(summary, loaded_cohort.diagnostics, loaded_cohort.cohort.row_count - cohort.row_count, path)


def _remove_holdout_patients(cohort: Cohort) -> Cohort:
    cohort = cohort.take(np.flatnonzero(~np.isin(cohort.patient_ids, cohort.patient_ids[cohort.holdout_mask])))
    if (patient_count := count_patients(cohort.patient_ids)) < MIN_VALIDATION_PATIENTS:
        raise InputError(
            f"The study has {format_count(patient_count, 'patient')} outside any hold-out; expected at least "
            f"{MIN_VALIDATION_PATIENTS} for a summary.",
            code="sample_size.summary_too_small",
        )
    return cohort

"""`gibleed.check`: report every problem with a study and its data, in one pass."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gibleed.analysis.sample_size import count_candidate_parameters, count_patients_and_events
from gibleed.cohort.cohort import Cohort
from gibleed.cohort.loading import CohortCheckResult, LoadedCohort, check_cohort
from gibleed.evaluation.sample_size import (
    ASSUMED_C_STATISTIC,
    DevelopmentSampleSize,
    ValidationSampleSize,
    assess_development_size,
    assess_validation_size,
)
from gibleed.exceptions import InputError
from gibleed.io.table import DataSource
from gibleed.methods.registry import check_methods
from gibleed.study.loader import StudySource
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.text import format_count
from gibleed.workflows.arguments import resolve_data


def check(study: StudySource, data: DataSource | None = None) -> CohortCheckResult:
    """Check a study and its data without training, and assess the sample size.

    A problem with the study or the data is returned, not raised.

    Parameters
    ----------
    study : str, Path, dict, Study, Proposal or Simulation
        A study file, its content as a dict, or the result of `init` or `simulate`.
    data : str, Path, or polars or pandas frame, optional
        Patients to check in place of the study's own.

    Returns
    -------
    CohortCheckResult
        `findings` has every diagnostic, `stopped` says whether any prevents training, and `flow` counts the rows.

    Examples
    --------
    >>> result = gibleed.check(gibleed.simulate("upper", patients=300))
    >>> result.stopped
    False
    """
    result = check_cohort(study, resolve_data(study, data))
    if result.study is None:
        return result
    diagnostics = [*_check_study_methods(result.study), *result.findings]
    if result.cohort is not None and not result.stopped and result.study.model.external_comparators:
        diagnostics += _check_external_comparators(result.study, result.cohort)
    if result.cohort is not None and result.study.predictors:
        diagnostics += _check_sample_sizes(result.study, result.cohort)
    return replace(result, findings=tuple(diagnostics))


def _check_study_methods(study: Study) -> list[Diagnostic]:
    try:
        check_methods(study.model)
    except InputError as error:
        return _convert_to_diagnostics(error)
    return []


def _check_external_comparators(study: Study, cohort: Cohort) -> list[Diagnostic]:
    # This imports the models and SciPy, which takes longer than checking most cohorts.
    from gibleed.model_selection.external_comparators import add_external_comparators

    try:
        return list(add_external_comparators(LoadedCohort(study, cohort, (), ())).diagnostics)
    except InputError as error:
        return _convert_to_diagnostics(error)


def _convert_to_diagnostics(error: InputError) -> list[Diagnostic]:
    return [
        Diagnostic.from_message(code, "stop", problem)
        for code, problem in zip(error.codes, error.problems, strict=True)
    ]


class SplitSampleSize(NamedTuple):
    """The sample size of one outcome, in the development rows or in the hold-out."""

    outcome: str
    patient_count: int
    event_count: int
    assessment: DevelopmentSampleSize | ValidationSampleSize


def assess_split_sizes(study: Study, cohort: Cohort) -> Iterator[SplitSampleSize]:
    """Assess the development rows and the hold-out for each outcome, by Riley's criteria."""
    parameter_count = count_candidate_parameters(study, cohort)
    holdout_mask = cohort.holdout_mask
    development_mask = ~np.isin(cohort.patient_ids, cohort.patient_ids[holdout_mask])
    for name, observed in cohort.outcomes.items():
        counts = count_patients_and_events(cohort.patient_ids[development_mask], observed[development_mask])
        if counts[0]:
            yield SplitSampleSize(name, *counts, assess_development_size(*counts, parameter_count))
        counts = count_patients_and_events(cohort.patient_ids[holdout_mask], observed[holdout_mask])
        if counts[0]:
            yield SplitSampleSize(name, *counts, assess_validation_size(*counts))


def _check_sample_sizes(study: Study, cohort: Cohort) -> Iterator[Diagnostic]:
    development_sizes = []
    for name, _, _, size in assess_split_sizes(study, cohort):
        if isinstance(size, DevelopmentSampleSize):
            development_sizes.append(size)
            message = f"{name}: {size.sentences[0]}"
            if not size.enough and size.parameters_supported:
                message += f" They would support {format_count(size.parameters_supported, 'parameter')}."
            if size.enough:
                yield Diagnostic.from_message("sample_size.development_sufficient", "note", message)
            else:
                yield Diagnostic.from_message("sample_size.development_insufficient", "warning", message)
        else:
            message = f"{name}, hold-out: {size.sentences[0]}"
            if size.enough:
                yield Diagnostic.from_message("sample_size.holdout_sufficient", "note", message)
            else:
                yield Diagnostic.from_message("sample_size.holdout_insufficient", "warning", message)
    if any(size.criteria for size in development_sizes):
        yield Diagnostic.from_message("sample_size.assumptions", "note", _format_advice(development_sizes))


def _format_advice(sizes: list[DevelopmentSampleSize]) -> str:
    """State the assumption and the remedy that apply to every outcome."""
    assumption = (
        f"This assumes that each model will reach an AUROC of {ASSUMED_C_STATISTIC:.2f}; a weaker one needs more "
        "patients."
    )
    if all(size.enough for size in sizes):
        return assumption
    return (
        f"{assumption}\nWith too few, risks are likely to be unstable, and less accurate on new patients. Choose fewer "
        "predictors from clinical knowledge, pool with other hospitals (`gibleed summarize`, then `gibleed pool`), or "
        "validate the published scores instead."
    )

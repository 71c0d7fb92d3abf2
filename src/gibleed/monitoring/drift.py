"""Drift detection: running every check in every period, and deciding which alarms are current."""

from dataclasses import dataclass, field

import numpy as np

from gibleed.cohort.cohort import Cohort
from gibleed.disclosure import MIN_GROUP_PATIENTS, is_reportable
from gibleed.evaluation.inputs import compute_dose_weights
from gibleed.exceptions import InputError
from gibleed.model.columns import format_column_name
from gibleed.model.model import Model
from gibleed.model.prediction import predict_patients
from gibleed.monitoring.checks import INPUT_KINDS, ControlCheck
from gibleed.monitoring.input_checks import check_input_drift
from gibleed.monitoring.outcome_checks import check_outcome_drift, count_pending_outcomes
from gibleed.monitoring.periods import (
    MONTHS_PER_PERIOD,
    DateArray,
    PeriodLength,
    choose_period_length,
    split_by_period,
)
from gibleed.monitoring.volume_checks import VolumeResult, check_volume
from gibleed.utils.typing import FloatArray, IntArray

# The probability of any alarm in a year without drift. It is divided between periods and checks (Bonferroni).
ANNUAL_FALSE_ALARM_PROBABILITY = 0.05
# The entry of `PeriodResult.complete_subjects` that stands for all of the inputs.
_INPUTS_SUBJECT = "inputs"
# These checks count all of a period's rows and disclose no value, so they are never withheld.
_ROW_COUNT_KINDS = ("missing", "impossible")
# A subject is complete in a period if it is known for at least this number, and this fraction, of the rows.
_MIN_COMPLETE_ROW_COUNT = 10
_MIN_COMPLETE_FRACTION = 0.8


@dataclass(frozen=True)
class PeriodResult:
    """The checks of one period.

    Attributes
    ----------
    name : str
        The period, such as "2023", "2023 Q2" or "2023-04".
    row_count : int
        Number of rows in the period.
    rejected_count : int
        Rows that `predict` would leave without a risk. Their missing inputs are imputed, and they are checked too.
    waiting_count : int
        Rows that arrived too recently for their outcomes to be evaluated.
    checks : list of ControlCheck
        The checks of inputs, outcomes and doses.
    units : dict of {str: (float, float)}
        For each product, the observed and expected units among the patients whose dose is recorded.
    complete_subjects : frozenset of str
        "inputs", and the outcomes and products, for which enough is known for this period to count toward the expiry
        of an earlier alarm.
    """

    name: str
    row_count: int
    rejected_count: int
    waiting_count: int
    checks: list[ControlCheck] = field(repr=False)
    units: dict[str, tuple[float, float]]
    complete_subjects: frozenset[str] = field(repr=False)


@dataclass(frozen=True)
class Alarm:
    """A check outside its limits in `period`. It is `current` if it is recent enough to set the exit status."""

    period: str
    check: ControlCheck
    current: bool


@dataclass(frozen=True)
class DriftResult:
    """The result of `detect_drift`. `periods` and `alarms` are in chronological order."""

    period_length: PeriodLength
    periods: list[PeriodResult]
    alarms: list[Alarm]
    latest_date: str
    # Rows without a date, or with a date in the future.
    undated_row_count: int
    wait_days: int
    recent_period_count: int
    volume: VolumeResult
    # Rows in periods with too few patients for the disclosure rule. Their inputs and outcomes are not checked.
    small_period_row_count: int

    @property
    def days_since_last_record(self) -> int:
        """The age of the last record, in days."""
        return int(self.volume.age.observed)


def detect_drift(
    model: Model,
    cohort: Cohort,
    *,
    by: PeriodLength | None,
    wait: int,
    recent: int,
    today: np.datetime64,
    received_dates: DateArray | None = None,
    max_age: int | None = None,
) -> DriftResult:
    """Check each period of a dated `cohort` against the baseline in the file of `model`.

    `by`, `wait`, `recent` and `max_age` are the parameters of `gibleed.monitor`. For `today` and `received_dates`, see
    `check_volume`.
    """
    assert cohort.dates is not None
    # A mistyped year would otherwise be the latest period, and make every real alarm look old.
    dated_indices = np.flatnonzero(cohort.dates <= today + np.timedelta64(1, "D"))
    if not len(dated_indices):
        raise InputError(
            f"No patient has a date on or before {today}. Check the column that `data.date` names.",
            code="monitor.no_past_dates",
        )
    dates = cohort.dates[dated_indices]
    period_length = choose_period_length(dates, by)
    indices_by_period = {
        name: dated_indices[indices]
        for name, indices in split_by_period(dates, period_length).items()
        if is_reportable(cohort.patient_ids[dated_indices[indices]])
    }
    if not indices_by_period:
        raise InputError(
            f"No {period_length} has at least {MIN_GROUP_PATIENTS} patients, and a report on fewer would describe "
            "individuals. Choose a longer period with --by, or wait for more records.",
            code="monitor.periods_too_small",
        )
    alpha = ANNUAL_FALSE_ALARM_PROBABILITY * MONTHS_PER_PERIOD[period_length] / 12
    last_due_date = today - np.timedelta64(wait, "D") if wait else dates.max()
    predictions = predict_patients(model, cohort.patients, reject=False)
    # The checks need only the numeric columns.
    columns = {name: column for name, column in predictions.columns.items() if column.dtype == float}
    rejected_mask = predictions.flags.rejected_mask
    periods = [
        _check_period(
            model,
            name,
            cohort.take(row_indices),
            {key: column[row_indices] for key, column in columns.items()},
            rejected_count=int(rejected_mask[row_indices].sum()),
            alpha=alpha,
            last_due_date=last_due_date,
        )
        for name, row_indices in indices_by_period.items()
    ]
    # Earlier records are too few to report, and a gap that began with them would disclose their dates.
    first_date = cohort.dates[next(iter(indices_by_period.values()))].min()
    volume = check_volume(
        dates[dates >= first_date], period_length, today=today, received_dates=received_dates, max_age=max_age
    )
    alarms = [*_collect_period_alarms(periods, recent), *_collect_volume_alarms(volume, periods, recent)]
    return DriftResult(
        period_length=period_length,
        periods=periods,
        alarms=sorted(alarms, key=lambda alarm: alarm.period),
        latest_date=str(dates.max()),
        undated_row_count=cohort.row_count - len(dates),
        wait_days=wait,
        recent_period_count=recent,
        volume=volume,
        small_period_row_count=len(dates) - sum(period.row_count for period in periods),
    )


def _check_period(
    model: Model,
    name: str,
    cohort: Cohort,
    columns: dict[str, FloatArray],
    *,
    rejected_count: int,
    alpha: float,
    last_due_date: np.datetime64,
) -> PeriodResult:
    """Check the inputs of all of `cohort`, and the outcomes of the rows dated `last_due_date` or earlier."""
    assert cohort.dates is not None
    due_indices = np.flatnonzero(cohort.dates <= last_due_date)
    due_cohort = cohort if len(due_indices) == cohort.row_count else cohort.take(due_indices)
    due_columns = {key: column[due_indices] for key, column in columns.items()}

    withheld_inputs = _find_small_groups(
        {variable: cohort.patient_ids[~np.isnan(values)] for variable, values in cohort.patients.values.items()}
    )
    withheld_targets = _find_small_groups(
        {outcome: due_cohort.patient_ids[~np.isnan(values)] for outcome, values in due_cohort.outcomes.items()}
        | {product: due_cohort.patient_ids[doses > 0] for product, doses in due_cohort.doses.items()}
    )
    input_checks = [
        check
        for check in check_input_drift(model, cohort.patients, alpha / 2)
        if check.kind in _ROW_COUNT_KINDS or check.name not in withheld_inputs
    ]
    outcome_checks = [
        check
        for check in check_outcome_drift(model, due_cohort, due_columns, alpha / 2)
        if check.name not in withheld_targets
    ]
    units = {}
    for product, doses in due_cohort.doses.items():
        if product not in withheld_targets and not np.isnan(doses).all():
            trigger_outcome = due_cohort.outcomes.get(model.products[product].when or "")
            units[product] = _sum_units(doses, due_columns[format_column_name(product, "expected")], trigger_outcome)
    return PeriodResult(
        name=name,
        row_count=cohort.row_count,
        rejected_count=rejected_count,
        waiting_count=cohort.row_count - due_cohort.row_count,
        checks=input_checks + outcome_checks,
        units=units,
        complete_subjects=_find_complete_subjects(model, cohort.row_count, due_cohort),
    )


def _find_small_groups(patient_ids_by_name: dict[str, IntArray]) -> set[str]:
    """Return the names whose patients are too few for the disclosure rule."""
    return {
        name for name, patient_ids in patient_ids_by_name.items() if len(patient_ids) and not is_reportable(patient_ids)
    }


def _find_complete_subjects(model: Model, row_count: int, due_cohort: Cohort) -> frozenset[str]:
    known_counts = {_INPUTS_SUBJECT: float(row_count)} | {
        target: due_cohort.row_count - count_pending_outcomes(model, target, values)
        for target, values in {**due_cohort.outcomes, **due_cohort.doses}.items()
    }
    min_known_count = max(_MIN_COMPLETE_ROW_COUNT, _MIN_COMPLETE_FRACTION * row_count)
    return frozenset(subject for subject, count in known_counts.items() if count >= min_known_count)


def _sum_units(doses: FloatArray, expected: FloatArray, trigger_outcome: FloatArray | None) -> tuple[float, float]:
    """Sum the observed and expected units of the rows with a recorded dose.

    If only a fraction of the transfused rows has a dose, the expected units of the other rows count by that fraction.
    """
    recorded_mask = ~np.isnan(doses)
    weights = compute_dose_weights(doses, trigger_outcome)[recorded_mask]
    return float(doses[recorded_mask].sum()), float(weights @ expected[recorded_mask] / weights.max())


def _collect_period_alarms(periods: list[PeriodResult], recent_period_count: int) -> list[Alarm]:
    """Return, for each period, kind and name, the failed check with the largest deviation.

    An alarm is current until it is followed by `recent_period_count` periods in which its subject is complete.
    """
    alarms = []
    for index, period in enumerate(periods):
        failed_checks = [check for check in period.checks if check.alarm]
        failed_checks.sort(key=lambda check: check.relative_deviation)
        for check in reversed({(check.kind, check.name): check for check in failed_checks}.values()):
            subject = _INPUTS_SUBJECT if check.kind in INPUT_KINDS else check.name
            later_count = sum(subject in later_period.complete_subjects for later_period in periods[index + 1 :])
            alarms.append(Alarm(period.name, check, current=later_count < recent_period_count))
    return alarms


def _collect_volume_alarms(volume: VolumeResult, periods: list[PeriodResult], recent_period_count: int) -> list[Alarm]:
    """Return the latest failed volume check of each kind in each period. These expire as input alarms do."""
    failed_checks = {(period_name, check.kind): check for period_name, check in volume.checks if check.alarm}
    alarms = []
    for (period_name, _), check in failed_checks.items():
        later_count = sum(
            period.name > period_name and _INPUTS_SUBJECT in period.complete_subjects for period in periods
        )
        alarms.append(Alarm(period_name, check, current=later_count < recent_period_count))
    return alarms

"""`gibleed.monitor`: checking a deployed model for drift and missing records, period by period."""

from dataclasses import dataclass
from datetime import date
from math import isinf
from pathlib import Path
from typing import Any

import numpy as np

from gibleed.cohort.cohort import Cohort
from gibleed.exceptions import InputError
from gibleed.io.table import DataSource
from gibleed.model.model import Model
from gibleed.model.performance import find_model_warnings, get_updated_inputs
from gibleed.model.serialization import compute_checksum
from gibleed.model_selection.external_cohort import load_cohort_for_model
from gibleed.monitoring.audit_cohort import load_audit_cohort
from gibleed.monitoring.checks import ControlCheck
from gibleed.monitoring.drift import Alarm, DriftResult, PeriodResult, detect_drift
from gibleed.monitoring.periods import PeriodLength
from gibleed.report.builders.monitoring import build_monitoring_report
from gibleed.report.document import Report
from gibleed.report.notebook import ReportViewMixin
from gibleed.report.renderers.html import write_page
from gibleed.study.loader import StudySource, load_study
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.display import DisplayMixin, DisplaySummary
from gibleed.utils.files import OutputSpec
from gibleed.workflows.arguments import resolve_data
from gibleed.workflows.output import reserve_output_directory, write_json
from gibleed.workflows.predict import ModelSource, load

_MONITOR_FILES = OutputSpec("gibleed monitor", "monitor", names=("monitor.html", "monitor.json"))


@dataclass(frozen=True, repr=False)
class MonitoringResult(ReportViewMixin, DisplayMixin):
    """The result of `monitor`.

    Attributes
    ----------
    alarm : bool
        Whether any alarm is current. The command then exits with status 3.
    alarms : list of Alarm
        The alarms of every period, oldest first. Each has `period`, `check` and `current`.
    periods : list of PeriodResult
        Each period's row counts and checks, oldest first.
    days_since_last_record : int
        The age of the last record.
    findings : tuple of Diagnostic
        Problems found while reading the data.
    report : Report
        The content of monitor.html.
    figures : mapping of {str: matplotlib.figure.Figure}
        The report's control charts, drawn on access.
    """

    periods: list[PeriodResult]
    alarms: list[Alarm]
    findings: tuple[Diagnostic, ...]
    report: Report
    days_since_last_record: int

    @property
    def alarm(self) -> bool:
        """Whether any alarm is current."""
        return any(alarm.current for alarm in self.alarms)

    def _summarize(self) -> DisplaySummary:
        return DisplaySummary(
            {
                "alarm": self.alarm,
                "alarms": len(self.alarms),
                "periods": len(self.periods),
                "days_since_last_record": self.days_since_last_record,
            }
        )


def monitor(
    model: ModelSource,
    study: StudySource | None = None,
    output: str | Path | None = None,
    *,
    data: DataSource | None = None,
    audit: str | Path | None = None,
    outcomes: DataSource | None = None,
    by: PeriodLength | None = None,
    wait: int = 30,
    recent: int = 2,
    max_age: int | None = None,
) -> MonitoringResult:
    """Check a deployed model's inputs, outcomes and record volume against control limits, period by period.

    The patients come either from a study or from the service's audit database.

    Parameters
    ----------
    model : str, Path or FittedModel
        A model file, or a loaded model. It holds the baseline.
    study : str, Path, dict or result of `init`, default=None
        A study whose `data.date` names each patient's arrival date. Give either this or `audit`.
    output : str or Path, default=None
        The directory for monitor.html and monitor.json, which may be reused. If None, nothing is written.
    data : str, Path or DataFrame, default=None
        Patients that replace the study's data file.
    audit : str or Path, default=None
        The service's audit database.
    outcomes : str, Path or DataFrame, default=None
        With `audit`: later outcomes and doses, joined by a column named "record" or "encounter".
    by : {"month", "quarter", "year"}, default=None
        The length of a period. By default, the shortest with a median of at least 30 rows.
    wait : int, default=30
        Days from a patient's arrival until their outcomes are evaluated.
    recent : int, default=2
        An alarm is current until this many later periods have enough data to evaluate.
    max_age : int, default=None
        Raise an alarm if the last record is more than this many days old. By default, an audit database has a limit
        that follows from how often it has received records, and a study has none.

    Returns
    -------
    MonitoringResult
        The alarms, each period's checks and the report.

    Raises
    ------
    InputError
        If the arguments conflict or are out of range, an input cannot be read, the patients have no dates, no period
        has at least five patients, or `output` cannot be written.

    Examples
    --------
    >>> result = gibleed.monitor("run/model.json", "study.toml", by="quarter")  # doctest: +SKIP
    >>> result.alarm  # doctest: +SKIP
    >>> [(alarm.period, alarm.check.name) for alarm in result.alarms]  # doctest: +SKIP
    >>> result.figures["figure-02-inputs"]  # doctest: +SKIP
    """
    _check_sources(study, data, audit, outcomes)
    for parameter, value, minimum in (("wait", wait, 0), ("recent", recent, 1), ("max_age", max_age, 0)):
        if value is not None and value < minimum:
            raise InputError(f"`{parameter}` is {value}; expected at least {minimum}.", code="argument.out_of_range")
    model = load(model)
    if not (model.has_development_data or get_updated_inputs(model)):
        raise InputError(
            "The model has no baseline to monitor against: its file describes no patients. Run `gibleed update` on "
            "earlier patients and monitor the result, or use `gibleed validate`.",
            code="model.no_baseline",
        )
    with reserve_output_directory(output, _MONITOR_FILES) as reservation:
        received_dates = None
        if study is not None:
            cohort, diagnostics = _load_study_cohort(model, study, resolve_data(study, data))
        else:
            assert audit is not None
            cohort, diagnostics, received_dates = load_audit_cohort(model, audit, outcomes)
        diagnostics = [
            diagnostic for diagnostic in diagnostics if diagnostic.severity != "note" or diagnostic.topic == "file"
        ]
        today = np.datetime64(date.today())
        drift = detect_drift(
            model, cohort, by=by, wait=wait, recent=recent, today=today, received_dates=received_dates, max_age=max_age
        )
        report = build_monitoring_report(model, drift, diagnostics)
        result = MonitoringResult(drift.periods, drift.alarms, tuple(diagnostics), report, drift.days_since_last_record)
        if reservation is not None:
            write_page(report, reservation / "monitor.html")
            write_json(reservation / "monitor.json", {"alarm": result.alarm, **_convert_drift_to_json(model, drift)})
    return result


def _check_sources(
    study: StudySource | None, data: DataSource | None, audit: str | Path | None, outcomes: DataSource | None
) -> None:
    if study is None and audit is None:
        raise InputError("Neither `study` nor `audit` was given; expected one of them.", code="argument.missing")
    if study is not None and (audit is not None or outcomes is not None):
        raise InputError(
            "`study` was given with `audit` or `outcomes`; expected either a study, or an audit database with optional "
            "outcomes.",
            code="argument.conflict",
        )
    if audit is not None and data is not None:
        raise InputError(
            "`data` was given with `audit`; expected it only with `study`. Pass later outcomes as `outcomes`.",
            code="argument.conflict",
        )


def _load_study_cohort(model: Model, source: StudySource, data: DataSource | None) -> tuple[Cohort, list[Diagnostic]]:
    study = load_study(source)
    if not study.data.date:
        raise InputError(
            '`data.date` is not set, and monitoring needs each patient\'s date. Add it under [data]: date = "Arrival".',
            code="monitor.no_date_column",
        )
    loaded_cohort = load_cohort_for_model(model, study, data, tolerate_invalid_data=True)
    return loaded_cohort.cohort, list(loaded_cohort.diagnostics)


def _convert_drift_to_json(model: Model, drift: DriftResult) -> dict[str, Any]:
    return {
        "model": compute_checksum(model),
        "simulated": model.population.simulated,
        "model_warnings": find_model_warnings(model),
        "by": drift.period_length,
        "latest": drift.latest_date,
        "days_since_last_record": drift.days_since_last_record,
        "undated": drift.undated_row_count,
        "in_small_periods": drift.small_period_row_count,
        "alarms": [
            {"period": alarm.period, "current": alarm.current, **_convert_check_to_json(alarm.check)}
            for alarm in drift.alarms
        ],
        "periods": [_convert_period_to_json(period) for period in drift.periods],
        "volume": [
            {"period": period_name, **_convert_check_to_json(check), "alarm": check.alarm}
            for period_name, check in drift.volume.checks
        ],
    }


def _convert_period_to_json(period: PeriodResult) -> dict[str, Any]:
    return {
        "name": period.name,
        "patients": period.row_count,
        "would_be_refused": period.rejected_count,
        "waiting": period.waiting_count,
        "units": {
            name: {"given": observed, "expected": expected} for name, (observed, expected) in period.units.items()
        },
        "checks": [{**_convert_check_to_json(check), "alarm": check.alarm} for check in period.checks],
    }


def _convert_check_to_json(check: ControlCheck) -> dict[str, Any]:
    return vars(check) | {"high": None if isinf(check.high) else check.high}

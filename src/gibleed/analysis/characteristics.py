"""Tables of the patients' characteristics, overall and by outcome, split and site.

Every value that would describe too few patients is withheld here, so that the report cannot show one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gibleed.analysis.metrics import JsonObject
from gibleed.analysis.units import get_study_unit
from gibleed.analysis.validation import has_repeated_patients
from gibleed.clinical.patients import Patients
from gibleed.cohort.cohort import Cohort
from gibleed.disclosure import (
    POOLED_LABEL,
    count_patients,
    find_suppressed_cells,
    is_reportable,
    is_reportable_quantile,
    is_small_count,
    pool_rare_labels,
)
from gibleed.evaluation.descriptive import (
    GroupComparison,
    NumberSummary,
    compare_counts,
    describe_number,
)
from gibleed.evaluation.sampling_error import PatientSample
from gibleed.model_selection.predictions import SplitPredictions
from gibleed.study.schema import Study
from gibleed.utils.parallel import run_jobs
from gibleed.utils.typing import BoolArray, FloatArray, IntArray, StrArray

MAX_CATEGORY_LEVELS = 12
MAX_SITE_COLUMNS = 4
_SUMMARY_KEYS = ("mean", "sd", "median", "lower_quartile", "upper_quartile")


@dataclass(frozen=True)
class Grouping:
    """A division of the cohort into the columns of one table of characteristics."""

    kind: Literal["outcome", "split", "site", "none"]
    # Keyed by "no" and "yes", by split name, by site, or by "all".
    row_indices: Mapping[str, IntArray]
    outcome: str | None = None
    # The site whose group also holds the sites that are too small to show.
    pooled_site: str | None = None


@dataclass(frozen=True)
class NumberCharacteristic:
    """One numeric variable, summarised overall and then in each group."""

    name: str
    unit: str
    # If true, the summaries hold a median and quartiles; otherwise a mean and standard deviation.
    is_skewed: bool
    # A withheld summary, or a withheld quantile within one, is None.
    summaries: tuple[NumberSummary | None, ...]
    missing_count: int
    comparison: GroupComparison

    def to_json(self) -> JsonObject:
        """Convert the overall summary."""
        statistics = {key: getattr(self.summaries[0], key, None) for key in _SUMMARY_KEYS}
        return {"missing": self.missing_count, "unit": self.unit, **statistics}


@dataclass(frozen=True)
class LevelCount:
    """The rows of one group that have one level, out of those with a recorded value."""

    # None if withheld.
    count: int | None
    recorded_count: int
    # Whether a withheld count may be described as below the disclosure limit.
    is_small: bool = False


@dataclass(frozen=True)
class CategoryCharacteristic:
    """One categorical variable: each level's count overall and then in each group."""

    name: str
    unit: str
    # If true, `level_counts` holds the level "yes" alone.
    is_binary: bool
    level_counts: Mapping[str, tuple[LevelCount, ...]]
    missing_count: int
    comparison: GroupComparison

    def to_json(self) -> JsonObject:
        """Convert the overall counts."""
        overall_counts = {level: counts[0] for level, counts in self.level_counts.items()}
        return {
            "missing": self.missing_count,
            "recorded": max((cell.recorded_count for cell in overall_counts.values()), default=0),
            "levels": {level: cell.count for level, cell in overall_counts.items()},
        }


Characteristic = NumberCharacteristic | CategoryCharacteristic


@dataclass(frozen=True)
class GroupedCharacteristics:
    """The contents of one table of patients' characteristics."""

    grouping: Grouping
    predictors: tuple[Characteristic, ...]
    # The study's `[describe]` variables.
    other_variables: tuple[Characteristic, ...]
    # The cause of bleeding, if it is recorded but is not one of the variables.
    cause: CategoryCharacteristic | None
    outcomes: tuple[CategoryCharacteristic, ...]
    # Units of each product, among its recipients.
    doses: tuple[NumberCharacteristic, ...]
    has_repeated_patients: bool


def describe_characteristics(study: Study, splits: Sequence[SplitPredictions]) -> list[GroupedCharacteristics]:
    """Describe the patients of all splits, grouped by each outcome (the primary first), by split and by site."""
    cohort = _concatenate_cohorts([split.cohort for split in splits])
    groupings = sorted(_list_groupings(cohort, splits), key=lambda grouping: grouping.outcome != study.primary_outcome)
    return run_jobs([partial(_describe_groups, study, cohort, grouping) for grouping in groupings])


def describe_whole_cohort(study: Study, splits: Sequence[SplitPredictions]) -> GroupedCharacteristics:
    """Describe the patients of all splits as one group."""
    cohort = _concatenate_cohorts([split.cohort for split in splits])
    return _describe_groups(study, cohort, Grouping("none", {"all": np.arange(cohort.row_count)}))


def get_category_labels(patients: Patients, name: str, missing_label: str = "") -> StrArray:
    """Return the level of the categorical variable `name` in each row."""
    labels = np.array([*patients.levels.get(name, ()), missing_label])
    return labels[np.nan_to_num(patients.get_column(name), nan=-1).astype(int)]


def _concatenate_cohorts(cohorts: Sequence[Cohort]) -> Cohort:
    """Join parts of one cohort end to end. The result of several parts has no dates."""
    if len(cohorts) == 1:
        return cohorts[0]

    def concatenate_columns(parts: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    row_count = sum(cohort.row_count for cohort in cohorts)
    values = concatenate_columns([cohort.patients.values for cohort in cohorts])
    return Cohort(
        patients=Patients(row_count, values, cohorts[0].patients.levels),
        outcomes=concatenate_columns([cohort.outcomes for cohort in cohorts]),
        doses=concatenate_columns([cohort.doses for cohort in cohorts]),
        row_numbers=np.concatenate([cohort.row_numbers for cohort in cohorts]),
        patient_ids=np.concatenate([cohort.patient_ids for cohort in cohorts]),
        group_labels=concatenate_columns([cohort.group_labels for cohort in cohorts]),
        dates=None,
        holdout_mask=np.concatenate([cohort.holdout_mask for cohort in cohorts]),
    )


def _list_groupings(cohort: Cohort, splits: Sequence[SplitPredictions]) -> list[Grouping]:
    """List the groupings in which no group is too small to describe, or else the undivided cohort."""
    groupings = [
        Grouping("outcome", {"no": np.flatnonzero(observed == 0), "yes": np.flatnonzero(observed == 1)}, outcome)
        for outcome, observed in cohort.outcomes.items()
    ]
    if len(splits) > 1 or not groupings:
        split_names = np.repeat([split.name for split in splits], [split.cohort.row_count for split in splits])
        groupings.append(Grouping("split", {split.name: np.flatnonzero(split_names == split.name) for split in splits}))
    site_grouping = _group_by_site(cohort)
    if 1 < len(site_grouping.row_indices) <= MAX_SITE_COLUMNS:
        groupings.append(site_grouping)

    def has_small_group(grouping: Grouping) -> bool:
        patient_counts = (count_patients(cohort.patient_ids[indices]) for indices in grouping.row_indices.values())
        return any(map(is_small_count, patient_counts))

    reportable_groupings = [grouping for grouping in groupings if not has_small_group(grouping)]
    return reportable_groupings or [Grouping("none", {"all": np.arange(cohort.row_count)})]


def _group_by_site(cohort: Cohort) -> Grouping:
    """Group rows by site. Sites too small to show join the smallest group, or subtraction would reveal them."""
    if "site" not in cohort.group_labels:
        return Grouping("site", {})
    labels = pool_rare_labels(cohort.group_labels["site"], cohort.patient_ids, max_labels=MAX_CATEGORY_LEVELS)
    row_indices = {site: np.flatnonzero(labels == site) for site in np.unique(labels).tolist() if site}
    if not (row_indices and (labels == "").any()):
        return Grouping("site", row_indices)
    smallest_site = min(row_indices, key=lambda site: len(row_indices[site]))
    pooled_indices = np.union1d(row_indices.pop(smallest_site), np.flatnonzero(labels == ""))
    return Grouping("site", row_indices | {smallest_site: pooled_indices}, pooled_site=smallest_site)


def _describe_groups(study: Study, cohort: Cohort, grouping: Grouping) -> GroupedCharacteristics:
    describer = _GroupDescriber(cohort.patient_ids, grouping.row_indices)

    def describe_variable(name: str) -> Characteristic:
        kind = study.get_kind(name)
        if kind == "category":
            return describer.describe_category(name, get_category_labels(cohort.patients, name))
        unit = get_study_unit(study, name)
        describe = describer.describe_binary if kind == "yesno" else describer.describe_number
        return describe(name, unit.from_canonical(cohort.patients.get_column(name)), unit.name)

    cause = None
    if "cause" in cohort.group_labels and "cause" not in study.variables:
        causes = cohort.group_labels["cause"]
        cause = describer.describe_category("cause", np.where(causes == "unknown", "", causes))
    return GroupedCharacteristics(
        grouping=grouping,
        predictors=tuple(map(describe_variable, study.predictors)),
        other_variables=tuple(map(describe_variable, study.describe)),
        cause=cause,
        outcomes=tuple(
            describer.describe_binary(outcome, observed)
            for outcome, observed in cohort.outcomes.items()
            if outcome != grouping.outcome
        ),
        doses=tuple(
            describer.describe_number(product, np.where(doses > 0, doses, np.nan))
            for product, doses in cohort.doses.items()
        ),
        has_repeated_patients=has_repeated_patients(cohort),
    )


class _GroupDescriber:
    """Summarises a variable overall and by group. Cells count rows, but are withheld by their number of patients."""

    def __init__(self, patient_ids: IntArray, groups: Mapping[str, IntArray]) -> None:
        self.patient_ids = patient_ids
        self.groups = groups
        # The rows of each column of the table: all groups together, then each group.
        self._column_indices = [np.concatenate(list(groups.values())), *groups.values()]
        self._samples = [PatientSample(len(indices), patient_ids[indices]) for indices in self._column_indices]

    def describe_number(self, name: str, values: FloatArray, unit: str = "") -> NumberCharacteristic:
        columns = [values[indices] for indices in self._column_indices]
        description = describe_number(dict(zip(self.groups, columns[1:], strict=True)))
        summaries = [
            _anonymize_summary(summary, column, sample.patient_ids, is_skewed=description.skewed)
            for summary, column, sample in zip(
                (description.overall, *description.groups.values()), columns, self._samples, strict=True
            )
        ]
        # A single withheld group could be computed from the other groups and the overall summary.
        patient_counts = np.array(
            [
                sample.count_patients(~np.isnan(column))
                for column, sample in zip(columns[1:], self._samples[1:], strict=True)
            ]
        )
        nonempty_indices = np.flatnonzero(patient_counts)
        suppressed_indices = nonempty_indices[find_suppressed_cells(patient_counts[None, nonempty_indices])[0]]
        for group_index in suppressed_indices:
            summaries[1 + group_index] = None
        return NumberCharacteristic(
            name=name,
            unit=unit,
            is_skewed=description.skewed,
            summaries=tuple(summaries),
            missing_count=description.overall.missing,
            comparison=GroupComparison() if len(suppressed_indices) else description.comparison,
        )

    def describe_category(self, name: str, labels: StrArray) -> CategoryCharacteristic:
        labels = pool_rare_labels(labels, self.patient_ids, max_labels=MAX_CATEGORY_LEVELS)
        levels = np.unique(labels[self._column_indices[0]]).tolist()
        levels = sorted(filter(None, levels), key=lambda level: level == POOLED_LABEL)
        return self._count_levels(name, {level: labels == level for level in levels})

    def describe_binary(self, name: str, values: FloatArray, unit: str = "") -> CategoryCharacteristic:
        characteristic = self._count_levels(name, {"yes": np.abs(values) > 0, "no": values == 0})
        yes_counts = characteristic.level_counts["yes"]
        return replace(characteristic, unit=unit, is_binary=True, level_counts={"yes": yes_counts})

    def _count_levels(self, name: str, row_masks: Mapping[str, BoolArray]) -> CategoryCharacteristic:
        if not row_masks:
            return CategoryCharacteristic(name, "", False, {}, len(self._column_indices[0]), GroupComparison())
        # These have a row for each level, and the columns of the table.
        row_counts = np.zeros((len(row_masks), len(self._samples)), dtype=np.int64)
        patient_counts = row_counts.copy()
        for level_index, row_mask in enumerate(row_masks.values()):
            for column_index, sample in enumerate(self._samples):
                cell_mask = row_mask[self._column_indices[column_index]]
                row_counts[level_index, column_index] = np.count_nonzero(cell_mask)
                patient_counts[level_index, column_index] = sample.count_patients(cell_mask)
        recorded_counts = row_counts.sum(axis=0).tolist()
        suppressed_mask = np.hstack(
            [find_suppressed_cells(part) for part in (patient_counts[:, :1], patient_counts[:, 1:])]
        )
        level_counts = {}
        for level_index, level in enumerate(row_masks):
            is_rare_overall = bool(suppressed_mask[level_index, 0])
            cells = []
            for index, recorded_count in enumerate(recorded_counts):
                if suppressed_mask[level_index, index] or is_rare_overall:
                    # Where a level is rare overall, even a count of zero would show which groups its patients are in.
                    is_small = is_small_count(patient_counts[level_index, index]) and (
                        index == 0 or not is_rare_overall
                    )
                    cells.append(LevelCount(None, recorded_count, bool(is_small)))
                else:
                    cells.append(LevelCount(int(row_counts[level_index, index]), recorded_count))
            level_counts[level] = tuple(cells)
        comparison = GroupComparison() if suppressed_mask.any() else compare_counts(row_counts[:, 1:].T)
        missing_count = len(self._column_indices[0]) - recorded_counts[0]
        return CategoryCharacteristic(name, "", False, level_counts, missing_count, comparison)


def _anonymize_summary(
    summary: NumberSummary, values: FloatArray, patient_ids: IntArray, *, is_skewed: bool
) -> NumberSummary | None:
    """Keep only the statistics of `summary` that suit its distribution and describe enough patients."""

    def get_reportable(quantile: float | None) -> float | None:
        return quantile if quantile is not None and is_reportable_quantile(quantile, values, patient_ids) else None

    if not is_reportable(patient_ids[~np.isnan(values)]):
        return None
    if not is_skewed:
        return replace(summary, median=None, lower_quartile=None, upper_quartile=None)
    return replace(
        summary,
        mean=None,
        sd=None,
        median=get_reportable(summary.median),
        lower_quartile=get_reportable(summary.lower_quartile),
        upper_quartile=get_reportable(summary.upper_quartile),
    )

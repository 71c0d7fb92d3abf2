"""The metrics of every method on every split, from which the other analyses start."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from gibleed.analysis.metrics import (
    DoseForecasts,
    EstimateSet,
    JsonObject,
    MetricSet,
    PairedDifferences,
    build_metric_set,
    build_paired_evaluators,
    compare_doses,
    compute_paired_differences,
    convert_to_json,
    evaluate_doses,
    get_dose_forecasts,
)
from gibleed.cohort.cohort import Cohort
from gibleed.disclosure import compute_year_range, count_patients
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.model_selection.predictions import OutcomePredictions, SplitPredictions
from gibleed.study.schema import Study
from gibleed.utils.parallel import run_jobs
from gibleed.utils.typing import IntArray

_Result = TypeVar("_Result")
ByTargetSplitMethod = Mapping[str, Mapping[str, Mapping[str, _Result]]]
# Keyed by the field of ValidationResult, the target, the split and the method.
_KeyedResults = dict[tuple[str, str, str, str], EstimateSet]


@dataclass(frozen=True)
class ValidationResult:
    """Predictions for patients that the models were not fitted to, and their metrics.

    It holds nothing about how the models were fitted, so it serves internal and external validation alike.
    """

    study: Study
    # In order of increasing independence from the training data.
    splits: tuple[SplitPredictions, ...]
    outcome_metrics: ByTargetSplitMethod[MetricSet]
    dose_metrics: ByTargetSplitMethod[MetricSet]
    # The chosen method minus each comparator.
    outcome_differences: ByTargetSplitMethod[PairedDifferences]
    dose_differences: ByTargetSplitMethod[EstimateSet]

    @property
    def primary_split(self) -> SplitPredictions:
        """The most stringent test: the hold-out, or else the internal split, or else cross-validation."""
        return self.splits[-1]

    @property
    def method(self) -> str:
        """The chosen method, with which the others are compared."""
        return self.primary_split.method

    @property
    def seed(self) -> int:
        return self.study.model.seed

    @property
    def outcomes(self) -> list[str]:
        """The outcomes that the chosen method predicts, the primary outcome first."""
        split = self.primary_split
        outcomes = [name for name in split.cohort.outcomes if self.method in split.list_methods(name)]
        return sorted(outcomes, key=lambda name: name != self.study.primary_outcome)

    @property
    def primary_outcome(self) -> str | None:
        """The study's primary outcome or, if that was not evaluated, the first that was; None if there is none."""
        return next(iter(self.outcomes), None)

    @property
    def products(self) -> list[str]:
        """The blood products that the chosen method predicts."""
        split = self.primary_split
        return [name for name in split.cohort.doses if self.method in split.list_methods(name)]

    @property
    def comparators(self) -> list[str]:
        """The other methods and baselines that any split has."""
        methods = dict.fromkeys(method for split in self.splits for method in split.predictions)
        return [method for method in methods if method != self.method]

    @property
    def row_count(self) -> int:
        return sum(split.cohort.row_count for split in self.splits)

    @cached_property
    def patient_count(self) -> int:
        return count_patients(self._concatenate_patient_ids())

    @cached_property
    def has_repeated_patients(self) -> bool:
        return any(has_repeated_patients(split.cohort) for split in self.splits)

    @cached_property
    def site_count(self) -> int:
        site_labels = [
            split.cohort.group_labels["site"] for split in self.splits if "site" in split.cohort.group_labels
        ]
        return len({site for labels in site_labels for site in np.unique(labels).tolist()})

    @cached_property
    def year_range(self) -> tuple[int, int] | None:
        """The first and last year that may be reported, or None if there are no dates."""
        dates = [split.cohort.dates for split in self.splits if split.cohort.dates is not None]
        return compute_year_range(np.concatenate(dates), self._concatenate_patient_ids()) if dates else None

    def get_metrics(self, outcome: str, split: SplitPredictions) -> MetricSet:
        """Return the chosen method's metrics."""
        return self.outcome_metrics[outcome][split.name][split.method]

    def get_differences(self, outcome: str, split: SplitPredictions) -> Mapping[str, PairedDifferences]:
        """Return the chosen method's metrics minus those of each comparator."""
        return self.outcome_differences.get(outcome, {}).get(split.name, {})

    def get_dose_differences(self, product: str, split: SplitPredictions) -> Mapping[str, EstimateSet]:
        """Return the chosen method's errors minus those of each comparator."""
        return self.dose_differences.get(product, {}).get(split.name, {})

    def find_primary_split(self, target: str) -> SplitPredictions:
        """Return the most stringent split in which the outcome or product `target` was recorded."""
        metrics = {**self.outcome_metrics, **self.dose_metrics}[target]
        recorded_splits = [split for split in self.splits if metrics[split.name][split.method].row_count]
        return recorded_splits[-1] if recorded_splits else self.primary_split

    def to_metrics(self) -> JsonObject:
        return {
            "primary_outcome": self.primary_outcome,
            "outcomes": convert_to_json(self.outcome_metrics),
            "doses": convert_to_json(self.dose_metrics),
            "differences": convert_to_json(self.outcome_differences),
            "dose_differences": convert_to_json(self.dose_differences),
        }

    def _concatenate_patient_ids(self) -> IntArray:
        return np.concatenate([split.cohort.patient_ids for split in self.splits])


def evaluate_splits(study: Study, splits: Sequence[SplitPredictions], draws: int | None = None) -> ValidationResult:
    """Evaluate each method on each split, and compare the chosen method with the others.

    `draws` is the number of bootstrap samples, as in `evaluate_risks`.
    """
    jobs: list[Callable[[], _KeyedResults]] = []
    for split in splits:
        outcome_jobs = [
            job
            for outcome in split.cohort.outcomes
            for job in _list_outcome_jobs(split, outcome, study.model.seed, draws)
        ]
        # Consecutive jobs on equally many rows mostly share their bootstrap samples. The largest come first.
        jobs += [job for _, job in sorted(outcome_jobs, key=lambda item: -item[0])]
        for product in split.cohort.doses:
            forecasts = {method: get_dose_forecasts(split, product, method) for method in split.list_methods(product)}
            jobs.append(
                partial(_evaluate_forecasts, (product, split.name), forecasts, split.method, study.model.seed, draws)
            )
    results = {key: result for job_results in run_jobs(jobs) for key, result in job_results.items()}

    tables: dict[str, Any] = {
        field: {} for field in ("outcome_metrics", "dose_metrics", "outcome_differences", "dose_differences")
    }
    for split in splits:
        for target in (*split.cohort.outcomes, *split.cohort.doses):
            for method in split.list_methods(target):
                for field, table in tables.items():
                    if (key := (field, target, split.name, method)) in results:
                        table.setdefault(target, {}).setdefault(split.name, {})[method] = results[key]
    return ValidationResult(study, tuple(splits), **tables)


def _list_outcome_jobs(
    split: SplitPredictions, outcome: str, seed: int, draws: int | None
) -> list[tuple[int, Callable[[], _KeyedResults]]]:
    """Return a job for each group of methods that predict the same rows, with its number of rows."""
    predictions = {method: split.get_outcome_predictions(outcome, method) for method in split.list_methods(outcome)}
    groups: dict[bytes, dict[str, OutcomePredictions]] = {}
    for method, rows in predictions.items():
        groups.setdefault(rows.complete_mask.tobytes(), {})[method] = rows
    chosen = predictions.get(split.method)
    return [
        (mask.count(1), partial(_evaluate_methods, (outcome, split.name), group, split.method, chosen, seed, draws))
        for mask, group in groups.items()
    ]


def _evaluate_methods(
    target_and_split: tuple[str, str],
    predictions: Mapping[str, OutcomePredictions],
    chosen_method: str,
    chosen: OutcomePredictions | None,
    seed: int,
    draws: int | None,
) -> _KeyedResults:
    """Evaluate `predictions`, which have the same complete rows, and compare `chosen` with each."""
    results: _KeyedResults = {}
    first = next(iter(predictions.values()))
    outcome = ObservedOutcome(first.observed[first.complete_mask], first.patient_ids[first.complete_mask])
    chosen_evaluator = None
    if chosen and chosen.complete_mask[first.complete_mask].all():
        chosen_evaluator = chosen.select_rows(first.complete_mask).build_evaluator(seed, draws, outcome=outcome)
    for method, rows in predictions.items():
        if method == chosen_method and chosen_evaluator:
            evaluator = chosen_evaluator
        else:
            evaluator = rows.drop_missing().build_evaluator(seed, draws, outcome=outcome)
        results["outcome_metrics", *target_and_split, method] = build_metric_set(evaluator.compute_metrics(), evaluator)
        if chosen and method != chosen_method:
            pair = (
                (chosen_evaluator, evaluator)
                if chosen_evaluator
                else build_paired_evaluators(chosen, rows, seed, draws)
            )
            results["outcome_differences", *target_and_split, method] = compute_paired_differences(*pair)
    return results


def _evaluate_forecasts(
    target_and_split: tuple[str, str],
    forecasts: Mapping[str, DoseForecasts],
    chosen_method: str,
    seed: int,
    draws: int | None,
) -> _KeyedResults:
    results: _KeyedResults = {}
    for method, rows in forecasts.items():
        results["dose_metrics", *target_and_split, method] = evaluate_doses(rows, seed, draws)
        if method != chosen_method:
            results["dose_differences", *target_and_split, method] = compare_doses(
                forecasts[chosen_method], rows, seed, draws
            )
    return results


def has_repeated_patients(cohort: Cohort) -> bool:
    """Return whether any patient has more than one row."""
    return count_patients(cohort.patient_ids) < cohort.row_count


def sample_row_indices(row_count: int, max_row_count: int) -> IntArray:
    """Return every row index or, if there are too many, a fixed random sample of them in ascending order."""
    if row_count <= max_row_count:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, max_row_count, replace=False))

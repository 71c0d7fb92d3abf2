"""Performance by subgroup, and by hospital with a random-effects summary (internal-external cross-validation)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gibleed.analysis.characteristics import get_category_labels
from gibleed.analysis.metrics import JsonObject, MetricSet, convert_to_json
from gibleed.analysis.partitions import evaluate_partition
from gibleed.analysis.subgroup_differences import SubgroupDifference, adjust_differences, compare_levels
from gibleed.analysis.validation import ValidationResult
from gibleed.cohort.cohort import Cohort
from gibleed.disclosure import POOLED_LABEL, count_patients, count_patients_by_code, pool_rare_labels
from gibleed.evaluation.meta_analysis import PooledEstimate, pool_sites
from gibleed.io.parsers.categories import UNKNOWN_LABEL
from gibleed.methods.fitting import ModelFit
from gibleed.model_selection.cross_validation import TrainingResult
from gibleed.model_selection.predictions import (
    OutcomePredictions,
    PredictionColumns,
    SplitPredictions,
    build_outcome_predictions,
    drop_ranking_columns,
)
from gibleed.model_selection.refitting import FitRequest, build_outcome_training_data, predict_fold_risks, start_fitting
from gibleed.model_selection.splits import MIN_VALIDATION_PATIENTS
from gibleed.utils.parallel import ProgressCallback, run_jobs
from gibleed.utils.typing import BoolArray, IntArray, StrArray

MAX_SUBGROUP_LEVELS = 12
# Sites with fewer patients who had the outcome are pooled.
MIN_SITE_EVENTS = 20
_AGE_GROUPS = ("under 50", "50 to 64", "65 to 79", "80 or over")
_AGE_BOUNDARIES = (50, 65, 80)


@dataclass(frozen=True)
class SubgroupResult:
    """Metrics of one outcome on one split, for the rows where `variable` equals `level`."""

    outcome: str
    split: str
    variable: str
    level: str
    metrics: MetricSet
    # From the largest level of `variable`, with unadjusted P values.
    differences: tuple[SubgroupDifference, ...] = ()


@dataclass(frozen=True)
class SiteMetrics:
    """Metrics of one outcome in each hospital."""

    # The sites with at least MIN_SITE_EVENTS events, the largest first.
    large_sites: Mapping[str, MetricSet]
    # The other sites together, if there are any.
    small_sites: MetricSet | None
    small_site_count: int
    # The random-effects summary of the large sites, by metric.
    pooled: Mapping[str, PooledEstimate]

    def to_json(self) -> JsonObject:
        small = None if self.small_sites is None else {"sites": self.small_site_count, **self.small_sites.to_json()}
        return {"each": convert_to_json(self.large_sites), "small": small, "pooled": convert_to_json(self.pooled)}


@dataclass(frozen=True)
class SiteDesign:
    """How hospitals were held out in turn."""

    refit_count: int
    # Whether there is a hold-out or an internal split, which the refits did not use.
    has_reserved_rows: bool
    # Whether the final model predicted hospitals that are only in the hold-out.
    has_holdout_sites: bool


@dataclass(frozen=True)
class SiteResult:
    """Performance by hospital."""

    outcomes: Mapping[str, SiteMetrics]
    # These two are set if each hospital was predicted by a model that was not fitted to it.
    design: SiteDesign | None = None
    predictions: PredictionColumns | None = None
    # False if hospitals were to be held out in turn, but none could be.
    is_estimable: bool = True


def compute_subgroup_metrics(splits: Sequence[SplitPredictions], outcomes: Sequence[str]) -> list[SubgroupResult]:
    """Compute metrics with analytic intervals by sex, age, cause, site, period and the study's own subgroups."""
    row_masks = {
        split.name: {
            variable: {level: labels == level for level in list_levels(labels)}
            for variable, labels in label_subgroups(split.cohort).items()
        }
        for split in splits
    }
    jobs = [
        partial(_evaluate_subgroups, outcome, split.name, split.get_outcome_predictions(outcome), row_masks[split.name])
        for outcome in outcomes
        for split in splits
    ]
    return [result for results in run_jobs(jobs) for result in results]


def compare_subgroups(results: Sequence[SubgroupResult], validation: ValidationResult) -> list[SubgroupDifference]:
    """Collect the differences of `results` on each outcome's most stringent split, and adjust their P values.

    The tests of the primary outcome are one family for Holm's adjustment, and those of all other outcomes are another.
    """
    split_names = {outcome: validation.find_primary_split(outcome).name for outcome in validation.outcomes}
    families: tuple[list[SubgroupDifference], ...] = ([], [])
    for result in results:
        if result.split == split_names[result.outcome]:
            families[result.outcome != validation.primary_outcome].extend(result.differences)
    return [difference for family in families for difference in adjust_differences(family)]


def convert_subgroups_to_json(results: Sequence[SubgroupResult], validation: ValidationResult) -> JsonObject:
    """Nest `results` by outcome, split, variable and level. A split with no subgroups has an empty entry."""
    nested: JsonObject = {outcome: {split.name: {} for split in validation.splits} for outcome in validation.outcomes}
    for result in results:
        nested[result.outcome][result.split].setdefault(result.variable, {})[result.level] = result.metrics.to_json()
    return nested


def label_subgroups(cohort: Cohort) -> dict[str, StrArray]:
    """Return each row's level of every grouping variable that has at least two reportable levels."""
    patients = cohort.patients
    labels = {}
    if "sex" in patients.levels:
        labels["sex"] = get_category_labels(patients, "sex", UNKNOWN_LABEL)
    ages = patients.get_column("age")
    age_groups = np.array(_AGE_GROUPS)[np.searchsorted(_AGE_BOUNDARIES, ages, side="right")]
    labels["age"] = np.where(np.isnan(ages), UNKNOWN_LABEL, age_groups)
    labels |= {variable: levels for variable, levels in cohort.group_labels.items() if variable not in labels}
    pooled_labels = {
        variable: pool_rare_labels(levels, cohort.patient_ids, max_labels=MAX_SUBGROUP_LEVELS)
        for variable, levels in labels.items()
    }
    return {variable: levels for variable, levels in pooled_labels.items() if len(list_levels(levels)) > 1}


def list_levels(labels: StrArray) -> list[str]:
    """List the distinct non-empty labels: age groups by age, and pooled or unknown levels last."""

    def get_sort_key(level: str) -> tuple[bool, int, str]:
        return level in (POOLED_LABEL, UNKNOWN_LABEL), _AGE_GROUPS.index(level) if level in _AGE_GROUPS else 0, level

    return sorted(np.unique(labels[labels != ""]).tolist(), key=get_sort_key)


def _evaluate_subgroups(
    outcome: str, split_name: str, predictions: OutcomePredictions, row_masks: Mapping[str, Mapping[str, BoolArray]]
) -> list[SubgroupResult]:
    results = []
    for variable, level_masks in row_masks.items():
        groups = {level: predictions.select_rows(row_mask).build_evaluator() for level, row_mask in level_masks.items()}
        differences = compare_levels(outcome, split_name, variable, groups)
        for level, metrics in zip(groups, evaluate_partition(list(groups.values())), strict=True):
            level_differences = tuple(difference for difference in differences if difference.level == level)
            results.append(SubgroupResult(outcome, split_name, variable, level, metrics, level_differences))
    return results


def start_site_cross_validation(
    training_result: TrainingResult, validation: ValidationResult, progress: ProgressCallback
) -> Callable[[], SiteResult | None]:
    """Start to refit the chosen method without each hospital in turn, and return a function that waits for the result.

    The result is None if this does not apply to the study.
    """
    cohort = training_result.loaded_cohort.cohort
    sites = cohort.group_labels.get("site")
    max_refit_count = validation.study.validation.site_refits
    if sites is None or len(np.unique(sites)) < 2 or not validation.outcomes or not max_refit_count:
        return lambda: None
    development_indices = training_result.split_indices.development_indices
    folds = build_site_folds(cohort, development_indices, validation.outcomes[0], max_refit_count)
    training_data = build_outcome_training_data(training_result.loaded_cohort)
    requests = [FitRequest(training_data, validation.method, train_indices) for train_indices, _ in folds]
    return partial(
        _evaluate_site_refits, training_result, validation, folds, start_fitting(requests, "Sites", progress)
    )


def _evaluate_site_refits(
    training_result: TrainingResult,
    validation: ValidationResult,
    folds: Sequence[tuple[IntArray, IntArray]],
    fits: Iterable[ModelFit],
) -> SiteResult:
    cohort = training_result.loaded_cohort.cohort
    split_indices = training_result.split_indices
    sites = cohort.group_labels["site"]
    models = [(fit.model, test_indices) for fit, (_, test_indices) in zip(fits, folds, strict=True)]

    # The final model was not fitted to a hospital that is only in the hold-out, so that one needs no refit.
    holdout_indices = split_indices.holdout_indices
    new_site_indices = holdout_indices[~np.isin(sites[holdout_indices], sites[split_indices.development_indices])]
    if len(new_site_indices):
        models.append((training_result.chosen_fit.model, new_site_indices))
    if not models:
        return SiteResult({}, is_estimable=False)
    columns, _ = predict_fold_risks(models, cohort)
    return SiteResult(
        outcomes=evaluate_by_site(cohort, columns, validation.outcomes),
        design=SiteDesign(
            refit_count=len(folds),
            has_reserved_rows=bool(len(holdout_indices) + len(split_indices.internal_indices)),
            has_holdout_sites=bool(len(new_site_indices)),
        ),
        predictions={"row": cohort.row_numbers, "site": sites, **drop_ranking_columns(columns), **cohort.outcomes},
    )


def build_site_folds(
    cohort: Cohort, development_indices: IntArray, outcome: str, max_fold_count: int
) -> list[tuple[IntArray, IntArray]]:
    """Return the training and test rows of each refit, with no site or patient on both sides.

    Small sites are held out together, and so are others if there are more sites than `max_fold_count`.
    """
    site_names, site_codes = np.unique(cohort.group_labels["site"][development_indices], return_inverse=True)
    patient_ids = cohort.patient_ids[development_indices]
    event_mask = cohort.outcomes[outcome][development_indices] == 1
    event_counts = count_patients_by_code(site_codes[event_mask], patient_ids[event_mask], len(site_names))
    small_site_mask = event_counts < MIN_SITE_EVENTS
    # If every site is small, one cluster of them all would leave nothing to train on.
    cluster_codes = site_codes
    if not small_site_mask.all():
        site_clusters = np.where(small_site_mask, len(site_names), np.arange(len(site_names)))
        cluster_codes = np.unique(site_clusters, return_inverse=True)[1][site_codes]

    # Assign each cluster, the largest first, to the fold with the fewest rows so far.
    cluster_sizes = np.bincount(cluster_codes)
    fold_sizes = np.zeros(min(max_fold_count, len(cluster_sizes)))
    cluster_folds = np.zeros(len(cluster_sizes), dtype=int)
    for cluster in np.argsort(-cluster_sizes, kind="stable"):
        cluster_folds[cluster] = fold_sizes.argmin()
        fold_sizes[cluster_folds[cluster]] += cluster_sizes[cluster]

    folds = []
    for fold_index in range(len(fold_sizes)):
        test_mask = cluster_folds[cluster_codes] == fold_index
        train_indices = development_indices[~np.isin(patient_ids, patient_ids[test_mask])]
        if count_patients(cohort.patient_ids[train_indices]) >= MIN_VALIDATION_PATIENTS:
            folds.append((train_indices, development_indices[test_mask]))
    return folds


def evaluate_by_site(cohort: Cohort, columns: PredictionColumns, outcomes: Sequence[str]) -> dict[str, SiteMetrics]:
    """Evaluate the predictions in `columns` in each hospital. A row with no prediction has a risk of NaN."""
    sites = cohort.group_labels["site"]
    return {
        outcome: _evaluate_sites(build_outcome_predictions(cohort, columns, outcome), sites) for outcome in outcomes
    }


def _evaluate_sites(predictions: OutcomePredictions, sites: StrArray) -> SiteMetrics:
    sites = sites[predictions.complete_mask]
    predictions = predictions.drop_missing()
    site_names, site_codes = np.unique(sites, return_inverse=True)
    event_mask = predictions.observed == 1
    event_counts = count_patients_by_code(site_codes[event_mask], predictions.patient_ids[event_mask], len(site_names))
    small_site_mask = event_counts < MIN_SITE_EVENTS
    small_row_mask = small_site_mask[site_codes]
    # One model predicted each large site, so a constant model in another fold does not affect its ranking.
    ranked_by_risk = replace(predictions, ranking=predictions.risk)
    large_site_rows = predictions.select_rows(~small_row_mask)
    large_sites = {
        str(site_names[code]): ranked_by_risk.select_rows(site_codes == code)
        for code in np.argsort(-np.bincount(site_codes), kind="stable")
        if not small_site_mask[code]
    }
    small_site_groups = [predictions.select_rows(small_row_mask)] if small_site_mask.any() else []
    metrics = evaluate_partition([rows.build_evaluator() for rows in (*large_sites.values(), *small_site_groups)])
    return SiteMetrics(
        large_sites=dict(zip(large_sites, metrics, strict=False)),
        small_sites=metrics[-1] if small_site_groups else None,
        small_site_count=int(small_site_mask.sum()),
        pooled=pool_sites(
            large_site_rows.observed,
            large_site_rows.risk,
            sites[~small_row_mask],
            patient_ids=large_site_rows.patient_ids,
        ),
    )

"""Ranking the published scores on the same patients, in the whole cohort and in each hospital."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gibleed.analysis.metrics import JsonObject, MetricSet, convert_to_json, withhold_estimates
from gibleed.analysis.validation import ValidationResult
from gibleed.disclosure import MIN_GROUP_PATIENTS, count_patients_by_code, is_small_count
from gibleed.model_selection.predictions import SMALL_CLASS_REASON, OutcomePredictions
from gibleed.utils.parallel import run_jobs
from gibleed.utils.typing import BoolArray, StrArray

# A score is ranked only if the common rows remain at least this fraction of the first score's.
MIN_COMMON_FRACTION = 0.5
# The reference score is taken first only if it has at least this fraction of the rows of the best-recorded score.
_MIN_REFERENCE_FRACTION = 0.25


@dataclass(frozen=True)
class ScoreRanking:
    """The AUROC of each score for one outcome. Each MetricSet has `auroc` and, but for the first, `auroc_difference`.

    The difference is the score's AUROC minus that of the first ranked score, on the same rows.
    """

    # On the rows where all of them are known, the highest AUROC first. Empty if no score can be evaluated.
    ranked: Mapping[str, MetricSet]
    # The scores that would have left too few common rows, each on the rows that it shares with the first.
    unranked: Mapping[str, MetricSet]

    def withhold_event_counts(self) -> "ScoreRanking":
        """Return the same ranking with every `event_count` set to None."""
        ranked, unranked = (
            {score: replace(metrics, event_count=None) for score, metrics in scores.items()}
            for scores in (self.ranked, self.unranked)
        )
        return ScoreRanking(ranked, unranked)

    def to_json(self) -> JsonObject:
        return {"ranked": convert_to_json(self.ranked), "not_ranked": convert_to_json(self.unranked)}


@dataclass(frozen=True)
class SiteRankings:
    """The ranking for one outcome in each hospital."""

    # The largest site first.
    sites: Mapping[str, ScoreRanking]
    # The sites with too few patients to describe, together.
    small_sites: ScoreRanking | None
    small_site_count: int

    def to_json(self) -> JsonObject:
        small = None if self.small_sites is None else {"sites": self.small_site_count, **self.small_sites.to_json()}
        return {"each": convert_to_json(self.sites), "small": small}


def rank_scores(validation: ValidationResult) -> dict[str, ScoreRanking]:
    """Rank the scores for each outcome that has any, the primary outcome first."""
    row_mask = np.ones(validation.row_count, dtype=bool)
    return {
        outcome: rank_predictions(predictions, validation.method, row_mask)
        for outcome, predictions in _collect_predictions(validation).items()
    }


def rank_scores_by_site(validation: ValidationResult) -> dict[str, SiteRankings]:
    """Rank the scores within each hospital, by outcome. The result is empty unless there are several hospitals."""
    if validation.site_count < 2:
        return {}
    sites = validation.primary_split.cohort.group_labels["site"]
    predictions = _collect_predictions(validation)
    results = run_jobs(partial(_rank_sites, scores, validation.method, sites) for scores in predictions.values())
    return dict(zip(predictions, results, strict=True))


def rank_predictions(
    predictions: Mapping[str, OutcomePredictions], reference: str, row_mask: BoolArray
) -> ScoreRanking:
    """Rank the scores in `predictions` on the rows of `row_mask` that they have in common.

    The common rows start as those of `reference`. The other scores then join, the best recorded first, unless one would
    leave too few. The choice depends on which values are missing, and never on the AUROCs.
    """
    known_masks = {score: rows.complete_mask & row_mask for score, rows in predictions.items()}
    usable_scores = [score for score, mask in known_masks.items() if _is_rankable(predictions[score], mask)]
    if not usable_scores:
        return ScoreRanking({}, {})
    usable_scores.sort(key=lambda score: -known_masks[score].sum())
    min_reference_count = _MIN_REFERENCE_FRACTION * known_masks[usable_scores[0]].sum()
    usable_scores.sort(key=lambda score: score != reference or known_masks[score].sum() < min_reference_count)

    common_mask = known_masks[usable_scores[0]]
    min_common_count = MIN_COMMON_FRACTION * common_mask.sum()
    ranked_scores: list[str] = []
    for score in usable_scores:
        reduced_mask = common_mask & known_masks[score]
        if reduced_mask.sum() >= min_common_count and all(
            _is_rankable(predictions[candidate], reduced_mask) for candidate in (*ranked_scores, score)
        ):
            common_mask = reduced_mask
            ranked_scores.append(score)

    metrics = {score: _evaluate_score(predictions[score].select_rows(common_mask)) for score in ranked_scores}
    best_score, *other_scores = sorted(metrics, key=lambda score: -(metrics[score]["auroc"].estimate or 0))

    def compare_with_best(score: str, shared_mask: BoolArray) -> MetricSet:
        return _evaluate_score(*(predictions[name].select_rows(shared_mask) for name in (score, best_score)))

    return ScoreRanking(
        ranked={best_score: metrics[best_score]}
        | {score: compare_with_best(score, common_mask) for score in other_scores},
        unranked={
            score: compare_with_best(score, mask & known_masks[best_score])
            for score, mask in known_masks.items()
            if score not in ranked_scores
        },
    )


def _collect_predictions(validation: ValidationResult) -> dict[str, dict[str, OutcomePredictions]]:
    """Return the predictions by outcome and score. A score's points do not depend on the fold, so folds are dropped."""
    split = validation.primary_split
    outcomes = sorted(validation.outcome_metrics, key=lambda outcome: outcome != validation.study.primary_outcome)
    return {
        outcome: {
            score: replace(split.get_outcome_predictions(outcome, score), folds=())
            for score in split.list_methods(outcome)
        }
        for outcome in outcomes
    }


def _is_rankable(predictions: OutcomePredictions, row_mask: BoolArray) -> bool:
    rows = predictions.select_rows(row_mask)
    return 0 < rows.observed.sum() < len(rows.observed) and not rows.has_small_class and bool(np.ptp(rows.ranking))


def _evaluate_score(*predictions: OutcomePredictions) -> MetricSet:
    """Estimate the AUROC of the first of `predictions`, and its difference from the second if there is one."""
    rows = predictions[0]
    evaluator = rows.build_evaluator()
    estimates = {"auroc": evaluator.auroc.estimate}
    for best_rows in predictions[1:]:
        best_evaluator = best_rows.build_evaluator(outcome=evaluator.outcome)
        estimates["auroc_difference"] = evaluator.compute_auroc_difference(best_evaluator).estimate
    if rows.has_small_class:
        return MetricSet(withhold_estimates(estimates, SMALL_CLASS_REASON), len(rows.observed), event_count=None)
    return MetricSet(estimates, len(rows.observed), int(rows.observed.sum()))


def _rank_sites(predictions: Mapping[str, OutcomePredictions], reference: str, sites: StrArray) -> SiteRankings:
    rows = next(iter(predictions.values()))
    site_names, site_codes = np.unique(sites, return_inverse=True)
    class_counts = [
        count_patients_by_code(site_codes[class_mask], rows.patient_ids[class_mask], len(site_names))
        for class_mask in (rows.observed == 0, rows.observed == 1)
    ]
    minority_counts = np.minimum(*class_counts)
    small_site_mask = minority_counts < MIN_GROUP_PATIENTS
    small_row_mask = small_site_mask[site_codes]
    rankings = {
        code: rank_predictions(predictions, reference, site_codes == code)
        for code in np.argsort(-np.bincount(site_codes), kind="stable")
        if not small_site_mask[code]
    }
    # Subtraction from the total would give the events of the small sites.
    if rankings and any(is_small_count(counts[small_site_mask].sum()) for counts in class_counts):
        smallest_code = min(rankings, key=lambda code: minority_counts[code])
        rankings[smallest_code] = rankings[smallest_code].withhold_event_counts()
    return SiteRankings(
        sites={str(site_names[code]): ranking for code, ranking in rankings.items()},
        small_sites=rank_predictions(predictions, reference, small_row_mask) if small_site_mask.any() else None,
        small_site_count=int(small_site_mask.sum()),
    )

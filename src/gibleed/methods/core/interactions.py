"""Selecting pairwise interactions.

`screen_interactions` accepts pairs whose Friedman H is large and stable across the inner folds' pilot models, after a
cheap first stage, `PairShortlister`.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, ndtri

from gibleed.methods.core.cumulative_logit import LogitSolution, RegressionData, fit_cumulative_logit
from gibleed.methods.core.gam import CrossValidatedGam, GamFit
from gibleed.methods.core.pair_shortlist import PairShortlister
from gibleed.methods.core.preprocessing import PreprocessedTarget
from gibleed.methods.core.spline_basis import FeaturePair
from gibleed.methods.sampling import subsample_rows
from gibleed.utils.typing import FloatArray, IntArray

# A pair passes the screen if its median H exceeds MIN_MEDIAN_H, and it ranks at most MAX_STABLE_RANK in at least
# MIN_STABLE_FOLDS folds.
MIN_MEDIAN_H = 0.10
MAX_STABLE_RANK = 5
MIN_STABLE_FOLDS = 4
MAX_PAIR_CORRELATION = 0.9
CAUSE_VARIABLES = ("cause", "suspected_cause")
_MAX_SCREEN_FEATURES = 50
_MAX_SCREEN_ROWS = 20_000
# The probability that one fold's pilot model selects any pair in additive data. MIN_STABLE_FOLDS must then agree.
_FAMILYWISE_ERROR_RATE = 0.25
_PILOT_PRODUCT_VARIANCE = 100.0


@dataclass(frozen=True)
class PairScreenRecord:
    """The interaction screen's result for one shortlisted pair. The field names are keys of metrics.json."""

    inputs: tuple[str, str]
    # The paired level of each categorical input; None for other inputs.
    levels: tuple[str | None, str | None]
    features: tuple[int, int]
    # Friedman's H in each inner fold.
    strengths: tuple[float, ...]
    # The rank of H in each inner fold; None where the pair failed the score test.
    ranks: tuple[int | None, ...]
    passed: bool


@dataclass(frozen=True)
class InteractionScreen:
    """The records of the shortlisted pairs: those that passed first, then by decreasing strength."""

    records: tuple[PairScreenRecord, ...] = ()

    @property
    def pairs(self) -> list[FeaturePair]:
        """The pairs that passed."""
        return [record.features for record in self.records if record.passed]


def screen_interactions(gam: CrossValidatedGam, *, include_all_indicators: bool) -> InteractionScreen:
    """Screen pairs of a number with another number, a cause or, if `include_all_indicators`, any level or yes/no."""
    data = gam.data
    target_data = data.target_data
    if not target_data.settings.interactions:
        return InteractionScreen()
    feature_indices = _select_features(gam, include_all_indicators)
    if len(feature_indices) < 2:
        return InteractionScreen()
    # Of shape (n_screened_features, n_rows).
    ranks = np.array([gam.fitter.basis.terms[index].compute_ranks(data.features) for index in feature_indices])
    candidates = _list_candidates(data, feature_indices, ranks)
    if not len(candidates):
        return InteractionScreen()
    critical_z = -ndtri(_FAMILYWISE_ERROR_RATE / (2 * len(candidates)))
    # Every pair has a number, and listing that first leaves the shortlister fewer distinct first members.
    is_first_number = np.array(data.numeric_mask)[feature_indices[candidates[:, :1]]]
    shortlister = PairShortlister(ranks.T, np.where(is_first_number, candidates, candidates[:, ::-1]))
    shortlist_counts: Counter[FeaturePair] = Counter()
    fold_strengths = []
    for fold_fit, (train_indices, _) in zip(gam.fold_fits, target_data.split_folds(), strict=True):
        row_indices = subsample_rows(train_indices, _MAX_SCREEN_ROWS)
        regression_data = RegressionData(
            gam.design[row_indices],
            target_data.observed[row_indices].astype(np.int64),
            target_data.row_weights[row_indices],
        )
        risks = expit(fold_fit.predict_log_odds(regression_data.design))
        shortlist_indices = shortlister.select_pairs(
            row_indices, observed=target_data.observed[row_indices], risks=risks, weights=regression_data.weights
        )
        shortlist = candidates[shortlist_indices]
        pairs = [(first, second) for first, second in feature_indices[shortlist].tolist()]
        shortlist_counts.update(pairs)
        centered_ranks = ranks[shortlist.T].take(row_indices, axis=2)
        centered_ranks -= centered_ranks.mean(axis=2, keepdims=True)
        products = (centered_ranks[0] * centered_ranks[1]).T
        sample_fraction = len(row_indices) / len(train_indices)
        selected_indices = _select_forward(
            *_compute_score_statistics(fold_fit, regression_data, risks, products, sample_fraction), critical_z
        )
        selected_pairs = [pairs[index] for index in selected_indices]
        fold_strengths.append(
            _compute_friedman_h(gam, fold_fit, regression_data, products[:, selected_indices], selected_pairs)
        )
    reported_pairs = {pair for strengths in fold_strengths for pair in strengths}
    reported_pairs |= {pair for pair, _ in shortlist_counts.most_common(MAX_STABLE_RANK)}
    records = [_build_record(data, pair, fold_strengths) for pair in sorted(reported_pairs)]
    return InteractionScreen(tuple(sorted(records, key=lambda record: (not record.passed, -sum(record.strengths)))))


def _select_features(gam: CrossValidatedGam, include_all_indicators: bool) -> IntArray:
    """Return the indices of the eligible features or, of more than _MAX_SCREEN_FEATURES, the strongest."""
    data = gam.data
    inputs = data.target_data.inputs
    varying_mask = np.ptp(data.features, axis=0) > 0
    eligible_indices = np.array(
        [
            index
            for index, feature in enumerate(data.preprocessor.encoding.features)
            if varying_mask[index]
            and (feature.kind == "number" or include_all_indicators or inputs[feature.input].name in CAUSE_VARIABLES)
            # The two levels of a binary category are collinear.
            and not (feature.kind == "level" and feature.level == 0 and len(inputs[feature.input].levels) == 2)
        ],
        dtype=np.int64,
    )
    if len(eligible_indices) <= _MAX_SCREEN_FEATURES:
        return eligible_indices
    descending_order = np.argsort(-gam.compute_term_strengths()[eligible_indices], kind="stable")
    return np.sort(eligible_indices[descending_order[:_MAX_SCREEN_FEATURES]])


def _list_candidates(data: PreprocessedTarget, feature_indices: IntArray, ranks: FloatArray) -> IntArray:
    """Return the candidate pairs, as positions within `feature_indices`, whose `ranks` are one row each."""
    # A number that is recorded as one value has constant ranks even if its imputed values vary.
    varying_mask = np.ptp(ranks, axis=1) > 0
    numeric_mask = np.array(data.numeric_mask)[feature_indices]
    with np.errstate(invalid="ignore", divide="ignore"):
        candidate_mask = np.abs(np.corrcoef(ranks)) <= MAX_PAIR_CORRELATION
    candidate_mask &= (numeric_mask[:, None] | numeric_mask) & varying_mask[:, None] & varying_mask
    candidates = np.argwhere(np.triu(candidate_mask, k=1))
    if excluded_pairs := data.target_data.excluded_pairs:
        input_names = (frozenset(data.get_input_names(pair)) for pair in feature_indices[candidates].tolist())
        return candidates[[names not in excluded_pairs for names in input_names]]
    return candidates


def _compute_score_statistics(
    fit: GamFit, data: RegressionData, risks: FloatArray, products: FloatArray, sample_fraction: float
) -> tuple[FloatArray, FloatArray]:
    """Compute the gradient and information of `products`, less what the main effects could absorb without bounds.

    `data` holds `sample_fraction` of the rows of `fit`, whose predictions are `risks`. The projection on the main
    effects uses the fit's information from an earlier step, whose error has only a second-order effect on the result.
    """
    posterior = fit.posterior
    curvatures = data.weights * risks * (1 - risks)
    mean_weights = curvatures / max(curvatures.sum(), 1e-300)
    products = products - mean_weights @ products
    cross_information = (products.T * curvatures @ data.design).T / sample_fraction
    projection = posterior.multiply_covariance(cross_information)
    # The prior's precision times `projection`.
    penalty_gradients = cross_information - posterior.information.multiply_vectors(projection)
    residual_products = products - data.design @ projection
    residual_products -= mean_weights @ residual_products
    gradient = data.weights * (data.levels - risks) @ residual_products
    gradient += (fit.solution.coefficients - posterior.prior.mean) @ penalty_gradients
    return gradient, residual_products.T * curvatures @ residual_products + projection.T @ penalty_gradients


def _select_forward(gradient: FloatArray, information: FloatArray, critical_z: float) -> list[int]:
    """Select coefficients by forward score tests."""
    # Below this, the remaining information is rounding error: the column is a combination of selected ones.
    min_information = np.maximum(1e-9 * np.diag(information), 1e-6)
    selected_indices: list[int] = []
    for _ in range(len(gradient)):
        remaining_information = np.diag(information)
        variances = np.where(remaining_information > min_information, remaining_information, np.inf)
        z_statistics = np.abs(gradient) / np.sqrt(variances)
        best_index = int(np.argmax(z_statistics))
        if z_statistics[best_index] < critical_z:
            break
        selected_indices.append(best_index)
        slopes = information[best_index] / information[best_index, best_index]
        gradient = gradient - slopes * gradient[best_index]
        information = information - np.outer(slopes, information[best_index])
    return selected_indices


def _compute_friedman_h(
    gam: CrossValidatedGam, fit: GamFit, data: RegressionData, products: FloatArray, pairs: list[FeaturePair]
) -> dict[FeaturePair, float]:
    """Compute each pair's Friedman H, on the log-odds scale, in the pilot model that adds their `products` to `fit`.

    H is a ratio, so two irrelevant features can score near 1 by chance, and the folds overlap too much for stability
    to reveal that. `pairs` must therefore have passed a score test that is corrected for all the candidates.
    """
    if not pairs:
        return {}
    pilot_prior = fit.posterior.prior.append_coefficients(len(pairs), _PILOT_PRODUCT_VARIANCE)
    pilot_data = replace(data, design=np.hstack([data.design, products]))
    start = LogitSolution(np.concatenate([fit.solution.coefficients, np.zeros(len(pairs))]), fit.solution.cutpoints)
    coefficients = fit_cumulative_logit(pilot_data, pilot_prior, start).coefficients
    term_slices = gam.fitter.basis.term_slices
    strengths = {}
    for pair, interaction in zip(pairs, (products * coefficients[-len(pairs) :]).T, strict=True):
        # With centered ranks, the pair's partial dependence is its two main effects plus its product.
        main_effects = sum(data.design[:, term_slices[term]] @ coefficients[term_slices[term]] for term in pair)
        strengths[pair] = float(interaction.std() / (interaction + main_effects).std())
    return strengths


def _build_record(
    data: PreprocessedTarget, pair: FeaturePair, fold_strengths: list[dict[FeaturePair, float]]
) -> PairScreenRecord:
    strengths = tuple(fold.get(pair, 0.0) for fold in fold_strengths)
    ranks = tuple(
        1 + sum(strength > fold[pair] for strength in fold.values()) if pair in fold else None
        for fold in fold_strengths
    )
    is_stable = sum(rank is not None and rank <= MAX_STABLE_RANK for rank in ranks) >= MIN_STABLE_FOLDS
    first_level, second_level = (
        data.target_data.inputs[feature.input].levels[feature.level] if feature.kind == "level" else None
        for feature in (data.preprocessor.encoding.features[index] for index in pair)
    )
    return PairScreenRecord(
        inputs=data.get_input_names(pair),
        levels=(first_level, second_level),
        features=pair,
        strengths=strengths,
        ranks=ranks,
        passed=bool(is_stable and np.median(strengths) > MIN_MEDIAN_H),
    )

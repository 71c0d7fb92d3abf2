"""Many logistic regressions with one or two coefficients at once. A report needs thousands of them."""

import numpy as np

from gibleed.utils.typing import FloatArray

_MAX_ITERATION_COUNT = 100
# Convergence is quadratic, so the error after a step of this size is about its square.
_STEP_TOLERANCE = 1e-5
_MIN_INFORMATION = 1e-12
_MAX_EXPONENT = 700


def fit_logistic_models(
    event_counts: FloatArray,
    designs: FloatArray,
    initial_coefficients: FloatArray,
    *,
    offsets: FloatArray | float = 0.0,
    row_counts: FloatArray | float = 1.0,
) -> FloatArray:
    """Fit logit P(event) = offset + coefficients @ design for each model, by Newton's method with step halving.

    Parameters
    ----------
    event_counts, row_counts, offsets : ndarray or float, broadcastable to (n_models, n_points)
        The numbers of events and of rows at each point, and its offset.
    designs : ndarray of shape (n_models, n_coefficients, n_points)
    initial_coefficients : ndarray of shape (n_models, n_coefficients)

    Returns
    -------
    ndarray of shape (n_models, n_coefficients)
        NaN for a model that does not converge.
    """

    def compute_log_odds(coefficients: FloatArray) -> FloatArray:
        return np.einsum("mc,mcp->mp", coefficients, designs) + offsets

    def compute_losses(coefficients: FloatArray) -> FloatArray:
        log_odds = compute_log_odds(coefficients)
        softplus = np.log1p(np.exp(-np.abs(log_odds))) + np.maximum(log_odds, 0)
        return np.sum(row_counts * softplus - event_counts * log_odds, axis=1)

    coefficients = initial_coefficients.copy()
    max_magnitudes = np.maximum(designs.max(axis=2), -designs.min(axis=2))
    failed_mask = np.zeros(len(designs), dtype=bool)
    for _ in range(_MAX_ITERATION_COUNT):
        expected_counts, information = compute_expected_counts(designs, compute_log_odds(coefficients), row_counts)
        gradients = np.vecdot(designs, (event_counts - expected_counts)[:, None])
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        failed_mask |= eigenvalues[:, 0] < _MIN_INFORMATION
        eigenvalues[failed_mask] = np.inf
        steps = np.matvec(eigenvectors, np.vecmat(gradients, eigenvectors) / eigenvalues)
        unconverged_mask = np.abs(steps).max(axis=1) >= _STEP_TOLERANCE
        # A Newton step that moves no log-odds by more than 1.79 lowers the loss, which is costly to compute.
        losses = None
        while (long_step_mask := np.vecdot(np.abs(steps), max_magnitudes) > 1.75).any():
            losses = compute_losses(coefficients) if losses is None else losses
            worse_mask = long_step_mask & (compute_losses(coefficients + steps) > losses * (1 + 1e-12))
            if not worse_mask.any():
                break
            steps[worse_mask] /= 2
        coefficients += steps
        if not unconverged_mask.any():
            break
    coefficients[failed_mask | unconverged_mask] = np.nan
    return coefficients


def compute_expected_counts(
    designs: FloatArray, log_odds: FloatArray, row_counts: FloatArray | float = 1.0
) -> tuple[FloatArray, FloatArray]:
    """Compute the expected number of events at each point, and the information matrix, of one model or of several."""
    probabilities = 1 / (1 + np.exp(np.minimum(-log_odds, _MAX_EXPONENT)))
    expected_counts = row_counts * probabilities
    weighted_designs = designs * (expected_counts * (1 - probabilities))[..., None, :]
    return expected_counts, np.vecdot(weighted_designs[..., None, :], designs[..., None, :, :])

"""The inner folds of a cumulative-logit regression, whose training rows may lack some of its levels."""

from dataclasses import dataclass

import numpy as np

from gibleed.methods.core.cumulative_logit import LogitSolution
from gibleed.utils.typing import IntArray


@dataclass(frozen=True)
class RegressionFold:
    """One fold of a regression."""

    train_indices: IntArray
    test_indices: IntArray
    # The levels that occur in the training rows.
    present_levels: IntArray
    # The level of every row, as an index into `present_levels`. An absent level counts as the next one above it, or
    # else the highest.
    levels: IntArray
    # The fit to all rows, without the cutpoints of absent levels.
    start: LogitSolution

    @property
    def has_cutpoints(self) -> bool:
        """Whether the training rows have more than one level, without which there is nothing to fit."""
        return len(self.present_levels) > 1


def build_regression_folds(
    levels: IntArray, solution: LogitSolution, folds: list[tuple[IntArray, IntArray]]
) -> list[RegressionFold]:
    """Describe each of `folds` that has a training row. `solution` is a fit to `levels` in all rows."""
    regression_folds = []
    for train_indices, test_indices in folds:
        if len(train_indices):
            present_levels = np.bincount(levels[train_indices]).nonzero()[0]
            fold_levels = present_levels[:-1].searchsorted(levels)
            start = LogitSolution(solution.coefficients, solution.cutpoints[present_levels[:-1]])
            regression_folds.append(RegressionFold(train_indices, test_indices, present_levels, fold_levels, start))
    return regression_folds

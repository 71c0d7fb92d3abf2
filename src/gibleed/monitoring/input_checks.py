"""Checks of a period's inputs against the percentiles, level frequencies and missingness in the model file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gibleed.clinical.patients import Patients
from gibleed.cohort.missing_codes import MAX_INVALID_FRACTION
from gibleed.disclosure import MIN_GROUP_PATIENTS
from gibleed.evaluation.control_limits import compute_count_limits, compute_upper_count_limit, count_beyond_percentile
from gibleed.model.inputs import PERCENTILES, ModelInput, encode_inputs
from gibleed.model.model import Model
from gibleed.model.performance import get_updated_inputs
from gibleed.monitoring.checks import ControlCheck, build_count_check
from gibleed.utils.text import format_measurement
from gibleed.utils.typing import BoolArray, FloatArray

# The baseline percentiles below which, and above which, values are counted.
_CHECKED_PERCENTILES = {"below": (1, 10, 25, 50, 75), "above": (99, 90, 75, 50, 25)}


def check_input_drift(model: Model, patients: Patients, alpha: float) -> list[ControlCheck]:
    """Check every raw input of `model`, dividing the false-alarm probability `alpha` equally between them.

    A derived input is not checked, because it follows from the raw inputs.
    """
    inputs, baseline_size = get_updated_inputs(model) or (model.inputs, model.population.patient_count)
    raw_inputs = [model_input for model_input in inputs if not model_input.components]
    column_schemas: Any = model.input_schema.get("columns", {})
    checks: list[ControlCheck] = []
    for model_input, values in zip(raw_inputs, encode_inputs(raw_inputs, patients).values.T, strict=True):
        name = model_input.name
        detector = InputDriftDetector(model_input, baseline_size, alpha / len(raw_inputs))
        missing_mask = np.isnan(values)
        invalid_mask = patients.invalid_masks.get(name, np.zeros(len(values), dtype=bool))
        is_confirmed = column_schemas.get(name, {}).get("confirmed", False)
        checks += detector.check_missingness(missing_mask, invalid_mask, is_confirmed)
        if missing_mask.all():
            continue
        if model_input.kind == "number":
            bounds = patients.bounds[name][~missing_mask] if name in patients.bounds else 0
            checks += detector.check_numbers(values[~missing_mask], bounds)
        else:
            checks += detector.check_levels(values[~missing_mask])
    return checks


@dataclass(frozen=True)
class InputDriftDetector:
    """The checks of one input, whose baseline summaries come from `baseline_size` rows.

    Half of `alpha` is allocated to the input's values, a quarter to missing values and a quarter to invalid values.
    """

    model_input: ModelInput
    baseline_size: int
    alpha: float

    @property
    def baseline_known_count(self) -> int:
        """The number of baseline rows in which the input was not missing."""
        return round(self.baseline_size * (1 - self.model_input.missing_fraction))

    def check_missingness(
        self, missing_mask: BoolArray, invalid_mask: BoolArray, is_confirmed: bool
    ) -> Iterator[ControlCheck]:
        """Check the proportions of invalid and of missing values. `missing_mask` includes the invalid values."""
        model_input = self.model_input
        if model_input.kind != "category":
            invalid_check = self._check_invalid_values(invalid_mask, is_confirmed)
            yield invalid_check
            if invalid_check.alarm:
                missing_mask = missing_mask[~invalid_mask]
        if row_count := len(missing_mask):
            baseline_missing_count = self.baseline_size - self.baseline_known_count
            yield build_count_check(
                "missing",
                model_input.name,
                "blank, or a rare or new category" if model_input.kind == "category" else "blank",
                count=missing_mask.sum(),
                row_count=row_count,
                expected_fraction=model_input.missing_fraction,
                count_limits=compute_count_limits(
                    row_count, baseline_missing_count, self.baseline_size, self.alpha / 8
                ),
            )

    def _check_invalid_values(self, invalid_mask: BoolArray, is_confirmed: bool) -> ControlCheck:
        # Training counted invalid cells as missing, and allowed only MAX_INVALID_FRACTION unless they were confirmed.
        max_fraction = self.model_input.missing_fraction
        if not is_confirmed:
            max_fraction = min(max_fraction, MAX_INVALID_FRACTION)
        row_count = len(invalid_mask)
        max_count = compute_upper_count_limit(
            row_count, max_fraction * self.baseline_size, self.baseline_size, self.alpha / 4
        )
        unit = self.model_input.unit
        return build_count_check(
            "impossible",
            self.model_input.name,
            f"impossible in {unit} or unreadable" if unit else "impossible or unreadable",
            count=invalid_mask.sum(),
            row_count=row_count,
            expected_fraction=0,
            count_limits=(0, max_count),
        )

    def check_numbers(self, values: FloatArray, bounds: NDArray[np.int8] | int = 0) -> Iterator[ControlCheck]:
        """Check the proportion of `values` that is certainly beyond each baseline percentile.

        `bounds` is -1 for a value that is only an upper bound, and 1 for a lower bound: `<100` is above no percentile.
        """
        if not self.model_input.quantiles:
            return
        quantiles = dict(zip(PERCENTILES, self.model_input.quantiles, strict=True))
        known_count = self.baseline_known_count
        alpha = self.alpha / 2 / sum(map(len, _CHECKED_PERCENTILES.values()))
        for side_index, (side, percentiles) in enumerate(_CHECKED_PERCENTILES.items()):
            for cutpoint in dict.fromkeys(quantiles[percentile] for percentile in percentiles):
                # Of tied percentiles, the outermost gives the tightest bound on the number of values beyond them.
                baseline_count = min(
                    count_beyond_percentile(percentile, known_count)[side_index]
                    for percentile, quantile in quantiles.items()
                    if quantile == cutpoint
                )
                # A stored percentile represents a group of patients, so a few more may lie beyond it.
                max_baseline_count = baseline_count + MIN_GROUP_PATIENTS // 2
                if side == "above":
                    beyond_mask = (values > cutpoint) & (bounds >= 0)
                else:
                    beyond_mask = (values < cutpoint) & (bounds <= 0)
                check = build_count_check(
                    "drift",
                    self.model_input.name,
                    f"{side} {format_measurement(cutpoint)} {self.model_input.unit}".strip(),
                    count=int(np.count_nonzero(beyond_mask)),
                    row_count=len(values),
                    expected_fraction=baseline_count / known_count,
                    count_limits=(0, compute_upper_count_limit(len(values), max_baseline_count, known_count, alpha)),
                )
                yield replace(check, at_most=True)

    def check_levels(self, codes: FloatArray) -> Iterator[ControlCheck]:
        """Check the proportion of `codes` at each level of a binary or categorical input."""
        model_input = self.model_input
        known_count = self.baseline_known_count
        levels = list(enumerate(zip(model_input.levels or ("no", "yes"), model_input.level_fractions, strict=False)))
        if len(levels) == 2:
            # The count of one level determines that of the other.
            levels = levels[1:]
        for code, (level, fraction) in levels:
            # A level with too few baseline patients for the disclosure rule is stored with a fraction of 0.
            max_withheld_count = MIN_GROUP_PATIENTS - 1
            baseline_count = np.clip(
                round(fraction * known_count), max_withheld_count, known_count - max_withheld_count
            )
            low, high = compute_count_limits(
                len(codes), float(baseline_count), known_count, self.alpha / 4 / len(levels)
            )
            yield build_count_check(
                "drift",
                model_input.name,
                level.replace("_", " "),
                count=(codes == code).sum(),
                row_count=len(codes),
                expected_fraction=fraction,
                count_limits=(low if fraction > 0 else 0, high if fraction < 1 else len(codes)),
            )

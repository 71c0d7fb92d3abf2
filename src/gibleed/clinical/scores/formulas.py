"""The scores that are a formula of their inputs, and not a sum of points."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gibleed.clinical.intervals import ValueInterval
from gibleed.clinical.scores.inputs import ScoreInputs, convert_from_canonical
from gibleed.clinical.units import DECIMALS
from gibleed.utils.typing import BoolArray, FloatArray

MAX_MELD = 40
# In mg/dL. It is also the value for a patient on dialysis.
MAX_MELD_CREATININE = 4.0


class FormulaResult(NamedTuple):
    """Each patient's range of totals, and where the formula's note applies."""

    totals: ValueInterval
    # Where there is no total, even if the range is a single value.
    undefined_mask: BoolArray
    note_mask: BoolArray


class Formula(NamedTuple):
    """How one score is computed."""

    compute: Callable[[ScoreInputs], FormulaResult]
    required_variables: tuple[str, ...]
    # Other variables that can change the total.
    optional_variables: tuple[str, ...]
    # The highest total of a score in whole points; None for a ratio.
    maximum: int | None
    # Those of `optional_variables` that the service asks for, and that a study lacks if it has no optional variable.
    requested_variables: tuple[str, ...] = ()


def _compute_shock_index(inputs: ScoreInputs) -> FormulaResult:
    """Compute it from the pulse and pressure. A recorded index only narrows the interval that they allow."""
    allowed = inputs["pulse_sbp_ratio"]
    totals = ValueInterval(*(np.clip(recorded, *allowed).round(DECIMALS) for recorded in inputs["shock_index"]))
    no_pressure_mask = inputs["sbp"].high <= 0
    return FormulaResult(totals, undefined_mask=no_pressure_mask, note_mask=no_pressure_mask)


def _compute_meld(inputs: ScoreInputs) -> FormulaResult:
    """Compute the original MELD with the limits of UNOS. Absent renal failure excludes unknown dialysis."""
    dialysis = inputs["meld_dialysis"]
    possible_dialysis = np.maximum(dialysis.low, dialysis.high * inputs["renal_failure"].high)
    lowest_values, highest_values = zip(inputs["creatinine"], inputs["bilirubin"], inputs["inr"], strict=True)
    low = _evaluate_meld(*lowest_values, dialysis=dialysis.low)
    high = _evaluate_meld(*highest_values, dialysis=possible_dialysis)
    # Where only dialysis leaves the total undetermined.
    note_mask = (low < high) & (low == _evaluate_meld(*highest_values, dialysis=dialysis.low))
    return FormulaResult(ValueInterval(low, high), undefined_mask=np.zeros(1, dtype=bool), note_mask=note_mask)


def _evaluate_meld(
    creatinine: FloatArray, bilirubin: FloatArray, inr: FloatArray, *, dialysis: FloatArray
) -> FloatArray:
    creatinine_mg_dl = np.clip(convert_from_canonical("creatinine", "mg/dL", creatinine), 1, MAX_MELD_CREATININE)
    total = (
        9.57 * np.log(np.where(dialysis > 0, MAX_MELD_CREATININE, creatinine_mg_dl))
        + 3.78 * np.log(np.maximum(convert_from_canonical("bilirubin", "mg/dL", bilirubin), 1))
        + 11.2 * np.log(np.maximum(inr, 1))
        + 6.43
    )
    return np.minimum(np.round(total), MAX_MELD)


FORMULAS = {
    "shock_index": Formula(_compute_shock_index, ("heart_rate", "sbp"), ("shock_index",), None),
    "meld": Formula(
        _compute_meld,
        ("bilirubin", "inr", "creatinine"),
        ("meld_dialysis", "renal_failure"),
        MAX_MELD,
        ("meld_dialysis",),
    ),
}

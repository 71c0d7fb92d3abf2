"""Building the data frames of predictions that are returned to callers and written as CSV."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gibleed.cohort.prediction_input import ParsedPatients
from gibleed.model.columns import Quantity, format_column_name
from gibleed.model.input_checks import FLAG_DEFINITIONS
from gibleed.model.model import Model
from gibleed.model.prediction import BLOCK_ROW_COUNT, predict_patients
from gibleed.study.schema import ProductName

# Limits the memory of the encoded inputs, flags and text that are held only until they are converted to a frame.
CHUNK_ROW_COUNT = 32 * BLOCK_ROW_COUNT
_INVALID_DETAIL_PREFIXES = (FLAG_DEFINITIONS["impossible"][1], FLAG_DEFINITIONS["contradictory"][1])
_INTEGER_QUANTITIES: tuple[Quantity, ...] = ("if_given", "low", "high")
_INTEGER_COLUMNS = {
    format_column_name(product, quantity) for product in get_args(ProductName) for quantity in _INTEGER_QUANTITIES
}


def build_prediction_frame(columns: Mapping[str, NDArray[Any]]) -> pl.DataFrame:
    """Convert arrays to a frame, with null for NaN, and integers for doses that are predicted in whole units."""
    return pl.DataFrame([_build_series(name, values) for name, values in columns.items()])


def predict_frame(model: Model, parsed_patients: ParsedPatients) -> pl.DataFrame:
    """Return `row` and the columns of `predict_patients`, with the parser's description of each invalid cell."""
    patients = parsed_patients.patients
    frames = []
    for start in range(0, max(patients.size, 1), CHUNK_ROW_COUNT):
        row_indices = np.arange(start, min(start + CHUNK_ROW_COUNT, patients.size))
        chunk = patients if len(row_indices) == patients.size else patients.take(row_indices)
        columns = predict_patients(model, chunk).columns
        columns["detail"] = add_invalid_cell_details(columns["detail"], parsed_patients, start)
        frames.append(build_prediction_frame({"row": parsed_patients.row_numbers[row_indices], **columns}))
    return pl.concat(frames, rechunk=False)


def add_invalid_cell_details(
    details: NDArray[Any], parsed_patients: ParsedPatients, start_index: int = 0
) -> NDArray[Any]:
    """Return the `detail` column, with the parser's description of each invalid cell in place of the input's name.

    `details` holds the rows from `start_index`.
    """
    details = details.copy()
    for row_index, reason in parsed_patients.invalid_reasons.items():
        if 0 <= (index := row_index - start_index) < len(details):
            clauses = details[index].split("; ")
            other_clauses = [clause for clause in clauses if clause and not clause.startswith(_INVALID_DETAIL_PREFIXES)]
            details[index] = "; ".join([reason, *other_clauses])
    return details


def _build_series(name: str, values: NDArray[Any]) -> pl.Series:
    if values.dtype.kind not in "fi":
        return pl.Series(name, values.tolist(), dtype=pl.String)
    series = pl.Series(name, values, nan_to_null=True)
    return series.cast(pl.Int64) if name in _INTEGER_COLUMNS else series

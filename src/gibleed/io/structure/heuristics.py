"""Predicates on header and cell text, by which a table's structure is detected."""

import re
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import polars as pl

from gibleed.clinical.variables import Target, Variable
from gibleed.io.header_matching import match_header
from gibleed.io.limits import MAX_COLUMNS
from gibleed.io.parsers.base import MISSING_MEASUREMENT_WORDS
from gibleed.utils.text import normalize_cell, normalize_key
from gibleed.utils.typing import BoolArray

_NUMBER_OR_DATE = re.compile(r"[-+<>]?\s*\d[\d\s.,:/-]*")
_MAX_SHAPE_CHARACTERS = 200
_KEY_SUFFIX = r"(?:id|no|nr|num|number|identifier|key)"
_VISIT_KEY = re.compile(
    rf"(?:(?:pat|patient|hosp|hospital|icu|ed|unit|patientunit)?"
    rf"(?:encounter|enc|visit|visitoccurrence|admission|hadm|episode|stay|attendance|spell)){_KEY_SUFFIX}"
    r"|encounter|csn|就诊号|就诊id|住院流水号"
)
_PATIENT_KEY = re.compile(
    rf"(?:patient|pat|pt|subject|subj|participant|person|record|study|case|hospital|hosp|nhs|chi|unique)?{_KEY_SUFFIX}"
    r"|patient|subject|participant|record|mrn|pid|uniquepid|usubjid|住院号|病案号|患者id|患者编号|编号"
)
_MAX_LEVEL_COUNT = 6


def is_number_or_date(text: str) -> bool:
    return _NUMBER_OR_DATE.fullmatch(text) is not None


def is_missing(text: str) -> bool:
    return normalize_cell(text) in MISSING_MEASUREMENT_WORDS


def is_numeric_column(cells: Iterable[str]) -> bool:
    """Return whether most of the known cells are numbers or dates."""
    flags = [is_number_or_date(cell) for cell in cells if cell and not is_missing(cell)]
    return 2 * sum(flags) > len(flags)


def get_text_shape(text: str) -> str:
    """Return `text` with each run of letters as a and of digits as 9, so that P001 and R17 have one shape."""
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", text[:_MAX_SHAPE_CHARACTERS]))


def get_filled_mask(column: pl.Series) -> BoolArray:
    """Return which cells are neither null nor only whitespace."""
    filled = column.str.contains(r"\S").fill_null(False) if column.dtype == pl.String else column.is_not_null()
    return filled.to_numpy()


def is_visit_key(header: str) -> bool:
    """Return whether `header` names the identifier of a visit."""
    return _VISIT_KEY.fullmatch(strip_punctuation(header)) is not None


@lru_cache(maxsize=MAX_COLUMNS)
def is_record_key(header: str) -> bool:
    """Return whether `header` names the identifier of a patient or of a visit."""
    return is_visit_key(header) or _PATIENT_KEY.fullmatch(strip_punctuation(header)) is not None


def strip_punctuation(text: str) -> str:
    return re.sub(r"[\W_]+", "", normalize_key(text))


@lru_cache(maxsize=MAX_COLUMNS)
def find_named_entry(text: str) -> Variable | Target | None:
    """Return the dictionary entry that `text` names exactly and unambiguously, or None."""
    matches = match_header(text)
    return next((match.entry for match in matches if not match.is_approximate and not match.is_ambiguous), None)


def count_header_fits(headers: Iterable[str], columns: Iterable[pl.Series]) -> tuple[int, int]:
    """Return how many of the recognised headers have plausible cells under them, and how many do not."""
    plausible_flags = []
    for header, column in zip(headers, columns, strict=False):
        if not (variable := find_named_entry(header)) or variable.kind == "product":
            continue
        if cells := [cell for cell in column.head(200).cast(pl.String) if cell and not is_missing(cell)]:
            plausible_flags.append(_is_plausible(variable, pl.Series(cells)))
    return sum(plausible_flags), len(plausible_flags) - sum(plausible_flags)


def _is_plausible(variable: Variable | Target, cells: pl.Series) -> bool:
    numbers = (
        cells.str.replace(",", ".").str.extract(r"^\W*(\d+(?:\.\d+)?)").cast(pl.Float64, strict=False).drop_nulls()
    )
    is_numeric = 2 * len(numbers) > len(cells)
    if not isinstance(variable, Variable) or variable.kind != "number":
        return not is_numeric or np.median(numbers.to_numpy()) <= _MAX_LEVEL_COUNT
    if not is_numeric:
        return False
    low, high = variable.plausible_median or variable.limits or (-np.inf, np.inf)
    median = float(np.median(numbers.to_numpy()))
    return any(low <= unit.to_canonical(median) <= high for unit in variable.units)

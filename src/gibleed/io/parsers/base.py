"""What the cell parsers share: the result type, missing-value codes, decimal marks and factorisation."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_lowercase
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gibleed.utils.text import normalize_cell
from gibleed.utils.typing import FloatArray, IntArray

DecimalMark = Literal[".", ","]
# A statistics package's label for each code of one column.
ValueLabels = Mapping[Any, str]

# Castor EDC's fixed codes: not done, asked but unknown, not asked, not applicable and measurement failed.
CASTOR_CODES = (-99, -98, -97, -96, -95)
CASTOR_WORDS = frozenset(map(str, CASTOR_CODES))
# Numbers that data sets commonly use for a missing value.
MISSING_CODES = (
    -99999, -9999, -9998, -9997, -8888, -7777, -999, -998, -997, -888, -777, -666, *CASTOR_CODES, -88, -77, -66, -55,
    -9, -8, -7, -1, 77, 88, 97, 98, 99, 99.9, 99.99, 666, 777, 888, 996, 997, 998, 999, 999.9, 6666, 7777, 8888, 9996,
    9997, 9998, 9999, 88888, 99999, 999999,
)  # fmt: skip
SPREADSHEET_ERRORS = ("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#SPILL!", "#CALC!")
_CASTOR_REASONS = ("measurement failed", "not applicable", "not asked", "asked but unknown", "not done")
# Normalised cells that mean a missing value in a column of any type.
MISSING_WORDS = frozenset({
    "", "na", "n/a", "n.a", "n\\a", "nan", "<na>", "nat", "null", "\\n", "missing", "unknown", "not known",
    "not recorded", "not available", "?", "??", "-", "--", "---", "–", "—", "/", "未知", "不详", "缺失", "未记录",
    *map(str.lower, SPREADSHEET_ERRORS),
    # Stata's and SAS's extended missing values.
    *(f".{letter}" for letter in f"{ascii_lowercase}_"),
    # Castor EDC's codes in text fields, and its labels.
    *(f"##user_missing_{code}##" for code in range(95, 100)),
    *(f"missing ({reason})" for reason in _CASTOR_REASONS),
    # REDCap's standard codes are HL7 null flavours. Those that could be a name or a level are in the next set.
    "nask", "asku", "navu", "not asked", "asked but unknown", "no information", "temporarily unavailable",
})  # fmt: skip
# Those that mean a missing value in a numeric or boolean column. Elsewhere "U" or "ND" may be a name.
MISSING_MEASUREMENT_WORDS = MISSING_WORDS | frozenset({
    "u", "uk", "unk", "nk", "n/k", "dk", "nd", "n/d", "n.d", "nr", "not done", "not tested", "not measured",
    "not assessed", "not applicable", "pending", "unsure", "uncertain", "don't know", "cannot assess", "haemolysed",
    "hemolyzed", "clotted", "未查", "未测", "未做", "未检", "未检查", "不清楚", "不明",
    "not documented", "undocumented", "not stated", "not taken", "not sent", "not checked", "no data", "no result",
    "no sample", "hemolysed", "haemolyzed", "insuff", "insufficient", "insufficient sample", "qns",
    "measurement failed", "ni", "nav", "msk", "masked", "inv", "invalid",
})  # fmt: skip
_MISSING_PHRASE = re.compile(
    r"\b(?:not (?:yet )?(?:recorded|documented|charted|entered|specified|reported|measured|tested|checked|assessed"
    r"|examined|collected|processed|requested|taken|sent|known|sure|clear|in notes)"
    r"|no (?:data|result|record|sample|notes|info\w*)|unk\w*|unclear|unavail\w*|undoc\w*|miss\w*|lost|insuff\w*"
    r"|await\w*|tb[acd]|reject\w*|unsuitable|h(?:a)?emoly\w*|clotted|unbekannt|inconnu|onbekend|desconocido)\b"
    r"|^(?:[^\w<>+↑↓]+|x{2,})$|未[知查测做见]|不详|缺失"
)
# These use the words of a missing value for a value that is extreme, or for a no.
_INFORMATIVE_PHRASE = re.compile(
    r"detect|palp|obtain|recordable|measurable|transfus|given|need|requir|indicat|admit|high|low|\d"
)

# Up to this many cells, plain Python is faster than starting a polars query.
MAX_PYTHON_CELL_COUNT = 1000
# Numbers whose point, and numbers whose comma, can only be a decimal mark.
_DECIMAL_PATTERNS = [
    re.compile(rf"\s*[<>]?-?(?:[\d{other}]+[{mark}](?:\d{{1,2}}|\d{{4,}})|(?:0|\d{{4,}})[{mark}]\d+)\s*")
    for mark, other in (".,", ",.")
]


def create_empty_indices() -> IntArray:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class ParsedCells:
    """A parsed column, with NaN for missing or unparsable cells. Categorical values are indices into `levels`."""

    values: FloatArray
    # The rows whose cells are neither missing nor parsable.
    unparsable_indices: IntArray = field(default_factory=create_empty_indices)
    # Each row's bound code, as for "> 89", or None if no cell has a bound.
    bounds: NDArray[np.int8] | None = None
    levels: tuple[str, ...] = ()
    # The rows of each unit that is written in a cell, as in "8.2 g/dL".
    indices_by_unit: dict[str, IntArray] = field(default_factory=dict)
    # The rows of each remark, as in "82 (AF)". Their values are in `values`, whatever the remark says.
    indices_by_remark: dict[str, IntArray] = field(default_factory=dict)
    # Rows that are missing because they hold one of Castor EDC's numeric codes.
    coded_missing_indices: IntArray = field(default_factory=create_empty_indices)


def detect_decimal_mark(cells: Iterable[str | None]) -> DecimalMark | None:
    """Return the more frequent mark among unambiguous numbers: 12,5 and 0,125 count, but 1,250 does not."""
    counts = {cell: count for cell, count in Counter(cells).items() if cell and len(cell) < 30}
    point_count, comma_count = (
        sum(count for cell, count in counts.items() if mark in cell and pattern.fullmatch(cell))
        for mark, pattern in zip(".,", _DECIMAL_PATTERNS, strict=True)
    )
    if point_count == comma_count:
        return None
    return "." if point_count > comma_count else ","


def is_missing_phrase(word: str) -> bool:
    """Return whether an unparsable cell, after `normalize_cell`, seems to say that there is no value."""
    return contains_missing_phrase(word) and not _INFORMATIVE_PHRASE.search(word)


def contains_missing_phrase(word: str) -> bool:
    """Return whether a cell has a phrase for a missing value, whatever else it says."""
    return bool(_MISSING_PHRASE.search(word))


def normalize_cells(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(map(normalize_cell, texts))


def normalize_label_codes(labels: ValueLabels | None) -> dict[str, str]:
    """Return `labels` keyed by the normalised text of each code."""
    return {normalize_cell(str(code)): label for code, label in (labels or {}).items()}


def factorize_cells(cells: pl.Series) -> tuple[list[str], IntArray]:
    """Return the distinct texts of `cells`, and each cell's index into them. A null cell has the text ""."""
    if len(cells) <= MAX_PYTHON_CELL_COUNT:
        cell_texts = [text or "" for text in cells.cast(pl.String).to_list()]
        index_by_text = {
            text: text_index for text_index, text in enumerate(dict.fromkeys([*filter(None, cell_texts), ""]))
        }
        return list(index_by_text), np.array([index_by_text[text] for text in cell_texts], dtype=np.int64)
    unique_cells = cells.unique(maintain_order=True).drop_nulls()
    texts = unique_cells.cast(pl.String)
    if cells.dtype == pl.String:
        codes = cells.cast(pl.Enum(texts)).to_physical()
    else:
        codes = cells.replace_strict(unique_cells, pl.int_range(len(unique_cells), eager=True), default=None)
    return [*texts, ""], codes.cast(pl.Int64).fill_null(len(unique_cells)).to_numpy()


def group_rows(keys: Sequence[str], key_indices: IntArray, row_indices: IntArray) -> dict[str, IntArray]:
    """Group `row_indices` by `keys[key_indices]`, omitting the empty key."""
    if not any(keys):
        return {}
    group_numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    row_groups = np.array([group_numbers[key] for key in keys])[key_indices]
    boundaries = np.bincount(row_groups, minlength=len(group_numbers)).cumsum()[:-1]
    groups = np.split(row_indices[np.argsort(row_groups, kind="stable")], boundaries)
    return {key: group for key, group in zip(group_numbers, groups, strict=True) if key and len(group)}


def find_row_indices(text_indices: IntArray, selected_indices: Collection[int]) -> IntArray:
    """Return the rows whose entry in `text_indices`, from `factorize_cells`, is among `selected_indices`."""
    return np.flatnonzero(np.isin(text_indices, list(selected_indices))) if selected_indices else create_empty_indices()

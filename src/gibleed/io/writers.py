"""Writing CSV files that are safe to open in a spreadsheet."""

import re

import polars as pl

from gibleed.utils.files import Destination, open_output

# Text that a spreadsheet would evaluate as a formula, unless it is a signed number.
_FORMULA = r"^(?:\s*[=+\-@＝＋－＠]|[\t\r])"
_SIGNED_NUMBER = r"^[+-]\d+(?:\.\d+)?$"


def write_csv(frame: pl.DataFrame, destination: Destination, *, private: bool = True) -> None:
    """Write `frame` as UTF-8 CSV, readable only by its owner unless `private` is false.

    Any header or text cell that would be evaluated as a formula is prefixed with an apostrophe.
    """
    escaped_frame = frame.lazy().select(
        _escape_cells(pl.nth(index), column).alias(_escape_header(column.name)) for index, column in enumerate(frame)
    )
    with open_output(destination, private=private) as file:
        escaped_frame.collect().write_csv(file)


def _escape_header(header: str) -> str:
    return f"'{header}" if re.match(_FORMULA, header) else header


def _escape_cells(cells: pl.Expr, column: pl.Series) -> pl.Expr:
    """Return an expression that escapes formulas in `cells`, and turns NaN and empty text into null."""
    if column.dtype.is_float():
        return cells.fill_nan(None)
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return cells
    text = cells.cast(pl.String)
    if not column.cast(pl.String).str.contains(_FORMULA).any():
        return pl.when(text != "").then(text)
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_SIGNED_NUMBER)
    return pl.when(is_formula).then("'" + text).when(text != "").then(text)

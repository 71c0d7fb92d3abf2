"""`gibleed.score`: the published scores for every row of a study's data, which need no model and no outcome."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import polars as pl

from gibleed.clinical.floors import get_floor_sources
from gibleed.clinical.patients import Patients
from gibleed.clinical.safety import SITE_VARIABLE, assess_instability, find_implausible_values, is_child, match_site
from gibleed.clinical.scores.compute import ComputedScore, build_score_columns, compute_scores
from gibleed.clinical.scores.definitions import list_scores
from gibleed.clinical.scores.guidelines import evaluate_low_risk_rule, list_low_risk_rules
from gibleed.cohort.kept_columns import KeptHeaders, insert_kept_columns
from gibleed.cohort.prediction_input import ParsedPatients, read_study_patients
from gibleed.exceptions import InputError
from gibleed.io.structure.alignment import ENCODING_REMEDY
from gibleed.io.table import DataSource
from gibleed.io.writers import write_csv
from gibleed.model.input_checks import FLAG_DEFINITIONS
from gibleed.study.loader import StudySource, load_study
from gibleed.study.schema import Study
from gibleed.utils.arrays import find_distinct_rows
from gibleed.utils.frames import PolarsSource, align_to_input
from gibleed.utils.text import quote_text
from gibleed.utils.typing import BoolArray, FloatArray
from gibleed.workflows.arguments import resolve_data
from gibleed.workflows.output import list_study_files, reserve_output_csv

if TYPE_CHECKING:
    import pandas as pd

# Bounds the memory of the scores' intermediate arrays.
_BATCH_ROW_COUNT = 50_000
_CHILD_NOTE = "under 18: the scores are for adults"
_UNKNOWN_SITE_NOTE = f"no discharge rule can be met without {SITE_VARIABLE}"


@dataclass(frozen=True)
class ScoreTableResult:
    """The table of `gibleed score`, with what its terminal summary needs."""

    study: Study
    parsed_patients: ParsedPatients
    table: pl.DataFrame


@overload
def score(
    study: StudySource,
    output: str | Path | None = None,
    *,
    data: PolarsSource | None = None,
    items: bool = True,
    keep: KeptHeaders = (),
) -> pl.DataFrame: ...
@overload
def score(
    study: StudySource,
    output: str | Path | None = None,
    *,
    data: DataSource,
    items: bool = True,
    keep: KeptHeaders = (),
) -> "pd.DataFrame": ...


def score(
    study: StudySource,
    output: str | Path | None = None,
    *,
    data: DataSource | None = None,
    items: bool = True,
    keep: KeptHeaders = (),
) -> Any:
    """Compute the published scores and the guidelines' low-risk rules. No model and no outcome is needed.

    Parameters
    ----------
    study : str, Path, dict, Study, Proposal or Simulation
        The study that declares the headers and units.
    output : str or Path, optional
        A CSV file to write the table to. By default nothing is written.
    data : str, Path, or polars or pandas frame, optional
        Patients to score in place of the study's own.
    items : bool, default=True
        Whether to add each item's points, for the scores that apply to the study's kind of bleed.
    keep : str or list of str, optional
        Headers of the data, such as an identifier's, whose columns are copied into the result after `row`.

    Returns
    -------
    polars.DataFrame or pandas.DataFrame
        One row for each row of the data; a pandas frame gives a pandas frame with the same index. A score is missing
        where the known items do not determine it, and `<score>_min` and `<score>_max` give its range.

    Raises
    ------
    InputError
        If the study has no variable that a score uses, a column that it names is missing, or a whole column appears
        to be in another unit.

    Examples
    --------
    >>> frame["gbs"] = gibleed.score("study.toml", data=frame)["gbs"]  # doctest: +SKIP
    """
    data = resolve_data(study, data)
    return align_to_input(run_scores(study, output, data=data, items=items, keep=keep).table, data)


def run_scores(
    study: StudySource,
    output: str | Path | None = None,
    *,
    data: DataSource | None = None,
    items: bool = True,
    keep: KeptHeaders = (),
) -> ScoreTableResult:
    """Run `score`, and return its polars frame with the study and the parsed patients."""
    loaded_study = load_study(study)
    with reserve_output_csv(output, "gibleed score", (study, *list_study_files(loaded_study, data))) as destination:
        parsed_patients = _read_score_inputs(loaded_study, data, keep)
        table = _build_score_table(loaded_study, parsed_patients, items)
        table = insert_kept_columns(table, parsed_patients.kept_columns)
        if destination is not None:
            write_csv(table, destination)
    return ScoreTableResult(loaded_study, parsed_patients, table)


def _get_score_variables() -> set[str]:
    return {name for published_score in list_scores() for name in published_score.used_variables}


def _read_score_inputs(study: Study, data: DataSource | None, keep: KeptHeaders) -> ParsedPatients:
    names = _get_score_variables()
    if not names & study.variables.keys():
        raise InputError(
            "The study names no variable that a published score uses. Under [predictors], use the dictionary's "
            "names, such as haemoglobin, sbp and heart_rate; `gibleed init DATA` proposes them.",
            code="study.no_score_variables",
        )
    floor_sources = {source for name in names for source in get_floor_sources(name)}
    parsed_patients = read_study_patients(study, data, names={*names, *floor_sources, SITE_VARIABLE}, keep=keep)
    problems = [
        f"The data have no column {quote_text(next(iter(study.variables[name].headers), name))} for {name}. "
        "Correct its `column` in the study file, or remove the line."
        for name in parsed_patients.missing_columns
        if name in names
    ]
    if problems:
        encoding_hints = [
            f"{table_name}: declares no encoding. {ENCODING_REMEDY}"
            for table_name in parsed_patients.assumed_encoding_tables
        ]
        codes = ["columns.score_input_missing"] * len(problems) + ["file.assumed_encoding"] * len(encoding_hints)
        raise InputError(*problems, *encoding_hints, codes=codes)
    return parsed_patients


def _build_score_table(study: Study, parsed_patients: ParsedPatients, include_items: bool) -> pl.DataFrame:
    patients = parsed_patients.patients
    batches = np.array_split(np.arange(patients.size), 1 + patients.size // _BATCH_ROW_COUNT)
    table = pl.concat(_score_batch(study, patients.take(row_indices), include_items) for row_indices in batches)
    details = _add_invalid_reasons(table["detail"], parsed_patients.invalid_reasons)
    return table.with_columns(details).insert_column(0, pl.Series("row", parsed_patients.row_numbers))


def _score_batch(study: Study, patients: Patients, include_items: bool) -> pl.DataFrame:
    bleed = study.data.bleed
    # One impossible value rejects the whole row, since its cells may have shifted into the wrong columns.
    rejected_mask = np.zeros(patients.size, dtype=bool)
    for name in _get_score_variables() & patients.invalid_masks.keys():
        rejected_mask |= patients.invalid_masks[name]

    # By the text of each note in `detail`, the rows that it applies to.
    note_masks = {_CHILD_NOTE: is_child(patients)}
    for name, mask in find_implausible_values(patients, patients.values).items():
        note_masks[f"{FLAG_DEFINITIONS['implausible'][1]}: {name}"] = mask
    outside_range_mask = np.any(list(note_masks.values()), axis=0)
    for name, mask in patients.raised_masks.items():
        note_masks[f"{FLAG_DEFINITIONS['raised'][1]}: {name}"] = mask
    if bleed == "mixed":
        note_masks[_UNKNOWN_SITE_NOTE] = np.isnan(match_site(patients, "upper", bleed=bleed))

    rule_columns: list[pl.Series] = []
    total_columns: list[pl.Series] = []
    item_columns: list[pl.Series] = []
    for computed_score in compute_scores(patients):
        total_columns += _build_total_columns(computed_score, rejected_mask)
        rule_columns += _build_rule_columns(study, patients, computed_score)
        if computed_score.score.applies_to(bleed):
            note_masks |= {note.text: mask for note, mask in computed_score.notes.items()}
            if include_items:
                item_columns += _build_item_columns(computed_score, patients, rejected_mask)

    status_codes = np.where(rejected_mask, 2, outside_range_mask)
    return pl.DataFrame(
        [
            pl.Series("status", ["ok", "outside_range", "not_scored"]).gather(status_codes),
            _build_detail_column(note_masks, rejected_mask),
            _build_ternary_column("unstable", assess_instability(patients, study.instability)),
            *rule_columns,
            *total_columns,
            *item_columns,
        ]
    )


def _build_rule_columns(study: Study, patients: Patients, computed_score: ComputedScore) -> Iterator[pl.Series]:
    """Yield the result of each guideline's low-risk rule that is based on `computed_score`."""
    bleed = study.data.bleed
    for rule in list_low_risk_rules(bleed):
        if rule.score is computed_score.score:
            name = f"low_risk_{rule.key}"
            flags = evaluate_low_risk_rule(
                rule, patients, study.instability, bleed=bleed, computed_score=computed_score
            )
            yield _build_ternary_column(name, flags)
            if rule.provisional:
                # Never "yes", which could be read as low risk.
                yield _build_constant_column(f"{name}_provisional", "provisional", patients.size)


def _build_total_columns(computed_score: ComputedScore, rejected_mask: BoolArray) -> Iterator[pl.Series]:
    dtype = pl.Float64 if computed_score.score.is_ratio else pl.Int16
    for name, values in build_score_columns(computed_score).items():
        if values.dtype.kind == "U":
            yield _build_constant_column(name, str(values[0]), len(values))
        else:
            yield _build_numeric_column(name, values, rejected_mask | np.isnan(values), dtype)


def _build_item_columns(
    computed_score: ComputedScore, patients: Patients, rejected_mask: BoolArray
) -> Iterator[pl.Series]:
    for item in computed_score.score.items:
        if item.used_variables & patients.values.keys():
            min_points, max_points = computed_score.items[item.key]
            name = f"{computed_score.score.key}_points_{item.key}"
            yield _build_numeric_column(name, min_points, rejected_mask | (min_points != max_points), pl.Int16)


def _build_detail_column(note_masks: dict[str, BoolArray], rejected_mask: BoolArray) -> pl.Series:
    """Join the notes of each row that is not rejected."""
    note_matrix = np.column_stack(list(note_masks.values())) & ~rejected_mask[:, None]
    example_indices, pattern_indices = find_distinct_rows(note_matrix)
    pattern_texts = ["; ".join(compress(note_masks, note_matrix[index])) for index in example_indices]
    return pl.Series("detail", pattern_texts, dtype=pl.String).gather(pattern_indices)


def _add_invalid_reasons(details: pl.Series, invalid_reasons: Mapping[int, str]) -> pl.Series:
    if not (row_indices := sorted(invalid_reasons)):
        return details
    texts = [
        "; ".join(filter(None, [invalid_reasons[index], notes]))
        for index, notes in zip(row_indices, details.gather(row_indices), strict=True)
    ]
    return details.scatter(row_indices, texts)


def _build_ternary_column(name: str, flags: FloatArray) -> pl.Series:
    return pl.Series(name, ["no", "yes", "unknown"]).gather(np.nan_to_num(flags, nan=2).astype(np.uint32))


def _build_constant_column(name: str, text: str, row_count: int) -> pl.Series:
    return pl.repeat(text, row_count, eager=True).alias(name)


def _build_numeric_column(
    name: str, values: np.ndarray, missing_mask: BoolArray, dtype: type[pl.DataType]
) -> pl.Series:
    return pl.Series(name, np.where(missing_mask, np.nan, values), nan_to_null=True).cast(dtype)

"""The page's list of columns: those of the study's tables, joined across tables as the study reads them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gibleed.clinical.units import DOSE_UNITS
from gibleed.clinical.variables import find_variable
from gibleed.cohort.sources import SiteLabels, SourceColumn, TableSet
from gibleed.io.cache import memoize
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Subject
from gibleed.utils.text import normalize_header
from gibleed.workbench.column_profiles import ColumnProfile, compute_histogram, profile_column
from gibleed.workbench.column_uses import ColumnUse, describe_readings, iterate_column_uses
from gibleed.workbench.options import get_entry_label
from gibleed.workbench.storage import JsonObject

MAX_SITE_HISTOGRAM_COUNT = 30


@dataclass
class StudyColumn:
    """One column across all tables, with everything that concerns it."""

    source: SourceColumn
    uses: list[ColumnUse] = field(default_factory=list)
    suggestions: list[JsonObject] = field(default_factory=list)
    note: str | None = None
    finding_indices: list[int] = field(default_factory=list)
    question_ids: list[str] = field(default_factory=list)


class ColumnIndex:
    """The columns of a study's tables, in the order of the first table that has each."""

    def __init__(self, columns: Iterable[StudyColumn] = ()) -> None:
        self.columns = sorted(columns, key=lambda column: min(_list_positions(column.source), default=(-1, -1)))
        self._columns_by_header: dict[str, list[StudyColumn]] = defaultdict(list)
        for column in self.columns:
            headers = {column.source.header, *(chunk.header for chunk in column.source.chunks)} - {""}
            for key in set(map(normalize_header, headers)):
                self._columns_by_header[key].append(column)

    def find_by_headers(self, headers: Iterable[str]) -> list[StudyColumn]:
        """Return the columns that have any of `headers`, in any table."""
        matches = (column for header in headers for column in self._columns_by_header.get(normalize_header(header), ()))
        return list({id(column): column for column in matches}.values())

    def find_by_subject(self, subject: Subject | None) -> list[StudyColumn]:
        """Return the columns that a diagnostic concerns: those of its entry, narrowed by its header."""
        if subject is None:
            return []
        header_columns = self.find_by_headers([subject.header or ""])

        def select_by_entry(columns: list[StudyColumn]) -> list[StudyColumn]:
            return [column for column in columns if any(use.key_path == subject.entry_path for use in column.uses)]

        return select_by_entry(header_columns) or header_columns or select_by_entry(self.columns)


def build_column_index(
    study: Study, tables: TableSet, sites: SiteLabels | None, proposed_names: Sequence[tuple[str, str]]
) -> ColumnIndex:
    """Join the columns of `tables`. An unused one is joined under a study name that `init` proposed for its header."""
    columns: dict[object, StudyColumn] = {}
    for use in iterate_column_uses(study, tables, sites):
        key = _list_positions(use.source) or use.source.header
        columns.setdefault(key, StudyColumn(use.source)).uses.append(use)
    joined_positions = {position for column in columns.values() for position in _list_positions(column.source)}
    overridden_names = {name for source_table in tables.source_tables for name in source_table.headers}
    candidates = [(name, header) for name, header in proposed_names if name in overridden_names]
    for source_table in tables.source_tables:
        candidates += [(header, header) for header in source_table.table.headers if header]
    for name, header in dict.fromkeys(candidates):
        source = tables.get_column(name, header)
        if not joined_positions.issuperset(positions := _list_positions(source)):
            columns[positions] = StudyColumn(source)
            joined_positions.update(positions)
    return ColumnIndex(columns.values())


def _list_positions(source: SourceColumn) -> tuple[tuple[int, int], ...]:
    """Return the table index and column index of `source` in each table that has it."""
    indices = enumerate(chunk.column_index for chunk in source.chunks)
    return tuple((table_index, column_index) for table_index, column_index in indices if column_index is not None)


def build_column_view(column: StudyColumn, sites: SiteLabels | None, language: str) -> JsonObject:
    """Describe `column`. `sites` is given only if a column, and not the table, determines each row's site."""
    numeric_uses = (use for use in column.uses if use.parsed and use.kind in ("number", "dose"))
    profile = profile_column(column.source, next((use.name for use in numeric_uses if use.name), ""))
    table_indices = [table_index for table_index, _ in _list_positions(column.source)]
    chunks = column.source.chunks
    return {
        "header": column.source.header,
        "uses": [_build_use_view(use, table_indices, language) for use in column.uses],
        "suggestions": column.suggestions,
        "note": column.note,
        "inferred_kind": profile.kind,
        "row_count": int(column.source.recorded_mask.sum()),
        "missing_count": sum(profile.empty_counts),
        "distinct_count": profile.distinct_count,
        "values": _build_value_views(profile, column.uses),
        "sources": [
            {
                "table_index": index,
                "file_index": chunks[index].source_table.file_index,
                "site": chunks[index].source_table.site or chunks[index].source_table.fallback_site,
                "header": chunks[index].header,
                "missing_count": profile.empty_counts[index],
                "histogram": profile.histograms[index],
            }
            for index in table_indices
        ],
        "site_histograms": _build_site_histograms(profile, sites) if sites else [],
        "finding_indices": column.finding_indices,
        "question_ids": column.question_ids,
    }


@memoize
def _build_value_views(profile: ColumnProfile, uses: Sequence[ColumnUse]) -> list[JsonObject]:
    readings = [describe_readings(use, profile.value_indices, len(profile.value_counts)) for use in uses]
    return [
        {"text": text, "count": count, "readings": [use_readings[index] for use_readings in readings]}
        for index, (text, count) in enumerate(profile.value_counts)
    ]


@memoize
def _build_site_histograms(profile: ColumnProfile, sites: SiteLabels) -> list[JsonObject]:
    if not (any(profile.histograms) and 1 < len(sites.row_indices_by_site) <= MAX_SITE_HISTOGRAM_COUNT):
        return []
    return [
        {"site": site, "histogram": histogram}
        for site, row_indices in sites.row_indices_by_site.items()
        if (histogram := compute_histogram(profile.numbers[row_indices]))
    ]


def _build_use_view(use: ColumnUse, table_indices: list[int], language: str) -> JsonObject:
    variable = find_variable(use.name) if use.name and use.role in ("predictor", "describe") else None
    unit_names = [unit.name for unit in variable.units if unit.name] if variable else []
    source_tables = [use.source.chunks[index].source_table for index in table_indices]
    return {
        "role": use.role,
        "name": use.name,
        "label": get_entry_label(str(use.key_path[0]), use.name, language) if use.name else use.role,
        "path": use.key_path,
        "kind": use.kind,
        "unit": use.unit,
        "source_units": [source_table.units.get(use.source.name, use.unit) for source_table in source_tables],
        "units": DOSE_UNITS if use.role == "dose" else unit_names,
    }

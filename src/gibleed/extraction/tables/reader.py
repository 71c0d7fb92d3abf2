"""Reading the rows of candidate patients from each entry of a mapping, as events."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date, timedelta
from itertools import chain
from typing import cast

import polars as pl

from gibleed.ehr.terminology import BLEED_NAMES
from gibleed.exceptions import InputError
from gibleed.extraction.events import is_start_of_day
from gibleed.extraction.tables.codes import ANY_ICD, Codebook, Coding, Term
from gibleed.extraction.tables.engines.base import Engine
from gibleed.extraction.tables.fields import Clock, FieldReader
from gibleed.extraction.tables.queries import BoundEntry
from gibleed.extraction.tables.schema import (
    CodedEntry,
    DeathEntry,
    DiagnosisEntry,
    EncounterEntry,
    EndEntry,
    MeasurementEntry,
    MedicationEntry,
    PatientEntry,
    TableMapping,
    TransfusionEntry,
    ValueSpec,
)
from gibleed.extraction.tables.times import TIME
from gibleed.extraction.tables.vocabulary import Vocabulary
from gibleed.utils.text import quote_text

# Rows with OMOP concepts are resolved this many at a time, since each new concept costs a query of the vocabulary.
_CONCEPT_BATCH_ROW_COUNT = 2_000_000
# In a column with at least this fraction of midnights, a midnight is a date that was stored as a timestamp.
_MIN_MIDNIGHT_FRACTION = 0.5
_LAST_SECOND = timedelta(days=1, seconds=-1)
_TERM_KEYS = ("system", "code", "text", "means", "unit")


class EntryReader:
    """Reads entries. An event has a `coding_id`, which is an index into `codings`, in place of its codes and unit."""

    def __init__(self, engine: Engine, mapping: TableMapping, on_progress: Callable[[float], None]) -> None:
        self.codings: dict[Coding, int] = {}
        # The `coding_id`, `patient_id` and `row_count` of measurements within the windows that have no meaning.
        self.unmapped_counts: list[pl.DataFrame] = []
        self._engine = engine
        self._mapping = mapping
        self._on_progress = on_progress
        self._clock = Clock(mapping.clock_zone)
        self._codebook = Codebook(mapping, Vocabulary(engine))
        self._coding_ids: dict[tuple[BoundEntry, Term], list[int]] = {}

    def list_coding_ids(self, names: frozenset[str]) -> list[int]:
        """Return the `coding_id` of each coding so far that has one of `names`."""
        return [coding_id for coding, coding_id in self.codings.items() if coding.names & names]

    def find_candidates(self, bound_entry: BoundEntry) -> pl.Series:
        """Return the identifiers that have a diagnosis of a bleed in an entry."""
        names = _list_term_columns(bound_entry)
        terms = self._add_coding_ids(bound_entry, bound_entry.fetch_terms(names))
        term_keys = terms.filter(pl.col("coding_id").is_in(self.list_coding_ids(BLEED_NAMES)))["term_key"].unique()
        if term_keys.is_empty():
            return pl.Series(dtype=pl.String)
        key_name = self._get_key_name(bound_entry)
        keys = bound_entry.fetch_keys(key_name, names, term_keys).to_frame(f":{key_name}")
        return self._open_fields(bound_entry, keys).read_identifiers(key_name).drop_nulls()

    def read_entry(self, bound_entry: BoundEntry, scope: pl.DataFrame) -> pl.DataFrame:
        """Return the events of each `patient_id` of `scope`, and only from its `start` to its `end` if it has those."""
        events = pl.concat(
            self._convert_rows(bound_entry, rows, scope) for rows in self._fetch_rows(bound_entry, scope)
        )
        for time_name, flag_name in (("time", "is_date"), ("start", "is_date"), ("death_time", "is_death_date")):
            if time_name in events.columns and self._mapping.has_calendar:
                is_midnight = is_start_of_day(pl.col(time_name))
                is_usual = is_midnight.filter(~pl.col(flag_name)).mean() >= _MIN_MIDNIGHT_FRACTION
                events = events.with_columns(pl.col(flag_name) | (is_midnight & is_usual).fill_null(False))
        return events

    def find_last_date(self, bound_entry: BoundEntry) -> date | None:
        """Return the latest date in an EndEntry, or None if it has none."""
        assert isinstance(bound_entry.entry, EndEntry)
        specs = bound_entry.entry.time
        names = [name for spec in specs for name in spec.list_columns() if bound_entry.has_column(name)]
        times, _ = self._open_fields(bound_entry, bound_entry.fetch_terms(names)).read_times(specs)
        return cast("date | None", times.dt.date().max())

    def _get_key_name(self, bound_entry: BoundEntry) -> str:
        """Return the column that identifies a clock: the patient, or the encounter in a source with no calendar."""
        return str(bound_entry.entry.patient if self._mapping.has_calendar else bound_entry.entry.encounter)

    def _open_fields(self, bound_entry: BoundEntry, rows: pl.DataFrame) -> FieldReader:
        return FieldReader(bound_entry, rows, self._mapping, self._clock)

    def _fetch_rows(self, bound_entry: BoundEntry, scope: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield at least one frame of the entry's columns, with `patient_id`."""
        entry = bound_entry.entry
        key_name = self._get_key_name(bound_entry)
        keys = bound_entry.convert_keys(key_name, scope)
        times = entry.time if isinstance(entry, CodedEntry) and "start" in scope.columns else None
        key = pl.col(f":{key_name}").cast(keys["key"].dtype)
        identifiers = keys.select("key", "patient_id").unique()
        min_row_count = _CONCEPT_BATCH_ROW_COUNT if getattr(entry, "concepts", None) else 1
        pending_frames = []
        with self._engine.iterate_batches(bound_entry.build_query(key_name, keys, times or ())) as batches:
            for batch in batches:
                rows = bound_entry.rename_columns(batch)
                rows = rows.with_columns(key=key.str.strip_chars() if keys["key"].dtype == pl.String else key)
                pending_frames.append(rows.join(identifiers, on="key").drop("key"))
                if sum(map(len, pending_frames)) >= min_row_count:
                    yield pl.concat(pending_frames)
                    pending_frames.clear()
                self._on_progress(self._engine.get_query_progress())
        if pending_frames:
            yield pl.concat(pending_frames)

    def _convert_rows(self, bound_entry: BoundEntry, rows: pl.DataFrame, scope: pl.DataFrame) -> pl.DataFrame:
        entry = bound_entry.entry
        if isinstance(entry, MeasurementEntry):
            return self._convert_measurements(bound_entry, entry, rows, scope)
        if isinstance(entry, CodedEntry):
            rows = self._add_coding_ids(bound_entry, rows)
        fields = self._open_fields(bound_entry, rows)
        columns = {"patient_id": rows["patient_id"]}
        if isinstance(entry, CodedEntry):
            columns |= {"coding_id": rows["coding_id"], **_read_event_columns(fields, entry)}
        elif isinstance(entry, EncounterEntry):
            columns |= _read_encounter_columns(fields, entry)
        elif isinstance(entry, DeathEntry):
            columns["death_time"], columns["is_death_date"] = fields.read_times(entry.time)
        elif isinstance(entry, PatientEntry):
            columns |= _read_patient_columns(fields, entry)
        return pl.DataFrame(columns)

    def _convert_measurements(
        self, bound_entry: BoundEntry, entry: MeasurementEntry, rows: pl.DataFrame, windows: pl.DataFrame
    ) -> pl.DataFrame:
        rows = rows if entry.columns else self._add_coding_ids(bound_entry, rows)
        unmapped_ids = [coding_id for coding, coding_id in self.codings.items() if not coding.names]
        is_mapped = pl.lit(True) if entry.columns else ~pl.col("coding_id").is_in(unmapped_ids)
        rows = rows.with_columns(is_mapped=is_mapped)
        times, is_date = self._open_fields(bound_entry, rows).read_times(entry.time, rows["is_mapped"])
        time = pl.col("time")
        # A midnight may be a date, which stands for the whole day.
        is_within = time.is_between("start", "end") | (
            is_start_of_day(time) & (time.dt.date() == pl.col("start").dt.date())
        )
        timed_rows = pl.DataFrame({"patient_id": rows["patient_id"], "time": times}).with_row_index()
        indices = timed_rows.join(windows, on="patient_id").filter(is_within)["index"].unique()
        rows = rows.with_columns(time=times, is_date=is_date)[indices]
        if not entry.columns:
            unmapped_rows = rows.filter(~pl.col("is_mapped"))
            self.unmapped_counts.append(unmapped_rows.group_by("coding_id", "patient_id").len("row_count"))
        rows = rows.filter("is_mapped")
        rows = rows.with_columns(encounter_id=self._open_fields(bound_entry, rows).read_identifiers(entry.encounter))
        if entry.columns:
            return pl.concat(self._unpivot_columns(bound_entry, entry, rows))
        values, texts = self._open_fields(bound_entry, rows).read_measurements(entry)
        return _select_measurements(rows.with_columns(reading_id=pl.lit(None, pl.String)), values, texts)

    def _unpivot_columns(
        self, bound_entry: BoundEntry, entry: MeasurementEntry, rows: pl.DataFrame
    ) -> Iterator[pl.DataFrame]:
        fields = self._open_fields(bound_entry, rows)
        results = [fields.read_results([ValueSpec(column=name)]) for name in entry.columns]
        # The hash depends on the values alone, since the order of rows depends on the engine.
        cells = pl.DataFrame({str(index): column for index, column in enumerate(chain.from_iterable(results))})
        rows = rows.with_columns(reading_id=cells.hash_rows().cast(pl.String))
        for (name, definition), (values, texts) in zip(entry.columns.items(), results, strict=True):
            for coding in self._codebook.apply_definition(bound_entry.name, name, name, definition):
                coding_id = pl.lit(self.codings.setdefault(coding, len(self.codings)), pl.UInt32)
                yield _select_measurements(rows.with_columns(coding_id=coding_id), values, texts)

    def _add_coding_ids(self, bound_entry: BoundEntry, rows: pl.DataFrame) -> pl.DataFrame:
        """Repeat each row for each of its codings, which are resolved once for each distinct term."""
        entry = bound_entry.entry
        assert isinstance(entry, CodedEntry)
        names = [f":{name}" for name in _list_term_columns(bound_entry)]
        distinct_rows = rows.select(names).unique() if names else rows.head(1)
        terms = _read_terms(self._open_fields(bound_entry, distinct_rows), entry)
        new_terms = [term for term in dict.fromkeys(terms) if (bound_entry, term) not in self._coding_ids]
        concept_ids = {concept_id for term in new_terms for concept_id in term.concept_ids}
        self._codebook.vocabulary.load_concepts(concept_ids, with_ancestors=bound_entry.section != "measurements")
        for term in new_terms:
            codings = self._codebook.resolve_term(term, bound_entry.section, entry)
            _check_code_type(bound_entry, codings, term)
            self._coding_ids[bound_entry, term] = [
                self.codings.setdefault(coding, len(self.codings)) for coding in codings
            ]
        pairs = [(index, number) for index, term in enumerate(terms) for number in self._coding_ids[bound_entry, term]]
        table = pl.DataFrame(pairs, {"index": pl.UInt32, "coding_id": pl.UInt32}, orient="row")
        if not names:
            return rows.join(table.drop("index"), how="cross")
        table = distinct_rows[table["index"]].with_columns(table["coding_id"])
        return rows.join(table, on=names, nulls_equal=True)


def _list_term_columns(bound_entry: BoundEntry) -> list[str]:
    entry = bound_entry.entry
    names = [name for key, spec in entry.iterate_specs() if key in _TERM_KEYS for name in spec.list_columns()]
    return list(filter(bound_entry.has_column, dict.fromkeys([*names, *getattr(entry, "concepts", ())])))


def _read_terms(fields: FieldReader, entry: CodedEntry) -> list[Term]:
    columns = [fields.read_texts(getattr(entry, key, None), is_code=key == "code") for key in _TERM_KEYS]
    columns[0] = columns[0].fill_null(fields.bound_entry.name)
    concept_columns = [fields.read_identifiers(name).replace("0", None) for name in entry.concepts]
    return [
        Term(*(cell or "" for cell in row[: len(columns)]), tuple(filter(None, row[len(columns) :])))  # type: ignore[call-arg,arg-type]
        for row in zip(*columns, *concept_columns, strict=True)
    ]


def _check_code_type(bound_entry: BoundEntry, codings: Sequence[Coding], term: Term) -> None:
    """Raise InputError if ICD codes are numbers: 053.10, shingles, would become 531.0, a bleeding ulcer."""
    if term.concept_ids or not any(
        coding.system.startswith(ANY_ICD) and coding.code == term.code for coding in codings
    ):
        return
    for spec in getattr(bound_entry.entry, "code", None) or ():
        if spec.column and bound_entry.has_column(spec.column) and bound_entry.get_type(spec.column).is_numeric():
            raise InputError(
                f"{bound_entry}, column {quote_text(spec.column)}: holds ICD codes as numbers, which lose their "
                "leading and trailing zeros. Export the column again from its origin, as text.",
                code="source.wrong_type",
            )


def _read_patient_columns(fields: FieldReader, entry: PatientEntry) -> dict[str, pl.Series]:
    year, month, day = (
        fields.read_numbers(specs).cast(pl.Int64, strict=False)
        for specs in (entry.birth_year, entry.birth_month, entry.birth_day)
    )
    # In a month whose day is withheld, the birthday is taken to be the first.
    date_texts = year.cast(pl.String) + "-" + month.cast(pl.String) + "-" + day.fill_null(1).cast(pl.String)
    birth_date = fields.read_times(entry.birth_date)[0].cast(pl.Date)
    return {
        "sex": fields.read_texts(entry.sex),
        "birth_date": birth_date.fill_null(date_texts.str.to_date("%Y-%m-%d", strict=False)),
        "birth_year": year,
    }


def _read_encounter_columns(fields: FieldReader, entry: EncounterEntry) -> dict[str, pl.Series]:
    start, is_date = fields.read_times(entry.start)
    end, is_end_date = fields.read_times(entry.end)
    classes = fields.read_choices("class_")
    if entry.max_emergency_hours:
        is_admission = (classes == "emergency") & (end - start > timedelta(hours=entry.max_emergency_hours))
        classes = classes.set(is_admission.fill_null(False), "inpatient")
    return {
        "person_id": fields.read_identifiers(entry.patient),
        "encounter_id": fields.read_identifiers(entry.encounter),
        "class": classes,
        "start": start,
        "is_date": is_date,
        # One flag serves both, so a date after a time becomes the last second of that day.
        "end": fields.clock.add_time_zone(end.dt.date().cast(TIME) + _LAST_SECOND).zip_with(
            is_end_date & ~is_date, end
        ),
        "emergency_start": fields.read_times(entry.emergency_start)[0],
        "parent_id": fields.read_identifiers(entry.parent),
        "age": fields.read_numbers(entry.age, "age"),
        "died": fields.read_flags(entry.died),
        "site": fields.read_texts(entry.site),
    }


def _read_event_columns(fields: FieldReader, entry: CodedEntry) -> dict[str, pl.Series]:
    columns = {"encounter_id": fields.read_identifiers(entry.encounter)}
    columns["time"], columns["is_date"] = fields.read_times(entry.time)
    if isinstance(entry, DiagnosisEntry | MedicationEntry):
        columns["role"] = fields.read_choices("role")
    if isinstance(entry, MedicationEntry | TransfusionEntry):
        columns["end"] = fields.read_times(entry.end)[0]
    if isinstance(entry, DiagnosisEntry):
        columns["rank"] = fields.read_numbers(entry.rank).cast(pl.Int64, strict=False)
        columns["present_on_admission"] = fields.read_flags(entry.present_on_admission)
    if isinstance(entry, TransfusionEntry):
        # An amount that is not a plain number is unknown, and so is then the total.
        columns["amount"] = fields.read_results(entry.amount)[0]
    return columns


def _select_measurements(rows: pl.DataFrame, values: pl.Series, texts: pl.Series) -> pl.DataFrame:
    events = rows.select("patient_id", "encounter_id", "coding_id", "time", "is_date", value=values, value_text=texts)
    events = events.with_columns(rows["reading_id"])
    return events.filter(values.is_not_null() | texts.is_not_null())

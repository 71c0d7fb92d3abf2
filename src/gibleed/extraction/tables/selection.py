"""Selecting the events of every patient with a diagnosis of a bleed, in the order in which the queries depend."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from gibleed.ehr.display_text import find_possible_variable
from gibleed.ehr.terminology import BLEED_NAMES
from gibleed.exceptions import InputError
from gibleed.extraction.events import EventBatch, ExtractionSettings, SourceCoverage
from gibleed.extraction.result import UnmappedCode
from gibleed.extraction.tables.codes import Coding
from gibleed.extraction.tables.coverage import infer_coverage
from gibleed.extraction.tables.engines.base import Engine
from gibleed.extraction.tables.queries import BoundEntry, bind_entries
from gibleed.extraction.tables.reader import EntryReader
from gibleed.extraction.tables.schema import SECTION_NAMES, TableMapping
from gibleed.extraction.tables.windows import EARLIEST_TIME, build_windows, find_bleed_stays
from gibleed.utils.parallel import ProgressCallback
from gibleed.utils.text import quote_text

_BATCH_PATIENT_COUNT = 1_000
_STEPS_PER_ENTRY = 100
_MAX_ROW_GAP = timedelta(days=7)
_CODING_COLUMNS = ("system", "code", "text", "means", "unit")


@dataclass(frozen=True)
class EventSelection:
    """The events of all candidates, by the names of EVENT_SCHEMAS, with a `coding_id` in place of their codes."""

    tables: Mapping[str, pl.DataFrame]
    codings: Sequence[Coding]
    coverage: SourceCoverage
    time_zone: str | None
    # Measurements within the windows that have no meaning, which are not among `tables`.
    unmapped_codes: Counter[UnmappedCode]
    unmapped_patient_counts: Counter[UnmappedCode]

    def iterate_batches(self, progress: ProgressCallback) -> Iterator[EventBatch]:
        """Yield batches of whole patients. The order of rows depends only on their content, not on the engine."""
        rows = [[cell or None for cell in coding[: len(_CODING_COLUMNS)]] for coding in self.codings]
        codings = pl.DataFrame(rows, dict.fromkeys(_CODING_COLUMNS, pl.String), orient="row")
        patient_ids = self.tables["diagnoses"]["patient_id"].unique().sort()
        for offset in range(0, len(patient_ids), _BATCH_PATIENT_COUNT):
            progress("Applying the rules", offset, len(patient_ids))
            is_in_batch = pl.col("patient_id").is_in(patient_ids.slice(offset, _BATCH_PATIENT_COUNT).implode())
            tables = {}
            for name, table in self.tables.items():
                frame = table.filter(is_in_batch)
                if "coding_id" in frame.columns:
                    frame = frame.drop("coding_id").hstack(codings[frame["coding_id"]])
                tables[name] = frame.sort(frame.columns, nulls_last=True)
            yield EventBatch(tables, self.time_zone)
        progress("Applying the rules", len(patient_ids), len(patient_ids))


def select_events(
    engine: Engine, mapping: TableMapping, settings: ExtractionSettings, progress: ProgressCallback
) -> EventSelection:
    """Find the candidates and read their events. Each table is scanned once, and a table of diagnoses three times."""
    progress("Checking the tables", 0, 1)
    bound_entries = bind_entries(engine, mapping)
    progress("Checking the tables", 1, 1)
    searched_entries = [bound for bound in bound_entries if getattr(bound.entry, "finds_candidates", False)]
    tracker = _ProgressTracker(progress, len(searched_entries) + len(bound_entries))
    reader = EntryReader(engine, mapping, tracker.report_fraction)
    candidate_ids = [pl.Series(dtype=pl.String), *map(reader.find_candidates, tracker.track(searched_entries))]
    candidates = pl.concat(candidate_ids).unique().sort().to_frame("patient_id")
    if candidates.is_empty():
        names = "; ".join(dict.fromkeys(map(str, searched_entries))) or "No table of diagnoses exists, so the source"
        raise InputError(
            f"{names}: has no diagnosis of a gastrointestinal bleed. If it should, check `code` and `system` in the "
            "mapping, or list the local codes of bleeds under [codes].",
            code="source.no_bleeds",
        )
    events: dict[str, pl.DataFrame] = {}

    def read_section(section: str, scope: pl.DataFrame) -> None:
        entries = [bound_entry for bound_entry in bound_entries if bound_entry.section == section]
        if frames := [reader.read_entry(bound_entry, scope) for bound_entry in tracker.track(entries)]:
            events[section] = pl.concat(frames)

    for section in SECTION_NAMES:
        if section not in ("medications", "measurements"):
            read_section(section, candidates)
    if "encounters" not in events:
        raise InputError("The source has none of the tables under [encounters].", code="source.missing_table")
    encounters = _merge_encounters(events["encounters"])
    bleeds = events["diagnoses"].filter(pl.col("coding_id").is_in(reader.list_coding_ids(BLEED_NAMES)))
    stays = find_bleed_stays(encounters, bleeds)
    windows = build_windows(stays, settings.window_hours)
    read_section("medications", windows.group_by("patient_id").agg(start=pl.lit(EARLIEST_TIME), end=pl.max("end")))
    read_section("measurements", windows)
    if "deaths" in events:
        events["deaths"] = events["deaths"].drop_nulls("death_time")

    codings = list(reader.codings)
    tables = {name: frame for name, frame in events.items() if name != "deaths"}
    tables |= {"encounters": encounters, "patients": _merge_patients(candidates, events)}
    end_entries = [bound_entry for bound_entry in bound_entries if bound_entry.section == "coverage"]
    end_dates = list(map(reader.find_last_date, tracker.track(end_entries)))
    # A source that states no end is known to last only until the last encounter that was read.
    last_encounter_date = encounters.select(pl.col("start").dt.date().max()).item()
    end_date = next(iter(end_dates), mapping.coverage.end) or last_encounter_date
    coverage = infer_coverage(mapping, bound_entries, events, codings, stays, end_date)
    unmapped_counts = _count_unmapped_codes(reader.unmapped_counts, codings, tables["patients"])
    return EventSelection(tables, codings, coverage, mapping.clock_zone, *unmapped_counts)


class _ProgressTracker:
    """Reports the reading of all entries as one stage, which never goes backwards."""

    def __init__(self, progress: ProgressCallback, entry_count: int) -> None:
        self._progress = progress
        self._entry_count = entry_count
        self._finished_count = 0
        self._step = 0

    def track(self, bound_entries: Sequence[BoundEntry]) -> Iterator[BoundEntry]:
        for bound_entry in bound_entries:
            self.report_fraction(0)
            yield bound_entry
            self._finished_count += 1
            self.report_fraction(0)

    def report_fraction(self, fraction: float) -> None:
        self._step = max(self._step, int((self._finished_count + min(fraction, 0.99)) * _STEPS_PER_ENTRY))
        self._progress("Selecting events", self._step, self._entry_count * _STEPS_PER_ENTRY)


def _select_agreed_value(*names: str) -> list[pl.Expr]:
    """Aggregate each column to its one value, or to null if its rows contradict each other."""
    columns = (pl.col(name).drop_nulls() for name in names)
    return [pl.when(column.n_unique() == 1).then(column.first()) for column in columns]


def _merge_encounters(encounters: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each encounter, from its first start to its last end: a table may have one for each ward."""
    encounters = encounters.drop_nulls("encounter_id").sort("start", *encounters.drop("start").columns, nulls_last=True)
    gap = pl.col("start") - pl.col("end").cum_max().shift().over("patient_id", "encounter_id")
    reused_ids = encounters.filter(pl.col("class").ne_missing("other")).filter(gap > _MAX_ROW_GAP)["encounter_id"]
    if len(reused_ids):
        raise InputError(
            f"The encounter {quote_text(reused_ids.min())} has rows that are more than {_MAX_ROW_GAP.days} days apart; "
            "expected each stay of a patient to have its own identifier. Correct `encounter` under [encounters], or "
            "omit those rows with `where_not`.",
            code="source.duplicate_key",
        )
    return encounters.group_by("patient_id", "encounter_id").agg(
        pl.col("start", "is_date").first(),
        pl.col("parent_id", "age", "site").drop_nulls().first(),
        pl.col("emergency_start").min(),
        pl.col("died").max(),
        pl.when(pl.col("end").last().is_not_null()).then(pl.col("end").max()),
        pl.when((pl.col("class") == "inpatient").any())
        .then(pl.lit("inpatient"))
        .otherwise(pl.col("class").drop_nulls().first())
        .alias("class"),
    )


def _merge_patients(candidates: pl.DataFrame, events: Mapping[str, pl.DataFrame]) -> pl.DataFrame:
    frames = [events["encounters"].group_by("patient_id").agg(_select_agreed_value("person_id"))]
    if "patients" in events:
        columns = _select_agreed_value("sex", "birth_date", "birth_year")
        frames.append(events["patients"].group_by("patient_id").agg(columns))
    if "deaths" in events:
        # A time is more exact than a date.
        deaths = events["deaths"].sort("is_death_date", "death_time")
        frames.append(deaths.unique("patient_id", keep="first", maintain_order=True))
    for frame in frames:
        candidates = candidates.join(frame, on="patient_id", how="left")
    return candidates


def _count_unmapped_codes(
    counts: Sequence[pl.DataFrame], codings: Sequence[Coding], patients: pl.DataFrame
) -> tuple[Counter[UnmappedCode], Counter[UnmappedCode]]:
    row_counts: Counter[UnmappedCode] = Counter()
    patient_counts: Counter[UnmappedCode] = Counter()
    if counts:
        # In a source with no calendar, `patient_id` is a stay.
        rows = pl.concat(counts).join(patients.select("patient_id", "person_id"), on="patient_id")
        totals = rows.group_by("coding_id").agg(pl.sum("row_count"), pl.col("person_id").n_unique())
        for coding_id, row_count, patient_count in totals.iter_rows():
            system, code, text, _, unit, _ = codings[coding_id]
            suggestion = find_possible_variable((text or code,), unit, is_laboratory=True) or ""
            unmapped_code = UnmappedCode("measurements", system, code, text, unit, suggestion=suggestion)
            row_counts[unmapped_code] += row_count
            patient_counts[unmapped_code] += patient_count
    return row_counts, patient_counts

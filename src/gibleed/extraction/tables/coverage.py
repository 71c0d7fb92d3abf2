"""What a source of tables can show: as its mapping declares, and otherwise as its entries and rows suggest."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date

import polars as pl

from gibleed.ehr.terminology import BLEED_NAMES, INTERVENTION_NAMES, INTERVENTION_SYSTEMS, PRODUCT_NAMES, TRANSFUSION
from gibleed.extraction.events import SourceCoverage
from gibleed.extraction.tables.codes import PROCEDURE_SYSTEMS, Coding
from gibleed.extraction.tables.queries import BoundEntry
from gibleed.extraction.tables.schema import DeathEntry, TableMapping

# With `transfusions = "if_common"`: a source that shows blood for fewer of the candidates records only some of it.
MIN_TRANSFUSED_FRACTION = 0.1
# With fewer distinct codes than this, an edition of ICD may be absent by chance.
_MIN_ICD_PROCEDURE_COUNT = 20
# A table with no row for any of this many patients probably spells their identifiers differently.
_MIN_UNMATCHED_PATIENT_COUNT = 20
_BLOOD_NAMES = frozenset({TRANSFUSION, *PRODUCT_NAMES})


def infer_coverage(
    mapping: TableMapping,
    bound_entries: Sequence[BoundEntry],
    events: Mapping[str, pl.DataFrame],
    codings: Sequence[Coding],
    stays: pl.DataFrame,
    end_date: date | None,
) -> SourceCoverage:
    """Return the coverage. A declaration counts only if a table that could bear it out exists and has rows.

    Parameters
    ----------
    mapping : TableMapping
    bound_entries : sequence of BoundEntry
        The entries whose tables exist.
    events : mapping of str to polars.DataFrame
        The candidates' events, by section.
    codings : sequence of Coding
        What each `coding_id` of `events` stands for.
    stays : polars.DataFrame
        The result of `find_bleed_stays`.
    end_date : datetime.date or None
        The last date that the source covers, if that is known.
    """

    is_small = stays["patient_id"].n_unique() < _MIN_UNMATCHED_PATIENT_COUNT

    def has_rows(section: str, is_populated: Callable[[BoundEntry], bool] = BoundEntry.has_rows) -> bool:
        entries = (bound_entry for bound_entry in bound_entries if bound_entry.section == section)
        return len(events.get(section, ())) > 0 or (is_small and any(map(is_populated, entries)))

    def list_codings(section: str) -> list[Coding]:
        return [codings[index] for index in events[section]["coding_id"].unique()] if section in events else []

    declared = mapping.coverage
    defined_names = {name for codes in mapping.codes.values() for code in codes.values() for name in code.means}
    procedure_codings = list_codings("procedures")
    recorded_names = {name for coding in (*procedure_codings, *list_codings("transfusions")) for name in coding.names}

    transfusions = declared.transfusions
    if transfusions == "if_common":
        is_common = _compute_transfused_fraction(events, codings, stays) >= MIN_TRANSFUSED_FRACTION
        transfusions = "stay" if is_common else "none"
    elif not (has_rows("transfusions") or (transfusions == "stay" and has_rows("procedures"))):
        transfusions = "none"
    elif transfusions is None:
        # If no code of blood is known, the table's silence means nothing.
        transfusions = "stay" if _BLOOD_NAMES & (recorded_names | defined_names) else "none"
    products = declared.products or [name for name in PRODUCT_NAMES if name in recorded_names | defined_names]

    has_procedures = declared.procedures
    if has_procedures is None:
        standard_count = sum(coding.system in INTERVENTION_SYSTEMS for coding in procedure_codings)
        knows_interventions = not (recorded_names | defined_names).isdisjoint(INTERVENTION_NAMES)
        has_procedures = knows_interventions or 2 * standard_count > len(procedure_codings)
        has_procedures &= not _is_icd_edition_missing(procedure_codings, list_codings("diagnoses"))

    death_entries = [bound_entry for bound_entry in bound_entries if bound_entry.section == "deaths"]
    has_deaths = declared.deaths
    if has_deaths is None:
        has_deaths = has_rows("deaths", _has_any_death)
    return SourceCoverage(
        transfusions=transfusions,
        products=tuple(products),
        has_orders=has_rows("orders"),
        has_procedures=has_procedures and has_rows("procedures"),
        has_deaths=has_deaths and bool(death_entries),
        has_readmissions=declared.readmissions and mapping.has_calendar,
        end_time=f"{end_date}T23:59:59Z" if end_date else None,
    )


def _is_icd_edition_missing(procedure_codings: Sequence[Coding], diagnosis_codings: Sequence[Coding]) -> bool:
    """Return whether many procedures are coded in ICD, but none in an edition in which some bleeds are coded."""
    systems = [coding.system for coding in procedure_codings if coding.system in PROCEDURE_SYSTEMS.values()]
    bleed_systems = {coding.system for coding in diagnosis_codings if coding.names & BLEED_NAMES}
    expected_systems = {PROCEDURE_SYSTEMS[system] for system in bleed_systems & PROCEDURE_SYSTEMS.keys()}
    return len(systems) >= _MIN_ICD_PROCEDURE_COUNT and not expected_systems.issubset(systems)


def _has_any_death(bound_entry: BoundEntry) -> bool:
    assert isinstance(bound_entry.entry, DeathEntry)
    names = [spec.column for spec in bound_entry.entry.time if spec.column and bound_entry.has_column(spec.column)]
    return bool(names) and bound_entry.has_rows(names)


def _compute_transfused_fraction(
    events: Mapping[str, pl.DataFrame], codings: Sequence[Coding], stays: pl.DataFrame
) -> float:
    blood_ids = [index for index, coding in enumerate(codings) if coding.names & _BLOOD_NAMES]
    is_in_stay = (pl.col("time").dt.date() >= pl.col("first_start").dt.date()) & (pl.col("time") <= pl.col("last_end"))
    transfused_ids: set[str] = set()
    for section in events.keys() & {"transfusions", "procedures"}:
        blood = events[section].filter(pl.col("coding_id").is_in(blood_ids)).select("patient_id", "time")
        transfused_ids.update(blood.join(stays, on="patient_id").filter(is_in_stay)["patient_id"])
    return len(transfused_ids) / max(stays["patient_id"].n_unique(), 1)

"""Selecting an episode's Observations: each variable's first for risk, and the latest vital signs for stability."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from gibleed.clinical.variables import Variable, get_variable
from gibleed.ehr.bundle import BundleEntry, PatientRecord
from gibleed.ehr.display_text import find_possible_variable, get_display_texts, get_texts_and_codes
from gibleed.ehr.elements import (
    JsonObject,
    TimeRange,
    get_codes,
    get_object,
    get_objects,
    get_string,
    parse_start_time,
    parse_time,
)
from gibleed.ehr.encounters import Episode
from gibleed.ehr.terminology import CodeMapping, Terminology, has_standard_code
from gibleed.ehr.unread_resources import MODIFIER_EXTENSION, UNKNOWN_CODE, UnreadResource
from gibleed.ehr.values import (
    RecordedValue,
    UnusableValueError,
    format_value,
    get_severity_key,
    get_unit_text,
    has_value,
    list_possible_values,
    read_value,
)
from gibleed.io.parsers.numbers import ParsedNumber, parse_number

VITAL_SIGNS = ("sbp", "heart_rate")
# The latest of these are read too, since they can contradict the latest vital signs.
_CROSS_CHECKED_SIGNS = ("dbp", "map", "shock_index")
# These must be from the reading that gives the systolic pressure.
PAIRED_PRESSURES = ("dbp", "map")
# A key that FHIR lacks, whose value is shared by the Observations that are made from one row of a table.
READING_KEY = "_reading"
# Triage may come before registration. Only results filed under the encounter get this allowance.
MAX_TIME_BEFORE_REGISTRATION = timedelta(hours=2)
# Results from this long before arrival may show that the episode began earlier than its encounters say.
ARRIVAL_LOOKBACK = timedelta(hours=24)
# Results this close in time count as one measurement.
MAX_MEASUREMENT_GAP = timedelta(minutes=5)

# Why a result cannot be the first of the episode.
UNDATED = "no time of sampling"
BEFORE_ARRIVAL = "before arrival, and not filed under the encounter"
LONG_BEFORE_ARRIVAL = "more than 2 hours before arrival"
OTHER_READING = "not known to be from the same reading as the systolic pressure"
# The remark on a vital sign that is not the latest.
SUPERSEDED = "a later reading could not be used"

# Among simultaneous results, the lowest rank is preferred.
_RANK_BY_STATUS = {"corrected": 0, "amended": 0, "final": 1, "preliminary": 2, "unknown": 2, "": 2}
_EXCLUDED_STATUSES = ("registered", "cancelled", "entered-in-error")


@dataclass(frozen=True)
class EpisodeResults:
    """An episode's Observations. Each field is keyed by variable."""

    first: dict[str, RecordedValue] = field(default_factory=dict)
    # The latest recent value of each vital sign.
    latest: dict[str, RecordedValue] = field(default_factory=dict)
    # The last value of each variable that was measured more than once.
    repeated: dict[str, RecordedValue] = field(default_factory=dict)
    # A result that would have been the first or the last, and could not be used.
    skipped: dict[str, UnreadResource] = field(default_factory=dict)
    # The variables whose `skipped` result is of this episode, and may be worse than the first value.
    possibly_worse: set[str] = field(default_factory=set)
    # An unusable result that came before the first value, and may be worse.
    unread_first: dict[str, UnreadResource] = field(default_factory=dict)
    # A result that is worse than the first value, and is dated before arrival but may be of this visit.
    before_arrival: dict[str, UnreadResource] = field(default_factory=dict)
    # An unusable pulse or systolic pressure that may be the latest.
    unread_latest: dict[str, UnreadResource] = field(default_factory=dict)


class _Candidate(NamedTuple):
    """A measurement that may supply the value of one variable."""

    time: TimeRange
    entry: BundleEntry
    # The Observation itself, or one of its components.
    measurement: JsonObject
    # Those of its code that name the variable.
    mappings: tuple[CodeMapping, ...]
    # Why it cannot be the first of this episode, if it cannot.
    timing_problem: str
    # Why its value cannot be used, if that is known.
    value_problem: str = ""

    @property
    def reading_key(self) -> str | int:
        """A value that the measurements of one panel, or of one row of a table, share."""
        return get_string(self.entry.resource, READING_KEY) or id(self.entry)

    def to_unread_resource(self) -> UnreadResource:
        concept = get_object(self.measurement, "code")
        problem = self.value_problem or self.timing_problem
        return UnreadResource(self.entry, problem, (concept,), format_value(self.measurement))

    def is_possibly_worse(self, variable: Variable, value: RecordedValue | None) -> bool:
        """Return whether it holds a number that could be worse than `value`, or any number if `value` is None."""
        return any(
            value is None or get_severity_key(variable.name, possible_value) > get_severity_key(variable.name, value)
            for possible_value in list_possible_values(self.measurement, variable)
        )


def read_results(
    record: PatientRecord,
    episode: Episode,
    terminology: Terminology,
    variables: Mapping[str, Variable],
    max_vital_sign_age: timedelta,
) -> EpisodeResults:
    """Read the results of `variables`. Vital signs older than `max_vital_sign_age` are not among the latest."""
    recent_start = episode.now - max_vital_sign_age
    start = episode.arrival or TimeRange(recent_start, recent_start)
    results = EpisodeResults()
    for name, candidates in _collect_candidates(record, episode, terminology, start).items():
        if name not in variables:
            continue
        variable = variables[name]
        _add_first_and_last(candidates, variable, terminology, results)
        if first := results.first.get(name):
            for candidate in candidates:
                if _may_precede_arrival(record, episode, candidate) and candidate.is_possibly_worse(variable, first):
                    results.before_arrival.setdefault(name, candidate.to_unread_resource())
        if name in (*VITAL_SIGNS, *_CROSS_CHECKED_SIGNS):
            recent_candidates = [candidate for candidate in candidates if candidate.time.latest >= recent_start]
            _add_latest(record, episode, recent_candidates, variable, terminology, results)
    return results


def read_first_results(
    record: PatientRecord, episode: Episode, terminology: Terminology, variables: Mapping[str, Variable]
) -> EpisodeResults:
    """Read only the `first` results of an `episode` that has an arrival, with the unusable ones that precede them."""
    assert episode.arrival
    results = EpisodeResults()
    for name, candidates in _collect_candidates(record, episode, terminology, episode.arrival).items():
        if name in variables:
            _add_first(candidates, variables[name], terminology, results)
    return results


def list_unissued_names(record: PatientRecord, episode: Episode, terminology: Terminology) -> set[str]:
    """Return the variables with a result that was sampled during `episode`, but issued after its prediction time."""
    names: set[str] = set()
    for entry in record.get_resources("Observation"):
        if episode.is_future(parse_time(get_string(entry.resource, "issued"), episode.time_zone)):
            effective = parse_start_time(entry.resource, "effective", episode.time_zone)
            if effective and effective.latest >= episode.start and not episode.is_future(effective):
                measurements = (entry.resource, *get_objects(entry.resource, "component"))
                names |= terminology.find_names(*(get_object(measurement, "code") for measurement in measurements))
    return names


def _collect_candidates(
    record: PatientRecord, episode: Episode, terminology: Terminology, start: TimeRange
) -> dict[str, list[_Candidate]]:
    """Return the measurements that may belong to an episode that began at `start`, by variable and time."""
    candidates = defaultdict(list)
    for entry in record.get_all_resources("Observation"):
        # An Observation with a `focus` is about someone else, such as a fetus.
        if entry.status in _EXCLUDED_STATUSES or entry.resource.get("focus"):
            continue
        if not (timing := _classify_timing(record, entry, episode, start)):
            continue
        time, timing_problem = timing
        if entry.has_modifier_extension:
            value_problem = MODIFIER_EXTENSION
        else:
            value_problem = "" if entry.status in _RANK_BY_STATUS else "unknown status"
        for measurement in (entry.resource, *get_objects(entry.resource, "component")):
            mappings = terminology.find_mappings(get_object(measurement, "code"))
            if not mappings and (name := _guess_variable(entry, measurement)):
                candidates[name].append(_Candidate(time, entry, measurement, (), timing_problem, UNKNOWN_CODE))
            if "valueString" in measurement and "/" in get_string(measurement, "valueString"):
                # A systolic pressure written as "98/60" also gives the diastolic.
                mappings += tuple(mapping._replace(name="dbp") for mapping in mappings if mapping.name == "sbp")
            for name, group in _group_mappings(mappings):
                candidates[name].append(_Candidate(time, entry, measurement, group, timing_problem, value_problem))
    for variable_candidates in candidates.values():
        if len(variable_candidates) > 1:
            variable_candidates.sort(key=lambda candidate: (candidate.time.latest, candidate.entry.reference))
    _exclude_other_readings(candidates, terminology)
    return candidates


def _exclude_other_readings(candidates: dict[str, list[_Candidate]], terminology: Terminology) -> None:
    """Give the problem OTHER_READING to each of PAIRED_PRESSURES that does not belong with the first systolic."""
    systolic_candidates = [candidate for candidate in candidates.get("sbp", ()) if not candidate.timing_problem]
    names = candidates.keys() & PAIRED_PRESSURES
    first = _find_first_usable(systolic_candidates, get_variable("sbp"), terminology)[0] if names else None
    if not (first and first.time):
        return
    time = first.time.latest
    simultaneous = [candidate for candidate in systolic_candidates if candidate.time.latest == time]
    systolic_values = _read_best_values(simultaneous, "sbp", terminology)
    first_keys = {key for key, value in systolic_values if value == first.value}
    other_keys = {candidate.reading_key for candidate in simultaneous} - first_keys
    for name in names:
        nearby = [
            candidate
            for candidate in candidates[name]
            if abs(candidate.time.latest - time) <= MAX_MEASUREMENT_GAP
            and not (candidate.timing_problem or candidate.reading_key in other_keys)
        ]
        same_time = [candidate for candidate in nearby if candidate.time.latest == time]
        paired = [candidate for candidate in same_time if candidate.reading_key in first_keys]
        if not paired:
            paired = same_time or nearby
            # Where both pressures have several values at one time, nothing shows which belong together.
            if _has_distinct_values(systolic_values) and _has_distinct_values(
                _read_best_values(paired, name, terminology)
            ):
                paired = []
        paired_ids = set(map(id, paired))
        candidates[name] = [
            candidate
            if candidate.timing_problem or id(candidate) in paired_ids
            else candidate._replace(timing_problem=OTHER_READING)
            for candidate in candidates[name]
        ]


def _read_best_values(
    candidates: list[_Candidate], name: str, terminology: Terminology
) -> list[tuple[str | int, object]]:
    """Return the reading key and the value of each usable candidate that has the most final status among those."""
    values = (
        (candidate, _find_first_usable([candidate], get_variable(name), terminology)[0]) for candidate in candidates
    )
    ranked = [(_RANK_BY_STATUS[item.entry.status], item.reading_key, value.value) for item, value in values if value]
    best_rank = min((rank for rank, _, _ in ranked), default=0)
    return [(key, value) for rank, key, value in ranked if rank == best_rank]


def _has_distinct_values(values_by_reading: list[tuple[str | int, object]]) -> bool:
    return len({value for _, value in values_by_reading}) > 1


@lru_cache(4096)
def _group_mappings(mappings: tuple[CodeMapping, ...]) -> list[tuple[str, tuple[CodeMapping, ...]]]:
    """Return each name in `mappings`, with the mappings that have it."""
    names = dict.fromkeys(mapping.name for mapping in mappings)
    return [(name, tuple(mapping for mapping in mappings if mapping.name == name)) for name in names]


def _classify_timing(
    record: PatientRecord, entry: BundleEntry, episode: Episode, start: TimeRange
) -> tuple[TimeRange, str] | None:
    """Return an Observation's time, and why it may not belong to the episode; None if it clearly does not."""
    effective = parse_start_time(entry.resource, "effective", episode.time_zone)
    # A fast path for the usual case, which a bedside monitor may repeat thousands of times.
    is_in_episode = effective and effective.is_exact and start.latest <= effective.earliest <= episode.now
    if effective and is_in_episode and "issued" not in entry.resource:
        return effective, ""
    earliest_allowed = start.earliest - MAX_TIME_BEFORE_REGISTRATION
    if effective and effective.latest < earliest_allowed:
        is_recent = effective.is_exact and effective.latest >= start.earliest - ARRIVAL_LOOKBACK
        return (effective, LONG_BEFORE_ARRIVAL) if is_recent else None
    issued = parse_time(get_string(entry.resource, "issued"), episode.time_zone)
    time = effective or issued
    if episode.is_future(time) or episode.is_future(issued) or (time and time.latest < earliest_allowed):
        return None
    if time is None or not time.has_day_precision:
        return TimeRange(earliest_allowed, episode.now), UNDATED
    if effective and effective.earliest >= start.latest:
        return effective, ""
    encounter = record.get_encounter_reference(entry)
    # If arrival is only a date, that day's timed results count unless they are another encounter's.
    is_on_arrival_day = effective is not None and effective.is_exact and effective.earliest >= start.earliest
    if (is_on_arrival_day and not encounter) or episode.includes_encounter(encounter):
        return time, ""
    return time, BEFORE_ARRIVAL if time.latest < start.earliest or encounter else UNDATED


def _guess_variable(entry: BundleEntry, measurement: JsonObject) -> str | None:
    """Return the variable that `measurement`, whose code is unknown, may hold a number of."""
    if not has_value(measurement):
        return None
    value_text = format_value(measurement)
    has_digit = any(map(str.isdigit, value_text))
    # An unrecordable pressure parses as 0.
    if not (has_digit or (value_text and parse_number(value_text, "sbp") == ParsedNumber(0))):
        return None
    concept = get_object(measurement, "code")
    unit = get_unit_text(measurement)
    if unit.casefold() in ("g/dl", "g/l") and not (get_display_texts(concept) or has_standard_code(concept)):
        return "haemoglobin"
    is_laboratory = "laboratory" in get_codes(*get_objects(entry.resource, "category"))
    return find_possible_variable(get_texts_and_codes(concept), unit, is_laboratory=is_laboratory)


def _add_first(
    candidates: list[_Candidate], variable: Variable, terminology: Terminology, results: EpisodeResults
) -> list[_Candidate]:
    """Add the first value of `variable` to `results`, or else a result that was unusable. Return those skipped."""
    name = variable.name
    episode_candidates = (candidate for candidate in candidates if not candidate.timing_problem)
    first, skipped = _find_first_usable(episode_candidates, variable, terminology)
    if first and first.time:
        results.first[name] = first
        for candidate in skipped:
            is_earlier = candidate.time.latest < first.time.latest - MAX_MEASUREMENT_GAP
            if is_earlier and candidate.is_possibly_worse(variable, first):
                results.unread_first.setdefault(name, candidate.to_unread_resource())
    if skipped:
        results.skipped[name] = skipped[0].to_unread_resource()
    elif first is None and candidates[-1].timing_problem:
        results.skipped[name] = candidates[-1].to_unread_resource()
    return skipped


def _add_first_and_last(
    candidates: list[_Candidate], variable: Variable, terminology: Terminology, results: EpisodeResults
) -> None:
    """Add the first and last values of `variable` to `results`, with the unusable results that would have been."""
    name = variable.name
    skipped = _add_first(candidates, variable, terminology, results)
    if first := results.first.get(name):
        episode_candidates = [candidate for candidate in candidates if candidate.timing_problem in ("", OTHER_READING)]
        last, skipped_later = _find_first_usable(reversed(episode_candidates), variable, terminology)
        skipped += skipped_later
        if last and last.time != first.time:
            results.repeated[name] = last
    undated = [candidate for candidate in candidates if candidate.timing_problem == UNDATED]
    possibly_worse = (candidate for candidate in (*skipped, *undated) if candidate.is_possibly_worse(variable, first))
    if worse_candidate := next(possibly_worse, None):
        results.possibly_worse.add(name)
        results.skipped[name] = worse_candidate.to_unread_resource()
    elif skipped:
        results.skipped[name] = skipped[0].to_unread_resource()


def _may_precede_arrival(record: PatientRecord, episode: Episode, candidate: _Candidate) -> bool:
    """Return whether `candidate` is dated before arrival, and yet may be of this visit."""
    if candidate.timing_problem not in (BEFORE_ARRIVAL, LONG_BEFORE_ARRIVAL):
        return False
    if episode.includes_encounter(record.get_encounter_reference(candidate.entry)):
        return True
    # The emergency visit that led to an admission may be missing from the record, or have no period.
    encounter = record.resolve_reference(get_object(candidate.entry.resource, "encounter"))
    return not episode.starts_in_emergency and not (encounter and get_object(encounter.resource, "period"))


def _add_latest(
    record: PatientRecord,
    episode: Episode,
    candidates: list[_Candidate],
    variable: Variable,
    terminology: Terminology,
    results: EpisodeResults,
) -> None:
    """Add the latest value of a vital sign to `results`, with any unusable measurement that may be as late."""
    timed = []
    untimed = []
    for candidate in reversed(candidates):
        if candidate.timing_problem == UNDATED or not candidate.time.is_exact:
            encounter = record.get_encounter_reference(candidate.entry)
            if has_value(candidate.measurement) and (not encounter or episode.includes_encounter(encounter)):
                untimed.append(candidate._replace(value_problem=candidate.value_problem or UNDATED))
        elif candidate.timing_problem != LONG_BEFORE_ARRIVAL:
            timed.append(candidate)
    latest, unread = _find_first_usable(timed, variable, terminology)
    if latest and latest.time:
        unread += [candidate for candidate in untimed if candidate.time.latest >= latest.time.latest]
        unread = [candidate for candidate in unread if not _is_duplicate(candidate, variable, latest)]
        # An older measurement may still show instability, but cannot establish current stability.
        results.latest[variable.name] = latest._replace(remark=SUPERSEDED) if unread else latest
    if unread and variable.name in VITAL_SIGNS:
        results.unread_latest[variable.name] = unread[0].to_unread_resource()


def _is_duplicate(candidate: _Candidate, variable: Variable, value: RecordedValue) -> bool:
    """Return whether `candidate` can be `value` recorded again under a second code, or is another part of its panel."""
    if candidate.value_problem == UNKNOWN_CODE and value.source and candidate.entry.reference == value.source:
        return True
    is_simultaneous = candidate.time == value.time or candidate.value_problem == UNDATED
    return is_simultaneous and any(
        possible_value.value == value.value for possible_value in list_possible_values(candidate.measurement, variable)
    )


def _find_first_usable(
    sorted_candidates: Iterable[_Candidate], variable: Variable, terminology: Terminology
) -> tuple[RecordedValue | None, list[_Candidate]]:
    """Return the first usable value, and the unusable candidates up to its time, each with its `value_problem`.

    Among simultaneous values, the most final status is preferred, and then the worst value.
    """
    skipped = []
    for _, simultaneous in groupby(sorted_candidates, key=lambda candidate: candidate.time.latest):
        usable = []
        for candidate in simultaneous:
            if candidate.value_problem:
                if has_value(candidate.measurement):
                    skipped.append(candidate)
                continue
            try:
                value = read_value(candidate.measurement, variable, candidate.mappings, terminology)
            except UnusableValueError as error:
                skipped.append(candidate._replace(value_problem=str(error)))
                continue
            if value:
                rank = _RANK_BY_STATUS[candidate.entry.status]
                remark = "not final" if rank == _RANK_BY_STATUS["preliminary"] else ""
                usable.append((rank, RecordedValue(*value[:3], candidate.time, candidate.entry.reference, remark)))
        if len(usable) > 1:
            usable.sort(key=lambda item: (-item[0], get_severity_key(variable.name, item[1]), item[1].source))
        if usable:
            return usable[-1][1], skipped
    return None, skipped

"""The published scores as `data/scores.toml` defines them: their items, purpose, cut-offs and sources."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

from gibleed.clinical.derived import is_derivable
from gibleed.clinical.scores.formulas import FORMULAS, Formula
from gibleed.clinical.scores.inputs import JUDGEMENT, VIRTUAL_INPUTS, get_source_variables
from gibleed.clinical.scores.points_table import PointsTable
from gibleed.clinical.translations import translate_term
from gibleed.clinical.variables import get_variable_label
from gibleed.utils.resources import load_packaged_toml


@dataclass(frozen=True)
class ScoreNote:
    """A remark on one patient's score. `key` is "<score>.<name>", and `text` is in English."""

    key: str
    text: str

    def get_text(self, language: str = "en") -> str:
        """Return the text in `language`, or in English if it has no translation."""
        return translate_term(f"score_note.{self.key}", self.text, language)


@dataclass(frozen=True, eq=False)
class ScoreItem:
    """One item of a score. The header of scores.toml describes `points`, `instead` and `at_least`."""

    key: str
    label: str
    points: PointsTable
    instead: PointsTable | None
    at_least: PointsTable | None
    note: ScoreNote | None

    @property
    def required_variables(self) -> tuple[str, ...]:
        """The variables of the item as published."""
        return _list_table_variables(self.points)

    @cached_property
    def used_variables(self) -> frozenset[str]:
        """Every variable that can change the item's points."""
        tables = [table for table in (self.points, self.instead, self.at_least) if table]
        return frozenset(source for table in tables for name in table.inputs for source in get_source_variables(name))

    def find_missing_variables(self, available_names: Collection[str]) -> tuple[str, ...]:
        """Return the required variables that are unavailable, or none if the `instead` table can replace them."""
        if self.instead and JUDGEMENT not in self.instead.inputs:
            substitutes = _list_table_variables(self.instead)
            if not _find_unavailable(substitutes, available_names):
                return ()
        return _find_unavailable(self.required_variables, available_names)


@dataclass(frozen=True, eq=False)
class Score:
    """A published score. In every score, a higher total is worse."""

    key: str
    # `label` and `predicts` are in English.
    label: str
    bleed: Literal["upper", "lower", "both"]
    predicts: str
    source: str
    items: tuple[ScoreItem, ...]
    # Each note, with a table that gives 1 where it applies.
    notes: Mapping[ScoreNote, PointsTable]
    # BLEED is 1 if any item holds.
    total: Literal["sum", "any"] = "sum"
    # A score with a formula has no items. The formula says where its note applies.
    formula: Formula | None = None
    formula_note: ScoreNote | None = None
    # The yes/no variable of the disease that the score was developed in, if any.
    population: str = ""
    # Why the definition is provisional; empty if two sources agree on it.
    provisional: str = ""
    # Whether this is another interpretation of a score that is also listed.
    variant: bool = False
    # Whether the score is in everyday use, so that the service requests its variables and shows it first.
    primary: bool = False
    # Whether a validation of the scores compares the others with this one.
    reference: bool = False
    # The published cut-offs. They describe the score: only a guideline's rule may call a patient low risk.
    low_at_most: int | None = None
    high_at_least: int | None = None
    high_above: float | None = None

    @property
    def maximum(self) -> int | None:
        """The highest possible total, or None for a ratio."""
        if self.formula:
            return self.formula.maximum
        item_maximums = [max(item.points.conditions) for item in self.items]
        return max(item_maximums) if self.total == "any" else sum(item_maximums)

    @property
    def is_ratio(self) -> bool:
        """Whether the total is a ratio, as the shock index is, and not whole points."""
        return self.maximum is None

    @property
    def required_variables(self) -> tuple[str, ...]:
        """The variables of the score as published."""
        if self.formula:
            return self.formula.required_variables
        return tuple(dict.fromkeys(name for item in self.items for name in item.required_variables))

    @property
    def requested_variables(self) -> tuple[str, ...]:
        """The variables that the service asks for besides the required ones."""
        names = self.formula.requested_variables if self.formula else ()
        return (*names, self.population) if self.population else names

    @cached_property
    def used_variables(self) -> frozenset[str]:
        """Every variable that can change the score, including substitutes."""
        if self.formula:
            names = (*self.formula.required_variables, *self.formula.optional_variables)
            return frozenset(source for name in names for source in get_source_variables(name))
        return frozenset(name for item in self.items for name in item.used_variables)

    def get_label(self, language: str = "en") -> str:
        """Return the label in `language`, or in English if it has no translation."""
        return translate_term(f"score.{self.key}.label", self.label, language)

    def get_predicts(self, language: str = "en") -> str:
        """Return what the score predicts, in `language`, or in English if it has no translation."""
        return translate_term(f"score.{self.key}.predicts", self.predicts, language)

    def find_missing_variables(self, available_names: Collection[str]) -> tuple[str, ...]:
        """Return the required variables that are not available, derivable or replaced by a substitute."""
        if self.formula:
            return _find_missing_formula_variables(self.key, self.formula, available_names)
        missing_names = [name for item in self.items for name in item.find_missing_variables(available_names)]
        return tuple(dict.fromkeys(missing_names))

    def is_computable(self, available_names: Collection[str]) -> bool:
        """Return whether `available_names` suffice to compute the score."""
        return not self.find_missing_variables(available_names)

    def applies_to(self, bleed: str) -> bool:
        """Return whether the score was developed for a study's type of bleed: upper, lower, mixed or other."""
        if bleed == "other":
            return self.is_ratio
        return bleed in ("mixed", self.bleed) or self.bleed == "both"


def list_scores() -> tuple[Score, ...]:
    """Return every score, in the order of scores.toml."""
    return tuple(_load_scores().values())


def get_score(key: str) -> Score:
    """Return the score `key`, or raise KeyError."""
    return _load_scores()[key]


def _list_table_variables(table: PointsTable) -> tuple[str, ...]:
    return tuple(source for name in table.inputs for source in VIRTUAL_INPUTS.get(name, (name,)))


def _find_missing_formula_variables(key: str, formula: Formula, available_names: Collection[str]) -> tuple[str, ...]:
    if key in formula.optional_variables and key in available_names:
        return ()
    missing_names = _find_unavailable(formula.required_variables, available_names)
    # The total would be determined only for extreme patients, who must not be compared as if they were the cohort.
    if _find_unavailable(formula.optional_variables, available_names) == formula.optional_variables:
        return (*missing_names, *formula.requested_variables)
    return missing_names


def _find_unavailable(names: Collection[str], available_names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in available_names and not is_derivable(name, available_names))


def _build_item(score_key: str, item_key: str, entry: Mapping[str, Any]) -> ScoreItem:
    tables = {
        role: PointsTable({int(points): condition for points, condition in entry[role].items()})
        for role in ("points", "instead", "at_least")
        if role in entry
    }
    return ScoreItem(
        key=item_key,
        label=entry.get("label", get_variable_label(item_key)),
        points=tables["points"],
        instead=tables.get("instead"),
        at_least=tables.get("at_least"),
        note=ScoreNote(f"{score_key}.{item_key}", entry["note"]) if "note" in entry else None,
    )


@cache
def _load_scores() -> dict[str, Score]:
    scores: dict[str, Score] = {}
    for key, entry in load_packaged_toml("clinical/data/scores.toml").items():
        items = {name: _build_item(key, name, item_entry) for name, item_entry in entry.pop("items", {}).items()}
        notes = {
            ScoreNote(f"{key}.{name}", note_entry["text"]): PointsTable({1: note_entry["condition"]})
            for name, note_entry in entry.pop("notes", {}).items()
        }
        if "formula" in entry:
            entry["formula"] = FORMULAS[entry["formula"]]
            entry["formula_note"] = ScoreNote(f"{key}.formula", entry["formula_note"])
        if "based_on" in entry:
            base_score = scores[entry.pop("based_on")]
            excluded_keys = entry.pop("without", ())
            items = {item.key: item for item in base_score.items if item.key not in excluded_keys} | items
            entry = {"bleed": base_score.bleed, "predicts": base_score.predicts, "source": base_score.source} | entry
        scores[key] = Score(key=key, items=tuple(items.values()), notes=notes, **entry)
    return scores

"""Comparing a patient's haemoglobin with the guidelines' thresholds for red cells (`data/transfusion_guidelines.toml`).

The thresholds are for stable adults, and haemoglobin lags behind acute blood loss. A threshold is therefore reported as
not reached only for a patient who is known to be a stable adult.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from gibleed.clinical.derived import add_derived_values
from gibleed.clinical.intervals import get_value_interval
from gibleed.clinical.patients import Patients
from gibleed.clinical.safety import (
    DEFAULT_INSTABILITY_LIMITS,
    MIN_ADULT_AGE,
    MIN_MEAN_PRESSURE,
    SITE_VARIABLE,
    InstabilityLimits,
    assess_instability,
    format_ternary,
    is_child,
    is_eligible_for_low_risk,
    match_site,
)
from gibleed.utils.resources import load_packaged_toml
from gibleed.utils.typing import BoolArray, FloatArray

# The components of `cardiovascular_disease`.
CARDIOVASCULAR_VARIABLES = ("heart_failure", "ischaemic_heart_disease")
_CAUSE_VARIABLES = ("suspected_cause", "cause")
_LIVER_VARIABLES = ("liver_disease", "cirrhosis", "liver_failure_or_portal_hypertension")
# Every variable that can change a comparison.
GUIDELINE_VARIABLES = frozenset(
    ("haemoglobin", "sbp", "dbp", "map", "heart_rate", "shock_index", "age", "cardiovascular_disease", "stroke")
).union(CARDIOVASCULAR_VARIABLES, _CAUSE_VARIABLES, _LIVER_VARIABLES, [SITE_VARIABLE])
# Each study names its own causes. Only these names select the variceal guideline alone; any other leaves both.
_VARICEAL_LEVEL_PATTERN = re.compile(
    r"((o?esophageal|gastric)[ _])?(varices|varix|variceal)([ _](bleed|bleeding|ha?emorrhage))?"
    r"|(食管)?(胃底)?静脉曲张(破裂)?(出血)?",
    re.IGNORECASE,
)

# Why the thresholds cannot be applied to a patient, in order of precedence.
Exclusion = Literal["unstable", "child", "hypotensive", "stability_unknown", "age_unknown", "implausible"]
Comparison = Literal["reached", "not_reached", "undetermined"]
Conclusion = Exclusion | Comparison | Literal["haemoglobin_unknown", "depends_on_history"]


@dataclass(frozen=True)
class TransfusionGuideline:
    """One guideline's thresholds, in g/L. The data file describes the fields."""

    body: str
    year: int
    source: str
    site: str
    threshold: float
    cardiovascular_threshold: float | None = None
    cardiovascular_provisional: str = ""
    cause: str = ""
    operator: str = ""
    target: tuple[float, float] | None = None

    @property
    def key(self) -> str:
        """The guideline's identifier in outputs, such as "upper_acg_2021"."""
        return f"{self.site}_{self.body.lower()}_{self.year}"

    @property
    def label(self) -> str:
        """The guideline's display name, such as "ACG 2021"."""
        return f"{self.body} {self.year}"


class ThresholdComparison(NamedTuple):
    """A patient's haemoglobin against one threshold. `threshold` is None if the data file has no figure."""

    guideline: TransfusionGuideline
    is_cardiovascular: bool
    threshold: float | None
    comparison: Comparison


@dataclass(frozen=True)
class GuidelineAssessment:
    """What the guidelines say for one patient.

    Attributes
    ----------
    conclusion : str
        An `Exclusion`, if one holds. Otherwise "haemoglobin_unknown"; "reached" if a threshold is reached whatever the
        unknown history; "not_reached" if none is; "depends_on_history" if only a threshold for cardiovascular disease
        is, and that history is unknown; or "undetermined" if the haemoglobin is a bound that spans a threshold.
    is_reached : bool
        Whether a threshold is reached whatever the unknown history, even if an exclusion holds.
    cardiovascular_disease : {"yes", "no", "unknown"}
    comparisons : tuple of ThresholdComparison
        Each threshold that may apply. Empty for a child. Under an exclusion, none is "not_reached".
    """

    conclusion: Conclusion
    is_reached: bool
    cardiovascular_disease: str
    comparisons: tuple[ThresholdComparison, ...]


@cache
def list_transfusion_guidelines() -> tuple[TransfusionGuideline, ...]:
    """Return every guideline, in the order of the data file."""
    entries = load_packaged_toml("clinical/data/transfusion_guidelines.toml")["guidelines"]
    return tuple(
        TransfusionGuideline(**entry | {"target": tuple(entry["target"]) if "target" in entry else None})
        for entry in entries
    )


def assess_transfusion_guidelines(
    patients: Patients, limits: InstabilityLimits = DEFAULT_INSTABILITY_LIMITS, *, bleed: str
) -> list[GuidelineAssessment]:
    """Compare each patient's haemoglobin with the thresholds that may apply. An unknown site or history excludes none.

    Parameters
    ----------
    patients : Patients
    limits : InstabilityLimits, default=DEFAULT_INSTABILITY_LIMITS
    bleed : {"upper", "lower", "mixed"}
        The study's type of bleed, for `match_site`.
    """
    patients = add_derived_values(patients)
    exclusion_masks = _find_exclusions(patients, limits)
    cardiovascular_states = format_ternary(_assess_cardiovascular_disease(patients)).tolist()
    scope_masks = _find_guideline_scopes(patients, bleed)
    haemoglobin = get_value_interval(patients, "haemoglobin")
    missing_mask = np.isnan(patients.get_column("haemoglobin"))
    assessments = []
    for row_index, cardiovascular_disease in enumerate(cardiovascular_states):
        exclusion = next((key for key, mask in exclusion_masks.items() if mask[row_index]), None)
        # Under an exclusion, blood may be needed at any haemoglobin, as if the true value could be arbitrarily low.
        min_haemoglobin = 0.0 if exclusion else haemoglobin.low[row_index]
        comparisons = tuple(
            comparison
            for guideline, scope_mask in scope_masks.items()
            if scope_mask[row_index]
            for comparison in _compare_with_thresholds(
                guideline, cardiovascular_disease, min_haemoglobin, haemoglobin.high[row_index]
            )
        )
        conclusion = _combine_comparisons(comparisons, cardiovascular_disease)
        is_reached = conclusion == "reached"
        if missing_mask[row_index]:
            conclusion = "haemoglobin_unknown"
        assessments.append(
            GuidelineAssessment(exclusion or conclusion, is_reached, cardiovascular_disease, comparisons)
        )
    return assessments


def _find_exclusions(patients: Patients, limits: InstabilityLimits) -> dict[Exclusion, BoolArray]:
    instability = assess_instability(patients, limits)
    has_mean_pressure = ~np.isnan(patients.get_column("map"))
    has_haemoglobin = ~np.isnan(patients.get_column("haemoglobin"))
    return {
        "unstable": instability == 1,
        "child": is_child(patients),
        "hypotensive": has_mean_pressure & (get_value_interval(patients, "map").low < MIN_MEAN_PRESSURE),
        "stability_unknown": np.isnan(instability),
        "age_unknown": get_value_interval(patients, "age").low < MIN_ADULT_AGE,
        "implausible": has_haemoglobin & ~is_eligible_for_low_risk(patients, instability, ()),
    }


def _assess_cardiovascular_disease(patients: Patients) -> FloatArray:
    """Return 1, 0 or NaN. A stroke may count as cardiovascular disease, so it prevents 0."""
    recorded = patients.get_column("cardiovascular_disease")
    present_mask = _has_any(patients, ("cardiovascular_disease", *CARDIOVASCULAR_VARIABLES))
    return np.where(present_mask, 1.0, np.where(_has_any(patients, ("stroke",)), np.nan, recorded))


def is_variceal_cause(cause: str) -> bool:
    """Return whether a study's name for a cause of bleeding means varices."""
    return bool(_VARICEAL_LEVEL_PATTERN.fullmatch(cause))


def find_variceal_patients(patients: Patients) -> BoolArray:
    """Return the mask of the patients whose suspected or confirmed cause of bleeding is varices."""
    variceal_mask = np.zeros(patients.size, dtype=bool)
    for name in _CAUSE_VARIABLES:
        codes = [code for code, level in enumerate(patients.levels.get(name, ())) if is_variceal_cause(level)]
        variceal_mask |= np.isin(patients.get_column(name), codes)
    return variceal_mask


def _find_guideline_scopes(patients: Patients, bleed: str) -> dict[TransfusionGuideline, BoolArray]:
    """Return the patients to whom each guideline may apply, by their age and their site and cause of bleeding."""
    variceal_mask = find_variceal_patients(patients)
    no_liver_disease_mask = (patients.get_column("liver_disease") == 0) & ~_has_any(patients, _LIVER_VARIABLES)
    cause_masks = {"": np.True_, "variceal": variceal_mask | ~no_liver_disease_mask, "non_variceal": ~variceal_mask}
    site_masks = {site: match_site(patients, site, bleed=bleed) != 0 for site in ("upper", "lower")}
    child_mask = is_child(patients)
    return {
        guideline: site_masks[guideline.site] & cause_masks[guideline.cause] & ~child_mask
        for guideline in list_transfusion_guidelines()
    }


def _has_any(patients: Patients, names: tuple[str, ...]) -> BoolArray:
    return np.any([patients.get_column(name) == 1 for name in names], axis=0)


def _compare_with_thresholds(
    guideline: TransfusionGuideline, cardiovascular_disease: str, min_haemoglobin: float, max_haemoglobin: float
) -> Iterator[ThresholdComparison]:
    """Yield a comparison for the threshold that `cardiovascular_disease` selects, or for both if it is "unknown"."""
    is_reached = np.less if guideline.operator == "<" else np.less_equal
    for is_cardiovascular in {"no": [False], "yes": [True], "unknown": [False, True]}[cardiovascular_disease]:
        threshold = guideline.cardiovascular_threshold if is_cardiovascular else guideline.threshold
        comparison: Comparison = "undetermined"
        # Cardiovascular disease never lowers a threshold.
        if is_reached(max_haemoglobin, threshold or guideline.threshold):
            comparison = "reached"
        elif threshold is not None and not is_reached(min_haemoglobin, threshold):
            comparison = "not_reached"
        yield ThresholdComparison(guideline, is_cardiovascular, threshold, comparison)


def _combine_comparisons(comparisons: tuple[ThresholdComparison, ...], cardiovascular_disease: str) -> Conclusion:
    reached_histories = {entry.is_cardiovascular for entry in comparisons if entry.comparison == "reached"}
    if reached_histories:
        is_conditional = cardiovascular_disease == "unknown" and reached_histories == {True}
        return "depends_on_history" if is_conditional else "reached"
    outcomes = {entry.comparison for entry in comparisons if entry.threshold is not None}
    return "not_reached" if outcomes == {"not_reached"} else "undetermined"

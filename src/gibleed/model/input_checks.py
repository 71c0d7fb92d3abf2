"""Flags for inputs that are missing, inexact, invalid or outside the development data, and the status they imply."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gibleed.clinical.conflicts import CONFLICT_RULES
from gibleed.clinical.derived import find_recorded_bounds, get_components
from gibleed.clinical.patients import PRESSURE_VARIABLES, Patients
from gibleed.clinical.safety import SITE_VARIABLE, VITAL_VARIABLES, find_implausible_values, match_site
from gibleed.clinical.variables import get_variable
from gibleed.model.functions.equation import EquationFunction
from gibleed.model.inputs import EncodedInputs, ModelInput
from gibleed.utils.arrays import find_distinct_rows
from gibleed.utils.typing import BoolArray


class FlagDefinition(NamedTuple):
    """The `status` column that a flag implies, and the text that introduces its variables in the `detail` column."""

    status: str
    description: str


# In increasing order of severity. The keys appear in HTTP responses.
FLAG_DEFINITIONS = {
    "estimated": FlagDefinition("estimated", "estimated"),
    "raised": FlagDefinition("estimated", "raised to agree with other values"),
    "bound": FlagDefinition("estimated", "given only as a bound"),
    "implausible": FlagDefinition("outside_range", "implausible value"),
    "outside": FlagDefinition("outside_range", "outside the development range"),
    "unseen": FlagDefinition("outside_range", "category not seen in development"),
    "lacking": FlagDefinition("not_scored", "required but blank"),
    "unusable": FlagDefinition("not_scored", "required but not a category seen in development"),
    "undefined": FlagDefinition("not_scored", "the equation is undefined at this value"),
    "impossible": FlagDefinition("not_scored", "impossible value"),
    "contradictory": FlagDefinition("not_scored", "contradictory values"),
}
FLAG_CODES = {flag: code for code, flag in enumerate(FLAG_DEFINITIONS, start=1)}
_FLAGS_BY_CODE = dict(enumerate(FLAG_DEFINITIONS, start=1))


@dataclass(frozen=True)
class InputFlags:
    """The flag of each patient and variable.

    Attributes
    ----------
    names : tuple of str
        The variable of each column. A variable that can have two flags at once is listed twice.
    codes : ndarray of shape (n_patients, n_names)
        A value of FLAG_CODES, or 0 for no flag.
    """

    names: tuple[str, ...]
    codes: NDArray[np.uint8]

    @property
    def rejected_mask(self) -> BoolArray:
        """The patients whose status is "not_scored"."""
        return self.codes.max(axis=1) >= FLAG_CODES["lacking"]

    @property
    def in_range_mask(self) -> BoolArray:
        """The patients whose status is "ok" or "estimated": the development data had similar patients."""
        return self.codes.max(axis=1) <= FLAG_CODES["bound"]

    def get_row_flags(self, row_index: int) -> dict[str, list[str]]:
        """Return one patient's flagged variables by flag, the most severe flag first."""
        names_by_code: dict[int, list[str]] = {}
        row_codes = self.codes[row_index]
        for index in row_codes.nonzero()[0].tolist():
            names_by_code.setdefault(row_codes.item(index), []).append(self.names[index])
        return {_FLAGS_BY_CODE[code]: names_by_code[code] for code in sorted(names_by_code, reverse=True)}

    def attribute_to_recorded(self, recorded_variables: Collection[str], patients: Patients) -> "InputFlags":
        """Move the flag of each missing input that is not in `recorded_variables` to its missing components."""
        names = list(self.names)
        columns = None
        for index, name in enumerate(self.names):
            is_derived = name not in recorded_variables and get_components(name)
            if not is_derived or name in self.names[:index] or not self.codes[:, index].any():
                continue
            columns = columns or list(self.codes.T.copy())
            for component in _iter_recorded_components(name, recorded_variables):
                missing_mask = np.isnan(patients.get_column(name)) & np.isnan(patients.get_column(component))
                if component not in names:
                    names.append(component)
                    columns.append(np.zeros_like(columns[index]))
                component_index = names.index(component)
                columns[component_index] = np.maximum(columns[component_index], self.codes[:, index] * missing_mask)
                columns[index][missing_mask] = 0
        return InputFlags(tuple(names), np.column_stack(columns)) if columns else self

    def format_columns(self, *, reject: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the `status` and `detail` columns. Without `reject`, "not_scored" becomes "estimated"."""
        flagged_indices = self.codes.max(axis=1).nonzero()[0]
        # Each distinct pattern of flags is formatted once.
        example_indices, pattern_indices = find_distinct_rows(self.codes[flagged_indices])
        texts = [_format_row(self.get_row_flags(index), reject) for index in flagged_indices[example_indices]]
        statuses, details = np.array([("ok", ""), *texts], dtype=object).T
        text_indices = np.zeros(len(self.codes), dtype=np.int64)
        text_indices[flagged_indices] = pattern_indices + 1
        return statuses[text_indices], details[text_indices]


def _iter_recorded_components(name: str, recorded_variables: Collection[str]) -> Iterator[str]:
    for component in get_components(name):
        if component in recorded_variables:
            yield component
        else:
            yield from _iter_recorded_components(component, recorded_variables)


def _format_row(row_flags: dict[str, list[str]], reject: bool) -> tuple[str, str]:
    status = FLAG_DEFINITIONS[next(iter(row_flags))].status
    if status == "not_scored":
        if reject:
            row_flags = {flag: names for flag, names in row_flags.items() if FLAG_DEFINITIONS[flag].status == status}
        else:
            status = "estimated"
    return status, format_flags(row_flags)


def format_flags(row_flags: dict[str, list[str]]) -> str:
    """Format the result of `InputFlags.get_row_flags` as the text of `detail`."""
    return "; ".join(f"{FLAG_DEFINITIONS[flag].description}: {', '.join(names)}" for flag, names in row_flags.items())


class InputLimits:
    """What a model requires of its inputs, as arrays with one entry for each input."""

    def __init__(self, inputs: Sequence[ModelInput], equations: Sequence[EquationFunction] = ()) -> None:
        self.equations = equations
        self.names = tuple(model_input.name for model_input in inputs)
        # A derived input is not flagged itself; its components are.
        self.raw_mask = np.array([not model_input.components for model_input in inputs])
        # An implausible value of one of these excludes low risk.
        raw_names = [model_input.name for model_input in inputs if not model_input.components]
        self.checked_names = (*raw_names, *PRESSURE_VARIABLES)
        self.required_mask = np.array([model_input.required for model_input in inputs])
        self.minimums, self.maximums = np.array([_get_development_range(model_input) for model_input in inputs]).T


def _get_development_range(model_input: ModelInput) -> tuple[float, float]:
    if model_input.kind == "yesno" and model_input.level_fractions:
        no_fraction, yes_fraction = model_input.level_fractions
        return (-np.inf if no_fraction else 1, np.inf if yes_fraction else 0)
    return (model_input.quantiles[0], model_input.quantiles[-1]) if model_input.quantiles else (-np.inf, np.inf)


def flag_inputs(limits: InputLimits, patients: Patients, encoded: EncodedInputs, bleed: str) -> InputFlags:
    """Flag each patient's inputs. `bleed` is the type of bleed that the model was developed on."""
    missing_mask = np.isnan(encoded.values)
    codes = missing_mask.astype(np.uint8)
    codes[(encoded.values < limits.minimums) | (encoded.values > limits.maximums)] = FLAG_CODES["outside"]
    codes[encoded.unseen_mask] = FLAG_CODES["unseen"]
    codes[missing_mask & limits.required_mask] = FLAG_CODES["lacking"]
    codes[encoded.unseen_mask & limits.required_mask] = FLAG_CODES["unusable"]
    for equation in limits.equations:
        for input_index, undefined_mask in equation.iter_undefined_inputs(encoded.values):
            codes[undefined_mask, input_index] = FLAG_CODES["undefined"]
    codes *= limits.raw_mask
    names = list(limits.names)
    for flag, name, mask in _iter_suspect_values(limits, patients, bleed):
        if name not in names:
            names.append(name)
            codes = np.pad(codes, ((0, 0), (0, 1)))
        column = codes[:, names.index(name)]
        column[mask] = np.maximum(column[mask], FLAG_CODES[flag])

    # These get columns of their own, so that a value that is also out of range has both flags.
    if inexact_values := list(_iter_inexact_values(limits, patients)):
        names += [name for _, name, _ in inexact_values]
        codes = np.column_stack([codes, *(mask * np.uint8(FLAG_CODES[flag]) for flag, _, mask in inexact_values)])
    return InputFlags(tuple(names), codes)


def _iter_suspect_values(limits: InputLimits, patients: Patients, bleed: str) -> Iterator[tuple[str, str, BoolArray]]:
    """Yield the flag, variable and rows of values that make a result unreliable even if they are not model inputs."""
    for name, mask in find_implausible_values(patients, limits.checked_names).items():
        yield "implausible", name, mask
    if SITE_VARIABLE in patients.values and bleed in get_variable(SITE_VARIABLE).levels:
        yield "unseen", SITE_VARIABLE, match_site(patients, bleed, bleed=bleed) == 0
    for name, mask in patients.invalid_masks.items():
        if name in limits.names or name in VITAL_VARIABLES:
            yield "impossible", name, mask
    for rule in CONFLICT_RULES:
        conflict_mask = patients.conflict_masks.get(rule.key)
        if conflict_mask is not None and any(name in limits.names or name in VITAL_VARIABLES for name in rule.names):
            for name in rule.names:
                if name in patients.rejected_values:
                    yield "contradictory", name, conflict_mask & ~np.isnan(patients.rejected_values[name])


def _iter_inexact_values(limits: InputLimits, patients: Patients) -> Iterator[tuple[str, str, BoolArray]]:
    """Yield the flag, variable and rows of inputs that were raised to a floor or recorded as a bound."""
    for name, mask in patients.raised_masks.items():
        if name in limits.names:
            yield "raised", name, mask
    if patients.bounds:
        for name, sides in find_recorded_bounds(patients, limits.names).items():
            yield "bound", name, sides != 0

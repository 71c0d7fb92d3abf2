"""The pydantic models of a study file's tables. Their field names are the file's keys."""

import re
from datetime import date
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from gibleed.clinical import rockall
from gibleed.clinical.safety import InstabilityLimits
from gibleed.clinical.units import find_dose_unit
from gibleed.clinical.variables import VariableKind, find_variable
from gibleed.io.parsers.dates import DateOrder
from gibleed.utils.config import ConfigSection

# Appended to a method's name to name its reduced model.
REDUCED_MODEL_SUFFIX = "_short"


DirectionName = Literal["up", "down", "free"]
ProductName = Literal["red_cells", "plasma", "platelets", "cryoprecipitate"]
BleedType = Literal["upper", "lower", "mixed", "other"]
# The keys of [data] that name a column whose header may differ between files.
ROLE_KEYS = ("patient", "site", "date", "cause")
_RISK_UNIT_ALIASES = {"percent": "%", "percentage": "%", "proportion": "fraction", "probability": "fraction"}


def _coerce_to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _coerce_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float | date) else value


def _expand_column_shorthand(value: Any) -> Any:
    return {"column": value} if isinstance(value, str) else value


def _expand_file_shorthand(value: Any) -> Any:
    return {"file": value} if isinstance(value, str) else value


StringList = Annotated[list[str], BeforeValidator(_coerce_to_list)]
# The header of a date or timestamp, or the headers of a date and of its time of day.
TimestampHeaders = Annotated[
    list[Annotated[str, Field(min_length=1)]], Field(max_length=2), BeforeValidator(_coerce_to_list)
]
CodeText = Annotated[str, BeforeValidator(_coerce_to_text)]
CodeList = Annotated[list[CodeText], BeforeValidator(_coerce_to_list)]


class FileOptions(ConfigSection):
    """The options for reading a file, given under `[data]` or in one entry of `[[data.files]]`."""

    sheet: str | int | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: DateOrder | None = None


class DataFile(FileOptions):
    """One entry of `[[data.files]]`. `columns` and `units` are keyed by study name, such as `haemoglobin`."""

    file: str
    site: CodeText | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    units: dict[str, str] = Field(default_factory=dict)


class DataSection(FileOptions):
    """The `[data]` table."""

    # None if the study has `files`, or if the caller supplies the data.
    file: str | None = None
    files: list[Annotated[DataFile, BeforeValidator(_expand_file_shorthand)]] = Field(default_factory=list)
    bleed: BleedType
    moment: Literal["arrival", "after_labs", "after_endoscopy"] = "after_labs"
    patient: str | None = None
    site: str | None = None
    date: str | None = None
    cause: str | None = None
    period: str | None = None
    subgroups: StringList = Field(default_factory=list)
    # Missing-value codes that apply to every column of values.
    missing: CodeList = Field(default_factory=list)
    simulated: bool = False
    # Overrides the error for rows that look like repeated measurements within one visit.
    one_row_per_visit: bool = False


class CodedSpec(ConfigSection):
    """The keys common to every entry that reads a column."""

    missing: CodeList = Field(default_factory=list)
    # Declares the column correct, which makes warnings of its plausibility errors.
    confirmed: bool = False
    # Remarks after a number, as in "82 (GP)", that do not change its meaning.
    ignore_remarks: CodeList = Field(default_factory=list)


class BooleanSpec(CodedSpec):
    """The keys of every entry that can read a column as yes or no. The listed codes take precedence over a rule."""

    yes: CodeList = Field(default_factory=list)
    no: CodeList = Field(default_factory=list)
    # A count above this is yes, and any other count is no.
    above: float | None = Field(default=None, ge=0)
    # The value of unlisted text. For a derived `rockall_comorbidity`, "none" declares unrecorded diseases absent.
    otherwise: Literal["yes", "no", "none"] | None = None
    # Any level of consciousness other than alert is yes.
    scale: Literal["AVPU", "ACVPU"] | None = None

    @property
    def boolean_rule_keys(self) -> list[str]:
        """Those of `above`, `otherwise` and `scale` that are set."""
        return [key for key in ("above", "otherwise", "scale") if getattr(self, key) is not None]


class ColumnSpec(BooleanSpec):
    """One entry of `[describe]`, and the base of a predictor."""

    # None for a value that is derived from other variables of the study.
    column: str | None = None
    unit: str | None = None
    site_units: dict[str, str] = Field(default_factory=dict)
    type: VariableKind | None = None
    # Maps each code of a category to its level; for a derived `rockall_comorbidity`, each disease.
    levels: dict[str, str] = Field(default_factory=dict)
    # Whether to extract the value from the notes where no column gives it.
    notes: bool = False
    # A duration runs from `start` to `end`, and an age from `birth_date` to `end`, which defaults to `data.date`.
    start: TimestampHeaders = Field(default_factory=list)
    end: TimestampHeaders = Field(default_factory=list)
    birth_date: str | None = None

    @property
    def is_interval(self) -> bool:
        """Whether the value is computed from dates."""
        return bool(self.birth_date or self.start or self.end)

    @property
    def headers(self) -> list[str]:
        """The headers that the entry names."""
        return [header for header in (self.column, self.birth_date, *self.end, *self.start) if header]

    @property
    def is_recorded(self) -> bool:
        """Whether the value is read from the data, and not derived from other variables."""
        return bool(self.headers or self.notes)

    @property
    def declared_kind(self) -> VariableKind | None:
        """The `type`, or else the kind that the other keys imply."""
        return self.type or ("number" if self.is_interval else "yesno" if self.boolean_rule_keys else None)


class PredictorSpec(ColumnSpec):
    """One entry of `[predictors]`."""

    required: bool | None = None
    direction: DirectionName | dict[str, DirectionName] | None = None


class ComponentSpec(BooleanSpec):
    """One entry of an outcome's `parts`."""

    column: str
    unit: str | None = None
    # Whether an empty cell means no, or zero.
    blank_is_none: bool = False


class OutcomeSpec(BooleanSpec):
    """One entry of `[outcomes]`: a column, a composite (`any_of`) or a derived outcome (`parts`)."""

    column: str | None = None
    any_of: StringList = Field(default_factory=list)
    # The columns from which severe bleeding or rebleeding is derived.
    parts: dict[str, Annotated[ComponentSpec, BeforeValidator(_expand_column_shorthand)]] = Field(default_factory=dict)
    threshold: float | None = Field(None, gt=0, lt=1)
    within: str = "stay"
    # Whether reports lead with this outcome; see `Study.primary_outcome`.
    primary: bool = False
    # Maximum fraction of a composite outcome's events that its rule-out threshold may miss.
    tolerance: float = Field(0.01, ge=0, lt=1)


class DoseSpec(CodedSpec):
    """One entry of `[doses]`."""

    column: str
    unit: str
    site_units: dict[str, str] = Field(default_factory=dict)
    when: str | None = None
    # Whether an empty cell means a dose of zero.
    blank_is_none: bool = False
    ml_per_unit: float | None = Field(None, gt=0)
    # Whether a cell names every product that was given, as in "RBC 2u + FFP 500 mL".
    mixed: bool = False
    # The size of one unit in other units, for a model that counts in one of those: { "UK unit" = 0.4 }.
    equals: dict[str, Annotated[float, Field(ge=0.01, le=100)]] = Field(default_factory=dict)

    @property
    def converted_unit(self) -> str:
        """The unit of the parsed doses, as model files and reports name it."""
        return f"{self.ml_per_unit:g} mL unit" if find_dose_unit(self.unit) == "mL" else self.unit


class NotesSection(ConfigSection):
    """The `[notes]` table."""

    column: Annotated[StringList, Field(min_length=1)]
    unmentioned: Literal["unknown", "no"] = "unknown"


class FilterRule(ConfigSection):
    """One entry of `eligibility.filters`. A row is eligible if its cell satisfies every condition given."""

    column: str
    keep: CodeList = Field(default_factory=list)
    drop: CodeList = Field(default_factory=list)
    min: float | None = None
    max: float | None = None


class EligibilitySettings(ConfigSection):
    """The `[eligibility]` table."""

    adults: bool = False
    # Maximum fraction of a row's predictors that may be missing.
    max_missing: float | None = Field(default=None, ge=0, lt=1)
    filters: Annotated[list[FilterRule], BeforeValidator(_coerce_to_list)] = Field(default_factory=list)


class HoldoutSettings(ConfigSection):
    """`validation.holdout`: the rows to hold out, by site, by start date or as a separate file."""

    site: str | int | list[str | int] | None = None
    start: int | date | None = Field(None, alias="from")
    file: str | None = None

    @model_validator(mode="after")
    def _check_single_rule(self) -> Self:
        if sum(rule is not None for rule in (self.site, self.start, self.file)) != 1:
            raise ValueError("give exactly one of site, from and file")
        return self


class InternalSplitSettings(ConfigSection):
    """`validation.internal`: the fraction of the development patients in a random test split."""

    fraction: float = Field(gt=0, lt=1)


class ValidationSettings(ConfigSection):
    """The `[validation]` table."""

    holdout: HoldoutSettings | None = None
    internal: InternalSplitSettings | None = None
    folds: int = Field(5, ge=2, le=20)
    # Maximum number of refits with a site held out; 0 for none.
    site_refits: int = Field(10, ge=0, le=200)
    # Refits on bootstrap samples, to show how much each patient's risk varies.
    stability_refits: int = Field(0, ge=0, le=500)
    ablation: bool = False


def is_comparator_file(entry: object) -> bool:
    """Return whether an item of `model.compare` is the path of a model file or an equation file."""
    return isinstance(entry, str) and entry.lower().endswith((".json", ".toml"))


def _normalize_risk_unit(value: Any) -> Any:
    return _RISK_UNIT_ALIASES.get(value.strip().lower(), value) if isinstance(value, str) else value


class ComparatorSpec(ConfigSection):
    """An entry of `model.compare` that is not fitted: a model or equation `file`, or a `column` of risks."""

    file: str | None = Field(None, min_length=1)
    column: str | None = Field(None, min_length=1)
    name: str | None = Field(None, min_length=1, max_length=60)
    # The other keys are for a column.
    unit: Annotated[Literal["%", "fraction"] | None, BeforeValidator(_normalize_risk_unit)] = None
    outcome: str | None = None
    missing: CodeList = Field(default_factory=list)
    # Declares that percentages of which none is above 1 are correct.
    confirmed: bool = False

    @property
    def key(self) -> str:
        """The comparator's key in the results: its `name`, or else its header or its file's stem, in snake case."""
        # This class accepts both kinds of separator.
        text = self.name or self.column or PureWindowsPath(self.file or "").stem
        return "_".join(re.findall(r"[^\W_]+", text.lower()))[:60] or "comparator"

    @property
    def is_equation_file(self) -> bool:
        """Whether `file` is an equation file, and not a model file."""
        return (self.file or "").lower().endswith(".toml")


def _expand_comparator_shorthand(value: Any) -> Any:
    return {"file": value} if is_comparator_file(value) else value


class ModelSettings(ConfigSection):
    """The `[model]` table."""

    # The names are validated by `gibleed.methods.registry.check_methods`.
    method: str = "clinical"
    compare: list[Annotated[str | ComparatorSpec, BeforeValidator(_expand_comparator_shorthand)]] = Field(
        default=["logistic"]
    )
    calibration: Literal["logistic", "temperature"] = "logistic"
    seed: int = Field(1, ge=0, lt=2**31)
    interactions: bool = True
    group_weights: bool = True
    # Whether to also evaluate the reduced model: the chosen method refitted on its ten strongest inputs.
    short_form: bool = False
    # Whether to compare with Child-Pugh and MELD even if the data do not show a cohort with cirrhosis.
    liver_scores: bool = False
    # The budget of `multitask`: the number of search trials, and the maximum tree count of an ensemble member.
    search_trials: int = Field(10, ge=1, le=1000)
    search_trees: int = Field(200, ge=4, le=1000)

    @property
    def fitted_comparators(self) -> list[str]:
        """The methods in `compare`."""
        return [entry for entry in self.compare if isinstance(entry, str)]

    @property
    def external_comparators(self) -> list[ComparatorSpec]:
        """The files and columns in `compare`."""
        return [entry for entry in self.compare if not isinstance(entry, str)]

    @property
    def method_names(self) -> list[str]:
        """The names of all methods to fit, with the chosen method first."""
        reduced_names = [self.method + REDUCED_MODEL_SUFFIX] if self.short_form else []
        return list(dict.fromkeys([self.method, *reduced_names, *self.fitted_comparators]))


class Study(ConfigSection):
    """The content of a study file: what each column means, and how the model is to be fitted and validated.

    Each attribute is one table of the file. Create a study with `gibleed.study.loader.load_study`, which also applies
    the rules between entries.

    Attributes
    ----------
    data : DataSection
        The data files, the type of bleed, the prediction time, and the patient, site and date columns.
    predictors : dict of {str: PredictorSpec}
        The column, unit and codes of each predictor.
    outcomes : dict of {str: OutcomeSpec}
        The binary outcomes to predict.
    doses : dict of {str: DoseSpec}
        The blood products whose dose is predicted.
    describe : dict of {str: ColumnSpec}
        Variables that are described in the report but are not predictors.
    notes : NotesSection or None
        The free-text columns from which findings are extracted.
    eligibility : EligibilitySettings
        The rules that exclude rows.
    instability : InstabilityLimits
        The limits of vital signs that flag a patient as unstable.
    validation : ValidationSettings
        The hold-out, the internal split and the resampling.
    model : ModelSettings
        The method, its comparators and their options.
    """

    data: DataSection
    predictors: dict[str, Annotated[PredictorSpec, BeforeValidator(_expand_column_shorthand)]] = Field(
        default_factory=dict
    )
    outcomes: dict[str, Annotated[OutcomeSpec, BeforeValidator(_expand_column_shorthand)]] = Field(default_factory=dict)
    doses: dict[ProductName, DoseSpec] = Field(default_factory=dict)
    describe: dict[str, Annotated[ColumnSpec, BeforeValidator(_expand_column_shorthand)]] = Field(default_factory=dict)
    notes: NotesSection | None = None
    eligibility: EligibilitySettings = EligibilitySettings()
    instability: InstabilityLimits = InstabilityLimits()
    validation: ValidationSettings = ValidationSettings.model_validate({})
    model: ModelSettings = ModelSettings.model_validate({})
    _open_questions: tuple[str, ...] = PrivateAttr(())

    @property
    def open_questions(self) -> tuple[str, ...]:
        """The unanswered questions that `init` wrote in the file's comments."""
        return self._open_questions

    def with_open_questions(self, questions: tuple[str, ...]) -> "Study":
        """Return a copy whose `open_questions` are `questions`."""
        study = self.model_copy()
        study._open_questions = questions
        return study

    @property
    def variables(self) -> dict[str, ColumnSpec]:
        """The entries of `[predictors]`, then those of `[describe]`."""
        return {**self.predictors, **self.describe}

    @property
    def primary_outcome(self) -> str | None:
        """The outcome with `primary = true`, or else the first; None if the study has no outcomes."""
        return max(self.outcomes, key=lambda name: self.outcomes[name].primary, default=None)

    def get_component_outcomes(self, name: str) -> set[str]:
        """Return the direct and indirect components of the outcome `name`. Terminates even if they form a cycle."""
        component_names = set[str]()
        new_names = {name}
        while new_names:
            composites = (self.outcomes[new_name] for new_name in new_names & self.outcomes.keys())
            new_names = {component for composite in composites for component in composite.any_of} - component_names
            component_names |= new_names
        return component_names

    def get_kind(self, name: str) -> VariableKind:
        """Return the kind of the variable `name`: the dictionary's, or else its `type`."""
        variable = find_variable(name)
        return variable.kind if variable else self.variables[name].declared_kind or "number"

    @property
    def derived_grades(self) -> list[str]:
        """Those of Rockall's comorbidity and stigmata that the study derives from its other variables."""
        specs = self.variables
        return [name for name in (rockall.COMORBIDITY, rockall.STIGMATA) if name in specs and not specs[name].headers]

    def list_grade_sources(self, name: str) -> list[str]:
        """Return the variables from which `name`, one of `derived_grades`, is derived."""
        specs = self.variables
        if name == rockall.STIGMATA:
            return [source for source in (rockall.FORREST, rockall.DIAGNOSIS) if source in specs]
        yesno_names = [source for source in specs if self.get_kind(source) == "yesno"]
        return rockall.list_comorbidity_sources(yesno_names, specs[name].levels)


def list_study_headers(study: Study) -> list[tuple[str, str]]:
    """Return the study name and header of every column that `study` reads."""
    data = study.data
    roles = {"patient": data.patient, "site": data.site, "date": data.date, "cause": data.cause, "period": data.period}
    pairs = [
        *roles.items(),
        *((header, header) for header in data.subgroups),
        *((name, spec.column) for name, spec in study.variables.items()),
        # A file's `columns` overrides each of these by its header.
        *((header, header) for spec in study.variables.values() if spec.is_interval for header in spec.headers),
        *((name, outcome.column) for name, outcome in study.outcomes.items()),
        *((name, component.column) for outcome in study.outcomes.values() for name, component in outcome.parts.items()),
        *((name, dose.column) for name, dose in study.doses.items()),
        *((header, header) for header in (study.notes.column if study.notes else ())),
        *((rule.column, rule.column) for rule in study.eligibility.filters),
        *((spec.column, spec.column) for spec in study.model.external_comparators if spec.column),
    ]
    return [(name, header) for name, header in pairs if header]

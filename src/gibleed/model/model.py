"""The trained model, and `Model.predict_risks`, which computes every risk and dose from encoded inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, JsonValue

from gibleed.clinical.derived import add_derived_values
from gibleed.clinical.patients import Patients
from gibleed.clinical.safety import InstabilityLimits
from gibleed.model._batch import BatchPredictor
from gibleed.model.base import Record, expit
from gibleed.model.columns import PRODUCT_QUANTITIES, format_column_name
from gibleed.model.doses import DoseModel, DosePrediction
from gibleed.model.functions.equation import EquationFunction
from gibleed.model.input_checks import InputLimits
from gibleed.model.inputs import ModelInput, encode_inputs
from gibleed.model.predictors import RawPredictor, RiskModel
from gibleed.utils.typing import FloatArray

# The key, in a lineage step's `details`, of the histograms by which that step's rows are recognised.
HISTOGRAMS_KEY = "overlap_histograms"
# The keys, in the details of the training step, of the primary outcome's name and of each outcome's column header.
PRIMARY_OUTCOME_KEY = "primary_outcome"
OUTCOME_HEADERS_KEY = "outcome_headers"
# The `method` of an imported equation.
EQUATION_METHOD = "equation"


class ProductPrediction(NamedTuple):
    """The predictions for one blood product. All are NaN if no development patient received it."""

    # The probability of receiving any, among patients who have the product's `when` outcome, and among all patients.
    conditional_probability: FloatArray
    probability: FloatArray
    dose: DosePrediction


@dataclass(frozen=True)
class RiskPrediction:
    """The result of `Model.predict_risks`. Every array has shape (n_patients,)."""

    outcome_risks: dict[str, FloatArray]
    # The minimum and maximum risk that missing values allow; empty if ranges were not requested.
    risk_ranges: dict[str, tuple[FloatArray, FloatArray]]
    products: dict[str, ProductPrediction]
    # Returns the imputed features of an outcome's function, so that explanations need not impute again.
    get_features: Callable[[str], FloatArray]

    def to_columns(self) -> dict[str, FloatArray]:
        """Return the numeric columns of `gibleed predict`, by name."""
        columns = {}
        for name, risks in self.outcome_risks.items():
            columns[format_column_name(name, "risk")] = risks
            if name in self.risk_ranges:
                minimums, maximums = self.risk_ranges[name]
                columns[format_column_name(name, "risk_min")] = minimums
                columns[format_column_name(name, "risk_max")] = maximums
        for name, (_, probability, dose) in self.products.items():
            values = (probability, dose.median, dose.low, dose.high, probability * dose.mean)
            for quantity, column in zip(PRODUCT_QUANTITIES, values, strict=True):
                columns[format_column_name(name, quantity)] = column
        return columns


class OutcomeModel(Record):
    """The risk model of one outcome, with its thresholds and development counts."""

    risk_model: RiskModel
    # The time horizon.
    within: str = "stay"
    # A composite's component outcomes. Its predicted risk is never below theirs.
    any_of: tuple[str, ...] = ()
    # The expected direction of each input's effect: 1 or -1.
    directions: dict[str, int] = Field(default_factory=dict)
    # None for an imported equation that states none.
    threshold: float | None
    threshold_basis: str
    # The rule-out threshold: risks below it may be called low. Only a composite with enough events has one.
    rule_out: float | None = None
    patient_count: int
    event_count: int
    # Why the model is simpler than its method's usual one, if it is.
    note: str | None = None


class ProductModel(Record):
    """The probability of receiving one blood product, and the dose conditional on receiving any."""

    unit: str
    ml_per_unit: float | None = None
    # If set, `any_dose_model` is conditional on this outcome.
    when: str | None = None
    # Both are None if no development patient received the product.
    any_dose_model: RiskModel | None
    dose_model: DoseModel | None
    directions: dict[str, int] = Field(default_factory=dict)
    patient_count: int
    recipient_count: int
    note: str | None = None

    @property
    def raw_predictors(self) -> tuple[RawPredictor, ...]:
        """The raw predictor of `any_dose_model`, followed by those of `dose_model`."""
        if self.any_dose_model and self.dose_model:
            return (self.any_dose_model.raw_predictor, *self.dose_model.raw_predictors)
        return ()

    def predict_from_raw(
        self, raw_scores: Sequence[FloatArray], outcome_risks: Mapping[str, FloatArray], row_count: int
    ) -> ProductPrediction:
        """Predict from the output of each of `raw_predictors`, and the risk of the `when` outcome."""
        if not (self.any_dose_model and self.dose_model):
            conditional_probability, probability, *dose = np.full((6, row_count), np.nan)
            return ProductPrediction(conditional_probability, probability, DosePrediction(*dose))
        conditional_probability = expit(self.any_dose_model.calibration(raw_scores[0]))
        probability = conditional_probability * outcome_risks[self.when] if self.when else conditional_probability
        return ProductPrediction(conditional_probability, probability, self.dose_model.predict_from_raw(raw_scores[1:]))


class LineageStep(Record):
    """One event in a model's history: its training or import, or an update."""

    action: str
    date: str
    version: str
    patient_count: int
    # The checksum of the model that this step started from.
    parent: str | None = None
    details: dict[str, JsonValue] = Field(default_factory=dict)


class Population(Record):
    """The patients that a model was developed on."""

    bleed: str
    prediction_time: str
    simulated: bool
    # Both are 0 for an imported equation, whose development patients are unknown.
    patient_count: int
    site_count: int = 1
    years: tuple[int, int] | None = None


class Model(Record):
    """A trained model: everything that the `model` key of a model file holds."""

    method: str
    # Whether the method enforces the `directions` of each outcome and product as monotonic constraints.
    constrained: bool
    population: Population
    inputs: tuple[ModelInput, ...]
    outcomes: dict[str, OutcomeModel]
    products: dict[str, ProductModel] = Field(default_factory=dict)
    instability: InstabilityLimits = InstabilityLimits()
    # The study's headers, units and codes, with which a new file is read.
    input_schema: dict[str, JsonValue] = Field(default_factory=dict)
    # The chosen method's validated metrics: outcomes.<outcome>.<split>.<metric>, and doses likewise.
    performance: dict[str, JsonValue] = Field(default_factory=dict)
    lineage: tuple[LineageStep, ...] = ()

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Summarise the model in `repr` and `str`, which would otherwise print every fitted number."""
        yield "method", self.method
        yield "outcomes", list(self.outcomes)
        yield "products", list(self.products)
        yield "input_count", len(self.inputs)
        yield "patient_count", self.population.patient_count

    @property
    def is_equation(self) -> bool:
        """Whether the model is an imported equation, which imputes nothing. It stays one after an update."""
        return self.method == EQUATION_METHOD

    @property
    def has_declared_units(self) -> bool:
        """Whether `input_schema` comes from a study. That of an equation holds its own units, until an update."""
        return not self.is_equation or len(self.lineage) > 1

    @property
    def has_development_data(self) -> bool:
        """Whether the model describes the patients that it was developed on."""
        return self.population.patient_count > 0

    @property
    def citation(self) -> str:
        """The source of an imported equation; empty if it names none."""
        return str(self._first_step_details.get("citation", ""))

    @property
    def outcome_names(self) -> list[str]:
        """The outcomes in the order for display: the training study's primary outcome, then the others."""
        return sorted(self.outcomes, key=lambda name: name != self._first_step_details.get(PRIMARY_OUTCOME_KEY))

    @property
    def outcome_headers(self) -> dict[str, str]:
        """The column headers that the training study's outcomes had, by outcome; empty if the file records none."""
        headers = self._first_step_details.get(OUTCOME_HEADERS_KEY)
        return {name: str(header) for name, header in headers.items()} if isinstance(headers, dict) else {}

    @property
    def _first_step_details(self) -> dict[str, JsonValue]:
        return self.lineage[0].details if self.lineage else {}

    @cached_property
    def _batch_predictor(self) -> BatchPredictor:
        return BatchPredictor(
            [outcome.risk_model.raw_predictor for outcome in self.outcomes.values()],
            [raw_predictor for product in self.products.values() for raw_predictor in product.raw_predictors],
        )

    @cached_property
    def input_limits(self) -> InputLimits:
        """The names, required flags and development ranges of the inputs."""
        functions = [outcome.risk_model.raw_predictor.function for outcome in self.outcomes.values()]
        return InputLimits(self.inputs, [function for function in functions if isinstance(function, EquationFunction)])

    @cached_property
    def recorded_variables(self) -> set[str]:
        """The variables that the study read from a column or from notes."""
        schema: Any = self.input_schema
        return {*schema.get("columns", ()), *schema.get("notes", {}).get("findings", ())}

    def encode_patients(self, patients: Patients) -> FloatArray:
        """Return the inputs of `patients`, including derived ones, with shape (n_patients, n_inputs)."""
        return encode_inputs(self.inputs, add_derived_values(patients)).values

    def expand_outcome(self, outcome: str) -> list[str]:
        """Return `outcome` and, recursively, its component outcomes."""
        components = self.outcomes[outcome].any_of
        return [outcome, *(name for component in components for name in self.expand_outcome(component))]

    def combine_component_risks(self, outcome: str, separate_risks: Mapping[str, FloatArray]) -> FloatArray:
        """Return the risk of `outcome`: for a composite, the maximum of its own model's risk and its components'."""
        return reduce(np.maximum, [separate_risks[name] for name in self.expand_outcome(outcome)])

    def predict_risks(self, inputs: FloatArray, *, with_ranges: bool = True) -> RiskPrediction:
        """Predict every outcome's risk, and every product's probability and dose.

        Missing inputs are imputed, except that an equation gives NaN. Nothing is checked:
        `prediction.predict_patients` adds the input checks.

        Parameters
        ----------
        inputs : ndarray of shape (n_patients, n_inputs)
            The result of `encode_patients`, with NaN for missing.
        with_ranges : bool, default=True
            Whether to compute the range of each risk over the imputation samples, which takes most of the time.
            The point estimates are the same either way.

        Returns
        -------
        RiskPrediction
        """
        raw = self._batch_predictor(np.ascontiguousarray(inputs), with_ranges=with_ranges)
        # Each entry has the point estimate in its first row, followed by any minimum and maximum.
        separate_risks = {
            name: expit(outcome.risk_model.calibration(raw_scores))
            for (name, outcome), raw_scores in zip(self.outcomes.items(), raw.ranges, strict=True)
        }
        outcome_risks = {}
        risk_ranges = {}
        for name in self.outcomes:
            risks = self.combine_component_risks(name, separate_risks)
            outcome_risks[name] = risks[0]
            if with_ranges:
                risk_ranges[name] = (risks[1], risks[2])

        products = {}
        product_scores = iter(raw.others)
        for name, product in self.products.items():
            raw_scores = [next(product_scores) for _ in product.raw_predictors]
            products[name] = product.predict_from_raw(raw_scores, outcome_risks, len(inputs))

        outcome_names = list(self.outcomes)
        return RiskPrediction(
            outcome_risks, risk_ranges, products, lambda name: raw.get_features(outcome_names.index(name))
        )

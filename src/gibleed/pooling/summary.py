"""The content of a site summary: descriptive tables of one hospital's inputs, overall and in each outcome's subset."""

from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator
from scipy.special import ndtri

from gibleed.clinical.safety import InstabilityLimits
from gibleed.clinical.variables import VariableKind
from gibleed.study.schema import BleedType, DirectionName, ProductName
from gibleed.utils.typing import FloatArray, IntArray

ALL_ROWS = "all rows"
MISSING_LABEL = "(missing)"
# An exact count, a range of counts such as "1-4", or None if it is withheld.
Count = Annotated[int, Field(ge=0)] | Annotated[str, Field(pattern=r"^\d{1,9}-\d{1,9}$")] | None


def parse_count(count: Count) -> tuple[float, float]:
    """Return the lowest and highest value of `count`, which are NaN if it is withheld."""
    if isinstance(count, str):
        low, high = count.split("-")
        return int(low), int(high)
    return (np.nan, np.nan) if count is None else (count, count)


class SummaryRecord(BaseModel):
    """Immutable data whose field names are the keys of the summary file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Group(SummaryRecord):
    """A level of a category, an interval of a number, or the rows in which an input is missing."""

    label: str
    row_count: int = Field(gt=0)
    # An interval's histogram: the mean value and the row count of each bin.
    bins: tuple[tuple[float, int], ...] = ()


class InputSummary(SummaryRecord):
    """The definition of one predictor, and its distribution in all rows."""

    kind: VariableKind
    unit: str = ""
    is_derived: bool = False
    # What the study file states, by outcome or product.
    directions: dict[str, DirectionName] = Field(default_factory=dict)
    required: bool | None = None
    # Empty if the input is never recorded, or is computed from yes/no inputs.
    groups: tuple[Group, ...] = ()
    # Whether a number has so many values that its mean in a subset cannot determine a count.
    is_continuous: bool = False
    # A number's range, extrapolated from its bins.
    estimated_range: tuple[float, float] | None = None

    @cached_property
    def bin_groups(self) -> IntArray:
        """The group of each bin. A group with no histogram is one bin."""
        return np.repeat(np.arange(len(self.groups)), [len(group.bins) or 1 for group in self.groups])

    @cached_property
    def bin_counts(self) -> IntArray:
        """The row count of each bin."""
        return np.array([count for group in self.groups for _, count in group.bins or [(0, group.row_count)]])

    @cached_property
    def levels(self) -> tuple[str, ...]:
        """The labels of the groups with a recorded value. The missing group, if any, follows them."""
        return tuple(group.label for group in self.groups if group.label != MISSING_LABEL)

    @cached_property
    def bin_values(self) -> FloatArray:
        """The value of each bin, as `Patients` encodes it."""
        if self.kind == "number":
            values = [value for group in self.groups for value, _ in group.bins]
        else:
            values = [label == "yes" if self.kind == "yesno" else index for index, label in enumerate(self.levels)]
        return np.array([*values, *[np.nan] * (len(self.groups) - len(self.levels))], dtype=float)

    @cached_property
    def bin_scores(self) -> FloatArray:
        """The normal score of each bin of a number, and 0 for missing. Unless continuous, a group has one score."""
        recorded_counts = np.where(np.isnan(self.bin_values), 0, self.bin_counts)
        codes = np.arange(len(recorded_counts)) if self.is_continuous else self.bin_groups
        counts = np.bincount(codes, recorded_counts)
        midranks = (counts.cumsum() - counts / 2) / counts.sum()
        return ndtri(np.where(counts > 0, midranks, 0.5))[codes]

    @cached_property
    def bin_moments(self) -> FloatArray:
        """What a subset's table sums, for each bin: an indicator of each group, then any normal score."""
        indicators = np.eye(len(self.groups))[self.bin_groups]
        return np.c_[indicators, self.bin_scores] if self.is_continuous else indicators


class SubsetTable(SummaryRecord):
    """The distribution of one input in a subset of the rows."""

    # By the label of each group.
    row_counts: dict[str, Count]
    mean_normal_score: float | None = None


class Subset(SummaryRecord):
    """A subset of the rows, such as those with one outcome."""

    row_count: int = Field(gt=0)
    inputs: dict[str, SubsetTable]


class TargetSummary(SummaryRecord):
    """Which subsets describe an outcome, the receipt of a product, or its dose."""

    # The subset in which the target is recorded, or None if it is too small to describe.
    denominator: str | None
    # The subset with the outcome, or those above each of some doses. Empty if too few patients are on either side.
    numerators: tuple[str, ...] = ()
    # By input, for each of its `bin_moments`: see `gibleed.pooling.likelihood`.
    adjustments: dict[str, tuple[float | None, ...]] = Field(default_factory=dict)
    # An outcome's effects by input, for each of its bins: see `gibleed.pooling.site_effects`. Empty if it is rare.
    effects: dict[str, tuple[float, ...]] = Field(default_factory=dict)


class BinarySummary(TargetSummary):
    """An outcome, or the receipt of any of a product."""

    row_count: Count
    event_count: Count


class NonadditivityScore(SummaryRecord):
    """The derivatives of a site's log-likelihood in the coefficient of `gibleed.pooling.nonadditivity`."""

    score: float
    information: float = Field(ge=0)


class OutcomeSummary(BinarySummary):
    """An outcome, with its definition."""

    within: str
    any_of: tuple[str, ...] = ()
    threshold: float | None = Field(default=None, gt=0, lt=1)
    # Whether the study file has `primary = true`.
    is_primary: bool = False
    # Only in a second round.
    nonadditivity: NonadditivityScore | None = None


class DoseGroup(SummaryRecord):
    """The recipients of one dose, or of several neighbouring doses."""

    mean_dose: float = Field(gt=0)
    row_count: int = Field(gt=0)
    is_single_dose: bool


class ProductSummary(SummaryRecord):
    """A blood product: its unit, who received any, and how much."""

    unit: str
    ml_per_unit: float | None = Field(default=None, gt=0)
    equals: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    when: str | None = None
    any_dose: BinarySummary
    dose: TargetSummary
    dose_groups: tuple[DoseGroup, ...]


class SiteSummary(SummaryRecord):
    """Everything that leaves one hospital."""

    site: str
    round: Literal[1, 2]
    # The checksum of the model that a second round started from.
    base_model: str | None
    bleed: BleedType
    moment: Literal["arrival", "after_labs", "after_endoscopy"]
    simulated: bool
    row_count: int = Field(gt=0)
    patient_count: int = Field(gt=0)
    years: tuple[int, int] | None
    instability: InstabilityLimits
    inputs: dict[str, InputSummary]
    outcomes: dict[str, OutcomeSummary]
    products: dict[ProductName, ProductSummary]
    subsets: dict[str, Subset]
    # The lower triangle, with one labelled row for each feature of `gibleed.pooling.correlations`.
    correlations: tuple[tuple[str, tuple[float, ...]], ...]
    overlap_histograms: list[JsonValue]
    input_schema: dict[str, JsonValue]

    @cached_property
    def tabulated_inputs(self) -> dict[str, InputSummary]:
        """The inputs that vary at this site, which are those in `subsets` and `correlations`."""
        return select_tabulated_inputs(self.inputs)

    @model_validator(mode="after")
    def _check_tables(self) -> Self:
        for name, summary in self.inputs.items():
            if summary.groups and summary.bin_counts.sum() != self.row_count:
                raise ValueError(f"the counts of {name} do not sum to row_count")
        expected_labels = {
            name: [group.label for group in summary.groups] for name, summary in self.tabulated_inputs.items()
        }
        for subset_name, subset in self.subsets.items():
            if {name: list(table.row_counts) for name, table in subset.inputs.items()} != expected_labels:
                raise ValueError(f"the groups of the subset {subset_name!r} differ from those of the inputs")
        moment_counts = {name: summary.bin_moments.shape[1] for name, summary in self.tabulated_inputs.items()}
        bin_counts = {name: len(summary.bin_counts) for name, summary in self.tabulated_inputs.items()}
        product_targets = [target for product in self.products.values() for target in (product.any_dose, product.dose)]
        for target in (*self.outcomes.values(), *product_targets):
            if not {target.denominator, *target.numerators} <= {None, ALL_ROWS, *self.subsets}:
                raise ValueError("a target names a subset that is not in subsets")
            if {name: len(values) for name, values in target.adjustments.items()} not in ({}, moment_counts):
                raise ValueError("a target's adjustments differ in number from the groups of the inputs")
            if {name: len(values) for name, values in target.effects.items()} not in ({}, bin_counts):
                raise ValueError("a target's effects differ in number from the bins of the inputs")
        return self


def select_tabulated_inputs(inputs: dict[str, InputSummary]) -> dict[str, InputSummary]:
    """Return the inputs that have at least two groups."""
    return {name: summary for name, summary in inputs.items() if len(summary.groups) > 1}

"""Differences in performance between subgroups, with P values that are adjusted for their number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gibleed.analysis.metrics import JsonObject
from gibleed.disclosure import POOLED_LABEL
from gibleed.evaluation.estimate import Estimate
from gibleed.evaluation.group_differences import (
    adjust_p_values,
    compute_group_differences,
    compute_p_value,
    get_group_statistic,
)
from gibleed.evaluation.outcomes import RiskEvaluator
from gibleed.evaluation.refit_error import widen_statistics
from gibleed.io.parsers.categories import UNKNOWN_LABEL

# A level is compared only if this many of its patients had the outcome, and as many did not.
MIN_CLASS_PATIENTS = 10
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class SubgroupDifference:
    """One metric of one outcome where `variable` equals `level`, minus its value at the `reference` level."""

    outcome: str
    split: str
    variable: str
    level: str
    reference: str
    metric: str
    difference: Estimate
    # The metric at `level` and at `reference`.
    values: tuple[float | None, float | None]
    # None if the difference has no interval.
    p_value: float | None
    adjusted_p_value: float | None = None
    # The number of tests that `adjusted_p_value` allows for.
    test_count: int = 0

    @property
    def is_significant(self) -> bool:
        """Whether the difference is significant after adjustment for multiple comparisons."""
        return self.adjusted_p_value is not None and self.adjusted_p_value < SIGNIFICANCE_LEVEL

    @property
    def is_nominally_significant(self) -> bool:
        """Whether the 95% interval excludes 0."""
        return self.p_value is not None and self.p_value < SIGNIFICANCE_LEVEL

    def to_json(self) -> JsonObject:
        return {
            **self.difference.as_json(),
            "p_value": self.p_value,
            "adjusted_p_value": self.adjusted_p_value,
            "tests": self.test_count,
            "significant": self.is_significant,
        }


def compare_levels(
    outcome: str, split_name: str, variable: str, groups: Mapping[str, RiskEvaluator]
) -> list[SubgroupDifference]:
    """Compare each level of `variable` that has enough patients with the largest, without adjusting the P values."""
    compared_groups = {
        level: group
        for level, group in groups.items()
        if level not in (POOLED_LABEL, UNKNOWN_LABEL)
        and min(group.outcome.case_patient_count, group.outcome.control_patient_count) >= MIN_CLASS_PATIENTS
    }
    if len(compared_groups) < 2:
        return []
    reference = max(compared_groups, key=lambda level: compared_groups[level].outcome.sample.row_count)
    reference_group = compared_groups.pop(reference)
    results = []
    for level, group in compared_groups.items():
        for metric, difference in widen_statistics(
            compute_group_differences(group, reference_group), paired=True
        ).items():
            first, second = (get_group_statistic(item, metric).estimate.estimate for item in (group, reference_group))
            p_value = compute_p_value(difference)
            results.append(
                SubgroupDifference(
                    outcome, split_name, variable, level, reference, metric, difference, (first, second), p_value
                )
            )
    return results


def select_notable_differences(
    results: Sequence[SubgroupDifference], primary_outcome: str | None
) -> list[SubgroupDifference]:
    """Select the differences that a summary states: the strongest for each outcome and variable.

    These are the significant ones and, because it is specified in advance for every study, a difference between the
    sexes in the primary outcome whose interval excludes 0. That one is listed first.
    """

    def is_prespecified(result: SubgroupDifference) -> bool:
        return result.outcome == primary_outcome and result.variable == "sex"

    notable = [
        result
        for result in results
        if result.is_significant or (is_prespecified(result) and result.is_nominally_significant)
    ]
    notable.sort(
        key=lambda result: (
            not is_prespecified(result),
            result.outcome != primary_outcome,
            not result.is_significant,
            # Of two findings that are both significant, or both not, that in AUROC is the more familiar.
            result.metric != "auroc",
            result.p_value,
        )
    )
    strongest: dict[tuple[str, str], SubgroupDifference] = {}
    for result in notable:
        strongest.setdefault((result.outcome, result.variable), result)
    return list(strongest.values())


def convert_differences_to_json(results: Sequence[SubgroupDifference]) -> JsonObject:
    """Nest `results` by outcome, split, variable, level and metric."""
    nested: JsonObject = {}
    for result in results:
        variables = nested.setdefault(result.outcome, {}).setdefault(result.split, {})
        levels = variables.setdefault(result.variable, {"reference": result.reference, "levels": {}})["levels"]
        levels.setdefault(result.level, {})[result.metric] = result.to_json()
    return nested


def adjust_differences(family: Sequence[SubgroupDifference]) -> list[SubgroupDifference]:
    """Apply Holm's adjustment to the P values of one `family` of tests."""
    p_values = {index: result.p_value for index, result in enumerate(family) if result.p_value is not None}
    adjusted = dict(zip(p_values, adjust_p_values(list(p_values.values())), strict=True))
    return [
        replace(result, adjusted_p_value=adjusted.get(index), test_count=len(p_values))
        for index, result in enumerate(family)
    ]

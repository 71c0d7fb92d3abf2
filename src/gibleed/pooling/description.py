"""What the report and metrics.json say of a pooled model: its sites, their counts and its effects. No performance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gibleed.model.functions.additive import AdditiveFunction
from gibleed.model.model import Model
from gibleed.model.performance import find_model_warnings
from gibleed.model.serialization import compute_checksum
from gibleed.pooling.summary import SiteSummary
from gibleed.utils.typing import FloatArray

UNVALIDATED_REASON = "no patient's outcome was available to test the model on; run `gibleed validate` on new patients"


@dataclass(frozen=True)
class PoolingDescription:
    """A pooled model and the summaries that it was fitted to, by site name."""

    model: Model
    checksum: str
    summaries: Mapping[str, SiteSummary]

    @property
    def round_number(self) -> int:
        return next(iter(self.summaries.values())).round

    def list_absent_inputs(self, site: str) -> list[str]:
        """Return the model's inputs of which `site` has no values, and which were therefore imputed there."""
        inputs = self.summaries[site].inputs
        return [
            model_input.name
            for model_input in self.model.inputs
            if not model_input.components and not (model_input.name in inputs and inputs[model_input.name].groups)
        ]

    def list_disjoint_categories(self) -> list[str]:
        """Return the categories of which some site shares no level with any other, as if it spelt them otherwise."""
        names = []
        for model_input in self.model.inputs:
            specs = [summary.inputs.get(model_input.name) for summary in self.summaries.values()]
            level_sets = [{level.casefold() for level in spec.levels} for spec in specs if spec and spec.levels]
            if model_input.kind == "category" and len(level_sets) > 1:
                overlap_counts = [sum(bool(levels & other) for other in level_sets) for levels in level_sets]
                names += [model_input.name] if min(overlap_counts) == 1 else []
        return names

    def list_discrepant_numbers(self) -> list[str]:
        """Return the numbers whose middle 80% at two sites do not overlap, as if they were in different units."""
        names = []
        for model_input in self.model.inputs:
            ranges = []
            for summary in self.summaries.values():
                if model_input.kind == "number" and (spec := summary.inputs.get(model_input.name)) and spec.groups:
                    recorded_mask = ~np.isnan(spec.bin_values)
                    values = spec.bin_values[recorded_mask]
                    weights = spec.bin_counts[recorded_mask]
                    ranges.append(values[np.searchsorted(weights.cumsum() / weights.sum(), (0.1, 0.9))])
            if ranges and max(low for low, _ in ranges) > min(high for _, high in ranges):
                names.append(model_input.name)
        return names

    def has_interactions(self, outcome: str) -> bool:
        """Return whether a second round added interactions to the model of `outcome`."""
        function = self.model.outcomes[outcome].risk_model.raw_predictor.function
        return isinstance(function, AdditiveFunction) and bool(function.pairwise_effects)

    def compute_odds_ratios(self, outcome: str, input_index: int, values: FloatArray, reference: float) -> FloatArray:
        """Return the odds ratio at each of `values` of one input, against its value `reference`.

        The log-odds ratio is averaged over the other inputs, which is what a centered main effect gives.
        """
        predictor = self.model.outcomes[outcome].risk_model.raw_predictor
        assert predictor.preprocessor
        assert isinstance(predictor.function, AdditiveFunction)
        inputs = np.zeros((len(values) + 1, len(self.model.inputs)))
        inputs[:, input_index] = np.r_[reference, values]
        main_effects = AdditiveFunction(intercept=0, main_effects=predictor.function.main_effects)
        scores = main_effects(predictor.preprocessor(inputs))
        return np.exp(scores[1:] - scores[0])

    def to_metrics(self) -> dict[str, Any]:
        """Return the content of metrics.json."""
        counts = {"row_count", "event_count"}
        sites = {
            site: {
                "rows": summary.row_count,
                "patients": summary.patient_count,
                "outcomes": {name: outcome.model_dump(include=counts) for name, outcome in summary.outcomes.items()},
                "doses": {name: item.any_dose.model_dump(include=counts) for name, item in summary.products.items()},
                "absent_inputs": self.list_absent_inputs(site),
            }
            for site, summary in self.summaries.items()
        }
        return {
            "simulated": self.model.population.simulated,
            "method": self.model.method,
            "model": self.checksum,
            "round": self.round_number,
            "performance": {"estimate": None, "reason": UNVALIDATED_REASON},
            "model_warnings": find_model_warnings(self.model),
            "sample_size": self.model.performance["sample_size"],
            "sites": sites,
            "disjoint_categories": self.list_disjoint_categories(),
            "discrepant_numbers": self.list_discrepant_numbers(),
        }


def describe_pooling(model: Model, summaries: Mapping[str, SiteSummary]) -> PoolingDescription:
    """Describe `model`, with each of `summaries` under its own site name if those differ, or else under its key."""
    named_summaries = {summary.site: summary for summary in summaries.values()}
    return PoolingDescription(
        model, compute_checksum(model), named_summaries if len(named_summaries) == len(summaries) else summaries
    )

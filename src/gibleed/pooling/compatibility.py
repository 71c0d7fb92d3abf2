"""Checking that summaries describe the same problem and different patients, and merging their definitions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

from gibleed.evaluation.overlap import compare_histograms
from gibleed.exceptions import InputError
from gibleed.model_selection.compatibility import normalize_time_window
from gibleed.model_selection.dose_units import find_dose_factor
from gibleed.pooling.summary import ProductSummary, SiteSummary
from gibleed.pooling.summary_file import compute_data_digest
from gibleed.study.schema import DoseSpec, ProductName, Study
from gibleed.utils.text import quote_text

MAX_OVERLAP_P_VALUE = 1e-6
# Fewer counts could agree by chance.
MIN_EQUAL_COUNTS = 6


def check_summaries(summaries: Mapping[str, SiteSummary]) -> None:
    """Raise InputError with every reason that `summaries`, by file name, cannot be pooled."""
    problems = [*_find_repeats(summaries), *_find_conflicts(summaries), *_find_missing_conversions(summaries)]
    if problems:
        codes, messages = zip(*problems, strict=True)
        raise InputError(*messages, codes=codes)


def have_shared_patients(first_histograms: Any, second_histograms: Any) -> bool:
    """Return whether the `overlap_histograms` of two summaries show rows in common."""
    return compare_histograms(first_histograms, second_histograms) < MAX_OVERLAP_P_VALUE


def _find_repeats(summaries: Mapping[str, SiteSummary]) -> Iterator[tuple[str, str]]:
    digests = {file_name: compute_data_digest(summary) for file_name, summary in summaries.items()}
    for (first_file, first), (second_file, second) in combinations(summaries.items(), 2):
        if digests[first_file] == digests[second_file]:
            yield "pool.repeated_summary", f"{second_file}: has the same tables as {first_file}. Remove one."
        elif _have_equal_histograms(first, second) or have_shared_patients(
            first.overlap_histograms, second.overlap_histograms
        ):
            yield (
                "pool.repeated_patients",
                f"{second_file}: describes some or all of the patients of {first_file}, who would count twice. "
                "Pass one summary from each hospital.",
            )


def _have_equal_histograms(first: SiteSummary, second: SiteSummary) -> bool:
    """Return whether the shared inputs have the same counts, which also recognises a cohort with few distinct rows."""
    names = first.tabulated_inputs.keys() & second.tabulated_inputs.keys()
    bin_count = sum(len(first.inputs[name].bin_counts) - 1 for name in names)
    return bin_count >= MIN_EQUAL_COUNTS and all(
        first.inputs[name].groups == second.inputs[name].groups for name in names
    )


def _find_conflicts(summaries: Mapping[str, SiteSummary]) -> Iterator[tuple[str, str]]:
    """Compare each definition with that of the first summary that has it."""
    first_definitions: dict[str, tuple[str, object, object]] = {}
    for file_name, summary in summaries.items():
        for code, subject, value, key in _list_definitions(summary):
            first_file, first_value, first_key = first_definitions.setdefault(subject, (file_name, value, key))
            if key != first_key:
                remedy = "Agree on one, and summarize again."
                if code in ("pool.round_mismatch", "pool.base_model_mismatch"):
                    remedy = "Every hospital must pass the same --model to `gibleed summarize`, or none."
                yield (
                    code,
                    f"{file_name}: {subject} is {quote_text(value)}, but in {first_file} it is "
                    f"{quote_text(first_value)}. {remedy}",
                )


def _list_definitions(summary: SiteSummary) -> Iterator[tuple[str, str, object, object]]:
    """Yield the error code, subject, value and comparable form of everything that sites must agree on."""

    def define(
        code: str, subject: str, value: Any, normalize: Callable[[Any], object] = str
    ) -> tuple[str, str, object, object]:
        return code, subject, value, normalize(value)

    yield define("pool.round_mismatch", "the round", summary.round)
    if summary.base_model:
        yield define("pool.base_model_mismatch", "the checksum of the base model", summary.base_model[:12])
    yield define("pool.bleed_mismatch", "`bleed`", summary.bleed)
    yield define("pool.moment_mismatch", "`moment`", summary.moment)
    yield define("pool.simulated_mismatch", "`simulated`", str(summary.simulated).lower())
    for key, limit in asdict(summary.instability).items():
        yield define("pool.instability_mismatch", f"[instability] {key}", limit, float)
    for name, spec in summary.inputs.items():
        yield define("pool.type_mismatch", f"the type of {name}", spec.kind)
        if spec.kind == "number":
            yield define("pool.unit_mismatch", f"the unit of {name}", spec.unit or "not stated", str.casefold)
        for target, direction in spec.directions.items():
            yield define("pool.direction_mismatch", f"the direction of {name} for {target}", direction)
    for name, outcome in summary.outcomes.items():
        yield define("pool.time_window_mismatch", f"`within` of {name}", outcome.within, normalize_time_window)
        yield define("pool.composite_mismatch", f"`any_of` of {name}", ", ".join(sorted(outcome.any_of)) or "not set")
    for name, product in summary.products.items():
        yield define("pool.when_mismatch", f"`when` of {name}", product.when or "not set")


def _find_missing_conversions(summaries: Mapping[str, SiteSummary]) -> Iterator[tuple[str, str]]:
    for name in dict.fromkeys(name for summary in summaries.values() for name in summary.products):
        products = {file: summary.products[name] for file, summary in summaries.items() if name in summary.products}
        reference = select_reference_product(list(products.values()))
        for file_name, product in products.items():
            if compute_dose_factor(product, reference) is None:
                yield (
                    "pool.dose_unit_mismatch",
                    f"{file_name}: counts {name} in {quote_text(product.unit)}, and another summary in "
                    f"{quote_text(reference.unit)}. Add `equals = {{ {quote_text(reference.unit)} = N }}` to its "
                    f"study's [doses] {name}, where one of its units is N of the other, and summarize again.",
                )


def compute_dose_factor(product: ProductSummary, reference: ProductSummary) -> float | None:
    """Return the number of the reference's units in one of the product's, or None if that is not stated."""
    spec = DoseSpec.model_construct(unit=product.unit, ml_per_unit=product.ml_per_unit, equals=product.equals)
    return find_dose_factor(spec, reference.unit, reference.ml_per_unit)


def select_reference_product(products: Sequence[ProductSummary]) -> ProductSummary:
    """Return the product in whose unit the model counts: the one to which most sites convert, then the most given."""

    def rank_product(reference: ProductSummary) -> tuple[int, int, str]:
        convertible_count = sum(compute_dose_factor(product, reference) is not None for product in products)
        return convertible_count, sum(group.row_count for group in reference.dose_groups), reference.unit

    return max(products, key=rank_product)


def select_primary_outcome(summaries: Sequence[SiteSummary]) -> str | None:
    """Return the outcome that most studies mark as primary or, among equals, that most list first."""

    def rank_outcome(name: str) -> tuple[int, int, int]:
        studies = [summary for summary in summaries if name in summary.outcomes]
        primary_count = sum(summary.outcomes[name].is_primary for summary in studies)
        first_counts = [summary.row_count for summary in studies if next(iter(summary.outcomes)) == name]
        return primary_count, len(first_counts), sum(first_counts)

    return max(sorted({name for summary in summaries for name in summary.outcomes}), key=rank_outcome, default=None)


def merge_studies(summaries: Sequence[SiteSummary]) -> Study:
    """Return the study of all the predictors, outcomes and products of compatible `summaries`."""
    predictors: dict[str, dict[str, Any]] = {}
    outcomes: dict[str, dict[str, Any]] = {}
    thresholds: dict[str, set[float]] = {}
    products: dict[ProductName, list[ProductSummary]] = {}
    for summary in summaries:
        for name, spec in summary.inputs.items():
            predictor = predictors.setdefault(name, {"type": spec.kind, "unit": spec.unit or None, "direction": {}})
            predictor["direction"] |= spec.directions
            if not spec.is_derived:
                predictor["column"] = name
            if spec.required is not None:
                predictor["required"] = spec.required and predictor.get("required", True)
        for name, outcome in summary.outcomes.items():
            outcomes.setdefault(name, {"within": outcome.within, "any_of": list(outcome.any_of)})
            thresholds.setdefault(name, set()).update(filter(None, [outcome.threshold]))
        for name, product in summary.products.items():
            products.setdefault(name, []).append(product)
    for name, predictor in predictors.items():
        if not all(name in summary.inputs for summary in summaries) and predictor.get("required"):
            # The model could otherwise not be used at a hospital that it was built from.
            predictor["required"] = False
    for name, configured_thresholds in thresholds.items():
        outcomes[name]["threshold"] = configured_thresholds.pop() if len(configured_thresholds) == 1 else None
    doses = {
        name: {"column": name, **select_reference_product(specs).model_dump(include={"unit", "ml_per_unit", "when"})}
        for name, specs in products.items()
    }
    first = summaries[0]
    return Study.model_validate(
        {
            "data": {"bleed": first.bleed, "moment": first.moment, "simulated": first.simulated},
            "predictors": predictors,
            "outcomes": outcomes,
            "doses": doses,
            "instability": first.instability,
        }
    )

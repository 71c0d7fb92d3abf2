"""The assessor, which turns patients' values into results: predictions, instability, scores and explanations."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from gibleed.assessment.input_columns import InputColumns, list_input_variables
from gibleed.assessment.large_transfusion import LARGE_TRANSFUSION_PRODUCT, list_large_transfusions
from gibleed.assessment.published_scores import PublishedScoreAssessor, compute_score_columns, compute_score_input_flags
from gibleed.assessment.transfusion_guidelines import build_guideline_results
from gibleed.assessment.value_of_information import find_most_informative_inputs
from gibleed.clinical.floors import FloorEvaluator
from gibleed.clinical.patients import Patients
from gibleed.clinical.safety import (
    DEFAULT_INSTABILITY_LIMITS,
    VITAL_VARIABLES,
    assess_instability,
    describe_instability,
    format_ternary,
)
from gibleed.clinical.scores.definitions import list_scores
from gibleed.clinical.transfusion_guidelines import CARDIOVASCULAR_VARIABLES
from gibleed.clinical.variables import get_variable
from gibleed.i18n.catalog import DEFAULT_LANGUAGE, MessageCatalog
from gibleed.model.columns import format_column_name
from gibleed.model.input_checks import format_flags
from gibleed.model.model import Model
from gibleed.model.performance import format_warning_codes
from gibleed.model.prediction import Predictions, predict_patients
from gibleed.model.serialization import compute_checksum, read_model

# One patient's result, which can be serialised as JSON. Its keys are those of the HTTP API.
AssessmentResult = dict[str, Any]
ResultSection = Literal["reasons", "scores", "large_transfusion", "explanation", "narrowing", "transfusion_guidelines"]
RESULT_SECTIONS: tuple[ResultSection, ...] = get_args(ResultSection)
# The sections that are cheap to compute.
DEFAULT_SECTIONS: tuple[ResultSection, ...] = ("reasons", "scores", "large_transfusion")


class Assessor:
    """Assesses patients with `model`, or with only instability and the published scores if it is None. Thread-safe.

    Attributes
    ----------
    variables : tuple of Variable
        The variables to request: the model's inputs, most important first, then those of instability, the scores
        and the transfusion guidelines.
    key_variables : frozenset of str
        The names of those to request first: the model's required inputs, and what instability, the site's main score
        and the transfusion guidelines need.
    used_variables : frozenset of str
        The names of `variables`, and of all others that can change a result, such as a drug that determines its class.
    """

    def __init__(self, model: Model | None, checksum: str | None = None) -> None:
        self.model = model
        self.checksum = checksum
        self.bleed = model.population.bleed if model else "mixed"
        self.instability_limits = model.instability if model else DEFAULT_INSTABILITY_LIMITS
        self._score_assessor = PublishedScoreAssessor(self.bleed, self.instability_limits)
        input_variables = list_input_variables(model)
        input_names = [variable.name for variable in input_variables]
        guideline_names = _list_guideline_inputs(self.bleed, input_names)
        extra_names = dict.fromkeys((*self._score_assessor.list_extra_inputs(input_names), *guideline_names))
        self.variables = (*input_variables, *(get_variable(name) for name in extra_names if name not in input_names))
        required_names = [model_input.name for model_input in model.inputs if model_input.required] if model else []
        self.key_variables = frozenset(
            (*required_names, *VITAL_VARIABLES, "dbp", *guideline_names, *self._score_assessor.list_main_inputs())
        ).intersection(variable.name for variable in self.variables)
        scores = self._score_assessor.scores if model else list_scores()
        score_names = [name for score in scores for name in score.used_variables]
        self._columns = InputColumns(model, [*(variable.name for variable in self.variables), *score_names])
        self.used_variables = self._columns.used_variables
        self._model_warnings = {"model_warnings": format_warning_codes(model)} if model else {}
        self._large_transfusions = list_large_transfusions(model) if model else []

    def assess(
        self,
        patients: Patients,
        include: Collection[ResultSection] = DEFAULT_SECTIONS,
        *,
        language: str = DEFAULT_LANGUAGE,
    ) -> list[AssessmentResult]:
        """Return a result for each patient, with text in `language`.

        A result has the columns of `predict` (of `score`, without a model) except `row`, with None for a missing value.
        Each section in `include` adds keys:

        - reasons: `unstable_reasons`, a list of phrases; and `concerns`, the variables under each key of
          `model.input_checks.FLAG_DEFINITIONS`.
        - scores: `scores` and `guidelines`, as `PublishedScoreAssessor.assess` describes them.
        - large_transfusion: a list of `{product, units, unit, massive, risk}`, the probability of `units` or more.
        - explanation: by outcome, `{baseline, contributions: {input: log-odds}}`, the largest in magnitude first.
        - narrowing: by outcome, `{variable, expected_width}`, from `find_most_informative_inputs`.
        - transfusion_guidelines: the thresholds for red cells, from `build_guideline_results`.

        `large_transfusion`, `explanation` and `narrowing` are empty for a patient who is not scored.
        """
        patients = self._columns.apply_floors(patients)
        catalog = MessageCatalog.from_language_tag(language)
        if self.model is None:
            results = self._assess_without_model(patients, include)
        else:
            results = self._assess_with_model(self.model, patients, include)
        if "reasons" in include:
            for result, instability in zip(results, self.assess_instability(patients, language), strict=True):
                result |= {"concerns": result.get("concerns", {}), **instability}
        if "scores" in include:
            score_results = self._score_assessor.assess(self._columns.build_score_inputs(patients), catalog)
            for result, score_result in zip(results, score_results, strict=True):
                result |= score_result
        if "transfusion_guidelines" in include:
            guideline_results = build_guideline_results(patients, self.instability_limits, catalog, bleed=self.bleed)
            for result, guideline_result in zip(results, guideline_results, strict=True):
                result["transfusion_guidelines"] = guideline_result
        return results

    def assess_instability(self, patients: Patients, language: str = DEFAULT_LANGUAGE) -> list[AssessmentResult]:
        """Return only `unstable` and `unstable_reasons` for each patient."""
        limits = self.instability_limits
        results = []
        for row_index, unstable in enumerate(format_ternary(assess_instability(patients, limits)).tolist()):
            reasons = []
            if unstable == "yes":
                reasons = describe_instability(patients, limits, row_index=row_index, language=language)
            results.append({"unstable": unstable, "unstable_reasons": reasons})
        return results

    def find_raised_values(self, patients: Patients) -> dict[str, list[str]]:
        """Return the variables that a floor raises in the first patient, each with the variables that set the floor."""
        evaluator = FloorEvaluator(patients)
        raised_masks = self._columns.apply_floors(patients).raised_masks
        return {name: evaluator.find_causes(name, 0) for name, mask in raised_masks.items() if mask[0]}

    def _assess_without_model(self, patients: Patients, include: Collection[ResultSection]) -> list[AssessmentResult]:
        unstable = format_ternary(assess_instability(patients, self.instability_limits))
        score_columns = compute_score_columns(self._columns.build_score_inputs(patients))
        results = _convert_to_rows({"unstable": unstable, **score_columns})
        flags = compute_score_input_flags(patients)
        for row_index in np.flatnonzero(flags.codes.any(axis=1)).tolist():
            row_flags = flags.get_row_flags(row_index)
            results[row_index]["detail"] = format_flags(row_flags)
            if "reasons" in include:
                results[row_index]["concerns"] = row_flags
        return results

    def _assess_with_model(
        self, model: Model, patients: Patients, include: Collection[ResultSection]
    ) -> list[AssessmentResult]:
        model_patients = self._columns.build_model_inputs(patients)
        # An equation has no typical patient to compare with, and the signs of its own terms would mislead.
        explained_outcomes = model.outcomes if "explanation" in include and not model.is_equation else ()
        predictions = predict_patients(model, model_patients, explained_outcomes=explained_outcomes)
        results = [row | self._model_warnings for row in _convert_to_rows(predictions.columns)]
        if not include:
            return results
        scored_mask = (~predictions.flags.rejected_mask).tolist()
        if "reasons" in include:
            for row_index, result in enumerate(results):
                result["concerns"] = predictions.flags.get_row_flags(row_index)
        if "large_transfusion" in include:
            self._add_large_transfusions(results, predictions, scored_mask)
        if "explanation" in include:
            _add_explanations(results, predictions, scored_mask)
        if "narrowing" in include:
            for row_index, result in enumerate(results):
                result["narrowing"] = {}
                if scored_mask[row_index]:
                    result["narrowing"] = find_most_informative_inputs(model, model_patients, predictions, row_index)
        return results

    def _add_large_transfusions(
        self, results: list[AssessmentResult], predictions: Predictions, scored_mask: list[bool]
    ) -> None:
        risk_column = format_column_name(LARGE_TRANSFUSION_PRODUCT, "risk")
        event_risks = [
            (event, predictions.columns[risk_column] * event.predict_conditional_probability(predictions.inputs))
            for event in self._large_transfusions
        ]
        for row_index, result in enumerate(results):
            result["large_transfusion"] = [
                {
                    "product": LARGE_TRANSFUSION_PRODUCT,
                    "units": event.min_units,
                    "unit": event.unit,
                    "massive": event.is_massive,
                    "risk": float(risks[row_index]),
                }
                for event, risks in event_risks
                if scored_mask[row_index]
            ]


def load_assessor(model: str | Path | Model | None) -> Assessor:
    """Return an assessor for `model`: the path of a model file, a loaded model, or None for the published scores."""
    if model is None:
        return Assessor(None)
    if isinstance(model, Model):
        return Assessor(model, compute_checksum(model))
    return Assessor(*read_model(Path(model)))


def _list_guideline_inputs(bleed: str, input_names: Collection[str]) -> tuple[str, ...]:
    """Return the variables that select a threshold for red cells, besides the vital signs."""
    if bleed == "other":
        return ()
    if "cardiovascular_disease" in input_names:
        return ("age", "cardiovascular_disease")
    return ("age", *CARDIOVASCULAR_VARIABLES)


def _add_explanations(results: list[AssessmentResult], predictions: Predictions, scored_mask: list[bool]) -> None:
    for row_index, result in enumerate(results):
        result["explanation"] = {
            outcome: {
                "baseline": float(explanation.baseline[row_index]),
                "contributions": _sort_contributions(explanation.names, explanation.contributions[row_index]),
            }
            for outcome, explanation in predictions.explanations.items()
            if scored_mask[row_index]
        }


def _sort_contributions(names: tuple[str, ...], contributions: NDArray[Any]) -> dict[str, float]:
    """Return the non-zero `contributions` by name, the largest in magnitude first."""
    sorted_indices = np.argsort(-np.abs(contributions), kind="stable")
    return {names[index]: float(contributions[index]) for index in sorted_indices if contributions[index]}


def _convert_to_rows(columns: Mapping[str, NDArray[Any]]) -> list[AssessmentResult]:
    """Convert `columns` to one dict for each row, with None for NaN."""
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    # Only NaN differs from itself.
    return [{name: cell if cell == cell else None for name, cell in zip(columns, row, strict=True)} for row in rows]

"""Building a model from an equation file, and checking it against the paper's worked examples."""

from collections.abc import Iterator, Mapping
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from gibleed import __version__
from gibleed.clinical.derived import get_components
from gibleed.clinical.variables import get_variable
from gibleed.model.equations.schema import (
    EQUATION_FORMAT,
    EquationFile,
    EquationSpec,
    ExampleSpec,
    FactorSpec,
)
from gibleed.model.equations.variables import EquationVariable
from gibleed.model.functions.equation import (
    EquationFunction,
    EquationTerm,
    Factor,
    IntervalFactor,
    LevelFactor,
    NumberFactor,
)
from gibleed.model.model import EQUATION_METHOD, LineageStep, Model, OutcomeModel, Population
from gibleed.model.predictors import RawPredictor, RiskModel
from gibleed.utils.config import MAX_REPORTED_PROBLEMS, ConfigProblem, build_config_error, load_config
from gibleed.utils.text import format_list, quote_text

EQUATION_THRESHOLD_BASIS = "stated in the equation file"
_MIN_DEFAULT_TOLERANCE = 1e-6
_MAX_DEFAULT_TOLERANCE = 0.005

_Variables = Mapping[str, EquationVariable]


def read_equation(path: Path) -> Model:
    """Read an equation file as a model.

    Raises
    ------
    InputError
        With every problem of the file, or if a worked example disagrees. The codes start with `equation.`.
    """
    spec = load_config(EquationFile, path, EQUATION_FORMAT).equation
    factors_by_name: dict[str, list[FactorSpec]] = {}
    for term in spec.terms:
        for factor in (term, *term.times):
            factors_by_name.setdefault(factor.variable, []).append(factor)
    variables = {name: EquationVariable(name, factors) for name, factors in factors_by_name.items()}
    problems = list(_find_variable_problems(spec, variables))
    if not problems:
        function = _build_function(spec, variables)
        risk_model = RiskModel(raw_predictor=RawPredictor(function=function))
        problems += _find_duplicate_terms(function)
        for number, example in enumerate(spec.example, start=1):
            problems += [
                ConfigProblem(code, f"[equation] example.{number}: {message}")
                for code, message in _find_example_problems(example, variables, risk_model)
            ]
    if problems:
        raise build_config_error(str(path), problems[:MAX_REPORTED_PROBLEMS])
    return _build_model(spec, variables, risk_model)


def _find_variable_problems(spec: EquationSpec, variables: _Variables) -> Iterator[ConfigProblem]:
    for name, variable in variables.items():
        location = f"[equation] terms, {quote_text(name)}"
        yield from (ConfigProblem(code, f"{location}: {message}") for code, message in variable.find_problems())
        entry = variable.dictionary_entry
        if entry and spec.moment and entry.timing != "later" and not entry.is_known_at(spec.moment):
            message = f'{location}: is not known at moment = "{spec.moment}"; expected "{entry.timing}".'
            yield ConfigProblem("equation.variable_too_late", message)


def _build_function(spec: EquationSpec, variables: _Variables) -> EquationFunction:
    input_indices = {name: index for index, name in enumerate(variables)}
    terms = [
        EquationTerm(
            coefficient=term.log_odds_ratio,
            factors=tuple(
                _build_factor(factor, variables[factor.variable], input_indices[factor.variable])
                for factor in (term, *term.times)
            ),
        )
        for term in spec.terms
    ]
    return EquationFunction(intercept=spec.intercept, terms=tuple(terms))


def _build_factor(spec: FactorSpec, variable: EquationVariable, input_index: int) -> Factor:
    if variable.kind != "number":
        level_indices = {variable.find_level_index(text) for text in spec.level or ["yes"]}
        return LevelFactor(input=input_index, levels=tuple(sorted(index or 0 for index in level_indices)))
    if spec.cut_points:
        return IntervalFactor(input=input_index, unit=variable.unit, cut_points=spec.cut_points)
    return NumberFactor(
        input=input_index,
        unit=variable.unit,
        minimum=spec.min,
        maximum=spec.max,
        transform=spec.transform,
        centre=spec.centre or 0,
        per=spec.per or 1,
        power=spec.power or 1,
    )


def _find_duplicate_terms(function: EquationFunction) -> Iterator[ConfigProblem]:
    numbers_by_key: dict[tuple[str, ...], int] = {}
    for number, term in enumerate(function.terms, start=1):
        key = tuple(sorted(factor.model_dump_json() for factor in term.factors))
        if (first_number := numbers_by_key.setdefault(key, number)) != number:
            message = f"[equation] terms.{number}: repeats term {first_number}. Remove one, or correct it."
            yield ConfigProblem("equation.duplicate_term", message)


def _find_example_problems(
    example: ExampleSpec, variables: _Variables, risk_model: RiskModel
) -> Iterator[ConfigProblem]:
    if example.values.keys() != variables.keys():
        yield ConfigProblem(
            "equation.invalid_example",
            f"has values for {format_list([*example.values], 30)}; expected exactly {format_list([*variables], 30)}.",
        )
        return
    inputs = {name: _encode_value(example.values[name], variable) for name, variable in variables.items()}
    for name in (name for name, value in inputs.items() if value is None):
        variable = variables[name]
        expected = f"one of {format_list(variable.levels)}" if variable.levels else "a number, in its terms' unit"
        message = f"{name} is {quote_text(example.values[name])}; expected {expected}."
        yield ConfigProblem("equation.invalid_example", message)
    if None in inputs.values():
        return
    (risk,) = risk_model(np.array([list(inputs.values())], dtype=float))
    tolerance = example.tolerance or _get_default_tolerance(example.risk)
    if not abs(risk - example.risk) <= tolerance:
        yield ConfigProblem(
            "equation.example_mismatch",
            f"the equation gives a risk of {risk:.6g}; expected {example.risk:g}, within {tolerance:g}. Check each "
            "sign, unit and logarithm against the paper. If its rounded coefficients explain the difference, set "
            "`tolerance`.",
        )


def _encode_value(value: bool | float | str, variable: EquationVariable) -> float | None:
    """Return the model's input for an example's value, or None if the value is invalid."""
    if variable.kind == "number":
        return None if isinstance(value, bool | str) else float(variable.unit.to_canonical(value))
    if variable.kind == "yesno" and value in (0, 1):
        return float(value)
    return variable.find_level_index(value if isinstance(value, str) else f"{value:g}")


def _get_default_tolerance(risk: float) -> float:
    """Return one unit of the last decimal of `risk`, within limits: TOML does not distinguish 0.30 from 0.3."""
    last_decimal = 10.0 ** int(Decimal(repr(risk)).as_tuple().exponent)
    return min(max(last_decimal, _MIN_DEFAULT_TOLERANCE), _MAX_DEFAULT_TOLERANCE)


def _build_model(spec: EquationSpec, variables: _Variables, risk_model: RiskModel) -> Model:
    entries = filter(None, (variable.dictionary_entry for variable in variables.values()))
    default_time = "after_labs" if all(entry.is_known_at("after_labs") for entry in entries) else "after_endoscopy"
    outcome = OutcomeModel(
        risk_model=risk_model,
        within=spec.within,
        threshold=spec.threshold,
        threshold_basis="" if spec.threshold is None else EQUATION_THRESHOLD_BASIS,
        patient_count=0,
        event_count=0,
    )
    import_step = LineageStep(
        action="imported",
        date=date.today().isoformat(),
        version=__version__,
        patient_count=0,
        details={"citation": spec.citation, "examples_checked": len(spec.example)},
    )
    return Model(
        method=EQUATION_METHOD,
        constrained=False,
        population=Population(
            bleed=spec.bleed,
            prediction_time=spec.moment or default_time,
            simulated=False,
            patient_count=0,
            site_count=0,
        ),
        inputs=tuple(variable.to_model_input() for variable in variables.values()),
        outcomes={spec.outcome: outcome},
        input_schema=_build_input_schema(variables),
        lineage=(import_step,),
    )


def _build_input_schema(variables: _Variables) -> dict[str, Any]:
    """Each variable is read from a column of its own name, in the equation's unit unless the data state another.

    The shock index and the mean pressure are also computed from columns of their components.
    """
    columns: dict[str, dict[str, str | None]] = {}
    for name, variable in variables.items():
        columns[name] = {"header": name, "kind": variable.kind, "unit": variable.unit.name or None}
    for name in variables.keys() & {"shock_index", "map"}:
        for component in get_components(name):
            columns.setdefault(component, {"header": component, "kind": "number", "unit": get_variable(component).unit})
    return {"version": 1, "columns": dict(sorted(columns.items()))}

"""The tables that say how a study's columns become a model's inputs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gibleed.analysis.units import get_study_unit
from gibleed.clinical.derived import MAX_SHOCK_INDEX, get_derivations, is_derivable
from gibleed.clinical.floors import get_floor_conditions, get_floor_rules
from gibleed.clinical.units import Unit
from gibleed.clinical.variables import find_variable, get_variable
from gibleed.model.model import Model
from gibleed.study.schema import ColumnSpec, Study
from gibleed.utils.text import format_list

Row = dict[str, Any]
LIST_SEPARATOR = "; "


def get_input_unit(model: Model, study: Study, name: str) -> Unit:
    """Return the unit in which the tables take the variable `name`: the study's, or else the model's."""
    unit = get_study_unit(study, name)
    model_unit = next((model_input.unit for model_input in model.inputs if model_input.name == name), "")
    return unit if unit.name else replace(unit, name=model_unit)


def list_input_rows(model: Model, study: Study) -> list[Row]:
    """Describe each input, and each variable that one is derived from. Components precede what they define."""
    inputs = {model_input.name: model_input for model_input in model.inputs}
    rows = []
    for name in _list_variable_names(model, study):
        variable = find_variable(name)
        spec = study.variables.get(name)
        model_input = inputs.get(name)
        levels = model_input.levels if model_input else ()
        unit = get_input_unit(model, study, name).name
        rows.append(
            {
                "variable": name,
                "column": spec.column if spec else None,
                "type": model_input.kind if model_input else variable.kind if variable else study.get_kind(name),
                "unit": unit,
                "levels": LIST_SEPARATOR.join(levels),
                "coding": _describe_coding(spec) if spec else "",
                "definition": _describe_derivation(study, name),
            }
        )
    return rows


def list_floor_rows(model: Model, study: Study) -> list[Row]:
    """List the rules of `gibleed.clinical.floors` that raise a recorded input, with indirect conditions expanded."""
    names = _list_variable_names(model, study)
    rows = []
    for name in (name for name in get_floor_rules() if name in names and not _is_derived(study, name)):
        levels = get_variable(name).levels
        for term_number, term in enumerate(get_floor_rules()[name].terms, start=1):
            rows += [
                {
                    "variable": name,
                    "term": term_number,
                    "condition": condition,
                    "minimum": minimum,
                    "level_order": LIST_SEPARATOR.join(levels),
                }
                for direct_condition, minimum in term.items()
                for condition in (direct_condition, *get_floor_conditions(direct_condition))
                if (source := condition.split()[0]) in names and not _is_derived(study, source)
            ]
    return rows


def _is_derived(study: Study, name: str) -> bool:
    """Return whether `name` has no column of its own, and follows from a rule of `gibleed.clinical.derived`."""
    if name not in get_derivations():
        return False
    recorded_names = [other for other, spec in study.variables.items() if spec.is_recorded]
    return name not in recorded_names and is_derivable(name, recorded_names)


def _list_components(study: Study, name: str) -> list[str]:
    if name in study.derived_grades:
        return study.list_grade_sources(name)
    components = get_derivations()[name].components if _is_derived(study, name) else ()
    return [component for component in components if component in study.variables or _is_derived(study, component)]


def _list_variable_names(model: Model, study: Study) -> list[str]:
    def iter_with_components(name: str) -> Iterator[str]:
        for component in _list_components(study, name):
            yield from iter_with_components(component)
        yield name

    return list(dict.fromkeys(name for entry in model.inputs for name in iter_with_components(entry.name)))


def _describe_derivation(study: Study, name: str) -> str:
    components = _list_components(study, name)
    spec = study.variables.get(name)
    if name in study.derived_grades:
        return f"Rockall's grade, from {format_list(components, len(components))}"
    if spec and spec.is_interval:
        return f"the interval from {' '.join(filter(None, [spec.birth_date, *spec.start]))} to " + (
            " ".join(spec.end) or str(study.data.date)
        )
    if not components:
        return "read from the clinical notes where no column gives it" if spec and spec.notes else ""

    def format_in_standard_unit(component: str) -> str:
        unit = get_study_unit(study, component)
        return f"({component} * {unit.multiply / unit.divide:.12g})" if unit.is_converted else component

    terms = [*map(format_in_standard_unit, components)]
    match get_derivations()[name].rule:
        case "ratio":
            return f"round(min({terms[0]} / {terms[1]}, {MAX_SHOCK_INDEX:g}), 6)"
        case "mean_pressure":
            unit = get_study_unit(study, name)
            conversion = f" / {unit.multiply / unit.divide:.12g}" if unit.is_converted else ""
            return f"round(({terms[0]} + 2 * {terms[1]}) / 3, 6){conversion}"
        case "any":
            return f"max({', '.join(terms)})"
    return " + ".join(terms)


def _describe_coding(spec: ColumnSpec) -> str:
    """List the study's own codes. Standard words, such as "yes" and "M", need none."""
    codes = [f"{code} = {level}" for code, level in spec.levels.items()] if spec.column else []
    for meaning, listed_codes in (("yes", spec.yes), ("no", spec.no), ("missing", spec.missing)):
        codes += [f"{code} = {meaning}" for code in listed_codes]
    if spec.above is not None:
        codes.append(f"above {spec.above:g} = yes")
    if spec.scale:
        codes.append(f"not alert on the {spec.scale} scale = yes")
    if spec.otherwise in ("yes", "no"):
        codes.append(f"other text = {spec.otherwise}")
    return LIST_SEPARATOR.join(codes)

"""The base class of everything in a model file, and the logistic link functions."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from gibleed.utils.typing import FloatArray, IntArray

# The model file's key for each field whose name differs from it. The checksum covers the keys, so they cannot change.
STORED_KEYS = {
    "any_dose_model": "chance",
    "components": "parts",
    "constrained_precision": "relations",
    "cutpoints": "cuts",
    "dose_model": "dose",
    "event_count": "events",
    "imputer_override": "fill",
    "input_schema": "layout",
    "interval_table": "runs",
    "knot_values": "heights",
    "level_fractions": "shares",
    "main_effects": "curves",
    "missing_fraction": "missing",
    "missing_indicator_inputs": "flagged",
    "pairwise_effects": "surfaces",
    "patient_count": "patients",
    "prediction_time": "moment",
    "preprocessor": "preparation",
    "raw_predictor": "scorer",
    "raw_predictors": "scorers",
    "recipient_count": "cases",
    "risk_model": "risk",
    "site_count": "sites",
    "tree_count": "count",
}
_EMPTY_STATE = {"__pydantic_extra__": None, "__pydantic_private__": None}


def _get_stored_key(field_name: str) -> str:
    return STORED_KEYS.get(field_name, field_name)


def _validate_float_array(numbers: Any) -> FloatArray:
    array = np.array(numbers, dtype=np.float64)
    if not np.isfinite(array).all():
        raise ValueError("the array contains NaN or infinity; expected finite numbers")
    return array


def _validate_int_array(numbers: Any) -> IntArray:
    return np.array(numbers, dtype=np.int64)


_SERIALIZE_AS_LIST = PlainSerializer(lambda array: array.tolist())
StoredArray = Annotated[FloatArray, PlainValidator(_validate_float_array), _SERIALIZE_AS_LIST]
StoredIntArray = Annotated[IntArray, PlainValidator(_validate_int_array), _SERIALIZE_AS_LIST]


class Record(BaseModel):
    """Immutable data that is serialised as JSON, under the keys of STORED_KEYS."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        alias_generator=_get_stored_key,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with the fields in `update` replaced, and without cached properties.

        The keys of `update` are field names or stored keys. Pydantic itself would silently accept an unknown key, and
        would keep the properties that were computed from the old fields.
        """
        field_names = _get_field_names(type(self))
        update = update or {}
        if unknown_keys := sorted(update.keys() - field_names.keys()):
            raise ValueError(
                f"{type(self).__name__} has no fields {unknown_keys}; expected some of {list(type(self).model_fields)}."
            )
        changes = {field_names[key]: value for key, value in update.items()}
        values = deepcopy(self._get_field_values()) if deep else self._get_field_values()
        return restore_record(type(self), values | changes, self.model_fields_set | changes.keys())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields. The cached lookup tables are much larger, and quicker to build than to copy."""
        return restore_record, (type(self), self._get_field_values(), self.model_fields_set)

    def _get_field_values(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in type(self).__pydantic_fields__}


RecordType = TypeVar("RecordType", bound=Record)


@cache
def _get_field_names(record_type: type[Record]) -> dict[str, str]:
    """Return the name of each field of `record_type`, by that name and by its stored key."""
    return {key: name for name in record_type.model_fields for key in (name, _get_stored_key(name))}


def restore_record(record_type: type[RecordType], values: dict[str, Any], set_names: set[str]) -> RecordType:
    """Create a record from the already validated `values` of all its fields, of which `set_names` were explicit."""
    record = record_type.__new__(record_type)
    record.__setstate__({"__dict__": values, "__pydantic_fields_set__": set_names, **_EMPTY_STATE})
    return record


# SciPy has both link functions, but importing it takes longer than predicting for a small file.
def expit(log_odds: FloatArray) -> FloatArray:
    """Convert log-odds to probabilities."""
    return 1 / (1 + np.exp(np.minimum(-log_odds, 700)))


def logit(risk: FloatArray) -> FloatArray:
    """Convert probabilities to log-odds."""
    return np.log(risk) - np.log1p(-risk)

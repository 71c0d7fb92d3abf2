"""`gibleed.load` and `gibleed.predict`: apply a saved model to a file, a data frame or one patient."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, overload

import numpy as np
import polars as pl

from gibleed.cohort.columns import build_column_schemas
from gibleed.cohort.kept_columns import KeptHeaders, insert_kept_columns
from gibleed.cohort.prediction_frames import build_prediction_frame, predict_frame
from gibleed.cohort.prediction_input import (
    SAFETY_VARIABLES,
    InputSchema,
    ParsedPatients,
    read_patients,
    read_study_patients,
)
from gibleed.cohort.prediction_units import apply_stated_units
from gibleed.cohort.single_patient import build_patient_frame
from gibleed.exceptions import InputError
from gibleed.io.table import ColumnName, DataSource
from gibleed.io.writers import write_csv
from gibleed.model.model import Model
from gibleed.model.performance import format_warning_codes
from gibleed.model.prediction import predict_patients
from gibleed.model.serialization import read_model
from gibleed.model_selection.compatibility import check_custom_variables, check_required_columns
from gibleed.report.summaries import summarize_model
from gibleed.study.loader import StudySource, load_study
from gibleed.study.schema import Study
from gibleed.utils.display import DisplayMixin, DisplaySummary
from gibleed.utils.frames import PolarsSource, align_to_input
from gibleed.utils.text import format_list, quote_text
from gibleed.workflows.output import reserve_output_csv

if TYPE_CHECKING:
    import pandas as pd

# A model file's path, or a model that is already loaded.
ModelSource: TypeAlias = str | PathLike[str] | Model
PatientSource: TypeAlias = DataSource | Mapping[str, Any]


class FittedModel(DisplayMixin, Model):
    """A trained model, as `gibleed.load` returns it and as `run.model` holds it. It is immutable.

    Attributes
    ----------
    method : str
        The method that fitted it, such as "clinical".
    inputs : tuple of ModelInput
        Each input's `name`, `unit`, `importance`, and whether it is `required`.
    outcomes : dict of {str: OutcomeModel}
        Each outcome's `threshold`, `rule_out` threshold and time window (`within`).
    products : dict of {str: ProductModel}
        Each blood product's `unit`.
    population : Population
        The development patients: `bleed`, `prediction_time`, `patient_count`, and whether they were `simulated`.
    performance : dict
        The validated metrics, as `performance["outcomes"][outcome][split][metric]`.
    lineage : tuple of LineageStep
        The training, and each update since.

    Examples
    --------
    >>> model = gibleed.load("run/model.json")  # doctest: +SKIP
    >>> frame["risk"] = model.predict(frame)["transfusion_risk"]  # doctest: +SKIP
    """

    @classmethod
    def from_model(cls, model: Model) -> "FittedModel":
        """Return `model` with the methods that read files and data frames."""
        fields = {name: getattr(model, name) for name in Model.model_fields}
        return cls.model_construct(model.model_fields_set, **fields)

    @overload
    def predict(
        self, data: PolarsSource, *, study: StudySource | None = None, keep: KeptHeaders = ()
    ) -> pl.DataFrame: ...
    @overload
    def predict(
        self, data: Mapping[str, Any], *, study: StudySource | None = None, keep: KeptHeaders = ()
    ) -> dict[str, Any]: ...
    @overload
    def predict(
        self, data: DataSource, *, study: StudySource | None = None, keep: KeptHeaders = ()
    ) -> "pd.DataFrame": ...

    def predict(self, data: PatientSource, *, study: StudySource | None = None, keep: KeptHeaders = ()) -> Any:
        """Predict every outcome and blood product.

        Parameters
        ----------
        data : str, Path, polars or pandas frame, or dict
            The patients, with the headers, units and codes of the training study. A dict is one patient. Its keys may
            also be the names of variables; a value then states its unit, as in `{"haemoglobin": "8.2 g/dL"}`.
        study : str, Path, dict or Study, optional
            A study that declares other headers, units and codes for `data`.
        keep : str or list of str, optional
            Headers of the data, such as an identifier's, whose columns are copied into the result after `row`.

        Returns
        -------
        polars.DataFrame, pandas.DataFrame or dict
            One row for each row of `data`, with `status`, `detail`, `unstable`, each `<outcome>_risk`, and each
            product's columns. A pandas frame gives a pandas frame with the same index. A dict gives a dict, with None
            for a missing result. Risks are missing where `status` is "not_scored", and `detail` says why.

        Raises
        ------
        InputError
            If a required column is missing, or a whole column appears to be in another unit. Also if the model is an
            imported equation, there is no `study`, and a number could be in several units.

        Examples
        --------
        >>> model.predict(frame)["transfusion_risk"]  # doctest: +SKIP
        >>> model.predict({"Hb": 8.2, "SBP": 96, "Pulse": 112})["transfusion_risk"]  # doctest: +SKIP
        """
        parsed_patients = self.read_patients(data, study=study, keep=keep)
        return _convert_result(self.predict_parsed(parsed_patients), data)

    @overload
    def explain(
        self, data: PolarsSource, outcome: str | None = None, *, study: StudySource | None = None
    ) -> pl.DataFrame: ...
    @overload
    def explain(
        self, data: Mapping[str, Any], outcome: str | None = None, *, study: StudySource | None = None
    ) -> dict[str, Any]: ...
    @overload
    def explain(
        self, data: DataSource, outcome: str | None = None, *, study: StudySource | None = None
    ) -> "pd.DataFrame": ...

    def explain(self, data: PatientSource, outcome: str | None = None, *, study: StudySource | None = None) -> Any:
        """Compute each input's contribution to the log-odds of an outcome.

        The contributions are exact SHAP values, except for the method "multitask": there they are exact for each
        member of the vote, and rescaled to add up to the log-odds. For an imported equation they are its own terms,
        and `baseline` is its intercept.

        Parameters
        ----------
        data : str, Path, polars or pandas frame, or dict
            The patients, as for `predict`.
        outcome : str, optional
            The outcome to explain; by default the model's first.
        study : str, Path, dict or Study, optional
            A study that declares other headers, units and codes for `data`.

        Returns
        -------
        polars.DataFrame, pandas.DataFrame or dict
            Of the same kind as the result of `predict`. `baseline` and each `<input>_contribution` add up to
            `log_odds`. All are missing in a row that is not scored.

        Raises
        ------
        InputError
            If the model does not predict `outcome`, or `predict` would reject `data`.

        Examples
        --------
        >>> model.explain(frame, "transfusion")["haemoglobin_contribution"]  # doctest: +SKIP
        """
        outcome = outcome or next(iter(self.outcomes), "")
        if outcome not in self.outcomes:
            raise InputError(
                f"`outcome` is {quote_text(outcome)}; expected one of the model's: {format_list(list(self.outcomes))}.",
                code="argument.unknown_outcome",
            )
        parsed_patients = self.read_patients(data, study=study)
        predictions = predict_patients(self, parsed_patients.patients, explained_outcomes=[outcome])
        explanation = predictions.explanations[outcome]
        values = np.column_stack([explanation.log_odds, explanation.baseline, explanation.contributions])
        values[predictions.flags.rejected_mask] = np.nan
        names = ("log_odds", "baseline", *(f"{name}_contribution" for name in explanation.names))
        columns = {"row": parsed_patients.row_numbers, **dict(zip(names, values.T, strict=True))}
        return _convert_result(build_prediction_frame(columns), data)

    def read_patients(
        self, data: PatientSource, *, study: StudySource | None = None, keep: KeptHeaders = ()
    ) -> ParsedPatients:
        """Parse and check `data`, which is the first step of `predict`."""
        loaded_study = None if study is None else load_study(study)
        if isinstance(data, Mapping):
            data = self._build_patient_frame(data, loaded_study)
        if loaded_study is None:
            parsed_patients = read_patients(
                data, self.input_schema, keep=keep, has_declared_units=self.has_declared_units
            )
        else:
            check_custom_variables(self, loaded_study)
            names = [*(model_input.name for model_input in self.inputs), *SAFETY_VARIABLES]
            parsed_patients = read_study_patients(loaded_study, data, names=names, keep=keep)
        check_required_columns(self, parsed_patients, has_study=loaded_study is not None)
        return parsed_patients

    def predict_parsed(self, parsed_patients: ParsedPatients) -> pl.DataFrame:
        """Predict the result of `read_patients`, which is the second step of `predict`."""
        frame = predict_frame(self, parsed_patients)
        frame = frame.with_columns(model_warnings=pl.lit(format_warning_codes(self)))
        return insert_kept_columns(frame, parsed_patients.kept_columns)

    def _build_patient_frame(self, patient: Mapping[str, Any], study: Study | None) -> pl.DataFrame:
        if study is not None:
            return build_patient_frame(patient, build_column_schemas(study))
        schemas = InputSchema.model_validate(self.input_schema).columns
        if not self.has_declared_units:
            schemas = apply_stated_units(schemas, [ColumnName(str(key)) for key in patient]).schemas
        return build_patient_frame(patient, schemas)

    def _summarize(self) -> DisplaySummary:
        return summarize_model(self)


class PredictionResult(NamedTuple):
    """The predictions of `gibleed predict`, with what its terminal summary needs."""

    model: FittedModel
    parsed_patients: ParsedPatients
    predictions: pl.DataFrame


def load(path: ModelSource) -> FittedModel:
    """Load a model file, after verifying its checksum and its stored check cases.

    The file is JSON, and loading it runs no code from it.

    Parameters
    ----------
    path : str, Path or FittedModel
        A model.json. A model that is already loaded is returned unchanged.

    Returns
    -------
    FittedModel

    Raises
    ------
    InputError
        If the file cannot be read, has been altered, or is from a newer version of gibleed.

    Examples
    --------
    >>> model = gibleed.load("run/model.json")  # doctest: +SKIP
    >>> model.predict("new.xlsx")  # doctest: +SKIP
    """
    if isinstance(path, Model):
        return path if isinstance(path, FittedModel) else FittedModel.from_model(path)
    if not isinstance(path, str | PathLike):
        hint = " Pass its `.model`." if isinstance(getattr(path, "model", None), Model) else ""
        raise InputError(
            f"The model is of type {type(path).__name__}; expected a model file's path, or a loaded model.{hint}",
            code="argument.invalid_model",
        )
    model, _ = read_model(Path(path))
    return FittedModel.from_model(model)


@overload
def predict(
    model: ModelSource,
    data: PolarsSource,
    output: str | Path | None = None,
    *,
    study: StudySource | None = None,
    keep: KeptHeaders = (),
) -> pl.DataFrame: ...
@overload
def predict(
    model: ModelSource,
    data: Mapping[str, Any],
    output: str | Path | None = None,
    *,
    study: StudySource | None = None,
    keep: KeptHeaders = (),
) -> dict[str, Any]: ...
@overload
def predict(
    model: ModelSource,
    data: DataSource,
    output: str | Path | None = None,
    *,
    study: StudySource | None = None,
    keep: KeptHeaders = (),
) -> "pd.DataFrame": ...


def predict(
    model: ModelSource,
    data: PatientSource,
    output: str | Path | None = None,
    *,
    study: StudySource | None = None,
    keep: KeptHeaders = (),
) -> Any:
    """Predict every outcome and blood product with a saved model.

    Parameters
    ----------
    model : str, Path or FittedModel
        A model file, or a loaded model.
    data : str, Path, polars or pandas frame, or dict
        The patients, with the headers, units and codes of the training study. A dict is one patient. Its keys may also
        be the names of variables; a value then states its unit, as in `{"haemoglobin": "8.2 g/dL"}`.
    output : str or Path, optional
        A CSV file to write the predictions to. By default nothing is written.
    study : str, Path, dict or Study, optional
        A study that declares other headers, units and codes for `data`.
    keep : str or list of str, optional
        Headers of the data, such as an identifier's, whose columns are copied into the result after `row`.

    Returns
    -------
    polars.DataFrame, pandas.DataFrame or dict
        The result of `FittedModel.predict`: a pandas frame with the same index for a pandas frame, a dict for a dict,
        and otherwise a polars frame.

    Raises
    ------
    InputError
        If the model cannot be loaded, a required column is missing, a whole column appears to be in another unit, or
        `output` may not be replaced.

    Examples
    --------
    >>> predictions = gibleed.predict("run/model.json", "new.xlsx", "predicted.csv")  # doctest: +SKIP
    """
    result = run_predictions(model, data, output, study=study, keep=keep)
    return _convert_result(result.predictions, data)


def run_predictions(
    model: ModelSource,
    data: PatientSource,
    output: str | Path | None = None,
    *,
    study: StudySource | None = None,
    keep: KeptHeaders = (),
) -> PredictionResult:
    """Run `predict`, and return its polars frame with the model and the parsed patients."""
    with reserve_output_csv(output, "gibleed predict", (model, data, study)) as destination:
        fitted_model = load(model)
        parsed_patients = fitted_model.read_patients(data, study=study, keep=keep)
        predictions = fitted_model.predict_parsed(parsed_patients)
        if destination is not None:
            write_csv(predictions, destination)
    return PredictionResult(fitted_model, parsed_patients, predictions)


def _convert_result(result: pl.DataFrame, data: PatientSource) -> Any:
    """Return `result` as the same kind of object as `data`."""
    if isinstance(data, Mapping):
        return result.drop("row").row(0, named=True)
    return align_to_input(result, data)

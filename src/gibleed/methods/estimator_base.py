"""The base classes and mixins of the scikit-learn estimators in `gibleed.methods.estimators`."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, check_X_y
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gibleed.exceptions import InputError
from gibleed.methods.core.group_weights import assign_groups
from gibleed.methods.directions import build_prior_effects
from gibleed.methods.estimator_inputs import (
    Categories,
    encode_frame,
    find_categories,
    is_data_frame,
    resolve_column_curves,
    resolve_column_directions,
    validate_sample_weight,
)
from gibleed.methods.estimator_terms import FittedTerm, build_terms, compute_baseline, compute_linear_coefficients
from gibleed.methods.fallbacks import fit_dose_with_fallback, fit_risk_with_fallback
from gibleed.methods.feature_selection import IMPORTANCE_ROW_COUNT
from gibleed.methods.inputs import describe_input
from gibleed.methods.registry import load_method
from gibleed.methods.sampling import subsample_rows
from gibleed.methods.target_data import TargetData
from gibleed.model.inputs import ModelInput
from gibleed.model.inspection import compute_influence_fractions
from gibleed.model.predictors import RiskModel
from gibleed.study.schema import ModelSettings
from gibleed.utils.parallel import limit_to_one_thread
from gibleed.utils.typing import FloatArray, IntArray

_SIGNIFICANT_DIGITS = 12
_ARRAY_OPTIONS = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


class BaseMethodEstimator(BaseEstimator):
    """Converts scikit-learn's arguments to the `TargetData` of the registered method named `method`."""

    method: ClassVar[str]
    # These are parameters only of the estimators that use priors.
    units: Mapping[str, str] | None = None
    bleed: str | None = None

    def __init__(
        self,
        *,
        directions: Mapping[str | int, str] | None = None,
        target: str | None = None,
        calibration: str = "logistic",
        interactions: bool = True,
        group_weights: bool = True,
        random_state: Any = 1,
    ) -> None:
        self.directions = directions
        self.target = target
        self.calibration = calibration
        self.interactions = interactions
        self.group_weights = group_weights
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _encode_target(self, y: NDArray[Any]) -> FloatArray:
        raise NotImplementedError

    def _get_score_model(self) -> RiskModel:
        """Return the model whose calibrated raw score the terms and importances describe."""
        raise NotImplementedError

    def _build_settings(self, **extra_settings: int) -> ModelSettings:
        seed = self.random_state
        return ModelSettings.model_validate(
            {
                "calibration": self.calibration,
                "interactions": self.interactions,
                "group_weights": self.group_weights,
                "seed": seed if isinstance(seed, int) else check_random_state(seed).randint(2**31 - 1),
                **extra_settings,
            }
        )

    def _build_target_data(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None, groups: ArrayLike | None, person: ArrayLike | None
    ) -> TargetData:
        """Validate the arguments of `fit`, drop the rows of zero weight, and record how columns are encoded."""
        categories: Categories = {}
        if is_data_frame(X):
            validate_data(self, X, y, skip_check_array=True)
            weights = validate_sample_weight(sample_weight, len(X))
            categories = find_categories(X, weights > 0)
            encoded = encode_frame(X, categories, warn_unknown_levels=False)
            values, y = check_X_y(encoded, y, estimator=self, **_ARRAY_OPTIONS)
        else:
            values, y = validate_data(self, X, y, **_ARRAY_OPTIONS)
            weights = validate_sample_weight(sample_weight, len(values))
        check_consistent_length(values, groups, person)
        row_mask = weights > 0
        values = values[row_mask]
        weights = weights[row_mask]
        row_count, column_count = values.shape
        observed = self._encode_target(np.asarray(y)[row_mask])

        has_names = hasattr(self, "feature_names_in_")
        names = list(self.feature_names_in_) if has_names else [f"x{index}" for index in range(column_count)]
        column_directions = resolve_column_directions(names, categories, self.target, self.directions, self.bleed)
        curves = {}
        if self.units is not None:
            columns = dict(zip(names, values.T, strict=True))
            curves = resolve_column_curves(
                columns, units=self.units, target=self.target, directions=self.directions, bleed=self.bleed
            )
        if (
            any(value != "free" for value in (self.directions or {}).values())
            and not load_method(self.method).is_constrained
        ):
            warnings.warn(
                f"{type(self).__name__} has no monotonic constraints, so `directions` has no effect. Use a Clinical or "
                "MCGB estimator to enforce them.",
                stacklevel=3,
            )
        self.categories_ = {names[index]: levels for index, levels in categories.items()}
        self._categories = categories
        # Fitting in order of name makes the model independent of the order of a frame's columns.
        self._column_order: IntArray = np.argsort(names, kind="stable") if has_names else np.arange(column_count)
        max_magnitudes = np.fmax.reduce(np.abs(values), initial=1e-100)
        self._rounding_scales: FloatArray = 10 ** (_SIGNIFICANT_DIGITS - np.ceil(np.log10(max_magnitudes)))
        values = self._round_values(values)
        self._inputs = tuple(
            _describe_column(names[index], values[:, index], categories.get(index)) for index in self._column_order
        )
        directions = [column_directions[index] for index in self._column_order]
        patient_labels = np.arange(row_count) if person is None else np.asarray(person)[row_mask]
        group_labels = [] if groups is None else [np.asarray(groups, dtype=str)[row_mask]]
        return TargetData(
            inputs=self._inputs,
            all_inputs=np.asfortranarray(values[:, self._column_order]),
            row_indices=np.arange(row_count),
            observed=observed,
            monotonic_constraints=np.array([direction.sign * direction.is_constraint for direction in directions]),
            prior_signs=np.array([direction.sign for direction in directions]),
            patient_ids=np.unique(patient_labels, return_inverse=True)[1],
            group_ids=assign_groups(group_labels, row_count),
            settings=self._build_settings(),
            prior_curves=build_prior_effects(self._inputs, curves),
            sample_weights=None if (weights == 1).all() else weights,
        )

    def _compute_feature_importances(self, target_data: TargetData) -> FloatArray:
        sample = subsample_rows(target_data.all_inputs, IMPORTANCE_ROW_COUNT)
        return compute_influence_fractions(self._get_score_model(), sample)[np.argsort(self._column_order)]

    def _encode_inputs(self, X: ArrayLike) -> FloatArray:
        """Convert `X` to the columns that the fitted model takes."""
        check_is_fitted(self)
        if is_data_frame(X):
            validate_data(self, X, reset=False, skip_check_array=True)
            encoded = encode_frame(X, self._categories, warn_unknown_levels=True)
            values = check_array(encoded, input_name="X", estimator=self, **_ARRAY_OPTIONS)
        elif self._categories:
            raise InputError(
                f"X is of type {type(X).__name__}; expected a pandas or polars DataFrame, because the model has "
                f"categorical columns: {', '.join(self.categories_)}.",
                code="estimator.frame_required",
            )
        else:
            values = validate_data(self, X, reset=False, **_ARRAY_OPTIONS)
        return self._round_values(values)[:, self._column_order]

    def _round_values(self, values: FloatArray) -> FloatArray:
        """Remove floating-point noise, so that 8.3 - 8.2 equals 9.3 - 9.2, as it would if read from a file."""
        with np.errstate(over="ignore"):
            return np.round(values * self._rounding_scales) / self._rounding_scales


def _describe_column(name: str, values: FloatArray, levels: tuple[str, ...] | None) -> ModelInput:
    if levels is not None:
        return describe_input(name, "category", values, levels)
    is_binary = (np.isnan(values) | (values == 0) | (values == 1)).all()
    return describe_input(name, "yesno" if is_binary else "number", values)


class BaseRiskClassifier(ClassifierMixin, BaseMethodEstimator):
    """A method's model of one binary outcome."""

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        person: ArrayLike | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            The predictors, with NaN or None for a missing value. A pandas or polars frame may have boolean, text and
            categorical columns.
        y : array-like of shape (n_rows,)
            The outcome, with two classes.
        sample_weight : array-like of shape (n_rows,), default=None
            Frequency weights: in the losses and the calibration, a row of weight 2 counts as two rows of one patient.
            A row of weight 0 is dropped. Clipping, imputation and knots treat the remaining rows equally.
        groups : array-like of shape (n_rows,), default=None
            The hospital or other stratum of each row, for `group_weights`.
        person : array-like of shape (n_rows,), default=None
            The patient of each row. A patient's rows share an inner fold.

        Returns
        -------
        self
        """
        target_data = self._build_target_data(X, y, sample_weight, groups, person)
        with limit_to_one_thread():
            risk_fit, self.fallback_note_ = fit_risk_with_fallback(load_method(self.method), target_data)
            self.risk_model_ = risk_fit.risk_model
            self.feature_importances_ = self._compute_feature_importances(target_data)
        self.hyperparameters_ = risk_fit.hyperparameters
        screened_pairs = [record.inputs for record in risk_fit.screen_records if record.passed]
        self.interactions_ = list(dict.fromkeys([*screened_pairs, *risk_fit.residual_interactions]))
        return self

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            The predictors. A level that is not in `categories_` is treated as missing, with a warning.

        Returns
        -------
        ndarray of shape (n_rows, 2)
            The probabilities, in the order of `classes_`.
        """
        input_values = self._encode_inputs(X)
        risks = self.risk_model_(input_values)
        return np.column_stack([1 - risks, risks])

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the second of `classes_` where its probability is at least 0.5, and otherwise the first."""
        positive_mask = self.predict_proba(X)[:, 1] >= 0.5
        return self.classes_[positive_mask.astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _encode_target(self, y: NDArray[Any]) -> FloatArray:
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) != 2:
            # scikit-learn's estimator checks match this wording.
            class_count = "1 class" if len(self.classes_) == 1 else f"{len(self.classes_)} classes"
            raise InputError(
                f"Only binary classification is supported. y has {class_count}; expected 2.",
                code="estimator.not_binary",
            )
        return class_indices.astype(float)

    def _get_score_model(self) -> RiskModel:
        return self.risk_model_


class BaseDoseRegressor(RegressorMixin, BaseMethodEstimator):
    """A method's model of one product's dose, among its recipients."""

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        person: ArrayLike | None = None,
    ) -> Self:
        """Fit the model to patients who received the product.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            The predictors, with NaN or None for a missing value. A pandas or polars frame may have boolean, text and
            categorical columns.
        y : array-like of shape (n_rows,)
            The dose in units, which must be positive.
        sample_weight : array-like of shape (n_rows,), default=None
            Frequency weights: in the losses and the intervals, a row of weight 2 counts as two rows of one patient.
            A row of weight 0 is dropped. Clipping, imputation and knots treat the remaining rows equally.
        groups : array-like of shape (n_rows,), default=None
            Accepted for symmetry with the classifiers. Dose models do not reweight groups.
        person : array-like of shape (n_rows,), default=None
            The patient of each row. A patient's rows share an inner fold.

        Returns
        -------
        self
        """
        target_data = self._build_target_data(X, y, sample_weight, groups, person)
        with limit_to_one_thread():
            self.dose_model_, self.fallback_note_ = fit_dose_with_fallback(load_method(self.method), target_data)
            self.feature_importances_ = self._compute_feature_importances(target_data)
        return self

    def predict(self, X: ArrayLike) -> FloatArray:
        """Predict the mean dose, given that the patient receives any.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            The predictors. A level that is not in `categories_` is treated as missing, with a warning.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        input_values = self._encode_inputs(X)
        return self.dose_model_.predict(input_values).mean

    def predict_interval(self, X: ArrayLike) -> FloatArray:
        """Predict the median dose and a 95% prediction interval, in whole units.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            The predictors.

        Returns
        -------
        ndarray of shape (n_rows, 3)
            The lower end, the median and the upper end. The ends are NaN if the model was fitted on fewer than 19
            rows, or on a total weight under 19.
        """
        input_values = self._encode_inputs(X)
        prediction = self.dose_model_.predict(input_values)
        return np.column_stack([prediction.low, prediction.median, prediction.high])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def _encode_target(self, y: NDArray[Any]) -> FloatArray:
        doses = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        if doses.min() <= 0:
            raise InputError(
                f"y contains the dose {doses.min():g}; expected doses above zero. Fit the model to the patients who "
                "received the product.",
                code="estimator.non_positive_dose",
            )
        return doses

    def _get_score_model(self) -> RiskModel:
        # The first predictor of a quantile dose is that of the median.
        return RiskModel(raw_predictor=self.dose_model_.raw_predictors[0])


class AdditiveTermsMixin(BaseMethodEstimator):
    """Exposes the terms of a method that fits an additive function."""

    @property
    def terms_(self) -> dict[str, FittedTerm]:
        """The fitted terms by name. A feature with no effect has none."""
        check_is_fitted(self)
        return build_terms(self._get_score_model(), self._inputs)

    @property
    def baseline_(self) -> float:
        """The value to which `terms_` are added."""
        check_is_fitted(self)
        return compute_baseline(self._get_score_model())


class LinearTermsMixin(AdditiveTermsMixin):
    """Exposes the coefficients of a method that fits a linear function.

    They are not named `coef_`, which scikit-learn expects to have one element for each column of X.
    """

    @property
    def coefficients_(self) -> dict[str, float]:
        """The change in log-odds per unit of each feature, by name."""
        check_is_fitted(self)
        return compute_linear_coefficients(self._get_score_model(), self._inputs)[1]

    @property
    def intercept_(self) -> float:
        """The intercept that goes with `coefficients_`."""
        check_is_fitted(self)
        return compute_linear_coefficients(self._get_score_model(), self._inputs)[0]


class PriorCurvesMixin(BaseMethodEstimator):
    """Adds the parameters that select the dictionary's prior curves."""

    def __init__(
        self,
        *,
        directions: Mapping[str | int, str] | None = None,
        target: str | None = None,
        units: Mapping[str, str] | None = None,
        bleed: str | None = None,
        calibration: str = "logistic",
        interactions: bool = True,
        group_weights: bool = True,
        random_state: Any = 1,
    ) -> None:
        super().__init__(
            directions=directions,
            target=target,
            calibration=calibration,
            interactions=interactions,
            group_weights=group_weights,
            random_state=random_state,
        )
        self.units = units
        self.bleed = bleed


class MultitaskSearchMixin(BaseMethodEstimator):
    """Replaces the common parameters, which the multi-task method does not use, by its search budget."""

    directions = None
    target = None
    calibration = "logistic"
    interactions = True
    group_weights = True

    def __init__(self, *, search_trials: int = 10, search_trees: int = 200, random_state: Any = 1) -> None:
        self.search_trials = search_trials
        self.search_trees = search_trees
        self.random_state = random_state

    def _build_settings(self, **extra_settings: int) -> ModelSettings:
        return super()._build_settings(search_trials=self.search_trials, search_trees=self.search_trees)

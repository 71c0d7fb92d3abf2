"""The fitting methods as scikit-learn estimators: a classifier and a dose regressor for each.

They take NumPy arrays, and pandas and polars frames with numeric, boolean, text and categorical columns. Unlike
`gibleed.train`, they reject no row, and use prior curves only if given `units`.
"""

from gibleed.methods.estimator_base import (
    AdditiveTermsMixin,
    BaseDoseRegressor,
    BaseRiskClassifier,
    LinearTermsMixin,
    MultitaskSearchMixin,
    PriorCurvesMixin,
)


class ClinicalClassifier(BaseRiskClassifier, PriorCurvesMixin, AdditiveTermsMixin):
    """Binary classifier that is a monotone GAM with clinical priors and pairwise interactions.

    Missing values are imputed, and predicted probabilities are calibrated on out-of-fold predictions.

    Parameters
    ----------
    directions : dict of {str or int: {"up", "down", "free"}}, default=None
        Monotonic constraints, keyed by column name or index. They override those of `target`.
    target : str, default=None
        Outcome or product, such as "transfusion", whose constraints apply to columns with dictionary names.
    units : dict of {str: str}, default=None
        The unit of each column with a dictionary name that can have several, such as ``{"haemoglobin": "g/dL"}``. If
        it is given, even empty, columns with dictionary names get the prior curves of `target`, as in `gibleed.train`.
    bleed : {"upper", "lower", "mixed", "other"}, default=None
        Adds the constraints and prior curves that hold only in that type of gastrointestinal bleeding.
    calibration : {"logistic", "temperature"}, default="logistic"
        Fit an intercept and a slope, or a slope only.
    interactions : bool, default=True
        Whether to search for pairwise interactions.
    group_weights : bool, default=True
        Whether to reweight the `groups` passed to `fit` by their loss.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        Class labels.
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the mean absolute SHAP values of the training rows.
    terms_ : dict of {str: FittedTerm}
        The fitted terms, whose sum with `baseline_` is the log-odds.
    baseline_ : float
        The mean log-odds of the training rows.
    interactions_ : list of tuple of str
        Column pairs selected by the interaction search.
    hyperparameters_ : dict
        The values that tuning selected.
    risk_model_ : RiskModel
        The fitted model.
    fallback_note_ : str or None
        Why the fit rests on the prior curves or is intercept-only, as with fewer than 10 patients in a class.
    """

    method = "clinical"


class MCGBClassifier(BaseRiskClassifier, AdditiveTermsMixin):
    """Binary classifier that uses the Chongqing paper's clinically constrained gradient boosting.

    Only screened pairs of columns may interact. Missing values are imputed, and predicted probabilities are calibrated
    on out-of-fold predictions.

    Parameters
    ----------
    directions : dict of {str or int: {"up", "down", "free"}}, default=None
        Monotonic constraints, keyed by column name or index. They override those of `target`.
    target : str, default=None
        Outcome or product, such as "transfusion", whose constraints apply to columns with dictionary names.
    calibration : {"logistic", "temperature"}, default="logistic"
        Fit an intercept and a slope, or a slope only.
    interactions : bool, default=True
        Whether to search for pairwise interactions.
    group_weights : bool, default=True
        Whether to reweight the `groups` passed to `fit` by their loss.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        Class labels.
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the mean absolute SHAP values of the training rows.
    terms_ : dict of {str: FittedTerm}
        The fitted terms, whose sum with `baseline_` is the log-odds.
    baseline_ : float
        The mean log-odds of the training rows.
    interactions_ : list of tuple of str
        Column pairs selected by the interaction search.
    hyperparameters_ : dict
        The values that tuning selected.
    risk_model_ : RiskModel
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 10 patients in a class.
    """

    method = "mcgb"


class LogisticClassifier(BaseRiskClassifier, LinearTermsMixin):
    """Binary classifier that uses ridge logistic regression, with the penalty tuned on inner folds.

    Numeric columns are clipped at their 1st and 99th percentiles and standardized, and missing values are imputed.

    Parameters
    ----------
    directions, target : default=None
        Validated, but without effect: this method has no monotonic constraints. `directions` gives a warning.
    calibration : {"logistic", "temperature"}, default="logistic"
        With "temperature", fit a calibration slope. With "logistic", the tuned penalty alone sets the slope.
    interactions, group_weights : bool, default=True
        Without effect for this method.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        Class labels.
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the mean absolute SHAP values of the training rows.
    terms_ : dict of {str: FittedTerm}
        The fitted terms, whose sum with `baseline_` is the log-odds.
    baseline_ : float
        The mean log-odds of the training rows.
    coefficients_ : dict of {str: float}
        The change in log-odds per unit of each feature, within its clipping limits.
    intercept_ : float
        The intercept that goes with `coefficients_`.
    hyperparameters_ : dict
        The values that tuning selected.
    risk_model_ : RiskModel
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 10 patients in a class.
    """

    method = "logistic"


class BoostingClassifier(BaseRiskClassifier):
    """Binary classifier that uses Friedman's gradient boosting, as in the London paper.

    The rounds, depth and learning rate are tuned on inner folds. Missing values are imputed, and predicted
    probabilities are calibrated on out-of-fold predictions.

    Parameters
    ----------
    directions, target : default=None
        Validated, but without effect: this method has no monotonic constraints. `directions` gives a warning.
    calibration : {"logistic", "temperature"}, default="logistic"
        Fit an intercept and a slope, or a slope only.
    interactions, group_weights : bool, default=True
        Without effect for this method.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds and the trees.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        Class labels.
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Friedman's relative influence of each column.
    hyperparameters_ : dict
        The values that tuning selected.
    risk_model_ : RiskModel
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 10 patients in a class.
    """

    method = "boosting"


class MultitaskClassifier(BaseRiskClassifier, MultitaskSearchMixin):
    """Binary classifier that uses the Shanxi paper's weighted vote of CatBoost and XGBoost.

    Columns are selected by a lasso, the minority class is oversampled, and probabilities are recalibrated on the real
    rows. Unlike `gibleed.train`, it tunes this target alone. It requires the `papers` extra.

    Parameters
    ----------
    search_trials : int, default=10
        Number of hyperparameter combinations that the search tries.
    search_trees : int, default=200
        Maximum number of trees in a member of the vote.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds and the trees.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        Class labels.
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the mean absolute SHAP values of the training rows.
    hyperparameters_ : dict
        The values that tuning selected.
    risk_model_ : RiskModel
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 10 patients in a class.
    """

    method = "multitask"


class ClinicalDoseRegressor(BaseDoseRegressor, PriorCurvesMixin, AdditiveTermsMixin):
    """Dose regressor that fits a monotone GAM as a cumulative logit over whole units.

    Missing values are imputed. The 95% interval is the shortest range of units that attains that coverage out of fold.

    Parameters
    ----------
    directions : dict of {str or int: {"up", "down", "free"}}, default=None
        Monotonic constraints, keyed by column name or index. They override those of `target`.
    target : str, default=None
        Outcome or product, such as "red_cells", whose constraints apply to columns with dictionary names.
    units : dict of {str: str}, default=None
        The unit of each column with a dictionary name that can have several, such as ``{"haemoglobin": "g/dL"}``. If
        it is given, even empty, columns with dictionary names get the prior curves of `target`, as in `gibleed.train`.
    bleed : {"upper", "lower", "mixed", "other"}, default=None
        Adds the constraints and prior curves that hold only in that type of gastrointestinal bleeding.
    calibration, interactions, group_weights
        Without effect on a dose model.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds.

    Attributes
    ----------
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the mean absolute SHAP values of the training rows.
    terms_ : dict of {str: FittedTerm}
        The fitted terms, whose sum with `baseline_` is the score of the cumulative logit.
    baseline_ : float
        The mean score of the cumulative logit of the training rows.
    dose_model_ : OrdinalDose
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 30 patients.
    """

    method = "clinical"


class MCGBDoseRegressor(BaseDoseRegressor, AdditiveTermsMixin):
    """Dose regressor that boosts three quantiles of the log dose under monotonic constraints.

    Missing values are imputed, and the 95% interval is widened by a cross-conformal margin.

    Parameters
    ----------
    directions : dict of {str or int: {"up", "down", "free"}}, default=None
        Monotonic constraints, keyed by column name or index. They override those of `target`.
    target : str, default=None
        Outcome or product, such as "red_cells", whose constraints apply to columns with dictionary names.
    calibration, interactions, group_weights
        Without effect on a dose model.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds and the trees.

    Attributes
    ----------
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the mean absolute SHAP values of the training rows.
    terms_ : dict of {str: FittedTerm}
        The fitted terms, whose sum with `baseline_` is the log of the median dose.
    baseline_ : float
        The mean log of the median dose of the training rows.
    dose_model_ : OrdinalDose or QuantileDose
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 30 patients.
    """

    method = "mcgb"


class LogisticDoseRegressor(BaseDoseRegressor, LinearTermsMixin):
    """Dose regressor that fits a ridge cumulative logit over whole units, with the penalty tuned on inner folds.

    Numeric columns are clipped at their 1st and 99th percentiles, and missing values are imputed. The probability of
    exceeding level k is ``expit(score - dose_model_.cutpoints[k])``.

    Parameters
    ----------
    directions, target : default=None
        Validated, but without effect: this method has no monotonic constraints. `directions` gives a warning.
    calibration, interactions, group_weights
        Without effect on a dose model.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds.

    Attributes
    ----------
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the mean absolute SHAP values of the training rows.
    terms_ : dict of {str: FittedTerm}
        The fitted terms, whose sum with `baseline_` is the score of the cumulative logit.
    baseline_ : float
        The mean score of the cumulative logit of the training rows.
    coefficients_ : dict of {str: float}
        The change in log-odds of a higher dose per unit of each feature, within its clipping limits.
    intercept_ : float
        The intercept that goes with `coefficients_`.
    dose_model_ : OrdinalDose
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 30 patients.
    """

    method = "logistic"


class BoostingDoseRegressor(BaseDoseRegressor):
    """Dose regressor that fits Friedman's gradient boosting to the log dose.

    The rounds, depth and learning rate are tuned on inner folds. Missing values are imputed, and the 95% interval is
    cross-conformal.

    Parameters
    ----------
    directions, target : default=None
        Validated, but without effect: this method has no monotonic constraints. `directions` gives a warning.
    calibration, interactions, group_weights
        Without effect on a dose model.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds and the trees.

    Attributes
    ----------
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Friedman's relative influence of each column.
    dose_model_ : OrdinalDose or QuantileDose
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 30 patients.
    """

    method = "boosting"


class MultitaskDoseRegressor(BaseDoseRegressor, MultitaskSearchMixin):
    """Dose regressor that uses the Shanxi paper's stack of a random forest and XGBoost.

    Columns are selected by a lasso, and the 95% interval is cross-conformal. Unlike `gibleed.train`, it tunes this
    target alone. It requires the `papers` extra.

    Parameters
    ----------
    search_trials : int, default=10
        Number of hyperparameter combinations that the search tries.
    search_trees : int, default=200
        Sets the size of the members: the forest has a fifth of this many trees, and XGBoost at most half.
    random_state : int, RandomState instance or None, default=1
        Seed for the inner folds and the trees.

    Attributes
    ----------
    categories_ : dict of {str: tuple of str}
        The levels of each categorical column.
    feature_importances_ : ndarray of shape (n_columns,)
        Each column's fraction of the mean absolute SHAP values of the training rows.
    dose_model_ : OrdinalDose or QuantileDose
        The fitted model.
    fallback_note_ : str or None
        Why an intercept-only model was fitted instead, as with fewer than 30 patients.
    """

    method = "multitask"

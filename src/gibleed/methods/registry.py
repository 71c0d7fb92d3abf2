"""The registry of fitting methods, by the names that a study file uses.

To add a method, write a module that defines `METHOD`, a `gibleed.methods.base.Method`, and add one `MethodEntry` to
`METHODS`. The module is imported on first use, so validating a study or labelling a report loads no fitting library.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from gibleed.exceptions import InputError
from gibleed.study.schema import REDUCED_MODEL_SUFFIX, ModelSettings
from gibleed.utils.text import format_suggestion

if TYPE_CHECKING:
    from gibleed.methods.base import Method


@dataclass(frozen=True)
class MethodDescription:
    """What the report's methods section says about a method. An empty string is omitted."""

    # How outcomes are modelled.
    risk: str = ""
    # How doses are modelled.
    dose: str = ""
    # The shared steps that the method performs: interaction screening, group weights and calibration.
    steps: tuple[Literal["screen", "groups", "calibration"], ...] = ()
    # How class imbalance is handled.
    imbalance: str = ""
    # How exact the SHAP values are, if the model is not an additive function.
    explanation: str = ""


@dataclass(frozen=True, kw_only=True)
class MethodEntry:
    """The registration of one method.

    Attributes
    ----------
    name : str
        The value of `model.method`, or an item of `model.compare`, in a study file.
    module : str
        The module that defines `METHOD` or, if it implements several methods, a dict `METHODS` keyed by name.
    libraries : tuple of str
        Import names of the optional libraries that the method requires.
    can_be_primary : bool
        Whether the method may be `model.method`, which requires that the model file can store its models. If False,
        it can only be a comparator.
    label : str
        The method's name in tables and legends.
    phrase : str
        The method's name inside a sentence.
    definition : str
        The method's full name in standard terms, for its first mention. If empty, `phrase` serves.
    description : MethodDescription
        Text for the report's methods section.
    """

    name: str
    module: str
    libraries: tuple[str, ...] = ()
    can_be_primary: bool
    label: str
    phrase: str
    definition: str = ""
    description: MethodDescription


_COMPARATORS_MODULE = "gibleed.methods.algorithms.comparators"

METHODS = [
    MethodEntry(
        name="clinical",
        module="gibleed.methods.algorithms.clinical",
        can_be_primary=True,
        label="Penalised GAM",
        phrase="the penalised generalised additive model",
        definition="a penalised, monotonic generalised additive model (GAM) with pairwise interactions",
        description=MethodDescription(
            risk="Each outcome was modelled by a penalised logistic regression on piecewise-linear terms, with "
            "penalties estimated by empirical Bayes. Where a predictor has a conventional effect on the outcome, based "
            "on published scores such as Glasgow-Blatchford, Rockall and APACHE II, its terms were shrunk toward that "
            "effect rather than toward zero, unless the marginal likelihood favoured a model without those effects. "
            "The fits under the estimated and the initial penalties were averaged, "
            "and the curves of the ten strongest terms were then refined on finer knots, under the same "
            "constraints. Numeric predictors were clipped at their "
            "0.5th and 99.5th percentiles. Missing values were imputed from the recorded values by a Gaussian model of "
            "normal scores. A predictor that was missing in at least ten training patients, whose outcomes were "
            "clearly worse, also had a missing indicator, which could raise a risk but never lower it. A screened "
            "interaction, and the group weights, were retained only if they lowered the inner folds' loss.",
            dose="Doses were modelled in whole units, among recipients of the product, by a penalised "
            "cumulative-logit regression. The 95% interval is the shortest range of units that holds the probability "
            "needed for 95% coverage on inner folds.",
            steps=("screen", "groups", "calibration"),
        ),
    ),
    MethodEntry(
        name="mcgb",
        module="gibleed.methods.algorithms.mcgb",
        can_be_primary=True,
        label="Monotonic boosting (MCGB)",
        phrase="monotonic gradient boosting",
        definition="gradient-boosted trees with monotonic and interaction constraints (MCGB)",
        description=MethodDescription(
            risk="Each outcome was modelled by gradient-boosted trees in which no path held more than one listed pair "
            "of predictors, with the number of rounds chosen on inner folds. Numeric predictors were clipped at their "
            "1st and 99th percentiles. A predictor that was missing in at least ten training patients was imputed by "
            "its median and given a missing indicator; rarer missing values were imputed from the recorded values.",
            dose="The 2.5th, 50th and 97.5th percentiles of the log dose were boosted with a smoothed pinball loss, "
            "among recipients of the product. The interval was widened by cross-conformal adjustment, and the mean was "
            "rescaled so that out-of-fold totals matched the observed total.",
            steps=("screen", "groups", "calibration"),
        ),
    ),
    MethodEntry(
        name="multitask",
        module="gibleed.methods.algorithms.multitask.method",
        libraries=("catboost", "xgboost", "optuna", "imblearn"),
        can_be_primary=True,
        label="Multi-task ensemble",
        phrase="the multi-task ensemble",
        definition="a multi-task ensemble of gradient-boosted trees (CatBoost and XGBoost)",
        description=MethodDescription(
            risk="Missing values were imputed by chained logistic regression (categories), the median (integers, such "
            "as pulse) or a random forest (laboratory values and other measurements). Predictors were selected by L1 "
            "logistic regression, and each outcome was modelled by a weighted vote of CatBoost and XGBoost, whose "
            "hyperparameters were found by Bayesian optimisation of a joint loss over need and doses on three inner "
            "folds.",
            dose="Among recipients of the product, predictors were selected by a multi-task lasso, and the log dose "
            "was modelled by a random forest and XGBoost, stacked by an elastic net. The mean was rescaled so that "
            "out-of-fold totals matched the observed total, and intervals were cross-conformal.",
            imbalance="The minority class was oversampled by SMOTE-NC within each training set, and risks were then "
            "recalibrated on real patients.",
            explanation="They are exact for each member of the vote, and approximate for the vote itself.",
        ),
    ),
    MethodEntry(
        name="boosting",
        module="gibleed.methods.algorithms.boosting",
        can_be_primary=True,
        label="Gradient boosting",
        phrase="gradient boosting",
        definition="gradient-boosted decision trees",
        description=MethodDescription(
            risk="Each outcome was modelled by Friedman's gradient boosting, with no constraints and with the rounds, "
            "depth and learning rate tuned on inner folds. Numeric predictors were clipped at their 1st and 99th "
            "percentiles. Missing values were imputed from the recorded values, and a predictor that was missing in at "
            "least ten training patients also had a missing indicator.",
            dose="The log dose was boosted in the same way, by least squares, among recipients of the product. The "
            "mean was rescaled so that out-of-fold totals matched the observed total, and intervals were "
            "cross-conformal.",
            steps=("calibration",),
            explanation="The values are computed from the trees, and sum to each risk's log-odds.",
        ),
    ),
    MethodEntry(
        name="logistic",
        module="gibleed.methods.algorithms.logistic",
        can_be_primary=True,
        label="Ridge regression",
        phrase="ridge regression",
        definition="ridge-penalised logistic regression",
        description=MethodDescription(
            risk="Each outcome was modelled by ridge logistic regression on standardised predictors, with no "
            "constraints and with the penalty chosen on inner folds. Numeric predictors were clipped at their 1st and "
            "99th percentiles. Missing values were imputed from the recorded values, and a predictor that was missing "
            "in at least ten training patients also had a missing indicator.",
            dose="Doses were modelled in whole units, among recipients of the product, by a ridge cumulative-logit "
            "regression whose 95% interval was checked on inner folds.",
        ),
    ),
    MethodEntry(
        name="plain_logistic",
        module=_COMPARATORS_MODULE,
        can_be_primary=False,
        label="Unpenalised regression",
        phrase="unpenalised regression",
        description=MethodDescription(
            risk="Unpenalised logistic regression, with no recalibration.",
            dose="Its doses were fitted by least squares.",
        ),
    ),
    MethodEntry(
        name="deep_perceptron",
        module=_COMPARATORS_MODULE,
        can_be_primary=False,
        label="Deep perceptron",
        phrase="the deep perceptron",
        description=MethodDescription(risk="Hidden layers of 64, 32 and 16, and an L2 penalty of 0.3, 3 or 10."),
    ),
    MethodEntry(
        name="shallow_perceptron",
        module=_COMPARATORS_MODULE,
        can_be_primary=False,
        label="Shallow perceptron",
        phrase="the shallow perceptron",
        description=MethodDescription(risk="One hidden layer of 16, and an L2 penalty of 0.3, 3 or 10."),
    ),
    MethodEntry(
        name="random_forest",
        module=_COMPARATORS_MODULE,
        can_be_primary=False,
        label="Random forest",
        phrase="the random forest",
        description=MethodDescription(risk="100 trees, with at least 3, 10 or 25 rows in a leaf."),
    ),
    MethodEntry(
        name="adaboost",
        module=_COMPARATORS_MODULE,
        can_be_primary=False,
        label="AdaBoost",
        phrase="AdaBoost",
        description=MethodDescription(risk="Up to 80 rounds, at a learning rate of 0.1 or 0.5."),
    ),
    MethodEntry(
        name="xgboost",
        module=_COMPARATORS_MODULE,
        libraries=("xgboost",),
        can_be_primary=False,
        label="XGBoost",
        phrase="XGBoost",
        description=MethodDescription(risk="150 trees of depth 2 or 4, at a learning rate of 0.02 or 0.08."),
    ),
    MethodEntry(
        name="catboost",
        module=_COMPARATORS_MODULE,
        libraries=("catboost",),
        can_be_primary=False,
        label="CatBoost",
        phrase="CatBoost",
        description=MethodDescription(risk="200 trees of depth 3 or 6, at a learning rate of 0.02 or 0.06."),
    ),
]

# What the report says once for all the methods in `list_library_comparators()`.
LIBRARY_COMPARATOR_TEXT = {
    "risk": "For {comparators}, numeric predictors were clipped at their 1st and 99th percentiles and standardised. A "
    "predictor that was missing in at least ten training patients was imputed by its median and given a missing "
    "indicator; rarer missing values were imputed from the recorded values.",
    "tuned": "Those with a grid of hyperparameters were tuned on three inner folds, and recalibrated on the "
    "out-of-fold predictions.",
    "dose": "Doses were fitted as logarithms among recipients of the product, rescaled so that out-of-fold totals "
    "matched the observed total, and given cross-conformal intervals.",
}

_HYPERPARAMETER_LABELS = {
    "prior_curves": "predictors with a prior effect",
    "rate": "learning rate",
    "alpha": "L2 penalty",
    "max_depth": "depth",
    "min_samples_leaf": "minimum rows in a leaf",
    "oversampled_rows": "synthetic rows from SMOTE",
    "catboost_weight": "CatBoost's weight in the vote",
    "catboost_trees": "CatBoost, trees",
    "catboost_depth": "CatBoost, depth",
    "catboost_rate": "CatBoost, learning rate",
    "xgboost_trees": "XGBoost, trees",
    "xgboost_depth": "XGBoost, depth",
    "xgboost_rate": "XGBoost, learning rate",
    "dose_forest_trees": "forest for doses, trees",
    "dose_forest_depth": "forest for doses, depth",
    "dose_forest_feature_share": "forest for doses, fraction of features at a split",
    "dose_xgboost_trees": "XGBoost for doses, trees",
    "dose_xgboost_depth": "XGBoost for doses, depth",
    "dose_xgboost_rate": "XGBoost for doses, learning rate",
    "joint_loss": "joint loss on the inner folds, with complexity",
    "trials": "combinations tried",
}


def find_method(name: str) -> MethodEntry | None:
    """Return the entry of a method or of a primary method's reduced model; None if `name` is neither."""
    for entry in METHODS:
        if name == entry.name:
            return entry
        if entry.can_be_primary and name == entry.name + REDUCED_MODEL_SUFFIX:
            return replace(
                entry,
                name=name,
                can_be_primary=False,
                label=f"{entry.label}, short form",
                phrase=f"the short form of {entry.phrase}",
                definition=f"{entry.definition}, refitted on its ten strongest predictors",
                description=MethodDescription(
                    risk="It is the same method refitted on its ten strongest inputs, ranked within each training set."
                ),
            )
    return None


def list_primary_methods() -> list[str]:
    """List the names that `model.method` accepts."""
    return [entry.name for entry in METHODS if entry.can_be_primary]


def list_library_comparators() -> list[str]:
    """List the comparators that wrap another library's estimator, to which LIBRARY_COMPARATOR_TEXT applies."""
    return [entry.name for entry in METHODS if entry.module == _COMPARATORS_MODULE]


def get_hyperparameter_label(key: str) -> str:
    """Return the report's label for a key of `RiskFit.hyperparameters`; by default, the key with spaces."""
    return _HYPERPARAMETER_LABELS.get(key, key.replace("_", " "))


def load_method(name: str) -> "Method":
    """Import and return a registered method.

    A reduced model is not a method: `fit_model` builds it from two fits of its method.
    """
    entries = {entry.name: entry for entry in METHODS}
    if name not in entries:
        raise _build_unknown_method_error("The method name", name, list(entries))
    if error := _find_library_error([name]):
        raise error
    module = import_module(entries[name].module)
    return module.METHODS[name] if hasattr(module, "METHODS") else module.METHOD


def check_methods(settings: ModelSettings) -> None:
    """Raise InputError unless every method in `settings` is registered, valid in its role, and installed."""
    results = [
        _find_primary_method_error(settings.method),
        *map(_find_comparator_error, settings.fitted_comparators),
        _find_library_error(settings.method_names),
    ]
    if errors := [error for error in results if error]:
        raise InputError(*map(str, errors), codes=[error.codes[0] for error in errors])


def _find_primary_method_error(name: str) -> InputError | None:
    entry = find_method(name)
    if entry is None:
        return _build_unknown_method_error("model.method", name, list_primary_methods())
    if entry.can_be_primary:
        return None
    if name.endswith(REDUCED_MODEL_SUFFIX):
        return InputError(
            f'model.method is "{name}", which is a reduced model. Set '
            f'`method = "{name.removesuffix(REDUCED_MODEL_SUFFIX)}"` and `short_form = true`.',
            code="study.reduced_model_as_method",
        )
    return InputError(
        f'model.method is "{name}", which is a comparator: it can be evaluated but not saved. List it under '
        f"`compare`, and set `method` to one of {', '.join(list_primary_methods())}.",
        code="study.comparator_as_method",
    )


def _find_comparator_error(name: str) -> InputError | None:
    if find_method(name):
        return None
    reduced_model_names = [primary_name + REDUCED_MODEL_SUFFIX for primary_name in list_primary_methods()]
    valid_names = [entry.name for entry in METHODS] + reduced_model_names
    return _build_unknown_method_error("An item of model.compare", name, valid_names)


def _find_library_error(names: Iterable[str]) -> InputError | None:
    """Return an error if a method's libraries are not installed. They are located but not imported, which is slow."""
    entries = filter(None, map(find_method, names))
    unavailable_names = [entry.name for entry in entries if not all(map(find_spec, entry.libraries))]
    if not unavailable_names:
        return None
    return InputError(
        f"The libraries for {' and '.join(unavailable_names)} are not installed. In gibleed's source directory, run "
        'pip install ".[papers]", or choose other methods under [model].',
        code="study.missing_libraries",
    )


def _build_unknown_method_error(subject: str, name: str, valid_names: list[str]) -> InputError:
    return InputError(
        f'{subject} is "{name}"; expected one of {", ".join(valid_names)}.{format_suggestion(name, valid_names)}',
        code="study.unknown_method",
    )

"""How often the 95% intervals of a report contain the true value, with the product's own methods and code.

Each study draws development patients, and as many hold-out patients, from a large population. The true value is the
saved model's performance on up to POPULATION_SAMPLE of the remaining patients.
"""

import os
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.common.datasets import build_public_study, simulate_study
from benchmarks.common.results import Table
from gibleed.analysis.doses import compute_joint_losses, get_joint_predictions
from gibleed.analysis.metrics import convert_to_json
from gibleed.analysis.performance import compute_calibration_band, compute_decision_band
from gibleed.analysis.robustness import convert_withheld_inputs_to_json, start_withheld_inputs
from gibleed.analysis.subgroups import compute_subgroup_metrics, convert_subgroups_to_json
from gibleed.analysis.validation import evaluate_splits
from gibleed.cohort.loading import load_cohort
from gibleed.evaluation.curves import compute_grouped_calibration
from gibleed.evaluation.inputs import split_risk_groups
from gibleed.evaluation.meta_analysis import fit_random_effects
from gibleed.model_selection.baselines import add_baseline_predictions, is_clinical_baseline
from gibleed.model_selection.cross_validation import fit_and_cross_validate
from gibleed.model_selection.predictions import SplitPredictions, predict_without_ranges
from gibleed.model_selection.splits import split_cohort
from gibleed.study.schema import Study
from gibleed.utils.parallel import ignore_progress

EFFECTS = np.array([0.9, 0.7, 0.5, 0.4, 0.3, 0.2, 0, 0, 0, 0])
POPULATION_SAMPLE = 20_000
REAL_TARGETS = {
    "support2": {"outcomes": ["death"]},
    "ist": {"outcomes": ["death"]},
    "crash2": {"outcomes": ["transfusion"], "doses": ["red_cells"]},
}
# Method, population and number of studies at each size.
SCENARIOS = [
    ("clinical", "ten", {150: 200, 600: 200}),
    ("clinical", "ten_repeated", {150: 200}),
    ("clinical", "crash2", {150: 80, 600: 80}),
    ("clinical", "support2", {150: 100, 600: 100}),
]
# The weights that widen cross-validated intervals were chosen on lower seeds.
FIRST_SEED = 2001
MIN_STUDY_COUNT = 50
HEADLINE_STATISTICS = {
    "AUROC": "cv model: auroc",
    "Slope": "cv model: calibration_slope",
    "Brier": "cv model: brier",
    "Net benefit": "cv model: net_benefit",
    "AUROC minus ridge's": "cv minus logistic: auroc",
    "Dose MAE": "cv model: mae",
    "Dose total": "cv model: total_ratio",
    "Hold-out AUROC": "holdout model: auroc",
    "Hold-out slope": "holdout model: calibration_slope",
}
COUNT_METRICS = ("true_positives", "false_positives", "false_negatives", "true_negatives")


def simulate_ten_predictors(*, repeated_visits):
    """Ten normal predictors, long-tailed doses, and a haemoglobin to compare with that reflects two predictors.

    With `repeated_visits`, patients average three visits, which share most of their predictors and of their outcome.
    """
    generator = np.random.default_rng(2027)
    row_count = 100_000
    patient_ids = np.sort(generator.integers(row_count // 3, size=row_count))
    patient_ids = patient_ids if repeated_visits else np.arange(row_count)
    shape = (row_count, len(EFFECTS))
    predictors = 0.8 * generator.normal(size=shape)[patient_ids] + 0.6 * generator.normal(size=shape)
    shared_mask = generator.random(row_count) < 0.8
    uniform = np.where(shared_mask, generator.random(row_count)[patient_ids], generator.random(row_count))
    observed = uniform < expit(-1.5 + predictors @ EFFECTS)
    units = np.ceil(generator.lognormal(0.9 + 0.2 * predictors[:, 0], 0.8)).clip(max=60)
    columns = {f"x{index}": values.round(3) for index, values in enumerate(predictors.T)}
    study = {
        "data": {"file": "ten.csv", "bleed": "other", "patient": "id", "subgroups": ["ward"]},
        "predictors": {name: {"column": name, "type": "number"} for name in columns},
        "outcomes": {"transfusion": {"column": "y", "threshold": 0.2}},
        "doses": {"red_cells": {"column": "units", "unit": "unit", "when": "transfusion"}},
        "describe": {"haemoglobin": {"column": "hb", "unit": "g/L"}},
    }
    other_columns = {
        "id": patient_ids,
        "ward": generator.choice(["east", "west", "north"], row_count, p=[0.5, 0.3, 0.2]),
        "y": observed.astype(int),
        "units": units * observed,
        "hb": (110 - 13 * predictors[:, 0] - 7 * predictors[:, 1]).round(),
    }
    return Study.model_validate(study), pl.DataFrame(columns | other_columns)


@cache
def load_population(name, data_directory):
    if name in REAL_TARGETS:
        return load_cohort(build_public_study(name, data_directory, **REAL_TARGETS[name]))
    if name == "upper":
        targets = {"outcomes": ["transfusion", "rebleeding"], "doses": ["red_cells"]}
        return load_cohort(*simulate_study("upper", 40_000, seed=2027, sites=1, validation={}, **targets))
    return load_cohort(*simulate_ten_predictors(repeated_visits=name == "ten_repeated"))


def draw_study(population, size, generator, method):
    """Return a study of `size` development and `size` hold-out patients, and a sample of the other patients."""
    cohort = population.cohort
    patient_ids = generator.permutation(np.unique(cohort.patient_ids))
    study_mask = np.isin(cohort.patient_ids, patient_ids[: 2 * size])
    study_cohort = cohort.take(np.flatnonzero(study_mask))
    study_cohort = replace(study_cohort, holdout_mask=np.isin(study_cohort.patient_ids, patient_ids[size : 2 * size]))
    other_indices = generator.permutation(np.flatnonzero(~study_mask))
    study = population.study.model_copy(update={"model": population.study.model.model_copy(update={"method": method})})
    return replace(population, study=study, cohort=study_cohort), cohort.take(other_indices[:POPULATION_SAMPLE])


def compute_metrics(study, split, model, draws):
    """Return the parts of metrics.json that hold intervals, for one split."""
    validation = evaluate_splits(study, [split], draws)
    metrics = validation.to_metrics()
    subgroup_results = compute_subgroup_metrics(validation.splits, validation.outcomes)
    metrics["subgroups"] = convert_subgroups_to_json(subgroup_results, validation)
    metrics["blanked"] = convert_withheld_inputs_to_json(list(start_withheld_inputs(validation, model)), validation)
    if study.doses:
        outcome = next(iter(study.outcomes))
        predictions = {method: get_joint_predictions(split, outcome, method) for method in study.model.method_names}
        joint_losses = compute_joint_losses(predictions, study.model.seed, 2 if draws == 0 else draws)
        metrics["joint_loss"] = convert_to_json(joint_losses)
    return metrics


def flatten_metrics(metrics, path=()):
    """Yield each statistic with its path, less the split's name."""
    if isinstance(metrics, dict) and "estimate" in metrics:
        yield path, metrics
    elif isinstance(metrics, dict):
        for key, value in metrics.items():
            yield from flatten_metrics(value, path if key in ("cv", "holdout") else (*path, key))


def get_statistic_name(path, method):
    """Group statistics that differ only in outcome, subgroup, input or score."""
    kind = path[0]
    metric = path[-1].removesuffix("_at_half")
    if kind in ("outcomes", "doses"):
        return f"{'score' if is_clinical_baseline(path[2]) else path[2].replace(method, 'model')}: {metric}"
    if kind in ("differences", "dose_differences"):
        return None if "model" in path else f"minus {'score' if is_clinical_baseline(path[2]) else path[2]}: {metric}"
    return f"{kind}: {metric}" if kind == "joint_loss" or metric == "auroc" else f"{kind}: other statistics"


def check_bands(risks, true_risks):
    """Yield whether each band, and each whisker of the calibration plot, holds the truth at a few points."""
    band = compute_calibration_band(risks)
    true_band = compute_calibration_band(true_risks)
    if band.low and true_band.y:
        for index in (5, 20, 40):
            truth = np.interp(band.x[index], true_band.x, true_band.y, left=np.nan, right=np.nan)
            yield "figures: calibration band", band.low[index], truth, band.high[index]
    if band.y:
        groups = compute_grouped_calibration(risks.observed, risks.risk, patient_ids=risks.patient_ids)
        edges = [0, *(risks.risk[mask].min() for mask in split_risk_groups(risks.risk, 10, risks.patient_ids)[1:]), 1.1]
        for index in range(len(groups.low)):
            mask = (true_risks.risk >= edges[index]) & (true_risks.risk < edges[index + 1])
            truth = true_risks.observed[mask].mean() if mask.sum() > 200 else np.nan
            yield "figures: calibration groups", groups.low[index], truth, groups.high[index]
    thresholds = (np.array([0.5, 1, 1.5]) * true_risks.observed.mean()).round(2)
    band, true_band = (compute_decision_band(predictions, thresholds) for predictions in (risks, true_risks))
    for low, truth, high in zip(band.low, true_band.y, band.high, strict=False):
        yield "figures: decision band", low, truth, high


def run_study(data_directory, method, population, size, seed):
    """Return, by split and statistic, whether each interval that was printed held the truth."""
    generator = np.random.default_rng([seed, size])
    loaded_cohort, other_cohort = draw_study(load_population(population, data_directory), size, generator, method)
    study = loaded_cohort.study
    split_indices = split_cohort(loaded_cohort.study, loaded_cohort.cohort)
    development = fit_and_cross_validate(loaded_cohort, split_indices, ignore_progress)
    model = development.chosen_fit.model
    all_indices = np.arange(other_cohort.row_count)
    predictions = {
        name: predict_without_ranges(fit.model, fit.model.encode_patients(other_cohort.patients))
        for name, fit in development.final_fits.items()
    }
    true_split = SplitPredictions("holdout", other_cohort, predictions, ((model, all_indices),), method=method)
    true_split = add_baseline_predictions(
        true_split, study, loaded_cohort.cohort, [(split_indices.development_indices, all_indices)]
    )
    truths = dict(flatten_metrics(compute_metrics(study, true_split, model, draws=0)))
    covered = defaultdict(list)
    for split in development.splits:
        intervals = [
            (get_statistic_name(path, method), estimate["low"], truths[path]["estimate"], estimate["high"])
            for path, estimate in flatten_metrics(compute_metrics(study, split, model, draws=None))
            if estimate.get("low") is not None and path in truths and not path[-1].startswith(COUNT_METRICS)
        ]
        for outcome in study.outcomes:
            intervals += check_bands(
                split.get_outcome_predictions(outcome).drop_missing(),
                true_split.get_outcome_predictions(outcome).drop_missing(),
            )
        for statistic, low, truth, high in intervals:
            if statistic and truth is not None and np.isfinite(low + truth):
                covered[f"{split.name} {statistic}"].append(int(low - 1e-9 <= truth <= high + 1e-9))
    return {"covered": covered}


def build_pooling_table(trial_count):
    """Measure the coverage of the random-effects mean and of the prediction interval, from normal site effects."""
    generator = np.random.default_rng(2027)
    rows = []
    for site_count in (5, 10, 30):
        for tau in (0, 0.15, 0.3, 0.6):
            covered = []
            for _ in range(trial_count):
                errors = generator.uniform(0.15, 0.35, site_count)
                new_effect = tau * generator.normal()
                pooled = fit_random_effects(generator.normal(0, np.hypot(tau, errors)), errors)
                is_mean_covered = pooled.summary.low <= 0 <= pooled.summary.high
                covered.append([is_mean_covered, pooled.new_site.low <= new_effect <= pooled.new_site.high])
            rows.append([site_count, tau, *(f"{rate:.1%}" for rate in np.mean(covered, axis=0))])
    return Table("pooling", ["Sites", "τ", "Pooled mean", "New site"], rows)


def format_coverage(trials, statistic, min_study_count):
    """Format the percentage of intervals that held the truth, or nothing if too few studies had an interval."""
    studies = [trial["covered"][statistic] for trial in trials if statistic in trial["covered"]]
    return f"{100 * np.concatenate(studies).mean():.0f}" if len(studies) >= min_study_count else ""


def build_coverage_tables(config, all_scenarios):
    os.environ["LOKY_MAX_CPU_COUNT"] = "1"
    parameter_sets = [
        {"method": method, "population": population, "size": size, "seed": seed}
        for method, population, study_counts in config.select(all_scenarios, [(all_scenarios[0][0], "ten", {600: 1})])
        for size, study_count in study_counts.items()
        for seed in range(FIRST_SEED, FIRST_SEED + study_count)
    ]
    trials = config.run_trials(partial(run_study, config.data_directory), parameter_sets)
    scenarios = defaultdict(list)
    for trial in trials:
        scenarios[f"`{trial['method']}`, {trial['population']}", trial["size"]].append(trial)
    scenarios["All", ""] = trials
    min_study_count = config.select(MIN_STUDY_COUNT, 1)
    scenario_rows = [
        [
            *key,
            len(studies),
            *(format_coverage(studies, name, min_study_count) for name in HEADLINE_STATISTICS.values()),
        ]
        for key, studies in scenarios.items()
    ]
    statistics = sorted({statistic for trial in trials for statistic in trial["covered"]})
    statistic_rows = [[statistic, format_coverage(trials, statistic, min_study_count)] for statistic in statistics]
    return [
        Table("scenarios", ["Method and population", "Patients", "Studies", *HEADLINE_STATISTICS], scenario_rows),
        Table("statistics", ["Statistic", "Coverage"], statistic_rows),
    ]


def run_benchmark(config):
    return [*build_coverage_tables(config, SCENARIOS), build_pooling_table(config.select(1000, 5))]

"""Prediction in memory: one patient, and a million against a LightGBM model of one outcome."""

import itertools
from dataclasses import replace
from functools import partial

import lightgbm
import numpy as np

from benchmarks.common.datasets import simulate_study
from benchmarks.common.results import Table
from benchmarks.common.timing import time_call
from gibleed.cohort.loading import load_cohort
from gibleed.methods.fitting import fit_model
from gibleed.methods.training_data import TrainingData
from gibleed.model.functions.additive import PairwiseEffect
from gibleed.model.inputs import encode_inputs
from gibleed.model.prediction import predict_patients

# The outcomes and products of each model. All are fitted to the demo's cohort.
TARGETS = {
    "One outcome": (["transfusion"], []),
    "One outcome, one product": (["transfusion"], ["red_cells"]),
    "The demo: six outcomes, four products": (None, None),
}
BOOSTER_TREE_COUNT = 300


def fit_booster(model, cohort):
    """Fit LightGBM to the model's inputs, with trees of depth 4. It gives no range for missing values."""
    labels = cohort.outcomes["transfusion"]
    known_mask = ~np.isnan(labels)
    dataset = lightgbm.Dataset(model.encode_patients(cohort.patients)[known_mask], labels[known_mask])
    parameters = {"objective": "binary", "learning_rate": 0.02, "max_depth": 4, "num_threads": 1, "verbosity": -1}
    return lightgbm.train(parameters, dataset, BOOSTER_TREE_COUNT)


def count_pairwise_effects(model):
    return sum(len(outcome.risk_model.raw_predictor.function.pairwise_effects) for outcome in model.outcomes.values())


def add_pairwise_effects(model, pair_count=20):
    """Return the model with synthetic 12 by 12 pairwise effects between each outcome's strongest main effects."""
    generator = np.random.default_rng(0)
    outcomes = {}
    for name, outcome in model.outcomes.items():
        predictor = outcome.risk_model.raw_predictor
        main_effects = sorted(predictor.function.main_effects, key=lambda effect: -np.ptp(effect.knot_values))[:7]
        pairwise_effects = tuple(
            PairwiseEffect(
                features=[effect.feature for effect in pair],
                knots=[np.linspace(effect.knots[0], effect.knots[-1], 12) for effect in pair],
                knot_values=generator.normal(0, 0.05, (12, 12)),
            )
            for pair in list(itertools.combinations(main_effects, 2))[:pair_count]
        )
        function = predictor.function.model_copy(update={"pairwise_effects": pairwise_effects})
        predictor = predictor.model_copy(update={"function": function})
        risk_model = outcome.risk_model.model_copy(update={"raw_predictor": predictor})
        outcomes[name] = outcome.model_copy(update={"risk_model": risk_model})
    return model.model_copy(update={"outcomes": outcomes})


def time_model(model, patients, row_count, booster=None):
    """Return the times for one patient and for `row_count`, without and with missing values."""
    patients = replace(patients, values={entry.name: patients.values[entry.name] for entry in model.inputs}, bounds={})
    incomplete_mask = np.isnan(encode_inputs(model.inputs, patients).values).any(axis=1)
    predict_explained = partial(predict_patients, model, explained_outcomes=["transfusion"])
    single_cells = []
    batch_cells = []
    for is_incomplete in (False, True):
        indices = np.flatnonzero(incomplete_mask == is_incomplete)
        seconds = np.median([time_call(predict_explained, patients.take(index)) for index in indices[:300, None]])
        single_cells.append(f"{1000 * seconds:.2f} ms")
        batch = patients.take(np.random.default_rng(0).choice(indices, row_count))
        cell = f"{time_call(predict_patients, model, batch):.1f} s"
        if booster:
            inputs = np.ascontiguousarray(model.encode_patients(batch))
            cell += f"; LightGBM {time_call(partial(booster.predict, num_threads=2), inputs):.1f} s"
        batch_cells.append(cell)
    return single_cells + batch_cells


def run_benchmark(config):
    patients = load_cohort(*simulate_study("upper", config.select(20_000, 200), seed=22)).cohort.patients
    row_count = config.select(1_000_000, 1000)
    rows = []
    for label, (outcomes, doses) in list(TARGETS.items())[: config.select(None, 1)]:
        source = load_cohort(*simulate_study("upper", 1200, seed=1, outcomes=outcomes, doses=doses))
        model = fit_model(TrainingData(source.study, source.cohort), "clinical").model
        booster = fit_booster(model, source.cohort) if doses == [] else None
        rows.append([label, count_pairwise_effects(model), *time_model(model, patients, row_count, booster)])
    model = add_pairwise_effects(model)
    label = "The same, with 20 synthetic pairs an outcome"
    rows.append([label, count_pairwise_effects(model), *time_model(model, patients, row_count)])
    columns = [
        "Model",
        "Pairwise effects",
        "One patient",
        "with missing values",
        f"{row_count:,} patients",
        "with missing values",
    ]
    return [Table("timings", columns, rows)]

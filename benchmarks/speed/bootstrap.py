"""Bootstrap draws of average precision against a loop over scikit-learn, and all statistics by cohort size."""

import time
from functools import partial

import numpy as np
from scipy.special import expit
from sklearn.metrics import average_precision_score
from threadpoolctl import threadpool_limits

from benchmarks.common.results import Table
from benchmarks.common.timing import time_call
from gibleed.evaluation.bootstrap import Bootstrap
from gibleed.evaluation.discrimination import RiskRanking
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.outcomes import outcome_metrics


def simulate_predictions(patient_count):
    generator = np.random.default_rng(1)
    risk = expit(generator.normal(-1.3, 1.3, patient_count))
    return generator.random(patient_count) < risk, risk


def compare_with_scikit_learn(draw_count):
    observed, risk = simulate_predictions(5000)
    start = time.perf_counter()
    outcome = ObservedOutcome(observed)
    draws = RiskRanking(outcome, risk).compute_auprc_replicates(Bootstrap(outcome.sample, seed=1, draws=draw_count))
    seconds = time.perf_counter() - start
    generator = np.random.default_rng(1)
    start = time.perf_counter()
    resamples = (generator.integers(len(risk), size=len(risk)) for _ in range(draw_count))
    expected_draws = [average_precision_score(observed[indices], risk[indices]) for indices in resamples]
    loop_seconds = time.perf_counter() - start
    difference = np.abs(draws - expected_draws).max()
    result = f"{seconds:.2f} s; scikit-learn {loop_seconds:.1f} s; largest difference {difference:.0e}"
    return [f"{draw_count:,} draws of average precision, 5,000 patients", result]


def run_benchmark(config):
    with threadpool_limits(1):
        rows = [compare_with_scikit_learn(config.select(2000, 20))]
        for patient_count in config.select((1000, 10_000, 100_000), [1000]):
            seconds = time_call(partial(outcome_metrics, threshold=0.2, seed=1), *simulate_predictions(patient_count))
            rows.append([f"`outcome_metrics`, {patient_count:,} patients", f"{seconds:.2f} s"])
    return [Table("timings", ["Statistic", "Time on one core"], rows)]

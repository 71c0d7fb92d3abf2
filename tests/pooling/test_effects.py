"""The sites' own effects, and their average."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

from gibleed.clinical.patients import Patients
from gibleed.cohort.loading import load_cohort
from gibleed.methods.fitting import fit_model
from gibleed.methods.training_data import TrainingData
from gibleed.pooling.effects import average_effects
from gibleed.pooling.likelihood import approximate_censored_counts
from gibleed.pooling.site import summarize_site
from gibleed.pooling.site_effects import select_reference_bin
from gibleed.pooling.summary import MISSING_LABEL, Group, InputSummary
from support.cohorts import make_cohort_frame, write_study


def build_category(*labels):
    return InputSummary(kind="category", groups=[Group(label=label, row_count=10) for label in labels])


def test_average_effects_weights_each_input_among_the_sites_that_have_it():
    groups = [Group(label="low", row_count=20, bins=[(1, 10), (3, 10)]), Group(label=MISSING_LABEL, row_count=10)]
    first_inputs = {"x": InputSummary(kind="number", groups=groups), "ward": build_category("a", "b")}
    sites = [
        (first_inputs, {"x": (-1, 1, 0.5), "ward": (-0.4, 0.4)}, 1),
        ({"ward": build_category("B", "c")}, {"ward": (0.8, -0.8)}, 3),
    ]
    values = {"x": np.array([2.5, 9, np.nan]), "ward": np.array([0, 1, np.nan])}

    scores = average_effects(Patients(3, values, {"ward": ("a", "b", "c")}), sites)

    assert scores == pytest.approx([0.5 - 0.4 / 4, 1 + (0.4 + 3 * 0.8) / 4, 0.5])


def test_site_effects_follow_the_model_that_the_site_would_train(tmp_path):
    loaded = load_cohort(write_study(tmp_path, make_cohort_frame(300, 5)))
    summary = summarize_site(loaded.study, loaded.cohort, "north")
    model = fit_model(TrainingData(loaded.study, loaded.cohort), "clinical").model
    patients = loaded.cohort.patients

    scores = average_effects(patients, [(summary.inputs, summary.outcomes["transfusion"].effects, 1)])

    log_odds = logit(model.predict_risks(model.encode_patients(patients)).outcome_risks["transfusion"])
    assert np.corrcoef(scores, log_odds)[0, 1] > 0.98


def test_reference_bin_is_the_largest_that_is_not_hidden():
    groups = [Group(label=label, row_count=count) for label, count in (("a", 8), ("b", 18), ("c", 12))]

    assert select_reference_bin(InputSummary(kind="category", groups=groups), np.array([False, True, False])) == 2


@pytest.mark.parametrize(("low", "high", "mean", "size"), [(1, 4, 0.6, 30), (1, 4, 7.0, 40), (6, 9, 5.0, 10)])
def test_censored_count_has_the_score_and_information_of_its_range(low, high, mean, size):
    step = 1e-3
    probabilities = expit(logit(mean / size) + step * np.array([-1, 0, 1]))
    below, center, above = np.log(np.diff(stats.binom.cdf([[low - 1], [high]], size, probabilities), axis=0)[0])
    variance = mean * (1 - mean / size)

    (residual,), (noise_variance,) = approximate_censored_counts(*np.array([[low], [high], [mean], [size]]))

    weight = variance / (variance + noise_variance)
    assert weight * residual == pytest.approx((above - below) / (2 * step), rel=1e-3)
    assert weight * variance == pytest.approx((2 * center - above - below) / step**2, rel=1e-3)

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import gibleed
from gibleed.analysis.metrics import evaluate_risks
from gibleed.clinical.scores.compute import compute_score
from gibleed.cohort.loading import load_cohort
from gibleed.model_selection.baselines import add_baseline_predictions, explain_omitted_baselines
from support.analysis import TWO_FOLDS, build_split, loaded_cohort  # noqa: F401


def test_add_baseline_predictions_never_fits_to_predicted_rows(loaded_cohort):  # noqa: F811
    def predict_baselines(cohort):
        split = build_split(cohort, np.full(200, 0.3))
        predictions = add_baseline_predictions(split, loaded_cohort.study, cohort, TWO_FOLDS).predictions
        return predictions["haemoglobin"]["transfusion_risk"], predictions["same_for_everyone"]["red_cells_expected"]

    cohort = loaded_cohort.cohort
    observed = cohort.outcomes["transfusion"].copy()
    observed[:50] = 1
    doses = cohort.doses["red_cells"].copy()
    doses[:50] = 9
    altered_cohort = replace(cohort, outcomes={"transfusion": observed}, doses={"red_cells": doses})

    for before, after in zip(predict_baselines(cohort), predict_baselines(altered_cohort), strict=True):
        assert (before[:100] == after[:100]).all()
        assert (before[100:] != after[100:]).all()


def test_add_baseline_predictions_ranks_score_by_points_where_determined(tmp_path):
    gibleed.simulate("upper", patients=300, sites=1, seed=1, output=tmp_path / "cohort.csv")
    simulated = load_cohort(tmp_path / "cohort.toml")
    cohort = replace(simulated.cohort, outcomes={"transfusion": simulated.cohort.outcomes["transfusion"]})
    odd_indices = np.arange(1, 300, 2)
    even_indices = np.arange(0, 300, 2)
    folds = [(odd_indices, even_indices), (even_indices, odd_indices)]

    split = add_baseline_predictions(build_split(cohort, np.linspace(0.1, 0.9, 300)), simulated.study, cohort, folds)

    assert {"gbs", "aims65", "rockall_pre"} <= set(split.predictions)
    assert "oakland" not in split.predictions
    assert explain_omitted_baselines(simulated.study, split.predictions)["rockall_full"].startswith("lacks")
    points = compute_score("aims65", cohort.patients).total
    determined_mask = ~np.isnan(points)
    metrics = evaluate_risks(split.get_outcome_predictions("transfusion", "aims65"), seed=1)
    assert metrics.row_count == determined_mask.sum() < 300
    expected_auroc = roc_auc_score(cohort.outcomes["transfusion"][determined_mask], points[determined_mask])
    assert metrics["auroc"].estimate == pytest.approx(expected_auroc)


@pytest.mark.parametrize(
    ("cirrhosis_count", "cause", "is_requested", "expected"),
    [(40, "ulcer", False, False), (40, "ulcer", True, True), (250, "ulcer", False, True), (0, "Varices", False, True)],
)
def test_meld_is_comparator_only_in_cirrhosis_or_on_request(cirrhosis_count, cause, is_requested, expected):
    generator = np.random.default_rng(1)
    frame = pl.DataFrame(
        {
            "creatinine": generator.integers(50, 200, 300),
            "bilirubin": generator.integers(8, 90, 300),
            "inr": generator.uniform(0.9, 2.5, 300).round(1),
            "meld_dialysis": generator.random(300) < 0.05,
            "cirrhosis": generator.permutation(300) < cirrhosis_count,
            "haemoglobin": generator.integers(60, 150, 300),
            "death": generator.random(300) < 0.3,
            "cause": np.where(np.arange(300) % 10, cause, "other"),
        }
    )
    units = {"creatinine": "µmol/L", "bilirubin": "µmol/L", "haemoglobin": "g/L"}
    study = {
        "data": {"bleed": "upper", "cause": "cause"},
        "predictors": {
            name: {"column": name} | ({"unit": units[name]} if name in units else {}) for name in frame.columns[:6]
        },
        "outcomes": {"death": {"column": "death"}},
        "model": {"liver_scores": is_requested},
    }

    run = gibleed.validate(study=study, data=frame)

    assert ("meld" in run.metrics["outcomes"]["death"]["holdout"]) == expected
    assert any(cut_off.score.key == "meld" for cut_off in run.analysis.cut_offs.get("death", ())) == expected
    assert ("child_pugh" in run.analysis.omitted_baselines) == expected

import numpy as np
import pytest

from gibleed.analysis.robustness import AblatedComponent, resample_patients
from gibleed.model_selection.refitting import withhold_input


def test_withhold_input_also_withholds_derived_inputs(training_run):
    model = training_run.model

    (values,) = withhold_input(model, np.zeros((1, len(model.inputs))), "sbp")

    missing_names = {model.inputs[index].name for index in np.flatnonzero(np.isnan(values))}
    assert missing_names == {"sbp", "shock_index"}


def test_withheld_inputs_show_loss_without_haemoglobin(training_run):
    results = {result.model_input.name: result for result in training_run.analysis.withheld_inputs}

    assert results["haemoglobin"].changes["transfusion"]["auroc"].high < 0


def test_evaluate_rejected_rows_partitions_split(edge_case_run):
    result = edge_case_run.analysis.rejected_rows["cv"]

    rejected_count = result.rejected_metrics["transfusion"].row_count
    assert rejected_count == result.rejected_count == (edge_case_run.predictions["would_be_refused"] == "yes").sum()
    assert rejected_count + result.scored_metrics["transfusion"].row_count == 480


def test_evaluate_fold_models_gives_sample_standard_deviation(training_run):
    result = training_run.analysis.fold_models

    variation = result.outcomes["transfusion"]["clinical"]["auroc"]
    assert result.split == "holdout"
    assert len(set(variation.fold_values)) == 3
    assert variation.std == pytest.approx(np.std(variation.fold_values, ddof=1))


def test_run_ablation_refits_without_each_component(edge_case_run):
    differences = edge_case_run.analysis.ablation["transfusion"]

    assert AblatedComponent("group_weights") in differences
    assert differences[AblatedComponent("constraints")]["brier"].estimate != 0
    assert {"constraints", "group_weights"} <= set(edge_case_run.metrics["ablation"]["transfusion"]["cv"])


def test_assess_stability_measures_change_in_risk(edge_case_run):
    assert 0 < edge_case_run.analysis.stability["transfusion"].mean_absolute_change.estimate < 0.2


def test_ablation_and_stability_run_only_on_request(training_run):
    assert training_run.analysis.ablation is None
    assert not training_run.analysis.stability
    assert not {"ablation", "stability"} & set(training_run.metrics)


def test_resample_patients_keeps_each_patients_rows_together():
    row_indices = resample_patients(np.arange(100) // 2, np.random.default_rng(0))

    copy_counts = np.bincount(row_indices, minlength=100)
    assert copy_counts.sum() == 100
    assert (copy_counts[::2] == copy_counts[1::2]).all()
    assert copy_counts.max() > 1

"""The analysis and report of a cohort that is large enough to have residual interactions."""

import numpy as np
import polars as pl
import pytest

import gibleed
from gibleed.analysis.robustness import AblatedComponent
from gibleed.report.labels import get_variable_name
from support.target_data import sample_outcomes

# More pairs than the screen can pass, or the report draws.
TRUE_INTERACTIONS = [(0, 1), (2, 3), (4, 5), (6, 7), (0, 4), (1, 5), (2, 6), (3, 7)]


@pytest.fixture(scope="module")
def interaction_run(tmp_path_factory):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(4000, 8)).round(2)
    log_odds = 0.3 * values.sum(axis=1)
    log_odds += sum(0.35 * values[:, first] * values[:, second] for first, second in TRUE_INTERACTIONS)
    names = [f"marker_{letter}" for letter in "abcdefgh"]
    frame = pl.DataFrame(values, schema=names).with_columns(event=sample_outcomes(generator, log_odds))
    study = {
        "data": {"bleed": "other"},
        "predictors": {name: {"column": name, "type": "number"} for name in names},
        "outcomes": {"event": {"column": "event"}},
        "validation": {"folds": 2, "internal": {"fraction": 0.15}, "ablation": True},
        "model": {"compare": []},
    }
    return gibleed.train(study, tmp_path_factory.mktemp("interactions") / "run", data=frame)


@pytest.fixture(scope="module")
def page(interaction_run):
    return (interaction_run.output_directory / "report.html").read_text(encoding="utf-8")


def test_residual_interactions_are_in_metrics_and_report(interaction_run, page):
    pairs = interaction_run.analysis.inspection.outcomes["event"].residual_interactions

    paragraph = page.partition("Residual interactions.")[2].partition("</p>")[0]

    assert pairs
    assert interaction_run.metrics["weak_pairs"]["event"] == [list(pair) for pair in pairs]
    assert all(" × ".join(map(get_variable_name, pair)) in paragraph for pair in pairs)
    assert "weaker pairs of the strongest predictors" in page
    assert "No other pair could interact" not in page


def test_screened_pair_is_in_model_if_added_as_residual_interaction(interaction_run, page):
    result = interaction_run.analysis.inspection.outcomes["event"]

    added_pairs = [
        pair
        for pair in result.screened_pairs
        if not pair.record.passed and pair.record.inputs in result.residual_interactions
    ]

    assert added_pairs
    assert all(pair.is_in_model for pair in added_pairs)
    assert page.count("Not passed; included as a residual interaction") == len(added_pairs)


def test_report_draws_five_interactions_and_tabulates_all(interaction_run, page):
    interaction_count = len(interaction_run.model.outcomes["event"].risk_model.raw_predictor.function.pairwise_effects)
    directory = interaction_run.output_directory

    assert f"The 5 strongest of {interaction_count} interactions are drawn" in page
    assert len(list(directory.rglob("figure-*-interaction-event-*.svg"))) == 5
    assert len(list(directory.rglob("table-*-interaction-event-*.csv"))) == interaction_count


def test_run_ablation_shows_loss_without_interactions(interaction_run, page):
    difference = interaction_run.analysis.ablation["event"][AblatedComponent("interactions")]

    assert difference["auroc"].high < 0
    assert "Every interaction" in page

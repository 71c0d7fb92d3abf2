"""The pooled model: its accuracy against rows that are shared, and its use as an ordinary model."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import gibleed
from gibleed.assessment.assessor import Assessor
from gibleed.model.serialization import compute_checksum
from support.cohorts import PREDICTORS, make_cohort_frame, write_study
from support.diagnostics import raises_input_error
from support.hospitals import DOSES, OUTCOMES, make_hospitals, make_study, summarize_frame
from support.service import start_service

NEW_FRAME = make_cohort_frame(4000, 9)


def test_pool_matches_regression_on_shared_rows(pooled_run):
    columns = ["Hb", "SBP", "Pulse"]
    rows = pl.concat([make_cohort_frame(size, seed) for size, seed in ((400, 1), (250, 2), (300, 3))])
    regression = LogisticRegression(C=1e4, max_iter=1000).fit(rows[columns].to_numpy(), rows["Transfused"].to_numpy())
    expected_loss = log_loss(NEW_FRAME["Transfused"], regression.predict_proba(NEW_FRAME[columns].to_numpy())[:, 1])

    risks = pooled_run.model.predict(NEW_FRAME)["transfusion_risk"]

    assert log_loss(NEW_FRAME["Transfused"], risks) < expected_loss + 0.008
    assert risks.mean() == pytest.approx(rows["Transfused"].mean(), abs=0.025)


def test_pool_converts_doses_and_covers_new_recipients(pooled_run):
    predictions = pooled_run.model.predict(NEW_FRAME).with_columns(NEW_FRAME["RBC"])
    recipients = predictions.drop_nulls("RBC")

    assert pooled_run.model.products["red_cells"].unit == "UK unit"
    assert predictions["red_cells_expected"].sum() == pytest.approx(recipients["RBC"].sum(), rel=0.1)
    assert recipients["RBC"].is_between(recipients["red_cells_low"], recipients["red_cells_high"]).mean() > 0.93
    assert np.corrcoef(recipients["red_cells_if_given"], recipients["RBC"])[0, 1] > 0.2


@pytest.mark.parametrize(("column", "change"), [("Hb", -0.7), ("SBP", -10), ("Pulse", 10)])
def test_pooled_model_is_monotonic_with_missing_values(pooled_run, column, change):
    frame = NEW_FRAME.head(500).filter(pl.col("Hb") > 5)
    before, after = (pooled_run.model.predict(rows) for rows in (frame, frame.with_columns(pl.col(column) + change)))

    for name in ("transfusion_risk", "red_cells_if_given"):
        assert (after[name] - before[name]).min() > -1e-9


def test_pooled_model_has_all_levels_and_no_performance(pooled_run):
    model = gibleed.load(pooled_run.output_directory / "model.json")
    metrics = json.loads((pooled_run.output_directory / "metrics.json").read_text())

    assert next(item.levels for item in model.inputs if item.name == "route") == (
        "ambulance",
        "clinic",
        "walk-in",
        "ward",
    )
    assert set(model.performance) == {"sample_size"}
    assert all(outcome.rule_out is None for outcome in model.outcomes.values())
    assert "auroc" not in json.dumps(metrics)
    assert metrics["sites"]["south"]["absent_inputs"] == ["urea"]
    assert metrics["sites"]["west"]["outcomes"]["rebleeding"]["event_count"] == "1-4"


def test_pool_ignores_file_order(pooled_run, summary_paths):
    assert compute_checksum(gibleed.pool(summary_paths[::-1]).model) == compute_checksum(pooled_run.model)


def test_pool_estimates_effects_within_sites():
    """The site with more events has higher values of a custom number, which has no effect at either site."""
    generator = np.random.default_rng(0)
    predictors = {"marker": {"column": "Marker", "type": "number"}, "signal": {"column": "Signal", "type": "number"}}
    results = []
    for shift, event_rate in ((0, 0.1), (1.5, 0.5)):
        marker, signal = generator.normal(size=(2, 1500))
        events = generator.random(1500) < expit(logit(event_rate) + np.square(signal) / 2 - 0.5)
        frame = pl.DataFrame({"Marker": marker + shift, "Signal": signal, "Transfused": events.astype(int)})
        results.append(summarize_frame(frame, predictors=predictors))
    cases = pl.DataFrame({"Marker": [0, 1.5, 0, 0], "Signal": [0, 0, -1.8, 1.8]}, strict=False)

    log_odds = logit(gibleed.pool(results).model.predict(cases)["transfusion_risk"].to_numpy())

    assert log_odds[1:] - log_odds[0] == pytest.approx([0, 1.62, 1.62], abs=0.45)


def test_pool_accepts_sites_without_events():
    results = [summarize_frame(make_cohort_frame(60, seed).with_columns(Transfused=0)) for seed in (1, 2)]

    assert gibleed.pool(results).metrics["model_warnings"] == {"not_learnt": ["transfusion"]}


def test_pool_accepts_constant_and_sparse_columns():
    frame = make_cohort_frame(60, 1).with_columns(Urea=pl.when(pl.int_range(60) < 6).then(7.5), Melena=pl.lit("no"))

    model = gibleed.pool([summarize_frame(frame), summarize_frame(make_cohort_frame(60, 2))]).model

    assert model.predict(NEW_FRAME.head(50))["transfusion_risk"].null_count() == 0


def test_predict_reads_each_sites_headers(pooled_run):
    frame = NEW_FRAME.head(50)
    south_frame = frame.with_columns(HGB=pl.col("Hb") * 10).drop("Hb")

    north_risks, south_risks = (pooled_run.model.predict(rows)["transfusion_risk"] for rows in (frame, south_frame))

    assert south_risks.to_list() == pytest.approx(north_risks.to_list())


def test_predict_rejects_header_with_two_units():
    predictors = PREDICTORS | {"haemoglobin": {"column": "Hb", "unit": "mmol/L"}}
    frame = make_cohort_frame(100, 2).with_columns(pl.col("Hb") * 0.6206)
    results = [summarize_frame(make_cohort_frame(100, 1)), summarize_frame(frame, predictors=predictors)]
    model = gibleed.pool(results).model

    with raises_input_error("columns.ambiguous_site_layout"):
        model.predict(frame)

    assert model.predict(frame, study=make_study(predictors=predictors))["transfusion_risk"].null_count() == 0


def test_validate_recognises_a_sites_patients(pooled_run):
    study, frame = make_hospitals()["south"]

    assert gibleed.validate(pooled_run.model, study, data=frame.head(150)).metrics["development_patients"] == "certain"


def test_update_and_service_accept_pooled_model(pooled_run):
    run = gibleed.update(pooled_run.model, make_study(), data=NEW_FRAME.head(200))
    patient = {"haemoglobin": {"value": 8.2, "unit": "g/dL"}, "melaena": True}
    patient |= {"sbp": {"value": 100, "unit": "mmHg"}, "heart_rate": {"value": 110, "unit": "/min"}}
    expected = pooled_run.model.predict({"Hb": 8.2, "SBP": 100, "Pulse": 110, "Melena": True, "Route": "clinic"})

    with start_service(Assessor(pooled_run.model)) as client:
        response = client.post("/api/predict", json=patient | {"route": "clinic"})
        page = client.get("/")

    assert run.metrics["development_patients"] == "not found"
    assert response.json()["transfusion_risk"] == pytest.approx(expected["transfusion_risk"])
    assert page.status_code == 200


def test_commands_run_second_round_without_holdout(pooled_run, run_cli, tmp_path):
    model_path = pooled_run.output_directory / "model.json"
    paths = [tmp_path / "north.json", tmp_path / "east.json"]
    north_study = write_study(tmp_path / "north", make_cohort_frame(400, 1), outcomes=OUTCOMES, doses=DOSES)
    east_frame = make_cohort_frame(200, 4)
    east_study = write_study(
        tmp_path / "east",
        east_frame,
        data={"site": "Hospital"},
        validation={"holdout": {"site": "C"}},
        outcomes={"transfusion": OUTCOMES["transfusion"]},
    )
    for study, path in zip((north_study, east_study), paths, strict=True):
        assert run_cli("summarize", study, "--model", model_path, "-o", path).exit_code == 0

    assert run_cli("pool", *paths, "-o", tmp_path / "second").exit_code == 0

    model = gibleed.load(tmp_path / "second" / "model.json")
    assert model.lineage[-1].parent == compute_checksum(pooled_run.model)
    assert model.population.patient_count == 400 + (east_frame["Hospital"] != "C").sum()
    assert (
        "summary.too_many_rounds" in run_cli("summarize", east_study, "--model", tmp_path / "second/model.json").stderr
    )


@pytest.mark.parametrize(("primary_keys", "expected_name"), [({}, "transfusion"), ({"primary": True}, "rebleeding")])
def test_pooled_model_stores_primary_outcome(tmp_path, primary_keys, expected_name):
    transfusion, rebleeding = ({name: OUTCOMES[name]} for name in ("transfusion", "rebleeding"))
    marked_rebleeding = {"rebleeding": OUTCOMES["rebleeding"] | primary_keys}
    studies = [transfusion | marked_rebleeding, transfusion | rebleeding, rebleeding | transfusion]
    results = [summarize_frame(make_cohort_frame(30, seed), outcomes=study) for seed, study in enumerate(studies)]

    gibleed.pool(results, tmp_path)

    assert gibleed.load(tmp_path / "model.json").outcome_names[0] == expected_name


def test_tiny_site_joins_both_rounds_and_progress_is_reported():
    tiny_frame = make_cohort_frame(30, 6).with_columns(Transfused=(pl.int_range(30) < 3).cast(int))
    frames = [make_cohort_frame(150, 1), tiny_frame]
    first_model = gibleed.pool([summarize_frame(frame) for frame in frames]).model
    steps = []
    results = [
        gibleed.summarize(make_study(), data=frame, model=first_model, progress=lambda *step: steps.append(step))
        for frame in frames
    ]

    model = gibleed.pool(results, progress=lambda *step: steps.append(step)).model

    tiny_outcome = results[1].summary.outcomes["transfusion"]
    assert (tiny_outcome.event_count, tiny_outcome.effects, tiny_outcome.nonadditivity) == ("1-4", {}, None)
    assert model.outcomes["transfusion"].patient_count == 180
    assert steps.count(("Fitting", 1, 1)) == 3
    assert ("Reading the summaries", 2, 2) in steps

"""Files that `pool` and `summarize` must reject, each with its cause."""

import json
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

import gibleed
from gibleed.pooling.summary_file import parse_summary, read_json
from gibleed.pooling.synthesis import synthesize_rows
from support.cohorts import PREDICTORS, make_cohort_frame
from support.hospitals import DOSES, OUTCOMES, summarize_frame

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "site_summaries" / "version_1"


def get_error_codes(function, *arguments, **options):
    with pytest.raises(gibleed.InputError) as error_info:
        function(*arguments, **options)
    return set(error_info.value.codes)


@pytest.mark.parametrize(
    ("tables", "expected_code"),
    [
        ({"data": {"bleed": "lower"}}, "pool.bleed_mismatch"),
        ({"data": {"moment": "after_endoscopy"}}, "pool.moment_mismatch"),
        ({"data": {"simulated": True}}, "pool.simulated_mismatch"),
        ({"outcomes": {"transfusion": {"column": "Transfused"}}}, "pool.time_window_mismatch"),
        ({"outcomes": {"hospital_care": {"column": "Transfused"}}}, "pool.composite_mismatch"),
        ({"doses": {"red_cells": DOSES["red_cells"] | {"unit": "Chinese unit"}}}, "pool.dose_unit_mismatch"),
        ({"predictors": PREDICTORS | {"route": {"column": "Year", "type": "number"}}}, "pool.type_mismatch"),
    ],
)
def test_pool_rejects_other_definitions(summary_paths, tables, expected_code):
    other = summarize_frame(make_cohort_frame(40, 5), **tables)

    assert get_error_codes(gibleed.pool, [summary_paths[0], other]) == {expected_code}


def test_pool_rejects_other_round_or_base_model(summary_paths, pooled_run):
    result = summarize_frame(make_cohort_frame(40, 5), model=pooled_run.model)
    other = summarize_frame(make_cohort_frame(40, 6), model=pooled_run.model)
    other = replace(other, summary=other.summary.model_copy(update={"base_model": "0" * 64}))

    assert get_error_codes(gibleed.pool, [summary_paths[0], result]) == {"pool.round_mismatch"}
    assert get_error_codes(gibleed.pool, [result, other]) == {"pool.base_model_mismatch"}


@pytest.mark.parametrize("row_count", [400, 250])
def test_pool_rejects_same_patients_in_other_order_and_unit(summary_paths, row_count):
    frame = make_cohort_frame(400, 1).reverse().head(row_count).with_columns(pl.col("Hb") * 10)
    other = summarize_frame(frame, predictors=PREDICTORS | {"haemoglobin": {"column": "Hb", "unit": "g/L"}})

    assert get_error_codes(gibleed.pool, [summary_paths[0], other]) == {"pool.repeated_patients"}


@pytest.mark.parametrize(
    ("edit", "expected_code"),
    [
        (lambda text: text[:-200], "pool.invalid_json"),
        (lambda text: text.replace('"row_count": 250', '"row_count": 251'), "pool.corrupt_summary"),
        (lambda text: text.replace('"version": 2', '"version": 3', 1), "pool.unsupported_version"),
        (lambda _: "[]", "pool.wrong_format"),
    ],
)
def test_pool_rejects_damaged_file(summary_paths, tmp_path, edit, expected_code):
    path = tmp_path / "edited.json"
    path.write_text(edit(summary_paths[1].read_text(encoding="utf-8")), encoding="utf-8")

    assert get_error_codes(gibleed.pool, [summary_paths[0], path], tmp_path / "output") == {expected_code}
    assert not (tmp_path / "output").exists()


def test_pool_rejects_wrong_files(summary_paths, pooled_run):
    north = summary_paths[0]

    assert get_error_codes(gibleed.pool, [north, north]) == {"pool.repeated_summary"}
    assert get_error_codes(gibleed.pool, [north]) == {"pool.file_count"}
    assert get_error_codes(gibleed.pool, [north, north.with_name("absent.json")]) == {"pool.unreadable"}
    assert get_error_codes(gibleed.pool, [north, pooled_run.output_directory]) == {"pool.wrong_format"}


def test_summarize_rejects_cohort_that_changed_between_rounds(pooled_run):
    frame = make_cohort_frame(400, 1).head(399)

    codes = get_error_codes(summarize_frame, frame, model=pooled_run.model, outcomes=OUTCOMES, doses=DOSES)

    assert codes == {"summary.data_changed"}


def test_summarize_rejects_tiny_cohort_and_unpooled_model():
    model_path = STORED_DIRECTORY.parents[1] / "version_1" / "clinical.json"

    assert get_error_codes(summarize_frame, make_cohort_frame(19)) == {"sample_size.summary_too_small"}
    assert get_error_codes(summarize_frame, make_cohort_frame(), model=model_path) == {"summary.base_model_not_pooled"}


def test_stored_summary_gives_the_synthetic_rows_that_its_adjustments_refer_to():
    path = STORED_DIRECTORY / "north.json"

    rows = synthesize_rows(parse_summary(read_json(path), path.name))

    assert rows.bin_codes["haemoglobin"][:12].tolist() == [14, 8, 3, 4, 15, 2, 16, 11, 11, 13, 7, 11]


@pytest.mark.parametrize("version", [1, 2])
def test_stored_summaries_still_pool(version):
    paths = sorted(STORED_DIRECTORY.with_name(f"version_{version}").glob("*.json"))
    summaries = [json.loads(path.read_text(encoding="utf-8"))["summary"] for path in paths]

    model = gibleed.pool(paths).model

    risks = model.predict(make_cohort_frame(2000, 9))["transfusion_risk"]
    event_count = sum(summary["outcomes"]["transfusion"]["event_count"] for summary in summaries)
    assert model.outcomes["transfusion"].event_count == event_count
    assert pl.select(pl.corr(risks, make_cohort_frame(2000, 9)["Transfused"])).item() > 0.5
    assert bool(model.outcomes["transfusion"].risk_model.raw_predictor.function.pairwise_effects) == (version == 2)


def test_pool_accepts_summaries_of_both_versions():
    model = gibleed.pool([STORED_DIRECTORY / "north.json", summarize_frame(make_cohort_frame(100, 21))]).model

    assert model.population.site_count == 2

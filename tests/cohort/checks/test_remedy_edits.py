"""The subject and remedies that a diagnostic carries as data."""

import tomllib
from copy import deepcopy

import numpy as np
import polars as pl
import pytest

from gibleed.cohort.loading import check_cohort
from gibleed.utils.diagnostics import Remedy, Subject
from support.diagnostics import get_codes
from support.small_study import build_frame, build_study, replace_cells


def apply_remedy(study, remedy):
    study = deepcopy(study)
    for (*parent_keys, key), value in remedy.edits:
        table = study
        for parent_key in parent_keys:
            table = table[parent_key] if isinstance(table, list) else table.setdefault(parent_key, {})
        if value is None:
            del table[key]
        else:
            table[key] = value
    return study


def build_cases():
    frame = build_frame()
    scaled_at_one_site = pl.when(pl.col("Hospital") == "B").then(pl.col("Hb") / 10).otherwise("Hb")
    yield "units.implausible_median", build_frame(Hb=scaled_at_one_site), {}
    yield "cells.invalid_values", replace_cells(frame, "Hb", dict.fromkeys(range(20), "sample lost")), {}
    yield "codes.ambiguous_ones_and_twos", build_frame(Melena=pl.Series(np.resize([1, 2], 200))), {}
    yield "doses.empty_may_mean_none", frame, {"doses": {"red_cells": {"column": "RBC", "unit": "unit"}}}
    yield "dates.ambiguous_order", build_frame(Seen=pl.lit("03/04/2024")), {"data": {"date": "Seen"}}
    yield "leakage.after_prediction_time", frame, {"predictors": {"clips": {"column": "Rebleed"}}}
    yield "leakage.target_column", frame, {"predictors": {"syncope": {"column": "Transfused"}}}


@pytest.mark.parametrize(("code", "frame", "tables"), list(build_cases()))
def test_each_remedy_resolves_its_error(code, frame, tables):
    study = build_study(**tables)
    (error,) = (diagnostic for diagnostic in check_cohort(study, frame).findings if diagnostic.code == code)
    assert error.subject.header in frame.columns
    assert error.remedies
    for remedy in error.remedies:
        result = check_cohort(apply_remedy(study, remedy), frame)
        assert result.cohort
        assert code not in get_codes(result.findings, "stop")
        assert not (remedy.is_safe and remedy.edits[0].key_path[-1] == "confirmed")


def test_subject_and_remedy_name_one_of_several_files(tmp_path):
    build_frame().write_csv(tmp_path / "a.csv")
    build_frame(seed=1, Hb=pl.col("Hb") / 10).rename({"Hb": "HGB"}).write_csv(tmp_path / "b.csv")
    files = [
        {"file": tmp_path / "a.csv", "site": "A"},
        {"file": tmp_path / "b.csv", "site": "B", "columns": {"haemoglobin": "HGB"}},
    ]
    (error,) = (
        diagnostic
        for diagnostic in check_cohort(build_study(data={"files": files})).findings
        if diagnostic.severity == "stop"
    )
    assert error.subject == Subject(("predictors", "haemoglobin"), "HGB", "b.csv", None, 1, "B")
    assert error.remedies[0].edits == ((("data", "files", 1, "units", "haemoglobin"), "g/dL"),)
    assert all(remedy.setting in error.message for remedy in error.remedies)


@pytest.mark.parametrize("value", [True, 'a "b" \\ 血', [1, 99.9, ""], {"St Mary's": "g/dL"}])
def test_remedy_setting_is_toml(value):
    assert tomllib.loads(Remedy.from_setting(("data", "key"), value).setting.strip("`")) == {"key": value}

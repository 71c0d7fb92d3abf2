"""After any edit, the view that reuses earlier results equals the view that is computed from nothing."""

import numpy as np
import polars as pl
import pytest
import tomlkit
from pydantic_core import to_json

from gibleed.cohort import columns
from gibleed.io.cache import ResultCache, use_cache
from gibleed.utils.diagnostics import StudyEdit
from gibleed.workbench.project_view import build_project_view
from gibleed.workbench.studies import edit_study
from gibleed.workbench.workspace import compute_revision, open_workspace
from support.small_study import build_frame, build_study

EDITS = [
    (("predictors", "age"), None),
    (("describe", "age"), {"column": "Age"}),
    (("predictors", "haemoglobin", "unit"), "g/dL"),
    (("data", "files", 1, "units", "haemoglobin"), "g/L"),
    (("data", "files", 1, "columns", "heart_rate"), "Age"),
    (("predictors", "sbp", "column"), "BP"),
    (("predictors", "dbp"), {"column": "BP", "unit": "mmHg"}),
    (("predictors", "sbp", "column"), "SBP"),
    (("predictors", "melaena", "missing"), ["yes"]),
    (("outcomes", "death"), {"column": "Melena"}),
    (("doses", "red_cells", "blank_is_none"), True),
    (("doses", "red_cells", "blank_is_none"), None),
    (("notes",), {"column": "Note"}),
    (("predictors", "syncope"), {"notes": True}),
    (("data", "date"), "Arrival"),
    (("data", "date_order"), "dmy"),
    (("data", "patient"), "Age"),
    (("data", "missing"), ["1"]),
    (("data", "decimal"), ","),
    (("eligibility", "filters"), [{"column": "Hospital", "keep": ["A"]}]),
    (("data", "site"), None),
]


def write_table(project, name, seed):
    frame = build_frame(seed=seed)
    cells = {
        "BP": ["120/80", "110", "95/60"],
        "Note": ["fainted", "no syncope", ""],
        "Arrival": ["03/04/2021", "05/06/2022"],
    }
    frame = frame.with_columns(
        *(pl.Series(header, np.resize(texts, frame.height)) for header, texts in cells.items()),
        pl.col("RBC").replace(0, None),
    )
    frame.write_csv(project.data_directory / name)


@pytest.fixture
def project(tmp_path):
    with open_workspace(tmp_path) as workspace:
        project = workspace.create_project("Audit")
        write_table(project, "north.csv", seed=0)
        write_table(project, "south.csv", seed=1)
        study = build_study(data={"files": [{"file": "north.csv"}, {"file": "south.csv"}]})
        project.study_path.write_text(tomlkit.dumps(study))
        yield project


def apply_edit(project, cache, key_path, value):
    with use_cache(cache):
        edit_study(project, compute_revision(project.read_study_text()), [StudyEdit(key_path, value)], ())


def serialize_view(project, cache):
    return to_json(build_project_view(project, cache, "en"))


def test_cached_view_equals_new_view_after_each_edit(project):
    cache = ResultCache()
    serialize_view(project, cache)

    for key_path, value in EDITS:
        apply_edit(project, cache, key_path, value)

        assert serialize_view(project, cache) == serialize_view(project, ResultCache()), key_path


def test_cached_view_follows_replaced_file(project):
    cache = ResultCache()
    earlier_view = serialize_view(project, cache)

    write_table(project, "south.csv", seed=2)

    assert earlier_view != serialize_view(project, cache) == serialize_view(project, ResultCache())


def test_edit_parses_only_its_own_column(project, monkeypatch):
    cache = ResultCache()
    serialize_view(project, cache)
    headers = set()
    parse_chunk = columns._parse_chunk
    monkeypatch.setattr(
        columns, "_parse_chunk", lambda chunk, *arguments: headers.add(chunk.header) or parse_chunk(chunk, *arguments)
    )

    for key_path, value in [(("predictors", "age"), None), (("data", "files", 1, "units", "haemoglobin"), "g/dL")]:
        apply_edit(project, cache, key_path, value)
        serialize_view(project, cache)

    assert headers == {"Hb"}

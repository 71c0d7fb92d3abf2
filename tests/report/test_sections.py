"""The wording and layout of a model's report, from typed results."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import gibleed
from gibleed.analysis.characteristics import describe_characteristics
from gibleed.analysis.comparison import draw_conclusion
from gibleed.analysis.performance import analyze_performance
from gibleed.analysis.sentences import ANSWER_LABELS
from gibleed.analysis.subgroups import compute_subgroup_metrics
from gibleed.analysis.validation import evaluate_splits
from gibleed.cli.summaries import print_training_summary
from gibleed.evaluation.inputs import CONSTANT_RISK_REASON
from gibleed.model_selection.baselines import add_baseline_predictions
from gibleed.model_selection.predictions import SplitPredictions
from gibleed.report.builders.front_matter import format_terminal_warnings
from gibleed.report.document import Text
from gibleed.report.sections.characteristics import build_characteristics_blocks
from gibleed.report.sections.performance import build_performance_section
from gibleed.report.sections.subgroups import build_subgroup_section
from gibleed.report.sections.summary import build_answer
from gibleed.report.sections.tripod import load_checklist_items
from support.analysis import TWO_FOLDS, build_difference, build_metrics, evaluate_given_risks, find_table, list_tables

NO_EVENTS_FOOTNOTE = "Not estimable: no patient had the outcome."


def list_performance_tables(validation):
    return list_tables(build_performance_section(analyze_performance(validation, {}), {}, validation))


def test_build_answer_names_loss_to_fitted_method_in_headline():
    differences = {"haemoglobin": build_difference(0.05), "logistic": build_difference(-0.05)}

    answer = build_answer("Transfusion", draw_conclusion("holdout", build_metrics(), differences))

    assert (answer.word, answer.tone) == ("Yes, but worse than ridge regression", "open")
    assert "AUROC 0.800 versus 0.850" in answer.grounds


def test_performance_section_needs_no_model(loaded_cohort):
    cohort = loaded_cohort.cohort
    split = add_baseline_predictions(SplitPredictions("holdout", cohort, {}), loaded_cohort.study, cohort, TWO_FOLDS)
    split = replace(split, method="haemoglobin")

    validation = evaluate_splits(loaded_cohort.study, [split])

    assert validation.get_metrics("transfusion", split)["auroc"].low > 0.7
    assert list_performance_tables(validation)


def test_performance_section_explains_split_without_events(loaded_cohort):
    cohort = replace(loaded_cohort.cohort, outcomes={"transfusion": np.zeros(200)})

    validation = evaluate_given_risks(replace(loaded_cohort, cohort=cohort), np.linspace(0.1, 0.9, 200))

    assert any(NO_EVENTS_FOOTNOTE in table.footnotes for table in list_performance_tables(validation))


def test_threshold_table_says_if_folds_chose_their_thresholds(training_run):
    assert "each fold chose its own" in find_table(training_run.report, "threshold rebleeding").note
    assert "each fold" not in find_table(training_run.report, "threshold transfusion").note


def test_subgroup_section_explains_missing_auroc(loaded_cohort):
    risks = np.where(loaded_cohort.cohort.group_labels["site"] == "A", 0.3, np.linspace(0.1, 0.9, 200))
    validation = evaluate_given_risks(loaded_cohort, risks)

    subgroups = compute_subgroup_metrics(validation.splits, validation.outcomes)

    section = build_subgroup_section(
        SimpleNamespace(validation=validation, subgroups=subgroups, subgroup_differences=[])
    )

    assert f"Not estimable: {CONSTANT_RISK_REASON}." in list_tables(section)[0].footnotes


def test_site_table_explains_site_without_events(edge_case_run):
    assert NO_EVENTS_FOOTNOTE in find_table(edge_case_run.report, "sites transfusion").footnotes


def test_characteristics_table_shows_recorded_denominator_and_missing_count(loaded_cohort):
    cohort = loaded_cohort.cohort
    results = describe_characteristics(loaded_cohort.study, [SplitPredictions("cv", cohort, {})])

    (table,) = list_tables(build_characteristics_blocks(results)[0])

    row = next(row for row in table.rows if row[0] == "Melaena")
    assert row[1].startswith(f"{(cohort.patients.get_column('melaena') == 1).sum()}/190")
    assert row[table.columns.index("Missing")] == "10"


def test_characteristics_table_gives_missing_count_once_for_each_variable(edge_case_run):
    rows = find_table(edge_case_run.report, "characteristics by transfusion").rows

    assert next(row[4] for row in rows if row[0] == "Haemoglobin, g/dL") == "49"
    assert [row[4] for row in rows if row[0].startswith("Route")] == ["1", "", ""]


def test_tripod_checklist_is_complete_and_open_where_authors_are_needed(training_run):
    rows = {row[0]: row for row in find_table(training_run.report, "tripod").rows}

    assert len(rows) == len(load_checklist_items()) == 52
    assert all(rows[item][3].startswith("OPEN") for item in ("3a", "17", "18a", "25"))
    assert "2021 to 2023" in rows["5b"][3]
    assert rows["11"][3] == ""


@pytest.mark.parametrize(
    ("run_fixture", "noun", "other_noun"),
    [("edge_case_run", "records", "patients"), ("training_run", "patients", "records")],
)
def test_report_calls_rows_patients_only_without_repeated_visits(request, run_fixture, noun, other_noun):
    page = (request.getfixturevalue(run_fixture).output_directory / "report.html").read_text("utf-8")

    for pattern in (r"Events ?/ ?{}", r"\d {}, \d+ with the outcome", r"All \d+ {}", r"From \d+ {}"):
        assert re.search(pattern.format(noun), page), pattern
        assert not re.search(pattern.format(other_noun), page), pattern


@pytest.mark.parametrize("command", ["validate", "update"])
def test_format_terminal_warnings_matches_report_summary_and_notice(training_run, external_study, command):
    run = getattr(gibleed, command)(training_run.model, external_study)
    texts = [block for block in run.report.sections[0].walk() if isinstance(block, Text)]
    # A warning with no lead repeats a diagnostic, which the terminal prints separately. "Sample size" abridges another.
    warnings = [text for text in texts if text.tone == "warning" and text.lead not in ("", "Sample size.")]
    expected_warnings = [f"{text.lead} {text.text}" for text in warnings]

    paragraphs = format_terminal_warnings(run.analysis)

    assert expected_warnings
    assert sorted(paragraphs) == sorted([*expected_warnings, *filter(None, [run.report.notice])])


def test_terminal_summary_gives_answers_in_80_columns(training_run, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    print_training_summary(replace(training_run, output_directory=None))

    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    table_row = next(line for line in lines if " rebleeding " in line)
    assert ANSWER_LABELS[training_run.analysis.conclusions["rebleeding"].answer].lower() in table_row

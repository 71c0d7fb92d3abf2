"""The work of one run, in the child process that `job_process.py` starts."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import polars as pl
from filelock import FileLock

from gibleed.exceptions import InputError
from gibleed.model.model import Model
from gibleed.model.serialization import compute_checksum
from gibleed.report.notices import format_model_notice
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.parallel import ProgressCallback
from gibleed.workbench.run_files import RunDirectory
from gibleed.workbench.storage import JsonObject, read_json, replace_json
from gibleed.workflows.predict import load, run_predictions
from gibleed.workflows.runs import ValidationRun
from gibleed.workflows.score import run_scores
from gibleed.workflows.train import train
from gibleed.workflows.update import update
from gibleed.workflows.validate import validate

_PARENT_POLL_SECONDS = 0.2


def run_job(run: RunDirectory) -> JsonObject:
    """Run the workflow that the run's record names, and return its `summary` and `warnings`, or its `errors`."""

    def write_progress(stage: str, completed_count: int, total_count: int) -> None:
        # On Windows, the file cannot be replaced while the workbench reads it.
        with suppress(PermissionError):
            replace_json(run.progress_path, {"stage": stage, "completed": completed_count, "total": total_count})

    try:
        return _run_workflow(run, read_json(run.record_path), write_progress)
    except InputError as error:
        return {
            "errors": [{"code": code, "message": text} for code, text in zip(error.codes, error.problems, strict=True)]
        }
    except Exception as error:
        message = f"The run failed with {type(error).__name__}: {error}"
        return {"errors": [{"code": "workbench.run_failed", "message": message}]}


def _run_workflow(run: RunDirectory, record: JsonObject, progress: ProgressCallback) -> JsonObject:
    output_directory = run.staged_output_directory
    if record["kind"] == "train":
        training_run = train(run.study_path, output_directory, progress=progress)
        return _summarize_validation(training_run, training_run.model)
    if record["kind"] == "score":
        return _run_scores(run, progress)
    model = load(run.input_model_path)
    if record["kind"] == "validate":
        return _summarize_validation(validate(model, run.study_path, output_directory, progress=progress), model)
    if record["kind"] == "update":
        training_run = update(model, run.study_path, output_directory, progress=progress)
        return _summarize_validation(training_run, training_run.model)
    _, parsed_patients, predictions = run_predictions(
        model,
        run.study_path.with_name(record["file"]),
        output_directory / "predictions.csv",
        study=run.study_path if run.study_path.exists() else None,
    )
    warnings = _list_warnings(parsed_patients.diagnostics, model)
    input_names = {model_input.name for model_input in model.inputs}
    warnings += [
        f"The file has no column for {name}." for name in parsed_patients.missing_columns if name in input_names
    ]
    return {"summary": _summarize_rows(predictions), "warnings": warnings}


def _run_scores(run: RunDirectory, progress: ProgressCallback) -> JsonObject:
    """Compute the published scores, and validate them if the study has outcomes and the data allow it."""
    result = run_scores(run.study_path, run.staged_output_directory / "scores.csv")
    warnings = _list_warnings(result.parsed_patients.diagnostics, None)
    if result.study.outcomes:
        try:
            validation_run = validate(study=run.study_path, output=run.staged_output_directory, progress=progress)
        except InputError as error:
            warnings += [f"The scores were computed, but not validated. {problem}" for problem in error.problems]
        else:
            warnings += _list_warnings(validation_run.findings, None)
    return {"summary": _summarize_rows(result.table), "warnings": list(dict.fromkeys(warnings))}


def _summarize_rows(table: pl.DataFrame) -> JsonObject:
    return {"row_count": table.height, "status_counts": dict(table["status"].value_counts(sort=True).iter_rows())}


def _summarize_validation(run: ValidationRun, model: Model) -> JsonObject:
    method = run.metrics["method"]
    outcomes = [
        {"name": name, "split": split, "auroc": metrics_by_split[split][method]["auroc"]}
        for name, metrics_by_split in run.metrics.get("outcomes", {}).items()
        for split in ("cv", "internal", "holdout")
        if "auroc" in metrics_by_split.get(split, {}).get(method, {})
    ]
    summary = {"method": model.method, "checksum": compute_checksum(model), "outcomes": outcomes}
    return {"summary": summary, "warnings": _list_warnings(run.findings, model)}


def _list_warnings(diagnostics: Iterable[Diagnostic], model: Model | None) -> list[str]:
    """Return the model's notice, the warnings, and the notes on sheets and rows that were not used."""
    notice = format_model_notice(model) if model else None
    messages = [item.message for item in diagnostics if item.severity == "warning" or item.topic == "file"]
    return [notice, *messages] if notice else messages


def _exit_with_parent(run: RunDirectory) -> None:
    """Exit once the workbench no longer holds the run's lock, even if it was killed. The workers then exit too."""
    with suppress(OSError):
        FileLock(run.lock_path).acquire(poll_interval=_PARENT_POLL_SECONDS)
    os._exit(1)


def execute_run(path: Path) -> None:
    """Run the job in the directory `path`, and write its result there."""
    run = RunDirectory(path)
    threading.Thread(target=_exit_with_parent, args=(run,), name="parent-watchdog", daemon=True).start()
    replace_json(run.result_path, run_job(run))

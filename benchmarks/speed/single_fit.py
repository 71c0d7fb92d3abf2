"""CPU time of one fit of `clinical` against tuned XGBoost, in turn on the same rows of the development tasks."""

from functools import partial

import numpy as np

from benchmarks.accuracy.learning_curves import run_trial
from benchmarks.common.results import Table

TASKS = ("crash2/transfusion", "ist/death", "support2/death")
METHODS = ("clinical", "xgboost")


def run_benchmark(config):
    sizes = config.select((600, 5000), (600,))
    # The first fit of each method imports its libraries, and is not counted.
    parameter_sets = [
        {"task": task, "size": size, "draw": 100, "method": method}
        for size in (150, *sizes)
        for task in TASKS
        for method in METHODS
    ]
    trials = config.run_trials(partial(run_trial, config.data_directory), parameter_sets)
    rows = []
    for size in sizes:
        clinical_seconds, xgboost_seconds = (
            np.mean([trial["seconds"] for trial in trials if (trial["size"], trial["method"]) == (size, method)])
            for method in METHODS
        )
        cells = [f"{clinical_seconds:.2f} s", f"{xgboost_seconds:.2f} s", f"{xgboost_seconds / clinical_seconds:.1f}"]
        rows.append([f"{size:,}", *cells])
    return [Table("timings", ["Patients", "`clinical`", "Tuned XGBoost", "Times as fast"], rows)]

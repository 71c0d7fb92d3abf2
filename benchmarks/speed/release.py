"""Wall-clock time against release 0.1.0, whose source is taken from this repository's history.

Both versions run in this environment, in turn, on the same simulated files. Each evaluates its own demo's model.
"""

import os
import shutil
import subprocess
import sys
from itertools import count

import gibleed
from benchmarks.common.results import REPOSITORY_DIRECTORY, Table
from benchmarks.common.timing import format_measurement, time_process
from benchmarks.speed.commands import write_study

RELEASE_COMMIT = "0bf4c8a"
# Prints the time of `predict` on a million of a file's rows, each with at least one missing input.
PREDICTION_SCRIPT = """
import json, pathlib, sys, time
import gibleed, polars as pl

model = gibleed.load(sys.argv[1])
frame = pl.read_csv(sys.argv[2])
inputs = json.loads(pathlib.Path(sys.argv[1]).read_bytes())["model"]["inputs"]
frame = frame.select(entry["name"] for entry in inputs if entry["name"] in frame.columns)
frame = frame.filter(pl.any_horizontal(pl.all().is_null())).sample(1_000_000, with_replacement=True, seed=0)
start = time.perf_counter()
model.predict(frame)
pathlib.Path(sys.argv[3]).write_text(str(time.perf_counter() - start))
"""


def export_source(directory):
    """Write the release's source to `directory`, and return the directory to put on the module search path."""
    archive_path = directory / "release.zip"
    subprocess.run(["git", "archive", "-o", archive_path, RELEASE_COMMIT, "src"], cwd=REPOSITORY_DIRECTORY, check=True)
    shutil.unpack_archive(archive_path, directory / "release")
    return directory / "release" / "src"


class Version:
    """Runs one version's commands, each with a new output path."""

    def __init__(self, source_directory, directory):
        self._environment = os.environ | {"PYTHONPATH": str(source_directory)}
        self._output_paths = (directory / str(index) for index in count())
        self.output_path = None
        directory.mkdir()
        subprocess.run([sys.executable, "-m", "compileall", "-q", source_directory], check=True)

    def time_command(self, *arguments):
        self.output_path = next(self._output_paths)
        return time_process([sys.executable, "-m", "gibleed", *arguments, "-o", self.output_path], self._environment)

    def time_prediction(self, model_path, data_path):
        result_path = next(self._output_paths)
        arguments = [sys.executable, "-c", PREDICTION_SCRIPT, model_path, data_path, result_path]
        _, peak_bytes = time_process(arguments, self._environment)
        return float(result_path.read_text()), peak_bytes


def run_benchmark(config):
    directory = config.temporary_directory
    source_directory = REPOSITORY_DIRECTORY / "src"
    # A quick run needs no history.
    release_directory = source_directory if config.quick else export_source(directory)
    versions = [Version(release_directory, directory / "old"), Version(source_directory, directory / "new")]
    rows = []

    def add_row(label, run_count, measure):
        """Alternate the versions `run_count` times, and take the median of each."""
        runs = [[measure(version) for version in versions] for _ in range(run_count)]
        old, new = (sorted(measurements)[run_count // 2] for measurements in zip(*runs, strict=True))
        rows.append([label, run_count, format_measurement(*old), format_measurement(*new), f"{old[0] / new[0]:.1f}"])

    def add_training_row(row_count, run_count):
        study_path = write_study(directory, row_count, seed=41)
        add_row(f"`train`, {row_count:,} by 40", run_count, lambda version: version.time_command("train", study_path))

    if config.quick:
        add_training_row(100, 1)
    else:
        add_row("`demo`", 1, lambda version: version.time_command("demo"))
        model_paths = {version: version.output_path / "model.json" for version in versions}
        for row_count, run_count in ((1000, 3), (10_000, 1), (100_000, 1)):
            add_training_row(row_count, run_count)
        data_path = directory / "external.csv"
        gibleed.simulate("upper", 5000, seed=42, output=data_path)
        for command in ("validate", "update"):
            add_row(
                f"`{command}` the demo's model on 5,000",
                3,
                lambda version, command=command: version.time_command(
                    command, model_paths[version], data_path.with_suffix(".toml")
                ),
            )
        label = "Its predictions for 1,000,000 rows of a frame, all with missing values"
        add_row(label, 1, lambda version: version.time_prediction(model_paths[version], data_path))
        label = "The same, with the release's model in both"
        add_row(label, 1, lambda version: version.time_prediction(model_paths[versions[0]], data_path))
    return [Table("timings", ["Work", "Runs", "Release 0.1.0", "Now", "Times as fast"], rows)]

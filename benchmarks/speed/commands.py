"""Wall-clock time and peak memory of each command from a cold start, on simulated patients."""

import tomlkit

from benchmarks.common.datasets import simulate_study
from benchmarks.common.results import Table
from benchmarks.common.timing import format_measurement, time_command

PREDICTOR_COUNT = 40
# The usual number of rows, and a large one.
ROW_COUNTS = {
    "train": (1000, None),
    "predict": (200, 1_000_000),
    "score": (5000, 1_000_000),
    "simulate": (900, None),
    "init": (5000, None),
    "check": (5000, None),
    "validate": (5000, None),
    "update": (5000, None),
    "monitor": (5000, None),
    "demand": (200, None),
    "chart": (1000, None),
}


def write_study(directory, row_count, seed):
    """Write a one-site study of 40 predictors, one outcome and one dose, and a CSV file of only those columns."""
    path = directory / f"{row_count}-{seed}.toml"
    if path.exists():
        return path
    default_predictors = simulate_study("upper", 10, sites=1)[0].predictors
    study, frame = simulate_study(
        "upper", row_count, seed=seed, sites=1, outcomes=["transfusion"], doses=["red_cells"], all_predictors=True
    )
    other_names = [name for name, settings in study.predictors.items() if settings.column]
    names = list(dict.fromkeys([*default_predictors, *other_names]))[:PREDICTOR_COUNT]
    tables = study.model_dump(mode="json", exclude_defaults=True)
    tables["predictors"] = {name: tables["predictors"][name] for name in names}
    tables["data"] = {"file": f"{path.stem}.csv", "bleed": "upper", "simulated": True, "date": "date"}
    del tables["describe"]
    frame.select("date", *names, "transfusion", "red_cells").write_csv(path.with_suffix(".csv"))
    path.write_text(tomlkit.dumps(tables), encoding="utf-8")
    return path


def build_arguments(command, row_count, directory):
    """Return the command's arguments. Commands that need a model use the one from the first `train`."""
    model_path = directory / f"train-{ROW_COUNTS['train'][0]}" / "model.json"
    study_path = write_study(directory, row_count, seed=31 if command in ("train", "chart") else 32)
    data_path = study_path.with_suffix(".csv")
    if command == "check":
        return [study_path]
    inputs = {
        **dict.fromkeys(("train", "score", "chart"), (study_path,)),
        **dict.fromkeys(("validate", "update", "monitor"), (model_path, study_path)),
        **dict.fromkeys(("predict", "demand"), (model_path, data_path)),
        "init": (data_path,),
        "simulate": ("--patients", row_count),
    }
    suffix = {"init": ".toml", "predict": ".csv", "score": ".csv", "simulate": ".csv"}.get(command, "")
    return [*inputs[command], "-o", directory / f"{command}-{row_count}{suffix}"]


def format_run(*arguments):
    return format_measurement(*time_command(*arguments))


def run_benchmark(config):
    directory = config.temporary_directory

    def measure_command(command, row_count):
        return format_run(command, *build_arguments(command, row_count, directory))

    rows = [["`--help`", "", format_run("--help"), "", ""]]
    for command in config.select(ROW_COUNTS, ("init", "check")):
        usual_count, large_count = ROW_COUNTS[command]
        cells = [measure_command(command, usual_count), measure_command(command, 10 * usual_count)]
        cells.append(f"{large_count:,} rows: {measure_command(command, large_count)}" if large_count else "")
        rows.append([f"`{command}`", f"{usual_count:,}", *cells])
    return [Table("commands", ["Command", "Rows", "Time and memory", "Ten times the rows", "Large"], rows)]

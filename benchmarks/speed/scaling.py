"""Wall-clock time of `train` on synthetic studies, as one dimension at a time grows tenfold."""

import numpy as np
import polars as pl
import tomlkit
from scipy.special import expit

from benchmarks.common.results import Table
from benchmarks.common.timing import format_measurement, time_command

BASE_SIZE = {"row_count": 600, "predictor_count": 40, "site_count": 1, "outcome_count": 1}
FACTOR_COUNT = 5


def write_study(directory, row_count, predictor_count, site_count, outcome_count):
    """Write a study of correlated predictors, with a quarter binary and a quarter skewed and 10% missing."""
    generator = np.random.default_rng(43)
    factors = generator.normal(size=(row_count, FACTOR_COUNT))
    values = factors @ generator.normal(0, 0.3, (FACTOR_COUNT, predictor_count))
    values += generator.normal(size=values.shape)
    columns = {"site": [f"Hospital {index}" for index in generator.integers(site_count, size=row_count)]}
    outcomes = {}
    for name in (f"outcome_{index}" for index in range(outcome_count)):
        log_odds = values[:, generator.choice(predictor_count, 10, replace=False)] @ generator.normal(0, 0.4, 10) - 1.5
        columns[name] = generator.binomial(1, expit(log_odds))
        outcomes[name] = {"column": name}
    predictors = {}
    for index, column in enumerate(values.T):
        name = f"predictor_{index}"
        predictors[name] = {"column": name, "type": "number" if index % 4 else "yesno"}
        if index % 4 == 0:
            columns[name] = (column > 0.5).astype(int)
        elif index % 4 == 1:
            columns[name] = np.where(generator.random(row_count) < 0.1, np.nan, np.exp(column).round(3))
        else:
            columns[name] = (50 + 10 * column).round(1)
    path = directory / f"{row_count}-{predictor_count}-{site_count}-{outcome_count}.toml"
    pl.DataFrame(columns, nan_to_null=True).write_csv(path.with_suffix(".csv"))
    data = {"file": f"{path.stem}.csv", "bleed": "other", "simulated": True, "site": "site"}
    path.write_text(tomlkit.dumps({"data": data, "predictors": predictors, "outcomes": outcomes}), encoding="utf-8")
    return path


def run_benchmark(config):
    larger_sizes = [BASE_SIZE | {name: 10 * value} for name, value in BASE_SIZE.items()]
    sizes = config.select([BASE_SIZE, *larger_sizes], [BASE_SIZE | {"row_count": 100, "predictor_count": 10}])
    rows = []
    for size in sizes:
        path = write_study(config.temporary_directory, **size)
        measurement = time_command("train", path, "-o", path.with_suffix(""))
        rows.append([*(f"{value:,}" for value in size.values()), format_measurement(*measurement)])
    return [Table("timings", ["Rows", "Predictors", "Sites", "Outcomes", "`train`"], rows)]

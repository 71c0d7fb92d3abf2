"""`interval_coverage` for the papers' methods, whose fits take far longer."""

from benchmarks.accuracy.interval_coverage import build_coverage_tables

SCENARIOS = [("boosting", "ten", {150: 50, 600: 50}), ("mcgb", "ten", {150: 100, 600: 100})]


def run_benchmark(config):
    return build_coverage_tables(config, SCENARIOS)

from dataclasses import replace

import numpy as np
import pytest

from gibleed.methods.core.preprocessing import fit_preprocessor
from gibleed.methods.core.weighted_statistics import interpolate_percentiles, sort_recorded_values
from support.target_data import build_target_data


@pytest.mark.parametrize("recorded_count", [1, 2, 7, 100])
def test_interpolate_percentiles_of_recorded_values_matches_numpy(recorded_count):
    rng = np.random.default_rng(0)
    values = rng.permutation(np.r_[rng.normal(size=recorded_count).round(1), np.nan, np.nan])
    percentiles = [0, 0.5, 25, 50, 99, 100]

    result = interpolate_percentiles(sort_recorded_values(values), percentiles)

    assert result == pytest.approx(np.nanpercentile(values, percentiles), abs=1e-12)


@pytest.mark.parametrize("changed_field", ["all_inputs", "monotonic_constraints", "row_indices"])
def test_fit_preprocessor_with_shared_cache_equals_fit_with_empty_cache(changed_field):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 3)) + rng.normal(size=(200, 1))
    values[:30, 0] = np.nan
    first_target = build_target_data(values, np.zeros(200), [1, 1, 0])
    first_preprocessor = fit_preprocessor(first_target)
    changes = {
        "all_inputs": values * 2,
        "monotonic_constraints": np.array([1, -1, 0]),
        "row_indices": np.arange(30, 200),
    }
    second_target = replace(first_target, **{changed_field: changes[changed_field]})

    result = fit_preprocessor(second_target).model_dump()

    assert result == fit_preprocessor(replace(second_target, preprocessing_cache={})).model_dump()
    assert result != first_preprocessor.model_dump()

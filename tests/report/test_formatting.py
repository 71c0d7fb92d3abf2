import pytest

from gibleed.analysis.method_labels import get_method_name
from gibleed.evaluation.estimate import Estimate
from gibleed.report.formatting import EstimateCell


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0.997, "99.7%"), (0.9998, "99.98%"), (0.002, "0.2%"), (1, "100%"), (0.9, "90%")]
)
def test_estimate_cell_never_rounds_percentage_to_0_or_100(fraction, expected):
    assert EstimateCell(Estimate(fraction, 0, 1), 0, percent=True).point == expected


@pytest.mark.parametrize(
    ("method", "expected"), [("clinical_short", "Penalised GAM, short form"), ("new_idea", "New idea")]
)
def test_get_method_name_handles_reduced_and_unregistered_methods(method, expected):
    assert get_method_name(method) == expected

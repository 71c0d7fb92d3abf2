import pytest

from gibleed.evaluation.estimate import Estimate, format_estimate, make_not_estimable, make_point_estimate


@pytest.mark.parametrize(
    ("estimate", "options", "expected_text"),
    [
        (Estimate(0.8, 0.75, 0.85), {}, "0.80 (0.75 to 0.85)"),
        (Estimate(0.02, -0.001, 0.04), {}, "0.020 (−0.001 to 0.040)"),
        (Estimate(0.00766, 2e-6, 0.01265), {"digits": 3}, "0.008 (<0.001 to 0.013)"),
        (Estimate(-0.02, -0.04, -2e-6), {}, "−0.02 (−0.04 to >−0.01)"),
        (Estimate(0.002, 2e-6, 0.004), {}, "0.002 (<0.001 to 0.004)"),
        (Estimate(0.02, 0, 0.04), {}, "0.02 (0.00 to 0.04)"),
        (Estimate(0.998, 0.99, 1), {"digits": 0, "percent": True}, "99.8% (99.0 to 100.0%)"),
        (make_point_estimate(1234.5, "no bootstrap"), {"digits": 1}, "1,234.5"),
        (make_not_estimable("there are no patients"), {}, "not estimable: there are no patients"),
    ],
)
def test_estimate_formats_as_text_and_round_trips_through_json(estimate, options, expected_text):
    assert format_estimate(estimate, **options) == expected_text
    assert Estimate.from_json(estimate.as_json()) == estimate

"""Windows are elapsed time, and dates are local days, across a change of clocks."""

import pytest

from support.hospital_tables import extract_cohort

MAPPING = """
time_zone = "{time_zone}"

[encounters.stays]
patient = "id"
encounter = "stay"
start = "start"
end = "end"
class = {{ value = "inpatient" }}

[diagnoses.stays]
patient = "id"
encounter = "stay"
code = "icd"
system = {{ value = "icd" }}

[measurements.results]
join.stays = "id"
patient = "id"
encounter = "stay"
time = {time}
columns.hb = {{ means = "haemoglobin", unit = "g/L" }}
"""
MINUTES_SINCE_ARRIVAL = '{ column = "taken", unit = "minutes", since = "stays.start" }'
# The arrival, the results in order, the haemoglobin expected, and the end of the window less a minute.
LONDON_CASES = [
    # 23.5 hours after arrival, and 24.5 on the clock.
    ("2024-03-30 12:00", {"2024-03-31 12:30": 80}, 80, "2024-03-31T12:59:00"),
    # 24.5 hours after arrival, and 23.5 on the clock.
    ("2024-10-26 12:00", {"2024-10-27 11:30": 80}, None, "2024-10-27T10:59:00"),
    # In the repeated hour, the first result is the later on the clock.
    ("2024-10-27 00:15", {"2024-10-27T01:45+01:00": 90, "2024-10-27T01:15+00:00": 80}, 90, "2024-10-27T23:14:00"),
    ("2024-10-26 02:30", {"2024-10-27 01:45": 80}, 80, "2024-10-27T01:29:00"),
    # The clock skips 01:30.
    ("2024-03-31 00:15", {"2024-03-31 01:30": 90, "2024-03-31 03:00": 80}, 90, "2024-04-01T01:14:00"),
    ("2024-07-01", {"2024-07-01 00:20": 90, "2024-07-01 09:00": 80}, 90, "2024-07-01T23:59:00"),
    ("2150-07-01 12:00", {"2150-07-02 11:30": 80}, 80, "2150-07-02T11:59:00"),
]


def extract_episodes(directory, cases, time_zone="Europe/London", time='"taken"'):
    stays = [f"{index},{index},{case[0]},{case[0][:4]}-12-01 10:00,K92.2" for index, case in enumerate(cases)]
    results = [f"{index},{taken},{value}" for index, case in enumerate(cases) for taken, value in case[1].items()]
    (directory / "stays.csv").write_text("\n".join(["id,stay,start,end,icd", *stays]))
    (directory / "results.csv").write_text("\n".join(["id,taken,hb", *results]))
    return extract_cohort(directory, directory, MAPPING.format(time_zone=time_zone, time=time)).episodes


@pytest.mark.parametrize(
    ("cases", "options"),
    [
        (LONDON_CASES, {}),
        (
            [
                ("2024-03-30 12:00", {1470: 80}, None, "2024-03-31T12:59:00"),
                ("2024-10-26 12:00", {1410: 80}, 80, "2024-10-27T10:59:00"),
            ],
            {"time": MINUTES_SINCE_ARRIVAL},
        ),
        # This day has no midnight.
        (
            [("2018-11-04", {"2018-11-04": 90}, 90, "2018-11-04T23:59:00")],
            {"time_zone": "America/Sao_Paulo"},
        ),
    ],
)
def test_window_is_24_elapsed_hours(tmp_path, cases, options):
    episodes = extract_episodes(tmp_path, cases, **options)

    assert episodes.select("haemoglobin", "prediction_time").rows() == [case[2:] for case in cases]

"""What a schedule refuses before it is registered. tests/flows/execution/test_tracking.py lets one fire."""

from datetime import UTC, datetime

import pytest

from crlflow import InputError
from crlflow.batch.schedule import find_zone, next_times
from crlflow.execution.history.server import NO_TELEMETRY


@pytest.fixture(autouse=True)
def quiet_prefect(monkeypatch, tmp_path):
    """Prefect reads these when it is imported."""
    for name, value in (NO_TELEMETRY | {"PREFECT_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("cron", ["0 2 * *", "0 0 2 * * *", "0 25 * * *", "0 2 30 2 *", "nightly", ""])
def test_a_mistyped_cron_line_is_refused(cron):
    with pytest.raises(InputError, match="every night"):
        next_times(cron, find_zone("UTC"), datetime.now(UTC))


def test_the_hour_is_that_of_the_zone_also_across_a_change_of_the_clocks():
    times = next_times("0 9 * * *", find_zone("Europe/Paris"), datetime(2025, 3, 29, tzinfo=UTC))
    assert [(time.day, time.hour) for time in times] == [(29, 9), (30, 9), (31, 9)]
    assert [time.astimezone(UTC).hour for time in times] == [8, 7, 7]


def test_a_mistyped_zone_is_refused():
    with pytest.raises(InputError, match="Did you mean 'America/New_York'"):
        find_zone("america/new york")

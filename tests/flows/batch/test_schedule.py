"""What a schedule refuses before it starts anything. tests/flows/test_tracking.py lets one fire."""

from datetime import UTC, datetime

import pytest

from crlflow import InputError
from crlflow.batch.schedule import find_zone, read_cron


@pytest.mark.parametrize("cron", ["0 2 * *", "0 0 2 * * *", "0 25 * * *", "0 2 30 2 *", "nightly", ""])
def test_a_mistyped_cron_line_is_refused(cron):
    with pytest.raises(InputError, match="every night"):
        read_cron(cron, datetime.now(UTC))


def test_the_hour_is_that_of_the_zone_also_across_a_change_of_the_clocks():
    meaning, first = read_cron("0 9 * * *", datetime(2025, 3, 29, 12, tzinfo=find_zone("Europe/Paris")))
    assert first == datetime(2025, 3, 30, 7, tzinfo=UTC)
    assert "09:00" in meaning


def test_a_mistyped_zone_is_refused():
    with pytest.raises(InputError, match="Did you mean 'America/New_York'"):
        find_zone("america/new york")

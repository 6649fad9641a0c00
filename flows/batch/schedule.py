"""Running a batch by cron, as a Prefect deployment that this process serves."""

import asyncio
import re
import signal
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import tzlocal
import xxhash

from crl_core.errors import InputError
from crl_core.wording import suggestion
from crlflow.batch.index import read_entries
from crlflow.batch.jobs import Batch
from crlflow.batch.runner import find_jobs
from crlflow.data.process import environment
from crlflow.execution.history.server import WATCH_SECONDS, Server, connected, server
from crlflow.execution.notices import Notifier

CRON_FORM = 'Give minute, hour, day, month and weekday, in quotes: "0 2 * * *" is 02:00 every night.'
CRON_WORDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
# One run works. The other place lets a tick that overlaps it end at once, so that ticks never pile up.
RUNS_AT_ONCE = 2
# Enough to see whether a cron line means what it was meant to.
SHOWN_TIMES = 3


def serve_batch(batch: Batch, cron: str, timezone: str | None, port: int) -> None:
    """Run the batch at each time that `cron` names, until interrupted. A mistake is raised first."""
    zone, cron = find_zone(timezone), CRON_WORDS.get(cron.strip().lower(), " ".join(cron.split()))
    if batch.shared.no_track:
        raise InputError(
            "A schedule is kept by Prefect, so it cannot run with no-track. To do without Prefect, have cron "
            "call `crlflow batch --no-track --settle 60`."
        )
    find_jobs(batch)
    read_entries(batch.out, batch.shared.overwrite)
    with server(batch.shared.cache, lasting=True, port=port):
        times = [f"{time:%a %Y-%m-%d %H:%M}" for time in next_times(cron, zone, datetime.now(zone))]
        found = connected()
        Notifier(batch.shared).prepare()
        print(f"It runs at {', '.join(times)} and so on ({zone.key}). Ctrl-C stops it.")
        print(found.invitation, flush=True)
        with _settings_exported():
            stopped_by = asyncio.run(_serve(batch, cron, zone, found))
    signal.raise_signal(stopped_by)


def _settings_exported() -> AbstractContextManager[None]:
    """Each run is a new process, which sets up Prefect and its logging from the environment."""
    from prefect.settings import get_current_settings

    return environment(get_current_settings().to_environment_variables(exclude_unset=True))


def find_zone(name: str | None) -> ZoneInfo:
    """The named time zone or this machine's, as cron has it. Prefect has no name for that, and takes UTC."""
    # Some systems list these among the zones, but Prefect knows neither.
    zones = available_timezones() - {"localtime", "Factory"}
    try:
        name = name or tzlocal.get_localzone_name() or "UTC"
    except LookupError:
        raise InputError(
            "This machine's time zone has no name. Give one, as --timezone Europe/Paris."
        ) from None
    if name not in zones:
        advice = suggestion(name, zones) or " Give one such as Europe/Paris or UTC."
        raise InputError(f"There is no time zone {name!r}.{advice}")
    return ZoneInfo(name)


def next_times(cron: str, zone: ZoneInfo, start: datetime) -> list[datetime]:
    """The first times after `start` at which Prefect will fire."""
    # Programs disagree on whether a sixth field, the seconds, comes first or last.
    if len(cron.split()) != 5:
        raise InputError(f"The cron line {cron!r} does not have five fields. {CRON_FORM}")
    from prefect.server.schemas.schedules import CronSchedule

    try:
        times = asyncio.run(CronSchedule(cron=cron, timezone=zone.key).get_dates(SHOWN_TIMES, start))
    except ValueError:
        raise InputError(f"The cron line {cron!r} names no time. {CRON_FORM}") from None
    # A time that the clocks skip is shown as they will read then.
    return [datetime.fromtimestamp(time.timestamp(), zone) for time in times]


async def _serve(batch: Batch, cron: str, zone: ZoneInfo, found: Server) -> int:
    """Returns the signal that stopped it. The runner then cancels its runs and pauses the schedule."""
    from prefect.runner import Runner

    runner = Runner(name="crlflow", limit=RUNS_AT_ONCE)
    await _deploy(runner, batch, cron, zone)
    stopped_by, stop = 0, runner.handle_sigterm

    def interrupt(number: int, _: object) -> None:
        """A second call of `stop` would exit before the schedule is paused, and `timeout` signals twice."""
        nonlocal stopped_by
        if not stopped_by:
            stopped_by = number
            stop()

    # The runner makes this the handler of SIGTERM when it starts.
    runner.handle_sigterm = interrupt
    before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        serving = asyncio.create_task(runner.start())
        while not (await asyncio.wait([serving], timeout=WATCH_SECONDS))[0]:
            await asyncio.to_thread(found.look_after)
        await serving
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return stopped_by or signal.SIGTERM


async def _deploy(runner: Any, batch: Batch, cron: str, zone: ZoneInfo) -> None:
    from prefect.schedules import Cron
    from prefect.types.entrypoint import EntrypointType

    from crlflow.batch import deployment

    # The same source and results are the same deployment, whose schedule is then replaced.
    places = xxhash.xxh32_hexdigest(bytes(batch.source) + b"\0" + bytes(batch.out))
    await runner.aadd_flow(
        deployment.batch,
        name=f"{re.sub(r'[^A-Za-z0-9.]+', '-', batch.source.name)}-{places}",
        schedule=Cron(cron, timezone=zone.key),
        parameters={
            "source": str(batch.source),
            "out": str(batch.out),
            "config": batch.config and str(batch.config),
            "settings": dict(batch.flags),
            "settle": batch.settle,
        },
        entrypoint_type=EntrypointType.MODULE_PATH,
    )

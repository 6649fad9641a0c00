"""What becomes of one screen in a batch: whether it is due or still changing, and its analysis."""

import json
import time
import traceback
from collections.abc import Callable, Iterable
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash

from crl_core.errors import InputError
from crlflow.api.analysis import run_analysis
from crlflow.batch.index import Entry, now
from crlflow.batch.jobs import PLACES, Job
from crlflow.data.cache import digests
from crlflow.data.cache.arrivals import open_end, writer
from crlflow.data.results.outputs import RESULT_FILES, read_summary
from crlflow.execution.failures import EXPECTED, explain, is_interrupt
from crlflow.execution.work import Watcher
from crlflow.settings.job import Settings

# A schedule tries a failed screen again after an hour, then after four times as long each time. So a full
# disk or a lost cluster heals by itself, and a broken screen is tried seven times in a year.
FIRST_RETRY, RETRY_GROWTH = timedelta(hours=1), 4
# A batch waits this long at most for a young file to settle.
LONGEST_WAIT_SECONDS = 5
# Nearly every copy that stalls does so within a line, but a few programs also save tables that way.
STALL_SECONDS = 3600
KILLED = "The batch was killed while it analysed this screen, perhaps for lack of memory."
COPYING = "Its files are still changing, so it is left for the next time."


def judge(job: Job, before: Entry | None, out: Path, patient: bool, shown: Callable[[str], str]) -> Entry:
    """The screen's entry as the batch begins, without reading its files. It is pending if it is due.

    patient: a screen that has failed waits for its next try. `shown` gives a message as the index keeps it.
    """
    if before is None or not has_results(before, out):
        before = before or Entry(name=job.name, inputs=[], status="pending")
        before = before.changed(key=None, fingerprint=None, findings={}, warnings=[])
    entry = before.changed(
        inputs=[str(path) for path in job.inputs], own_settings=job.own_settings, new=False
    )
    if entry.status == "failed":
        entry = entry.failed(entry.message, shown)
    if job.settings is None:
        return _refused(entry, job.problem, shown)
    try:
        stamp = _stamp(job.settings)
    except (OSError, InputError) as error:
        return _refused(entry, _explain(error), shown)
    if stamp != entry.stamp:
        return entry.changed(status="pending", message="", stamp=stamp, attempts=0, time=now(), seconds=None)
    if entry.status in ("done", "kept") and entry.key:
        return entry.succeeded()
    if entry.status == "running":
        entry = entry.failed(KILLED, new=True)
    if entry.status == "failed" and patient and _age(entry) < _respite(entry.attempts):
        return entry
    return entry.changed(status="pending", message="")


def has_results(entry: Entry, out: Path) -> bool:
    """Whether the results that the entry describes are all still there."""
    if entry.key is None:
        return False
    try:
        summary = read_summary(out / entry.name)
    except InputError:
        return False
    return summary["key"] == entry.key and all(
        (out / entry.name / name).exists() for name in summary["files"]
    )


def attempt(
    entry: Entry,
    settings: Settings,
    settle: float,
    watcher: Watcher,
    announce: Callable[[Entry], None],
    shown: Callable[[str], str],
) -> Entry:
    """Bring a pending screen up to date. Only an interrupt is raised."""
    start = time.perf_counter()
    running = entry.changed(status="running", new=True, time=now(), attempts=entry.attempts + 1)
    try:
        if reason := _unsettled(entry, settings, settle):
            return entry.changed(status="waiting", message=reason, new=True)
        announce(running)
        fingerprint = _fingerprint(settings)
        if fingerprint == entry.fingerprint:
            return entry.succeeded(new=False)
        summary = run_analysis(settings, watcher, record=entry.name).summary
        # A file that changed before the analysis first saw it no longer has this fingerprint.
        whole = _stamp(settings) == entry.stamp
        ended = running.succeeded(
            key=summary["key"],
            fingerprint=fingerprint if whole else None,
            findings=summary["findings"],
            warnings=summary["misfit"] + summary["warnings"],
        )
    except Exception as error:
        if is_interrupt(error):
            raise KeyboardInterrupt from None
        ended = running.failed(_explain(error), shown)
        whole = _has_stamp(settings, entry.stamp)
    if not whole:
        return ended.changed(status="waiting", message=COPYING, failures=entry.failures)
    return ended.changed(seconds=round(time.perf_counter() - start, 1))


def _unsettled(entry: Entry, settings: Settings, settle: float) -> str | None:
    """Why the screen's files cannot be taken as copied, if they cannot."""
    lacking = settle - _quiet_seconds(settings)
    if lacking > settle:
        # The file server's clock is ahead of ours, so go by how long we have seen the files as they are.
        lacking = settle - _age(entry).total_seconds() + 1
    if lacking > LONGEST_WAIT_SECONDS:
        return f"Its files changed less than {settle:g} s ago, so it is left for the next time."
    if lacking > 0:
        time.sleep(lacking)
    if _stamp(settings) != entry.stamp or 0 <= _quiet_seconds(settings) < settle:
        return COPYING
    if found := writer(_files_of(settings)):
        return f"{found[0]} has its files open for writing, so it is left for the next time."
    if settle <= LONGEST_WAIT_SECONDS:  # Somebody is waiting, so the files are judged as by `run`.
        return None
    # A folder's tables are left out, since notes may be among them.
    unended = next(filter(open_end, (*settings.inputs, *settings.labels)), None)
    if unended and max(_quiet_seconds(settings), _age(entry).total_seconds()) < STALL_SECONDS:
        return (
            f"{unended.name} ends within a line, as a stalled copy does, so it is left for an hour. If it is "
            "whole, end its last line with a line break."
        )
    return None


def _has_stamp(settings: Settings, stamp: str | None) -> bool:
    try:
        return _stamp(settings) == stamp
    except (OSError, InputError):
        return False


def _refused(entry: Entry, problem: str, shown: Callable[[str], str]) -> Entry:
    if (entry.status, entry.message) == ("failed", shown(problem)):
        return entry.changed(message=problem)
    return entry.failed(problem, shown, new=True, time=now(), seconds=None, stamp=None)


def _age(entry: Entry) -> timedelta:
    return now() - (entry.time or now())


def _respite(attempts: int) -> timedelta:
    # Tries by hand count too, so the power is capped, at about half a year.
    return FIRST_RETRY * RETRY_GROWTH ** min(attempts - 1, 6)


def _explain(error: Exception) -> str:
    """A bug's traceback is also printed."""
    if not isinstance(error, EXPECTED):
        traceback.print_exception(error)
    return explain(error)


def _stamp(settings: Settings) -> str:
    """Changes when the settings or the version do, or a file is touched. It reads no values."""
    return _hash(settings, [digests.stamp(_files_of(settings)), settings.overwrite])


def _fingerprint(settings: Settings) -> str:
    """Like `_stamp`, but from the files' content."""
    return _hash(settings, [digests.content(path, settings.cache) for path in settings.files])


def _quiet_seconds(settings: Settings) -> float:
    return quiet_seconds({*settings.files, *_files_of(settings)})


def quiet_seconds(paths: Iterable[Path]) -> float:
    """The time since anything in the paths changed, also what is not read: a copy may end with a companion.

    Copying programs set a file's modification time to the original's, but cannot set its change time.
    """
    files = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    return time.time() - max((file.stat().st_ctime for file in files if file.is_file()), default=0)


def _files_of(settings: Settings) -> list[Path]:
    return digests.files_behind(settings.files)


def _hash(settings: Settings, files: Any) -> str:
    chosen = settings.model_dump(mode="json", exclude=PLACES)
    product = metadata.version("crlflow"), RESULT_FILES
    return xxhash.xxh3_64_hexdigest(json.dumps([product, chosen, files]).encode())

"""Running a batch: one screen after another, on one cluster and one Prefect server."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.batch import screens
from crlflow.batch.index import PAGE, Entry, Index, now, read_entries, write_index
from crlflow.batch.jobs import BATCH_SETTLE_SECONDS, Batch, Job, folded, without_clashes
from crlflow.batch.notices import Busy, NoNews, Notices, reporting
from crlflow.data.cache.locks import Locked, locked
from crlflow.data.readers.input_files import check_exists
from crlflow.data.results.ownership import check_writable
from crlflow.data.results.sharing import message_filter, shareable
from crlflow.execution.execute import shared
from crlflow.execution.history.artifacts import Artifacts, escaped, table_text
from crlflow.execution.history.server import server
from crlflow.execution.history.tracking import as_flow, record_failure
from crlflow.execution.work import Watcher

LOCK = ".crlflow-batch.lock"
GONE = "It is no longer among the batch's screens."
# The most names that a message lists.
LISTED = 20


class Empty(InputError, NoNews):
    """The sheet or folder holds no screen."""


class ScreensFailed(InputError, NoNews):
    """Ends a batch's flow run as Failed."""


def run_batch(batch: Batch, watcher: Watcher) -> Index:
    """The batch that someone has typed. If there is nothing new, nothing is started or recorded."""

    def recorded() -> None:
        given = {"source": batch.source, "out": batch.out, "config": batch.config, "settle": batch.settle}
        Artifacts(batch.source.name).parameters(given | {"settings": shareable(batch.flags)})
        run.work_in_flow(watcher)

    with reporting(batch), opened(batch, scheduled=False) as run:
        if batch.shared.no_track or not (run.due or run.refused):
            run.work(watcher)
        else:
            with server(batch.shared.cache), suppress(ScreensFailed):
                run.notices.shared.prepare()
                as_flow("batch", batch.source.name, recorded)
        return run.index


def find_jobs(batch: Batch) -> tuple[list[Job], dict[str, str]]:
    """The batch's screens and what was passed over, once the call itself is known to be right."""
    check_exists(batch.source)
    check_writable(batch.out, "--out")
    check_writable(batch.shared.cache, "--cache")
    if batch.source.is_dir():
        from crlflow.batch.sources import read_folder

        jobs, passed_over = read_folder(batch)
    else:
        from crlflow.batch.sources import read_sheet

        jobs, passed_over = read_sheet(batch), {}
    return without_clashes(jobs), passed_over


@contextmanager
def opened(batch: Batch, scheduled: bool, retry: bool = False) -> Iterator["Run"]:
    """The batch, with its folder of results to itself. In a `retry`, no screen that has failed waits."""
    from crlflow.batch.sources import find_unreadable

    jobs, passed_over = find_jobs(batch)
    unreadable = find_unreadable(batch, jobs, passed_over)
    if not jobs and not scheduled:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in list(passed_over.items())[:LISTED])
        unread = f" Unreadable: {listed(unreadable, LISTED)}." * bool(unreadable)
        raise (InputError if unreadable else Empty)(f"{batch.source} holds no screen.{unread}{reasons}")
    batch.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(batch.out / LOCK, seconds=0))
        except Locked:
            raise Busy(
                f"Another batch is writing to {batch.out}. Wait for it, or choose another --out."
            ) from None
        yield Run(batch, jobs, passed_over, unreadable, patient=scheduled and not retry, retry=retry)


class Run:
    """A batch under way. Its index on disk is true at every moment."""

    def __init__(
        self,
        batch: Batch,
        jobs: list[Job],
        passed_over: dict[str, str],
        unreadable: list[str],
        patient: bool,
        retry: bool,
    ) -> None:
        self._batch, self._jobs, self._retry = batch, jobs, retry
        self._passed_over, self._unreadable = passed_over, unreadable
        before = {entry.name: entry for entry in read_entries(batch.out, batch.shared.overwrite)}
        paths = [path for job in jobs for path in (job.settings.files if job.settings else job.inputs)]
        self._shown = message_filter([*paths, batch.source, batch.out, batch.shared.cache])
        self.notices = Notices(batch, self._shown)
        names = {folded(job.name) for job in jobs}
        self._entries = [
            screens.judge(job, before.get(job.name), batch.out, patient, self._shown) for job in jobs
        ]
        # A facility clears its inputs away, and still wants their results listed.
        self._entries += [
            entry.changed(status="kept", message=GONE, new=False, stamp=None)
            for entry in before.values()
            if folded(entry.name) not in names and screens.has_results(entry, batch.out)
        ]
        self.due = [at for at, entry in enumerate(self._entries) if entry.status == "pending"]
        # Those that have failed without being tried, as for their settings.
        self.refused = [
            at for at, entry in enumerate(self._entries) if entry.status == "failed" and (entry.new or retry)
        ]
        write_index(self.index.shareable(self._shown), batch.out)

    @property
    def index(self) -> Index:
        return Index(
            source=str(self._batch.source),
            updated=now(),
            screens=self._entries,
            passed_over=self._passed_over,
            unreadable=self._unreadable,
        )

    def work(self, watcher: Watcher, artifacts: Artifacts | None = None) -> None:
        """Try each screen that is due, and tell of each failure that has not been told."""
        for name in self._unreadable:
            self.notices.tell_unreadable(name, self._passed_over[name])
        for job, entry in zip(self._jobs, self._entries, strict=False):
            # One that was killed may be again, and so is told of before it is tried.
            if entry.status == "failed" or (entry.is_failing and entry.attempts and _was_killed(entry)):
                self.notices.tell(job, entry)
        with shared():
            for done, at in enumerate(self.due):
                watcher.noted(f"{self._jobs[at].name} ({done + 1} of {len(self.due)})")
                if artifacts:
                    artifacts.progress(done / len(self.due), self._jobs[at].name)
                self._try(at, watcher)
        self.notices.forget_all_but(self.index.faults)

    def work_in_flow(self, watcher: Watcher) -> None:
        """Work, and show it in the current flow run, which fails while any screen is failed or unreadable."""
        artifacts, page = Artifacts(self._batch.source.name), self._batch.out / PAGE
        for at in self.refused:
            job, entry = self._jobs[at], self._entries[at]
            # A screen that was killed has its run already.
            if not _was_killed(entry):
                given = {"inputs": [path.name for path in job.inputs], "own_settings": job.own_settings}
                record_failure("analyse", job.name or "no name", given, InputError(entry.message))
        self.work(watcher, artifacts)
        if self.due:
            artifacts.progress(1, "finished")
        rows = [
            (entry.name, entry.outcome, entry.remark) for entry in self._entries if entry.status != "kept"
        ]
        rows += [(name, "unreadable", self._passed_over[name]) for name in self._unreadable]
        table = table_text(["screen", "outcome", "remark"], rows)
        artifacts.markdown("screens", f"{table}\n\nIndex: {escaped(str(page))}")
        artifacts.log(describe(self.index, self._batch.out, only_news=True))
        if faults := self.index.faults:
            reasons = [f"{name}: {self._shown(reason)}" for name, reason in faults.items()]
            raise ScreensFailed("\n".join([f"Screens: {self.index.tally}.", *reasons[:LISTED]]))

    def _try(self, at: int, watcher: Watcher) -> None:
        job, pending, settle = self._jobs[at], self._entries[at], self._batch.settle
        assert job.settings is not None
        if self._retry and pending.is_failing:
            # Whoever asks for a retry has finished mending.
            settle = min(settle, BATCH_SETTLE_SECONDS)
        ended = pending
        try:
            with self.notices.if_killed(job, pending):
                ended = screens.attempt(
                    pending, job.settings, settle, watcher, partial(self._set, at), self._shown
                )
        finally:
            self._set(at, ended)
        if ended.status == "failed":
            self.notices.tell(job, ended)

    def _set(self, at: int, entry: Entry) -> None:
        self._entries[at] = entry
        write_index(self.index.shareable(self._shown), self._batch.out)


def _was_killed(entry: Entry) -> bool:
    return entry.failures[-1].message == screens.KILLED


def describe(index: Index, out: Path, only_news: bool = False) -> str:
    """A line for each screen, and where the index is."""
    shown = [entry for entry in index.screens if entry.new or not (only_news or entry.status == "kept")]
    width = max((len(entry.name) for entry in shown), default=0)
    lines = [f"{entry.name:<{width}}  {entry.outcome:<9}  {entry.remark}" for entry in shown]
    if not only_news:
        lines += [f"Passed over {name}. {reason}" for name, reason in index.passed_over.items()]
    return "\n".join([*lines, f"Screens: {index.tally}. Index: {out / PAGE}"])

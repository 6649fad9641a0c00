"""Which of a batch's failures are told: each once, for as long as it stays the same."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from crl_core.errors import InputError
from crlflow.batch.index import PAGE, Entry
from crlflow.batch.jobs import Batch, Job
from crlflow.batch.screens import KILLED
from crlflow.data.results.sharing import message_filter
from crlflow.execution.failures import explain, is_interrupt
from crlflow.execution.history.tracking import run_link
from crlflow.execution.notices import NoBlock, Notice, Notifier, digest
from crlflow.settings.job import Settings
from crlflow.settings.loading import merged

# Beside the index, since a batch needs no cache to know what it has done.
RECEIPTS = ".crlflow-notices"


class NoNews(Exception):
    """Ends a batch, but is no failure of the whole that anyone need hear of."""


class Busy(InputError):
    """Another batch is writing to the folder, and will tell of what fails."""


class Notices:
    """Those of one batch's screens. A screen with a `[notify]` of its own is told there."""

    def __init__(self, batch: Batch, shown: Callable[[str], str]) -> None:
        self._out, self._shown, self.shared = batch.out, shown, Notifier(batch.shared)

    def tell(self, job: Job, entry: Entry) -> None:
        self._notifier(job).send(self._notice(entry.name, entry.failures[-1].message, entry.stamp))

    def tell_unreadable(self, name: str, reason: str) -> None:
        self.shared.send(self._notice(name, reason, None))

    def if_killed(self, job: Job, entry: Entry) -> AbstractContextManager[None]:
        return self._notifier(job).if_killed(self._notice(entry.name, KILLED, entry.stamp))

    def forget_all_but(self, names: Collection[str]) -> None:
        """A screen that is mended or gone is told of again when it next fails."""
        kept = set(map(digest, names))
        with suppress(OSError):
            for receipt in (self._out / RECEIPTS).iterdir():
                if receipt.name not in kept:
                    receipt.unlink()

    def _notifier(self, job: Job) -> Notifier:
        with suppress(InputError):
            own = Notifier(job.settings) if job.settings else Notifier.of(job.unchecked)
            if own.notify.wanted and own.notify != self.shared.notify:
                return own
        return self.shared

    def _notice(self, name: str, message: str, stamp: str | None) -> Notice:
        """With the same files and settings it is the same failure, however the next try words it."""
        reason, receipt = self._shown(message), self._out / RECEIPTS / digest(name)
        return Notice(name, reason, self._out / PAGE, run_link(), receipt, stamp or reason)


@contextmanager
def reporting(batch: Batch) -> Iterator[None]:
    """Send a notice if the batch fails as a whole, as when its sheet or its settings cannot be read."""
    notifier = Notifier.of(merged(Settings, batch.flags, batch.config))
    # The disk of the results may be what has failed.
    receipt = notifier.cache / "notices" / digest(f"{batch.source}\0{batch.out}")
    try:
        yield
    except Busy:
        raise
    except (NoNews, NoBlock):
        with suppress(OSError):
            receipt.unlink()
        raise
    except Exception as error:
        if notifier.notify.wanted and not is_interrupt(error):
            with suppress(OSError):
                notifier.cache.mkdir(0o700, parents=True, exist_ok=True)
            reason = message_filter([batch.source, batch.out, notifier.cache])(explain(error))
            notifier.send(
                Notice(f"batch {batch.source.name}", reason, batch.source, run_link(), receipt, reason)
            )
        raise
    with suppress(OSError):
        receipt.unlink()

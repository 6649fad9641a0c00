"""Telling someone of a failure, through a notification block of Prefect."""

import inspect
import os
import pickle
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import xxhash

from crl_core.errors import InputError
from crlflow.data.process import log_levels, process_wide
from crlflow.data.results.sharing import message_filter
from crlflow.execution.failures import explain, is_interrupt, printable
from crlflow.execution.history import guest
from crlflow.execution.history.artifacts import Artifacts
from crlflow.execution.history.server import connected, server
from crlflow.settings.job import Settings
from crlflow.settings.loading import load, merged
from crlflow.settings.running import Notify, Running

KILLED = "Its process was killed, perhaps for lack of memory."
# These log the addresses that they call, and a webhook's is its key.
CALLERS = ("httpx", "httpcore", "apprise", "urllib3")
# Makes the call that it is given, once its standard input closes. Until then it has loaded nothing.
SURVIVOR = "import pickle, sys; pickle.loads(sys.stdin.buffer.read())()"
# An error may list a folder, and Discord takes 2,000 letters in all.
LONGEST_TEXT = 600


class NoBlock(InputError):
    """The block that `[notify]` names cannot be used, and so cannot tell of that."""


@dataclass(frozen=True)
class Notice:
    """What failed, why, and where to look.

    receipt: the file that remembers the `occasion` that was last told, so that none is told twice.
    """

    subject: str
    reason: str
    place: Path
    link: str = ""
    receipt: Path | None = None
    occasion: str = ""

    @property
    def title(self) -> str:
        return f"crlflow: {_literal(self.subject)} failed"

    @property
    def body(self) -> str:
        place = _literal(f"{socket.gethostname()}:{self.place}")
        return f"Why: {_literal(self.reason)}\nWhere: {place}" + (f"\nRun: {self.link}" if self.link else "")

    @property
    def was_sent(self) -> bool:
        with suppress(OSError):
            return bool(self.receipt and self.receipt.read_bytes() == digest(self.occasion).encode())
        return False

    def record(self) -> None:
        """If this fails, as on a full disk, the notice only comes again."""
        if self.receipt:
            with suppress(OSError):
                self.receipt.parent.mkdir(exist_ok=True)
                self.receipt.write_text(digest(self.occasion))


class Notifier:
    """Sends notices where `[notify]` says, and none if it says nothing."""

    def __init__(self, running: Running) -> None:
        self.notify, self.cache = running.notify, running.cache
        # A saved block's class and fields, which outlast its server.
        self._saved: tuple[Any, dict[str, Any]] | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From settings that are not validated yet, so that it can tell of a mistake in the others."""
        needed = ("notify", "cache", "no_track") if "notify" in values else ()
        given = {name: values.get(name) for name in needed}
        # A line that is added at the end of the file lands in its last section.
        if isinstance(own := given.get("notify"), dict) and (known := own.keys() & Notify.model_fields):
            given["notify"] = {name: own[name] for name in known}
        return cls(load(Running, given))

    def prepare(self) -> None:
        """Fetch the saved block, if one is named, or raise `NoBlock`."""
        if self.notify.block and not self._saved:
            with server(self.cache):
                block = _fetch(self.notify.block, connected().address)
            self._saved = type(block), dict(block)

    def send(self, notice: Notice) -> None:
        """Only an interrupt is raised. A notice that does not arrive is said, and gets no receipt."""
        if not self.notify.wanted or notice.was_sent:
            return
        try:
            self.prepare()
            with guest.visiting(), _unlogged():
                self._deliver(notice)
        except Exception as error:
            warning = f"The notice about {printable(notice.subject)} was not delivered. {_cause(error)}"
            print(f"Warning: {warning}", file=sys.stderr, flush=True)
            if guest.host():
                Artifacts(notice.subject).log(warning, "WARNING")
        else:
            notice.record()

    @contextmanager
    def if_killed(self, notice: Notice) -> Iterator[None]:
        """Have another process send the notice, should this one be killed within the block."""
        if not self.notify.wanted:
            yield
            return
        with subprocess.Popen(
            [sys.executable, "-P", "-c", SURVIVOR],
            stdin=subprocess.PIPE,
            env=os.environ | {"DO_NOT_TRACK": "1"},
            start_new_session=True,
        ) as survivor:
            try:
                assert survivor.stdin
                pickle.dump(partial(self.send, notice), survivor.stdin)
                survivor.stdin.flush()
                yield
            finally:
                survivor.kill()

    def _deliver(self, notice: Notice) -> None:
        from prefect.utilities.asyncutils import run_coro_as_sync

        if self._saved:
            block = self._saved[0](**self._saved[1])
        else:
            assert self.notify.webhook
            block = _webhook(self.notify.webhook.get_secret_value())
        with block.raise_on_failure():
            # In a notebook's event loop, and from some plug-ins, this gives a coroutine.
            if inspect.iscoroutine(sending := block.notify(notice.body, notice.title)):
                run_coro_as_sync(sending)


@contextmanager
def reporting(given: Mapping[str, Any], config: Path | str | None) -> Iterator[None]:
    """Send a notice if the one analysis in the block fails, which its settings may make it do."""
    values = merged(Settings, given, config)
    notifier, named = Notifier.of(values), values.get("inputs") or config or ""
    screen = Path(str(named[0] if isinstance(named, list | tuple) else named))
    out = Path(str(values.get("out") or screen))
    notice = Notice(screen.name, KILLED, Path(os.path.expanduser(out)).absolute())  # noqa: PTH111
    with ExitStack() as stack:
        if notifier.notify.block:
            # It stays for the analysis, which would only start it again.
            stack.enter_context(server(notifier.cache))
            notifier.prepare()
        try:
            with notifier.if_killed(notice):
                yield
        except Exception as error:
            if not is_interrupt(error):
                shown = message_filter([screen.absolute(), notice.place, notifier.cache])
                notifier.send(replace(notice, reason=shown(explain(error))))
            raise


def digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(printable(text).encode())


def _fetch(name: str, address: str) -> Any:
    import httpx
    from prefect.blocks import notifications
    from prefect.blocks.core import Block

    try:
        block = Block.load(name, _sync=True)
    except (ValueError, KeyError, RuntimeError, httpx.HTTPError):
        raise NoBlock(
            f"The Prefect server at {address} has no block '{name}' that can be loaded. Save it under Blocks "
            "in the UI, install the plug-in that it needs, or correct [notify]."
        ) from None
    if not isinstance(block, notifications.NotificationBlock):
        raise NoBlock(f"The block '{name}' in [notify] cannot send notices. Name a notification block.")
    return block


def _webhook(url: str) -> Any:
    """Teams wants a card, and its block knows its addresses. Slack and its like take {"text": ...}."""
    from prefect.blocks.notifications import CustomWebhookNotificationBlock, MicrosoftTeamsWebhook

    with suppress(ValueError):
        return MicrosoftTeamsWebhook(url=url, include_image=False)
    return CustomWebhookNotificationBlock(
        name="crlflow", url="{{url}}", secrets={"url": url}, json_data={"text": "{{subject}}\n{{body}}"}
    )


@process_wide
def _unlogged() -> Iterator[None]:
    with log_levels(dict.fromkeys(CALLERS, "CRITICAL")):
        yield


def _cause(error: Exception) -> str:
    """Never a library's own words, which quote the address."""
    if isinstance(error, InputError):
        return str(error)
    status = getattr(getattr(error, "response", None), "status_code", None)
    cause = f"The answer was HTTP {status}" if status else f"Sending it raised {type(error).__name__}"
    return f"{cause}. Check [notify], and that this machine can reach it."


def _literal(text: str) -> str:
    """Users' text as code, without what any chat would still take for a tag, a link or a mention.

    >>> _literal("<!here> `a`")
    "`\u2039!here\u203a 'a'`"
    """
    line = " ".join(printable(text).split()).translate(str.maketrans("<>`", "\u2039\u203a'"))
    line = line if len(line) <= LONGEST_TEXT else f"{line[:LONGEST_TEXT]}..."
    return "`" + re.sub(r"(?<!\w)@|\](?=\()", "\\g<0>\u200b", line) + "`"

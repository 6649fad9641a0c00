"""Pointing Prefect at a server: the lab's, or one of our own on the history in the cache.

Importing Prefect takes seconds, may phone home and resets logging, so it is imported only inside `server`.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from crl_core.errors import InputError
from crlflow.data.cache.folders import OTHERS, protect_cache, protect_history
from crlflow.execution.history import access, guest
from crlflow.execution.history.access import LOOPBACK
from crlflow.execution.history.crashes import close_abandoned

# Prefect's five retries would wait a minute for each call to a server that has gone. The user's values win.
CLIENT_DEFAULTS = {"client.max_retries": 1, "api.request_timeout": 30}
NO_TELEMETRY = {"cloud.enable_orchestration_telemetry": False}
SERVER_DEFAULTS = {
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
    # The process migrates under a lock of its own.
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    # Tasks' states are written once a second, not each in a transaction of its own.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
NO_ANALYTICS = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
# Blocks serve only the UI's notifications, and even asking whether they are registered loads every plug-in.
NO_BLOCKS = {
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
}
# Our server needs seconds, but a loaded machine or a cold network disk can make that minutes.
START_SECONDS = 300
ANSWER_SECONDS = 10
STOP_SECONDS = 15
# How soon a lasting server shows a killed run as Crashed.
WATCH_SECONDS = 15
PROCESS = "crlflow.execution.history.process"
DISK_REMEDY = "Make room if its disk is full, or move that folder away if it is damaged. "
# Prefect sends a name:password in place of the API key if it has both.
CLOUD_REMEDY = f"Run `prefect cloud login` or set PREFECT_API_KEY, leave {access.CLIENT_KEY} unset"


@dataclass
class Server:
    """Where runs are recorded. Only ours has a `process` and a `home`. `url` never holds a password."""

    url: str
    address: str
    is_cloud: bool = False
    process: "subprocess.Popen[bytes] | None" = None
    home: Path | None = None
    log: IO[bytes] | None = None
    key_file: Path | None = None
    answered: bool = False
    # Undoes, before the server stops, what was set up when it first answered.
    closing: ExitStack = field(default_factory=ExitStack)

    @property
    def invitation(self) -> str:
        """Where the UI is, and how to get in."""
        password = f"\nIts password is in {self.key_file}" if self.key_file else ""
        return f"Prefect UI: {self.address}{password}"

    def look_after(self) -> None:
        """Close killed runs, and raise if our own server has stopped. The lab's may be away for a while."""
        import httpx
        from prefect import get_client

        if self.process and self.process.poll() is not None:
            raise self.unreachable(f"status {self.process.returncode}")
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            close_abandoned(client)

    def unreachable(self, error: object) -> Exception:
        """The error for a server that does not answer."""
        cause = access.without_passwords(str(error).partition("\n")[0])
        if "401 Unauthorized" in cause or "403 Forbidden" in cause:
            remedy = CLOUD_REMEDY if self.is_cloud else f"Set {access.CLIENT_KEY} to its name:password"
            return InputError(
                f"The Prefect server at {self.url} wants a key, and got none or a wrong one. "
                f"{remedy}, or pass --no-track."
            )
        if self.log is None:
            return InputError(
                f"Cannot reach the Prefect server at {self.url} ({cause}). Correct PREFECT_API_URL in your "
                'environment or Prefect profile, set it to "" for crlflow\'s own server, or pass --no-track.'
            )
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").splitlines()
        reason = next((line.removeprefix("Error: ") for line in reversed(lines) if "Error" in line), cause)
        # A reason that says where else to keep the history needs no other remedy.
        remedy = DISK_REMEDY * ("PREFECT_HOME" not in reason)
        return ConnectionError(
            f"The Prefect server for the history in {self.home} has stopped ({reason}). "
            f"{remedy}--no-track runs without it."
        )


_current: ContextVar[Server] = ContextVar("server")
# Prefect sends all of a process's events to one server.
_one_of_ours = threading.Lock()


@contextmanager
def server(cache: Path, *, lasting: bool = False, port: int = 0, own_flow: bool = False) -> Iterator[Server]:
    """Point Prefect, in this thread and in the runs that it starts, at one server.

    That is the server of an enclosing block, or of the user's flow, or the one that Prefect's settings name.
    Failing those our own starts in the background, and `connected` waits for it. A `lasting` one also shows
    the UI and fires schedules. own_flow: the flow that this is called in is ours, and no user's.
    """
    if outer := _current.get(None):
        yield outer
        return
    with ExitStack() as stack:
        if not own_flow and (host := guest.host()):
            # Its client, logging and events are all in place.
            found = _named(str(host.client.api_url), answered=True)
        else:
            found = stack.enter_context(_chosen(cache, lasting, port))
        stack.callback(_current.reset, _current.set(found))
        stack.enter_context(found.closing)
        yield found if found.process else connected()


def connected() -> Server:
    """The server of the enclosing block, once it answers."""
    if not (found := _current.get()).answered:
        _greet(found)
    return found


def lasting_address() -> str:
    """That of the current run's UI, unless it is on our own server, which ends with the run."""
    found = _current.get(None) or _named(str(guest.host().client.api_url))
    return "" if found.process else found.address.rstrip("/")


@contextmanager
def _chosen(cache: Path, lasting: bool, port: int) -> Iterator[Server]:
    """The lab's server or else ours, with Prefect's settings to match."""
    with guest.visiting() as settings, ExitStack() as stack:
        from prefect.settings import temporary_settings

        if url := settings.api.url:
            url, key = access.split_password(url)
            key = key or settings.api.auth_string or access.posted_key(url, cache)
            ours, values = None, dict[str, Any]()
        else:
            key = os.environ.get(access.SERVER_KEY) or access.new_key()
            stack.enter_context(_one_of_ours)
            ours = stack.enter_context(_embedded(cache, key, lasting, port))
            url, values = ours.url, {"api.key": None, "ui_url": ours.address}
        values |= {"api.url": url, "api.auth_string": key} | NO_TELEMETRY
        with temporary_settings(values, CLIENT_DEFAULTS):
            found = ours or _named(url)
            if not ours and "PREFECT_API_URL" not in os.environ:
                # A profile is easily forgotten, and the record holds the findings.
                print(f"By your Prefect settings, runs are recorded at {found.address}", file=sys.stderr)
            yield found


def _named(url: str, answered: bool = False) -> Server:
    """The server that Prefect's settings describe. They know where Prefect Cloud has its UI."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    address, _ = access.split_password(settings.ui_url or url)
    return Server(access.split_password(url)[0], address, settings.connected_to_cloud, answered=answered)


def _greet(found: Server) -> None:
    """Wait for the server's first answer, and close the records that killed runs have left open."""
    import httpx
    from prefect import get_client

    try:
        patience = START_SECONDS if found.process else ANSWER_SECONDS
        with get_client({"timeout": patience}, sync_client=True) as client:
            if error := client.api_healthcheck():
                raise error
            close_abandoned(client)
    # A mistyped address gives the first two, and something else's web page the last two.
    except (httpx.InvalidURL, httpx.HTTPError, RuntimeError, ValueError) as error:
        raise found.unreachable(error) from None
    found.answered = True
    found.closing.enter_context(_events_sent_to(found))


@contextmanager
def _events_sent_to(found: Server) -> Iterator[None]:
    """Tasks' states travel as events. For a lost server, Prefect would hold up the exit by 7 s for each."""
    from prefect.events.clients import PrefectEventsClient
    from prefect.events.worker import EventsWorker

    if not found.is_cloud:
        # What is not delivered goes with the next event that is.
        EventsWorker.set_client_override(PrefectEventsClient, api_url=found.url, reconnection_attempts=2)
    try:
        yield
    finally:
        EventsWorker.set_client_override(None)
        # In a notebook's event loop this only starts the draining, and gives a coroutine.
        if isinstance(draining := EventsWorker.drain_all(timeout=ANSWER_SECONDS), Coroutine):
            draining.close()


@contextmanager
def _embedded(cache: Path, key: str, lasting: bool, port: int) -> Iterator[Server]:
    home = Path(os.environ.get("PREFECT_HOME") or cache / "prefect").expanduser()
    protect_cache(cache)
    protect_history(home)
    with tempfile.TemporaryFile() as log, ExitStack() as stack:
        # Bound here, so that the address is known at once and early requests wait in line.
        with _listener(port) as listener:
            port = listener.getsockname()[1]
            address = f"http://{LOOPBACK}:{port}"
            # Nobody else calls a brief server, and a key that the user chose is theirs to hand out.
            is_posted = lasting and key != os.environ.get(access.SERVER_KEY)
            key_file = stack.enter_context(access.posting(key, port, cache)) if is_posted else None
            own = {
                "PREFECT_SERVER_UI_API_URL": "/api",
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
                # By default any page in the user's browser may call the API.
                "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": address,
            }
            defaults = SERVER_DEFAULTS | own | ({} if lasting else NO_BLOCKS)
            fixed = {access.SERVER_KEY: key, "PREFECT_HOME": str(home), **NO_ANALYTICS}
            mode = "lasting" if lasting else "brief"
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", PROCESS, str(listener.fileno()), mode],
                env=defaults | dict(os.environ) | fixed,
                umask=OTHERS,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                # Out of reach of Ctrl-C, so that it lives to record the interrupted run.
                start_new_session=True,
            )
        found = Server(f"{address}/api", address, process=process, home=home, log=log, key_file=key_file)
        try:
            yield found
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=STOP_SECONDS if found.answered else 0)
            process.kill()
            process.wait()


def _listener(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {reason}. Choose another with --port.") from None

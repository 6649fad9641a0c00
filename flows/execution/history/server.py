"""Pointing Prefect at a server: the lab's, or one of our own on the history in the cache.

Prefect reads its environment when it is imported, so it is imported only inside `server`.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from crl_core.errors import InputError
from crlflow.data.cache.folders import OTHERS, protect_cache, protect_history
from crlflow.execution.history import access
from crlflow.execution.history.crashes import close_abandoned

LOOPBACK = "127.0.0.1"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
# The user's own values win over these.
CLIENT_DEFAULTS = {
    # Errors reach the user as exceptions, so the libraries need not log them too.
    "PREFECT_LOGGING_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
    # Prefect's five retries would wait a minute for each call to a server that has gone.
    "PREFECT_CLIENT_MAX_RETRIES": "1",
    "PREFECT_API_REQUEST_TIMEOUT": "30",
}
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


@dataclass
class Server:
    """Where runs are recorded. The lab's server has no `process`, and `url` never holds a password."""

    url: str
    process: "subprocess.Popen[bytes] | None" = None
    log: IO[bytes] | None = None
    key_file: Path | None = None
    answered: bool = False
    # Undoes, before the server stops, what was set up when it first answered.
    closing: ExitStack = field(default_factory=ExitStack)

    @property
    def address(self) -> str:
        return self.url.removesuffix("/api")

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
        if "401 Unauthorized" in cause:
            return InputError(
                f"The Prefect server at {self.url} wants a key, and got none or a wrong one. "
                f"Set {access.CLIENT_KEY} (PREFECT_API_KEY for Prefect Cloud), or pass --no-track."
            )
        if self.log is None:
            return InputError(
                f"Cannot reach the Prefect server at {self.url} ({cause}). "
                "Correct or unset PREFECT_API_URL, or pass --no-track."
            )
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").splitlines()
        reason = next((line.removeprefix("Error: ") for line in reversed(lines) if "Error" in line), cause)
        return ConnectionError(
            f"The Prefect server for the history in {os.environ['PREFECT_HOME']} has stopped ({reason}). "
            "Make room if its disk is full, or move that folder away if it is damaged. "
            "--no-track runs without it."
        )


_current: ContextVar[Server] = ContextVar("server")


@contextmanager
def server(cache: Path, *, lasting: bool = False, port: int = 0) -> Iterator[Server]:
    """Point Prefect, in this process and in those that it starts, at one server.

    Our own starts in the background, and `connected` waits for it. A `lasting` one also shows the UI and
    fires schedules. Inside another such block, that block's server is used.
    """
    if outer := _current.get(None):
        yield outer
        return
    url = os.environ.get("PREFECT_API_URL")
    defaults = CLIENT_DEFAULTS | ({} if url else {"PREFECT_HOME": str(cache / "prefect")})
    with ExitStack() as stack:
        stack.enter_context(_environment(_unset(defaults) | NO_TELEMETRY | _past_proxies()))
        if url:
            url, key = access.split_password(url)
            key = key or os.environ.get(access.CLIENT_KEY) or access.posted_key(url, cache)
            found, values = Server(url), {access.CLIENT_KEY: key} if key else {}
        else:
            key = os.environ.get(access.SERVER_KEY) or access.new_key()
            found = stack.enter_context(_embedded(cache, key, lasting, port))
            values = {access.CLIENT_KEY: key, "PREFECT_API_KEY": ""}
        stack.enter_context(_environment(values | {"PREFECT_API_URL": found.url}))
        stack.callback(_current.reset, _current.set(found))
        stack.enter_context(found.closing)
        if url:
            stack.enter_context(connected())
        yield found


@contextmanager
def connected() -> Iterator[Server]:
    """The server of the enclosing block, once it answers, with Prefect's settings read again to match."""
    from prefect.context import SettingsContext, get_settings_context
    from prefect.settings import Settings

    found = _current.get()
    with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
        if not found.answered:
            _greet(found)
        yield found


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
    from prefect.events.worker import EventsWorker, emit_events_to_cloud

    if not emit_events_to_cloud():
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
    home = Path(os.environ["PREFECT_HOME"]).expanduser()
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
            mode = "lasting" if lasting else "brief"
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", PROCESS, str(listener.fileno()), mode],
                env=defaults | dict(os.environ) | {access.SERVER_KEY: key},
                umask=OTHERS,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                # Out of reach of Ctrl-C, so that it lives to record the interrupted run.
                start_new_session=True,
            )
        found = Server(f"{address}/api", process, log, key_file)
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


def _unset(defaults: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in defaults.items() if name not in os.environ}


def _past_proxies() -> dict[str, str]:
    """An institute's web proxy cannot reach this machine's loopback address."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return (
        {} if hosts == "*" else dict.fromkeys(["no_proxy", "NO_PROXY"], f"{hosts or 'localhost'},{LOOPBACK}")
    )


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)

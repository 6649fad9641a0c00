"""Recording a job in Prefect, on the lab's server or on one that lasts as long as the job.

Prefect reads its environment when it is imported, so it is imported only inside `server`.
"""

import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from filelock import FileLock

from crl_core.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

    from crlflow.execution import Outcome, Submit, Work

Value = TypeVar("Value")

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
# Errors reach the user as exceptions, so the libraries need not log them too. The user's own values win.
QUIET = {
    "PREFECT_LOGGING_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
}
# The first start migrates a database, which on a busy machine overruns Prefect's own limit of 20 s.
START_SECONDS = 300

# Prefect pickles the flow and its parameters for every task, and a body may hold a terminal.
_body: ContextVar[Callable[[], Any]] = ContextVar("body")


@contextmanager
def server(cache: Path) -> Iterator[None]:
    """Point Prefect, in this process and in those that it starts, at one server."""
    url = os.environ.get("PREFECT_API_URL")
    own = {} if url else {"PREFECT_HOME": str(cache / "prefect"), "PREFECT_SERVER_DATABASE_TIMEOUT": "60"}
    defaults = {name: value for name, value in (QUIET | own).items() if name not in os.environ}
    with ExitStack() as stack:
        stack.enter_context(_environment(defaults | NO_TELEMETRY | _past_proxies()))
        if url:
            stack.enter_context(_settings())
            _check_reachable(url)
        else:
            url = stack.enter_context(_embedded(Path(os.environ["PREFECT_HOME"])))
            # Without a URL, every Dask worker would start a server of its own.
            stack.enter_context(_environment({"PREFECT_API_URL": url, "PREFECT_API_KEY": ""}))
            stack.enter_context(_settings())
        yield


def run_flow(
    name: str,
    subject: str,
    body: "Callable[[Submit], Value]",
    perform: "Callable[[Work], Outcome[Any]]",
    client: "Client",
) -> Value:
    """Run `body` as a flow. What it submits becomes a task, which calls `perform` on a Dask worker."""
    from prefect import flow, task
    from prefect.cache_policies import NO_CACHE
    from prefect.events.worker import EventsWorker
    from prefect_dask import DaskTaskRunner

    def submit(label: str, work: "Work") -> "Outcome[Any]":
        # The store alone knows what is cached: Prefect's cache would outlive a deleted store.
        tracked = task(_track, name=label, task_run_name=label, cache_policy=NO_CACHE, persist_result=False)
        return tracked.submit(partial(perform, work)).result()

    token = _body.set(partial(body, submit))
    tracked_flow = flow(
        _run_body,
        name=f"crlflow-{name}",
        flow_run_name=re.sub(r"[{}]", "_", subject),
        task_runner=DaskTaskRunner(address=client.scheduler.address),
        persist_result=False,
    )
    try:
        return tracked_flow()
    finally:
        _body.reset(token)
        # Task states travel as events, which would be lost if the processes stopped now.
        if not isinstance(sys.exception(), KeyboardInterrupt):
            client.run(_send_events, on_error="ignore")
            EventsWorker.drain_all(timeout=10)


def _run_body() -> Any:
    return _body.get()()


def _track(work: "Work") -> Any:
    from prefect.states import Completed

    outcome = work()
    return Completed(name="Cached", data=outcome) if outcome.cached else outcome


def _send_events() -> None:
    if module := sys.modules.get("prefect.events.worker"):
        # Dask calls this inside its event loop, where Prefect would only return a coroutine.
        thread = threading.Thread(target=module.EventsWorker.drain_all, kwargs={"timeout": 10})
        thread.start()
        thread.join()


@contextmanager
def _embedded(home: Path) -> Iterator[str]:
    home.mkdir(parents=True, exist_ok=True)
    with _settings():
        from prefect.server.api.server import SubprocessASGIServer

        process = SubprocessASGIServer()
        try:
            # Two first starts would race to create the database.
            with FileLock(home / "start.lock"), _interrupts_blocked():
                process.start(timeout=START_SECONDS)
            yield process.api_url
        finally:
            process.stop()


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A process started here never hears Ctrl-C, so the server lives to record the interrupted run."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _past_proxies() -> dict[str, str]:
    """An institute's web proxy cannot reach this machine's loopback address."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return (
        {} if hosts == "*" else dict.fromkeys(["no_proxy", "NO_PROXY"], f"{hosts or 'localhost'},127.0.0.1")
    )


def _check_reachable(url: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise InputError(
                f"Cannot reach the Prefect server at {url} ({error}). "
                "Correct or unset PREFECT_API_URL, or pass --no-track."
            )


@contextmanager
def _settings() -> Iterator[None]:
    """Have Prefect read the environment again, in case it was imported earlier."""
    from prefect.context import SettingsContext, get_settings_context
    from prefect.settings import Settings

    with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
        yield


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

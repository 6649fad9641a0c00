"""Closing the records of killed runs, which Prefect would show as Running for ever."""

import socket
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient

HOST, PROCESS, BIRTH = "crlflow.host", "crlflow.process", "crlflow.process-start"
# Ten of Prefect's heartbeats. A process on another machine can only be judged by its silence.
SILENCE = timedelta(minutes=30)
MESSAGE = (
    "The process was killed, or its machine stopped. The same command goes on from the last finished stage."
)


def signature() -> dict[str, str]:
    """The labels by which a run's process can be found again."""
    process = psutil.Process()
    return {HOST: socket.gethostname(), PROCESS: str(process.pid), BIRTH: _birth(process)}


def close_abandoned(client: "SyncPrefectClient") -> None:
    """Mark as Crashed each run of crlflow whose process has gone, and its unfinished tasks."""
    from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
    from prefect.states import Crashed

    unfinished = FlowRunFilter(state={"type": {"any_": ["RUNNING", "CANCELLING"]}})
    ours = FlowFilter(name={"like_": "crlflow-"})
    for run in client.read_flow_runs(flow_filter=ours, flow_run_filter=unfinished):
        if _is_abandoned(client, run):
            for task in client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]})):
                if task.end_time is None:
                    client.set_task_run_state(task.id, Crashed(message=MESSAGE), force=True)
            client.set_flow_run_state(run.id, Crashed(message=MESSAGE), force=True)


def _is_abandoned(client: "SyncPrefectClient", run: Any) -> bool:
    if run.labels.get(HOST) == socket.gethostname():
        try:
            process = psutil.Process(int(run.labels[PROCESS]))
            return process.status() == psutil.STATUS_ZOMBIE or _birth(process) != run.labels[BIRTH]
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            # Another user's processes may be hidden.
            return not psutil.pid_exists(int(run.labels[PROCESS]))
    since = datetime.now(UTC) - SILENCE
    if run.state.timestamp > since:
        return False
    heard = {"occurred": {"since": since.isoformat()}, "resource": {"id": [f"prefect.flow-run.{run.id}"]}}
    return not client.request("POST", "/events/filter", json={"filter": heard, "limit": 1}).json()["events"]


def _birth(process: psutil.Process) -> str:
    """Tells a process from a later one with the same number. Counted from boot, as the clock may be reset."""
    return f"{process.create_time() - psutil.boot_time():.2f}"

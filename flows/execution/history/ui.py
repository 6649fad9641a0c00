"""Keeping the Prefect UI open on the history of runs."""

import time
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from crlflow.execution.history.access import sign_in_link
from crlflow.execution.history.crashes import close_abandoned
from crlflow.execution.history.server import Server, connected, server

# How soon a killed run is shown as Crashed.
WATCH_SECONDS = 15


def serve_ui(cache: Path, port: int, browser: bool, say: Callable[[str], None]) -> None:
    """Serve the UI until interrupted. The lab's server has a UI of its own, which is only opened."""
    with server(cache, lasting=True, port=port), connected() as found:
        say(found.invitation)
        if browser:
            webbrowser.open(sign_in_link(found.address, found.key_file) if found.key_file else found.address)
        while found.process:
            time.sleep(WATCH_SECONDS)
            look_after(found)


def look_after(found: Server) -> None:
    """Close killed runs, and raise if our own server has stopped. The lab's may be away for a while."""
    import httpx
    from prefect import get_client

    if found.process and found.process.poll() is not None:
        raise found.unreachable(f"status {found.process.returncode}")
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        close_abandoned(client)

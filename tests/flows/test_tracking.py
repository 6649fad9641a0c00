"""The real flow, on a real Prefect server and Dask worker processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

import crlflow
from crlflow.tracking import NO_TELEMETRY

COMMAND = Path(sys.executable).with_name("crlflow")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(ask, seconds=180):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if answer := ask():
                return answer
        except httpx.TransportError:
            pass
        time.sleep(0.5)
    raise TimeoutError


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    path = tmp_path_factory.mktemp("tracked") / "small {screen}.h5ad"
    crlflow.simulate("screen", n_programs=2, n_cells=150, n_controls=300, n_genes=100).write_h5ad(path)
    return path


@pytest.fixture
def server(tmp_path):
    port = str(free_port())
    start = ["-m", "uvicorn", "--factory", "prefect.server.api.server:create_app", "--host", "127.0.0.1"]
    environment = (
        os.environ | NO_TELEMETRY | {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_UI_ENABLED": "0"}
    )
    with subprocess.Popen(
        [sys.executable, *start, "--port", port, "--log-level", "error"], env=environment
    ) as process:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}/api/", trust_env=False, timeout=60) as api:
                eventually(lambda: api.get("health").is_success)
                yield api
        finally:
            process.kill()


def run(screen, folder, url):
    flags = ["--out", folder / "out", "--cache", folder / "cache", "--workers", "2", "--no-umap"]
    environment = os.environ | {"PREFECT_API_URL": url, "PREFECT_HOME": str(folder / "client")}
    return subprocess.run(
        [COMMAND, "run", screen, *flags], env=environment, capture_output=True, text=True, timeout=400
    )


def test_the_labs_server_records_every_stage(screen, server, stages, tmp_path):
    stages(screen, until="preprocess", cache=tmp_path / "cache")
    done = run(screen, tmp_path, str(server.base_url).rstrip("/"))
    assert done.returncode == 0, done.stderr

    names = [stage["name"] for stage in crlflow.Result(tmp_path / "out").summary["stages"]]
    assert {line.split()[0] for line in done.stderr.splitlines()} == {"starting", *names}
    expected = dict.fromkeys(names, "Completed") | {"ingest": "Cached", "preprocess": "Cached"}
    tasks = lambda: {task["name"]: task["state_name"] for task in server.post("task_runs/filter").json()}  # noqa: E731
    eventually(lambda: tasks() == expected, seconds=60)
    (flow,) = server.post("flow_runs/filter").json()
    assert (flow["name"], flow["state_name"]) == ("small _screen_.h5ad", "Completed")

    untracked = stages(screen)["report"].files
    for table in untracked.glob("*.csv"):
        assert table.read_bytes() == (tmp_path / "out" / table.name).read_bytes(), table.name


def test_a_server_that_is_down_is_named(screen, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = run(screen, tmp_path, f"http://127.0.0.1:{closed.getsockname()[1]}/api")
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("Error: Cannot reach the Prefect server")


def test_a_plain_script_behind_a_proxy_starts_its_own_server_and_stops_on_ctrl_c(screen, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import crlflow, signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job starts deaf to it
        "print('top')\n"
        f"crlflow.analyse({str(screen)!r}, cache='cache', workers=1, no_umap=True)"
    )
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment["http_proxy"] = f"http://127.0.0.1:{free_port()}"
    environment.pop("PREFECT_API_URL", None)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, script]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, **pipes) as process:
        assert any(line.startswith("effects") for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        family = [psutil.Process(process.pid), *children]
        addresses = {
            link.laddr.ip for member in family for link in member.net_connections() if link.status == "LISTEN"
        }
        os.killpg(process.pid, signal.SIGINT)
        out, error = process.communicate(timeout=120)
    assert addresses == {"127.0.0.1"}
    assert out == "top\n"
    assert "KeyboardInterrupt" in error
    assert "ConnectError" not in error
    eventually(lambda: all(not child.is_running() or child.status() == "zombie" for child in children), 30)

"""Real flows on a real Prefect server. One `crlflow ui` serves them all, since each start costs seconds."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import httpx
import psutil
import pytest

import crlflow

COMMAND = Path(sys.executable).with_name("crlflow")
# A flow of one task, which lasts until its standard input gives a line.
WAITING = """
import pathlib, sys
from crlflow import tracking
from crlflow.execution import Outcome
with tracking.server(pathlib.Path(sys.argv[1])):
    wait = lambda name, work: Outcome(input("waiting\\n"), False, 0)
    print(tracking.run_flow("test", sys.argv[2], lambda submit: submit("wait", None).value, wait))
"""


def eventually(ask, seconds=180):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if answer := ask():
            return answer
        time.sleep(1)
    raise TimeoutError


@contextmanager
def started(*command, **environment):
    """A process in a group of its own, with no Prefect settings or proxies but those given."""
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    kept = {name: value for name, value in kept.items() if not name.startswith("PREFECT_")}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        command, env=kept | environment, start_new_session=True, text=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def listening(members):
    return {
        link.laddr.ip for member in members for link in member.net_connections() if link.status == "LISTEN"
    }


def have_ended(members):
    return all(not member.is_running() or member.status() == "zombie" for member in members)


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    path = tmp_path_factory.mktemp("incoming") / "small {screen}.h5ad"
    crlflow.simulate("screen", n_programs=2, n_cells=150, n_controls=300, n_genes=100).write_h5ad(path)
    return path


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    cache = tmp_path_factory.mktemp("tracked")
    with started(COMMAND, "ui", "--cache", cache, "--port", "0", "--no-browser") as process:
        address = process.stdout.readline().removeprefix("Prefect UI: ").strip()
        assert address, process.stderr.read()
        with httpx.Client(base_url=f"{address}/api/", trust_env=False, timeout=60) as api:

            def find(kind, **filters):
                return api.post(f"{kind}/filter", json=filters).raise_for_status().json()

            def states(kind, run):
                found = find(kind, flow_runs={"name": {"any_": [run]}})
                return {item["name"]: item["state_name"] for item in found}

            as_the_labs = {"PREFECT_API_URL": f"{address}/api", "PREFECT_HOME": str(cache / "client")}
            yield SimpleNamespace(**locals())


def test_the_ui_is_served_on_loopback_and_to_no_other_site(ui):
    page = ui.api.get(ui.address, headers={"accept": "text/html"}, follow_redirects=True)
    assert "<title>Prefect" in page.text
    assert listening(family(ui.process)) == {"127.0.0.1"}
    assert (
        "access-control-allow-origin" not in ui.api.get("health", headers={"origin": "http://a.test"}).headers
    )


def test_a_scheduled_run_records_each_screen_and_stage_with_its_artifacts(
    ui, screen, stages, cache, tmp_path
):
    names = list(stages(screen))
    tokyo = ZoneInfo("Asia/Tokyo")
    hour = (datetime.now(tokyo).hour + 12) % 24
    when = ["--cron", f"30 {hour} * * *", "--timezone", "Asia/Tokyo", "--settle", "0"]
    flags = ["--out", tmp_path, "--cache", cache, "--no-umap", *when]
    with started(COMMAND, "schedule", screen.parent, *flags, **ui.as_the_labs) as process:
        (deployment,) = eventually(lambda: ui.find("deployments"))
        ours = {"id": {"any_": [deployment["id"]]}}
        planned = eventually(lambda: ui.find("flow_runs", deployments=ours))[0]
        at = datetime.fromisoformat(planned["expected_start_time"]).astimezone(tokyo)
        assert (at.hour, at.minute) == (hour, 30)
        # Its time is brought forward.
        due = {"type": "SCHEDULED", "state_details": {"scheduled_time": planned["created"]}}
        ui.api.post(f"flow_runs/{planned['id']}/set_state", json={"state": due, "force": True})
        assert any("Screens: 1 done" in line for line in process.stdout), process.stderr.read()
        eventually(lambda: ui.api.get(f"flow_runs/{planned['id']}").json()["state_name"] == "Completed")
        members = family(process)
        process.terminate()
        assert process.wait(60) == 143
    eventually(lambda: have_ended(members), 30)
    assert ui.find("deployments")[0]["paused"]

    assert ui.states("flow_runs", "small _screen_") == {"small _screen_": "Completed"}
    eventually(lambda: ui.states("task_runs", "small _screen_") == dict.fromkeys(names, "Cached"), 30)
    artifacts = ui.find("artifacts", flow_runs={"name": {"any_": ["small _screen_"]}})
    shown = {artifact["key"].rpartition("-")[2]: artifact["data"] for artifact in artifacts}
    assert shown.keys() == {"progress", "findings", "graph"}
    assert shown["progress"] == 100
    assert crlflow.Result(tmp_path / "small {screen}").summary["findings"]["effects"] in shown["findings"]


def test_a_plain_script_behind_a_proxy_shares_the_history_and_stops_on_ctrl_c(ui, screen, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import crlflow, signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job starts deaf to it
        "print('top')\n"
        f"crlflow.analyse({str(screen)!r}, cache={str(ui.cache)!r}, workers=1, no_umap=True)"
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with started(sys.executable, script, http_proxy=proxy) as process:
            assert any(line.startswith("preprocess") for line in process.stderr)
            members = family(process)
            assert listening(members) == {"127.0.0.1"}
            os.killpg(process.pid, signal.SIGINT)
            out, error = process.communicate(timeout=120)
    assert out == "top\n"
    assert "KeyboardInterrupt" in error
    assert "ConnectError" not in error
    eventually(lambda: have_ended(members), 30)
    assert ui.states("flow_runs", "small _screen_.h5ad") == {"small _screen_.h5ad": "Crashed"}
    assert ui.states("task_runs", "small _screen_.h5ad")["ingest"] == "Completed"


def test_a_killed_run_takes_its_server_along_and_does_not_stay_running(ui):
    with started(sys.executable, "-c", WAITING, ui.cache, "killed") as process:
        assert process.stdout.readline() == "waiting\n"
        eventually(lambda: ui.states("task_runs", "killed") == {"wait": "Running"})
        members = family(process)
        process.kill()
    eventually(lambda: have_ended(members), 30)
    eventually(lambda: ui.states("flow_runs", "killed") == {"killed": "Crashed"})
    assert ui.states("task_runs", "killed") == {"wait": "Crashed"}


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_a_server_that_does_not_answer_is_named(screen, tmp_path, monkeypatch, listens):
    monkeypatch.setattr("crlflow.history.server.ANSWER_SECONDS", 0.2)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "client"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if listens:
            deaf.listen()
        monkeypatch.setenv("PREFECT_API_URL", url := f"http://127.0.0.1:{deaf.getsockname()[1]}/api")
        with pytest.raises(crlflow.InputError, match=f"Cannot reach the Prefect server at {url}"):
            crlflow.analyse(screen, cache=tmp_path, progress=False)


def test_last_a_server_that_is_lost_in_mid_run_does_not_cost_the_result(ui):
    with started(sys.executable, "-c", WAITING, ui.cache, "lost", **ui.as_the_labs) as process:
        assert process.stdout.readline() == "waiting\n"
        family(ui.process)[1].kill()
        out, error = process.communicate("the result\n", timeout=90)
    assert (process.returncode, out) == (0, "the result\n")
    assert "was lost during the run" in error
    assert ui.process.wait(60) == 1
    assert "has stopped" in ui.process.stderr.read()

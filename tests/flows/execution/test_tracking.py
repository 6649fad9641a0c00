"""Real flows on real Prefect servers. One `crlflow ui` shows them all, and stands in for the lab's server."""

import base64
import json
import os
import re
import shutil
import signal
import socket
import time
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import fault_rig
import forks
import httpx
import psutil
import pytest
import tracking_rig as rig
from forks import Child, fails, has_ended, succeeds
from webhook import Webhook

import crlflow
from crlflow.execution.history import crashes
from crlflow.execution.history.server import NO_BLOCKS
from crlflow.pipeline import CELL_STAGES, STAGES

# Each question costs the server some work.
eventually = partial(forks.eventually, pause=1)
SCREEN = "incoming/small {screen}.h5ad"
USUAL = ["--cache", "cache", "--no-umap", "--workers", 1]


class Facility:
    """A folder with a screen and its cache, the processes that were started in it, and their history."""

    def __init__(self, home):
        self.home, self.cache, self.children, self.numbers = home, home / "cache", [], count()

    def start(self, target, *faults, forked=True, **environment):
        environment["XDG_STATE_HOME"] = str(self.home / "state")
        faults = [partial(rig.environment, environment), *[rig.forked_server] * forked, *faults]
        self.children.append(Child(self.home / f"{next(self.numbers)}.log", self.home, target, faults))
        return self.children[-1]

    def command(self, *words, faults=(), **environment):
        return self.start(partial(fault_rig.command, *words), *faults, **environment)

    def open_ui(self):
        self.link = self.home / "link"
        self.ui = self.command(
            "ui", "--cache", "cache", "--port", 0, faults=[partial(rig.browser, self.link)]
        )
        self.address = self.ui.says("Prefect UI: ")
        self.key_file = Path(self.ui.says("Its password is in "))
        self.key = self.key_file.read_text()
        self.name, self.password = pair = tuple(self.key.split(":"))
        self.api = httpx.Client(base_url=f"{self.address}/api/", auth=pair, trust_env=False, timeout=60)
        self.as_the_labs = {"PREFECT_API_URL": f"{self.address}/api", "PREFECT_HOME": str(self.home / "own")}

    def find(self, kind, **filters):
        return self.api.post(f"{kind}/filter", json=filters).raise_for_status().json()

    def states(self, kind, run):
        found = self.find(kind, flow_runs={"name": {"any_": [run]}})
        return {item["name"]: item["state_name"] for item in found}

    def runs(self, name):
        return self.find("flow_runs", flow_runs={"name": {"any_": [name]}})

    def logged(self, run):
        lines = self.find("logs", logs={"flow_run_id": {"any_": [run["id"]]}})
        return "\n".join(line["message"] for line in lines)

    def delete(self, run):
        (found,) = self.find("flow_runs", flow_runs={"name": {"any_": [run]}})
        # While another server writes to the same history, this one answers 503.
        eventually(lambda: self.api.delete(f"flow_runs/{found['id']}").is_success)

    def forget(self, stage):
        for store in self.cache.glob(f"stores/{stage}-*"):
            shutil.rmtree(store)

    def tables(self, out):
        return {table.name: table.read_bytes() for table in (self.home / out).glob("*.csv")}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Facility(tmp_path_factory.mktemp("tracked"))
    (lab.home / "incoming").mkdir()
    with forks.warmed(rig, PREFECT_HOME=str(lab.home / "own"), **rig.AT_IMPORT):
        try:
            succeeds(lab.start(partial(rig.write_screen, SCREEN)))
            succeeds(lab.command("run", SCREEN, "--out", "untracked", "--no-track", *USUAL))
            lab.open_ui()
            with lab.api:
                yield lab
        finally:
            for child in lab.children:
                child.end()


def listening(child):
    members = [psutil.Process(child.pid), *child.family()]
    return {
        link.laddr.ip for member in members for link in member.net_connections() if link.status == "LISTEN"
    }


def server_of(child):
    """Of a command's children, only the server has left its session."""
    (found,) = [member for member in child.family() if os.getsid(member.pid) == member.pid]
    return found


def test_the_ui_is_served_on_loopback_and_to_no_other_site(lab):
    page = lab.api.get(lab.address, headers={"accept": "text/html"}, follow_redirects=True)
    assert "<title>Prefect" in page.text
    assert listening(lab.ui) == {"127.0.0.1"}
    foreign = lab.api.get("health", headers={"origin": "http://a.test"})
    assert "access-control-allow-origin" not in foreign.headers


def test_the_server_answers_only_with_its_key_which_only_the_owner_can_read(lab):
    for auth in (None, (lab.name, "another")):
        assert lab.api.post("flow_runs/filter", auth=auth).status_code == 401
    assert lab.api.post("flow_runs/filter").status_code == 200
    page = Path(eventually(lambda: lab.link.exists() and lab.link.read_text()).removeprefix("file://"))
    target, _, token = re.search('url=(.*)"', page.read_text())[1].partition("#")
    assert base64.b64decode(token).decode() == lab.key
    assert "prefect-password" in lab.api.get(target, auth=None).text
    for path in (lab.key_file, page, lab.cache, lab.cache / "prefect" / "prefect.db"):
        assert not path.stat().st_mode & 0o077
    assert lab.password not in lab.ui.log.read_text()


@pytest.fixture(scope="module")
def night(lab):
    """A schedule meets a good screen and one with a wrong setting. That is mended, and Retry is pressed."""
    shutil.copy(lab.home / SCREEN, lab.home / "incoming" / "wrong.h5ad")
    own, tokyo = lab.home / "incoming" / "wrong.toml", ZoneInfo("Asia/Tokyo")
    own.write_text('control = "NT"')
    hour = (datetime.now(tokyo).hour + 12) % 24
    flags = [
        "--cron",
        f"30 {hour} * * *",
        "--timezone",
        "Asia/Tokyo",
        "--settle",
        0,
        "--config",
        "night.toml",
    ]
    environment = lab.as_the_labs | {"PREFECT_RUNNER_POLL_FREQUENCY": "2"}

    def ended(state):
        """The batch's run, once it has been given this state and has come to an end."""
        url = f"flow_runs/{planned['id']}"
        lab.api.post(f"{url}/set_state", json={"state": state, "force": True}).raise_for_status()
        eventually(lambda: lab.api.get(url).json()["state_type"] in ("COMPLETED", "FAILED", "CRASHED"))
        return lab.api.get(url).json()

    with Webhook() as hook:
        (lab.home / "night.toml").write_text(f'[notify]\nwebhook = "{hook.url}"')
        child = lab.command("schedule", "incoming", "--out", "scheduled", *USUAL, *flags, **environment)
        (deployment,) = eventually(lambda: lab.find("deployments"))
        planned = eventually(lambda: lab.find("flow_runs", deployments={"id": {"any_": [deployment["id"]]}}))[
            0
        ]
        at = datetime.fromisoformat(planned["expected_start_time"]).astimezone(tokyo)
        assert (at.hour, at.minute) == (hour, 30)
        # Its time is brought forward.
        first = ended({"type": "SCHEDULED", "state_details": {"scheduled_time": planned["created"]}})
        own.write_text('control = "control"')
        # What the UI's button sends.
        retried = ended({"type": "SCHEDULED", "name": "AwaitingRetry", "message": "Retry from the UI"})
        family = child.family()
        for _ in range(2):  # as `timeout` does
            os.kill(child.pid, signal.SIGTERM)
            time.sleep(0.005)
        status, printed = child.wait()
    return SimpleNamespace(
        hook=hook, first=first, retried=retried, family=family, status=status, printed=printed
    )


def test_a_failed_screen_gets_one_notice_a_good_one_none_and_a_retry_mends_it(lab, night):
    assert (night.first["state_type"], night.retried["state_name"]) == ("FAILED", "Completed")
    assert night.first["name"] == night.retried["name"]
    (notice,) = night.hook.texts
    assert notice.startswith("crlflow: `wrong` failed") and "NT" in notice
    assert str(lab.home / "scheduled" / "index.html") in notice
    assert f"{lab.address}/runs/flow-run/{night.first['id']}" in notice

    assert len(lab.runs("small _screen_")) == 1
    runs = {run["state_name"]: run for run in lab.runs("wrong")}
    assert {state: run["parameters"]["control"] for state, run in runs.items()} == {
        "Failed": "NT",
        "Completed": "control",
    }
    assert len({run["parent_task_run_id"] for run in [*runs.values(), *lab.runs("small _screen_")]}) == 3
    entry = json.loads((lab.home / "scheduled" / "index.json").read_text())["screens"][1]
    (failure,) = entry["failures"]
    assert entry["status"] == "done" and failure["mended"] and "NT" in failure["message"]
    assert failure["message"] in lab.logged(runs["Failed"])
    assert failure["message"] in lab.logged(night.retried)
    logged = lab.logged(runs["Completed"])
    assert "ingest took" in logged and f"Report: {lab.home}/scheduled/wrong/report.html" in logged


def test_the_webhooks_address_is_kept_nowhere(lab, night):
    kept = [file for name in ("scheduled", "own", "cache") for file in (lab.home / name).rglob("*")]
    assert not any(Webhook.KEY.encode() in file.read_bytes() for file in kept if file.is_file())
    assert Webhook.KEY not in night.printed


def test_a_scheduled_run_records_each_screen_and_stage_with_its_artifacts(lab, night):
    assert "Screens: 1 done, 1 failed" in night.printed and "Screens: 1 unchanged, 1 done" in night.printed
    assert night.status == 143
    assert "Beginning flow run" not in night.printed
    eventually(lambda: all(map(has_ended, night.family)), 30)
    assert lab.find("deployments")[0]["paused"]

    assert lab.states("flow_runs", "small _screen_") == {"small _screen_": "Completed"}
    cached = dict.fromkeys([name for name in STAGES if name not in CELL_STAGES], "Cached")
    eventually(lambda: lab.states("task_runs", "small _screen_") == cached, 30)
    artifacts = lab.find("artifacts", flow_runs={"name": {"any_": ["small _screen_"]}})
    shown = {artifact["key"].rpartition("-")[2]: artifact["data"] for artifact in artifacts}
    assert shown.keys() == {"progress", "findings", "graph"}
    assert shown["progress"] == 100
    summary = crlflow.Result(lab.home / "scheduled" / "small {screen}").summary
    assert summary["findings"]["effects"] in shown["findings"]


def test_no_run_of_a_batch_is_completed_while_a_screen_is_failed_or_unreadable(lab):
    with Webhook() as hook:
        printed = succeeds(lab.start(partial(rig.troubled_nights, hook.url), **lab.as_the_labs))
    assert re.findall("ended: (.*)", printed) == [
        *["FAILED Failed"] * 3,
        "CANCELLED Skipped",
        "COMPLETED Cached",
        *["FAILED Failed"] * 2,
    ]
    assert [text.split("`")[1] for text in hook.texts] == ["typo", "seurat.rds", "batch troubled"]
    (refused,) = lab.runs("typo")
    assert "Did you mean 'control'" in lab.logged(refused)
    assert refused["parameters"]["own_settings"] == "typo.toml"


def test_a_saved_block_is_checked_at_the_start_and_then_told(lab):
    def run():
        return lab.command("run", "lost.h5ad", "--out", "out", "--config", "block.toml", **lab.as_the_labs)

    (lab.home / "block.toml").write_text('cache = "cache"\n[notify]\nblock = "custom-webhook/lab"')
    fails(run(), 2, "has no block 'custom-webhook/lab'")
    with Webhook() as hook:
        succeeds(lab.start(partial(rig.save_block, lab.cache, hook.url), **lab.as_the_labs))
        fails(run(), 2, "There is no file")
        killed = lab.start(partial(rig.killed_with, "block.toml"), **lab.as_the_labs)
        assert killed.wait()[0] == -signal.SIGKILL
        eventually(lambda: len(hook.texts) == 2)
    assert "There is no file" in hook.texts[0] and "was killed" in hook.texts[1]


def test_a_plain_script_behind_a_proxy_shares_the_history_and_stops_on_ctrl_c(lab):
    """The one test whose server and worker are new Pythons, as users' are."""
    script = lab.home / "script.py"
    script.write_text(
        "import crlflow, signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job starts deaf to it
        "print('the top', flush=True)\n"
        f"crlflow.analyse({SCREEN!r}, cache='cache', workers=1, no_umap=True, seed=1)"
    )
    lab.forget("ingest")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        child = lab.start(partial(rig.script, script), forked=False, http_proxy=proxy)
        child.says("ingest")
        family = child.family()
        assert listening(child) == {"127.0.0.1"}
        child.says("evaluate")
        os.killpg(child.pid, signal.SIGINT)
        _, printed = child.wait()
    assert printed.count("the top") == 1
    assert "KeyboardInterrupt" in printed
    assert "ConnectError" not in printed
    eventually(lambda: all(map(has_ended, family)), 30)
    assert lab.states("flow_runs", "small _screen_.h5ad") == {"small _screen_.h5ad": "Crashed"}
    assert lab.states("task_runs", "small _screen_.h5ad")["ingest"] == "Completed"


def test_a_killed_run_takes_its_server_along_and_does_not_stay_running(lab):
    child = lab.start(partial(rig.waiting_flow, lab.cache, "killed"))
    child.says("waiting")
    eventually(lambda: lab.states("task_runs", "killed") == {"wait": "Running"})
    server = server_of(child)
    os.kill(child.pid, signal.SIGKILL)
    eventually(lambda: has_ended(server), 30)
    eventually(lambda: lab.states("flow_runs", "killed") == {"killed": "Crashed"})
    assert lab.states("task_runs", "killed") == {"wait": "Crashed"}


def test_a_run_with_another_cache_finds_the_key_and_one_with_a_wrong_key_is_told(lab):
    (lab.home / "elsewhere").write_text("the result")
    flow = partial(rig.waiting_flow, lab.home / "another cache", "elsewhere")
    succeeds(lab.start(flow, **lab.as_the_labs))
    assert lab.states("flow_runs", "elsewhere") == {"elsewhere": "Completed"}
    lab.forget("report")
    wrong = lab.as_the_labs | {"PREFECT_API_AUTH_STRING": "a:b"}
    fails(lab.command("run", SCREEN, "--out", "out", *USUAL, **wrong), 2, "Set PREFECT_API_AUTH_STRING")


@pytest.mark.parametrize("is_right", [True, False])
def test_a_password_in_the_address_is_used_and_neither_shown_nor_kept(lab, is_right):
    lab.forget("report")
    password = lab.password if is_right else "mistyped"
    url = f"{lab.address}/api".replace("//", f"//{lab.name}:{password}@")
    given = lab.as_the_labs | {"PREFECT_API_URL": url}
    status, printed = lab.command("run", SCREEN, "--out", "out", *USUAL, **given).wait()
    assert status == (0 if is_right else 2), printed
    assert password not in printed
    kept = [file for name in ("out/*", "own/*", "cache/prefect/*") for file in lab.home.glob(name)]
    assert not any(password.encode() in file.read_bytes() for file in kept if file.is_file())


def test_the_active_profile_names_the_server_unless_the_environment_does(lab):
    home = lab.home / "profiled"
    home.mkdir()
    (home / "profiles.toml").write_text(
        f'active = "lab"\n[profiles.lab]\nPREFECT_API_URL = "{lab.address}/api"\n'
        f'PREFECT_API_AUTH_STRING = "{lab.key}"\n[profiles.old]\nPREFECT_API_URL = "{lab.address}/api"\n'
        'PREFECT_API_AUTH_STRING = "a:b"'
    )

    def run(name, **environment):
        lab.forget("report")
        screen = shutil.copy(lab.home / SCREEN, lab.home / name)
        return lab.command(
            "run", screen, "--out", Path(name).stem, *USUAL, PREFECT_HOME=str(home), **environment
        )

    assert f"recorded at {lab.address}" in succeeds(run("active.h5ad"))
    assert lab.states("flow_runs", "active.h5ad") == {"active.h5ad": "Completed"}
    assert not (home / "prefect.db").exists()
    fails(run("old.h5ad", PREFECT_PROFILE="old"), 2, "wants a key")
    succeeds(run("apart.h5ad", PREFECT_API_URL=""))
    assert lab.states("flow_runs", "apart.h5ad") == {}
    assert (home / "prefect.db").exists()


def test_inside_the_users_flow_each_analysis_is_a_subflow_on_their_server(lab):
    screen = shutil.copy(lab.home / SCREEN, lab.home / "hosted.h5ad")
    theirs = lab.as_the_labs | {"PREFECT_API_AUTH_STRING": lab.key}
    succeeds(lab.start(partial(rig.users_flow, screen, "theirs"), rig.settings_read_again, **theirs))
    (parent,) = lab.find("flow_runs", flow_runs={"name": {"any_": ["theirs"]}})
    children = lab.find("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [parent["id"]]}})
    assert [(run["name"], run["state_name"]) for run in children] == [("hosted.h5ad", "Completed")] * 4
    assert not any(shown["key"] for shown in lab.find("artifacts", flow_runs={"name": {"any_": ["theirs"]}}))


def test_a_users_flow_with_no_server_named_shares_its_temporary_one(lab):
    flow = partial(
        rig.users_flow_on_a_temporary_server, shutil.copy(lab.home / SCREEN, lab.home / "guest.h5ad")
    )
    # A history that exists already, and no blocks, spare it most of its start.
    quick = NO_BLOCKS | {"PREFECT_HOME": str(lab.cache / "prefect")}
    patient = {"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": str(forks.PATIENCE)}
    succeeds(lab.start(flow, rig.settings_read_again, **quick, **patient))
    assert not (lab.home / "unrecorded" / "prefect").exists()


def test_the_sweep_closes_only_runs_that_it_can_see_to_be_ours_and_dead(lab):
    alive = crashes.signature()
    dead = {"ours": {}, "number reused": alive | {crashes.BIRTH: "-10"}}
    others = {label: {label: "another"} for label in (crashes.HOST, crashes.USER, crashes.SYSTEM)}
    others |= {"alive": alive, "another program's": None}
    succeeds(lab.start(partial(rig.sweep_among, lab.cache, dead | others), **lab.as_the_labs))
    found = {name: lab.states("flow_runs", name)[name] for name in dead | others}
    assert found == dict.fromkeys(dead, "Crashed") | dict.fromkeys(others, "Running")


def test_deleting_a_running_analysis_does_not_cost_the_result(lab):
    lab.forget("report")
    gate = fault_rig.Gate(lab.home / "gate-deleted", "report")
    screen = shutil.copy(lab.home / SCREEN, lab.home / "deleted.h5ad")
    child = lab.command("run", screen, "--out", "deleted", *USUAL, faults=[gate])
    gate.held()
    port = next(link.laddr.port for link in server_of(child).net_connections() if link.status == "LISTEN")
    assert lab.api.post(f"http://127.0.0.1:{port}/api/flow_runs/filter", auth=None).status_code == 401
    lab.delete("deleted.h5ad")
    gate.open()
    assert "was deleted" in succeeds(child)
    assert lab.tables("deleted") == lab.tables("untracked")


def test_deleting_a_running_batch_does_not_cost_its_later_screens(lab):
    child = lab.start(partial(rig.batch_of_two, lab.cache, "first"), **lab.as_the_labs)
    child.says("waiting")
    lab.delete("batch of first")
    (lab.home / "first").write_text("the first result")
    printed = succeeds(child)
    assert "the first result" in printed
    assert "the later result" in printed


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_a_server_that_does_not_answer_is_named(lab, listens):
    lab.forget("report")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if listens:
            deaf.listen()
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/api"
        wrong = lab.as_the_labs | {"PREFECT_API_URL": url}
        child = lab.command("run", SCREEN, "--out", "out", *USUAL, faults=[rig.impatient], **wrong)
        fails(child, 2, f"Cannot reach the Prefect server at {url}")


def test_a_history_on_a_full_disk_is_named(lab):
    lab.forget("report")
    history = lab.home / "full"
    history.mkdir()
    (history / "prefect.db").touch()
    full = partial(rig.forked_server, partial(fault_rig.files_limited, 1000))
    child = lab.command("run", SCREEN, "--out", "out", *USUAL, faults=[full], PREFECT_HOME=str(history))
    fails(child, 1, "disk I/O error). Make room if its disk is full")


def test_a_history_on_a_disk_without_locks_is_named(lab):
    lab.forget("report")
    history = lab.home / "lockless"
    faults = [partial(rig.forked_server, rig.without_locks)]
    child = lab.command("run", SCREEN, "--out", "out", *USUAL, faults=faults, PREFECT_HOME=str(history))
    fails(child, 1, f"{history} has no file locks. SQLite needs them: set PREFECT_HOME")
    assert "Make room" not in child.log.read_text()


def test_a_server_that_freezes_in_mid_run_does_not_cost_the_result(lab):
    lab.forget("report")
    gate = fault_rig.Gate(lab.home / "gate", "report")
    faults = [gate, rig.impatient, partial(rig.hasty_after, gate.folder / "open")]
    child = lab.command(
        "run",
        shutil.copy(lab.home / SCREEN, lab.home / "frozen.h5ad"),
        "--out",
        "frozen",
        *USUAL,
        faults=faults,
    )
    gate.held()
    eventually(lambda: lab.states("task_runs", "frozen.h5ad").get("report") == "Running")
    server = server_of(child)
    server.suspend()
    gate.open()
    assert "was lost during the run" in succeeds(child)
    assert has_ended(server)
    assert lab.tables("frozen") == lab.tables("untracked")


@pytest.mark.parametrize("fault", ["full", "killed"])
def test_last_a_server_that_is_lost_in_mid_run_does_not_cost_the_result(lab, fault):
    if fault == "full" and not psutil.LINUX:
        pytest.skip("only Linux can limit another process's files")
    child = lab.start(partial(rig.waiting_flow, lab.cache, f"lost-{fault}"), **lab.as_the_labs)
    child.says("waiting")
    server = server_of(lab.ui)
    if fault == "full":
        limits = server.rlimit(psutil.RLIMIT_FSIZE)
        server.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
    else:
        server.kill()
    (lab.home / f"lost-{fault}").write_text("the result")
    printed = succeeds(child)
    assert "the result\n" in printed
    assert "was lost during the run" in printed
    if fault == "full":
        server.rlimit(psutil.RLIMIT_FSIZE, limits)
    else:
        fails(lab.ui, 1, "has stopped")

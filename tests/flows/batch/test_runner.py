"""Batches of real screens, on one real worker process that all these tests share."""

import json
import os
import shutil
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import numpy as np
import psutil
import pytest
from anndata import AnnData, read_h5ad
from typer.testing import CliRunner
from webhook import Webhook

import crlflow
from crlflow.batch import runner, screens
from crlflow.batch.index import now
from crlflow.batch.jobs import Batch
from crlflow.batch.runner import Busy, opened
from crlflow.cli.commands import application
from crlflow.execution.execute import shared
from crlflow.execution.work import Watcher


@pytest.fixture(scope="module", autouse=True)
def one_cluster():
    with shared(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "shared", nullcontext)
        yield


@pytest.fixture
def folder(tmp_path):
    """A watched folder with one condition summary, the quickest kind of screen."""
    names = ["control", *"ABCDEF"]
    values = np.random.default_rng(0).gamma(4, 0.3, (len(names), 60)).astype("float32")
    (tmp_path / "in").mkdir()
    AnnData(values, obs={"perturbation": names}).write_h5ad(tmp_path / "in" / "good.h5ad")
    return tmp_path / "in"


@pytest.fixture
def tick(folder, cache):
    """Run the folder's batch, and give the entries by name."""

    def run(scheduled=True, settle=0, watcher=None, retry=False, **flags):
        flags = {"cache": cache, "no_track": True, "workers": 1} | flags
        with opened(Batch(folder, folder / "results", None, flags, settle), scheduled, retry) as batch:
            batch.work(watcher or Watcher())
            return {entry.name: entry for entry in batch.index.screens}

    return run


class Hook(Watcher):
    """Calls `action` as the first stage starts."""

    def __init__(self, action):
        self.actions = [action]

    def started(self, name):
        if self.actions:
            self.actions.pop()()


def test_one_failure_does_not_stop_the_rest_and_the_index_lists_each(folder, cache, tmp_path):
    sheet, out = folder / "sheet.csv", tmp_path / "out"
    command = ["batch", sheet, "--out", out, "--cache", cache, "--no-track", "--workers", 1, "--settle", 0]
    invoke = lambda: CliRunner().invoke(application(["batch"]), list(map(str, command)))  # noqa: E731
    good = "<i>50% & #1,good.h5ad,0.05\n"
    sheet.write_text(f"name,input,fdr\nlost,<script>.h5ad,\n../up,good.h5ad,\n{good}")
    done = invoke()
    assert done.exit_code == 1, done.output
    assert "Screens: 2 failed, 1 done" in done.stdout
    assert crlflow.Result(out / "<i>50% & #1").summary["settings"]["fdr"] == 0.05
    assert not (tmp_path / "up").exists()

    twin, page = json.loads((out / "index.json").read_text()), (out / "index.html").read_text()
    assert twin["format_version"] == 1
    assert [entry["status"] for entry in twin["screens"]] == ["failed", "failed", "done"]
    assert "There is no file" in twin["screens"][0]["message"]
    assert "<script>" not in page and "<i>" not in page
    assert 'href="./%3Ci%3E50%25%20%26%20%231/report.html"' in page

    sheet.write_text(f"name,input,fdr\n{good}")
    done = invoke()
    assert (done.exit_code, "1 unchanged" in done.stdout) == (0, True)


def test_only_what_has_changed_is_analysed_even_without_the_cache(folder, tick, tmp_path):
    assert tick()["good"].outcome == "done"
    (folder / "good.h5ad").touch()
    assert tick(cache=tmp_path / "empty")["good"].outcome == "unchanged"
    assert not (tmp_path / "empty" / "stores").exists()

    (folder / "results" / "good" / "genes.csv").unlink()
    assert tick()["good"].outcome == "done"
    assert tick(fdr=0.05)["good"].outcome == "done"
    (folder / "good.h5ad").write_text("replaced")
    assert tick(fdr=0.05)["good"].outcome == "failed"
    assert "from an earlier input" in (folder / "results" / "index.html").read_text()
    (folder / "good.h5ad").unlink()
    assert tick()["good"].outcome == "kept"


def test_results_from_a_crlflow_that_wrote_fewer_files_are_brought_up_to_date(tick, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(screens, "RESULT_FILES", screens.RESULT_FILES[1:])
        tick()
    assert [tick()["good"].outcome for _ in range(2)] == ["done", "unchanged"]


def test_a_schedule_tries_a_broken_screen_ever_more_rarely(folder, tick, monkeypatch):
    (folder / "good.h5ad").rename(folder.parent / "good.h5ad")
    (folder / "a.h5ad").write_text("not HDF5")
    attempts = []
    for hours in (0, 0.9, 1.1, 4, 5.2):
        monkeypatch.setattr(screens, "now", lambda hours=hours: now() + timedelta(hours=hours))
        attempts.append(tick()["a"].attempts)
    assert attempts == [1, 1, 2, 2, 3]
    assert tick(scheduled=False)["a"].attempts == 4
    shutil.copy(folder.parent / "good.h5ad", folder / "a.h5ad")
    assert tick()["a"].outcome == "done"


def test_a_copy_in_progress_is_left_for_the_next_time(folder, tick):
    path = folder / "good.h5ad"
    os.utime(path, (0, 0))
    assert "less than 60 s ago" in tick(settle=60)["good"].message
    if psutil.LINUX:
        with path.open("ab"):
            assert "open for writing" in tick()["good"].message
    assert (
        tick(watcher=Hook(lambda: path.write_bytes(path.read_bytes() + b"more")))["good"].status == "waiting"
    )
    assert tick()["good"].outcome == "done"


def test_a_batch_that_was_killed_in_a_screen_does_not_walk_into_it_again(folder, tick, tmp_path):
    twin = folder / "results" / "index.json"
    tick(watcher=Hook(lambda: shutil.copy(twin, tmp_path / "as it was")))
    shutil.copy(tmp_path / "as it was", twin)
    assert tick()["good"].message == screens.KILLED


def test_an_interrupt_in_disguise_stops_the_batch(folder, tick):
    def interrupt():
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt as error:
            raise RuntimeError from error

    with pytest.raises(KeyboardInterrupt):
        tick(watcher=Hook(interrupt))
    assert json.loads((folder / "results" / "index.json").read_text())["screens"][0]["status"] == "pending"


@pytest.mark.skipif(not psutil.LINUX, reason="other systems refuse such names")
def test_a_name_that_is_not_utf_8_does_not_stop_the_batch(folder, tick):
    for name in (b"caf\xe9.h5ad", b"r\xe9sum\xe9.doc"):
        (folder / os.fsdecode(name)).write_text("not HDF5")
    for _ in range(2):
        assert {name: entry.status for name, entry in tick().items()} == {"caf?": "failed", "good": "done"}


def test_two_batches_never_share_a_folder(folder, cache, tick):
    with opened(Batch(folder, folder / "results", None, {"cache": cache}), True), pytest.raises(Busy):
        tick()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("index.html", "ours", "would be replaced"), ("index.json", '{"format_version": 2}', "newer crlflow")],
)
def test_an_index_that_is_not_ours_is_kept(folder, tick, name, text, message):
    (folder / "results").mkdir()
    (folder / "results" / name).write_text(text)
    with pytest.raises(crlflow.InputError, match=message):
        tick()
    assert (folder / "results" / name).read_text() == text


def test_a_changed_input_replaces_its_results_and_another_of_its_name_does_not(folder, tick):
    first, data = tick()["good"].key, read_h5ad(folder / "good.h5ad")
    data.X[1] *= 2
    data.write_h5ad(folder / "good.h5ad")
    second = tick()["good"].key
    assert second != first
    (folder / "good.h5ad").rename(folder / "good.h5")
    assert "another input" in tick()["good"].message
    assert crlflow.Result(folder / "results" / "good").summary["key"] == second
    assert tick(overwrite=True)["good"].outcome == "done"
    assert tick()["good"].outcome == "unchanged"


def test_an_edited_page_is_replaced_only_when_told(folder, tick):
    tick()
    page = folder / "results" / "index.html"
    page.write_text(page.read_text().replace("<h1>", "<h1>Mine"))
    with pytest.raises(crlflow.InputError, match="has been changed"):
        tick()
    assert tick(overwrite=True)["good"].outcome == "unchanged"
    assert "Mine" not in page.read_text()


def test_the_index_shows_no_folder_of_the_machine(folder, cache, tmp_path):
    sheet = shutil.move(folder, tmp_path / "my lab") / "sheet.csv"
    rows = f"good,good.h5ad,\nlost,{tmp_path}/an other/x.h5ad,\nwrong,good.h5ad,{tmp_path}/lost.toml\n"
    sheet.write_text(f"name,input,config\n{rows}")
    for new in (True, False):
        flags = {"cache": cache, "no_track": True, "workers": 1}
        with opened(Batch(sheet, tmp_path / "out", None, flags, 0), True) as batch:
            batch.work(Watcher())
        assert [entry.new for entry in batch.index.screens] == [new] * 3
    for file in (tmp_path / "out").glob("index.*"):
        assert not any(word in file.read_text() for word in (str(tmp_path.parent), "other/")), file
    good, lost, _ = json.loads((tmp_path / "out" / "index.json").read_text())["screens"]
    assert good["inputs"] == ["good.h5ad"]
    assert lost["message"].startswith("There is no file or folder x.h5ad.")


def test_a_table_that_ends_within_a_line_waits_for_its_copy_to_go_on(folder, tick, monkeypatch):
    data = read_h5ad(folder / "good.h5ad")
    (folder / "table.csv").write_text(data.obs.join(data.to_df().add_prefix("G")).to_csv(index=False)[:-3])
    monkeypatch.setattr(screens, "_quiet_seconds", lambda _: 120)
    assert tick(settle=60)["table"].status == "waiting"
    assert not (folder / "results" / "table").exists()
    monkeypatch.setattr(screens, "_quiet_seconds", lambda _: 3700)
    assert tick(settle=60)["table"].status == "done"


def test_a_batch_by_hand_takes_a_table_without_a_last_line_break(folder, tick):
    data = read_h5ad(folder / "good.h5ad")
    (folder / "table.csv").write_text(
        data.obs.join(data.to_df().add_prefix("G")).to_csv(index=False).rstrip()
    )
    assert tick(scheduled=False, settle=1)["table"].status == "done"


def test_a_screens_own_settings_apply_to_it_alone_and_an_edit_runs_it_again(folder, tick):
    shutil.copy(folder / "good.h5ad", folder / "other.h5ad")
    tick(fdr=0.02)
    (folder / "good.toml").write_text("fdr = 0.05")
    assert {name: entry.outcome for name, entry in tick(fdr=0.02).items()} == {
        "good": "done",
        "other": "unchanged",
    }
    rates = [
        crlflow.Result(folder / "results" / name).summary["settings"]["fdr"] for name in ("good", "other")
    ]
    assert rates == [0.05, 0.02]
    assert "with good.toml" in (folder / "results" / "index.html").read_text()


def test_a_failure_is_told_once_and_again_only_when_it_is_a_new_one(folder, tick):
    screen = folder / "good.h5ad"
    whole = screen.read_bytes()
    with Webhook() as hook:
        night = partial(tick, notify={"webhook": hook.url})
        tick()
        assert (night()["good"].outcome, hook.texts) == ("unchanged", [])
        screen.write_text("not HDF5")
        for scheduled in (True, True, False):
            assert night(scheduled)["good"].status == "failed"
        assert len(hook.texts) == 1 and "Cannot read good.h5ad" in hook.texts[0]
        screen.write_bytes(whole)
        # The same mistake, made again after it was mended.
        for text in ("fdr = 2", "fdr = 2", "", "fdr = 2"):
            (folder / "good.toml").write_text(text)
            entry = night()["good"]
        assert len(hook.texts) == 3
    assert [bool(failure.mended) for failure in entry.failures] == [True, True, False]
    assert "Earlier failures: 2" in (folder / "results" / "index.html").read_text()


def test_a_notice_that_is_not_delivered_is_said_and_sent_with_the_next_batch(folder, tick, capsys):
    (folder / "bad.h5ad").write_text("not HDF5")
    with Webhook(status=503) as hook:
        entries = tick(notify={"webhook": hook.url})
        assert (entries["bad"].status, entries["good"].status) == ("failed", "done")
        assert "The notice about bad was not delivered. The answer was HTTP 503" in capsys.readouterr().err
        hook.status = 200
        for _ in range(2):
            tick(notify={"webhook": hook.url})
    assert len(hook.texts) == 2


def test_a_retry_waits_neither_for_the_next_try_nor_for_a_mended_file_to_settle(folder, tick):
    whole = (folder / "good.h5ad").read_bytes()
    (folder / "good.h5ad").write_text("not HDF5")
    assert [tick(retry=retry)["good"].attempts for retry in (False, False, True)] == [1, 1, 2]
    (folder / "good.h5ad").write_bytes(whole)
    waiting = tick(settle=60)["good"]
    assert waiting.status == "waiting" and waiting.is_failing
    assert tick(settle=60, retry=True)["good"].outcome == "done"


@pytest.mark.parametrize("scheduled", [True, False])
def test_a_kill_that_nobody_could_tell_of_is_told_by_the_next_batch(folder, tick, tmp_path, scheduled):
    twin = folder / "results" / "index.json"
    tick(watcher=Hook(lambda: shutil.copy(twin, tmp_path / "as it was")))
    with Webhook() as hook:
        shutil.copy(tmp_path / "as it was", twin)
        for _ in range(2):
            tick(scheduled, notify={"webhook": hook.url})
    assert [screens.KILLED in text for text in hook.texts] == [True]


def test_a_sheet_that_cannot_be_read_is_told_once_and_a_row_may_name_who_hears(tmp_path):
    sheet = tmp_path / "sheet.csv"
    with Webhook() as facility, Webhook() as lab:
        flags = {"cache": tmp_path / "cache", "no_track": True, "notify": {"webhook": facility.url}}
        night = lambda: runner.run_batch(Batch(sheet, tmp_path / "out", None, flags, 0), Watcher())  # noqa: E731
        sheet.write_text("name,input,contrl\n")
        for _ in range(2):
            with pytest.raises(crlflow.InputError, match="not a setting"):
                night()
        sheet.write_text("name,input\n")
        with pytest.raises(crlflow.InputError, match="holds no screen"):
            night()
        sheet.write_text(f"name,input,notify.webhook\ntheirs,lost.h5ad,{lab.url}\n")
        night()
    assert ["not a setting" in text for text in facility.texts] == [True]
    assert ["`theirs` failed" in text for text in lab.texts] == [True]


def test_a_batch_that_finds_another_at_work_has_no_failure_told_again(tmp_path):
    with Webhook() as hook:
        flags = {"cache": tmp_path / "cache", "no_track": True, "notify": {"webhook": hook.url}}
        batch = Batch(tmp_path / "sheet.csv", tmp_path / "out", None, flags, 0)
        for error in (OSError("Disk full"), runner.Busy(), OSError("Disk full")):
            with pytest.raises(type(error)), runner.reporting(batch):
                raise error
    assert len(hook.texts) == 1


def test_a_rows_own_webhook_hears_of_its_mistakes_and_of_nothing_private(tmp_path):
    (tmp_path / "another lab.h5ad").touch()
    with Webhook() as lab:
        (tmp_path / "own.toml").write_text(f'[notify]\nwebhook = "{lab.url}"\nfdr = 0.05')
        rows = [f"{at},lost.h5ad,{fdr},{lab.url}," for at, fdr in enumerate(["five", "1.500", lab.url, ""])]
        lines = ["name,input,fdr,notify.webhook,config", *rows, "4,lost.h5ad,,,own.toml"]
        (sheet := tmp_path / "sheet.csv").write_text("\n".join(lines))
        flags = {"cache": tmp_path / "cache", "no_track": True}
        runner.run_batch(Batch(sheet, tmp_path / "out", None, flags, 0), Watcher())
    said = " ".join(lab.texts) + (tmp_path / "out" / "index.json").read_text()
    assert len(lab.texts) == 5 and "Move its line above" in said
    assert Webhook.KEY not in said and "another lab" not in said


def test_the_notice_of_a_folder_without_a_readable_screen_names_its_files(tmp_path):
    (tmp_path / "in").mkdir()
    with Webhook() as hook:
        flags = {"cache": tmp_path / "cache", "no_track": True, "notify": {"webhook": hook.url}}
        for name in ("a.rds", "b.rds"):
            (tmp_path / "in" / name).touch()
            with pytest.raises(crlflow.InputError):
                runner.run_batch(Batch(tmp_path / "in", tmp_path / "out", None, flags, 0), Watcher())
    assert ["b.rds" in text for text in hook.texts] == [False, True]

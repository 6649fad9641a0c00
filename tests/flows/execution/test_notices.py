"""Notices of one analysis, without a Prefect server. Those of batches, and saved blocks, are tested there."""

import logging
import socket
from pathlib import Path

import pytest
import tracking_rig
from typer.testing import CliRunner
from webhook import Webhook

import crlflow
from crlflow.cli.commands import application
from crlflow.execution import notices
from crlflow.settings.job import Settings
from crlflow.settings.loading import load


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))


@pytest.fixture
def analyse(cache):
    def call(screen, url, **settings):
        quick = {"cache": cache, "no_track": True, "workers": 1, "progress": False}
        return crlflow.analyse(screen, "out", notify={"webhook": url}, **quick | settings)

    return call


def test_a_good_screen_sends_nothing_and_its_results_do_not_depend_on_who_would_hear(analyse, cache):
    tracking_rig.write_screen("screen.h5ad")
    plain = crlflow.analyse("screen.h5ad", "out", cache=cache, no_track=True, progress=False).summary
    with Webhook() as hook:
        summary = analyse("screen.h5ad", hook.url).summary
    assert not hook.texts
    assert summary["key"] == plain["key"] and "notify" not in summary["settings"]


def test_a_run_tells_of_a_mistake_in_its_other_settings():
    with Webhook() as hook:
        Path("run.toml").write_text(f'fdr = 2\n[notify]\nwebhook = "{hook.url}"')
        words = ["run", "day7.h5ad", "--out", "out", "--config", "run.toml", "--no-track"]
        assert isinstance(CliRunner().invoke(application(words), words).exception, crlflow.InputError)
    (text,) = hook.texts
    assert text.splitlines()[0] == "crlflow: `day7.h5ad` failed"
    assert "'fdr' cannot be 2" in text and f"{socket.gethostname()}:{Path.cwd()}/out" in text


def test_a_screens_name_stays_text(analyse):
    with Webhook() as hook, pytest.raises(crlflow.InputError):
        analyse("<!channel> @all [a](b) `x`\n{{url}}.h5ad", hook.url)
    (text,) = hook.texts
    assert not any(sign in text for sign in ("<", ">", "@all", "](", Webhook.KEY))
    assert [line.count("`") for line in text.splitlines()] == [2, 2, 2]


@pytest.mark.parametrize("status", [404, 307, None])
def test_an_undelivered_notice_hides_no_failure_and_shows_no_address(
    analyse, status, capsys, caplog, monkeypatch
):
    monkeypatch.setenv("PREFECT_LOGGING_LEVEL", "DEBUG")
    caplog.set_level(logging.DEBUG)
    with Webhook(status) as hook, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = hook.url if status else f"http://127.0.0.1:{deaf.getsockname()[1]}/{Webhook.KEY}"
        with pytest.raises(crlflow.InputError, match="There is no file"):
            analyse("lost.h5ad", url)
    said = capsys.readouterr().err
    assert "not delivered" in said and str(status or "ConnectError") in said
    assert Webhook.KEY not in said + caplog.text
    assert len(hook.texts) == bool(status)


def test_an_interrupt_is_no_failure():
    with Webhook() as hook:
        given = {"inputs": "a.h5ad", "notify": {"webhook": hook.url}}
        with pytest.raises(KeyboardInterrupt), notices.reporting(given, None):
            raise KeyboardInterrupt
    assert not hook.texts


def test_an_address_of_teams_gets_its_block():
    """Only made: nothing is sent."""
    teams = "https://a.logic.azure.com:443/workflows/1/triggers/manual/paths/invoke?api-version=1&sig=x"
    with notices.guest.visiting():
        assert notices._webhook(teams).get_block_type_slug() == "ms-teams-webhook"


@pytest.mark.parametrize(
    ("notify", "message"),
    [
        ({"webhook": f"hooks.test/{Webhook.KEY}"}, "whole address"),
        ({"webhook": f"https://hooks.test/{Webhook.KEY} and more"}, "whole address"),
        ({"webhook": ""}, "whole address"),
        ({"webhok": f"https://hooks.test/{Webhook.KEY}"}, "Did you mean 'webhook'"),
        ({"block": f"https://hooks.test/{Webhook.KEY}"}, "as slack-webhook/lab"),
        (f"https://hooks.test/{Webhook.KEY}", "as it is given"),
        ({}, "either a webhook or a block"),
        ({"block": "a/b", "webhook": f"https://hooks.test/{Webhook.KEY}"}, "either a webhook or a block"),
        ({"block": "a/b"}, "with --no-track"),
    ],
)
def test_a_bad_section_is_refused_without_showing_its_address(notify, message):
    with pytest.raises(crlflow.InputError, match=message) as error:
        load(Settings, {"inputs": "a.h5ad", "no_track": True, "notify": notify})
    assert Webhook.KEY not in str(error.value)

"""The stages that run before their record is opened, and the progress that a log gets."""

import pytest

from crlflow.execution import execute, work
from crlflow.execution.work import Outcome, watching

NAMES = ["first", "second", "last"]


def started(failing=""):
    done = []

    def submit(name, _):
        done.append(name)
        if name == failing:
            raise ValueError(name)
        return Outcome(name, False, 1.0)

    def body(submit):
        return [submit(name, None) for name in NAMES]

    again = execute._head_start(body, submit, NAMES[:2])
    return done, lambda: body(again)


def test_early_tasks_run_once_and_are_not_taken_for_cached():
    done, rest = started()
    assert done == NAMES[:2]
    assert rest() == [Outcome(name, False, 1.0) for name in NAMES] and done == NAMES


def test_an_early_error_is_raised_inside_the_record():
    done, rest = started("second")
    with pytest.raises(ValueError, match="second"):
        rest()
    assert done == NAMES[:2]


def test_no_task_starts_unrecorded_once_the_server_has_had_its_time(monkeypatch):
    monkeypatch.setattr(execute, "HEAD_START_SECONDS", -1)
    assert started()[0] == []


def test_a_log_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    with watching() as watcher:
        watcher.started("factors")
        watcher.advanced("cells", 1, 3000)
        monkeypatch.setattr(work, "LOG_SECONDS", -1)
        watcher.advanced("cells", 2000, 3000)
    assert capsys.readouterr().err.split("\n")[:2] == ["factors ...", "factors: cells 2,000/3,000"]

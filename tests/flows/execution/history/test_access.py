import pytest

from crlflow import InputError
from crlflow.execution.history.access import posted_key, posting, split_password


@pytest.mark.parametrize(
    ("given", "url", "pair"),
    [
        ("http://127.0.0.1:4200/api", "http://127.0.0.1:4200/api", None),
        ("https://me:a%2Fb@lab.test/api", "https://lab.test/api", "me:a/b"),
        ("http://me:a@b:c@[::1]:4200/api", "http://[::1]:4200/api", "me:a@b:c"),
        ("https://token@lab.test/api", "https://lab.test/api", "token:"),
        ("me:a@lab.test/api", "lab.test/api", "me:a"),
        ("https://lab.test/me@lab.test/api", "https://lab.test/me@lab.test/api", None),
    ],
)
def test_a_password_is_taken_out_of_the_address(given, url, pair):
    assert split_password(given) == (url, pair)


@pytest.mark.parametrize("start", ["http://me:12/sesame", "http://me:a@b#sesame", "http:/me:sesame"])
def test_an_address_whose_password_has_no_clear_end_is_refused_unquoted(start):
    with pytest.raises(InputError, match="where the password") as caught:
        split_password(f"{start}@lab.test/api")
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("has_home", [True, False])
def test_a_key_is_given_only_for_its_server_and_while_that_lasts(tmp_path, monkeypatch, has_home):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ("state" if has_home else "file")))
    with posting("a:b", 4200, tmp_path):
        assert posted_key("http://localhost:4200/api", tmp_path) == "a:b"
        for host in ("localhost:4201", "lab.test:4200", "localhost.lab.test:4200"):
            assert posted_key(f"http://{host}/api", tmp_path) is None
    assert posted_key("http://localhost:4200/api", tmp_path) is None

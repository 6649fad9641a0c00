import pytest

from crl_core.errors import InputError
from crlflow.settings.job import Settings
from crlflow.settings.loading import load


def test_a_flag_wins_over_the_file_and_paths_start_at_the_file(tmp_path):
    config = tmp_path / "run.toml"
    text = 'fdr = 0.05\nseed = 3\nno-track = true\ncontrol = 0\ngroups = "g.csv"\n[sampler]\nsteps = 77\n'
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    settings = load(
        Settings, {"inputs": "a.h5ad", "fdr": "0.1", "seed": None, "covariates": ["S, G2M"]}, config
    )
    assert (settings.fdr, settings.seed, settings.no_track, settings.control) == (0.1, 3, True, "0")
    assert settings.groups == tmp_path / "g.csv"
    assert settings.covariates == ("S", "G2M")
    assert settings.flat()["sampler_steps"] == 77


def test_an_empty_control_label_is_a_value():
    assert load(Settings, {"inputs": "a.h5ad", "control": ""}).control == ""


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"perturbaton": "x"}, "Did you mean 'perturbation'"),
        ({"sampler": {"step": 5}}, r"'step' in \[sampler\]. Did you mean 'steps'"),
        ({"fdr": "2"}, "'fdr' cannot be '2'"),
        ({"intervention": "firm"}, "'hard' or 'soft'"),
    ],
)
def test_a_wrong_setting_is_explained(given, message):
    with pytest.raises(InputError, match=message):
        load(Settings, {"inputs": "a.h5ad"} | given)

import shutil
from pathlib import Path

import numpy as np
import pytest

from crl_core.errors import InputError
from crlflow.api.prediction import predict
from crlflow.data.cache.records import save_file
from crlflow.data.results.model import FILE_NAME, FORMAT_VERSION, load_model

# Written by the first release from a simulated screen. Never regenerate it: every release must open it.
VERSION_1 = Path(__file__).with_name("model_version_1")


def test_a_model_of_format_version_1_still_predicts():
    found = predict(VERSION_1, "P1+P2", cells=200, counts=True)
    assert found.shape == (200, 30) and load_model(VERSION_1).predictor.correction is not None
    np.testing.assert_allclose(found.uns["mean"][0, :4], [7.191, 5.539, 2.711, 4.749], atol=0.02)
    np.testing.assert_allclose(found.uns["lower"][0, :4], [7.159, 5.497, 2.668, 4.697], atol=0.002)


def test_a_missing_damaged_or_newer_model_is_explained(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        load_model(tmp_path / "absent")
    with pytest.raises(InputError, match=f"has no {FILE_NAME}"):
        load_model(tmp_path)
    path = Path(shutil.copy(VERSION_1 / FILE_NAME, tmp_path))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path)
    save_file(path, load_model(VERSION_1), FORMAT_VERSION + 1)
    with pytest.raises(InputError, match="newer crlflow"):
        load_model(tmp_path)

import numpy as np
import pytest

from crl_core.errors import InputError
from crl_core.scores.exact import ExactDifference
from crlflow.api.simulation import simulate
from crlflow.data.simulated.nonlinear_mixing import read_layered_truth


@pytest.mark.parametrize("kind", ["tanh", "tanh-deep-mlp"])
def test_a_written_file_gives_back_its_oracle(kind, tmp_path):
    adata = simulate(kind, seed=1, nodes=3, samples=30)
    adata.write_h5ad(path := tmp_path / "layers.h5ad")
    assert adata.obs["perturbation"].value_counts().tolist() == [30] * 7
    selected = adata[:30, 1:]
    truth = read_layered_truth(path, ["Z2b"], selected.var_names)
    assert truth.interventions[0].node == 1
    expected = truth.model.log_ratio(adata.obsm["Z"][:30], truth.interventions[0])[0]
    np.testing.assert_allclose(ExactDifference(truth, 0, 0).log_ratio(selected.X), expected, atol=0.01)
    with pytest.raises(InputError, match="labels"):
        read_layered_truth(path, ["Z4a"], adata.var_names)
    with pytest.raises(InputError, match="columns as they were simulated"):
        read_layered_truth(path, ["Z2b"], ["X1"])

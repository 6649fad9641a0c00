import numpy as np
import pytest

from crl_core.errors import InputError
from crl_core.scores.exact import ExactDifference
from crlflow.api.simulation import simulate
from crlflow.data.simulated.oracle import exact_scores


@pytest.mark.parametrize(
    ("kind", "label"), [("tanh", "Z2b"), ("tanh-deep-mlp", "Z2b"), ("linear-soft", "Z2")]
)
def test_a_written_file_gives_back_its_oracle(kind, label, tmp_path):
    adata = simulate(kind, seed=1, nodes=3, dimension=5, samples=30)
    adata.write_h5ad(path := tmp_path / "simulated.h5ad")
    assert set(adata.obs["perturbation"].value_counts()) == {30}
    selected = adata[:30, 1:4]

    def oracle(label=label, cells=selected.obs_names, columns=selected.var_names):
        return exact_scores(path, [label], cells, columns, selected.X, 0.0).truth

    truth = oracle()
    assert truth.interventions[0].node == 1
    expected = truth.model.log_ratio(adata.obsm["Z"][:30], truth.interventions[0])[0]
    np.testing.assert_allclose(ExactDifference(truth, 0, 0).log_ratio(selected.X), expected, atol=0.01)
    with pytest.raises(InputError, match="labels"):
        oracle(label="Z4a")
    with pytest.raises(InputError, match="columns as they were simulated" if truth.layers else "cell names"):
        oracle(cells=["renamed"], columns=[])


def test_a_file_without_a_causal_model_has_no_oracle(tmp_path):
    simulate("mixture-sparse", samples=20).write_h5ad(path := tmp_path / "mixture.h5ad")
    with pytest.raises(InputError, match="has none"):
        exact_scores(path, [], [], [], np.empty((0, 3)), 0.0)

import numpy as np

from crl_core.combinations.fitting import response


def test_a_published_response_keeps_some_spread_in_every_direction():
    white = np.random.default_rng(0).standard_normal((200, 3)) * [1, 1, 0]
    found = response(white, 200, mixture=False, published=True)
    np.testing.assert_allclose(np.linalg.eigvalsh(found.covariance), [1e-3, 1, 1], rtol=0.2)

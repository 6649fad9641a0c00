import numpy as np
import pytest

from crl_core.environments import Environments, Noise

# 0 -> 1 -> 2, so 0 is an ancestor of 2 and not its parent.
CHAIN = np.array([[0, 1.0, 0], [0, 0, -0.8], [0, 0, 0]])


@pytest.fixture(scope="session")
def planted():
    """Noisy coordinates of a chain with two nuisance factors, with their noise, latents and responders.

    `kept` is the share of its parents' drive that a responder keeps: 0 is hard and 1 a pure shift.
    """

    def draw(kept, node=(0, 1, 2), shift=(3.0, 3.0, 3.0), fraction=(0.7, 0.7, 0.7), cells=800, seed=0):
        rng, node = np.random.default_rng(seed), np.array(node)
        environment = np.repeat(np.arange(len(node) + 1), cells)
        responder = rng.random(len(environment)) < np.r_[0, fraction][environment]
        z = rng.standard_normal((len(environment), 5))
        for i in range(3):
            drive, hit = z[:, :3] @ CHAIN[:, i], responder & (np.r_[-1, node][environment] == i)
            z[:, i] = np.where(
                hit, kept * drive + z[:, i] / 2 + np.r_[0, shift][environment], drive + z[:, i]
            )
        mixing = 3 * np.linalg.qr(rng.standard_normal((5, 5)))[0]
        values = z @ mixing + rng.standard_normal(z.shape)
        data = Environments(values, environment, node, np.eye(5), np.arange(len(z)) % 3)
        return data, Noise(np.eye(5), np.zeros((3, 5, 5))), z[:, :3], responder

    return draw

import subprocess
import sys

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import ndtr

from crl_core.combinations.latents import ScoreSums
from crl_core.errors import InputError
from crl_core.linalg import Frame
from crl_core.sampling.langevin import Gaussians, effective_size, on_device, preconditioner, r_hat, sample
from crl_core.scores.mixture import Response


def skewed_gaussians(rng, targets=3, d=5):
    """Standard deviations that span two orders of magnitude, along random axes."""
    axes = np.linalg.qr(rng.normal(size=(targets, d, d))).Q
    return rng.normal(size=(targets, d)), (axes * np.geomspace(0.1, 10, d) ** 2) @ axes.mT


def assert_matches(values, means, covariances):
    for draws, mean, covariance in zip(values, means, covariances, strict=True):
        white = np.linalg.solve(np.linalg.cholesky(covariance), (draws.reshape(-1, len(mean)) - mean).T)
        np.testing.assert_allclose(white.mean(axis=1), 0, atol=0.08)
        np.testing.assert_allclose(np.cov(white), np.eye(len(mean)), atol=0.1)


@pytest.mark.parametrize("adjusted", [True, False])
def test_it_tunes_itself_to_ill_conditioned_gaussians(adjusted):
    rng = np.random.default_rng(0)
    means, covariances = skewed_gaussians(rng)
    target = Gaussians(means, np.linalg.inv(covariances))
    found = sample(target, rng.normal(size=(3, 64, 5)), rng, draws=60, steps=100, adjusted=adjusted)
    assert_matches(found.values, means, covariances)
    assert not found.diverged.any() and (found.r_hat < 1.05).all() and (found.effective_size > 2000).all()
    np.testing.assert_allclose(found.acceptance, 0.574 if adjusted else 1, atol=0.08)


@pytest.mark.parametrize(("adjusted", "tolerance"), [(True, 0.015), (False, 0.03)])
def test_it_matches_a_mixture(adjusted, tolerance):
    rng = np.random.default_rng(1)
    response = Response(0.7, np.array([2.0, 0.0]), np.diag([0.5, 1.0]))
    target = ScoreSums([response.against(Frame(np.zeros(2), np.eye(2)))], np.ones((1, 1)))
    found = sample(target, rng.normal(size=(1, 200, 2)), rng, draws=60, steps=100, adjusted=adjusted)
    grid = np.linspace(-2, 4, 13)
    exact = 0.3 * ndtr(grid) + 0.7 * ndtr((grid - 2) / np.sqrt(0.5))
    np.testing.assert_allclose((found.values[..., :1] < grid).mean(axis=(0, 1, 2)), exact, atol=tolerance)


def test_a_sum_that_is_no_density_is_flagged_and_spares_its_neighbours():
    rng = np.random.default_rng(2)
    target = Gaussians(np.zeros((2, 2), np.float32), np.float32([np.diag([1, -0.5]), np.eye(2)]))
    for adjusted in (True, False):
        start = on_device(rng.normal(size=(2, 32, 2)), "cpu")
        found = sample(target, start, rng, draws=30, steps=100, adjusted=adjusted)
        assert found.diverged.tolist() == [True, False] and np.isfinite(found.values).all()
        assert found.values[1].std() == pytest.approx(1, abs=0.07)


def test_a_move_to_nan_is_rejected():
    def half_normal(x):
        return np.where(x[..., 0] > 0, -(x[..., 0] ** 2) / 2, np.nan), -x

    rng = np.random.default_rng(3)
    found = sample(half_normal, rng.uniform(0.1, 1, (1, 100, 1)), rng, draws=50, steps=100)
    assert found.values.min() > 0
    assert found.values.mean() == pytest.approx(np.sqrt(2 / np.pi), abs=0.03)


def test_the_preconditioner_is_exact_for_a_gaussian_from_unconverged_positions():
    rng = np.random.default_rng(4)
    means, covariances = skewed_gaussians(rng, targets=1, d=3)
    positions = rng.uniform(size=(1, 20, 3))
    root = preconditioner(positions, Gaussians(means, np.linalg.inv(covariances))(positions)[1])[0]
    np.testing.assert_allclose(np.linalg.eigvals(root.T @ root @ np.linalg.inv(covariances[0])), 1, rtol=0.05)


def test_diagnostics_match_an_autoregression_and_notice_chains_that_disagree():
    values = lfilter([1], [1, -0.8], np.random.default_rng(5).normal(size=(1, 16, 2000, 1)), axis=2)
    assert effective_size(values)[0, 0] == pytest.approx(16 * 2000 * 0.2 / 1.8, rel=0.12)
    assert r_hat(values)[0, 0] < 1.01
    values[:, :8] += 5
    assert r_hat(values)[0, 0] > 1.5 and effective_size(values)[0, 0] < 50


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_it_runs_on_tensors(device):
    import torch

    if device != "cpu" and not getattr(torch, device).is_available():
        pytest.skip(f"there is no {device} device")
    rng = np.random.default_rng(6)
    means, covariances = skewed_gaussians(rng, targets=1)
    parts = means, np.linalg.inv(covariances), rng.normal(size=(1, 64, 5))
    *target, start = (torch.as_tensor(part, dtype=torch.float32, device=device) for part in parts)
    assert_matches(sample(Gaussians(*target), start, rng, draws=60, steps=100).values, means, covariances)


def test_a_missing_device_is_refused():
    with pytest.raises(InputError, match="cuda:99"):
        on_device(np.zeros(1), "cuda:99")


def test_numpy_sampling_does_not_import_torch():
    code = (
        "import sys, numpy as np; from crl_core.combinations.latents import sample;"
        "sample(lambda x: (-(x**2).sum(-1), -2 * x), np.ones((1, 4, 2)), np.random.default_rng(0), draws=1,"
        " steps=10); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

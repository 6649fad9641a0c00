import numpy as np
import pytest
import torch
from scipy.optimize import approx_fprime

from crl_core.errors import InputError
from crl_core.linalg import whitener
from crl_core.methods.climb.conclusions import Conclusion
from crl_core.methods.climb.mixtures import Mixture, fit_mixture, weighted_mixture
from crl_core.methods.climb.shallow_decoder import ShallowDecoder, reduced_hessian, unrolled
from crl_core.methods.climb.structure import choose_graph
from crl_core.methods.climb.unmixing import (
    Rotation,
    diagonalise,
    diagonality_loss,
    rotation_errors,
    sparse_rotation,
    sparsity_loss,
)
from crl_core.metrics import mcc
from crl_core.simulation.mixtures import MixtureDesign, simulate_mixture

SPARSE = Rotation(np.eye(3), zeros=0.5, needed=0.3, separated=True)


def memberships(points, rng):
    white = points @ whitener(np.cov(points.T)).T
    return fit_mixture(white, points.shape[1] + 1, None, rng).memberships(white)


def grams(reads, rng):
    """Of features whose slopes vary about a mean, in the factors that `reads` (features, n) allows."""
    slopes = (rng.standard_normal(reads.shape) + 0.3 * rng.standard_normal((40, *reads.shape))) * reads
    return np.einsum("rji,rjk->jik", slopes, slopes)


@pytest.fixture(scope="module")
def planted():
    simulation = simulate_mixture(MixtureDesign("sparse", samples=2000, density=0.7), seed=3)
    return simulation, memberships(simulation.factors, np.random.default_rng(0))


def test_joint_diagonalisation_finds_the_noise_in_the_factors(planted):
    simulation, shares = planted
    rows = diagonalise(weighted_mixture(simulation.factors, shares))
    assert mcc(simulation.noise, simulation.factors) < 0.9
    assert mcc(simulation.noise, simulation.factors @ rows.T) > 0.99


@pytest.mark.parametrize("labelled", [False, True])
def test_the_mixture_gives_the_order_and_the_edges(planted, labelled):
    simulation, shares = planted
    shares = np.eye(4)[:, simulation.component] if labelled else shares
    structure = choose_graph(simulation.factors / simulation.factors.std(axis=0), shares, 0.01, labelled)
    assert simulation.model.graph.sum() >= 2
    np.testing.assert_array_equal(structure.tests.graph, simulation.model.graph)
    assert not structure.doubtful.any()


def test_gaussian_factors_have_no_direction_so_their_graph_is_not_identified():
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((1500, 3)) @ np.array([[1, 1, -0.5], [0, 1, 1], [0, 0, 1]])
    structure = choose_graph(factors / factors.std(axis=0), memberships(factors, rng), 0.01)
    verdict = Conclusion(SPARSE, structure, np.zeros((3, 3)), settled=True)
    assert structure.tests.graph.sum() == structure.doubtful.sum() == 3
    assert not verdict.identified
    assert "not identified" in verdict.guarantee


def test_noises_whose_variances_keep_one_ratio_draw_a_warning():
    variances = np.array([[1, 2, 0.2], [0.2, 0.4, 1], [2, 4, 2], [0.5, 1, 0.1]])
    errors = rotation_errors(
        Mixture(np.full(4, 0.25), np.zeros((4, 3)), variances[:, None] * np.eye(3)), 5000
    )
    assert errors[0, 1] > 1 and errors[2].max() < 0.05
    (warning,) = Conclusion(SPARSE, None, errors, settled=True).warnings
    assert warning.startswith("2 of the 3 latent variables")


def test_the_rotation_finds_factors_that_features_read_few_of():
    rng = np.random.default_rng(0)
    reads = np.eye(4)[np.arange(24) % 4] + np.eye(4)[rng.integers(4, size=24)] > 0
    mixing = rng.standard_normal((4, 4))  # factors = mixing @ latents
    rotation = sparse_rotation(mixing.T @ grams(reads, rng) @ mixing, rng)
    latents = rng.standard_normal((200, 4))
    assert rotation.supported
    assert mcc(latents @ mixing.T, latents @ rotation.rows.T) > 0.999


@pytest.mark.parametrize("n", [2, 4, 12])
def test_a_dense_linear_decoder_does_not_support_the_rotation(n):
    slopes = np.random.default_rng(n).standard_normal((5 * n, n))
    assert not sparse_rotation(slopes[:, :, None] * slopes[:, None], np.random.default_rng(0)).supported


def test_two_factors_that_are_always_read_together_do_not_support_the_rotation():
    rng = np.random.default_rng(0)
    rotation = sparse_rotation(grams(np.eye(3)[np.arange(60) % 3][:, [0, 1, 2, 2]], rng), rng)
    assert rotation.zeros > 0.5
    assert not rotation.supported


def test_the_losses_have_their_gradients():
    rng = np.random.default_rng(0)
    matrices, rows = grams(np.ones((5, 3)), rng), rng.standard_normal((3, 3))
    mixture = Mixture(np.full(5, 0.2), np.zeros((5, 3)), matrices)
    for loss in (lambda w: diagonality_loss(w, mixture), lambda w: sparsity_loss(w, matrices, 0.3)):
        numeric = approx_fprime(rows.ravel(), lambda flat, loss=loss: loss(flat.reshape(3, 3))[0])
        np.testing.assert_allclose(loss(rows)[1].ravel(), numeric, atol=1e-4)


def test_the_shallow_decoder_has_the_tangents_and_the_gauss_newton_matrix_of_autograd():
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 2), (3, 3), (6, 4), (6, 4, 4)
    *parts, roots = (torch.randn(shape, generator=generator) for shape in shapes)
    decoder, y, normals = ShallowDecoder(*parts), torch.zeros(6, 4), roots @ roots.mT
    codes, kinks, readout = torch.autograd.functional.jacobian(
        lambda *p: -ShallowDecoder(*p).misfit(y), tuple(parts)
    )
    torch.testing.assert_close(decoder.tangents, codes.sum(dim=2).mT)
    weights = torch.cat([readout.flatten(2), kinks.flatten(2)], dim=2)
    torch.testing.assert_close(
        reduced_hessian(decoder, normals), (weights.mT @ normals @ weights).mean(dim=0)
    )
    torch.testing.assert_close(decoder.whitened().misfit(y), decoder.misfit(y))


def test_the_first_codes_pass_over_a_bend_to_reach_a_short_direction():
    rng = np.random.default_rng(0)
    long, short = rng.standard_normal((2, 500))
    y = np.c_[3 * long, 2 * np.abs(long), 0.4 * short]
    assert mcc(np.c_[long, short], unrolled(y, 2, 1e4, rng)) > 0.99


@pytest.mark.parametrize("mixing", ["dense", "sparse"])
def test_a_simulation_is_its_own_null_counterfactual_plus_error(mixing):
    simulation = simulate_mixture(MixtureDesign(mixing, samples=500, mechanisms="mlp"), seed=0)
    clean = simulation.counterfactual(np.arange(500), 1, simulation.factors[:, 1])
    assert (simulation.values - clean).std() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("wrong", [{"nodes": 30}, {"error": np.nan}, {"samples": 10**8}, {"layers": -1}])
def test_a_wrong_design_is_refused(wrong):
    with pytest.raises(InputError):
        MixtureDesign("dense", **wrong)

"""Nonlinear mechanisms with additive Gaussian noise: their regressions, likelihood and causal order."""

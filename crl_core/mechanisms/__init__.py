"""Nonlinear mechanisms with additive Gaussian noise: their likelihood, and its maximum."""

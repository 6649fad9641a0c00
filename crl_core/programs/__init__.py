"""Perturbations grouped by the hidden program that they act on."""

"""Simulated data sets that carry their ground truth."""

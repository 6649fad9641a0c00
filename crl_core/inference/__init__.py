"""Tests of edges, error rates and resampling, as every method uses them."""

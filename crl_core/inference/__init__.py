"""Tests of edges, error rates, the search for an order and resampling, as every method uses them."""

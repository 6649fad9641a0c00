"""Dask clusters: starting or joining one, watching it, and what its workers do."""

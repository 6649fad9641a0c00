"""Where data comes from and rests: readers, simulated data sets, the Zarr store and result files."""
